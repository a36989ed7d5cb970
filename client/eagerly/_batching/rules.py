"""Running an op on a batch of examples at once. Most of it follows from the op's `axes`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly import _math as xp
from eagerly._runtime import dispatch
from eagerly._runtime.backend import Value
from eagerly._runtime.literals import literal
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.arranging.slicing import MASKS
from eagerly_core.library.indexing.advanced_indexing import TENSOR, filled_key, format_key
from eagerly_core.library.linalg.einsum import spelled_out
from eagerly_core.ops import axes as notation
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op, lookup

# The names by which ops take axes of their first tensor. Counted from the end, those do not notice a batch in front.
_AXES = {"axis", "axes", "reduction_indices", "dimension", "split_dim", "squeeze_dims"}


def stretched(x: Tensor, size: int) -> Tensor:
    """The same for each example."""
    if x.size is None:
        return xp.stack([x] * size)
    return xp.broadcast_to(x, (size, *x.shape))


class _Call:
    """`inputs` have the batch in front where they are `batched`. `specs` and `outputs` are those of one example."""

    def __init__(self, op: Op, inputs: Sequence[Value], batched: Sequence[bool], attrs: Attrs, size: int) -> None:
        self.op, self.batched, self.given, self.size = op, batched, dict(attrs), size
        self.attrs = op.resolve(tuple(value.spec for value in inputs), attrs).attrs
        lengths = op.signature.input_lengths(len(inputs), self.attrs)
        self.names = [arg.name for arg, length in zip(op.signature.inputs, lengths, strict=True) for _ in range(length)]
        shown = [_shown(x) if name in op.static else x for x, name in zip(inputs, self.names, strict=True)]
        self.specs = [value.spec for value in shown]
        self.outputs: Sequence[Any] = op.resolve(tuple(self.specs), attrs).outputs
        self.inputs = [Tensor(value.data if flag else value) for value, flag in zip(shown, batched, strict=True)]
        pairs = zip(self.names, self.specs, strict=True)
        self.is_known = all(
            x.value is not None if name in op.static else (x.held or x).size is not None for name, x in pairs
        )

    def run(self, inputs: Sequence[Any], **attrs: Any) -> list[Tensor]:
        """Ints and tuples of them become static inputs of the dtype that stood there."""
        pairs = zip(inputs, self.specs, strict=True)
        values = [x._value if isinstance(x, Tensor) else literal(x, spec.dtype, True) for x, spec in pairs]
        return list(map(Tensor, dispatch.execute(self.op, values, tuple((self.given | attrs).items()), None, True)))

    def whole(self, at: int) -> Tensor:
        return self.inputs[at] if self.batched[at] else stretched(self.inputs[at], self.size)

    def padded(self, at: int, rank: int) -> Tensor:
        """An input that broadcasts as its examples would against a batch of tensors with this rank."""
        x = self.inputs[at]
        return xp.reshape(x, (self.size, *[1] * (rank + 1 - x.ndim), *x.shape[1:])) if self.batched[at] else x


def _shown(value: Value) -> Value:
    content = None if value.spec.value is not None else value.backend.peek(value)
    return value if content is None else literal(np.asarray(content), static=True)


_BY_HAND: dict[Op, Callable[[_Call], Any]] = {}


def _rule(*names: str) -> Callable[[Callable[[_Call], Any]], None]:
    return lambda function: _BY_HAND.update(dict.fromkeys(map(lookup, names), function))


def run_batched(op: Op, inputs: Sequence[Value], batched: Sequence[bool], attrs: Attrs, size: int) -> list[Tensor]:
    if op.writes:
        raise InvalidArgumentError("inside eg.vmap, a variable cannot take a value that differs between examples")
    call = _Call(op, inputs, batched, attrs, size)
    for way in (_BY_HAND.get(op), _from_the_end, _by_axes) if call.is_known and any(batched) else ():
        if way is not None and (results := way(call)) is not None:
            return [results] if isinstance(results, Tensor) else results
    each = [
        call.run([x[at] if flag else x for x, flag in zip(call.inputs, batched, strict=True)]) for at in range(size)
    ]
    return [xp.stack(results) for results in zip(*each, strict=True)]


def _from_the_end(call: _Call) -> Any:
    """For an op that works along axes which it is told."""
    named, inputs = _AXES.intersection([*call.names, *call.attrs]), list[Any](call.inputs)
    data = [at for at, name in enumerate(call.names) if name not in call.op.static and call.specs[at].rank]
    if (
        not named
        or not data
        or call.op.axes is None
        or any(flag and at not in data for at, flag in enumerate(call.batched))
    ):
        return None
    rank, (name,) = call.specs[data[0]].rank or 0, named
    axes = call.attrs[name] if name in call.attrs else call.specs[call.names.index(name)].value
    axes = tuple(axis % rank - rank for axis in axes) if isinstance(axes, tuple) else axes % rank - rank
    for at in data:
        inputs[at] = call.whole(at)
    if name in call.attrs:
        return call.run(inputs, **{name: axes})
    inputs[call.names.index(name)] = axes
    return call.run(inputs)


def _by_axes(call: _Call) -> Any:
    rule = call.op.axes
    if rule is None or call.op.stateful:
        return None
    shape: Any
    if rule == notation.ELEMENTWISE:
        shape = (call.size, *call.outputs[0].shape)
        given = [call.padded(at, len(shape) - 1) for at in range(len(call.inputs))]
        # Some of these ops do not broadcast, and so need the inputs that have an example's shape in the batch's.
        is_alike = {spec.shape for spec in call.specs} == {shape[1:]}
        return call.run([call.whole(at) for at in range(len(given))] if is_alike else given)
    axes = notation.spell_out(rule, call.specs, call.attrs, call.outputs)
    terms = [*(term for term, flag in zip(axes.inputs, call.batched, strict=True) if flag), *axes.outputs]
    # The batch can join an axis that every output has, since the op treats each position along it alike.
    label = next((each for each in axes.sizes if all(each in term for term in terms)), None)
    if label is None:
        return None
    length, inputs = axes.sizes[label], list[Any](call.inputs)
    for at, term in enumerate(axes.inputs):
        if label in term:
            axis, shape = term.index(label), call.specs[at].value if at in axes.shapes else call.specs[at].shape
            shape = (*shape[:axis], call.size * length, *shape[axis + 1 :])
            inputs[at] = shape if at in axes.shapes else xp.reshape(xp.moveaxis(call.whole(at), 0, axis), shape)
    places = [term.index(label) for term in axes.outputs]
    parted = zip(call.run(inputs), places, call.outputs, strict=True)
    return [
        xp.moveaxis(xp.reshape(y, (*spec.shape[:at], call.size, *spec.shape[at:])), at, 0) for y, at, spec in parted
    ]


@_rule("Reshape", "Squeeze", "ExpandDims", "EnsureShape")
def _(call: _Call) -> Any:
    return xp.reshape(call.inputs[0], (call.size, *call.outputs[0].shape))


@_rule("BroadcastTo", "Fill")
def _(call: _Call) -> Any:
    shape = call.outputs[0].shape
    return xp.broadcast_to(call.padded(call.batched.index(True), len(shape)), (call.size, *shape))


@_rule("Transpose")
def _(call: _Call) -> Any:
    order = call.specs[1].value
    return call.run([call.inputs[0], (0, *(axis % len(order) + 1 for axis in order))])


@_rule("Pack", "OneHot")
def _(call: _Call) -> Any:
    """Their `axis` is one of the result's."""
    count = call.attrs.get("N", 1)
    inputs = [*map(call.whole, range(count)), *call.inputs[count:]]
    return None if any(call.batched[count:]) else call.run(inputs, axis=call.attrs["axis"] % call.outputs[0].rank + 1)


@_rule("Slice")
def _(call: _Call) -> Any:
    return call.run([call.inputs[0], (0, *call.specs[1].value), (-1, *call.specs[2].value)])


@_rule("Pad", "PadV2", "MirrorPad", "MirrorPadGrad")
def _(call: _Call) -> Any:
    return (
        None if any(call.batched[1:]) else call.run([call.inputs[0], ((0, 0), *call.specs[1].value), *call.inputs[2:]])
    )


@_rule("StridedSlice", "StridedSliceGrad", "TensorStridedSliceUpdate")
def _(call: _Call) -> Any:
    first = (call.size, *call.specs[0].value) if call.names[0] == "shape" else call.whole(0)
    bounds = [(own, *spec.value) for own, spec in zip((0, call.size, 1), call.specs[1:4], strict=True)]
    masks = {mask: call.attrs[mask] << 1 for mask in MASKS}
    if len(call.inputs) == 4:
        return call.run([first, *bounds], **masks)
    part = lookup("StridedSlice").resolve((call.outputs[0], *call.specs[1:4]), tuple((m, call.attrs[m]) for m in MASKS))
    return call.run([first, *bounds, call.padded(4, part.outputs[0].rank or 0)], **masks)


@_rule("MatMul", "BatchMatMulV2")
def _(call: _Call) -> Any:
    flips = [call.attrs[name] for name in call.op.signature.attrs if name.startswith(("transpose_", "adj_"))]
    a, b = (call.padded(at, call.outputs[0].rank) for at in range(2))
    if call.op.name == "MatMul" and a.dtype in dtypes.COMPLEX:
        a, b = (xp.conj(x) if flip else x for x, flip in zip((a, b), flips, strict=True))
    return raw_ops.BatchMatMulV2(a, b, adj_x=flips[0], adj_y=flips[1])


@_rule("Einsum")
def _(call: _Call) -> Any:
    terms, output = spelled_out(call.attrs["equation"], tuple(spec.rank or 0 for spec in call.specs))
    batch = next(letter for letter in notation.letters(None) if letter not in "".join(terms))
    given = ",".join(batch * flag + term for term, flag in zip(terms, call.batched, strict=True))
    return call.run(call.inputs, equation=f"{given}->{batch}{output}")


def _with_examples(call: _Call, places: Sequence[int]) -> list[Tensor]:
    """Index tensors, after one that names each example."""
    rank = max(call.specs[at].rank or 0 for at in places)
    return [xp.reshape(xp.arange(call.size), (call.size, *[1] * rank)), *(call.padded(at, rank) for at in places)]


@_rule("GatherV2", "ResourceGather")
def _(call: _Call) -> Any:
    axis = call.specs[2].value % (call.specs[0].rank or 1) if len(call.specs) > 2 else 0
    if call.attrs["batch_dims"]:
        return call.run(
            [call.whole(0), call.whole(1), axis + 1],
            batch_dims=call.attrs["batch_dims"] + (call.attrs["batch_dims"] > 0),
        )
    if not call.batched[0]:
        return xp.moveaxis(call.run(call.inputs)[0], axis, 0)
    if not call.batched[1]:
        return call.run([*call.inputs[:2], axis + 1])
    taken, picked = xp.moveaxis(call.inputs[0], axis + 1, 1)[tuple(_with_examples(call, [1]))], call.specs[1].rank or 0
    return xp.moveaxis(taken, range(1, picked + 1), range(axis + 1, axis + picked + 1))


@_rule("_Index", "_IndexUpdate", "_IndexGrad")
def _(call: _Call) -> Any:
    """Only for integer tensors that stand first in the key."""
    places = range(1 if call.op.name == "_Index" else 2, len(call.inputs))
    key = filled_key(call.attrs["key"], [TENSOR] * len(places))
    if key[: len(places)] != (TENSOR,) * len(places) or any(call.specs[at].dtype == dtypes.bool_ for at in places):
        return None
    indices, text = _with_examples(call, places), format_key([TENSOR, *key])
    if places.start == 1:
        return raw_ops._Index(call.whole(0), indices, key=text)
    given = ("key", call.attrs["key"]), ("Tindices", call.attrs["Tindices"])
    value = call.padded(1, lookup("_Index").resolve((call.outputs[0], *call.specs[2:]), given).outputs[0].rank or 0)
    first = (call.size, *call.specs[0].value) if call.names[0] == "shape" else call.whole(0)
    return getattr(raw_ops, call.op.name)(first, value, indices, key=text)


@_rule("ScatterNd")
def _(call: _Call) -> Any:
    indices = call.whole(0)
    examples = xp.reshape(xp.arange(call.size, dtype=indices.dtype), (call.size, *[1] * (indices.ndim - 1)))
    coordinates = xp.concat([xp.broadcast_to(examples, (*indices.shape[:-1], 1)), indices], axis=-1)
    return call.run([coordinates, call.whole(1), (call.size, *call.specs[2].value)])
