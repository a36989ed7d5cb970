"""Dead clients do not hurt the living."""

import os
import subprocess
import sys

import psutil
import pytest

import eagerly as eg
from eagerly_server.worker.service import MOST_CONTEXTS
from support import T0, TASKS, eventually, worker_counters


def killed_after(cluster, script):
    code = f"import eagerly as eg; JOBS, T0 = {cluster.server_def.jobs!r}, {T0!r}\n{script}\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | {"EAGERLY_TOKEN": cluster.token}, **pipes
    ) as client:
        assert client.stdout.readline() == b"\n"
        client.kill()


@pytest.fixture
def own_cluster():
    with eg.LocalCluster(workers=1) as cluster:
        yield cluster


def test_a_dead_clients_endless_loop_stands_still(own_cluster):
    script = """
eg.connect(JOBS)
turns = eg.Variable(0, shared_name="turns", device=T0)
eg.while_loop(lambda x: x > 0, lambda x: x + 0 * turns.assign_add(1), eg.asarray(1, device=T0))
with eg.connect(JOBS):
    while not eg.Variable.open("turns", device=T0).item():
        pass
"""
    killed_after(own_cluster, script)
    worker = psutil.Process(own_cluster.pids[TASKS[0]])
    eventually(lambda: worker.cpu_percent(0.3) < 5, timeout=20)
    with eg.connect(own_cluster):
        turns = eg.Variable.open("turns", device=T0)
        assert len({turns.item() for _ in range(200)}) == 1
        assert worker_counters(own_cluster, TASKS[0])["contexts"] == 2, "its lease has not ended"


def test_dead_clients_make_room_for_a_new_one_and_live_ones_keep_theirs(own_cluster):
    with eg.connect(own_cluster):
        kept = eg.ones(1, device=T0)
        assert kept.item() == 1
        script = f"""
held = []
for _ in range({MOST_CONTEXTS - 1}):
    held.append(eg.connect(JOBS).__enter__())
    held.append(eg.ones(1, device=T0))
    held[-1].item()
"""
        killed_after(own_cluster, script)
        assert worker_counters(own_cluster, TASKS[0])["contexts"] == MOST_CONTEXTS
        with eg.connect(own_cluster):
            assert eg.ones(1, device=T0).item() == 1
        assert (kept + 1).item() == 2
