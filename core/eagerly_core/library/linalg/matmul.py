"""Matrix products."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import scratch
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import DOUBLE, SHORT, WIDER, is_moderate, no_overflow, total
from eagerly_core.ops.gradient_tools import conj, sum_to_shape
from eagerly_core.ops.registry import Kernel, Node, Sample, op
from eagerly_core.ops.room import room
from eagerly_core.ops.samples import complexes, floats
from eagerly_core.ops.shape_rules import require_rank
from eagerly_core.specs import Shape, Spec, broadcast_shapes, compatible

# BLAS keeps running totals in the operands' dtype, so a longer product is added up from pieces.
LONGEST_PRODUCT = 1 << 13
# Operands up to this size are multiplied by the calling thread, so NumPy hears of an overflow.
_SMALL = LONGEST_PRODUCT
_matmul: Any = np.matmul


def _product_sizes(a: tuple[int | None, ...], b: tuple[int | None, ...], flip_a: bool, flip_b: bool) -> Any:
    rows, inner_a = a[::-1] if flip_a else a
    inner_b, columns = b[::-1] if flip_b else b
    if not compatible((inner_a,), (inner_b,)):
        raise InvalidArgumentError(
            f"the first matrix has {inner_a} columns, so the second must have {inner_a} rows, not {inner_b}"
        )
    return rows, columns


def _in_pieces(a: Array, b: Array) -> Any:
    """A long product as the sum of short ones, which together take less memory than the operands."""
    length = min(max(8 * min(a.shape[-2], b.shape[-1]), SHORT), LONGEST_PRODUCT)
    count, rest = divmod(a.shape[-1], length)
    left = a[..., rest:].reshape(*a.shape[:-1], count, length).swapaxes(-2, -3)
    right = b[..., rest:, :].reshape(*b.shape[:-2], count, length, b.shape[-1])
    return total(left @ right, -3) + a[..., :rest] @ b[..., :rest, :]


def unchecked_product(a: Array, b: Array, out: Array | None = None) -> Array:
    """For a kernel that widens 16-bit floats, and looks for an overflow in its own result."""
    is_short = a.shape[-1] <= LONGEST_PRODUCT or a.dtype not in DOUBLE or a.shape[-1] != b.shape[-2]
    result: Array = np.matmul(a, b, out) if is_short else np.positive(_in_pieces(a, b), out, dtype=a.dtype)
    return result


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    dtype = a.dtype
    if dtype in WIDER:
        return product(a.astype(WIDER[dtype]), b.astype(WIDER[dtype])).astype(dtype)
    if a.size <= _SMALL and b.size <= _SMALL:
        return _small_product(False, False, a, b, out)
    result = unchecked_product(a, b, out)
    return _doubled_product(a, b, out) if dtype == dtypes.float32 and not is_moderate(result) else result


def _small_product(flip_a: bool, flip_b: bool, a: Array, b: Array, out: Array | None = None) -> Array:
    a, b = a.mT if flip_a else a, b.mT if flip_b else b
    try:
        result: Array = no_overflow().run(_matmul, a, b, out)
    except FloatingPointError:
        return _doubled_product(a, b, out)
    return result


def _doubled_product(a: Array, b: Array, out: Array | None) -> Array:
    """For when a partial sum may have overflowed."""
    wide, size = DOUBLE.get(a.dtype, a.dtype), np.broadcast(a[..., :1], b[..., :1, :]).size
    with room(wide.itemsize * (a.size + b.size + size)):
        result: Array = np.matmul(a, b, out, dtype=wide)
        return result.astype(a.dtype, copy=False)


def _matmul_shape(a: Spec, b: Spec, *, transpose_a: bool, transpose_b: bool) -> Any:
    return _product_sizes(require_rank(a, 2, "a"), require_rank(b, 2, "b"), transpose_a, transpose_b)


def _product_axes(flip_a: bool, flip_b: bool) -> str:
    return f"...{'ki' if flip_a else 'ik'},...{'jk' if flip_b else 'kj'}->...ij"


@op(
    "MatMul",
    "a: T, b: T -> product: T",
    "transpose_a: bool = False; transpose_b: bool = False; T: {numeric}; grad_a: bool = False; grad_b: bool = False",
    axes=lambda _, attrs: _product_axes(attrs["transpose_a"], attrs["transpose_b"]),
    scratch=scratch.arrays(),
    shape=_matmul_shape,
    samples=lambda: [
        Sample(
            floats(*(3, 2) if flip_a else (2, 3)),
            floats(*(4, 3) if flip_b else (3, 4), seed=1),
            transpose_a=flip_a,
            transpose_b=flip_b,
            expect=lambda a, b, terms=f"{'ji' if flip_a else 'ij'},{'kj' if flip_b else 'jk'}": np.einsum(terms, a, b),
        )
        for flip_a in (False, True)
        for flip_b in (False, True)
    ],
    fresh=True,
)
def matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool, out: Array | None = None) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgumentError(f"a and b must be matrices, but their shapes are {list(a.shape)}, {list(b.shape)}")
    return product(a.T if transpose_a else a, b.T if transpose_b else b, out)


def _direct(inputs: Sequence[Spec], flip_a: bool, flip_b: bool) -> Kernel | None:
    if inputs[0].dtype in WIDER or any((x.size or 0) > _SMALL for x in inputs):
        return None
    return functools.partial(_small_product, flip_a, flip_b)


matmul.shortcut(lambda inputs, _, attrs: _direct(inputs, attrs["transpose_a"], attrs["transpose_b"]))


@matmul.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    a, b = node.inputs
    flip_a, flip_b = node.attrs["transpose_a"], node.attrs["transpose_b"]

    def towards_a() -> Any:
        if flip_a:
            return f.MatMul(conj(f, b), dy, transpose_a=flip_b, transpose_b=True)
        return f.MatMul(dy, conj(f, b), transpose_b=not flip_b)

    def towards_b() -> Any:
        if flip_b:
            return f.MatMul(dy, conj(f, a), transpose_a=True, transpose_b=flip_a)
        return f.MatMul(conj(f, a), dy, transpose_a=not flip_a)

    return [towards_a, towards_b]


def _batch_matmul_shape(x: Spec, y: Spec, *, adj_x: bool, adj_y: bool) -> Shape:
    if x.rank in (0, 1) or y.rank in (0, 1):
        raise InvalidArgumentError("x and y must each have at least two axes")
    if x.shape is None or y.shape is None:
        return None
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2]) or ()
    return (*batch, *_product_sizes(x.shape[-2:], y.shape[-2:], adj_x, adj_y))


def _with_conjugates(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    return scratch.arrays(inputs=inputs[0].dtype.kind == "c")(inputs, outputs)


def _adjoint(x: Array) -> Array:
    return x.mT.conj() if x.dtype.kind == "c" else x.mT


@op(
    "BatchMatMulV2",
    "x: T, y: T -> output: T",
    "T: {numeric}; adj_x: bool = False; adj_y: bool = False; grad_x: bool = False; grad_y: bool = False",
    axes=lambda _, attrs: _product_axes(attrs["adj_x"], attrs["adj_y"]),
    scratch=_with_conjugates,
    shape=_batch_matmul_shape,
    samples=lambda: [
        Sample(floats(2, 1, 2, 3), floats(2, 3, 2), expect=lambda x, y: np.einsum("...ij,...jk", x, y)),
        Sample(floats(2, 2, 3), floats(3, 4), expect=lambda x, y: np.einsum("...ij,jk", x, y)),
        Sample(floats(2, 3, 2), floats(3, 4), adj_x=True, expect=lambda x, y: np.einsum("...ji,jk", x, y)),
        Sample(complexes(2, 2, 3), complexes(4, 3), adj_y=True, expect=lambda x, y: np.einsum("...ij,kj", x, y.conj())),
    ],
    fresh=True,
)
def batch_matmul(x: Array, y: Array, *, adj_x: bool, adj_y: bool, out: Array | None = None) -> Array:
    if x.ndim < 2 or y.ndim < 2:
        raise InvalidArgumentError("x and y must each have at least two axes")
    x, y = _adjoint(x) if adj_x else x, _adjoint(y) if adj_y else y
    if y.ndim > 2 or not x.size or not x.flags.c_contiguous:
        return product(x, y, out)
    # One large product is much faster than a loop over small ones.
    rows = x.reshape(-1, x.shape[-1])
    flat = product(rows, y, None if out is None else out.reshape(len(rows), y.shape[1]))
    return out if out is not None and x.dtype not in WIDER else flat.reshape(*x.shape[:-1], y.shape[1])


@batch_matmul.shortcut
def _(inputs: Sequence[Spec], output: Spec, attrs: Mapping[str, Any]) -> Kernel | None:
    if inputs[1].rank == 2 or output.dtype.kind == "c":
        return None
    return _direct(inputs, attrs["adj_x"], attrs["adj_y"])


@batch_matmul.gradient
def _(f: OpBuilder, node: Node, dz: Any) -> list[Any]:
    x, y = node.inputs
    adj_x, adj_y = node.attrs["adj_x"], node.attrs["adj_y"]

    def over_batch(gradient: Any, operand: Any, other: Any) -> Any:
        other_shape = None if other.shape is None else (*other.shape[:-2], 1, 1)
        return sum_to_shape(f, gradient, operand, other_shapes=[other_shape])

    def towards_x() -> Any:
        if adj_x:
            return over_batch(f.BatchMatMulV2(y, dz, adj_x=adj_y, adj_y=True), x, y)
        return over_batch(f.BatchMatMulV2(dz, y, adj_y=not adj_y), x, y)

    def towards_y() -> Any:
        if adj_y:
            return over_batch(f.BatchMatMulV2(dz, x, adj_x=True, adj_y=adj_x), y, x)
        if not adj_x and x.shape is not None and y.shape is not None and len(y.shape) == 2 and all(y.shape):
            # A layer's weights: the batch folds into the rows, and no gradient per example is made.
            return f.MatMul(f.Reshape(conj(f, x), (-1, y.shape[0])), f.Reshape(dz, (-1, y.shape[1])), transpose_a=True)
        return over_batch(f.BatchMatMulV2(x, dz, adj_x=not adj_x), y, x)

    return [towards_x, towards_y]
