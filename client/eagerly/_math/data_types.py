"""Questions about dtypes and devices."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from eagerly._math.arguments import public
from eagerly._operands import KIND, HasValue, Promotion, promote
from eagerly._runtime.backend import Device
from eagerly._runtime.devices import DeviceLike, as_device, home_device, matching_devices
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor
from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.names import DeviceName
from eagerly_core.specs import MAX_RANK

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_KINDS = {
    "bool": frozenset({dtypes.bool_}),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGER,
    "real floating": dtypes.FLOAT,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMERIC,
}
_STANDARD = [
    dtype for dtype in sorted(KIND, key=lambda each: each.num) if dtype not in (dtypes.float16, dtypes.bfloat16)
]


class _FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class _IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(given: Any) -> DType:
    return dtypes.as_dtype(given.dtype if isinstance(given, HasValue | np.ndarray | np.generic) else given)  # type: ignore[union-attr]


def _of_kind(given: Any, family: frozenset[DType], described: str) -> DType:
    dtype = _dtype_of(given)
    if dtype not in family:
        raise InvalidArgumentError(f"needs {described} dtype, not {dtypes.name(dtype)}")
    return dtype


@public
def finfo(type: Any, /) -> _FloatInfo:
    info = ml_dtypes.finfo(_of_kind(type, dtypes.INEXACT, "a floating-point"))  # type: ignore[no-untyped-call]
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return _FloatInfo._make((info.bits, *limits, dtypes.as_dtype(info.dtype)))


@public
def iinfo(type: Any, /) -> _IntegerInfo:
    dtype = _of_kind(type, dtypes.INTEGER, "an integer")
    info = np.iinfo(dtype)
    return _IntegerInfo(info.bits, info.max, info.min, dtype)


@public
def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any([isdtype(dtype, each) for each in kind])  # noqa: C419
    if not isinstance(kind, str):
        return dtypes.as_dtype(dtype) == dtypes.as_dtype(kind)
    if kind not in _KINDS:
        raise InvalidArgumentError(f"{kind!r} is not a kind of dtype; use a dtype or one of {list(_KINDS)}")
    return dtypes.as_dtype(dtype) in _KINDS[kind]


@public
def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether the standard's promotion leads from one dtype to the other. It never leaves bools or integers."""
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    if {source, target} <= dtypes.INTEGER:
        return bool(np.can_cast(source, target))
    return (promote(source, target) if {source, target} <= dtypes.INEXACT else source) == target


@public
def result_type(*arrays_and_dtypes: Any) -> DType:
    if all(type(each) in dtypes.DEFAULTS for each in arrays_and_dtypes):
        raise InvalidArgumentError("needs at least one tensor or dtype")
    given = [
        each if isinstance(each, Tensor | int | float | complex) else np.empty(0, _dtype_of(each))
        for each in arrays_and_dtypes
    ]
    return Promotion(given).dtype


class _Inspection:
    """The standard's inspection namespace. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return next(iter(SCOPE.get().devices), home_device())

    def devices(self) -> tuple[Device, ...]:
        return matching_devices(DeviceName())

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, DType]:
        _check(device)
        kinds = {"real floating": float, "complex floating": complex, "integral": int, "indexing": int}
        return {name: dtypes.DEFAULTS[kind] for name, kind in kinds.items()}

    def dtypes(self, *, device: DeviceLike | None = None, kind: Any = None) -> dict[str, DType]:
        _check(device)
        return {dtype.name: dtype for dtype in _STANDARD if kind is None or isdtype(dtype, kind)}


def _check(device: DeviceLike | None) -> None:
    if device is not None:
        as_device(device)


def __array_namespace_info__() -> _Inspection:
    return _Inspection()
