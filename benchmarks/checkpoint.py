"""Saves and restores 1 GiB with eagerly and, if it is installed, TensorFlow, and opens 10,000 names.

    python benchmarks/checkpoint.py [--mib 1024] [--tensors 16] [--rounds 5] [--directory DIR]

Each case runs in a process of its own, and the cases take turns, so that they meet the same noise.
Times are medians. Restores read from the page cache. TensorFlow's save does not sync, while ours
does, so it is timed both ways. Memory is how far the client's peak rises above its level before the call.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

CASES = ["local variables", "2 workers, shared disk", "2 workers, through the client"]
TENSORFLOW_CASES = ["TensorFlow", "TensorFlow, then fsync"]


def proc_number(file, field):
    return int(next(line for line in Path("/proc/self", file).open() if line.startswith(field)).split()[1])


def measured(action):
    """Seconds, and the rise of peak resident memory in MB."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = proc_number("status", "VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - start, (proc_number("status", "VmHWM") - before) * 1024 / 1e6


def on_eagerly(case, arrays, prefix):
    import eagerly as eg

    with contextlib.ExitStack() as stack:
        devices, shared = [None], None
        if case != CASES[0]:
            stack.enter_context(eg.connect(stack.enter_context(eg.LocalCluster(workers=2))))
            devices, shared = ["/job:worker/task:0", "/job:worker/task:1"], case == CASES[1]
        state = {}
        for n, array in enumerate(arrays):
            state[n] = eg.Variable(array, device=devices[n % len(devices)])
            state[n][0].item()
        yield (
            lambda: eg.checkpoint.save(prefix, state, shared=shared),
            lambda: [variable.assign_add(variable)[0].item() for variable in state.values()],
            lambda: eg.checkpoint.restore(prefix, state, shared=shared),
            lambda: [variable[-1].item() for variable in state.values()],
        )


def on_tensorflow(case, arrays, prefix):
    import tensorflow as tf

    variables = [tf.Variable(array) for array in arrays]
    checkpoint = tf.train.Checkpoint(variables=variables)

    def save():
        checkpoint.write(prefix)
        for path in Path(prefix).parent.iterdir() if case == TENSORFLOW_CASES[1] else ():
            with path.open("rb") as file:
                os.fsync(file.fileno())

    yield (
        save,
        lambda: [variable.assign_add(variable) for variable in variables],
        lambda: checkpoint.read(prefix).assert_consumed(),
        lambda: [float(variable[-1]) for variable in variables],
    )


def serve(case, options, pipe):
    """Does one round whenever it is asked to."""
    size = (options.mib << 18) // options.tensors
    arrays = (np.random.default_rng(n).random(size, np.float32) for n in range(options.tensors))
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        setup = on_tensorflow if case in TENSORFLOW_CASES else on_eagerly
        for save, change, restore, sample in setup(case, arrays, f"{directory}/model"):
            expected = sample()
            pipe.send(None)
            while pipe.recv():
                saved = measured(save)
                os.sync()  # Or what TensorFlow left unwritten would slow whatever comes next.
                change()
                restored = measured(restore)
                assert sample() == expected
                for path in Path(directory).iterdir():
                    path.unlink()
                os.sync()
                pipe.send((*saved, *restored))


def compare(options):
    cases = CASES + (TENSORFLOW_CASES if importlib.util.find_spec("tensorflow") else [])
    spawn, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for case in cases:
        pipes[case], theirs = spawn.Pipe()
        processes.append(spawn.Process(target=serve, args=(case, options, theirs)))
        processes[-1].start()
        theirs.close()
        pipes[case].recv()
    rounds = {case: [] for case in cases}
    for turn in range(options.rounds):
        # The disk is still busy with what the last case deleted, so none should always follow the same one.
        for case, pipe in random.Random(turn).sample(list(pipes.items()), len(pipes)):
            pipe.send(True)
            rounds[case].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()

    largest = (options.mib << 20) / options.tensors / 1e6
    print(f"{options.mib} MiB in {options.tensors} tensors of {largest:.0f} MB, {options.rounds} rounds")
    print(f"{'':32}{'save s':>10}{'memory MB':>11}{'restore s':>11}{'memory MB':>11}")
    for case, figures in rounds.items():
        save_s, save_mb, restore_s, restore_mb = zip(*figures, strict=True)
        print(
            f"{case:32}{statistics.median(save_s):10.2f}{max(save_mb):11.0f}"
            f"{statistics.median(restore_s):11.2f}{max(restore_mb):11.0f}"
        )


def beside_an_upload(options):
    """The link's own speed is that of assigning the same values from the client's memory."""
    import eagerly as eg

    arrays = {n: np.full((options.mib << 18) // options.tensors, n, np.float32) for n in range(options.tensors)}
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as directory,
        eg.LocalCluster(workers=2) as cluster,
        eg.connect(cluster, transport="tcp") as context,
    ):
        prefix = eg.checkpoint.save(f"{directory}/model", arrays)
        state = {n: eg.Variable(array, device=context.tasks()[n % 2]) for n, array in arrays.items()}

        def upload():
            # A restore too holds all the new values before it assigns any.
            for n, value in [(n, eg.asarray(array, device=state[n].device)) for n, array in arrays.items()]:
                state[n].assign(value)
            context.sync()

        actions = upload, lambda: eg.checkpoint.restore(prefix, state, shared=False)
        rounds = [[measured(action)[0] for action in actions] for _ in range(options.rounds)]
    uploading, restoring = np.median(rounds, axis=0)
    print(f"Over TCP: {restoring:.2f} s to restore through the client, {uploading:.2f} s to upload from its memory")


def open_many_names(options):
    import eagerly as eg

    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        prefix = eg.checkpoint.save(f"{directory}/model", {f"layer_{n}/w": np.ones(1024) for n in range(10_000)})
        before, start = proc_number("io", "rchar"), time.perf_counter()
        names = len(eg.checkpoint.load(prefix).shapes)
        seconds, read = time.perf_counter() - start, proc_number("io", "rchar") - before
        index, data = (os.path.getsize(f"{prefix}.{suffix}") for suffix in ("index", "data-00000-of-00001"))
    print(f"Opening {names:,} names: {seconds:.2f} s, {read:,} bytes read (index {index:,}, data {data:,})")


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", default=".", help="where to write; /tmp may be in memory")
    arguments = parser.parse_args()
    compare(arguments)
    beside_an_upload(arguments)
    open_many_names(arguments)
