import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import eagerly as eg
from support import T0, T1, TASKS, eventually


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_cluster_grows_restarts_and_closes(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "not for these workers")
    monkeypatch.setenv("EAGERLY_SERVER_DEF", "nor is this")
    with eg.LocalCluster({"ps": 1, "worker": 1}) as cluster, eg.connect(cluster) as ctx:
        assert ctx.tasks() == list(cluster.pids) == ["/job:ps/replica:0/task:0", TASKS[0]]
        assert cluster.add_worker() == TASKS[1]
        server_def, old = cluster.server_def, cluster.pids[TASKS[0]]
        cluster.restart("/job:worker/task:0")
        assert cluster.server_def == server_def and has_ended(old)
        assert ctx.recover() == list(server_def.tasks)
        assert (eg.asarray(2, device=T0).to_device(T1) + 1).item() == 3
        with pytest.raises(eg.errors.InvalidArgumentError, match="task:7 is not in the cluster"):
            cluster.restart("/job:worker/task:7")
    assert not any(map(psutil.pid_exists, cluster.pids.values()))
    cluster.close()
    with pytest.raises(eg.errors.FailedPreconditionError, match="closed"):
        cluster.add_worker()


def test_the_token_is_needed_and_is_in_no_command_line(cluster):
    for pid in cluster.pids.values():
        assert cluster.token not in " ".join(psutil.Process(pid).cmdline())
    assert cluster.token not in repr(cluster)
    with pytest.raises(eg.errors.UnauthenticatedError):
        eg.connect(cluster.server_def)


def test_workers_import_plugins_from_the_parents_path_and_share_the_cores(tmp_path, monkeypatch):
    (tmp_path / "thread_probe.py").write_text(
        "import numpy, threadpoolctl, eagerly as eg\n"
        "@eg.register_op('ProbedThreads')\n"
        "def blas_threads(x):\n"
        "    return numpy.full_like(x, max(each['num_threads'] for each in threadpoolctl.threadpool_info()))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    with eg.LocalCluster(2, plugins=["thread_probe"]) as cluster, eg.connect(cluster):
        threads = __import__("thread_probe").blas_threads(eg.asarray(0, device=T1)).item()
    assert 1 <= threads <= max(1, os.cpu_count() // 2)


def test_a_worker_sets_up_its_threads_before_numpy_loads(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import json, os, pathlib, sys\n"
        "def note(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'numpy':\n"
        "        pathlib.Path(__file__).with_name('seen.json').write_text(json.dumps(dict(os.environ)))\n"
        "sys.addaudithook(note)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    names = ("OPENBLAS_NUM_THREADS", "OPENBLAS_THREAD_TIMEOUT", "GOMP_SPINCOUNT")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    with eg.LocalCluster(1, threads=1):
        seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen.keys() >= set(names) and seen["OPENBLAS_NUM_THREADS"] == "1"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"plugins": ["no_such_plugin"]}, "no module is named 'no_such_plugin'"),
        ({"memory_limit": "lots"}, "not a size"),
    ],
)
def test_a_worker_that_cannot_start_says_why_and_leaves_no_process(options, cause):
    before = psutil.Process().children()
    with pytest.raises(eg.errors.UnavailableError, match=f"task:0 did not start: .*{cause}"):
        eg.LocalCluster(2, **options)
    assert psutil.Process().children() == before


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2", True, {}, {"a b": 1}, {"localhost": 1}, 10**6])
def test_a_wrong_number_of_workers_is_refused(workers):
    with pytest.raises(eg.errors.InvalidArgumentError):
        eg.LocalCluster(workers)


PARENT = """
import os, signal, threading, time, eagerly as eg
made = []
thread = threading.Thread(target=lambda: made.append(eg.LocalCluster(2)))
thread.start()
thread.join()
[cluster] = made
if os.fork() == 0:
    cluster.close()
    os._exit(0)
os.wait()
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(10)
except KeyboardInterrupt:
    time.sleep(0.3)
with eg.connect(cluster, timeout=5):
    print(*cluster.pids.values(), flush=True)
    input()
"""


def test_workers_survive_ctrl_c_a_fork_and_their_starting_thread_but_not_their_parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], start_new_session=True, **pipes) as parent:
        try:
            running, frozen = map(int, parent.stdout.readline().split())
            os.kill(frozen, signal.SIGSTOP)
            eventually(lambda: psutil.Process(frozen).status() == psutil.STATUS_STOPPED)
        finally:
            parent.kill()
    try:
        eventually(lambda: has_ended(running) and has_ended(frozen))
    finally:
        if not has_ended(frozen):
            os.kill(frozen, signal.SIGKILL)


@pytest.mark.parametrize("threads", [0, 1.5, "2"])
def test_a_bad_number_of_threads_is_refused(threads):
    with pytest.raises(eg.errors.InvalidArgumentError, match="threads is a whole number"):
        eg.LocalCluster(1, threads=threads)
