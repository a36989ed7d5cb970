"""Data-parallel training steps on a mesh of two workers, with each engine, beside PyTorch's DistributedDataParallel.

Every system starts from the same weights and takes Adam steps on the same batch, so their losses must agree.
"""

import tempfile

import numpy as np
import torch
import torch.distributed as dist

import eagerly as eg
from gpu import OURS, RATE, THEIRS, problem, resnet, timed, transformer

OURS.tanh, OURS.sigmoid, THEIRS.tanh, THEIRS.sigmoid = eg.tanh, eg.nn.sigmoid, torch.tanh, torch.sigmoid


def recurrent(nn, weights, x, labels):
    gate_in, gate_back, new_in, new_back, head = weights
    state = x[:, 0] * 0
    for at in range(x.shape[1]):
        gate = nn.sigmoid(x[:, at] @ gate_in + state @ gate_back)
        state = state + gate * (nn.tanh(x[:, at] @ new_in + (gate * state) @ new_back) - state)
    return nn.loss(state @ head, labels)


def perceptron(nn, weights, x, labels):
    for each in weights[:-1]:
        x = nn.relu(x @ each)
    return nn.loss(x @ weights[-1], labels)


PROBLEMS = {
    transformer: problem([(192, 192)] * 4 + [(192, 768), (768, 192)], (16, 128, 192)),
    resnet: problem([(3, 3, 32, 32)] * 2, (64, 16, 16, 32)),
    recurrent: problem([(128, 128)], (64, 50, 128)),
    perceptron: problem([(1024, 1024)], (256, 1024)),
}


def on_a_mesh(ctx, model, weights, *batch):
    mesh = eg.Mesh(ctx.tasks("worker"))
    weights, batch = [eg.Variable(mesh.replicate(w)) for w in weights], list(map(mesh.shard, batch))
    optimizer = eg.optim.Adam(weights, RATE, epsilon=1e-8)

    @eg.function
    def step(*batch):
        with eg.GradientTape() as tape:
            loss = model(OURS, weights, *batch)
        optimizer.apply(tape.gradient(loss, weights))
        return loss

    return timed(lambda: step(*batch), ctx.sync)


class Module(torch.nn.Module):
    def __init__(self, model, weights):
        super().__init__()
        self.model, self.weights = model, torch.nn.ParameterList(map(torch.tensor, weights))

    def forward(self, *batch):
        return self.model(THEIRS, list(self.weights), *batch)


def with_ddp(rank, model, weights, *batch):
    module = torch.nn.parallel.DistributedDataParallel(Module(model, weights))
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)
    batch = [torch.tensor(x).chunk(2)[rank] for x in batch]

    def step():
        optimizer.zero_grad()
        (loss := module(*batch)).backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach() / 2)
        return loss

    return timed(step, int)


def member(rank, store, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    found = [with_ddp(rank, model, *given) for model, given in PROBLEMS.items()]
    dist.destroy_process_group()
    if rank == 0:
        results.put(found)


def main():
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(member, (f"{folder}/store", results), nprocs=2)
    columns = [results.get()]
    for engine in ("numpy", "torch"):
        with eg.LocalCluster(workers=2, engine=engine) as cluster, eg.connect(cluster) as ctx:
            columns.append([on_a_mesh(ctx, model, *given) for model, given in PROBLEMS.items()])
    print("| Model | PyTorch, ms | Default engine / PyTorch | Torch engine / PyTorch |\n|---|---|---|---|")
    for model, (seconds, loss), *ours in zip(PROBLEMS, *columns, strict=True):
        np.testing.assert_allclose([answer for _, answer in ours], loss, rtol=1e-2, err_msg=model.__name__)
        print(f"| {model.__name__} | {seconds * 1e3:.0f} |", *(f"{seconds / each:.2f} |" for each, _ in ours))


if __name__ == "__main__":
    main()
