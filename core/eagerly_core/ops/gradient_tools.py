"""Pieces of gradients that many ops share. Each issues no op where static shapes show that none is needed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from eagerly_core import dtypes
from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.registry import Gradient, Node, Op
from eagerly_core.specs import LARGE, Shape, Spec, merge_shapes


def is_known(shape: Shape) -> bool:
    return shape is not None and None not in shape


def shape_of(f: OpBuilder, x: Any) -> Any:
    """A tuple if every size is known, else an int64 vector."""
    shape = x.shape
    return shape if is_known(shape) else f.Shape(x, out_type=dtypes.int64)


def size_along(f: OpBuilder, x: Any, axis: int) -> Any:
    """An int if the size is known, else an int64 scalar."""
    size = None if x.shape is None else x.shape[axis]
    return f.GatherV2(shape_of(f, x), axis, 0) if size is None else size


def vector_of(f: OpBuilder, sizes: Any) -> Any:
    """Ints and int64 scalars as the input of an op that takes a shape."""
    return tuple(sizes) if all(type(size) is int for size in sizes) else f.Pack(list(sizes), T=dtypes.int64)


def rank_of(x: Any, op_name: str) -> int:
    if x.shape is None:
        raise UnimplementedError(f"the gradient of {op_name} needs to know the rank of its input")
    return len(x.shape)


def constant_of(f: OpBuilder, x: Any, op_name: str) -> Any:
    value = f.static_value(x)
    if value is None:
        raise UnimplementedError(f"the gradient of {op_name} needs its axes to be constants")
    return value


def with_shape(f: OpBuilder, y: Any, shape: Shape) -> Any:
    """`y`, with what is statically known of its shape but was lost in a dynamic op."""
    merged = merge_shapes(y.shape, shape)
    return y if merged == y.shape else f.EnsureShape(y, shape=merged)


def reshape_like(f: OpBuilder, y: Any, x: Any) -> Any:
    if y.shape == x.shape and is_known(x.shape):
        return y
    return with_shape(f, f.Reshape(y, shape_of(f, x)), x.shape)


def broadcast_like(f: OpBuilder, y: Any, x: Any) -> Any:
    if y.shape == x.shape and is_known(x.shape):
        return y
    return with_shape(f, f.BroadcastTo(y, shape_of(f, x)), x.shape)


def unbroadcast(f: OpBuilder, dz: Any, x: Any, *others: Any) -> Any:
    """Sums `dz` over the axes along which `x` was broadcast.

    `others` are the operands that `x` was broadcast against: they may show that an unknown size was not stretched.
    """
    return sum_to_shape(f, dz, x, [other.shape for other in others])


def sum_to_shape(f: OpBuilder, dz: Any, x: Any, other_shapes: list[Shape]) -> Any:
    """`unbroadcast`, for an op under which some axes do not broadcast: `other_shapes` have 1 for those."""
    shape, full = x.shape, dz.shape
    if shape == full and is_known(shape):
        return dz
    if shape is None or full is None or _may_be_stretched(shape, other_shapes or [full]):
        sizes = f.Shape(x, out_type=dtypes.int64)
        summed = f.Sum(dz, f.BroadcastGradientArgs(sizes, f.Shape(dz, out_type=dtypes.int64))[0])
        return with_shape(f, f.Reshape(summed, sizes), shape)
    added = len(full) - len(shape)
    stretched = tuple(axis for axis, size in enumerate(shape, added) if size == 1 and full[axis] != 1)
    if stretched:
        dz = f.Sum(dz, stretched, keep_dims=True)
    return f.Sum(dz, tuple(range(added))) if added else dz


def _may_be_stretched(shape: tuple[int | None, ...], others: list[Shape]) -> bool:
    unknown = [axis for axis in range(-len(shape), 0) if shape[axis] is None]
    return any(other is None or (-axis <= len(other) and other[axis] != 1) for axis in unknown for other in others)


def conj(f: OpBuilder, x: Any) -> Any:
    """As in TensorFlow, the gradient of a complex function multiplies by the conjugate of its derivative."""
    return f.Conj(x) if x.dtype in dtypes.COMPLEX else x


def real_part(f: OpBuilder, x: Any) -> Any:
    """The real part, still in the dtype of `x`."""
    return (x + f.Conj(x)) * 0.5 if x.dtype.kind == "c" else x


def cast(f: OpBuilder, x: Any, dtype: dtypes.DType) -> Any:
    return x if x.dtype == dtype else f.Cast(x, DstT=dtype)


def where_kept(f: OpBuilder, dy: Any, read_back: Callable[[Any], Any]) -> Any:
    """For values that were written by index: `dy`, but zero where a later value for the same place won.

    `read_back` writes a tensor like `dy` in the same way, and reads it from those places again.
    """
    numbers = reshape_like(f, f.Range(0, f.Size(dy, out_type=dtypes.int64), 1, Tidx=dtypes.int64), dy)
    return f.SelectV2(f.Equal(read_back(numbers), numbers), dy, 0)


def integer_zeros(f: OpBuilder, like: Any) -> Any:
    return f.Fill(shape_of(f, like), 0, T=dtypes.int64)


def wide_gradient(op: Op, wider: Mapping[dtypes.DType, dtypes.DType] = WIDER) -> Callable[[Gradient], Gradient]:
    """As `op.gradient`, for a rule of several steps.

    For the dtypes in `wider`, the op and the rule run in the wider dtype, and each gradient is rounded once.
    """

    def register(rule: Gradient) -> Gradient:
        @op.gradient
        def widely(f: OpBuilder, node: Node, *dys: Any) -> Sequence[Any]:
            if (narrow := node.attrs["T"]) not in wider:
                return rule(f, node, *dys)

            def widen(x: Any) -> Any:
                return cast(f, x, wider[narrow]) if x is not None and x.dtype == narrow else x

            inputs, attrs = list(map(widen, node.inputs)), {**node.attrs, "T": wider[narrow]}
            outputs = getattr(f, op.name)(*inputs, **attrs)
            wide = Node(inputs, [outputs] if op.signature.has_one_output else outputs, attrs, node.needed)
            terms = zip(rule(f, wide, *map(widen, dys)), node.needed, strict=False)
            return [
                cast(f, term() if callable(term) else term, narrow) if needed and term is not None else None
                for term, needed in terms
            ]

        return rule

    return register


class Part(NamedTuple):
    """A gradient that is zero outside the part that `values` fill. Many of them add up in the time of their parts."""

    values: Any
    whole: Callable[[], Any]
    added_to: Callable[[Any], Any]  # The total may have a wider dtype.


def part_of(
    f: OpBuilder,
    x: Any,
    dy: Any,
    whole: Callable[[], Any],
    read: Callable[[Any], Any],
    write: Callable[[Any, Any], Any],
) -> Any:
    """The gradient of a `read` that takes no element of `x` twice. `write` replaces that part of a tensor."""
    if (nbytes := Spec(x.dtype, x.shape).nbytes) is not None and nbytes < LARGE:
        return whole
    return Part(dy, whole, lambda total: write(total, read(total) + cast(f, dy, total.dtype)))
