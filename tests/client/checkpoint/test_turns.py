"""Several savers on one machine, in one directory."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import eagerly as eg
from checkpoint_samples import names_in
from eagerly import errors
from eagerly.checkpoint import Manager, load, save
from eagerly_core.checkpoint import turns
from faults import freeze
from support import T0

SLOW_SAVER = """
import os, sys
import eagerly as eg

def sync_when_told(descriptor, sync=os.fsync):
    os.fsync = sync
    print(flush=True)
    input()

os.fsync = sync_when_told
try:
    eg.checkpoint.save(sys.argv[1], {"w": 1})
    print("saved")
except eg.errors.AbortedError:
    print("overtaken")
"""


@contextlib.contextmanager
def slow_saver(prefix):
    """A process in the middle of a save, which goes on when it is sent a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SLOW_SAVER, prefix], text=True, **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_a_saver_waits_for_one_that_is_slow_but_not_for_one_that_is_frozen(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_FROZEN_SECONDS", 2)
    for name in "ab":
        (tmp_path / name).mkdir()
    with ThreadPoolExecutor() as pool, slow_saver(tmp_path / "a/m") as slow, slow_saver(tmp_path / "b/m") as frozen:
        behind_slow = pool.submit(save, tmp_path / "a/m", {"w": 2})
        freeze(frozen.pid)
        save(tmp_path / "b/m", {"w": 2})
        assert not wait([behind_slow], 2).done
        os.kill(frozen.pid, signal.SIGCONT)
        assert [each.communicate("\n")[0] for each in (slow, frozen)] == ["saved\n", "overtaken\n"]
    for name in "ab":
        assert load(tmp_path / name / "m")["w"] == 2
        assert {each.split(".")[0] for each in names_in(tmp_path / name)} == {"m"}


@pytest.mark.parametrize("device", [None, T0], ids=["local", "remote"])
def test_cancel_ends_the_wait_for_another_saver(ctx, tmp_path, device):
    state = {"w": eg.Variable(2, device=device)}
    ctx.sync()
    with ThreadPoolExecutor() as pool, slow_saver(tmp_path / "m") as slow:
        for waiting in (pool.submit(save, tmp_path / "m", state), pool.submit(Manager(tmp_path).save, 1, state)):
            while not wait([waiting], 0.5).done:
                ctx.cancel()
            with pytest.raises(errors.CancelledError):
                waiting.result()
        assert slow.communicate("\n")[0] == "saved\n"
    assert load(tmp_path / "m")["w"] == 1
