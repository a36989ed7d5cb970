"""A mesh's values, and the ways to move their pieces: onto the mesh, within it, and off it."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.script import Script, depends_on_data, running_script
from eagerly._distributed.parallel import take_run
from eagerly._runtime import dispatch
from eagerly._runtime.backend import Backend, Device, Value
from eagerly._runtime.composite import Composite, Layout, Origin, Sharding, Split
from eagerly._runtime.local import LITERALS
from eagerly._runtime.placement import transfer
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Tensor, from_host, raw_ops
from eagerly_core import dtypes
from eagerly_core.collectives import collective
from eagerly_core.collectives.moving import move
from eagerly_core.collectives.routines import Routine, run_routine
from eagerly_core.dtypes import Array
from eagerly_core.errors import EagerlyError, InvalidArgumentError
from eagerly_core.specs import Spec, compatible, spec_of

T = TypeVar("T")


class Form:
    """A spec and a split. Equal ones are mostly one object, which is quick to hash in the key of a plan."""

    __slots__ = ("spec", "split")

    def __init__(self, spec: Spec, split: Split | None) -> None:
        self.spec, self.split = spec, split


form_of = functools.lru_cache(maxsize=4096)(Form)


class Generated(Value):
    """A large value that was made from small ones. Making it again, split in another way, is cheaper than a move."""

    __slots__ = ("again",)
    again: Callable[[Split], Value | None]


class Pieces(Composite):
    """`Value.data` is a part for each member, and a `Form`.

    The methods that issue ops expect to be `unseen`, since a tape must record only the whole op.
    """

    has_one_value = True

    def __init__(self, device: Device, members: tuple[Device, ...]) -> None:
        super().__init__(device)
        self.members, self.size = members, len(members)

    def unseen(self, script: Script | None = None) -> contextlib.AbstractContextManager[None]:
        script = script or running_script()
        return scoped(devices=(self.device,), device_name=self.device._name, recorders=(script,) if script else ())

    def parts(self, value: Value) -> Sequence[Value]:
        parts: Sequence[Value] = value.data[0]
        return parts

    def split_of(self, value: Value | Tensor) -> Split | None:
        value = value._value if isinstance(value, Tensor) else value
        split: Split | None = value.data[1].split if value.backend is self else None
        return split

    def describe(self, value: Value) -> tuple[Origin, Split | None]:
        return Origin.COPIED, self.split_of(value)

    def sharding(self, value: Value) -> Sharding:
        return Sharding(*self.split_of(value) or (None, None))

    def assemble(self, layout: Layout, parts: Sequence[Value]) -> Value:
        return self.whole(parts, layout.split)

    def whole(self, parts: Sequence[Value], split: Split | None) -> Value:
        spec = parts[0].spec
        shaped = spec.held or spec
        shape = shaped.shape and (
            splits.with_size(shaped.shape, split.axis, split.bounds[-1]) if split else shaped.shape
        )
        spec = spec._replace(held=Spec(shaped.dtype, shape)) if spec.held else Spec(spec.dtype, shape)
        return Value(spec, self, (tuple(parts), form_of(spec, split)))

    def joined(self, parts: Sequence[Tensor], axis: int | None) -> Tensor:
        """The tensor that has these parts. Outside a trace, it waits for sizes that depend on data."""
        values = [part._value for part in parts]
        if SCOPE.get().tracer is None and (unknown := [x for x in values if x.spec.size is None]):
            shapes = [raw_ops.Shape(Tensor(x), out_type=dtypes.int64, device=x.backend.device) for x in unknown]
            for value, shape in zip(unknown, _fetched([each._value for each in shapes]), strict=True):
                value.spec = value.spec._replace(shape=tuple(shape.tolist()))
        split = None if axis is None else splits.of_sizes(axis, (part.shape[axis] for part in parts))
        return Tensor(self.whole(values, split))

    def each(self, function: Callable[..., T], *tensors: Tensor) -> list[T]:
        """`function(rank, *pieces)` in each member's scope. Host data is passed to all as it is."""
        results = []
        for rank, member in enumerate(self.members):
            pieces = [Tensor(x._value.data[0][rank]) if x._value.backend is self else x for x in tensors]
            with scoped(devices=(member,), device_name=member._name):
                results.append(function(rank, *pieces))
        return results

    def collective(self, kind: str, parts: Sequence[Value], **attrs: Any) -> Sequence[Value]:
        return dispatch.execute(collective, parts, (("kind", kind), ("size", self.size), ("L", ()), *attrs.items()))

    def run(self, routine: Routine, inputs: Sequence[Tensor], outputs: Sequence[Spec], **plan: Any) -> list[Tensor]:
        """Runs a routine on the pieces of `inputs`. `outputs` has the spec of each member's result."""
        attrs = {"routine": routine.name, "plan": json.dumps(plan), "size": self.size}
        attrs |= {"Tout": tuple(spec.dtype for spec in outputs), "shapes": tuple(spec.shape for spec in outputs)}
        parts = [part for x in inputs for part in self.parts(x._value)]
        return list(map(Tensor, dispatch.execute(run_routine, parts, tuple(attrs.items()))))

    # Within the mesh

    def laid_out(self, x: Tensor, split: Split | None) -> Tensor:
        """A tensor from anywhere, on the mesh and with this split. Only what a member lacks travels to it."""
        value, have = x._value, self.split_of(x)
        if value.backend is not self:
            return self.joined(self._brought(x, split), split and split.axis)
        if have == split:
            return x
        if split is None:
            assert have is not None
            return Tensor(self.whole(self.collective("all_gather", self.parts(value), axis=have.axis), None))
        if type(value) is Generated and (again := value.again(split)) is not None:
            return Tensor(again)
        return self.joined(self.ranges(x, split.axis, split.runs), split.axis)

    def evenly(self, x: Tensor, axis: int) -> Tensor:
        return self.laid_out(x, splits.even(axis, x.shape[axis], self.size))

    def split_along(self, x: Tensor, axis: int) -> tuple[Tensor, Split]:
        """`x` as it is if it is split along `axis`, and else split evenly there."""
        split = self.split_of(x)
        if split is None or split.axis != axis:
            split = splits.even(axis, x.shape[axis], self.size)
        return self.laid_out(x, split), split

    def ranges(self, x: Tensor, axis: int, runs: Sequence[range]) -> list[Tensor]:
        """Gives each member a range of an axis. They may overlap, and be in any order."""
        have = self.split_of(x)
        if have is None:
            return self.each(lambda rank, whole: take_run(whole, axis, runs[rank].start, runs[rank].stop), x)
        outputs = [Spec(x.dtype, splits.with_size(x.shape, axis, len(run))) for run in runs]
        rounds = self.rounds(max(spec.nbytes or 0 for spec in outputs))
        source, target = ([(run.start, run.stop) for run in each] for each in (have.runs, runs))
        return self.run(
            move, [x], outputs, source_axis=have.axis, have=source, target_axis=axis, want=target, rounds=rounds
        )

    @staticmethod
    def rounds(nbytes: int) -> int:
        return max(1, math.ceil(nbytes / splits.ROUND_BYTES))

    def split_like(self, value: Value, like: Value) -> Value:
        split, shape = self.split_of(like), (like.spec.held or like.spec).shape
        if (value.backend is self and self.split_of(value) == split) or not compatible(value.spec.shape, shape):
            return value
        with self.unseen():
            x = (
                Tensor(value)
                if split is None or value.spec.shape == shape
                else raw_ops.EnsureShape(Tensor(value), shape=shape)
            )
            return self.anew(self.laid_out(x, split)._value)

    def anew(self, value: Value) -> Value:
        """Another value with the same parts, since tapes tell values apart by identity."""
        copy = type(value)(value.spec, self, value.data)
        if type(copy) is Generated:
            copy.again = value.again  # type: ignore[attr-defined]
        return copy

    # Onto the mesh, and off it

    def _brought(self, x: Tensor, split: Split | None) -> list[Tensor]:
        source = x._value.backend
        if isinstance(source, Pieces):
            wanted = [(split.axis, run) for run in split.runs] if split else [None] * self.size
            return [source._collected(x, member, part) for member, part in zip(self.members, wanted, strict=True)]
        whole: Any = x if source.pull else x._value.data
        pieces = (
            [take_run(whole, split.axis, run.start, run.stop) for run in split.runs] if split else [whole] * self.size
        )
        pairs = zip(pieces, self.members, strict=True)
        return [
            piece.to_device(member) if source.pull else from_host(np.asarray(piece), member) for piece, member in pairs
        ]

    def _collected(self, x: Tensor, target: Device, wanted: tuple[int, range] | None = None) -> Tensor:
        """One of this mesh's tensors, or a range of one of its axes, on any ordinary device."""
        pieces, split = list(map(Tensor, self.parts(x._value))), self.split_of(x)
        if split is None:
            pieces = [pieces[self.members.index(target) if target in self.members else 0]]
        if wanted is not None:
            axis, run = wanted
            starts = split.bounds if split and split.axis == axis else [0] * len(pieces)
            ends = [
                [min(max(end - start, 0), piece.shape[axis]) for end in (run.start, run.stop)]
                for piece, start in zip(pieces, starts, strict=False)
            ]
            pieces = [take_run(piece, axis, *end) for piece, end in zip(pieces, ends, strict=True)]
        pieces = [piece.to_device(target) for piece in [piece for piece in pieces if piece.size] or pieces[:1]]
        if split is None or not x.size:
            return pieces[0] if split is None or wanted else raw_ops.Reshape(pieces[0], x.shape, device=target)
        return pieces[0] if len(pieces) == 1 else raw_ops.ConcatV2(pieces, split.axis, device=target)

    def upload(self, array: Array, borrowed: bool = False) -> Value:
        return self.copy_in(Value(spec_of(array), LITERALS, array))

    def copy_in(self, value: Value) -> Value:
        split = (
            value.backend.split_of(value)
            if isinstance(value.backend, Pieces)
            else splits.automatic(value.spec, self.size)
        )
        with self.unseen():
            x = Tensor(value)
            return (self.evenly(x, split.axis) if split else self.laid_out(x, None))._value

    def copy_out(self, value: Value, target: Backend) -> Value:
        first = self.members[0]
        with self.unseen():
            whole = self._collected(Tensor(value), first if target.is_composite else target.device)._value
            if target.is_composite:
                return transfer(whole, target)
            # A part of the value must not also stand for its copy.
            return raw_ops.Identity(Tensor(whole), device=target.device)._value  # type: ignore[no-any-return]

    def download(self, value: Value) -> Array:
        split, parts = self.split_of(value), self.parts(value)
        if split is None:
            return _fetched(parts, 1)[0]
        return np.concatenate(_fetched(parts), split.axis)

    async def download_async(self, value: Value) -> Array:
        split, parts = self.split_of(value), self.parts(value)
        arrays = [await part.backend.download_async(part) for part in parts[: None if split else 1]]
        return np.concatenate(arrays, split.axis) if split else arrays[0]

    def peek(self, value: Value) -> Array | None:
        first = self.parts(value)[0]
        content = None if self.split_of(value) else first.backend.peek(first)
        if content is not None:
            depends_on_data()
        return content

    def choose(self, rivals: Sequence[Value]) -> Backend:
        other = next(value.backend for value in rivals if value.backend is not self)
        raise InvalidArgumentError(
            f"an op has inputs on {self.device} and on {other.device}; move one with to_device()"
        )


def _fetched(parts: Sequence[Value], count: int | None = None) -> list[Array]:
    """The first `count` parts. If one has failed, the same error on other members counts as seen too."""
    depends_on_data()
    try:
        return [part.backend.download(part) for part in parts[:count]]
    except InvalidArgumentError:
        for part in parts:
            with contextlib.suppress(EagerlyError):
                part.backend.download(raw_ops.Rank(Tensor(part), device=part.backend.device)._value)
        raise
