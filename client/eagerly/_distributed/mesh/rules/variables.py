"""Variables on a mesh. A variable takes the split of its first value, and keeps it."""

from typing import Any

from eagerly import _math as xp
from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.call import Call, rule
from eagerly._distributed.mesh.pieces import Form
from eagerly._runtime.backend import Value
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import UnimplementedError
from eagerly_core.library.indexing.advanced_indexing import TENSOR, filled_key
from eagerly_core.ops.gradient_tools import cast


class _Unassigned(Form):
    """The form of a handle whose split is not yet known. `attrs` are those that it was made with."""

    __slots__ = ("attrs",)
    attrs: dict[str, Any]


@rule("VarHandleOp", always=True)
def _(call: Call) -> Tensor:
    if call.attrs["shared_name"] and len(set(call.mesh.members)) < call.mesh.size:
        raise UnimplementedError("a variable cannot have a shared name on a mesh whose members hold several pieces")
    form = _Unassigned(call.outputs[0], None)
    form.attrs = dict(call.given)
    return Tensor(Value(form.spec, call.mesh, ([x._value for x in call.mesh.each(lambda _: call.again())], form)))


@rule("AssignVariableOp", "_InitializeVariable", always=True)
def _(call: Call, handle: Tensor, value: Tensor) -> Any:
    mesh, form = call.mesh, handle._value.data[1]
    if type(form) is not _Unassigned:
        return None
    parts, split = mesh.parts(handle._value), mesh.split_of(value)
    if split is not None:
        shapes = [splits.with_size(value.shape, split.axis, len(run)) for run in split.runs]
        parts = mesh.each(lambda rank: raw_ops.VarHandleOp(**form.attrs | {"shape": shapes[rank]})._value)
    handle._value.data = mesh.whole(parts, split).data
    return call.by_axes()


def _read(handle: Tensor) -> Any:
    assert handle._spec.held is not None
    return raw_ops.ReadVariableOp(handle, dtype=handle._spec.held.dtype)


rule("ResourceGather")(lambda call, handle, indices: raw_ops.GatherV2(_read(handle), indices, 0))


def _on_own_rows(call: Call, handle: Tensor, indices: Tensor, updates: Tensor, apply: Any, *others: Tensor) -> Any:
    """Every member sees all the updates, and applies those of the rows that it holds."""
    mesh, split = call.mesh, call.mesh.split_of(handle)
    if split is None or split.axis:
        return None
    length, rows = split.bounds[-1], raw_ops.Reshape(cast(raw_ops, mesh.laid_out(indices, None), dtypes.int64), (-1,))
    message = f"an index is out of range for a variable with {length} rows"
    rows = raw_ops._Unless(rows, (rows < -length) | (rows >= length), message=message) % (length or 1)
    if updates.ndim:
        updates = raw_ops.Reshape(mesh.laid_out(updates, None), (indices.size, *updates.shape[indices.ndim :]))

    def update(rank: int, handle: Tensor, rows: Tensor, updates: Tensor, *others: Tensor) -> None:
        start, stop = split.bounds[rank : rank + 2]
        own = raw_ops.Reshape(raw_ops.Where((rows >= start) & (rows < stop)), (-1,))
        chosen = raw_ops.GatherV2(updates, own, 0) if updates.ndim else updates
        apply(handle, raw_ops.GatherV2(rows, own, 0) - start, chosen, *others)

    mesh.each(update, handle, mesh.laid_out(rows, None), mesh.laid_out(updates, None), *others)
    return []


@rule(*(f"ResourceScatter{name}" for name in ("Update", "Add", "Sub", "Mul", "Min", "Max")))
def _(call: Call, handle: Tensor, indices: Tensor, updates: Tensor) -> Any:
    return _on_own_rows(call, handle, indices, updates, call.again)


@rule("_ApplyAdamToRows")
def _(call: Call, var: Tensor, m: Tensor, v: Tensor, step: Tensor, settings: Any, grad: Tensor, indices: Tensor) -> Any:
    def apply(var: Tensor, rows: Tensor, grad: Tensor, *others: Tensor) -> None:
        call.again(var, *others[:3], others[3:], grad, rows)

    return _on_own_rows(call, var, indices, grad, apply, m, v, step, *settings)


@rule("_ResourceIndexUpdate")
def _(call: Call, handle: Tensor, value: Tensor, indices: list[Tensor]) -> Any:
    """A split variable is read, written to as a tensor is, and assigned."""
    if call.mesh.split_of(handle) is None:
        return None
    remaining = list(indices)

    def key_of(text: str) -> tuple[Any, ...]:
        given = [remaining.pop(0) for _ in range(text.count(TENSOR))]
        is_int = [x.shape == () and x.dtype in dtypes.INTEGER and x._at_hand() is not None for x in given]
        return filled_key(text, [int(x) if plain else x for x, plain in zip(given, is_int, strict=True)])

    part = whole = _read(handle)
    for kind, _, text in (step.partition(" ") for step in call.attrs["path"]):
        if kind == "index":
            part = part[key_of(text)]
        else:
            part = (xp.permute_dims if kind == "transpose" else xp.reshape)(part, tuple(map(int, text.split())))
    key = key_of(call.attrs["key"])
    if combine := call.attrs["combine"]:
        old = cast(raw_ops, part[key], value.dtype)
        value = cast(raw_ops, old @ value if combine == "MatMul" else getattr(raw_ops, combine)(old, value), part.dtype)
    part[key] = value
    raw_ops.AssignVariableOp(handle, whole)
    return []
