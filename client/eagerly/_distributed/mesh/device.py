"""`eg.Mesh`, as users see it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.backend import MeshBackend
from eagerly._distributed.parallel import resolve_devices
from eagerly._distributed.waiting import outcomes, raise_first
from eagerly._extend.user_ops import run_on_arrays
from eagerly._math.arguments import integer
from eagerly._math.creation import asarray
from eagerly._readable import is_recorded
from eagerly._runtime import dispatch, nests
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.composite import Split
from eagerly._runtime.devices import DeviceLike
from eagerly._runtime.literals import literal
from eagerly._runtime.local import LITERALS
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._tracing.control_flow import run_once
from eagerly_core import dtypes
from eagerly_core.errors import EagerlyError, InvalidArgumentError
from eagerly_core.library.arranging.joining import concat
from eagerly_core.library.control.identity import identity
from eagerly_core.names import LOCAL_TASK, parse_device
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, Op
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import normalize_axis, spec_of

_numbers = itertools.count()


class Mesh:
    """A device whose tensors are split over its members, or are whole on each of them.

    Array code on it is written as for one device, and gives the same values, apart from rounding in sums. A new tensor
    is split if it takes 1 MiB or more. Results stay split, and data moves between members only where an op needs it.

    With several `pieces`, each device stands that often in `members`. Those that are not in use can then spill.
    """

    def __init__(self, members: Iterable[DeviceLike], *, pieces: int = 1) -> None:
        devices = resolve_devices(members, "a mesh")
        if integer(pieces, "pieces") < 1:
            raise InvalidArgumentError(f"each member holds at least one piece, not {pieces}")
        self.members = tuple(device for device in devices for _ in range(pieces))
        for member in devices:
            if member._backend.is_composite or not getattr(member._backend, "runs_every_op", True):
                raise InvalidArgumentError(
                    f"a mesh's members are ordinary devices of eagerly's own, but {member} is not"
                )
        if len(set(devices)) < len(devices):
            raise InvalidArgumentError(f"a device can be a member of a mesh only once: {list(map(str, devices))}")
        device = Device(parse_device(LOCAL_TASK)._replace(type="MESH", number=next(_numbers)))
        device._backend = self._backend = MeshBackend(device, self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"Mesh({list(map(str, self.members))})"

    def __eq__(self, other: object) -> bool:
        """It also equals the `device` of its tensors."""
        return other is self or other is self._backend.device

    def __hash__(self) -> int:
        return hash(self._backend.device)

    def _as_device(self) -> Device:
        return self._backend.device

    def shard(self, value: Any, axis: int = 0) -> Tensor:
        """An array or a tensor, split evenly along `axis`. One that is already on the mesh has its split moved."""
        x = _operand(value)
        if x.size is None:
            raise InvalidArgumentError(f"shard needs to know every size, but the tensor is {x._spec}")
        axis = normalize_axis(integer(axis, "axis"), x.ndim)
        return self._laid_out(x, splits.even(axis, x.shape[axis], len(self)))

    def replicate(self, value: Any) -> Tensor:
        """An array or a tensor, whole on every member."""
        return self._laid_out(_operand(value), None)

    def _laid_out(self, x: Tensor, split: Split | None) -> Tensor:
        with self._backend.unseen():
            moved = self._backend.anew(self._backend.laid_out(x, split)._value)
        return Tensor(dispatch.recorded_copy(x._value, moved))

    def parts(self, tensor: Operand) -> list[Tensor]:
        """Each member's piece, as an ordinary tensor there. Nothing moves, and gradients flow through."""
        if not isinstance(tensor, Operand) or tensor.device is not self._backend.device:
            found = f"one on {tensor.device}" if isinstance(tensor, Operand) else f"a {type(tensor).__name__}"
            raise InvalidArgumentError(f"expected a tensor on this mesh, but got {found}; see Mesh.shard")
        value = tensor._value
        with self._backend.unseen():
            parts = [part._value for part in self._backend.each(lambda _, x: raw_ops.Identity(x), Tensor(value))]
        _record(_PARTS, [value], parts, N=len(parts))
        return list(map(Tensor, parts))

    def join(self, parts: Sequence[Any], axis: int = 0) -> Tensor:
        """One tensor made of a piece for each member. A piece moves only if it is not on its member."""
        if not isinstance(parts, list | tuple) or len(parts) != len(self):
            given = len(parts) if isinstance(parts, list | tuple) else f"a {type(parts).__name__}"
            raise InvalidArgumentError(f"join takes a list of {len(self)}, one for each member, but got {given}")
        placed = [asarray(part, device=member) for part, member in zip(parts, self.members, strict=True)]
        # Concatenating has the same demands on dtypes and shapes.
        specs = (*(part._spec for part in placed), literal(integer(axis, "axis"), static=True).spec)
        concat.resolve(specs, (("N", len(self)),))
        if SCOPE.get().tracer is not None and any(part.size is None for part in placed):
            raise InvalidArgumentError(
                "in a traced function, the sizes of a mesh tensor's pieces cannot depend on data"
            )
        with self._backend.unseen():
            whole = self._backend.joined(placed, axis % placed[0].ndim)
        _record(_JOIN, [part._value for part in placed], [whole._value])
        return whole

    def map(self, function: Callable[..., Any], /, *tensors: Any) -> Any:
        """`function` on each member's pieces, with its results joined along the first tensor's split axis.

        Every tensor on the mesh is passed as the member's piece, so `replicate` one that is needed whole. Those that
        are split along an axis as long as the first one's are cut at its bounds. Anything else is passed as it is.

        Array code is traced for each member, and so has gradients. Code that cannot be, such as a call of SciPy, is
        sent to the members, which must allow code, and gets NumPy arrays there. If it refuses an empty piece, that
        piece adds nothing to the result.
        """
        split = self._backend.split_of(tensors[0]._value) if tensors and isinstance(tensors[0], Operand) else None
        if split is None:
            raise InvalidArgumentError("map needs a first tensor that is split over this mesh; see Mesh.shard")
        columns = [self._pieces_beside(each, split) for each in tensors]
        calls = list(zip(self.members, *columns, strict=True))
        try:
            results = [_traced(function, pieces, member) for member, *pieces in calls]
        except Exception:
            if SCOPE.get().tracer or any(is_recorded(x._value) for x in calls[0] if isinstance(x, Operand)):
                raise
            results = _on_arrays(function, calls, split)
        leaves = zip(*(nests.flatten(each, results[0]) for each in results), strict=True)
        return nests.pack(results[0], [self._joined_results(parts, split.axis) for parts in leaves])

    def _joined_results(self, parts: Sequence[Any], axis: int) -> Tensor:
        if parts[0] is None or np.ndim(parts[0]) <= axis:
            given = "None" if parts[0] is None else f"one of shape {list(np.shape(parts[0]))}"
            raise InvalidArgumentError(
                f"map joins its function's results along axis {axis}, but got {given}; "
                "return arrays that have this axis, as a reduction does with keepdims=True"
            )
        return self.join(parts, axis)

    def _pieces_beside(self, given: Any, split: Split) -> list[Any]:
        if not isinstance(given, Operand) or given.device is not self._backend.device:
            return [given] * len(self)
        x = Tensor(given._value)
        own = self._backend.split_of(x)
        if own is not None and own.bounds[-1] == split.bounds[-1]:
            x = self._laid_out(x, own._replace(bounds=split.bounds))
        return self.parts(x)


def _traced(function: Callable[..., Any], pieces: Sequence[Any], member: Device) -> Any:
    def code() -> Any:
        # These copies are symbolic, so code that reads them raises, and fetches nothing to the client.
        return function(*(raw_ops.Identity(x) if isinstance(x, Operand) else x for x in pieces))

    with scoped(devices=(member,), device_name=member._name):
        return code() if SCOPE.get().tracer else run_once("map", code)


def _on_arrays(function: Callable[..., Any], calls: Sequence[Sequence[Any]], split: Split) -> list[Any]:
    """Much of SciPy refuses empty arrays, so an empty piece on which `function` fails adds nothing to the result."""
    results = outcomes([run_on_arrays(function, pieces, member) for member, *pieces in calls])
    pairs = zip(results, split.runs, strict=True)
    raise_first(result for result, run in pairs if run or not isinstance(result, InvalidArgumentError))
    made = [result for result in results if not isinstance(result, EagerlyError)]
    if not made:
        raise results[0]

    def emptied(x: Tensor) -> Tensor:
        return x[(slice(None),) * split.axis + (slice(0),)] if x.ndim > split.axis else x

    return [nests.map_leaves(emptied, made[0]) if isinstance(each, EagerlyError) else each for each in results]


def _operand(value: Any) -> Tensor:
    """Host data is not copied: each piece is snapshotted as it is sent."""
    if isinstance(value, Operand):
        return Tensor(value._value)
    array = dtypes.to_array(value)
    host = Value(spec_of(array), LITERALS, array)
    host.weak = array.dtype in dtypes.DOUBLE and not dtypes.carries_dtype(value)
    return Tensor(host)


def _record(op: Op, inputs: Sequence[Value], outputs: Sequence[Value], **attrs: Any) -> None:
    for output in outputs:
        output.weak = all(value.weak for value in inputs)
    for recorder in SCOPE.get().recorders:
        recorder.record(op, inputs, tuple(attrs.items()), outputs)


# Tapes record these two, but nothing runs them, so they stay out of the registry.
_JOIN = Op("join", Signature("parts: N * T -> whole: T"), identity.kernel, None)
_PARTS = Op("parts", Signature("whole: T -> parts: N * T"), identity.kernel, None)


def mesh_of(x: Tensor) -> Mesh:
    mesh = Mesh.__new__(Mesh)
    mesh._backend = x._value.backend  # type: ignore[assignment]
    mesh.members = mesh._backend.members
    return mesh


@_JOIN.gradient
def _(f: OpBuilder, node: Node, dy: Tensor) -> list[Tensor]:
    return mesh_of(dy).parts(dy)


@_PARTS.gradient
def _(f: OpBuilder, node: Node, *dys: Tensor | None) -> list[Tensor]:
    mesh, axis = mesh_of(node.inputs[0]), node.inputs[0].sharding.axis
    terms = [f.ZerosLike(y, device=y.device) if dy is None else dy for dy, y in zip(dys, node.outputs, strict=True)]
    if axis is not None:
        return [mesh.join(terms, axis)]
    return [f.Sum(mesh.join([f.ExpandDims(term, 0, device=term.device) for term in terms]), 0)]
