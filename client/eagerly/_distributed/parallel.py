"""The parallel device: one program, run on each of several devices."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from eagerly._distributed.origins import COPIED, DRAWN, PACKED, Parallel, known_equal
from eagerly._extend.custom import CustomDevice, Operation
from eagerly._runtime.backend import Device
from eagerly._runtime.devices import DeviceLike, HasDevice, as_device
from eagerly._tensor import Operand, Tensor, from_host, raw_ops
from eagerly_core import dtypes
from eagerly_core.collectives.schedules import even_split, ranges
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import normalize_axis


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

    def _wrapped(self, components: Sequence[Tensor], origin: int) -> Tensor:
        return self.wrap(Parallel(components, origin), like=components)

    def copy_on(self, tensor: Tensor) -> Tensor:
        return self._wrapped([tensor.to_device(member) for member in self.members], COPIED)

    def copy_off(self, tensor: Tensor) -> Tensor:
        raise InvalidArgumentError(
            f"a tensor on {self} has a value on each of {len(self)} members; get them with the device's unpack()"
        )

    def components(self, tensor: Tensor) -> list[Tensor]:
        return list(self.unwrap(tensor).components)

    def assemble(self, components: Sequence[Tensor]) -> Tensor:
        return self._wrapped(components, PACKED)

    def execute(self, op: Operation, inputs: list[Tensor]) -> list[Tensor]:
        held: list[Parallel] = [self.unwrap(x) if self.holds(x) else Parallel([x] * len(self), COPIED) for x in inputs]
        if len(held) == 2 and held[0].unassigned:
            held[1] = self._starting(*held)
        origin = COPIED
        for each in held:
            origin |= each.origin
        if op._op.writes and origin & (DRAWN | PACKED):
            held[0].origin |= PACKED
        if op.stateful and op.name != "VarHandleOp" and all(x.dtype is not dtypes.resource for x in inputs):
            origin |= DRAWN
        results = []
        for index, member in enumerate(self.members):
            # Seeded random ops start with this one, so that each replica draws its own values.
            attrs = {"replica": op.attrs["replica"] + self._replicas[index]} if op.name == "_ReplicaKey" else {}
            results.append(op.run([each.components[index] for each in held], member, **attrs))
        outputs = [self._wrapped(components, origin) for components in zip(*results, strict=True)]
        if op.name == "VarHandleOp":
            self.unwrap(outputs[0]).unassigned = True
        return outputs

    def _starting(self, variable: Parallel, value: Parallel) -> Parallel:
        """What a new variable starts from, when it is given `value`."""
        variable.unassigned, variable.origin = False, value.origin & PACKED
        if value.differences == DRAWN | PACKED:
            raise InvalidArgumentError(
                "this variable's first value mixes a random draw with data that each member has for itself, so its "
                "copies would differ. Pass the value through eg.collectives.broadcast to make them equal, or through "
                "the device's unpack and pack to keep them as they are"
            )
        return self.unwrap(self.copy_on(value.first())) if value.differences == DRAWN else value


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
