"""Times the step of examples/fine_tune.py on two workers, beside PyTorch's DDP on two processes.

    python benchmarks/fine_tuning.py [--model NAME_OR_FOLDER] [--steps N] [--engines NAME ...] [--profile PREFIX]

Both get the same weights, batch, optimizer and cores, and the loss is read after each step.
"""

import argparse
import os
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

import eagerly as eg

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "fine_tune.py"))
WORKERS, WARM_UP, RATE = 2, 2, 3e-5


def load(args):
    torch.manual_seed(0)
    module = AutoModelForImageClassification.from_pretrained(args.model, num_labels=10, ignore_mismatched_sizes=True)
    return module.train(), *(each[: EXAMPLE["BATCH"]] for each in EXAMPLE["digits"]())


def report(name, step, args):
    seconds = []
    for _ in range(WARM_UP + args.steps):
        start = time.perf_counter()
        loss = step()
        seconds.append(time.perf_counter() - start)
    if name:
        print(f"{name}: {statistics.median(seconds[WARM_UP:]) * 1000:.0f} ms a step, last loss {loss:.4f}", flush=True)


def with_eagerly(engine, args):
    module, images, labels = load(args)
    with eg.LocalCluster(WORKERS, engine=engine) as cluster, eg.connect(cluster) as ctx:
        mesh = eg.Mesh(ctx.tasks("worker"))
        model = eg.from_torch(module, (images,), device=mesh)
        step = EXAMPLE["training_step"](model, eg.optim.Adam(model.variables, RATE))

        def run():
            loss = float(step(mesh.shard(images.numpy()), mesh.shard(labels)))
            ctx.sync()
            return loss

        report(f"eagerly, {engine} engine", run, args)
        if args.profile:
            with eg.profile(f"{args.profile}.{engine}.json", top=25):
                run()


def with_ddp(rank, folder, args):
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // WORKERS, 1))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", world_size=WORKERS, rank=rank)
    module, images, labels = load(args)
    images, labels = images.chunk(WORKERS)[rank], torch.tensor(labels).chunk(WORKERS)[rank]
    # A static graph lets DDP skip the parameters that the loss does not use.
    model = torch.nn.parallel.DistributedDataParallel(module, static_graph=True, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)

    def run():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images).logits, labels)
        loss.backward()
        optimizer.step()
        torch.distributed.all_reduce(total := loss.detach())
        return total.item() / WORKERS

    report("PyTorch DDP" if rank == 0 else "", run, args)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--engines", nargs="*", default=["torch", "numpy"])
    parser.add_argument("--profile", metavar="PREFIX", help="also record where eagerly's step spends its time")
    args = parser.parse_args()
    for engine in args.engines:
        with_eagerly(engine, args)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(with_ddp, (folder, args), WORKERS)
