"""How the cost of a traced function grows with its graph.

    python benchmarks/tracing.py

The graph is a chain of multiplications and additions that changes worker every 100 nodes. Tracing runs the Python
code. Registering is the rest of the first call: placing, partitioning, sending, checking, optimising and compiling.
"""

import random
import time

import eagerly as eg

WORKERS = ("/job:worker/task:0", "/job:worker/task:1")
SIZES = (1_000, 10_000)
REPEATS = 3


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(nodes):
    """Seconds to trace, to register, and to call again."""
    # A worker that still has an identical function is not sent it again, so each graph gets a constant of its own.
    tracing, own = [], random.random()

    def build(y):
        for block in range(nodes // 100):
            with eg.device(WORKERS[block % 2]):
                y = y + own
                for _ in range(50):
                    y = y * half + half
        return y

    @eg.function
    def chain(x):
        start = time.perf_counter()
        y = build(x)
        tracing.append(time.perf_counter() - start)
        return y

    half, x = eg.asarray(0.5, device=WORKERS[0]), eg.zeros(4, device=WORKERS[0])
    first = timed(lambda: chain(x).numpy())
    again = min(timed(lambda: chain(x).numpy()) for _ in range(5))
    assert abs(chain(x).numpy() - 1).max() < 1e-6
    return tracing[0], first - tracing[0] - again, again


def first_adam_step(ctx, count):
    """Seconds for the first call of a traced step over this many variables, until the worker has run it."""
    with eg.device(WORKERS[0]):
        variables, gradients = [eg.Variable(eg.ones(8)) for _ in range(count)], [eg.ones(8) for _ in range(count)]
    step = eg.function(eg.optim.Adam(variables).apply)
    ctx.sync()
    return timed(lambda: (step(gradients), ctx.sync()))


def main():
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        measure(200)
        print(f"{'nodes':>7} {'trace':>10} {'register':>10} {'call':>10}   microseconds for each node")
        for nodes in SIZES:
            best = map(min, zip(*(measure(nodes) for _ in range(REPEATS)), strict=True))
            print(f"{nodes:7,}", *(f"{seconds / nodes * 1e6:10.2f}" for seconds in best))
        # Each count differs, so that the worker does not have the function already.
        seconds = min(first_adam_step(ctx, 1_000 + more) for more in range(REPEATS))
        print(f"The first Adam step over 1,000 variables takes {seconds:.2f} s")


if __name__ == "__main__":
    main()
