"""Turning what users pass into the inputs of an op, and the rules by which their dtypes meet."""

import contextlib
import datetime
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from eagerly._runtime.backend import Value
from eagerly._runtime.dispatch import execute
from eagerly._runtime.literals import Constant, literal
from eagerly._runtime.weak import can_yield
from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import EagerlyError, InvalidArgumentError
from eagerly_core.library.elementwise import times
from eagerly_core.library.elementwise.unary import REAL_PART, cast
from eagerly_core.specs import Spec


class HasValue:
    """A tensor or a variable. Reading `_value` gives the content as of now."""

    __slots__ = ()
    _value: Value

    @property
    def _spec(self) -> Spec:
        return self._value.spec


_TYPED = (HasValue, np.ndarray, np.generic)
_FAMILIES = ({dtypes.bool_}, dtypes.INTEGER, dtypes.FLOAT, dtypes.COMPLEX)
KIND = {dtype: kind for kind, family in enumerate(_FAMILIES) for dtype in family}
_SINGLE = {dtypes.float64: dtypes.float32, dtypes.complex128: dtypes.complex64}
_DOUBLE = {dtypes.complex64: dtypes.complex128} | dict.fromkeys(dtypes.FLOAT, dtypes.float64)
_HALF_RANGE = float(np.finfo(np.float16).smallest_normal), float(np.finfo(np.float16).max)


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """The standard's rule within a kind. Between kinds, bool gives way to integers, and both to floats."""
    if a == b:
        return a
    if a in dtypes.TIME and a.kind == b.kind:
        with contextlib.suppress(TypeError):  # Months and years are no fixed number of days.
            return dtypes.as_dtype(np.promote_types(a, b))
    if a not in KIND or b not in KIND or (dtypes.uint64 in (a, b) and dtypes.SIGNED & {a, b}):
        raise InvalidArgumentError(f"no dtype holds both {dtypes.name(a)} and {dtypes.name(b)}; cast one with astype")
    low, high = sorted((a, b), key=KIND.__getitem__)
    if KIND[low] < KIND[high] and low not in dtypes.FLOAT:
        return high
    return dtypes.as_dtype(np.promote_types(*(dtypes.float32 if each == dtypes.bfloat16 else each for each in (a, b))))


def promote_weak(strong: DType, weak: DType) -> DType:
    """Python data takes the dtype beside it, unless it is of a higher kind."""
    if KIND.get(weak, len(KIND)) <= KIND.get(strong, -1) or (strong in dtypes.TIMEDELTA and weak == dtypes.int64):
        return strong
    return promote(strong, _SINGLE.get(weak, weak) if strong in dtypes.INEXACT else weak)


def common_dtype(strong: Iterable[DType], weak: Iterable[DType]) -> DType:
    # Floats come first, so that the order of the operands cannot decide whether two integer dtypes must meet.
    ordered = sorted(strong, key=lambda dtype: -KIND.get(dtype, 0))
    if not ordered:
        return functools.reduce(promote, weak)
    return functools.reduce(promote_weak, weak, functools.reduce(promote, ordered))


def holds_tensors(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, HasValue)
    return not set(map(type, data)) <= dtypes.DEFAULTS.keys() and any(map(holds_tensors, data))


def value_of(operand: Any, dtype: DType | None = None) -> Value:
    """A tensor's or variable's value, or host data as a literal. `dtype` is for Python data only."""
    if isinstance(operand, HasValue):
        return operand._value
    if isinstance(operand, list | tuple) and holds_tensors(operand):
        raise InvalidArgumentError("got a list of tensors in place of a tensor; join them with stack")
    return literal(operand, dtype)


@functools.lru_cache(maxsize=1024)
def static_ints(ints: int | tuple[int, ...]) -> Value:
    """Axes or sizes as an input whose elements the shape rule sees."""
    return literal(ints, dtypes.int64, True)


def _weak_dtype(data: Any) -> DType:
    return dtypes.DEFAULTS.get(type(data)) or value_of(data).spec.dtype


def cast_value(value: Value, dtype: DType) -> Value:
    return value if value.spec.dtype == dtype else execute(cast, (value,), (("DstT", dtype),))[0]


def fitted(value: Value, dtype: DType) -> Value:
    """The value, for a place that needs `dtype`. A weak one is cast, and any other is left as it is."""
    return cast_value(value, dtype) if value.weak and can_yield(value.spec.dtype, dtype) else value


def as_float(value: Value) -> Value:
    """Integers and bools in a float dtype that holds them: float32 up to 16 bits, and else a weak float64."""
    if value.spec.dtype in dtypes.INEXACT:
        return value
    converted = cast_value(value, dtypes.float32 if _holds(dtypes.float32, value.spec.dtype) else dtypes.float64)
    converted.weak = converted.spec.dtype == dtypes.float64
    return converted


def _holds(inexact: DType, other: DType) -> bool:
    """Whether a float dtype has every value of a bool or integer one."""
    return other == dtypes.bool_ or other.itemsize < real_dtype(inexact).itemsize


class Promotion:
    """The operands of one function, and the dtype in which they meet.

    Floats whose dtype somebody chose decide it. Where there are none and a float is needed, it is float32 if that
    keeps every operand, and else a weak float64. With `inexact`, integers count as needing a float.
    """

    __slots__ = ("_pairs", "dtype", "weak")

    def __init__(self, operands: Sequence[Any], inexact: bool = False) -> None:
        # Python data has no value yet: it is made in the final dtype, so that it is rounded only once.
        self._pairs = [(each, value_of(each) if isinstance(each, _TYPED) else None) for each in operands]
        strong = [value.spec.dtype for _, value in self._pairs if value is not None and not value.weak]
        weak = [
            _weak_dtype(each) if value is None else value.spec.dtype
            for each, value in self._pairs
            if value is None or value.weak
        ]
        dtype = common_dtype(strong, weak)
        if inexact and dtype in dtypes.INTEGER:
            dtype = dtypes.float32
        self.weak = (
            dtype in dtypes.INEXACT and dtypes.INEXACT.isdisjoint(strong) and not all(map(_fits_float32, self._pairs))
        )
        self.dtype = _DOUBLE.get(dtype, dtype) if self.weak else dtype

    def values(self, dtype: DType | None = None) -> list[Value]:
        """The operands in their common dtype, or in a wider one."""
        dtype = dtype or self.dtype
        values = [literal(each, dtype) if x is None else _converted(each, x, dtype) for each, x in self._pairs]
        if self.weak:
            for value in values:
                # A constant is shared, and has no say in a result's weakness.
                value.weak = value.weak or type(value) is not Constant
        return values

    def exact_dtype(self, weak_too: bool = False) -> DType:
        """A dtype to compute in, where the common one would change an integer, or overflow on a Python number.

        With `weak_too`, weak tensors keep their digits as well.
        """
        dtype = self.dtype
        if dtype not in dtypes.INEXACT or dtype in dtypes.DOUBLE:
            return dtype
        for each, value in self._pairs:
            if isinstance(each, int | float):
                if dtype == dtypes.float16 and each and not _HALF_RANGE[0] <= abs(each) <= _HALF_RANGE[1]:
                    return dtypes.float64
            elif value is not None and (
                weak_too if value.weak else value.spec.dtype in dtypes.INTEGER and not _holds(dtype, value.spec.dtype)
            ):
                return _DOUBLE[dtype]
        return dtype


def _fits_float32(pair: tuple[Any, Value | None]) -> bool:
    operand, value = pair
    if value is None:
        return _scalar_fits(operand) if type(operand) in dtypes.DEFAULTS else dtypes.fits_float32(operand)
    return not value.weak and _holds(dtypes.float32, value.spec.dtype)


_scalar_fits = functools.lru_cache(maxsize=1024)(dtypes.fits_float32)


def promoted(operands: Sequence[Any], exact: bool = False) -> list[Value]:
    """The operands in one dtype. `exact` is for operands that are compared, and so must keep all their digits."""
    found = {each._spec.dtype if isinstance(each, HasValue) else None for each in operands}
    if len(found) == 1 and isinstance(operands[0], HasValue):
        return [each._value for each in operands]
    promotion = Promotion(operands)
    return promotion.values(promotion.exact_dtype(weak_too=True) if exact else None)


def _converted(operand: Any, value: Value, dtype: DType) -> Value:
    if isinstance(operand, HasValue) or value.spec.dtype == dtype:
        return cast_value(value, dtype)
    # Host data stays a literal, which has no say in where the op runs.
    return literal(operand, dtype) if value.weak else literal(dtypes.to_array(operand, dtype))


def is_bool(operand: Any) -> bool:
    return type(operand) is bool or getattr(operand, "dtype", None) == dtypes.bool_


def is_time(operand: Any) -> bool:
    if isinstance(operand, HasValue):
        return operand._spec.dtype in dtypes.TIME
    if isinstance(operand, np.ndarray | np.generic):
        return operand.dtype.kind in "Mm"
    return isinstance(operand, datetime.date | datetime.timedelta)


def time_arithmetic(op_name: str, operands: Sequence[Any]) -> Value:
    """An op of arithmetic with a date or a duration among its operands, which keep their own dtypes."""
    op = times.ARITHMETIC[op_name]
    x, y = (value_of(each, dtypes.float64 if type(each) is float else None) for each in operands)
    (result,) = execute(op, (x, y), (("Tout", times.result_dtype(op.kernel, x.spec.dtype, y.spec.dtype)),))
    result.weak = False
    return result


def assignable(operand: Any, dtype: DType) -> Value:
    """An operand that is to be stored in a tensor of `dtype`. It may lose precision, but not change kind."""
    if isinstance(operand, _TYPED):
        value = value_of(operand)
        require_storable(value.spec.dtype, dtype)
        return _converted(operand, value, dtype)
    require_storable(_weak_dtype(operand), dtype)
    return literal(operand, dtype)


def storable(operand: Any, dtype: DType) -> Value:
    """`assignable` for an item assignment, which also takes host numbers that `dtype` holds exactly: `mask[i] = 1`."""
    if KIND.get(dtype, len(KIND)) <= KIND[dtypes.int64] and not holds_tensors(operand):
        with contextlib.suppress(TypeError, ValueError), np.errstate(invalid="ignore"):
            given = np.asarray(operand)
            if KIND[dtype] < KIND.get(given.dtype, 0) <= KIND[dtypes.float64]:
                exact = given.astype(dtype)
                operand = exact if np.array_equal(exact, given) else operand
    return assignable(operand, dtype)


def require_storable(source: DType, target: DType) -> None:
    if target in dtypes.TIME and source.kind == target.kind:
        return
    if source != target and KIND.get(source, len(KIND)) > KIND.get(target, -1):
        raise InvalidArgumentError(
            f"cannot store {dtypes.name(source)} in a tensor of {dtypes.name(target)}; cast it with astype"
        )


def real_dtype(dtype: DType) -> DType:
    return REAL_PART.get(dtype, dtype)


def blamed_on(function: str, error: EagerlyError) -> EagerlyError:
    """Puts the name of the function that the user called before a mistake in its arguments."""
    if error.op is None and error.task is None:
        bare = error.__dict__.setdefault("_without_function", error.message)
        error.message = f"{function}: {bare}"
        error.args = (error.message,)
    return error
