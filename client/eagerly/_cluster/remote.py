"""A worker's device, as the client sees it. Ops are queued on its link, and return at once."""

import asyncio
import contextlib
import queue
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias, cast

import numpy as np

from eagerly._cluster.local_part import LocalPart
from eagerly._cluster.router import Router
from eagerly._cluster.task_backend import TaskBackend
from eagerly._cluster.team import Team
from eagerly._cluster.templates import Templates
from eagerly._cluster.worker_link import WorkerLink
from eagerly._runtime.backend import Backend, Device, Part, Value
from eagerly._runtime.call_site import user_frame
from eagerly._runtime.literals import Constant
from eagerly._runtime.local import LocalBackend
from eagerly._runtime.placement import localize
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError, UnimplementedError, from_status
from eagerly_core.graph.frames import in_library
from eagerly_core.library.control.identity import recv_from, send_to, to_device
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.specs import LARGE, Spec, spec_of
from eagerly_core.transport.lanes import StreamLane
from eagerly_core.transport.protocol import LARGEST_INLINE, OUTPUT_STRIDE
from eagerly_protos.v1.worker_pb2 import FETCH, STATS, Status

_BATCH_WORDS = 512
_GRPC_BATCH_WORDS = 2048  # There a frame costs as much as a hundred ops.
_BATCH_VALUES = 64
_MOST_CONSTANTS = 1024
_MOST_ROUTES = 256
_MOST_TEAMS = 32
# A larger array is sent from the caller's own memory while the caller waits, which spares a copy of it.
_LARGEST_SNAPSHOT = 4 << 20

_get_frame = sys._getframe
_spec_of, _handle_of = attrgetter("spec"), attrgetter("data")

# For each part of an op that spans tasks: its backend and its peers' names; and its link and its peers' links.
# None stands for the client's own task.
_Members: TypeAlias = tuple[tuple[Backend, tuple[str, ...] | None], ...]
_Route: TypeAlias = tuple[WorkerLink | None, tuple[WorkerLink | None, ...]]


class RemoteBackend(TaskBackend):
    """`Value.data` is a handle."""

    link: WorkerLink

    def __init__(self, device: Device, link: WorkerLink) -> None:
        super().__init__(device)
        self.link = link
        self.router = cast(Router, link.router)
        self._code = link.code
        self._append = link.code.append
        self._prefetcher = link.prefetcher
        self._ids = self.router.ids
        self._batch_words = 0 if self.router.synchronous else _BATCH_WORDS
        self.templates = Templates(link, str(device))
        self._prepared = self.templates.by_specs.get
        self._constants: dict[Value, Value] = {}
        self._routes: dict[_Members, list[_Route]] = {}
        self._teams: dict[tuple[Backend, ...], Team] = {}

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        frame = _get_frame(2)
        while in_library[frame.f_code.co_filename] and (outer := frame.f_back) is not None:
            frame = outer
        # Most ops take two inputs, and this is the hottest code there is.
        if len(inputs) == 2:
            a, b = inputs
            key: tuple[Any, ...] = (op, attrs, id(frame.f_code), frame.f_lasti, a.spec, b.spec)
            template = self._prepared(key) or self.templates.prepare(key, op, inputs, attrs, frame)
            if a.backend is not self:
                a = localize(a, self)
            if b.backend is not self:
                b = localize(b, self)
            op_id = next(self._ids)
            words: tuple[int, ...] = (template.id, op_id, a.data, b.data)
        else:
            key = (op, attrs, id(frame.f_code), frame.f_lasti, *map(_spec_of, inputs))
            template = self._prepared(key) or self.templates.prepare(key, op, inputs, attrs, frame)
            inputs = self._localized(inputs)
            op_id = next(self._ids)
            words = (template.id, op_id, *map(_handle_of, inputs))
        specs = template.outputs
        if len(specs) == 1:
            output = Value(specs[0], self, op_id)
            output.__del__ = partial(self._append, -op_id)  # type: ignore[attr-defined]
            outputs: Sequence[Value] = (output,)
        else:
            outputs = self._outputs(specs, op_id)
        code = self._code
        code += words
        self._prefetcher.last_op = template, op_id
        if len(code) > self._batch_words or not self.link.hot:
            self._queued(op_id)
        return outputs

    def _outputs(self, specs: Sequence[Spec], op_id: int) -> list[Value]:
        outputs = []
        for spec in specs:
            outputs.append(output := Value(spec, self, op_id))
            output.__del__ = partial(self._append, -op_id)  # type: ignore[attr-defined]
            op_id += OUTPUT_STRIDE
        return outputs

    def _queued(self, op_id: int) -> None:
        """Sees that queued work starts, and waits if the worker is too far behind."""
        link = self.link
        link.check()
        if self.router.synchronous:
            self.router.drain()
            link.check()
            self.router.raise_unseen(op_id)
        elif len(self._code) > self._batch_words or len(link.values) > _BATCH_VALUES:
            self._batch_words = _GRPC_BATCH_WORDS if isinstance(link.lane, StreamLane) else _BATCH_WORDS
            link.flush()
            if link.is_full():
                link.wait_while(link.is_full)
        if not link.hot:
            link.wake()

    def check_alive(self) -> None:
        self.link.check()

    def execute_each(
        self, backends: tuple[Backend, ...], op: Op, inputs: Sequence[Value | Sequence[Value]], attrs: Attrs
    ) -> Sequence[Sequence[Value]]:
        team = self._teams.get(backends) or self._team(backends)
        outputs = team.execute(op, inputs, attrs, user_frame(_get_frame(1))) if team else None
        return super().execute_each(backends, op, inputs, attrs) if outputs is None else outputs

    def _team(self, backends: tuple[Backend, ...]) -> Team | None:
        links = {each.link for each in backends if isinstance(each, RemoteBackend) and each.router is self.router}
        if len(links) != len(backends) or self.router.synchronous:
            return None
        if len(self._teams) >= _MOST_TEAMS:
            self._teams.clear()
        team = self._teams[backends] = Team(cast(tuple[RemoteBackend, ...], backends))
        return team

    def execute_together(self, parts: Sequence[Part]) -> list[Sequence[Value]]:
        router, frame = self.router, user_frame(_get_frame(1))
        site = id(frame.f_code), frame.f_lasti
        members = tuple([(part.backend, part.peers) for part in parts])
        routes = self._routes.get(members) or self._route(members)
        # Every link now hears of other workers' deaths, and a worker that died earlier fails this check.
        for link, _ in routes:
            if link is not None and not link.hot:
                link.wake()
                link.check()
        remote, local = [], None
        backend: Any
        for position, ((backend, op, inputs, attrs, _), (link, peers)) in enumerate(zip(parts, routes, strict=True)):
            if link is None:
                local = position, LocalPart(router, parts[position], [peer for peer in peers if peer is not None])
                continue
            key = (op, attrs, site, peers, *map(_spec_of, inputs))
            template = backend._prepared(key) or backend.templates.prepare(key, op, inputs, attrs, frame, peers)
            remote.append((position, backend, template, backend._localized(inputs)))
        outputs: list[Sequence[Value]] = [()] * len(parts)
        try:
            with router.order:
                op_id = next(self._ids)
                if local is not None:
                    local[1].open(op_id)
                codes, words = [], []
                for position, backend, template, inputs in remote:
                    outputs[position] = backend._outputs(template.outputs, op_id)
                    codes.append(backend._code)
                    words.append((template.id, op_id, *map(_handle_of, inputs)))
                router.append_to_all(codes, words)
            if local is not None:
                outputs[local[0]] = local[1].run()
        except BaseException as error:
            if local is not None:
                local[1].abort(error)
            raise
        for _, backend, template, _ in remote:
            backend._prefetcher.last_op = template, op_id
            if len(backend._code) > self._batch_words or not backend.link.hot:
                backend._queued(op_id)
        return outputs

    def _route(self, members: _Members) -> list[_Route]:
        links = {backend.device.task: self._link_of(backend) for backend, _ in members}
        if len(links) != len(members):
            raise InvalidArgumentError("an op can have only one part on each task")
        routes = [
            (link, tuple([links[peer] for peer in (links if named is None else named) if peer != task]))
            for (task, link), (_, named) in zip(links.items(), members, strict=True)
        ]
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        self._routes[members] = routes
        return routes

    def _link_of(self, backend: Backend) -> WorkerLink | None:
        if isinstance(backend, LocalBackend):
            return None
        if not isinstance(backend, RemoteBackend):
            raise UnimplementedError(f"{backend.device} cannot take part in an op that spans tasks")
        if backend.router is not self.router:
            backend.link.check()
            raise InvalidArgumentError(
                f"tensors of two contexts cannot be mixed ({backend.device} of one, {self.device} of another). Was "
                "one made before the latest eg.connect? Make it again, or pass its value through numpy()"
            )
        return backend.link

    def _localized(self, inputs: Sequence[Value]) -> list[Value]:
        kept = self._constants.get
        return [value if value.backend is self else kept(value) or localize(value, self) for value in inputs]

    def copy_in(self, value: Value) -> Value:
        source = value.backend
        if not isinstance(source, RemoteBackend):
            return source.copy_out(value, self)
        if source.link is self.link:
            return self.execute(to_device, [Value(value.spec, self, value.data)], ())[0]
        spec = value.spec
        receiving = (("T", spec.dtype), ("shape", spec.shape), ("from_task", source.link.task), ("key", "copy"))
        sending = (("to_task", self.link.task), ("key", "copy"))
        parts = Part(source, send_to, (value,), sending), Part(self, recv_from, (), receiving)
        return self.execute_together(parts)[1][0]

    def take_literal(self, value: Value) -> Value:
        kept = self._constants.get(value)
        if kept is None:
            kept = self.upload(np.asarray(value.data), constant=type(value) is Constant)
            if type(value) is Constant:
                if len(self._constants) >= _MOST_CONSTANTS:
                    self._constants.clear()
                self._constants[value] = kept
        return kept

    def upload(self, array: Array, borrowed: bool = False, constant: bool = False) -> Value:
        link, nbytes, lent = self.link, array.nbytes, False
        link.check()
        if nbytes > LARGEST_INLINE:
            link.wake()
            if nbytes >= LARGE:
                link.flush()  # Releases go ahead, to make room.
            if link.is_full() or (nbytes >= LARGE and link.lane is None):
                link.wait_while(lambda: link.is_full() or link.lane is None)
            if borrowed and nbytes >= LARGE and link.can_share(array):
                array = link.pool.copy(array)
            elif borrowed and nbytes <= _LARGEST_SNAPSHOT:
                array = array.copy()
            else:
                lent = borrowed
        handle = next(self._ids)
        (value,) = self._outputs((spec_of(array),), handle)
        link.post(array, id=handle, constant=constant)
        if nbytes > LARGEST_INLINE:
            link.flush()
        if lent:
            seq = link.ledger.sent
            link.signal(ping=True)
            link.wait_while(lambda: link.ledger.acked < seq)
        if len(link.values) > _BATCH_VALUES or not link.hot:
            self._queued(handle)
        return value

    def download(self, value: Value) -> Array:
        array: Array = self.router.fetch(self.link, value.data)
        return array

    def download_soon(self, value: Value) -> Callable[[], Array]:
        link, answers = self.link, queue.SimpleQueue[Any]()
        link.ask((FETCH, value.data), answers.put)
        link.flush()

        def wait() -> Array:
            if isinstance(answer := link.wait(answers.empty, answers.get), Status):
                raise self.router.seen(answer)
            return cast(Array, answer)

        return wait

    async def download_async(self, value: Value) -> Array:
        loop, link = asyncio.get_running_loop(), self.link
        future: asyncio.Future[Array | Status] = loop.create_future()

        def take(answer: Array | Status) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(answer))

        try:
            link.expect()
            link.ask((FETCH, value.data), take)
            # Later, so that many awaits at once share a frame.
            loop.call_soon(self.router.flush)
            answer = await future
        finally:
            link.expected()
        if isinstance(answer, Status):
            raise self.router.seen(answer)
        return answer

    def stats(self) -> dict[str, int]:
        (answer,) = self.router.request_all([self.link], STATS)
        if isinstance(answer, Status):
            raise self.router.seen(answer)
        return dict(sorted(answer.items()))

    def download_quietly(self, value: Value) -> Any:
        link, answers = self.link, queue.SimpleQueue[Any]()
        link.ask((FETCH, value.data), answers.put)
        link.flush()
        if isinstance(answer := link.wait(answers.empty, answers.get), Status):
            raise from_status(answer)
        return answer

    def take_over(self, old: TaskBackend) -> None:
        dead = old.link
        if dead.error is not None and dead.target.incarnation == self.link.target.incarnation:
            # The worker was cut off when it was declared dead, and still holds the old context.
            self.link.flush(lost_contexts={dead.target.context: dead.error})

    def close(self, reason: Status) -> None:
        link = self.link
        link.leaving = True
        link.close(reason)
        link.error = reason  # It may have ended before, for another reason.
        for cache in (self.templates, self._routes, self._teams, self._constants, self._copies):
            cache.clear()
        for gpu in self.gpus:
            gpu.close(reason)


class GpuBackend(RemoteBackend):
    """One of a worker's GPUs. Its ops go over the worker's one link, in order with those of its other devices."""

    def __init__(self, device: Device, host: RemoteBackend) -> None:
        super().__init__(device, host.link)
        self._host = host

    @property
    def host(self) -> Backend:
        return self._host

    def upload(self, array: Array, borrowed: bool = False, constant: bool = False) -> Value:
        on_host = super().upload(array, borrowed, constant)
        return on_host if constant else self.execute(to_device, [on_host], ())[0]
