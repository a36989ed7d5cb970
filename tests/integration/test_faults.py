"""Dead, frozen and restarted workers, cut connections, and clients that stop."""

import contextlib
import gc
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import eagerly as eg
from eagerly import errors
from eagerly_server.coordinator import Coordinator
from faults import ctrl_c_after, cutting, frozen
from support import PLUGINS, T0, T1, T2, TASKS, eventually, free_port, serving, worker_counters


@pytest.fixture(scope="module")
def cluster():
    """These tests' own workers. Each test leaves three running at the same addresses."""
    with eg.LocalCluster(workers=3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def coordinator(cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("coordinator") / "cluster.pb"
    path.write_bytes(cluster.server_def.to_proto().SerializeToString())
    arguments = ("coordinator", "--listen", "127.0.0.1:0", "--server-def", path)
    with serving(*arguments, env={"EAGERLY_TOKEN": cluster.token}) as process:
        yield process.address


@contextlib.contextmanager
def within(seconds):
    """The bounds here are promises to users, far above what a busy machine needs."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


@contextlib.contextmanager
def client(cluster, script):
    prelude = f"import eagerly as eg, numpy as np, os, sys, time\nJOBS, T1 = {cluster.server_def.jobs}, {T1!r}\n"
    with subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(script)],
        env=os.environ | {"EAGERLY_TOKEN": cluster.token},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_killed_worker_fails_its_ops_spares_the_others_and_is_recovered_after_a_restart(connect, cluster, gate):
    with connect() as context:
        lost, kept = eg.ones(2, device=T1), eg.full((2,), 5.0, device=T2)
        pending = gate.closed(context, T1)
        waiting_elsewhere = kept + pending.to_device(T2)
        assert eg.ones(1, device=T0).item() == 1
        os.kill(cluster.pids[TASKS[1]], signal.SIGKILL)
        with within(2):
            for use in (pending.numpy, waiting_elsewhere.numpy, lambda: lost + 1, lambda: lost.to_device(T0)):
                with pytest.raises(errors.UnavailableError, match="task:1") as caught:
                    use()
                assert caught.value.task == TASKS[1]
        assert (kept + 1).to_device(T0).numpy().tolist() == [6, 6]
        assert [context.check_alive(task) for task in TASKS[:3]] == [True, False, True]
        assert context.recover() == [TASKS[0], TASKS[2]]

        cluster.restart(TASKS[1])
        assert context.recover(min_workers=3) == TASKS[:3]
        with pytest.raises(errors.AbortedError, match="task:1 has restarted"):
            lost.numpy()
        assert (kept.to_device(T1) + 1).to_device(T2).numpy().tolist() == [6, 6]
        assert "templates" in context.stats()[TASKS[1]]


@pytest.mark.parametrize("noticed", [False, True])
def test_old_handles_say_that_their_worker_restarted_even_before_an_update(cluster, noticed):
    with eg.connect(cluster) as context:
        old = eg.ones(1, device=T1)
        old.numpy()
        if noticed:
            os.kill(cluster.pids[TASKS[1]], signal.SIGKILL)
            with pytest.raises(errors.UnavailableError):
                old.numpy()
        cluster.restart(TASKS[1])
        with pytest.raises(errors.AbortedError, match="restarted"):
            old.numpy()
        context.update_server_def(cluster.server_def)
        assert eg.ones(1, device=T1).item() == 1


def test_a_frozen_worker_is_declared_dead_and_can_come_back(connect, cluster):
    others = worker_counters(cluster, TASKS[1])["contexts"]
    with connect(failure_timeout=2) as context:
        x, kept = eg.ones(1, device=T1), eg.ones(1, device=T2)
        context.sync()
        with frozen(cluster.pids[TASKS[1]]), within(2 + 3):
            copied = (x + 1).to_device(T2)
            for tensor in (copied, x):
                with pytest.raises(errors.UnavailableError, match=r"task:1.*silent for 2 s"):
                    tensor.numpy()
        assert kept.item() == 1
        assert context.recover(min_workers=3) == TASKS[:3]
        with pytest.raises(errors.AbortedError, match="declared dead"):
            x.numpy()
        assert kept.to_device(T1).item() == 1
        assert worker_counters(cluster, TASKS[1])["contexts"] == others + 1


def test_by_default_a_frozen_worker_is_noticed_within_fifteen_seconds(cluster):
    with eg.connect(cluster):
        x = eg.ones(1, device=T1)
        x.numpy()
        with frozen(cluster.pids[TASKS[1]]), within(15), pytest.raises(errors.UnavailableError, match="task:1"):
            x.numpy()


def test_a_worker_inside_a_long_kernel_is_not_declared_dead(connect, gate):
    with connect(failure_timeout=1) as context:
        slow = gate.closed(context, T1).to_device(T2)
        threading.Timer(2.5, gate.open).start()
        assert slow.item() == 1


def test_nor_is_one_whose_kernel_holds_the_interpreter(connect):
    with connect(failure_timeout=2) as context:
        plugins = context.upload_module(PLUGINS)
        slow = plugins.sleep_holding_the_interpreter(eg.asarray(4.0, device=T1))
        assert eg.ones(9, device=T2).to_device(T1).numpy().sum() == 9
        assert slow.item() == 4


def test_every_write_happens_exactly_once_while_connections_are_cut(connect, cluster):
    rng = random.Random(0)
    with connect(), cutting(cluster.pids.values(), lambda: rng.uniform(0.02, 0.15)) as cuts:
        total = eg.Variable(eg.zeros((), dtype=eg.int64, device=T1))
        steps = 0
        while steps < 5000 or sum(map(bool, cuts)) < 8:
            steps += 1
            total.assign_add(steps if steps % 50 else eg.asarray(steps, device=T2))
            if steps % 500 == 0:
                large = eg.asarray(np.full(200_000, steps), device=T0).to_device(T2).numpy()
                assert (large == steps).all()
        assert total.item() == steps * (steps + 1) // 2


@pytest.mark.parametrize("wait", ["fetch", "sync", "stats", "window", "close"])
def test_ctrl_c_ends_any_wait_and_the_context_still_works(connect, gate, wait):
    with connect() as context:
        blocked = gate.closed(context, T1)

        def fill_the_window():
            while True:
                eg.asarray(np.ones(1 << 20), device=T1)

        waits = {"fetch": blocked.numpy, "window": fill_the_window}
        with within(0.3 + 1), pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
            waits.get(wait, getattr(context, wait, None))()
        gate.open()
        if wait != "close":
            assert (blocked + 1).to_device(T2).item() == 2


def test_ctrl_c_ends_the_wait_for_absent_workers():
    with within(0.3 + 1), pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
        eg.connect({"worker": [f"127.0.0.1:{free_port()}"]})


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_interrupts_at_any_moment_lose_and_repeat_nothing(cluster, transport):
    script = f"""
        import random, signal
        eg.connect(JOBS, transport={transport!r})
        one = eg.ones(20_000, dtype=eg.int64, device=T1)
        total = eg.Variable(one, device=T1)
        (total + one.to_device("/task:2")).numpy()
        armed, random = [], random.Random(0)

        def interrupt(*_):
            if armed:
                armed.clear()
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = armed.append  # Python drops an interrupt that strikes a destructor.
        for _ in range(300):
            before = total[0].item()
            started = finished = 0
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3), 0.01)
                armed.append(True)
                while True:
                    started += 1
                    total.assign_add(one.to_device("/task:2"))
                    finished += 1
                    assert total[::random.choice([1, 999])].numpy()[-1] == before + finished
            except KeyboardInterrupt:
                assert before + finished <= total[0].item() <= before + started
        signal.setitimer(signal.ITIMER_REAL, 0)
        print("exact")
    """
    with client(cluster, script) as process:
        assert process.communicate(timeout=55)[0] == "exact\n"


def test_a_killed_clients_tensors_are_freed_when_its_lease_ends(cluster):
    def held():
        counters = worker_counters(cluster, TASKS[1])
        return counters["contexts"], counters["tensors"]

    before = held()
    script = "eg.connect(JOBS, lease=1.5); x = eg.ones(3, device=T1); print(x.numpy().sum(), flush=True); input()"
    with client(cluster, script) as process:
        assert process.stdout.readline() == "3.0\n"
        time.sleep(3)
        assert held()[0] == before[0] + 1 and held()[1] > before[1], "a live client renews its lease"
        process.kill()
    eventually(lambda: held() == before)


def test_a_killed_clients_local_cluster_exits(cluster):
    with client(cluster, "c = eg.LocalCluster(1); print(*c.pids.values(), flush=True); input()") as process:
        worker = psutil.Process(int(process.stdout.readline()))
        process.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.timeout(120)
def test_a_paused_client_goes_on_unless_its_lease_has_ended(cluster):
    script = """
        tensors = []
        for options in ({}, {"transport": "tcp"}, {"transport": "grpc"}, {"lease": 0}, {"lease": 2}):
            context = eg.connect(JOBS, **options)
            tensors.append(eg.ones(1, device=T1))
            context.sync()
        print("paused", flush=True)
        input()
        print(*[(x + 1).item() for x in tensors[:-1]])
        try:
            tensors[-1].numpy()
        except eg.errors.AbortedError as error:
            print("expired" in str(error), context.recover() == context.tasks(), eg.ones(1, device=T1).item())
    """
    with client(cluster, script) as process:
        assert process.stdout.readline() == "paused\n"
        with frozen(process.pid):
            time.sleep(60)
        assert process.communicate("\n", 20)[0] == "2.0 2.0 2.0 2.0\nTrue True 1.0\n"


def test_connect_names_every_absent_or_silent_worker_in_one_error(cluster):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        absent = [f"127.0.0.1:{free_port()}", f"127.0.0.1:{silent.getsockname()[1]}"]
        present = cluster.server_def.tasks[TASKS[0]]
        with within(1.5 + 2), pytest.raises(errors.UnavailableError) as caught:
            eg.connect({"worker": [present, *absent]}, token=cluster.token, timeout=1.5)
    assert [address in str(caught.value) for address in (present, *absent)] == [False, True, True]


def test_proxy_variables_are_ignored(monkeypatch):
    for name in ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with eg.LocalCluster(2) as own, eg.connect(own, transport="grpc", timeout=10):
        assert eg.ones(1, device=T0).to_device(T1).item() == 1


def test_ipv6_addresses_work():
    with serving("worker", "--listen", "[::1]:0") as first, serving("worker", "--listen", "[::1]:0") as second:
        for transport in ("auto", "tcp", "grpc"):
            with eg.connect({"worker": [first.address, second.address]}, transport=transport):
                assert eg.ones(100_000, device=T0).to_device(T1).numpy().sum() == 100_000


def test_handles_freed_by_the_garbage_collector_anywhere_do_not_deadlock(connect):
    def churn(device):
        for step in range(150):
            tensor = eg.full((70_000 if step % 10 == 0 else 2,), step, device=device)
            cycle = [tensor, tensor.to_device(T2), tensor.numpy()]
            cycle.append(cycle)
        return int(cycle[2][0])

    thresholds = gc.get_threshold()
    with connect() as context, ThreadPoolExecutor(3) as pool:
        gc.set_threshold(3, 2, 10_000)
        try:
            assert list(pool.map(churn, [T0, T1, T0])) == [149] * 3
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
        assert [each["tensors"] for each in context.stats().values()] == [0, 0, 0]


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_forked_child_gets_a_clear_error_and_leaves_the_parent_unharmed(cluster, transport):
    script = f"""
        context = eg.connect(JOBS, transport={transport!r})
        x = eg.ones(1 << 18, device=T1)
        fetched = (x + x).numpy()
        go, ready = os.pipe()
        if (child := os.fork()) == 0:
            os.read(go, 1)
            for use in (x.numpy, lambda: x + x, context.sync, lambda: eg.ones(1, device="/task:2")):
                try:
                    use()
                except eg.errors.FailedPreconditionError as error:
                    print("forked" in str(error), end=" ")
            print(fetched.min(), fetched.max(), flush=True)
            del x
            context.close()
            os._exit(0)
        del fetched
        for _ in range(3):
            (x * 9).numpy()
        os.write(ready, b"!")
        print(os.waitpid(child, 0)[1], x.numpy().sum())
    """
    with client(cluster, script) as process:
        assert process.communicate(timeout=30)[0] == "True True True True 2.0 2.0\n0 262144.0\n"


def test_a_forked_child_does_not_wait_for_a_result_that_its_parent_asked_for_early(cluster, gate):
    script = f"""
        import signal
        context = eg.connect(JOBS)
        wait_for_file = context.upload_module({str(PLUGINS)!r}).wait_for_file
        for path in (b"/" * {len(bytes(gate.path))}, {bytes(gate.path)!r}):
            late = wait_for_file(eg.asarray(np.frombuffer(path, np.uint8), device=T1))
            eg.ones((), device="/job:worker/task:0").item()
            if os.path.exists(path):
                late.item()
        if (child := os.fork()) == 0:
            signal.alarm(10)
            try:
                late.item()
            except eg.errors.FailedPreconditionError as error:
                print("forked" in str(error), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        open(path, "w").close()
        print(late.item())
    """
    with client(cluster, script) as process:
        assert process.communicate(timeout=30)[0] == "True\n1.0\n"


def test_two_clusters_work_side_by_side(cluster):
    with eg.LocalCluster(1) as other, eg.connect(cluster) as first, eg.connect(other) as second:
        a, b = eg.ones(1, device=first.devices[1]), eg.ones(1, device=second.devices[1])
        assert [(a + 1).item(), (b + 2).item()] == [2, 3]
        assert str(a.device) == str(b.device) and a.device != b.device


def test_a_worker_told_to_stop_finishes_queued_work_and_frees_its_port(cluster, gate):
    with eg.connect(cluster) as context:
        copied = (gate.closed(context, T1) + 1).to_device(T2)
        gate.wait_until_reached()
        eventually(lambda: worker_counters(cluster, TASKS[2])["contexts"])
        worker = psutil.Process(cluster.pids[TASKS[1]])
        worker.terminate()
        eventually(lambda: not context.check_alive(TASKS[1]))
        gate.open()
        assert copied.item() == 2
        eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        with pytest.raises(errors.UnavailableError, match=r"task:1.*stopped"):
            eg.ones(1, device=T1).numpy()
    cluster.restart(TASKS[1])


def test_a_worker_told_to_stop_does_so_under_a_client_that_never_pauses(cluster):
    with eg.connect(cluster):
        total = eg.Variable(eg.zeros(1, device=T1))
        total.numpy()
        os.kill(cluster.pids[TASKS[1]], signal.SIGTERM)
        with within(5), pytest.raises(errors.UnavailableError, match="task:1"):
            while True:
                total.assign_add(eg.ones(1, device=T1))
    cluster.restart(TASKS[1])


def test_recover_keeps_a_worker_that_stalls_just_as_it_is_asked(cluster, monkeypatch):
    live = Coordinator.live

    def live_while_stalled(*arguments):
        with frozen(cluster.pids[TASKS[1]]):
            return live(*arguments)

    with eg.connect(cluster, failure_timeout=5) as context:
        kept = eg.ones(1, device=T1)
        monkeypatch.setattr(Coordinator, "live", live_while_stalled)
        assert (context.recover(), kept.item()) == (TASKS[:3], 1)


def test_coordination_moves_on_when_the_first_task_has_died(cluster):
    with eg.connect(cluster) as context:
        context.coordination.increment("moves on")
        os.kill(cluster.pids[TASKS[0]], signal.SIGKILL)
        eventually(lambda: context.recover() == TASKS[1:3])
        assert context.coordination.increment("moves on") == 1
    cluster.restart(TASKS[0])


def test_one_ctrl_c_ends_a_script_whose_work_is_stuck(cluster, gate):
    script = f"""
        plugins = eg.connect(JOBS, lease=2).upload_module({str(PLUGINS)!r})
        stuck = plugins.wait_for_file(eg.asarray(np.frombuffer({bytes(gate.path)!r}, np.uint8), device=T1))
        print("waiting", flush=True)
        stuck.numpy()
    """
    with client(cluster, script) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == -signal.SIGINT


def test_closing_ends_waits_in_other_threads_and_does_not_wait_for_a_dead_worker(cluster):
    context = eg.connect(cluster, failure_timeout=1)
    x = eg.ones(1, device=T1)
    x.numpy()
    with frozen(cluster.pids[TASKS[1]]), ThreadPoolExecutor(1) as pool, within(6):
        waiting = pool.submit((x + x).numpy)
        with contextlib.suppress(errors.UnavailableError):
            context.close()
        assert isinstance(waiting.exception(), errors.UnavailableError)
