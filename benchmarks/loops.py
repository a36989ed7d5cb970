"""A recurrent `while_loop` that writes `ys[i] = h`, beside PyTorch's Python loop, in processor time on one thread."""

import time

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import eagerly as eg

SIZES = [(100, 32, 128), (1600, 32, 128), (1600, 1, 32)]


def ours(xs, w, u):
    def body(i, h, ys):
        ys[i] = h = eg.tanh(xs[i] @ w + h @ u)
        return i + 1, h, ys

    start = (0, eg.zeros(xs.shape[1:]), eg.zeros(xs.shape))
    return eg.sum(eg.while_loop(lambda i, *_: i < xs.shape[0], body, start)[2] ** 2)


def theirs(xs, w, u):
    ys = [torch.zeros(xs.shape[1:])]
    for x in xs:
        ys.append(torch.tanh(x @ w + ys[-1] @ u))
    return torch.stack(ys).square().sum()


def their_gradient(xs, *weights):
    weights = [each.detach().requires_grad_() for each in weights]
    return torch.autograd.grad(theirs(xs, *weights), weights)[1]


def timed(function, arguments):
    """The result, and the best of five times."""
    seconds = []
    for _ in range(5):
        start = time.process_time()
        result = function(*arguments).numpy()
        seconds.append(time.process_time() - start)
    return result, min(seconds)


def main():
    torch.set_num_threads(1)
    threadpool_limits(1)
    our_gradient = eg.function(lambda xs, *weights: eg.grad(lambda both: ours(xs, *both))(weights)[1])
    rng = np.random.default_rng(0)
    print("Microseconds for each turn\nturns batch width  forward  PyTorch  gradient  PyTorch")
    for turns, batch, width in SIZES:
        arrays = [rng.standard_normal((turns, batch, width), np.float32)]
        arrays += [0.05 * rng.standard_normal((width, width), np.float32) for _ in range(2)]
        row = []
        for function, other in [(eg.function(ours), theirs), (our_gradient, their_gradient)]:
            found, own = timed(function, list(map(eg.asarray, arrays)))
            expected, peers = timed(other, list(map(torch.tensor, arrays)))
            np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max())
            row += [own, peers]
        print(f"{turns:5} {batch:5} {width:5}", *(f"{seconds / turns * 1e6:8.0f}" for seconds in row))


if __name__ == "__main__":
    main()
