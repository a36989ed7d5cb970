"""What surrounds an op in one thread or asyncio task, and the contexts that are open."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from eagerly._runtime.backend import Device, Value
from eagerly._runtime.generators import GeneratorBlock, blocks_that_hold, generator_block, open_blocks
from eagerly._runtime.staging import Staging
from eagerly_core.names import DeviceName
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op


class Recorder(Protocol):
    """A tape. It sees each op after it ran or was traced, with the inputs as the caller gave them."""

    def record(self, op: Op, inputs: Sequence[Value], attrs: Attrs, outputs: Sequence[Value]) -> None: ...

    def watches(self, value: Value) -> bool:
        """Whether a gradient may be asked for through this value."""
        return False

    def is_source(self, value: Value) -> bool:
        """Whether the user asked for this very value to be watched."""
        return False


class Tracer(Protocol):
    """Takes ops in place of a device. `device` is the call's own; the scope's is for the tracer to read."""

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs, device: Device | None) -> Sequence[Value]: ...

    def assume(self, name: str, read: Callable[[], object]) -> None:
        """Has the function traced again when `read` gives another value. Guards do not see the library's own reads."""

    def will_write(self, storage: Any, value: Value) -> None:
        """Hears that a tensor which holds `value` is about to be written to."""


class DeviceSet(Protocol):
    """A context, as placement sees it."""

    @property
    def devices(self) -> list[Device]: ...

    def _matching(self, name: DeviceName) -> tuple[Device, ...]: ...

    # Where an op runs when nothing else decides.
    _home: Device


class Scope(NamedTuple):
    # The devices that the innermost `device` block allows, and the name that it was given.
    devices: tuple[Device, ...] = ()
    device_name: DeviceName = DeviceName()
    recorders: tuple[Recorder, ...] = ()
    tracer: Tracer | None = None
    staging: Staging | None = None
    guard: str = "allow"
    context: DeviceSet | None = None
    # For each running `eg.vmap`, outermost first: its backend, and the `devices` and `device_name` around it.
    batching: tuple[tuple[Any, tuple[Device, ...], DeviceName], ...] = ()
    # The generators' blocks that are part of this scope, each with the fields as they were before it.
    applied: tuple[tuple[GeneratorBlock, dict[str, Any]], ...] = ()


class _Scopes:
    """The current scope. Python gives a generator no context of its own, so its blocks are kept apart here."""

    def __init__(self) -> None:
        variable = ContextVar("eagerly_scope", default=Scope())  # noqa: B039
        self._stored = variable.get
        # Every op calls `get`, so it stays the variable's own method until some generator enters a block.
        self.get: Callable[[], Scope] = variable.get
        self.set, self.reset = variable.set, variable.reset

    def enter(self, block: GeneratorBlock) -> None:
        self.get = self._with_generators
        block.open()
        self.set(self.get())

    def _with_generators(self) -> Scope:
        """The stored scope, with the blocks that hold now in place of those that held when it was stored."""
        scope = self._stored()
        if not open_blocks and not scope.applied:
            return scope
        holding = blocks_that_hold([block for block, _ in scope.applied])
        while [block for block, _ in scope.applied] != holding[: len(scope.applied)]:
            scope = scope._replace(applied=scope.applied[:-1], **scope.applied[-1][1])
        for block in holding[len(scope.applied) :]:
            before = {field: getattr(scope, field) for field in block.changes}
            scope = scope._replace(applied=(*scope.applied, (block, before)), **block.changes)
        return scope


SCOPE = _Scopes()


class ContextCache(Protocol):
    """A cache whose entries refer to contexts, but are no reason to keep one open."""

    def forget(self, contexts: Collection[object]) -> None: ...


class OpenContexts:
    """Oldest first. The newest is the default in every thread."""

    def __init__(self) -> None:
        self.order: list[weakref.ref[DeviceSet]] = []
        self.caches = weakref.WeakValueDictionary[int, ContextCache]()  # By id.
        self.dropped: list[Any] = []  # Open, but found unreachable.
        self._held: set[DeviceSet] = set()

    def append(self, context: DeviceSet) -> None:
        self._held.add(context)
        self.order.append(weakref.ref(context))

    def release(self, contexts: Collection[DeviceSet]) -> None:
        """From here on, only the program's own references keep these open."""
        self._held.difference_update(contexts)
        for reference in self.caches.valuerefs() if contexts else ():
            if (cache := reference()) is not None:
                cache.forget(contexts)

    def discard(self, context: DeviceSet) -> None:
        for reference in self.order[:]:
            if reference() is context:
                self._held.update(self)  # An older one may be the default again.
            if reference() in (context, None):
                with contextlib.suppress(ValueError):
                    self.order.remove(reference)
        self._held.discard(context)

    def __iter__(self) -> Iterator[DeviceSet]:
        return (context for reference in self.order[:] if (context := reference()) is not None)


open_contexts = OpenContexts()


def changing(**changes: Any) -> Iterator[None]:
    """Changes fields of the scope while it is suspended, and puts back only those."""
    before = SCOPE.get()
    inside = before._replace(**changes)
    SCOPE.set(inside)
    try:
        yield
    finally:
        now = SCOPE.get()
        SCOPE.set(before if now is inside else now._replace(**{field: getattr(before, field) for field in changes}))


scoped = contextlib.contextmanager(changing)


def users_block(**changes: Any) -> Iterator[None]:
    """`changing`, for a context manager that users enter. They may yield inside its block."""
    block = generator_block(sys._getframe(1), changes)
    if block is None:
        yield from changing(**changes)
        return
    SCOPE.enter(block)
    try:
        yield
    finally:
        block.close()
        SCOPE.set(SCOPE.get())


def current_context() -> DeviceSet | None:
    context = SCOPE.get().context
    if context is None:
        for reference in reversed(open_contexts.order):
            if (context := reference()) is not None:
                break
    return context
