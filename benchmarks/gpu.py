"""Two training steps and a large product on one GPU, beside plain PyTorch on the same card. Both use full float32.

`--cpu` tries the script itself, with small sizes, where there is no GPU.
"""

import argparse
import statistics
import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

import eagerly as eg

HEAD, CLASSES, BLOCKS, RATE, STEPS = 64, 512, 4, 1e-4, 12

OURS = SimpleNamespace(
    norm=eg.nn.layer_norm,
    gelu=eg.nn.gelu,
    relu=eg.nn.relu,
    attend=lambda *qkv: eg.nn.attention(*qkv, causal=True),
    convolve=lambda x, w: eg.nn.conv2d(x, w, padding="same"),
    loss=lambda logits, labels: eg.mean(eg.nn.cross_entropy(logits, labels)),
)
THEIRS = SimpleNamespace(
    norm=lambda x: functional.layer_norm(x, x.shape[-1:]),
    gelu=functional.gelu,
    relu=functional.relu,
    attend=lambda *qkv: functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in qkv), is_causal=True
    ).transpose(1, 2),
    convolve=lambda x, w: functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1).permute(
        0, 2, 3, 1
    ),
    loss=functional.cross_entropy,
)


def transformer(nn, weights, x, labels):
    for at in range(0, len(weights) - 1, 6):
        *qkv, out, up, down = weights[at : at + 6]
        normed = nn.norm(x)
        mixed = nn.attend(*((normed @ w).reshape((*x.shape[:2], -1, HEAD)) for w in qkv))
        x = x + mixed.reshape(x.shape) @ out
        x = x + nn.gelu(nn.norm(x) @ up) @ down
    return nn.loss(x.mean(1) @ weights[-1], labels)


def resnet(nn, weights, x, labels):
    for first, second in zip(weights[:-1:2], weights[1::2], strict=True):
        x = nn.relu(x + nn.convolve(nn.relu(nn.convolve(x, first)), second))
    return nn.loss(x.mean((1, 2)) @ weights[-1], labels)


def normal(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def problem(block, inputs):
    shapes = [*block * BLOCKS, (inputs[-1], CLASSES)]
    weights = [normal(shape, seed) / float(np.prod(shape[:-1])) ** 0.5 for seed, shape in enumerate(shapes, 1)]
    return weights, normal(inputs, 0), np.arange(inputs[0]) % CLASSES


def our_step(compiled, model, weights, *batch):
    weights, batch = [eg.Variable(w) for w in weights], [eg.asarray(x) for x in batch]
    optimizer = eg.optim.Adam(weights, RATE, epsilon=1e-8)

    @compiled
    def step(*batch):
        with eg.GradientTape() as tape:
            loss = model(OURS, weights, *batch)
        optimizer.apply(tape.gradient(loss, weights))
        return loss

    return lambda: step(*batch)


def their_step(device, model, weights, *batch):
    weights = [torch.tensor(w, device=device, requires_grad=True) for w in weights]
    batch, optimizer = [torch.tensor(x, device=device) for x in batch], torch.optim.Adam(weights, RATE, fused=True)

    def step():
        optimizer.zero_grad()
        (loss := model(THEIRS, weights, *batch)).backward()
        optimizer.step()
        return loss.detach()

    return step


def timed(step, wait):
    """The median seconds of a step once it is warm, and the last answer."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        answer = step().item()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:]), answer


def report(name, ours, theirs):
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-2, err_msg=f"the answers of {name} differ")
    print(f"{name:24}{ours[0] * 1e3:10.2f} ms{theirs[0] * 1e3:10.2f} ms{theirs[0] / ours[0]:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    on_cpu = parser.parse_args().cpu
    if not on_cpu and not torch.cuda.is_available():
        sys.exit(f"this benchmark needs a GPU, and torch {torch.__version__} sees none")
    torch.backends.cudnn.allow_tf32 = False
    card, name, wait = ("cpu", "CPU:0", int) if on_cpu else ("cuda:0", "GPU:0", torch.cuda.synchronize)
    batch, length, width, side = (2, 16, 64, 8) if on_cpu else (16, 512, 768, 56)
    problems = {
        transformer: problem([(width, width)] * 4 + [(width, 4 * width), (4 * width, width)], (batch, length, width)),
        resnet: problem([(3, 3, 64, 64)] * 2, (4 * batch, side, side, 64)),
    }
    print(f"{'CPU' if on_cpu else torch.cuda.get_device_name(0)}: eagerly, PyTorch, and eagerly's speed over PyTorch's")
    with eg.LocalCluster(1, engine="torch") as cluster, eg.connect(cluster) as ctx, eg.device(f"/job:worker/{name}"):
        for model, given in problems.items():
            theirs = timed(their_step(card, model, *given), wait)
            for way, compiled in {"op by op": lambda code: code, "traced": eg.function}.items():
                report(f"{model.__name__}, {way}", timed(our_step(compiled, model, *given), ctx.sync), theirs)
        square = normal((16 * length,) * 2, 0)
        x, y = eg.asarray(square), torch.tensor(square, device=card)
        report("product", timed(lambda: (x @ x).max(), ctx.sync), timed(lambda: (y @ y).max(), wait))


if __name__ == "__main__":
    main()
