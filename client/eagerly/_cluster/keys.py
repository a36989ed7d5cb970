"""`ctx.coordination`: keys, barriers and liveness, shared by all the clients of a cluster."""

import builtins
import contextlib
import operator
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import grpc

from eagerly_core.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    EagerlyError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
    as_error,
    from_status,
    to_status,
)
from eagerly_core.names import full_task_name, parse_task
from eagerly_core.transport.rpc import Stub, rpc_error
from eagerly_core.transport.security import Security
from eagerly_protos.v1 import coordination_pb2 as pb
from eagerly_protos.v1.worker_pb2 import Status
from eagerly_server.coordinator.calls import cause, seconds
from eagerly_server.keys.service import COORDINATION, LONGEST_WAIT
from eagerly_server.keys.store import MAX_KEY_BYTES, MAX_VALUE_BYTES, check_size

DEFAULT_TIMEOUT = 300.0
_REPLY_SECONDS = 10.0
_ON_KEYS = ("Set", "Get", "List", "Delete", "Increment")

State = Literal["disconnected", "connected", "error"]


class TaskState(NamedTuple):
    state: State
    error: EagerlyError | None = None


class Coordination:
    """Any client may use keys, barriers with a `size`, `check` and `task_states`.

    A client that is a task of the cluster also has an agent, which sends heartbeats while it is connected.
    Timeouts are in seconds, and None means no limit.
    """

    def __init__(
        self,
        address: str,
        security: Security,
        task: str | None = None,
        tasks: Callable[[], Iterable[str]] = tuple,
        devices: Iterable[str] = (),
    ) -> None:
        self._stub = Stub(COORDINATION, address, security)
        self._agent = pb.Agent(task=full_task_name(task) if task else "", incarnation=secrets.randbits(64))
        self._tasks = tasks
        self._devices = [str(device) for device in devices]
        self._pid = os.getpid()
        self._closed = False
        self._waiting: builtins.set[Any] = builtins.set()
        self._cursor: pb.Cursor | None = None
        self._lock = threading.RLock()  # Held for each change of the agent's state.
        self._heart: _Heart | None = None
        self._attendance: Any = None  # The open call by which the service knows that this client lives.
        self._attending = threading.RLock()
        # The service's Generation, serialized: as it is now, and as it was when this client last used a key.
        self._generation = self._generation_of_keys = b""

    def set(self, key: str, value: str | bytes, *, overwrite: bool = False) -> None:
        """Stores text or bytes. Raises AlreadyExistsError if the key has a value, unless `overwrite`."""
        if not isinstance(value, str | bytes | bytearray):
            raise InvalidArgumentError(f"a value is a str or bytes, not {type(value).__name__}; json.dumps makes one")
        data = _encode(value) if isinstance(value, str) else bytes(value)
        check_size("a value", len(data), MAX_VALUE_BYTES)
        entry = pb.Entry(key=_name(key), value=data, text=isinstance(value, str))
        self._call("Set", pb.SetRequest(entry=entry, overwrite=overwrite, client=self._agent.incarnation))

    def get(self, key: str, *, timeout: float | None = DEFAULT_TIMEOUT) -> str | bytes:
        """Waits for the key, and returns its value as it was set."""
        for wait in _waits(timeout):
            if entries := self._call("Get", pb.KeyRequest(key=_name(key), wait_seconds=wait), wait).entries:
                return _value(entries[0])
        raise DeadlineExceededError(f"the key {key!r} was not set within {timeout:g} s")

    def try_get(self, key: str) -> str | bytes:
        """The key's value, or NotFoundError at once."""
        try:
            return self.get(key, timeout=0)
        except DeadlineExceededError:
            raise NotFoundError(f"the key {key!r} is not set") from None

    def list(self, prefix: str = "") -> dict[str, str | bytes]:
        """The values at and below `prefix`, by key: "a" covers "a/b/c", but not "ab"."""
        return {entry.key: _value(entry) for entry in self._call("List", pb.KeyRequest(key=_name(prefix))).entries}

    def delete(self, key: str) -> None:
        """Removes the key and all below it, if there are any."""
        self._call("Delete", pb.KeyRequest(key=_name(key)))

    def increment(self, key: str, amount: int = 1) -> int:
        """Atomically adds to a counter, which starts from 0, and returns the sum. `get` gives it as text."""
        amount = _integer("amount", amount, -(2**63), 2**63 - 1)
        request = pb.IncrementRequest(key=_name(key), amount=amount, client=self._agent.incarnation)
        return int(self._call("Increment", request).value)

    def barrier(
        self,
        name: str,
        size: int | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        tasks: Iterable[str] | None = None,
    ) -> None:
        """Waits until `size` callers have come, or else all of `tasks` (by default, the cluster's).

        The first to come sets the deadline for all. Once it has released them, the name may be used again.
        """
        request = pb.ArriveRequest(name=_name(name))
        if size is None:
            self._meet_tasks(request, tasks, timeout)
        elif tasks is None:
            request.size = _integer("size", size, 1, 2**32 - 1)
            request.caller = f"thread {threading.get_native_id()} of client {self._agent.incarnation:x}"
            self._arrive(request, timeout)
        else:
            raise InvalidArgumentError("a barrier takes size or tasks, not both")

    def cancel_barrier(self, name: str) -> None:
        """Makes a barrier that is under way raise CancelledError, for those who wait and those who come later."""
        self._call("CancelBarrier", pb.CancelBarrierRequest(name=_name(name)))

    def wait_for_all(
        self, tasks: Iterable[str] | None = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> dict[str, builtins.list[str]]:
        """Waits until all of `tasks` (by default, the cluster's) have called this. Returns their devices."""
        return self._meet_tasks(pb.ArriveRequest(kind=pb.ArriveRequest.ALL_TASKS), tasks, timeout)

    def alive_tasks(
        self, tasks: Iterable[str] | None = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> builtins.list[str]:
        """Waits until each of `tasks` that is connected has called this or failed. All get the same answer."""
        self._require("alive_tasks", "connected")
        return [*self._meet_tasks(pb.ArriveRequest(kind=pb.ArriveRequest.ALIVE_TASKS), tasks, timeout)]

    @property
    def state(self) -> State:
        """This client's agent: "disconnected", "connected" or "error"."""
        heart = self._heart
        return "disconnected" if heart is None else "connected" if heart.error is None else "error"

    def connect(self, *, heartbeat_timeout: float = 10) -> None:
        """Starts the agent. Its peers learn that it has failed if it is silent for `heartbeat_timeout`."""
        with self._lock:
            self._require("connect", "disconnected")
            self._known([self._agent.task])
            timeout = seconds(heartbeat_timeout)
            request = pb.RegisterRequest(agent=self._agent, devices=self._devices, heartbeat_timeout_seconds=timeout)
            try:
                self._cursor = self._call("Register", request)
            except KeyboardInterrupt:
                self._unregister()
                raise
            self._heart = _Heart(lambda limit: self._call("Heartbeat", self._agent, reply=limit), timeout)

    def disconnect(self) -> None:
        """Stops the agent in good order: its peers get no error."""
        self._leave("disconnect", "connected")

    def report_error(self, error: BaseException) -> None:
        """Puts the agent in error, and has its peers' `check` raise this with its code, text and task."""
        if not isinstance(error, BaseException):
            raise InvalidArgumentError(f"report_error takes an exception, not {type(error).__name__}")
        with self._lock:
            self._require("report_error", "connected")
            assert self._heart is not None
            status = to_status(as_error(error))
            self._call("ReportError", pb.ReportErrorRequest(agent=self._agent, error=status))
            self._heart.error = status

    def reset(self) -> None:
        """Returns an agent in error to "disconnected", from where it may connect again."""
        self._leave("reset", "error")

    def check(self, *, timeout: float | None = 0) -> None:
        """Raises the next failure of any task, once. Waits up to `timeout` for one, and returns if none comes."""
        for wait in _waits(timeout):
            response = self._call("NextError", pb.NextErrorRequest(after=self._cursor, wait_seconds=wait), wait)
            self._cursor = response.cursor
            if response.HasField("error"):
                raise from_status(response.error)

    def task_states(self) -> dict[str, TaskState]:
        """The `state` and `error` of every task's agent."""
        states = dict.fromkeys(self._tasks(), TaskState("disconnected"))
        for task, agent in self._call("GetAgents", pb.GetAgentsRequest()).agents.items():
            failed = agent.HasField("error")
            states[task] = TaskState("error", from_status(agent.error)) if failed else TaskState("connected")
        return {task: states[task] for task in sorted(states, key=parse_task)}

    def _close(self) -> None:
        """Ends this client's waits with CancelledError, and disconnects. An error stays for its peers to see."""
        if self._closed or os.getpid() != self._pid:
            return
        if self.state == "connected":
            self._unregister()
        self._closed = True
        if self._attendance is not None:
            with contextlib.suppress(EagerlyError):
                self._stub.call("Leave", self._agent, 1)
        self._stub.close()
        with self._lock:
            heart, self._heart = self._heart, None
        if heart is not None:
            heart.stop()

    def _unregister(self) -> None:
        with contextlib.suppress(EagerlyError):
            self._call("Unregister", self._agent, reply=1)

    def _leave(self, action: str, state: State) -> None:
        with self._lock:
            self._require(action, state)
            assert self._heart is not None
            self._call("Unregister", self._agent)
            heart, self._heart = self._heart, None
            heart.stop()

    def _require(self, action: str, state: State) -> None:
        if not self._agent.task:
            raise InvalidArgumentError(
                f"{action} is for a client that is a task of the cluster, as with connect(job=, task=); "
                "any client may use barrier(name, size=)"
            )
        heart = self._heart
        if self.state != state:
            why = f" ({heart.error.message}); call reset()" if heart and heart.error else ""
            raise FailedPreconditionError(f"{action} needs the state {state!r}, but the agent's is {self.state!r}{why}")

    def _known(self, tasks: Iterable[str]) -> builtins.list[str]:
        cluster = dict.fromkeys(self._tasks())
        names = [full_task_name(str(task)) for task in ([tasks] if isinstance(tasks, str) else tasks)]
        if unknown := [name for name in names if name not in cluster]:
            raise InvalidArgumentError(f"{unknown[0]} is not in the cluster, whose tasks are {', '.join(cluster)}")
        return names

    def _meet_tasks(
        self, request: pb.ArriveRequest, tasks: Iterable[str] | None, timeout: float | None
    ) -> dict[str, builtins.list[str]]:
        request.tasks.extend(self._tasks() if tasks is None else self._known(tasks))
        request.caller = self._agent.task
        with self._lock:
            if self._agent.task and self.state == "disconnected":
                self.connect()
            self._require("waiting for tasks", "connected")
        agents = self._arrive(request, timeout).agents
        return {task: [*agents[task].devices] for task in sorted(agents, key=parse_task)}

    def _arrive(self, request: pb.ArriveRequest, timeout: float | None) -> pb.AgentStates:
        request.ticket = secrets.randbits(64)
        request.timeout_seconds = seconds(timeout)
        request.wait_seconds = LONGEST_WAIT
        while True:
            response: pb.ArriveResponse = self._call("Arrive", request, LONGEST_WAIT)
            if response.HasField("error"):
                raise from_status(response.error)
            if response.HasField("released"):
                return response.released
            request.renewal = True

    def _call(self, method: str, request: Any, wait: float = 0, reply: float = _REPLY_SECONDS) -> Any:
        if self._closed or os.getpid() != self._pid:
            raise FailedPreconditionError("the context is closed, or belongs to the process that this one forked from")
        try:
            self._attend(reply)
            if method in _ON_KEYS:
                self._check_keys_were_kept()
            if not wait:
                return self._stub.call(method, request, reply)
            return self._until_cancelled(self._stub.future(method, request, wait + reply))
        except (EagerlyError, ValueError) as error:  # A closed channel raises ValueError.
            if self._closed:
                raise CancelledError("the context was closed") from None
            if isinstance(error, UnavailableError | DeadlineExceededError):
                message = f"the coordination service at {self._stub.address} is unreachable ({cause(error)})"
                raise UnavailableError(message) from None
            raise

    def _attend(self, timeout: float) -> None:
        with self._attending:
            if self._attendance is not None and not self._attendance.done():
                return
            call = self._stub.stream("Attend", iter([self._agent.SerializeToString()]))
            timer = threading.Timer(timeout, call.cancel)
            try:
                timer.start()
                self._generation = next(call)
                self._attendance = call
            except grpc.RpcError as failure:
                late = DeadlineExceededError("it did not answer")
                raise late if call.cancelled() else rpc_error(failure, self._stub.address) from None
            finally:
                timer.cancel()

    def _check_keys_were_kept(self) -> None:
        before, self._generation_of_keys = self._generation_of_keys, self._generation
        if before not in (b"", self._generation):
            raise AbortedError(
                "the coordination service has restarted, or took this client for dead, so keys and counters are lost; "
                "set them again. This call was not made"
            )

    def _until_cancelled(self, call: Any) -> Any:
        try:
            self._waiting.add(call)
            return call.result()
        except grpc.FutureCancelledError:
            raise CancelledError("the wait was cancelled") from None
        except grpc.RpcError as failure:
            raise rpc_error(failure, self._stub.address) from None
        finally:
            self._waiting.discard(call)
            call.cancel()

    def _cancel_waits(self) -> None:
        for call in list(self._waiting):
            call.cancel()


class _Heart:
    """Beats until it is stopped or has an error."""

    def __init__(self, beat: Callable[[float], Status], timeout: float) -> None:
        self.error: Status | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[beat, timeout], name="eagerly-heart", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self, beat: Callable[[float], Status], timeout: float) -> None:
        answered = time.monotonic()
        while self.error is None and not self._stopped.wait(min(timeout / 5, 1)):
            try:
                status, answered = beat(min(timeout, _REPLY_SECONDS)), time.monotonic()
            except EagerlyError as error:
                if isinstance(error, UnavailableError) and time.monotonic() - answered < timeout:
                    continue
                status = to_status(error)
            if status.code:
                self.error = status


def _waits(timeout: float | None) -> Iterator[float]:
    """Splits a wait into calls, so that a service that has frozen is noticed. There is always one."""
    deadline = time.monotonic() + seconds(timeout)
    yield min(seconds(timeout), LONGEST_WAIT)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, LONGEST_WAIT)


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a key or a barrier's name is a str, not {type(name).__name__}")
    check_size("a key or a barrier's name", len(_encode(name)), MAX_KEY_BYTES)
    return name


def _integer(what: str, value: Any, lowest: int, highest: int) -> int:
    with contextlib.suppress(TypeError):
        if lowest <= operator.index(value) <= highest:
            return operator.index(value)
    raise InvalidArgumentError(f"{what} must be an integer from {lowest} to {highest}; got {value!r}")


def _value(entry: pb.Entry) -> str | bytes:
    return entry.value.decode(errors="replace") if entry.text else entry.value
