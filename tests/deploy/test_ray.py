"""`eg.RayCluster` on a local Ray instance."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

import eagerly as eg
from deploy.tools import DEMO, assert_demo_trained, attempt, need_loopback_only, run
from support import MM, T0, T1, TASKS, M, eventually

ray = pytest.importorskip("ray", reason="needs Ray, from eagerly's 'ray' extra")
pytestmark = pytest.mark.timeout(300)
CPUS = 3


@pytest.fixture(scope="module")
def address():
    need_loopback_only()
    instance = ray.init("local", num_cpus=CPUS, include_dashboard=False, object_store_memory=100 << 20)
    yield instance.address_info["address"]
    ray.shutdown()


@pytest.fixture(autouse=True)
def cpus_are_given_back(address):
    yield
    eventually(lambda: ray.available_resources().get("CPU") == CPUS, timeout=60)


def test_the_demo_trains_on_an_existing_ray_cluster(address):
    output = run(sys.executable, DEMO, "--cluster=ray", "--workers=3", env={"RAY_ADDRESS": address})
    assert_demo_trained(output, workers=3)


def test_workers_can_be_added_restarted_and_stopped():
    with eg.RayCluster(workers=1) as cluster, eg.connect(cluster) as ctx:
        assert cluster.add_worker() == TASKS[1]
        assert ctx.wait_for_workers(2) == TASKS[:2]
        eventually(lambda: ray.available_resources().get("CPU") == CPUS - 2)
        kept = eg.asarray(M, device=T0)
        lost = kept.to_device(T1)
        np.testing.assert_array_equal(lost @ lost, MM)
        assert ctx.stats()[TASKS[0]]["bytes_sent"] > 0

        before, addresses = cluster.pids, cluster.server_def
        os.kill(psutil.Process(before[TASKS[1]]).ppid(), signal.SIGKILL)  # As Ray does when it is short of memory.
        eventually(lambda: not ctx.check_alive(TASKS[1]))
        cluster.restart(TASKS[1])
        assert ctx.recover(min_workers=2) == TASKS[:2]
        assert cluster.server_def == addresses
        with eg.device(T1):
            np.testing.assert_array_equal(kept @ kept, MM)
        pids = cluster.pids
        assert pids[TASKS[0]] == before[TASKS[0]] and pids[TASKS[1]] != before[TASKS[1]]
    assert not any(map(psutil.pid_exists, pids.values()))
    cluster.close()


def test_workers_end_with_a_killed_program(address):
    script = "import eagerly as eg; cluster = eg.RayCluster(1); print(*cluster.pids.values(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"RAY_ADDRESS": address}, **pipes
    ) as program:
        worker = psutil.Process(int(next(line for line in program.stdout if line.strip().isdigit())))
        program.kill()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, timeout=60)


def test_closing_after_ray_has_shut_down_starts_no_new_ray(address):
    script = "import eagerly as eg, ray\nwith eg.RayCluster(1): ray.shutdown()\nassert not ray.is_initialized()"
    run(sys.executable, "-c", script, env={"RAY_ADDRESS": address})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"actor_options": {"num_cpus": 4}, "timeout": 1}, eg.errors.UnavailableError, "3 of Ray's 3 CPUs are free"),
        ({"actor_options": {"cpus": 1}}, eg.errors.InvalidArgumentError, "actor_options.*cpus"),
        ({"plugins": ["absent"]}, eg.errors.UnavailableError, "task:0 did not start: no module is named 'absent'"),
    ],
)
def test_a_cluster_that_cannot_start_says_why(options, error, message):
    with pytest.raises(error, match=message):
        eg.RayCluster(1, **options)


@pytest.mark.parametrize("given", ["", "127.0.0.1:1"])
def test_without_a_running_ray_the_error_says_what_to_set(tmp_path, given):
    # Ray would find this module's instance among the machine's processes, unless it cannot see them.
    hidden = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc")
    done = attempt(
        *hidden, sys.executable, DEMO, "--cluster=ray", env={"RAY_TMPDIR": str(tmp_path), "RAY_ADDRESS": given}
    )
    [line] = done.stdout.splitlines()
    assert done.returncode == 1 and "set RAY_ADDRESS" in line


@pytest.mark.parametrize("frozen", [False, True], ids=["dead", "frozen"])
def test_the_address_that_a_lost_ray_has_left_behind_is_not_waited_for(tmp_path, frozen):
    hidden = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child")
    script = "import eagerly as eg; eg.RayCluster(timeout=1)"
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if frozen:
            port.listen()
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray/ray_current_cluster").write_text(left := f"127.0.0.1:{port.getsockname()[1]}")
        done = attempt(*hidden, sys.executable, "-c", script, env={"RAY_TMPDIR": str(tmp_path)}, timeout=30)
    assert f"UnavailableError: found no Ray cluster at {left!r}" in done.stdout
