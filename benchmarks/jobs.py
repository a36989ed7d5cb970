"""Whole array jobs on a mesh of two workers, on Dask with two workers, and in one NumPy process.

    python benchmarks/jobs.py [--peers-python PYTHON] [--scale N] [--memory] [JOB ...]

A job is one function for all three. Its input is in place before the clock starts, and the clock stops when the client
holds a number that depends on the whole result. `--memory` gives the largest worker's peak in place of times.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def climatology(x, hold):
    by_year = x.reshape(-1, 256, x.shape[1])
    return np.square(by_year - by_year.mean(axis=0)).mean()


def z_scores(x, hold):
    return np.abs((x - x.mean(axis=0)) / x.std(axis=0)).mean()


def clustering(x, hold):
    means = hold(x[:12])
    for _ in range(5):
        closest = np.argmax(x @ means.T - 0.5 * (means * means).sum(axis=1), axis=1)
        belongs = (closest[:, None] == np.arange(12)).astype(np.float64)
        means = hold(belongs.T @ x / belongs.sum(axis=0)[:, None])
    return np.abs(means).sum()


def regression(x, hold):
    target, weights = hold(np.sign(x[:, 0] - x[:, 2])), hold(x[0] * 0)
    for _ in range(50):
        weights = hold(weights + x.T @ (target - np.tanh(x @ weights)) / len(x))
    return np.abs(weights).sum()


def diffusion(x, hold):
    for _ in range(10):
        x = hold((x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4)
    return np.abs(x).mean()


def square(x, hold):
    return np.square(x @ x).mean()


def asymmetry(x, hold):
    return np.square(x - x.T).mean()


def orthogonalize(x, hold):
    return sum(np.abs(factor).sum() for factor in np.linalg.qr(x))


def tail_mean(x, hold):
    return x[x > 1].mean()


def order(x, hold):
    return np.abs(np.sort(x)[::997]).sum()


JOBS = {
    climatology: (4096, 8192), z_scores: (500_000, 64), clustering: (500_000, 32), regression: (64_000, 64),
    diffusion: (4000, 4000), square: (3000, 3000), asymmetry: (5000, 5000), orthogonalize: (250_000, 50),
    tail_mean: (32_000_000,), order: (16_000_000,),
}  # fmt: skip


def timed(jobs, place, hold=lambda x: x):
    for job, shape in jobs.items():
        seconds = []
        for _ in range(4):
            x = place(np.random.default_rng(0).standard_normal(shape))
            began = time.perf_counter()
            answer = float(job(x, hold))
            seconds.append(time.perf_counter() - began)
        print(json.dumps([job.__name__, statistics.median(seconds[1:]), answer]), flush=True)


def on_eagerly(jobs):
    import eagerly as eg

    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        mesh = eg.Mesh(ctx.tasks("worker"))
        timed(jobs, lambda array: (mesh.shard(array), ctx.sync())[0])


def on_dask(jobs):
    import dask.array as da
    import distributed

    def place(array):
        pieces = np.array_split(array, 4)
        futures = client.scatter(pieces, hash=False)
        x = da.concatenate(
            [da.from_delayed(f, piece.shape, piece.dtype) for f, piece in zip(futures, pieces, strict=True)]
        )
        distributed.wait(x := x.persist())
        return x

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        timed({job: shape for job, shape in jobs.items() if job is not order}, place, lambda x: x.persist())


def show_memory(jobs):
    import eagerly as eg

    def peak():
        status = [Path(f"/proc/{pid}/status").read_text() for pid in cluster.pids.values()]
        return max(int(text.split("VmHWM:")[1].split()[0]) >> 10 for text in status)

    print("| Job | A worker's share of the input, MiB | Its peak beyond that and its own size, MiB |\n|---|---|---|")
    for job, shape in jobs.items():
        with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
            idle = peak()
            x = eg.random.default_rng(0, device=eg.Mesh(ctx.tasks("worker"))).standard_normal(shape)
            float(job(x, lambda x: x))
            print(f"| {job.__name__} | {x.nbytes >> 21} | {peak() - idle - (x.nbytes >> 21)} |", flush=True)


def compare(args):
    found = {}
    for system in SYSTEMS:
        command = [args.peers_python if system == "dask" else sys.executable, *sys.argv, "--system", system]
        found[system] = {name: rest for name, *rest in map(json.loads, subprocess.check_output(command).splitlines())}
    print("| Job | eagerly, s | Times Dask | Times NumPy |\n|---|---|---|---|")
    ratios = {"dask": [], "numpy": []}
    for name, (seconds, answer) in found["eagerly"].items():
        cells = dict.fromkeys(ratios, "")
        for peer in (peer for peer in ratios if name in found[peer]):
            assert math.isclose(found[peer][name][1], answer, rel_tol=1e-6), f"{peer} has another answer for {name}"
            ratios[peer].append(found[peer][name][0] / seconds)
            cells[peer] = f"{ratios[peer][-1]:.2f}"
        print(f"| {name} | {seconds:.3f} | {' | '.join(cells.values())} |")
    print(
        "| Geometric mean | |",
        " | ".join(f"{statistics.geometric_mean(each or [1]):.2f}" for each in ratios.values()),
        "|",
    )


SYSTEMS = {"eagerly": on_eagerly, "dask": on_dask, "numpy": lambda jobs: timed(jobs, lambda array: array)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument(
        "--peers-python", default=sys.executable, help="an interpreter that has dask[array,distributed]"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each input")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--system", choices=SYSTEMS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    chosen = {}
    for job, (rows, *rest) in JOBS.items():
        if job.__name__ in args.jobs or not args.jobs:
            side = round(rows * args.scale**0.5)
            chosen[job] = (side, side) if rest == [rows] else (round(rows * args.scale), *rest)
    if args.system:
        SYSTEMS[args.system](chosen)
    else:
        show_memory(chosen) if args.memory else compare(args)
