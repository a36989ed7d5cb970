"""Shared keys in a standalone coordinator that has a state folder."""

import contextlib
import json
import resource
import signal
import subprocess
import sys

import pytest

import eagerly as eg
from eagerly import errors
from support import EAGERLY, eventually, free_port, serving

KILLED = """
import os, sys
import eagerly as eg

ctx = eg.connect(sys.argv[1], token=sys.argv[2])
ctx.coordination.set("leader", "dead")
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def start(cluster, tmp_path):
    """Starts a coordinator, always at one address and on one folder."""
    (tmp_path / "cluster.json").write_text(json.dumps(cluster.server_def.jobs))
    arguments = ("--listen", f"127.0.0.1:{free_port()}", "--server-def", tmp_path / "cluster.json")
    environment = {"EAGERLY_TOKEN": cluster.token}
    return lambda: serving("coordinator", *arguments, "--state-dir", tmp_path / "state", env=environment)


def keys_when_back(ctx):
    def listed():
        with contextlib.suppress(errors.UnavailableError):
            return [ctx.coordination.list()]

    return eventually(listed)[0]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_keys_and_counters_outlive_a_restart(cluster, start, tmp_path, fault):
    with start() as first, eg.connect(first.address, token=cluster.token) as ctx:
        keys = ctx.coordination
        for key, value in {"text": "old", "bytes": b"\0\xff", "gone/a": "1", "gone/b": "2"}.items():
            keys.set(key, value)
        keys.set("text", "é", overwrite=True)
        keys.delete("gone")
        assert keys.increment("rank", 5) == 5
        first.send_signal(fault)
        first.wait()
        with start(), eg.connect(first.address, token=cluster.token) as newcomer:
            kept = {"bytes": b"\0\xff", "rank": "5", "text": "é"}
            assert newcomer.coordination.list() == keys_when_back(ctx) == kept
            assert keys.increment("rank") == 6
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "state", *(tmp_path / "state").iterdir()))


def test_a_job_that_has_died_stays_dead_through_a_restart(cluster, start):
    with start() as first:
        with eg.connect(first.address, token=cluster.token) as ctx:
            ctx.coordination.set("config", "kept")
        subprocess.run([sys.executable, "-c", KILLED, first.address, cluster.token])
        eg.connect(first.address, token=cluster.token).close()  # It uses no key, and so starts no job.
        first.terminate()
        first.wait()
    with start() as second, eg.connect(second.address, token=cluster.token) as ctx:
        assert ctx.coordination.list() == {"config": "kept"}


def test_a_change_that_the_disk_refuses_is_not_made(cluster, start):
    with start() as process, eg.connect(process.address, token=cluster.token) as ctx:
        ctx.coordination.set("a", "old")
        limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(errors.EagerlyError, match="cannot keep keys in"):
            ctx.coordination.set("a", "new" * 100_000, overwrite=True)
        assert ctx.coordination.get("a") == "old"
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
        assert ctx.coordination.increment("b") == 1


def test_a_folder_that_cannot_be_used_is_refused(start, tmp_path):
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/keys.sqlite").write_bytes(b"oops" * 1000)
    with start():
        for name, why in {"state": "another coordinator", "damaged": "delete it", "cluster.json": "exists"}.items():
            command = [*EAGERLY, "coordinator", "--listen", "127.0.0.1:0", "--state-dir", tmp_path / name]
            done = subprocess.run(command, capture_output=True, text=True, timeout=20)
            assert done.returncode == 1 and why in done.stderr and "Traceback" not in done.stderr
