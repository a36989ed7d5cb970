"""Recording what one context does on one task, by that task's own clock.

Methods are timed by shadowing them on their objects for as long as a timeline is on. So when none is, no code
stands in their way.
"""

import contextlib
import functools
import json
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eagerly_core import dtypes
from eagerly_core.parked import Parked
from eagerly_core.specs import format_shape
from eagerly_core.stages import Stages

_INPUTS_SHOWN = 6


class Label(NamedTuple):
    kind: str  # "op", "function", "collective", "copy" or "wait".
    name: str
    source: str = ""


class Event(NamedTuple):
    label: Label
    thread: str
    start: int
    end: int
    detail: str
    # What ties it to events elsewhere: ("op" | "fetch", op id, task), or ("send" | "receive", op id, from, to, key).
    tie: Sequence[Any]


class Recording(NamedTuple):
    """`totals` has the calls and nanoseconds of each label, less those of the events inside, dropped ones too."""

    events: list[Event]
    totals: dict[Label, list[int]]

    @property
    def dropped(self) -> int:
        return sum(calls for calls, _ in self.totals.values()) - len(self.events)

    def serialize(self) -> bytes:
        numbers = {label: number for number, label in enumerate(self.totals)}
        events = [(numbers[event.label], *event[1:]) for event in self.events]
        return zlib.compress(json.dumps([events, list(self.totals.items())]).encode(), 1)

    @classmethod
    def parse(cls, data: bytes) -> "Recording":
        events, totals = json.loads(zlib.decompress(data))
        labels = [Label(*label) for label, _ in totals]
        events = [Event(labels[number], *rest) for number, *rest in events]
        return cls(events, {label: total for label, (_, total) in zip(labels, totals, strict=True)})


class _Thread(threading.local):
    inner = 0  # Nanoseconds in the events that have ended inside the current one.
    op_id = 0

    def __init__(self) -> None:
        self.name = f"{threading.current_thread().name} {threading.get_ident()}"


class Timeline:
    """Keeps the first `most_events` events. Any thread may record."""

    def __init__(self, most_events: int) -> None:
        self._most_events = most_events
        self._recording = Recording([], {})
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._undo = contextlib.ExitStack()

    def run(self, label: Label, detail: str, tie: Sequence[Any], function: Callable[..., Any], *args: Any) -> Any:
        thread = self._thread
        before, thread.inner = thread.inner, 0
        start = time.perf_counter_ns()
        try:
            return function(*args)
        finally:
            end = time.perf_counter_ns()
            own, thread.inner = end - start - thread.inner, before + end - start
            with self._lock:
                events, totals = self._recording
                total = totals.setdefault(label, [0, 0])
                total[0] += 1
                total[1] += own
                if len(events) < self._most_events:
                    events.append(Event(label, thread.name, start, end, detail, tie))

    def op(
        self, label: Label, task: str, op_id: int, inputs: Sequence[Any], function: Callable[..., Any], *args: Any
    ) -> Any:
        """Runs an op's kernel. What a parked op leaves for later is a second event."""
        self._thread.op_id, detail = op_id, describe(inputs)
        result = self.run(label, detail, ("op", op_id, task), function, *args)
        if type(result) is Parked:
            return Parked(functools.partial(self.run, label, detail, ("op", op_id, task), result.finish))
        return result

    def carried_over(self, stages: Stages[Any]) -> Stages[Any]:
        """The stages, for another thread, where their transfers still belong to this thread's op."""
        op_id = self._thread.op_id

        def run() -> Stages[Any]:
            self._thread.op_id = op_id
            return (yield from stages)

        return run()

    def shadow(self, owner: object, name: str, value: Any) -> None:
        """Hides what the class of `owner` has under `name`, until `stop`."""
        self._undo.callback(vars(owner).pop, name, None)
        setattr(owner, name, value)

    def transfers(self, runtime: Any) -> dict[str, Callable[..., Any]]:
        """Timed forms of the methods by which a runtime's kernels talk to other tasks."""
        send, receive, collect, here = runtime.send, runtime.receive, runtime.collect, runtime.task

        def timed_send(task: str, key: str, value: Any) -> None:
            tie = ("send", self._thread.op_id, here, task, key)
            self.run(Label("copy", f"send to {short(task)}"), describe([value]), tie, send, task, key, value)

        def timed_receive(task: str, key: str, timeout: float | None = None) -> Any:
            tie = ("receive", self._thread.op_id, task, here, key)
            return self.run(Label("wait", f"wait for {short(task)}"), "", tie, receive, task, key, timeout)

        def timed_collect(key: str, source: Any, timeout: float | None = None) -> Any:
            return self.run(Label("wait", f"wait for {source.address}"), "", (), collect, key, source, timeout)

        return {"send": timed_send, "receive": timed_receive, "collect": timed_collect}

    def stop(self) -> Recording:
        self._undo.close()
        with self._lock:
            recording, self._recording = self._recording, Recording([], {})
        return recording


def short(task: str) -> str:
    return task.replace("/replica:0", "")


def describe(values: Sequence[Any]) -> str:
    """The dtypes and shapes of arrays, variables or specs."""
    shown = [getattr(value, "held", None) or value for value in values[:_INPUTS_SHOWN]]
    forms = tuple([(each.dtype, each.shape) for each in shown if hasattr(each, "shape")])
    return _described(forms, len(values) > _INPUTS_SHOWN)


@functools.lru_cache(maxsize=4096)
def _described(forms: tuple[tuple[Any, Any], ...], more: bool) -> str:
    return ", ".join([dtypes.name(dtype) + format_shape(shape) for dtype, shape in forms] + ["..."] * more)
