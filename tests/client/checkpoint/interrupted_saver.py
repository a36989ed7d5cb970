"""Saves again and again in forked children, and interrupts each at a later point than the one before.

Usage: interrupted_saver.py DIRECTORY prefix|manager kill|interrupt|fill. Each attempt starts from a checkpoint
of ones, tries to save twos, and leaves its files in DIRECTORY/ATTEMPT. The last attempt is the one that succeeds.
"""

import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

import eagerly as eg

CHANGE_THE_DISK = {"open", "write", "flush", "fsync", "replace", "rename", "unlink", "remove", "mkdir"}


def save(directory, kind, value):
    state = {"a": np.full(50, value), "b": value}
    if kind == "prefix":
        eg.checkpoint.save(directory / "m", state)
    else:
        eg.checkpoint.Manager(directory, keep=1).save(value, state)


def signal_at(point, number):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in CHANGE_THE_DISK and next(calls) == point:
            signal.raise_signal(number)

    sys.setprofile(watch)


INTERRUPTIONS = {
    "kill": lambda point: signal_at(point, signal.SIGKILL),
    "interrupt": lambda point: signal_at(point, signal.SIGINT),
    "fill": lambda point: resource.setrlimit(resource.RLIMIT_FSIZE, (point * 50, point * 50)),
}


def main(root, kind, how):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    save(root / "start", kind, 1)
    for attempt in itertools.count():
        shutil.copytree(root / "start", root / str(attempt))
        if not (child := os.fork()):
            try:
                INTERRUPTIONS[how](attempt)
                save(root / str(attempt), kind, 2)
            except (KeyboardInterrupt, eg.errors.ResourceExhaustedError):
                os._exit(3)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 3, -signal.SIGKILL)
        if status == 0:
            print(attempt + 1)
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
