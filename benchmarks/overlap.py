"""What a traced step gains over a slow link by all-reducing its gradients during the backward pass.

    python benchmarks/overlap.py [--mbit 1000]

Two workers use TCP in a network namespace of their own, whose loopback `tc` limits to this rate in each direction.
An all-reduce with a timeout is never overlapped, which gives the step to compare with.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import numpy as np

import eagerly as eg

LAYERS, WIDTH, BATCH, TURNS = 12, 512, 2048, 12
WAYS = {
    "overlapped": eg.collectives.all_reduce,
    "after the backward pass": lambda gradients: eg.collectives.all_reduce(gradients, timeout=60),
    "no all-reduce": lambda gradients: gradients,
}


def make_step(replicas, reduce):
    rng = np.random.default_rng(0)
    initial = [rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for _ in range(LAYERS)]
    weights = [eg.Variable(each, device=replicas) for each in initial]
    optimizer, batch = eg.optim.Adam(weights), replicas.shard(rng.standard_normal((BATCH, WIDTH), np.float32))

    @eg.function
    def step(x):
        with eg.GradientTape() as tape:
            for w in weights:
                x = eg.tanh(x @ w)
            loss = eg.mean(x * x)
        optimizer.apply(reduce(tape.gradient(loss, weights)))

    return lambda: step(batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=1000)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv, "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    limit = ["rate", f"{2 * options.mbit}mbit", "burst", "256k", "latency", "100ms"]  # Both directions share it.
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", "tbf", *limit], check=True)
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster, transport="tcp") as ctx:
        replicas = eg.ParallelDevice(ctx.tasks("worker"))
        steps = {name: make_step(replicas, reduce) for name, reduce in WAYS.items()}
        seconds = {name: [] for name in steps}
        for _ in range(TURNS):
            for name, step in steps.items():
                start = time.perf_counter()
                with eg.device(replicas):
                    step()
                ctx.sync()
                seconds[name].append(time.perf_counter() - start)
    for name, each in seconds.items():
        print(f"{name:24} {statistics.median(each[2:]) * 1e3:4.0f} ms")


if __name__ == "__main__":
    main()
