"""`ctx.coordination`, between separate clients of a real service."""

import contextlib
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import eagerly as eg
from eagerly import errors
from eagerly._cluster.keys import Coordination
from eagerly_core.transport.rpc import Server
from eagerly_core.transport.security import Security
from eagerly_protos.v1.coordination_pb2 import ArriveRequest, ArriveResponse
from eagerly_server.keys import add_to, barriers, service
from eagerly_server.keys import store as keys
from eagerly_server.keys.agents import Agents
from support import TASKS, eventually, free_port


class Host:
    """A fresh service, and clients of it."""

    def __init__(self, stack):
        self.stack = stack
        self.server = Server("127.0.0.1:0", Security())
        self.service = add_to(self.server)
        self.server.start()
        stack.callback(self.server.stop)
        self.pool = stack.enter_context(ThreadPoolExecutor(8))

    def client(self, index=None):
        task = None if index is None else f"/job:worker/task:{index}"
        client = Coordination(self.server.address, Security(), task, lambda: TASKS, [f"device {index}"])
        self.stack.callback(client._close)
        return client

    def waiting(self, function, *arguments, **options):
        """Calls it in a thread, and returns once it waits at the service."""
        before = self.waiters()
        future = self.pool.submit(function, *arguments, **options)
        eventually(lambda: self.waiters() > before)
        return future

    def waiters(self):
        with self.service._changed:
            return self.service._waiters


@pytest.fixture
def host():
    with contextlib.ExitStack() as stack:
        yield Host(stack)


def test_separate_contexts_share_keys_and_barriers(connect):
    name = uuid.uuid4().hex
    with connect() as first, connect() as second, ThreadPoolExecutor() as pool:
        value = pool.submit(first.coordination.get, name)
        barrier = pool.submit(first.coordination.barrier, name, size=2)
        second.coordination.set(name, "hello")
        second.coordination.barrier(name, size=2)
        assert (value.result(), barrier.result()) == ("hello", None)


def test_clients_that_are_tasks_meet_without_a_size():
    jobs = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}

    def peer(index):
        with eg.connect(jobs, job="worker", task=index) as ctx:
            devices = ctx.coordination.wait_for_all()
            ctx.coordination.barrier("the end")
            return devices

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(peer, range(2))) == [{task: [f"{task}/device:CPU:0"] for task in TASKS[:2]}] * 2


def test_a_key_is_set_once_and_keeps_its_type(host):
    client = host.client()
    client.set("text", "é")
    client.set("bytes", b"\xff")
    with pytest.raises(errors.AlreadyExistsError, match="overwrite"):
        client.set("/text/", "other")
    assert (client.get("text"), client.try_get("bytes")) == ("é", b"\xff")
    client.set("text", "", overwrite=True)
    assert client.get("text") == ""
    with pytest.raises(errors.NotFoundError):
        client.try_get("absent")
    with pytest.raises(errors.DeadlineExceededError, match="'absent'"):
        client.get("absent", timeout=0.1)


def test_a_prefix_covers_whole_parts(host):
    client = host.client()
    for key in ("a", "a/b/c", "ab"):
        client.set(key, key)
    assert client.list("a") == {"a": "a", "a/b/c": "a/b/c"}
    client.delete("a")
    assert client.list() == {"ab": "ab"}


def test_increment_is_atomic(host):
    clients = [host.client() for _ in range(4)]
    assert sorted(host.pool.map(lambda client: client.increment("n"), clients * 25)) == list(range(1, 101))
    assert (clients[0].increment("n", -110), clients[0].get("n")) == (-10, "-10")
    clients[0].set("word", "1.5")
    with pytest.raises(errors.FailedPreconditionError, match="not an integer"):
        clients[0].increment("word")
    with pytest.raises(errors.OutOfRangeError):
        clients[0].increment("n", -(2**63))


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.set("", "v"),
        lambda client: client.set("k", 1),
        lambda client: client.set("\ud800", "v"),
        lambda client: client.set("k" * 1025, "v"),
        lambda client: client.set("k", bytes(20 << 20)),
        lambda client: client.delete("/"),
        lambda client: client.get("k", timeout=float("nan")),
        lambda client: client.increment("k", 1.5),
        lambda client: client.barrier("b", size=0),
        lambda client: client.barrier("b"),
        lambda client: client.barrier("b", size=2, tasks=TASKS),
        lambda client: client.connect(),
    ],
)
def test_bad_arguments_are_refused(host, call):
    with pytest.raises(errors.InvalidArgumentError):
        call(host.client())


def test_the_store_is_bounded_and_deleting_makes_room():
    store, value = keys.Keys(), bytes(keys.MAX_VALUE_BYTES)
    for index in range(63):
        store.set(f"big/{index}", value, text=False, overwrite=False)
    with pytest.raises(errors.ResourceExhaustedError, match="64 MiB"):
        store.set("more", value, text=False, overwrite=False)
    with pytest.raises(errors.ResourceExhaustedError, match="longer prefix"):
        store.list("big")
    store.delete("big/0")
    store.set("more", value, text=False, overwrite=False)


def test_waits_are_bounded_in_number(host, monkeypatch):
    monkeypatch.setattr(service, "MAX_WAITERS", 1)
    client = host.client()
    first = host.waiting(client.get, "k")
    with pytest.raises(errors.ResourceExhaustedError):
        client.get("k")
    client.set("k", "v")
    assert first.result() == "v"


def test_a_wait_outlasts_its_calls(host, monkeypatch):
    monkeypatch.setattr(service, "LONGEST_WAIT", 0.02)
    client = host.client()
    waits = [host.pool.submit(client.get, "k"), host.pool.submit(client.barrier, "b", size=2)]
    with pytest.raises(errors.DeadlineExceededError):
        client.get("other", timeout=0.3)
    client.set("k", "v")
    client.barrier("b", size=2)
    assert [wait.result() for wait in waits] == ["v", None]


def test_an_agent_moves_through_its_states(host):
    agent, failure = host.client(0), RuntimeError("no")
    steps = {
        "disconnected": [agent.connect, agent.disconnect, agent.reset, agent.alive_tasks],
        "connected": [lambda: agent.report_error(failure), agent.connect, agent.reset],
        "error": [agent.reset, agent.connect, agent.disconnect, lambda: agent.report_error(failure)],
    }
    for state, (right, *wrong) in [*steps.items()] * 2:
        assert agent.state == agent.task_states()[TASKS[0]].state == state
        for call in wrong:
            with pytest.raises(errors.FailedPreconditionError, match=state):
                call()
        right()
    with pytest.raises(errors.InvalidArgumentError, match="task:9 is not in the cluster"):
        host.client(9).connect()


def test_a_new_incarnation_is_refused_once_and_peers_hear_of_it(host):
    old, new, peer = host.client(0), host.client(0), host.client(1)
    old.connect(heartbeat_timeout=2)
    peer.connect()
    with pytest.raises(errors.AbortedError, match="already registered"):
        new.connect()
    new.connect()
    with pytest.raises(errors.AbortedError, match="task:0 restarted"):
        peer.check()
    eventually(lambda: old.state == "error")
    old.reset()
    assert peer.task_states()[TASKS[0]].state == "connected"


def test_a_reported_error_reaches_each_peer_once_and_fails_its_barriers(host):
    reporter, peer = host.client(0), host.client(1)
    reporter.connect()
    barrier, watcher = host.waiting(peer.barrier, "b"), host.waiting(host.client().check, timeout=None)
    reporter.report_error(errors.DataLossError("bad shard"))
    reporter._close()
    for check in (watcher.result, peer.check):
        with pytest.raises(errors.DataLossError) as caught:
            check()
        assert (caught.value.message, caught.value.task) == ("bad shard", TASKS[0])
    peer.check()
    with pytest.raises(errors.InternalError, match="task:0: bad shard"):
        barrier.result()
    host.client(0).connect()
    host.client().check()


DOOMED = """
import sys
from eagerly._cluster.keys import Coordination, Security
agent = Coordination(sys.argv[1], Security(), sys.argv[2], lambda: sys.argv[2:])
agent.connect(heartbeat_timeout=2)
agent.wait_for_all()
input()
"""


def test_when_one_of_four_dies_the_rest_agree_on_who_is_alive(host):
    agents = [host.client(index) for index in range(1, 4)]
    with subprocess.Popen([sys.executable, "-c", DOOMED, host.server.address, *TASKS], stdin=subprocess.PIPE) as doomed:
        try:
            devices = list(host.pool.map(Coordination.wait_for_all, agents))
        finally:
            doomed.kill()
    assert devices == [{TASKS[0]: [], **{TASKS[index]: [f"device {index}"] for index in range(1, 4)}}] * 3
    assert list(host.pool.map(Coordination.alive_tasks, agents)) == [TASKS[1:]] * 3
    with pytest.raises(errors.UnavailableError, match="task:0 sent no heartbeat"):
        agents[0].check()
    assert isinstance(agents[0].task_states()[TASKS[0]].error, errors.UnavailableError)


def test_a_barrier_holds_everyone_until_the_last_and_can_be_used_again(host):
    arrivals = []

    def loop(client):
        for step in range(10):
            arrivals.append(step)
            client.barrier("step")

    list(host.pool.map(loop, [host.client(index) for index in range(4)]))
    assert arrivals == sorted(arrivals) and len(arrivals) == 40


def test_the_first_arrival_sets_the_deadline_for_all_and_a_retry_starts_afresh(host):
    first, second, late = (host.client(index) for index in range(3))
    waits = [host.waiting(first.barrier, "b", timeout=1, tasks=TASKS[:3])]
    waits.append(host.pool.submit(second.barrier, "b", timeout=None, tasks=TASKS[:3]))
    for call in (waits[0].result, waits[1].result, lambda: late.barrier("b", timeout=None, tasks=TASKS[:3])):
        with pytest.raises(errors.DeadlineExceededError, match=r"after 1 s: missing .*task:2"):
            call()
    list(host.pool.map(lambda client: client.barrier("b", tasks=TASKS[:3]), [first, second, late]))


def test_callers_must_agree_on_the_tasks_and_be_among_them(host):
    first, second = host.client(0), host.client(1)
    wait = host.waiting(first.barrier, "b", tasks=TASKS[:2])
    for tasks, problem in [(["/job:ps/task:0"], "not in the cluster"), (TASKS[2:], "not among"), (TASKS, "disagree")]:
        with pytest.raises(errors.InvalidArgumentError, match=problem):
            second.barrier("b", tasks=tasks)
    with pytest.raises(errors.InvalidArgumentError, match="disagree"):
        wait.result()


def test_cancelling_reaches_present_and_later_waiters(host):
    client = host.client()
    wait = host.waiting(client.barrier, "b", size=3)
    client.cancel_barrier("b")
    for call in (wait.result, lambda: client.barrier("b", size=3), lambda: client.barrier("b", size=3)):
        with pytest.raises(errors.CancelledError):
            call()
    for name in ("b", "unknown"):
        with pytest.raises(errors.FailedPreconditionError, match="not under way"):
            client.cancel_barrier(name)


def test_ctrl_c_withdraws_from_a_barrier_and_frees_the_servers_thread(host):
    client = host.client()
    interrupt = threading.main_thread().ident, signal.SIGINT
    for wait in (lambda: client.get("k", timeout=None), lambda: client.barrier("b", size=2, timeout=None)):
        host.pool.submit(lambda: (eventually(host.waiters), signal.pthread_kill(*interrupt)))
        with pytest.raises(KeyboardInterrupt):
            wait()
        eventually(lambda: not host.waiters(), timeout=3)
    with pytest.raises(errors.DeadlineExceededError, match="1 of 2 came"):
        host.client().barrier("b", size=2, timeout=0.1)


def test_closing_or_stopping_ends_every_wait(host):
    closing, client = host.client(), host.client()
    waits = [host.waiting(client.get, "k"), host.waiting(client.barrier, "b", size=2), host.waiting(closing.get, "k")]
    closing._close()
    with pytest.raises(errors.CancelledError):
        waits.pop().result()
    host.service.stop()
    for wait in waits:
        with pytest.raises(errors.AbortedError, match="stopping"):
            wait.result()
    host.server.stop()
    with pytest.raises(errors.UnavailableError, match=host.server.address):
        client.set("k", "v")


def test_a_wait_that_was_met_just_before_the_service_stopped_succeeds(host):
    wait = host.waiting(host.client().barrier, "last", size=2)
    with host.service._changed:
        host.service.Arrive(ArriveRequest(name="last", size=2, caller="the host itself"), None)
        host.service.stop()
    assert wait.result() is None


def test_a_silent_caller_is_withdrawn_and_a_failure_is_forgotten():
    logic = barriers.Barriers(Agents())

    def arrive(ticket, now, timeout=1000, **more):
        logic.tick(now)
        logic.arrive(
            ArriveRequest(name="b", size=2, caller=str(ticket), ticket=ticket, timeout_seconds=timeout, **more), now
        )
        return logic.collect(ticket, now)

    assert arrive(1, now=0) is None
    assert arrive(2, now=barriers.TICKET_SECONDS, timeout=1) is None
    with pytest.raises(errors.AbortedError, match="silent"):
        arrive(1, now=20, renewal=True)
    assert "timed out" in arrive(2, now=20, renewal=True).error.message
    assert arrive(3, now=20 + barriers.EXPIRED_SECONDS) is None
    assert arrive(4, now=21 + barriers.EXPIRED_SECONDS).HasField("released")


def test_a_caller_whose_machine_has_died_does_not_fill_a_barrier():
    logic = barriers.Barriers(Agents())

    def arrive(ticket, now):
        logic.arrive(ArriveRequest(name="b", size=2, caller=str(ticket), ticket=ticket, timeout_seconds=1000), now)
        return logic.collect(ticket, now)

    assert (arrive(1, now=0), arrive(2, now=4)) == (None, None)
    assert arrive(3, now=5).HasField("released") and logic.collect(2, 5).HasField("released")
    # Had it only been waiting, it would be asked to come again, and would then count.
    assert (arrive(4, now=6), logic.collect(1, 6)) == (None, ArriveResponse())
    assert arrive(1, now=6).HasField("released") and logic.collect(4, 6).HasField("released")


KILLED = """
import contextlib, os, sys
from eagerly._cluster.keys import Coordination, Security
client = Coordination(sys.argv[1], Security(), sys.argv[2], lambda: sys.argv[2:])
client.connect()
client.set("run/leader", "dead")
client.increment("run/rank")
with contextlib.suppress(Exception):
    client.barrier("ready", size=2, timeout=0)
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("survivor", [False, True], ids=["the next job", "the same job"])
def test_what_a_killed_client_left_lasts_as_long_as_its_job(host, survivor):
    first = host.client()
    first.set("config", "kept")
    if not survivor:
        first._close()
    subprocess.run([sys.executable, "-c", KILLED, host.server.address, *TASKS])
    eventually(lambda: host.service._dead)
    client = host.client(0)
    if survivor:
        assert client.list() == {"config": "kept", "run/leader": "dead", "run/rank": "1"}
        return
    assert (client.list(), client.increment("run/rank")) == ({"config": "kept"}, 1)
    client.connect()
    client.check()
    list(host.pool.map(lambda each: each.barrier("ready", size=2), [client, host.client()]))


def test_a_counter_does_not_silently_start_again_when_the_service_restarts(host):
    client = host.client()
    assert client.increment("rank") == 1
    host.service.stop()
    host.server.stop()
    add_to(again := Server(host.server.address, Security()))
    again.start()
    host.stack.callback(again.stop)

    def outcome():
        with contextlib.suppress(errors.UnavailableError):
            return client.increment("rank")

    with pytest.raises(errors.AbortedError, match="restarted"):
        eventually(outcome)
    assert client.increment("rank") == 1
