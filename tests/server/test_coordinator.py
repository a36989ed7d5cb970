"""The coordinator, embedded and standalone, with real workers."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from eagerly_core.transport.protocol import WORKER_SERVICE
from eagerly_core.transport.rpc import Server, Stub
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import GetStatusRequest
from eagerly_server.coordinator import Coordinator, RemoteCoordinator
from eagerly_server.coordinator.calls import MOST_IN_FLIGHT
from eagerly_server.coordinator.service import StandaloneCoordinator
from support import PLUGINS, T0, T1, TASKS, eventually, free_port, serving


def workers_at(*addresses):
    return eg.ServerDef.parse({"worker": addresses})


def status_of(address, security, relay=None):
    with Stub(WORKER_SERVICE, address, security, relay) as stub:
        return stub.call("GetStatus", GetStatusRequest(), timeout=10)


def is_silent(address):
    with Stub(WORKER_SERVICE, address, Security()) as stub:
        return stub.future("GetStatus", GetStatusRequest(), 0.5).exception() is not None


@pytest.fixture
def addresses(cluster):
    return list(cluster.server_def.tasks.values())


@pytest.fixture
def embedded(cluster):
    return Coordinator(Security(cluster.token))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def silent_address(stack):
    """Makes addresses that take connections and never answer."""
    return lambda: "127.0.0.1:{1}".format(*stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname())


def test_apply_names_the_workers_under_a_rising_view(cluster, embedded, addresses):
    first = embedded.apply(workers_at(*reversed(addresses)), 10)
    assert status_of(addresses[2], Security(cluster.token)).task == TASKS[0]
    second = Coordinator(Security(cluster.token)).apply(cluster.server_def, 10)
    status = status_of(addresses[2], Security(cluster.token))
    assert (status.task, status.view, status.incarnation) == (
        TASKS[2],
        second.number,
        first.members[TASKS[0]].incarnation,
    )
    assert second.number > first.number


def test_one_error_names_every_absent_address_and_the_old_cluster_stays(embedded, addresses, silent_address):
    view = embedded.apply(workers_at(addresses[0]), 10)
    refusing, silent = f"127.0.0.1:{free_port()}", silent_address()
    with pytest.raises(errors.UnavailableError) as caught:
        embedded.apply(workers_at(refusing, addresses[1], silent), 1)
    assert f"{refusing} (connection refused)" in str(caught.value) and f"{silent} (no answer)" in str(caught.value)
    assert addresses[1] not in str(caught.value)
    assert embedded.live(10) == view


def test_a_wrong_token_does_not_wait_for_absent_tasks(addresses, silent_address):
    with pytest.raises(errors.UnauthenticatedError, match=f"task:1 at {addresses[0]}: the token is wrong"):
        Coordinator(Security("wrong")).apply(workers_at(silent_address(), addresses[0]), timeout=None)


def test_two_names_for_one_worker_are_refused(embedded, addresses):
    with pytest.raises(errors.InvalidArgumentError, match="are the same worker"):
        embedded.apply(workers_at(addresses[0], addresses[0].replace("127.0.0.1", "localhost")), 10)


def test_a_worker_and_a_coordinator_are_not_mistaken_for_each_other(cluster, addresses, coordinator):
    with pytest.raises(errors.InvalidArgumentError, match="is not a coordinator"):
        eg.connect(addresses[0], token=cluster.token)
    with pytest.raises(errors.FailedPreconditionError, match="a coordinator, not a worker"):
        eg.connect({"worker": [coordinator]}, token=cluster.token)


def test_hundreds_of_silent_tasks_take_few_threads_and_hide_no_live_one(embedded, addresses, silent_address):
    embedded.expect(workers_at(*(silent_address() for _ in range(200)), addresses[0]))
    before, counts = threading.active_count(), []
    view, _ = embedded.refresh(2, cancelled=lambda: counts.append(threading.active_count()))
    assert [member.address for member in view.members.values()] == [addresses[0]]
    assert max(counts) - before <= 2 * MOST_IN_FLIGHT


def test_ctrl_c_and_close_end_a_wait(embedded, silent_address):
    server_def = workers_at(silent_address())
    threading.Timer(0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        embedded.apply(server_def, None)
    threading.Timer(0.2, embedded.close).start()
    with pytest.raises(errors.CancelledError):
        embedded.apply(server_def, None)


def test_a_late_worker_is_accepted_and_a_dead_one_is_noticed_without_waiting(stack):
    coordinator, address, started = Coordinator(Security()), f"127.0.0.1:{free_port()}", []
    starter = threading.Thread(
        target=lambda: started.append(stack.enter_context(serving("worker", "--listen", address)))
    )
    starter.start()
    assert list(coordinator.apply(workers_at(address), 30).members) == [TASKS[0]]
    starter.join()
    assert coordinator.check_alive("/job:worker/task:0")
    started[0].kill()
    started[0].wait()
    assert coordinator.live(None).members == {} and not coordinator.check_alive(TASKS[0])


def test_workers_join_leave_and_keep_their_names_through_restarts(stack):
    first = stack.enter_context(serving("coordinator", "--listen", "127.0.0.1:0"))
    remote = RemoteCoordinator(first.address, Security())

    def members():
        return {task: member.address for task, member in remote.live(10).members.items()}

    def join(*flags):
        worker = stack.enter_context(serving("worker", "--coordinator", first.address, *flags))
        eventually(lambda: worker.address in members().values())
        return worker

    doomed, steady = join(), join()
    with eg.connect(first.address) as ctx:
        kept = eg.asarray(20, device=T1)
        doomed.kill()
        heir = join()
        expected = {TASKS[0]: heir.address, TASKS[1]: steady.address}
        assert members() == expected
        assert status_of(heir.address, Security()).task == TASKS[0]

        number = remote.live(10).number
        first.kill()
        first.wait()
        assert (kept + 1).item() == 21
        stack.enter_context(serving("coordinator", "--listen", first.address))
        assert members() == expected and remote.live(10).number > number
        assert ctx.recover() == TASKS[:2]
        assert (kept.to_device(T0) + 2).item() == 22

    heir.terminate()
    assert heir.wait() == 0
    assert [task.member.task for task in remote.describe(10).tasks] == [TASKS[1]]
    assert not remote.check_alive(TASKS[0]) and remote.check_alive(TASKS[1])


def test_a_frozen_task_is_declared_dead_and_comes_back(stack):
    coordinator = stack.enter_context(serving("coordinator", "--listen", "127.0.0.1:0", "--failure-timeout", "0.5"))
    worker = stack.enter_context(serving("worker", "--coordinator", coordinator.address, "--job", "ps", "--task", "4"))
    remote = RemoteCoordinator(coordinator.address, Security())

    def is_in(state):
        return [(each.member.task, each.state) for each in remote.describe(10).tasks] == [
            ("/job:ps/replica:0/task:4", state)
        ]

    eventually(lambda: is_in("alive"))
    worker.send_signal(signal.SIGSTOP)
    eventually(lambda: is_in("dead"))
    worker.send_signal(signal.SIGCONT)
    eventually(lambda: is_in("alive"))


def test_a_task_whose_kernel_holds_the_interpreter_stays_in_the_cluster(stack):
    coordinator = stack.enter_context(serving("coordinator", "--listen", "127.0.0.1:0", "--failure-timeout", "0.5"))
    stack.enter_context(serving("worker", "--coordinator", coordinator.address, "--allow-code"))
    remote = RemoteCoordinator(coordinator.address, Security())
    with eg.connect(coordinator.address) as ctx:
        ctx.wait_for_workers(1)
        before = remote.live(5)
        slept = ctx.upload_module(PLUGINS).sleep_holding_the_interpreter(eg.asarray(5.0, device=T0))
        eventually(lambda: is_silent(before.members[TASKS[0]].address))
        assert remote.check_alive(TASKS[0], 0.5)
        assert remote.live(0.5) == before
        slept.numpy()
    assert remote.live(5) == before


@pytest.fixture
def standalone(stack):
    def start(server_def, token=None):
        coordinator = StandaloneCoordinator("127.0.0.1:0", Security(token), server_def, settle_seconds=0)
        coordinator.start()
        stack.callback(coordinator.stop)
        return coordinator.address

    return start


def test_connect_names_the_listed_tasks_that_are_absent(standalone, cluster, addresses):
    absent = f"127.0.0.1:{free_port()}"
    address = standalone(workers_at(addresses[0], absent), cluster.token)
    with pytest.raises(errors.UnavailableError, match=f"1 task did not answer .*task:1 at {absent}"):
        eg.connect(address, token=cluster.token, timeout=0.5)
    with pytest.raises(errors.UnavailableError, match=f"no coordinator answers at {absent}"):
        eg.connect(absent, timeout=0.1)


def test_the_relay_reaches_members_only(standalone, cluster, addresses):
    security, dead = Security(cluster.token), f"127.0.0.1:{free_port()}"
    relay = standalone(workers_at(addresses[0], dead), cluster.token)
    assert status_of(addresses[0], security, relay).incarnation == status_of(addresses[0], security).incarnation
    with pytest.raises(errors.UnavailableError, match=f"relay: {addresses[1]} is not a member"):
        status_of(addresses[1], security, relay)
    with pytest.raises(errors.UnavailableError, match=r"relay: .*refused"):
        status_of(dead, security, relay)
    with pytest.raises(errors.UnauthenticatedError):
        status_of(addresses[0], Security("wrong"), relay)


def test_the_relay_carries_tensors_larger_than_a_message(cluster, coordinator):
    array = np.random.default_rng(0).integers(0, 255, 40 << 20, np.uint8)
    with eg.connect(coordinator, token=cluster.token, route="relay"):
        assert np.array_equal(eg.asarray(array, device=T0).to_device(T1).numpy(), array)


def test_the_relay_forwards_bytes_undecoded_and_no_faster_than_the_member_reads(standalone, stack):
    may_read, sent, message = threading.Event(), [], b"\xff" * (1 << 20)

    def echo_sizes(requests, call):
        may_read.wait()
        yield from (b"%d" % len(request) for request in requests)
        raise errors.DataLossError("the member's own words")

    def requests():
        for _ in range(128):
            sent.append(1)
            yield message

    member = Server("127.0.0.1:0", Security())
    member.add(WORKER_SERVICE, {"Stream": echo_sizes}, raw={"Stream"})
    member.start()
    stack.callback(member.stop)
    stack.callback(may_read.set)
    stub = stack.enter_context(Stub(WORKER_SERVICE, member.address, Security(), standalone(workers_at(member.address))))
    responses = stub.stream("Stream", requests())
    time.sleep(1)
    assert len(sent) < 64
    may_read.set()
    assert [next(responses) for _ in range(128)] == [b"1048576"] * 128
    assert (responses.code(), responses.details()) == (errors.DataLossError.code, "the member's own words")


def test_no_machine_is_handed_a_loopback_or_wildcard_address():
    private_network = ["unshare", "--net", "--map-root-user"]
    if (
        not all(map(shutil.which, ["unshare", "nsenter", "ip"]))
        or subprocess.run([*private_network, "true"]).returncode
    ):
        pytest.skip("needs network namespaces and iproute2")
    script = Path(__file__).with_name("two_machines.py")
    result = subprocess.run([*private_network, sys.executable, script], stdout=subprocess.PIPE, timeout=55, check=True)
    seen = json.loads(result.stdout)
    assert seen["joined"] == seen["listed"] == seen["relayed"] == {"hosts": ["10.9.0.1", "10.9.0.2"], "copied": 7}
    assert "cannot reach /job:worker/replica:0/task:0 at 127.0.0.1" in seen["loopback only"]
