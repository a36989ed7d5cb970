"""Element types. They are NumPy's own dtype objects, with TensorFlow's numbers on the wire."""

import datetime
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from eagerly_core.errors import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)
string: DType = np.dtype(object)  # Every element is a `bytes`.
resource: DType = np.dtype([("resource", object)])  # Only a label: no array has this dtype.

NUMBERS: dict[DType, int] = {
    float32: 1, float64: 2, int32: 3, uint8: 4, int16: 5, int8: 6, string: 7, complex64: 8, int64: 9,
    bool_: 10, bfloat16: 14, uint16: 17, complex128: 18, float16: 19, resource: 20, uint32: 22, uint64: 23,
}  # fmt: skip
# TensorFlow has no dates or durations, so their numbers lie beyond all of its own.
_UNITS = ("Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns")
NUMBERS |= {
    np.dtype(f"{kind}8[{unit}]"): number
    for kind, first in (("M", 200), ("m", 220))
    for number, unit in enumerate(_UNITS, first)
}
_BY_NUMBER = {number: dtype for dtype, number in NUMBERS.items()}
_NAMES = {dtype: dtype.name for dtype in NUMBERS} | {string: "string", resource: "resource"}
BY_NAME = {name: dtype for dtype, name in _NAMES.items()}

SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGER = SIGNED | UNSIGNED
FLOAT = frozenset({bfloat16, float16, float32, float64})
COMPLEX = frozenset({complex64, complex128})
INEXACT = FLOAT | COMPLEX
DOUBLE = frozenset({float64, complex128})
REAL = INTEGER | FLOAT
NUMERIC = REAL | COMPLEX
DATETIME = frozenset(dtype for dtype in NUMBERS if dtype.kind == "M")
TIMEDELTA = frozenset(dtype for dtype in NUMBERS if dtype.kind == "m")
TIME = DATETIME | TIMEDELTA

# The words that an op's signature may use for the dtypes that it allows, beside their own names.
FAMILIES = {
    "signed": SIGNED, "unsigned": UNSIGNED, "integer": INTEGER, "index": frozenset({int32, int64}),
    "float": FLOAT, "complex": COMPLEX, "inexact": INEXACT, "real": REAL, "numeric": NUMERIC,
    "time": TIME, "timedelta": TIMEDELTA, "data": frozenset(NUMBERS) - {resource},
}  # fmt: skip

# What Python numbers become when no dtype is named.
DEFAULTS: dict[type, DType] = {bool: bool_, int: int64, float: float32, complex: complex64}


def name(dtype: DType) -> str:
    return _NAMES.get(dtype) or str(dtype)


def names(dtypes: frozenset[DType]) -> str:
    families = ((DATETIME, "datetime64"), (TIMEDELTA, "timedelta64"))
    times = [f"{kind}[Y to ns]" for family, kind in families if family & dtypes]
    return ", ".join([*sorted(map(name, dtypes - TIME)), *times])


def as_dtype(value: Any) -> DType:
    """The dtype that a dtype, a name, a NumPy scalar type or a Python type stands for."""
    try:
        dtype = BY_NAME.get(value, string if value is str else value)
        if dtype is not None:
            return _BY_NUMBER[NUMBERS[np.dtype(dtype)]]
    except (TypeError, ValueError, KeyError):
        pass
    raise InvalidArgumentError(f"{value!r} is not a supported dtype; use one of {names(FAMILIES['data'])}")


def from_number(number: int) -> DType:
    try:
        return _BY_NUMBER[number]
    except KeyError:
        raise InvalidArgumentError(f"dtype number {number} is not supported") from None


def boxed(result: Any) -> Any:
    """A kernel's result as something that has a dtype. NumPy gives the element itself where a string scalar is due."""
    return np.array(result, string) if isinstance(result, bytes) else result


def to_array(value: Any, dtype: DType | None = None) -> Array:
    """Host data as an array of a supported dtype. The result may share memory with `value`.

    Without `dtype`, NumPy data keeps its own, Python ints become int64, and floats float32 if they fit in it.
    """
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InvalidArgumentError("a tensor cannot hold masked elements; take the array's filled() or compressed()")
    try:
        if dtype is not None and dtype != string:
            return np.asarray(value, dtype)
        array = np.asarray(value)
        if dtype is None and array.dtype.kind in "OMm":
            array = _as_times(array)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"cannot make a tensor of this {type(value).__name__}: {error}") from None
    if array.dtype.kind in "OSU" or dtype is not None:
        # Read again as objects, because NumPy's own strings lose trailing zero bytes.
        return _to_strings(np.asarray(value, object))
    if array.dtype in DOUBLE and not carries_dtype(value) and fits_float32(array):
        return array.astype(float32 if array.dtype == float64 else complex64)
    return array.astype(
        as_dtype(array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype), copy=False
    )


def _as_times(array: Array) -> Array:
    """Python's dates and durations as NumPy's. A bare NaT has no unit, so it takes one that gives way to others."""
    if array.dtype.kind != "O":
        is_bare = np.datetime_data(array.dtype)[0] == "generic" and np.isnat(array).all()
        return array.astype("M8[Y]" if array.dtype.kind == "M" else "m8[W]") if is_bare else array
    for kind, dtype in ((datetime.date, "M8"), (datetime.timedelta, "m8")):
        if array.size and all(isinstance(each, kind) for each in array.flat):
            return array.astype(dtype)
    return array


def carries_dtype(value: Any) -> bool:
    """Whether host data has a dtype of its own, as NumPy's has and Python's has not."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) not in DEFAULTS and not isinstance(value, list | tuple)


def fits_float32(numbers: Any) -> bool:
    """Whether float32 would do no more than round fractions, or digits that a Python float does not have either.

    It would change a timestamp such as 1700000001.0, and turn 1e300 into inf and 1e-300 into zero.
    """
    sizes = np.abs(np.asarray(numbers, complex128 if np.iscomplexobj(numbers) else float64).reshape(-1).view(float64))
    with np.errstate(over="ignore"):
        rounded = sizes.astype(float32)
    lost = (rounded == 0) | np.isinf(rounded) | ((sizes > 2**24) & (sizes <= 2**53))
    return not (lost & (rounded != sizes)).any()


def _to_strings(objects: Array) -> Array:
    strings = np.empty(objects.size, object)
    for position, element in enumerate(objects.flat):
        if not isinstance(element, str | bytes):
            raise InvalidArgumentError(
                f"cannot make a tensor that holds {element!r:.80}: elements are numbers that fit in "
                "64 bits, bools, all strings, or all times"
            )
        strings[position] = element.encode(errors="surrogateescape") if isinstance(element, str) else bytes(element)
    return strings.reshape(objects.shape)


def for_users(array: Array) -> Array:
    """An array as users see it, with strings as `str`. Bytes that are not UTF-8 are escaped; `to_array` undoes it."""
    if not array.dtype.hasobject:
        return array
    return np.array([each.decode(errors="surrogateescape") for each in array.flat], object).reshape(array.shape)
