"""Rules for sorting, searching and counting. They compare integer keys, since TensorFlow does not order NaN."""

from typing import Any

from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.indexing.advanced_indexing import take_along
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.specs import normalize_axis
from eagerly_tensorflow.driving.lowering.builder import Lowering, Term, lowers, theirs
from eagerly_tensorflow.driving.lowering.indexing import as_int64

_LARGEST = 2**63 - 1
_BOUNDS = {
    side: theirs(name, "sorted_inputs: T, values: T -> output: out_type", "", lambda _, values: values.shape)
    for side, name in (("left", "LowerBound"), ("right", "UpperBound"))
}


def _keys(f: Lowering, x: Term) -> Any:
    """int64s in the order of the elements. NaNs come last, and the two zeros are equal."""
    if x.dtype == dtypes.uint64:
        return f.BitwiseXor(f.Bitcast(x, type=dtypes.int64), -_LARGEST - 1)
    if x.dtype not in dtypes.FLOAT:
        return cast(f, x, dtypes.int64)
    bits = cast(f, f.Bitcast(x, type=dtypes.BY_NAME[f"int{8 * x.dtype.itemsize}"]), dtypes.int64)
    magnitude = f.BitwiseAnd(bits, (1 << 8 * x.dtype.itemsize - 1) - 1)
    return f.SelectV2(f.IsNan(x), _LARGEST, f.SelectV2(f.Less(bits, 0), f.Neg(magnitude), magnitude))


def _flat(f: Lowering, x: Term) -> Any:
    return f.Reshape(x, (f.sized(x).spec.size,))


@lowers("ArgSort")
def _(f: Lowering, x: Term, *, axis: int, descending: bool) -> Any:
    x = f.sized(x)
    keys = _keys(f, x)
    if not x.spec.size:
        return keys
    swapped, axis = list(range(len(x.shape))), normalize_axis(axis, len(x.shape))
    swapped[axis], swapped[-1] = swapped[-1], swapped[axis]
    # TopKV2 keeps ties in their first order.
    _, order = f.TopKV2(f.Transpose(keys if descending else f.Invert(keys), swapped), x.shape[axis], Tk=dtypes.int32)
    return f.Transpose(cast(f, order, dtypes.int64), swapped)


@lowers("Sort")
def _(f: Lowering, x: Term, *, axis: int, descending: bool) -> Any:
    x = f.sized(x)
    return take_along(f, x, f.ArgSort(x, axis=axis, descending=descending), axis)


@lowers("SearchSorted")
def _(f: Lowering, row: Term, values: Term, *, side: str) -> Any:
    values = f.sized(values)
    rows = (f.ExpandDims(_flat(f, _keys(f, each)), 0) for each in (f.sized(row), values))
    return f.Reshape(f.send(_BOUNDS[side], *rows, out_type=dtypes.int64), values.shape)


@lowers("IsIn")
def _(f: Lowering, elements: Term, candidates: Term, *, invert: bool) -> Any:
    if elements.dtype in dtypes.COMPLEX:
        raise f.refusal("of complex numbers")
    row = f.Sort(_flat(f, candidates))
    found = f.Less(f.SearchSorted(row, elements), f.SearchSorted(row, elements, side="right"))
    found = f.LogicalAnd(found, f.LogicalNot(f.IsNan(elements))) if elements.dtype in dtypes.FLOAT else found
    return f.LogicalNot(found) if invert else found


def _runs(f: Lowering, x: Term) -> tuple[Any, Any, Any, Any]:
    """The order of the flat elements, the elements in it, which of them start a run of equal ones, and where."""
    if x.dtype in dtypes.COMPLEX | {dtypes.string}:
        raise f.refusal(f"of {dtypes.name(x.dtype)}")
    flat = _flat(f, x)
    order = f.ArgSort(flat)
    row = f.GatherV2(flat, order, 0)
    is_new = f.LogicalOr(f.NotEqual(row, f.Roll(row, 1, 0)), f.Equal(f.Range(0, flat.shape[0], 1), 0))
    return order, row, is_new, f.Reshape(f.Where(is_new), (-1,))


@lowers("UniqueValues")
def _(f: Lowering, x: Term) -> Any:
    _, row, _, starts = _runs(f, x)
    return f.GatherV2(row, starts, 0)


@lowers("UniqueAll")
def _(f: Lowering, x: Term) -> Any:
    x = f.sized(x)
    order, row, is_new, starts = _runs(f, x)
    run = f.Cumsum(cast(f, is_new, dtypes.int64), 0) - 1
    inverse = f.Reshape(f.GatherV2(run, f.InvertPermutation(order), 0), x.shape)
    counts = f.UnsortedSegmentSum(f.OnesLike(run), run, f.Size(starts))
    return [f.GatherV2(row, starts, 0), f.GatherV2(order, starts, 0), inverse, counts]


def _largest_count(f: Lowering, counts: Term) -> int:
    """The largest element, or -1 if there is none. It waits, and refuses a negative one."""
    if not counts.spec.size:
        return -1
    lowest, highest = f.read(f.Pack([f.Min(counts, 0), f.Max(counts, 0)])).tolist()
    if lowest < 0:
        raise InvalidArgumentError(f"cannot count the negative value {lowest}")
    return int(highest)


@lowers("_BinCount")
def _(f: Lowering, x: Term, weights: list[Term], *, T: DType, minlength: int) -> Any:
    bins = f.sized(as_int64(f, x))
    added = cast(f, weights[0], dtypes.float64) if weights else f.OnesLike(bins)
    return cast(f, f.UnsortedSegmentSum(added, bins, max(_largest_count(f, bins) + 1, minlength)), T)


@lowers("_CountTrue")
def _(f: Lowering, x: Term, axes: Term, *, keep_dims: bool) -> Any:
    return f.Sum(cast(f, x, dtypes.int64), axes, keep_dims=keep_dims)


@lowers("_RepeatedPositions")
def _(f: Lowering, count: Term, repeats: Term) -> Any:
    times = f.BroadcastTo(as_int64(f, repeats), (f.read(count).item(),))
    _largest_count(f, times)
    return f.SearchSorted(f.Cumsum(times, 0), f.Range(0, f.Sum(times, 0), 1), side="right")
