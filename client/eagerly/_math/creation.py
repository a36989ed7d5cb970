"""Making tensors. All but `asarray` and `from_dlpack` compute their elements on the device."""

from typing import Any, Literal

import numpy as np

from eagerly._math.arguments import ArrayLike, cast, integer, public, require_dtype, run, shape_input, tensor
from eagerly._math.manipulation import broadcast_arrays, reshape, stack
from eagerly._operands import HasValue, assignable, holds_tensors
from eagerly._runtime import dispatch
from eagerly._runtime.devices import DeviceLike, as_device
from eagerly._runtime.literals import literal
from eagerly._tensor import Operand, Tensor, from_host, raw_ops, unchanged
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.gradient_tools import shape_of, with_shape


@public
def asarray(obj: Any, /, *, dtype: Any = None, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor stays on its device. Host data is snapshotted; with `copy=False` you promise not to change it."""
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(obj, Operand | np.ndarray):
        _require_no_lost_part(obj.dtype, wanted)
    if isinstance(obj, HasValue):
        return _converted(tensor(obj), wanted, device, copy)
    if isinstance(obj, list | tuple) and holds_tensors(obj):
        stacked = stack([asarray(each, dtype=wanted) if holds_tensors(each) else each for each in obj])
        return _converted(stacked, wanted, device, None)
    with np.errstate(over="ignore"):
        array = dtypes.to_array(obj, wanted)
    fresh = isinstance(obj, list | tuple | int | float | complex) or (
        isinstance(obj, np.ndarray) and array.dtype != obj.dtype
    )
    if fresh and copy is False:
        raise InvalidArgumentError(f"copy is False, but this {type(obj).__name__} has to be converted")
    weak = wanted is None and array.dtype in dtypes.DOUBLE and not dtypes.carries_dtype(obj)
    return from_host(array, device, borrowed=not fresh and copy is not False, weak=weak)


def _require_no_lost_part(source: dtypes.DType, target: dtypes.DType | None) -> None:
    if source in dtypes.COMPLEX and target in dtypes.REAL:
        raise InvalidArgumentError(f"{target} has no imaginary part; take real or abs first")


def _converted(x: Tensor, dtype: dtypes.DType | None, device: DeviceLike | None, copy: bool | None) -> Tensor:
    target = None if device is None else as_device(device)
    moves, casts = target is not None and target is not x.device, dtype is not None and dtype != x.dtype
    if copy is False and (moves or casts):
        raise InvalidArgumentError("copy is False, but another dtype or device needs a copy")
    if moves and target is not None:
        x = x.to_device(target)
    # Naming the dtype of a weak tensor makes it an ordinary one.
    if casts or (dtype is not None and x._value.weak):
        return run("Cast", x, DstT=dtype, device=x.device)
    return unchanged(x) if copy else x


@public
def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    x, dtype = tensor(x), dtypes.as_dtype(dtype)
    _require_no_lost_part(x.dtype, dtype)
    if device is not None or x._value.weak:
        return _converted(x, dtype, device, copy or None)
    return unchanged(x) if copy and x.dtype == dtype else cast(x, dtype)


@public
def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    if not hasattr(x, "__dlpack__"):
        raise InvalidArgumentError(f"a {type(x).__name__} has no __dlpack__ method; use asarray")
    return asarray(x if isinstance(x, HasValue) else np.from_dlpack(x), device=device, copy=copy)


@public
def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    if dtype is None:
        return run("Fill", shape_input(shape), tensor(fill_value), device=device)
    dtype = dtypes.as_dtype(dtype)
    value = cast(tensor(fill_value), dtype) if isinstance(fill_value, HasValue) else _scalar(fill_value, dtype)
    return _marked(run("Fill", shape_input(shape), value, device=device), weak=False)


def _marked(new: Tensor, weak: bool) -> Tensor:
    new._value.weak = weak
    return new


def _in_default_float(wide: Tensor, numbers: list[Any]) -> Tensor:
    """A float64 range as float32 if that keeps the numbers that it was made from, and else as a weak tensor."""
    if dtypes.fits_float32([each for each in numbers if not isinstance(each, HasValue)]):
        return _converted(wide, dtypes.complex64 if wide.dtype in dtypes.COMPLEX else dtypes.float32, None, None)
    return _marked(wide, weak=True)


def _scalar(value: Any, dtype: dtypes.DType) -> Tensor:
    """A number may change kind on its way into a new tensor if it stays the same number."""
    if isinstance(value, int) and dtype in dtypes.TIME:
        return Tensor(literal(value, dtype))
    if isinstance(value, int | float) and dtype not in dtypes.INEXACT and value % 1 == 0:
        value = bool(value) if dtype == dtypes.bool_ and value in (0, 1) else int(value)
    return Tensor(assignable(value, dtype))


def _filled(shape: Any, value: bool, dtype: Any, device: DeviceLike | None) -> Tensor:
    element = literal(value, dtypes.float32 if dtype is None else dtypes.as_dtype(dtype))
    return run("Fill", shape_input(shape), Tensor(element), device=device)


@public
def zeros(shape: Any, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return _filled(shape, False, dtype, device)


@public
def ones(shape: Any, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return _filled(shape, True, dtype, device)


@public
def empty(shape: Any, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """Zeros: a worker never hands out memory that another client has used."""
    return _filled(shape, False, dtype, device)


@public
def full_like(x: ArrayLike, /, fill_value: Any, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    like = x if isinstance(x, Operand) else tensor(x)
    if device is None and like is x:
        device = x.device
    filled = full(shape_of(raw_ops, like), fill_value, dtype=like.dtype if dtype is None else dtype, device=device)
    weak = dtype is None and isinstance(like, Tensor) and like._value.weak
    filled = with_shape(raw_ops, filled, like.shape)
    if like is x and filled.device is x.device and filled._value.backend.is_composite:
        filled = Tensor(dispatch.split_like(filled._value, like._value))
    return _marked(filled, weak)


@public
def zeros_like(x: ArrayLike, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return full_like(x, False, dtype=dtype, device=device)


@public
def ones_like(x: ArrayLike, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return full_like(x, True, dtype=dtype, device=device)


@public
def empty_like(x: ArrayLike, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return zeros_like(x, dtype=dtype, device=device)


@public
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    whole = all(require_dtype(tensor(each), dtypes.REAL, "real bounds").dtype in dtypes.INTEGER for each in bounds)
    # Counting in the widest dtype keeps the length exact.
    wide = dtypes.int64 if whole else dtypes.float64
    inputs = [
        cast(tensor(bound), wide) if isinstance(bound, HasValue) else dtypes.to_array(bound, wide).item()
        for bound in bounds
    ]
    counted = raw_ops.Range(*inputs, Tidx=wide, device=device)
    if dtype is not None or whole:
        return _converted(counted, wide if dtype is None else dtypes.as_dtype(dtype), None, None)
    numbers = [each for each in inputs if type(each) is float]
    # The elements next to the ends may need digits that the ends themselves do not.
    steps = [] if isinstance(step, HasValue) else [end + sign * step for end in numbers[:2] for sign in (1, -1)]
    return _in_default_float(counted, [*numbers, *steps])


@public
def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: DeviceLike | None = None, endpoint: bool = True
) -> Tensor:
    is_complex = any(tensor(end).dtype in dtypes.COMPLEX for end in (start, stop))
    wide = dtypes.complex128 if is_complex else dtypes.float64
    ends = [Tensor(assignable(end, wide)) for end in (start, stop)]
    spaced = run("LinSpace", *ends, integer(num, "num"), endpoint=endpoint, device=device)
    if dtype is not None:
        return _converted(spaced, dtypes.as_dtype(dtype), None, None)
    return _in_default_float(spaced, [start, stop])


@public
def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    shape = (n_rows, n_rows if n_cols is None else n_cols)
    dtype = dtypes.float32 if dtype is None else dtype
    return run("Eye", shape_input(shape), k=integer(k, "k"), dtype=dtype, device=device)


@public
def tril(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    return run("Triangle", tensor(x), upper=False, k=k)


@public
def triu(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    return run("Triangle", tensor(x), upper=True, k=k)


@public
def meshgrid(*arrays: ArrayLike, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shapes = [[-1 if axis == along else 1 for axis in range(len(axes))] for along in axes]
    return broadcast_arrays(*map(reshape, arrays, shapes))
