"""Many clients, ever-changing constants and shapes, and connections cut at random. Linux only.

It fails unless every result is exact, and memory, threads and file descriptors stay flat in every process. Once the
clients have left, the workers must also be back where they began, with no shared segment and no spilled file.
"""

import argparse
import contextlib
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import eagerly as eg
from harness import print_table

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from certificates import secured_cluster
from faults import cutting

STAGES = 10
OPS_PER_ROUND = 7  # Two fills, a sum, a product, an update, and both halves of a copy.
ALLOWED_GROWTH = {"MB": 25, "threads": 4, "descriptors": 16}
# The spill folder keeps two locks once it is made, and gRPC's pool keeps a thread for each call that it had at once.
ALLOWED_AT_REST = {"MB": 15, "threads": 8, "descriptors": 2}
BALLAST_ELEMENTS = 1 << 19


def client(number, jobs, token, rounds, ballast_mib, stage_over, verdicts):
    rng, expected = random.Random(number), 0
    with eg.connect(jobs, token=token, transport=("auto", "tcp", "grpc")[number % 3]) as context:
        total = eg.Variable(np.int64(0), device=context.tasks()[0])
        ballast = [eg.full(BALLAST_ELEMENTS, np.int32(n), device=context.tasks()[1]) for n in range(ballast_mib // 2)]
        for _ in range(STAGES):
            for step in range(rounds):
                if ballast and step % 20 == 0:
                    which = rng.randrange(len(ballast))
                    ballast[which] = ballast[which] + 0
                    total.assign_add(eg.astype(eg.max(ballast[which]), eg.int64))
                    expected += which
                size, value, factor = rng.randrange(1, 2000), rng.randrange(10**6), rng.randrange(1, 100)
                size += 50_000 * (step % 200 == 0)
                with eg.device(context.tasks()[1]):
                    part = eg.sum(eg.full(size, value) * eg.full(1, factor))
                total.assign_add(part)
                expected += size * value * factor
            verdicts.put(total.item() == expected)
            stage_over.wait()
            stage_over.wait()
        verdicts.put(sum(each["ops"] for each in context.stats().values()))


def usage(pid):
    process = psutil.Process(pid)
    return {"MB": process.memory_info().rss / 1e6, "threads": process.num_threads(), "descriptors": process.num_fds()}


def at_rest(cluster, folder):
    """What each worker holds some seconds after one more client has used it and left."""
    with eg.connect(cluster.server_def, token=cluster.token) as context:
        context.stats()
    time.sleep(5)
    files = len(list(folder.glob("*/[0-9]*")))
    return {
        name: usage(pid) | {"segments": Path(f"/proc/{pid}/maps").read_text().count("memfd:"), "files": files}
        for name, pid in cluster.pids.items()
    }


@contextlib.contextmanager
def workers(args):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder, limit = Path(name), args.spill << 20
        if args.tls:
            cluster = secured_cluster(folder, 2, f"--spill-dir={folder}", *[f"--memory-limit={limit}"] * bool(limit))
        else:
            cluster = eg.LocalCluster(2, memory_limit=limit or None, spill_dir=folder)
        with cluster as started:
            yield started, folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--ops", type=int, default=1_000_000, help="in all")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--spill", type=int, default=0, metavar="MIB", help="a memory limit; one worker holds twice it")
    args = parser.parse_args()
    spawn, rng, began = multiprocessing.get_context("spawn"), random.Random(0), time.monotonic()
    stage_over, verdicts = spawn.Barrier(args.clients + 1, timeout=600), spawn.SimpleQueue()
    rounds = -(-args.ops // (args.clients * STAGES * OPS_PER_ROUND))
    with workers(args) as (cluster, folder):
        first = at_rest(cluster, folder)
        shared = (cluster.server_def.jobs, cluster.token, rounds, 2 * args.spill // args.clients, stage_over, verdicts)
        clients = [spawn.Process(target=client, args=(number, *shared), daemon=True) for number in range(args.clients)]
        for each in clients:
            each.start()
        pids = cluster.pids | {f"client {number}": each.pid for number, each in enumerate(clients)}
        history, cuts = [], 0
        for _ in range(STAGES):
            with cutting(cluster.pids.values(), lambda: rng.uniform(0.2, 1.5)) as counts:
                stage_over.wait()
            if not all(verdicts.get() for _ in clients):
                raise SystemExit("a total is wrong")
            time.sleep(1)  # Links that were just cut finish resuming.
            history.append({name: usage(pid) for name, pid in pids.items()})
            if args.spill and not any(folder.glob("*/[0-9]*")):
                raise SystemExit("nothing is spilled")
            cuts += sum(counts)
            stage_over.wait()
        ops = sum(verdicts.get() for _ in clients)
        for each in clients:
            each.join()
        last = at_rest(cluster, folder)
    print(f"{ops:,} ops and {cuts:,} cut connections in {time.monotonic() - began:.0f} s; every total is exact.\n")

    # The bounded tables fill and empty in cycles, so peaks are compared, after the first stages have filled them.
    halves = history[2 : STAGES // 2 + 1], history[STAGES // 2 + 1 :]
    peaks = {
        name: {kind: [max(each[name][kind] for each in half) for half in halves] for kind in ALLOWED_GROWTH}
        for name in pids
    }
    rows = [[name, *(f"{early:.0f}, {late:.0f}" for early, late in kinds.values())] for name, kinds in peaks.items()]
    print_table(["peaks (early, late)", *ALLOWED_GROWTH], rows)
    for name, kinds in peaks.items():
        for kind, (early, late) in kinds.items():
            if late - early > ALLOWED_GROWTH[kind]:
                raise SystemExit(f"{name} grew from {early:.0f} to {late:.0f} {kind}")

    rows = [[name, *(f"{first[name][kind]:.0f}, {end:.0f}" for kind, end in last[name].items())] for name in last]
    print_table(["at rest (first, last)", *next(iter(last.values()))], rows)
    for name, kinds in last.items():
        for kind, end in kinds.items():
            if end - first[name][kind] > ALLOWED_AT_REST.get(kind, 0):
                raise SystemExit(f"{name} began with {first[name][kind]:.0f} {kind}, and ended with {end:.0f}")


if __name__ == "__main__":
    main()
