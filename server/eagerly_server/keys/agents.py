"""Which tasks' clients are connected or have failed, as a function of events and their times.

A task that misses its heartbeats fails with UnavailableError. If a second client connects under the name of a
connected one, the first fails with AbortedError, so that its peers learn that it restarted. The second gets
AbortedError too, and takes its place by connecting again.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from eagerly_core.errors import (
    AbortedError,
    EagerlyError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    to_status,
)
from eagerly_core.server_def import MAX_TASKS
from eagerly_protos.v1.coordination_pb2 import AgentState
from eagerly_protos.v1.worker_pb2 import Status
from eagerly_server.keys.store import check_size

MAX_ERRORS = 1000
MAX_ERROR_BYTES = 128 << 10
MAX_DEVICES_BYTES = 4096


@dataclass
class Agent:
    incarnation: int
    devices: tuple[str, ...]
    timeout: float
    heard: float
    error: Status | None = None

    def state(self) -> AgentState:
        return AgentState(devices=self.devices, error=self.error)


class Agents:
    """A task that is not in `by_task` is disconnected."""

    def __init__(self) -> None:
        self.by_task: dict[str, Agent] = {}
        self._errors: deque[tuple[int, Status]] = deque(maxlen=MAX_ERRORS)
        self._position = 0

    def register(self, task: str, incarnation: int, devices: Sequence[str], timeout: float, now: float) -> None:
        check_size("a list of devices", sum(len(device) + 1 for device in devices), MAX_DEVICES_BYTES)
        if not timeout > 0:
            raise InvalidArgumentError(f"the heartbeat timeout must be above 0 seconds, not {timeout}")
        old = self.by_task.get(task)
        if old is None and len(self.by_task) >= MAX_TASKS:
            raise ResourceExhaustedError(f"the coordination service knows at most {MAX_TASKS} tasks")
        if old is not None and old.incarnation == incarnation:
            raise AbortedError(f"{task} is already registered")
        if old is not None and old.error is None:
            self._fail(task, AbortedError(f"{task} restarted: another client has registered under its name"))
            raise AbortedError(
                f"{task} was already registered by another client, whose peers have been told that it restarted; "
                "connect again to take its place"
            )
        self.by_task[task] = Agent(incarnation, tuple(devices), timeout, now)

    def heartbeat(self, task: str, incarnation: int, now: float) -> Status | None:
        """The agent's own error, if it has one."""
        agent = self._find(task, incarnation)
        agent.heard = now
        return agent.error

    def report(self, task: str, incarnation: int, error: Status) -> None:
        check_size("an error", error.ByteSize(), MAX_ERROR_BYTES)
        if self._find(task, incarnation).error is None:
            self._record(task, error)

    def unregister(self, task: str, incarnation: int) -> None:
        if task in self.by_task and self.by_task[task].incarnation == incarnation:
            del self.by_task[task]

    def forget(self, dead: Collection[int]) -> None:
        self.by_task = {task: agent for task, agent in self.by_task.items() if agent.incarnation not in dead}

    def tick(self, now: float) -> None:
        for task, agent in self.by_task.items():
            if agent.error is None and now - agent.heard > agent.timeout:
                self._fail(task, UnavailableError(f"{task} sent no heartbeat for {agent.timeout:g} s"))

    def start(self) -> int:
        """Where a new reader of errors begins: what ended before it came is none of its business."""
        standing = {id(agent.error) for agent in self.by_task.values()}
        return next((position - 1 for position, error in self._errors if id(error) in standing), self._position)

    def error_after(self, cursor: int) -> tuple[int, Status] | None:
        return next((entry for entry in self._errors if entry[0] > cursor), None) if cursor < self._position else None

    def _find(self, task: str, incarnation: int) -> Agent:
        agent = self.by_task.get(task)
        if agent is None:
            raise AbortedError(f"the coordination service does not know {task}: it has restarted")
        if agent.incarnation != incarnation:
            raise AbortedError(f"another client has taken the place of {task}")
        return agent

    def _fail(self, task: str, error: EagerlyError) -> None:
        self._record(task, to_status(error))

    def _record(self, task: str, error: Status) -> None:
        error.task = task
        self.by_task[task].error = error
        self._position += 1
        self._errors.append((self._position, error))
