"""Setting and updating a context's cluster."""

import contextlib
import json
import select
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import eagerly as eg
from eagerly import errors
from support import EAGERLY, LOCAL, T0, T1, T2, T3, TASKS, eventually, free_port, serving


@pytest.fixture(scope="module")
def own():
    with eg.LocalCluster(workers=4) as cluster:
        yield cluster


@pytest.fixture
def workers(own):
    """`workers(0, 2)` is a cluster of those tasks; `workers(0, t1=3)` puts the fourth process at task 1."""
    at = own.server_def.jobs["worker"]
    return lambda *same, **moved: {"worker": {i: at[i] for i in same} | {int(k[1:]): at[i] for k, i in moved.items()}}


@pytest.fixture(params=["auto", "grpc"])
def context(request, own, workers):
    with eg.connect(workers(0, 1, 2), token=own.token, transport=request.param, timeout=10) as context:
        yield context


def test_setting_a_cluster_lists_its_devices_with_gaps_allowed(own, workers):
    with eg.Context(token=own.token) as context:
        with pytest.raises(errors.FailedPreconditionError, match="set_server_def"):
            context.update_server_def(workers(0))
        context.set_server_def(workers(0, 3))
        assert list(map(str, context.devices)) == [LOCAL, T0, T3]


def test_a_server_def_that_names_its_own_task_renames_the_local_device_and_frees_its_port(own, workers):
    port, threads = free_port(), set(threading.enumerate())
    cluster = {"worker": workers(1)["worker"] | {0: f"127.0.0.1:{port}"}}
    with eg.Context(token=own.token) as context:
        context.set_server_def({"cluster": cluster, "task": {"type": "worker", "index": 0}})
        assert list(map(str, context.devices)) == [T0, T1]
        x = eg.ones(2)
        assert (str(x.device), x.to_device(T1).to_device(T0).numpy().tolist()) == (T0, [1, 1])
        assert (context.server_def.job, context.server_def.task) == ("worker", 0)
    socket.create_server(("127.0.0.1", port)).close()
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_set_discards_remote_state_and_old_names(context, own):
    at = own.server_def.jobs["worker"]
    context.set_server_def({"a": [at[0]]})
    x = eg.ones(1, device="/job:a")
    context.set_server_def({"a": [at[0]]})
    with pytest.raises(errors.AbortedError, match="set_server_def"):
        x.numpy()
    context.set_server_def({"b": [at[0]]})
    with pytest.raises(errors.InvalidArgumentError, match="unknown device"):
        eg.ones(1, device="/job:a")
    assert eg.ones(1, device="/job:b").item() == 1


def test_an_update_with_the_same_cluster_changes_nothing(context):
    x, devices = eg.ones(1, device=T1), context.devices
    context.update_server_def(context.server_def)
    assert (x.item(), context.devices) == (1, devices)


def test_an_added_task_works_with_old_tensors_and_functions_also_after_it_is_added_again(context, workers):
    ones, multiply = eg.ones((2, 2), device=T1), eg.function(eg.matmul)
    multiply(ones, ones)
    for _ in range(2):
        context.update_server_def(workers(0, 1, 2, 3))
        more = eg.ones((2, 2), device=T3)
        for where in (T3, T2):
            with eg.device(where):
                assert (ones @ more).numpy().tolist() == multiply(ones, more).numpy().tolist() == [[2, 2], [2, 2]]
        context.update_server_def(workers(0, 1, 2))


def test_a_removed_task_is_unknown_and_its_handles_are_aborted(context, workers):
    kept, lost = eg.ones(1, device=T1), eg.ones(1, device=T2)
    rescued = lost.to_device(T1)
    context.update_server_def(workers(0, 1))
    for device in (T2, lost.device):
        with pytest.raises(errors.InvalidArgumentError, match="unknown device"):
            eg.ones(1, device=device)
    with pytest.raises(errors.AbortedError, match="left the cluster"):
        lost.numpy()
    assert (kept + rescued).item() == 2


def test_a_task_at_a_new_address_loses_its_variables_and_works_again(context, workers):
    kept, lost = (eg.Variable(eg.ones(1, device=device)) for device in (T0, T1))
    with eg.device(T1):
        context.update_server_def(workers(0, 2, t1=3))
        for use in (lost.numpy, lambda: lost.assign([2.0]), lambda: kept + lost, eg.function(lambda: kept + lost)):
            with pytest.raises(errors.AbortedError):
                use()
        assert (kept + 1).item() == 2


@pytest.mark.parametrize("change", ["set_server_def", "update_server_def"])
def test_a_dead_address_leaves_the_old_cluster_in_force(own, workers, change):
    with eg.connect(workers(0, 1), token=own.token, timeout=1) as context:
        x, dead = eg.ones(1, device=T1), f"127.0.0.1:{free_port()}"
        with pytest.raises(errors.UnavailableError, match=dead):
            getattr(context, change)({"worker": workers(0, 1)["worker"] | {2: dead}})
        assert (context.tasks(), x.item()) == (TASKS[:2], 1)
        context.update_server_def(workers(0, 1, 2))
        assert x.to_device(T2).item() == 1


def test_a_worker_that_starts_within_the_timeout_is_accepted():
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(eg.connect, {"worker": [address]})
        with serving("worker", "--listen", address), connecting.result():
            assert eg.ones(1, device=T0).item() == 1


def test_calls_pending_on_one_task_finish_when_another_is_replaced(context, workers, gate):
    start = gate.closed(context, T1) + eg.ones(1, device=T2).to_device(T1)
    pending = [start * k for k in range(10)]
    threading.Timer(0.2, gate.open).start()
    context.update_server_def(workers(0, 1, t2=3))
    assert [each.item() for each in pending] == [2 * k for k in range(10)]


def test_updates_may_race_with_calls(context, workers):
    done = threading.Event()

    def call(device):
        x, count = eg.zeros((), dtype=eg.int64, device=device), 0
        while not done.is_set():
            x, count = (x + 1).to_device(T0).to_device(device), count + 1
            assert x.item() == count
        return count

    with ThreadPoolExecutor(2) as pool:
        counts = pool.map(call, [T0, T1])
        try:
            for step in range(30):
                context.update_server_def(workers(0, 1, t2=2 + step % 2))
                assert eg.ones(1, device=T2).to_device(T1).item() == 1
        finally:
            done.set()
        assert min(counts) > 0


def test_the_alive_check_needs_no_context_on_the_worker_and_new_workers_are_taken_in():
    with eg.LocalCluster(1) as cluster, eg.connect(cluster) as context:
        assert context.check_alive("/job:worker/task:0")
        with pytest.raises(errors.DeadlineExceededError, match="task:0"):
            context.wait_for_workers(2, timeout=0.2)
        cluster.add_worker("ps")
        assert context.wait_for_workers(2) == ["/job:ps/replica:0/task:0", TASKS[0]]
        assert eg.ones(1, device="/job:ps").item() == 1
        psutil.Process(cluster.pids[TASKS[0]]).kill()
        eventually(lambda: not context.check_alive(TASKS[0]))


def test_apply_changes_the_cluster_for_clients_that_are_connected(own, workers, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGERLY_TOKEN", own.token)

    def apply(cluster):
        (tmp_path / "cluster.pb").write_bytes(eg.ServerDef.parse(cluster).to_proto().SerializeToString())
        subprocess.run([*EAGERLY, "apply", tmp_path / "cluster.pb", "--coordinator", coordinator.address], check=True)

    with serving("coordinator", "--listen", "127.0.0.1:0") as coordinator:
        apply(workers(0, 1))
        with eg.connect(coordinator.address) as context:
            x = eg.ones(1, device=T0)
            apply(workers(0, 2))
            assert x.to_device(T2).item() == 1
            assert context.recover() == [TASKS[0], TASKS[2]]

            coordinator.kill()
            assert (x.to_device(T2) + 1).item() == 2, "direct links do not need the coordinator"


def test_a_client_can_be_a_task_of_a_standalone_coordinators_cluster(coordinator, cluster):
    with eg.connect(coordinator, token=cluster.token, job="chief", task=0) as context:
        assert context.tasks() == ["/job:chief/replica:0/task:0", *TASKS[:3]]
        x = eg.ones(2)
        assert (x.device.task, x.to_device(T1).to_device(x.device).numpy().sum()) == (context.tasks()[0], 2)


@contextlib.contextmanager
def gateway(target):
    """A port that leads to `target` while `is_open` is set, and otherwise drops each connection."""
    is_open, stopped = threading.Event(), threading.Event()

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", target)) as onward:
                other = {self.request: onward, onward: self.request}
                while is_open.is_set() and not stopped.is_set():
                    for ready in select.select(list(other), [], [], 0.05)[0]:
                        if not (data := ready.recv(1 << 16)):
                            return
                        other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever, 0.05)
        is_open.set()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", is_open
        finally:
            stopped.set()
            server.shutdown()


@pytest.mark.parametrize("route", ["direct", "relay"])
def test_workers_that_have_not_yet_rejoined_a_restarted_coordinator_keep_their_state(route):
    port = free_port()
    with contextlib.ExitStack() as stack:
        way, is_open = stack.enter_context(gateway(port))
        first = stack.enter_context(serving("coordinator", "--listen", f"127.0.0.1:{port}"))
        stack.enter_context(serving("worker", "--listen", "127.0.0.1:0", "--coordinator", way))
        context = stack.enter_context(eg.connect(first.address, route=route, failure_timeout=30))
        context.wait_for_workers(1)
        steps = eg.Variable(0)
        trainer = eg.elastic.Trainer(context, steps, check_every=0)
        trainer.step(lambda: steps.assign_add(1))

        is_open.clear()
        first.kill()
        first.wait()
        stack.enter_context(serving("coordinator", "--listen", first.address))
        timer = threading.Timer(2.5, is_open.set)  # Longer than a new coordinator waits for workers.
        timer.start()
        count = 1
        while not is_open.is_set():
            trainer.step(lambda: steps.assign_add(1))
            count += 1
        timer.join()
        assert (trainer.read(), context.recover()) == (count, TASKS[:1])
        context.close()  # While its relay still runs.


def test_training_goes_on_while_the_coordinator_is_down(own, tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps(own.server_def.jobs))
    arguments = ("coordinator", "--listen", "127.0.0.1:0", "--server-def", tmp_path / "cluster.json")
    with (
        serving(*arguments, env={"EAGERLY_TOKEN": own.token}) as coordinator,
        eg.connect(coordinator.address, token=own.token, route="direct", failure_timeout=3) as context,
    ):
        steps = eg.Variable(0)
        trainer = eg.elastic.Trainer(context, steps, check_every=0)
        coordinator.kill()
        trainer.step(lambda: steps.assign_add(1))
        assert (trainer.read(), len(trainer.replicas)) == (1, 4)
