"""A worker's peak memory against its limit and with `eg.remat`, and the speed of spilling. It needs Linux.

python benchmarks/memory.py [--limit MIB] [--spill-dir FOLDER]
"""

import argparse
import time
from pathlib import Path

import numpy as np

import eagerly as eg

PARTS = 64  # Together they have four times the limit.


def peak_of(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def block(x, *weights):
    for each in weights:
        x = eg.tanh(x @ each) * x
    return x


def backward_pass(block):
    """The MiB that a traced gradient of six blocks of four layers adds to a worker's peak. A layer gives 8 MiB."""

    def loss(weights, x):
        for at in range(0, len(weights), 4):
            x = block(x, *weights[at : at + 4])
        return eg.sum(x)

    with eg.LocalCluster(1) as cluster, eg.connect(cluster) as ctx, eg.device("/job:worker/task:0"):
        weights, x = [eg.random.normal((64, 64)) / 8 for _ in range(24)], eg.random.normal((32768, 64))
        ctx.sync()
        before = peak_of(*cluster.pids.values())
        eg.function(eg.grad(loss))(weights, x)[0].numpy()
        return (peak_of(*cluster.pids.values()) - before) >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=512, metavar="MIB")
    parser.add_argument("--spill-dir")
    arguments = parser.parse_args()
    limit = arguments.limit << 20
    size = limit // PARTS  # Elements of four bytes.
    with eg.LocalCluster(1, memory_limit=limit, spill_dir=arguments.spill_dir) as cluster, eg.connect(cluster) as ctx:
        ((task, pid),) = cluster.pids.items()

        def measure(name, work, nbytes=0):
            Path(f"/proc/{pid}/clear_refs").write_text("5")
            start, result = time.perf_counter(), work()
            ctx.sync()
            seconds = time.perf_counter() - start
            peak = peak_of(pid)
            spilled, speed = ctx.stats()[task]["spilled_bytes"], f"{nbytes / seconds / 1e9:5.2f} GB/s" if nbytes else ""
            print(f"{name:28} peak {peak / limit:4.0%} of the limit, {spilled >> 20:6,} MiB on disk  {speed}")
            return result

        def refill(call, *shape):
            x = eg.random.normal(shape)
            for part in held[:20]:
                eg.max(part)
            ctx.sync()
            measure(f"{call.__name__} on a full worker", lambda: call(x))

        with eg.device(task):
            held = measure(
                "make four times the limit", lambda: [eg.full((size,), 1.0) for _ in range(PARTS)], 4 * limit
            )
            measure("read it all", lambda: [eg.max(part) for part in held], 4 * limit)
            measure("fetch it all", lambda: [part.numpy()[-1] for part in held], 4 * limit)
            array = np.ones(size, np.float32)
            measure("upload the limit", lambda: [eg.asarray(array, device=task) for _ in range(PARTS // 4)], limit)
            for call in eg.sort, eg.argsort, eg.unique_all, eg.fft.rfft:
                refill(call, size // 2)
            for call in eg.linalg.qr, eg.linalg.svd, eg.linalg.inv:
                refill(call, *[int((size // 4) ** 0.5)] * 2)
    print(f"a backward pass takes {backward_pass(block)} MiB, and {backward_pass(eg.remat(block))} MiB with remat")


if __name__ == "__main__":
    main()
