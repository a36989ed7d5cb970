"""Composites: values that are made of other values, such as parallel tensors and sharded variables.

`flatten` gives a composite's parts and its layout, and `unflatten` puts them together again. That is all that tapes,
traces, control flow, optimizers and checkpoints know of one, so a new kind is one subclass of `Composite`.
"""

import abc
import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, NoReturn

from eagerly._runtime.backend import COMPOSITE_PULL, Backend, Value
from eagerly_core.errors import InvalidArgumentError, UnimplementedError


class OpaqueValue(UnimplementedError):
    """A custom device cannot take one of its values apart."""


class Origin(enum.IntFlag):
    """What is known of whether the parts of a value are equal. An op's outputs have the flags of all its inputs."""

    COPIED = 0
    # They may differ, because they were drawn at random or were packed from different data.
    DRAWN = 1
    PACKED = 2
    # A collective that a tape may have recorded gave all members the same result.
    COMBINED = 4


class Split(NamedTuple):
    """Part i holds the positions from `bounds[i]` up to `bounds[i + 1]` along `axis`."""

    axis: int
    bounds: tuple[int, ...]

    @property
    def runs(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(self.bounds)))


class Sharding(NamedTuple):
    """How a tensor lies on a mesh. Member i holds the positions from `bounds[i]` up to `bounds[i + 1]` along `axis`.

    Both are None if every member holds the whole tensor.
    """

    axis: int | None
    bounds: tuple[int, ...] | None

    def summary(self) -> str:
        if self.bounds is None:
            return "replicated"
        shown = self.bounds if len(self.bounds) <= 9 else (*self.bounds[:4], "...", *self.bounds[-2:])
        return f"split on axis {self.axis} at {', '.join(map(str, shown))}"


class Layout(NamedTuple):
    """How parts make up a value. It is hashable, and part of the key of a trace.

    Without a `split`, each part is one member's own copy or version of the whole.
    """

    backend: "Composite"
    # For each direct part, its own layout, or None if it is an ordinary value.
    inner: tuple["Layout | None", ...]
    origin: Origin = Origin.COPIED
    split: Split | None = None

    @property
    def is_uniform(self) -> bool:
        return not self.origin & (Origin.DRAWN | Origin.PACKED)

    @property
    def holders(self) -> int:
        """How many members hold this one value because a collective gave it to them all."""
        own = len(self.inner) if self.origin == Origin.COMBINED else 1
        return own * (self.inner[0].holders if self.inner[0] else 1)

    def changed(self, add: Origin = Origin.COPIED, remove: Origin = Origin.COPIED) -> "Layout":
        inner = tuple(each and each.changed(add, remove) for each in self.inner)
        return self._replace(inner=inner, origin=(self.origin | add) & ~remove)


class Composite(Backend):
    """A backend whose values are made of values on other backends."""

    pull = COMPOSITE_PULL
    is_composite = True
    has_one_value = False
    # Ops go to the parts directly and never to the whole. So each part has a gradient and optimizer state of its own.
    is_separate = False

    @abc.abstractmethod
    def parts(self, value: Value) -> Sequence[Value]:
        """The values that one is directly made of. It runs no op, and may raise `OpaqueValue`."""

    @abc.abstractmethod
    def assemble(self, layout: Layout, parts: Sequence[Value]) -> Value: ...

    def describe(self, value: Value) -> tuple[Origin, Split | None]:
        return Origin.COPIED, None

    def sharding(self, value: Value) -> Sharding | None:
        return None


class VariableGroup(Composite):
    """A backend of nothing but handles, each of which stands for several variables. `Value.data` holds theirs."""

    def parts(self, value: Value) -> Sequence[Value]:
        handles: Sequence[Value] = value.data
        return handles

    def upload(self, *args: object, **keywords: object) -> NoReturn:
        raise InvalidArgumentError(f"{self.device} holds only variables")

    download = upload


is_composite = attrgetter("backend.is_composite")


def direct_parts(value: Value) -> Sequence[Value]:
    """A composite's own parts, which may be composites too. An ordinary value has none."""
    return value.backend.parts(value) if isinstance(value.backend, Composite) else ()


def sharding_of(value: Value) -> Sharding | None:
    return value.backend.sharding(value) if isinstance(value.backend, Composite) else None


def layout_of(value: Value) -> Layout | None:
    backend = value.backend
    if not isinstance(backend, Composite):
        return None
    return Layout(backend, tuple(map(layout_of, backend.parts(value))), *backend.describe(value))


def parts(values: Iterable[Value]) -> list[Value]:
    """The ordinary values that these are made of, in order."""
    return [part for each in values for part in (parts(direct_parts(each)) if each.backend.is_composite else (each,))]


def flatten(value: Value) -> tuple[list[Value], Layout | None]:
    return parts([value]), layout_of(value)


def unflatten(layout: Layout | None, remaining: Iterator[Value]) -> Value:
    """The value that has this layout, made from the next parts."""
    if layout is None:
        return next(remaining)
    return layout.backend.assemble(layout, [unflatten(each, remaining) for each in layout.inner])


def either(a: Layout | None, b: Layout | None) -> Layout | None:
    """The layout of a value that is one of two, as after a cond. They must differ in nothing but their origins."""
    if a is None and b is None:
        return None
    if a is None or b is None or (a.backend, len(a.inner), a.split) != (b.backend, len(b.inner), b.split):
        raise InvalidArgumentError("the results of a cond's branches or a loop's body must be spread in the same way")
    return a._replace(inner=tuple(map(either, a.inner, b.inner)), origin=a.origin | b.origin)


def is_symbolic(value: Value) -> bool:
    """Whether it stands for a result that a trace will compute later."""
    try:
        return any(part.backend.symbolic for part in parts([value]))
    except OpaqueValue:
        return False
