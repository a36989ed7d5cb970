"""`eg.profile`: starts a timeline on every task, and gathers them."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from eagerly._cluster.context import Context
from eagerly._cluster.task_backend import TaskBackend
from eagerly._profiling import trace_file
from eagerly._profiling.clocks import Comparison, to_client_time
from eagerly._profiling.trace_file import Track
from eagerly._runtime.backend import Value
from eagerly._runtime.call_site import describe as describe_line
from eagerly._runtime.call_site import user_frame
from eagerly._runtime.local import LOCAL_RUNTIME, local_device
from eagerly._runtime.scope import current_context
from eagerly_core.errors import EagerlyError, FailedPreconditionError, InvalidArgumentError, from_status
from eagerly_core.library.system.timeline_ops import MOST_EVENTS, read_clock, start_timeline, stop_timeline
from eagerly_core.names import LOCAL_TASK
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.runtime import Runtime
from eagerly_core.timeline import Label, Recording, Timeline, describe, short
from eagerly_core.transport.protocol import OUTPUT_STRIDE
from eagerly_protos.v1.worker_pb2 import SYNC

_ROUND_TRIPS = 8

_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def profile(path: str | os.PathLike[str], *, top: int = 10, max_events: int = 100_000) -> Iterator[None]:
    """Writes the block's ops, copies, collectives and waits, on every task of the current context, to `path`.

    Perfetto opens the file. Both ends of the block wait for queued work. It then prints the `top` costliest ops,
    or nothing if that is 0. The file has each task's first `max_events` events; the printed figures count all.

    - An event's time leaves out the events inside it, so a collective is not charged for a late member.
    - It covers every thread, and workers that the context takes in later. Only one profile can be active in a
      process.
    - A worker holds its events until the end, in memory that counts towards its limit, and loses them if it dies.
    - An exception still leaves a file. After Ctrl-C nothing waits, and the file has only the client's events.
    - Clocks are compared at both ends of the block. The error is at most the quickest round trip, and is in each
      track's first event as `clock_error_us`.
    - `await tensor` holds no thread, and is not shown as a wait.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"a profile needs the path of a file to write; got {path!r}")
    if not (isinstance(top, int) and top >= 0):
        raise InvalidArgumentError(f"top is an int from 0; got {top!r}")
    if not (isinstance(max_events, int) and 0 <= max_events <= MOST_EVENTS):
        raise InvalidArgumentError(f"max_events is an int from 0 to {MOST_EVENTS:,}; got {max_events!r}")
    if not _one_at_a_time.acquire(blocking=False):
        raise FailedPreconditionError("this process is already inside eg.profile; profiles cannot overlap")
    with contextlib.ExitStack() as stack:
        stack.callback(_one_at_a_time.release)
        try:
            # Opened now so that a bad path costs no run, and emptied only when there is something to write.
            file = stack.enter_context(open(path, "a"))
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot write the profile to {os.fspath(path)!r}: {error}") from None
        context = current_context()
        profiler = _Profiler(context if isinstance(context, Context) else None, max_events)
        stack.callback(profiler.finish, wait=False)
        profiler.start()
        origin, interrupted = time.perf_counter_ns(), False
        try:
            yield
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            tracks = profiler.finish(wait=not interrupted)
            with contextlib.suppress(OSError):  # A pipe or a device has nothing to empty.
                file.truncate(0)
            trace_file.write(file, tracks, origin)
            if top:
                print(*trace_file.summary(tracks, top), f"Open {os.fspath(path)} in Perfetto.", sep="\n")


class _Worker:
    """The timeline on one lifetime of a task. Its failures are notes on its track, and are never raised."""

    def __init__(self, backend: TaskBackend, most_events: int) -> None:
        self._backend = backend
        self._first: Comparison | None = None
        self.track = Track(backend.link.task, Recording([], {}), note="not collected: the profile was interrupted")
        with self._noting_failure():
            first = self._compare_clocks()
            self._ask(start_timeline, (("most_events", most_events),))
            self._first = first

    def collect(self, wait: bool) -> None:
        first, self._first = self._first, None
        if first is None:
            return
        with self._noting_failure():
            if not wait:
                self._queue(stop_timeline)
                return
            events, totals = Recording.parse(self._ask(stop_timeline).tobytes())
            last = self._compare_clocks()
            moved = functools.partial(to_client_time, first=first, last=last)
            events = [event._replace(start=moved(event.start), end=moved(event.end)) for event in events]
            self.track = Track(self.track.task, Recording(events, totals), max(first.error, last.error))

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except EagerlyError as error:
            self.track = self.track._replace(note=f"events lost: {error.message}")

    def _compare_clocks(self) -> Comparison:
        now = time.perf_counter_ns
        return Comparison.of([(now(), int(self._ask(read_clock)), now()) for _ in range(_ROUND_TRIPS)])

    def _queue(self, op: Op, attrs: Attrs = ()) -> Value:
        if (error := self._backend.link.error) is not None:
            raise from_status(error)
        return self._backend.execute(op, (), attrs)[0]

    def _ask(self, op: Op, attrs: Attrs = ()) -> Any:
        return self._backend.download_quietly(self._queue(op, attrs))


class _Profiler:
    def __init__(self, context: Context | None, most_events: int) -> None:
        self._context = context
        self._most_events = most_events
        self._timeline = Timeline(most_events)
        self._workers: dict[TaskBackend, _Worker] = {}
        self._tracks: list[Track] = []

    def start(self) -> None:
        context, shadow = self._context, self._timeline.shadow
        if context is not None:
            self._drain(context)
            self._take_in_workers(context)
            self._time_waits(context._router, "request_all", "wait for all tasks")
            shadow(context._table, "adopt", functools.partial(self._adopt, context, context._table.adopt))
            shadow(context, "_close", functools.partial(self._close, context._close))
        shadow(LOCAL_RUNTIME, "timeline", self._timeline)
        for device in [local_device()] if context is None else context._local:
            backend: Any = device._backend
            shadow(backend, "run", functools.partial(self._run_locally, backend.run))

    def finish(self, wait: bool) -> list[Track]:
        """Later calls give the same tracks."""
        if not self._tracks:
            try:
                if wait and self._context is not None:
                    self._drain(self._context)
            finally:
                self._tracks = [Track(LOCAL_TASK, self._timeline.stop())]
        for worker in self._workers.values():
            worker.collect(wait)
        return [*self._tracks, *(worker.track for worker in self._workers.values())]

    @staticmethod
    def _drain(context: Context) -> None:
        context._router.request_all(list(context._router.links), SYNC)

    # Changes of the cluster

    def _take_in_workers(self, context: Context) -> None:
        for backend in context._table.backends.values():
            if backend.runs_every_op and backend not in self._workers:
                self._workers[backend] = _Worker(backend, self._most_events)
                self._time_transfers(backend)

    def _adopt(self, context: Context, adopt: Callable[..., None], members: Any, keep: Any, *rest: Any) -> None:
        """A task that leaves gives up its events first, and one that arrives starts recording."""
        for backend, worker in self._workers.items():
            if backend.link.task not in keep:
                worker.collect(wait=True)
        adopt(members, keep, *rest)
        self._take_in_workers(context)

    def _close(self, close: Callable[[bool], None], wait: bool) -> None:
        try:
            for worker in self._workers.values():
                worker.collect(wait)
        finally:
            close(wait)

    # The client's own events

    def _run_locally(
        self, run: Callable[..., Any], op: Op, inputs: Sequence[Value], attrs: Attrs, runtime: Runtime
    ) -> Any:
        if runtime is not LOCAL_RUNTIME:  # The client's part of an op that spans tasks, made for this one call.
            vars(runtime).update(self._timeline.transfers(runtime), timeline=self._timeline)
        specs = tuple([value.spec for value in inputs])
        label = op.label(op.resolve(specs, attrs).attrs, _users_line())
        op_id = getattr(runtime, "_op_id", 0)
        return self._timeline.op(label, runtime.task, op_id, specs, run, op, inputs, attrs, runtime)

    def _time_transfers(self, backend: TaskBackend) -> None:
        timeline, task, upload, download = self._timeline, backend.link.task, backend.upload, backend.download

        def timed_upload(array: Any, *args: Any, **options: Any) -> Any:
            label, call = Label("copy", f"upload to {short(task)}", _users_line()), functools.partial(upload, **options)
            return timeline.run(label, describe([array]), (), call, array, *args)

        def timed_download(value: Value) -> Any:
            label = Label("wait", f"fetch from {short(task)}", _users_line())
            tie = ("fetch", value.data % OUTPUT_STRIDE, task)
            return timeline.run(label, describe([value.spec]), tie, download, value)

        timeline.shadow(backend, "upload", timed_upload)
        timeline.shadow(backend, "download", timed_download)
        self._time_waits(backend.link, "wait_while", f"wait for {short(task)} to catch up")

    def _time_waits(self, owner: object, method: str, name: str) -> None:
        wait = getattr(owner, method)

        def timed_wait(*args: Any) -> Any:
            return self._timeline.run(Label("wait", name, _users_line()), "", (), wait, *args)

        self._timeline.shadow(owner, method, timed_wait)


def _users_line() -> str:
    frame = user_frame(sys._getframe(1))
    if frame.f_code.co_filename == contextlib.__file__ and frame.f_back is not None:
        frame = user_frame(frame.f_back)
    return describe_line(frame).partition("\n")[0]
