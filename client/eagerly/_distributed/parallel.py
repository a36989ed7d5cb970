"""The parallel device: one program, run on each of several devices."""

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from eagerly._extend.custom import CustomDevice, Operation
from eagerly._runtime import dispatch
from eagerly._runtime.backend import Device, Each, Value, execute_each
from eagerly._runtime.composite import Origin
from eagerly._runtime.devices import DeviceLike, HasDevice, as_device
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand, Tensor, from_host, raw_ops
from eagerly_core import dtypes
from eagerly_core.collectives.schedules import even_split, ranges
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import normalize_axis

_DIFFERENT = int(Origin.DRAWN | Origin.PACKED)
_backend_of, _is_weak = attrgetter("_backend"), attrgetter("weak")


class _Parallel:
    """What a tensor on a parallel device holds."""

    __slots__ = ("origin", "unassigned", "values")

    def __init__(self, values: Sequence[Value], origin: int) -> None:
        self.values = values
        # An `Origin` as a plain int, since every op combines these and an enum is slow at that.
        self.origin = origin
        # For a variable's handle: its first value is yet to come.
        self.unassigned = False

    def first(self) -> Tensor:
        """The first member's draw. If that member is a parallel device, it is the draw of its own first member."""
        inner = self.values[0].data
        is_drawn = type(inner) is _Parallel and inner.origin & _DIFFERENT == Origin.DRAWN
        return inner.first() if is_drawn else Tensor(self.values[0])


def known_equal(tensor: Tensor, combined: bool = False) -> Tensor:
    """Notes that a tensor which has just been packed has the same value on every member."""
    tensor._value.data.origin = int(Origin.COMBINED if combined and SCOPE.get().recorders else Origin.COPIED)
    return tensor


class ParallelDevice(CustomDevice):
    """Each of its tensors has a component on every member, and each op runs once on every member.

    Members may be any devices, custom ones included, and may repeat. Components may differ in shape.
    A variable made here has a copy on each member; if its first value is random, all get the first member's draw.

    In a tensor's `shape`, a size that differs between members is None. A collective on nested parallel devices runs
    among the outer one's members, separately for each position in the inner ones.
    """

    strict = True
    _kind = "PARALLEL"

    def __init__(self, members: Iterable[DeviceLike]) -> None:
        self.members = resolve_devices(members, "a parallel device")
        hooks = [getattr(member._backend, "hooks", None) for member in self.members]
        counts = [inner._replicas[-1] if isinstance(inner, ParallelDevice) else 1 for inner in hooks]
        # The number of each member's first replica, counted through nested devices, and then the total.
        self._replicas: list[int] = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"ParallelDevice({list(map(str, self.members))})"

    @property
    def device_ids(self) -> Tensor:
        """Each member's index."""
        return self.pack([np.int64(index) for index in range(len(self))])

    def pack(self, tensors: Sequence[Any]) -> Tensor:
        """One tensor made of a tensor or an array for each member. Each is moved to its member."""
        if not isinstance(tensors, list | tuple) or len(tensors) != len(self):
            given = len(tensors) if isinstance(tensors, list | tuple) else f"a {type(tensors).__name__}"
            raise InvalidArgumentError(f"pack takes a list of {len(self)}, one for each member, but got {given}")
        return super().pack([self._on(member, tensor) for member, tensor in zip(self.members, tensors, strict=True)])

    def replicate(self, value: Any) -> Tensor:
        """The same value on every member. Its gradient is the sum of theirs."""
        if not isinstance(value, Operand):
            return from_host(dtypes.to_array(value), self)
        return known_equal(self.pack([Tensor(value._value)] * len(self)))

    def shard(self, value: Any, axis: int = 0) -> Tensor:
        """A run of `value` along `axis` on each member. If they do not divide, the first members get one more."""
        whole = Tensor(value._value) if isinstance(value, Operand) else dtypes.to_array(value)
        if self.holds(whole):
            raise InvalidArgumentError(f"the tensor is already on {self}")
        if whole.shape is None or whole.shape[normalize_axis(axis, whole.ndim)] is None:
            raise InvalidArgumentError(f"shard needs to know the size of axis {axis}, but the shape is {whole.shape}")
        runs = ranges(even_split(whole.shape[axis], len(self)))
        return self.pack([take_run(whole, axis % whole.ndim, run.start, run.stop) for run in runs])

    def _on(self, member: Device, value: Any) -> Tensor:
        if self.holds(value):
            raise InvalidArgumentError(f"the tensor is already on {self}")
        return value.to_device(member) if isinstance(value, Operand) else from_host(dtypes.to_array(value), member)

    def _assemble(self, components: Sequence[Tensor], origin: int) -> Tensor:
        return self.wrap(_Parallel([each._value for each in components], int(origin)), like=components)

    def _output(self, values: Sequence[Value], origin: int) -> Tensor:
        if isinstance(values, Each):
            return Tensor(Value(values.spec, self._backend, _Parallel(values, origin)))
        return self._assemble(list(map(Tensor, values)), origin)

    def _origin_of(self, tensor: Tensor) -> Origin:
        return Origin(self.unwrap(tensor).origin)

    def copy_on(self, tensor: Tensor) -> Tensor:
        return self._assemble([tensor.to_device(member) for member in self.members], Origin.COPIED)

    def copy_off(self, tensor: Tensor) -> Tensor:
        raise InvalidArgumentError(
            f"a tensor on {self} has a value on each of {len(self)} members; get them with the device's unpack()"
        )

    def components(self, tensor: Tensor) -> list[Tensor]:
        return list(map(Tensor, self.unwrap(tensor).values))

    def assemble(self, components: Sequence[Tensor]) -> Tensor:
        return self._assemble(components, Origin.PACKED)

    def execute(self, op: Operation, inputs: list[Tensor]) -> list[Tensor]:
        held: list[_Parallel] = [x.data if x.backend is self._backend else _Parallel((), 0) for x in op._inputs]
        if len(held) == 2 and held[0].unassigned:
            held[1] = self._starting(*held)
        origin, facts = 0, op._op
        for each in held:
            origin |= each.origin
        if facts.writes and origin & _DIFFERENT:
            held[0].origin |= int(Origin.PACKED)
        given = [each.values if x.backend is self._backend else x for each, x in zip(held, op._inputs, strict=True)]
        outputs = [self._output(values, origin) for values in self._run(op, given)]
        makes_variable = not inputs and bool(outputs) and outputs[0].dtype is dtypes.resource
        if op.stateful and not makes_variable and all(x.dtype is not dtypes.resource for x in inputs):
            for output in outputs:
                self.unwrap(output).origin |= int(Origin.DRAWN)
        if makes_variable:
            self.unwrap(outputs[0]).unassigned = outputs[0]._spec.held is not None
        return outputs

    def _run(self, op: Operation, inputs: list[Value | Sequence[Value]]) -> Sequence[Sequence[Value]]:
        """Runs an op on all members: at once, unless dispatch has something to do for each."""
        scope, numbered = SCOPE.get(), op._op.replica_attr
        opened = [each for each in inputs if not isinstance(each, Value | Each)]
        is_weak = any(any(map(_is_weak, values)) for values in (op._inputs, *opened))
        if not (numbered or is_weak or scope.tracer or (op.stateful and scope.staging)):
            return execute_each(tuple(map(_backend_of, self.members)), op._op, inputs, op._attrs)
        results, attrs = [], op._attrs
        for member, index, first_replica in zip(self.members, itertools.count(), self._replicas):
            if numbered:
                attrs = tuple((dict(op._attrs) | {numbered: op.attrs[numbered] + first_replica}).items())
            own = [each if isinstance(each, Value) else each[index] for each in inputs]
            results.append(dispatch.execute(op._op, own, attrs, member))
        return list(zip(*results, strict=True))

    def _starting(self, variable: _Parallel, value: _Parallel) -> _Parallel:
        """What a new variable starts from, when it is given `value`."""
        variable.unassigned, variable.origin = False, value.origin & int(Origin.PACKED)
        differences = value.origin & _DIFFERENT
        if differences == _DIFFERENT:
            raise InvalidArgumentError(
                "this variable's first value mixes a random draw with data that each member has for itself, so its "
                "copies would differ. Pass the value through eg.collectives.broadcast to make them equal, or through "
                "the device's unpack and pack to keep them as they are"
            )
        return self.unwrap(self.copy_on(value.first())) if differences == Origin.DRAWN else value


def take_run(whole: Any, axis: int, start: int, stop: int) -> Any:
    """Part of an array or a tensor, cut where the whole is so that only the part need travel."""
    if not isinstance(whole, Tensor):
        return whole[(slice(None),) * axis + (slice(start, stop),)]
    begin, size = [0] * whole.ndim, [-1] * whole.ndim
    begin[axis], size[axis] = start, stop - start
    return raw_ops.Slice(whole, begin, size, device=whole.device)


def resolve_devices(devices: Iterable[DeviceLike], owner: str) -> tuple[Device, ...]:
    if isinstance(devices, str | HasDevice) or not isinstance(devices, Iterable):
        raise InvalidArgumentError(f"{owner} takes a list of devices, not {devices!r}")
    resolved = tuple(map(as_device, devices))
    if not resolved:
        raise InvalidArgumentError(f"{owner} needs at least one device")
    return resolved
