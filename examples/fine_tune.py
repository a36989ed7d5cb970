"""Fine-tunes a pretrained Hugging Face model on a mesh, loses a worker, and hands the weights back to PyTorch.

    python examples/fine_tune.py [--model NAME_OR_FOLDER] [--workers N] [--steps N] [--rate R] [--engine NAME]

The first run downloads about 90 MB. The data is scikit-learn's copy of the UCI set of handwritten digits, by
E. Alpaydin and C. Kaynak.
"""

import argparse
import os
import signal
import tempfile

import numpy as np
import torch
from sklearn.datasets import load_digits
from transformers import AutoModelForImageClassification

import eagerly as eg

BATCH, TESTED, SIDE = 32, 300, 42


def digits():
    pixels, labels = load_digits(return_X_y=True)
    small = torch.tensor(pixels / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)
    return torch.nn.functional.interpolate(small, SIDE, mode="bilinear").repeat(1, 3, 1, 1), labels


def training_step(model, optimizer):
    @eg.function
    def step(images, labels):
        with eg.GradientTape() as tape:
            loss = eg.mean(eg.nn.cross_entropy(model(images).logits, labels))
        optimizer.apply(tape.gradient(loss, model.variables))
        return loss

    return step


def train(model, mesh, images, labels, checkpoints, args, before_step):
    """Goes on from the latest checkpoint, if there is one."""
    optimizer = eg.optim.Adam(model.variables, args.rate)
    state, step = {"model": model.state, "optimizer": optimizer}, training_step(model, optimizer)
    if checkpoints.steps:
        checkpoints.restore(state)
    for number in range(max(checkpoints.steps, default=0), args.steps):
        before_step(number)
        optimizer.learning_rate = args.rate * min((number + 1) / 5, 2 - 2 * number / args.steps, 1)
        chosen = np.random.default_rng(number).integers(TESTED, len(labels), BATCH)
        print(f"step {number}: loss {step(mesh.shard(images[chosen].numpy()), mesh.shard(labels[chosen])):.3f}")
        if (number + 1) % 20 == 0:
            checkpoints.save(number + 1, state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rate", type=float, default=3e-5)
    parser.add_argument("--engine", default="torch")
    args = parser.parse_args()
    torch.manual_seed(0)
    images, labels = digits()
    module = AutoModelForImageClassification.from_pretrained(args.model, num_labels=10, ignore_mismatched_sizes=True)

    cluster = eg.LocalCluster(args.workers, engine=args.engine)
    with cluster, eg.connect(cluster) as ctx, tempfile.TemporaryDirectory() as folder:
        workers, checkpoints = ctx.tasks("worker"), eg.checkpoint.Manager(folder, keep=1)
        mesh, any_batch = eg.Mesh(workers), [{0: torch.export.Dim.DYNAMIC}]
        model = eg.from_torch(module.train(), (images[:BATCH],), dynamic_shapes=any_batch, device=mesh)

        def kill_a_worker(number):
            if number == args.steps * 3 // 8:
                os.kill(cluster.pids[workers[-1]], signal.SIGKILL)

        try:
            train(model, mesh, images, labels, checkpoints, args, kill_a_worker)
        except eg.errors.UnavailableError as error:
            print(f"lost {error.task}; going on with the others")
            mesh = eg.Mesh([worker for worker in workers if worker != error.task])
            model = model.placed(mesh)
            train(model, mesh, images, labels, checkpoints, args, lambda number: None)

        logits = model.for_inference()(mesh.shard(images[:TESTED].numpy())).logits
        print(f"accuracy on the mesh {eg.mean(eg.argmax(logits, axis=1) == labels[:TESTED]):.1%}")
        module.load_state_dict(model.state_dict())

    with torch.no_grad():
        logits = module.eval()(images[:TESTED]).logits
    print(f"accuracy in PyTorch {np.mean(logits.argmax(1).numpy() == labels[:TESTED]):.1%}")


if __name__ == "__main__":
    main()
