"""Asking for a tiny result early, if the program read the same call's result the last time.

A program that reads a loss from each of n workers would otherwise pay n round trips in turn. An early answer is used
only if nothing has been queued on its link since, so a read still waits for all that was queued before it.
"""

import queue
from collections.abc import Callable
from typing import Any, Protocol

from eagerly_core.specs import Spec
from eagerly_core.transport.protocol import OUTPUT_STRIDE
from eagerly_protos.v1.worker_pb2 import FETCH, Status

_LARGEST = 256


class Prepared(Protocol):
    """A call of an op, as made from one line with inputs of certain specs."""

    outputs: tuple[Spec, ...]
    read_output: int | None  # The one that the program read after the last such call.


class _Link(Protocol):
    error: Status | None

    def ask(self, words: tuple[int, ...], take: Callable[[Any], object]) -> None: ...


class Prefetcher:
    """One link's. A wrong guess, and so any race between threads, costs only a small message."""

    __slots__ = ("_asked", "_link", "_passed", "last_op")

    def __init__(self, link: _Link) -> None:
        self.last_op: tuple[Prepared, int] | None = None  # With its id, if it was queued since the last wait.
        self._passed: tuple[Prepared, int] | None = None  # The last op at an earlier wait for something else.
        self._asked: dict[int, queue.SimpleQueue[Any]] = {}  # By handle, for that op.
        self._link = link

    def before_wait(self) -> None:
        last, self.last_op = self.last_op, None
        if last is None:
            return
        if self._asked and self._passed is not None:
            self._passed[0].read_output = None
            self._asked.clear()
        self._passed = template, op_id = last
        if (index := template.read_output) is not None:
            handle, answers = op_id + index * OUTPUT_STRIDE, queue.SimpleQueue[Any]()
            self._link.ask((FETCH, handle), answers.put)
            self._asked[handle] = answers

    def claim(self, handle: int) -> "queue.SimpleQueue[Any] | None":
        """Where the tensor will arrive, if it has been asked for."""
        index, op_id = divmod(handle, OUTPUT_STRIDE)
        last, passed = self.last_op, self._passed
        if last is not None and last[1] == op_id:
            self.last_op = None
            return None
        if passed is None or passed[1] != op_id or last is not None or self._link.error is not None:
            return None
        answers = self._asked.pop(handle, None)
        if answers is None:
            spec = passed[0].outputs[index]
            if spec.nbytes is not None and spec.nbytes <= _LARGEST and not spec.dtype.hasobject:
                passed[0].read_output = index
        elif not answers.empty():
            # A failure is asked about again: it may have been a cancellation that concerned only the waits of then.
            answers.put(answer := answers.get())
            if type(answer) is Status:
                return None
        return answers
