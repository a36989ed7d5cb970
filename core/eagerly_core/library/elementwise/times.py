"""Arithmetic on dates and durations. Unlike numbers, the operands and the result may all differ in dtype."""

from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.registry import Op, Sample, op
from eagerly_core.ops.shape_rules import broadcast_shape
from eagerly_core.specs import Shape, Spec

_DAYS = np.array(["2024-02-28", "2024-03-01"], "M8[D]")
_HOURS = np.array([36, 12], "m8[h]")


def result_dtype(ufunc: Any, x: DType, y: DType) -> DType:
    try:
        return dtypes.as_dtype(ufunc.resolve_dtypes((x, y, None))[-1])
    except (TypeError, OverflowError):
        raise InvalidArgumentError(f"is not defined for {dtypes.name(x)} and {dtypes.name(y)}") from None


def _arithmetic(name: str, ufunc: np.ufunc, x: dtypes.Array, y: dtypes.Array, expected: dtypes.Array) -> Op:
    def shape(x: Spec, y: Spec, *, Tout: DType) -> Shape:
        if (found := result_dtype(ufunc, x.dtype, y.dtype)) != Tout:
            raise InvalidArgumentError(f"Tout must be {found}")
        return broadcast_shape(x, y)

    return op(
        f"_Time{name}",
        "x: Tx, y: Ty -> z: Tout",
        "Tx: {time, real, bool}; Ty: {time, real, bool}",
        axes=ELEMENTWISE,
        shape=shape,
        differentiable=False,
        samples=lambda: [Sample(x, y, Tout=expected.dtype, expect=expected)],
    )(ufunc)


# By the name of the op that does the same for numbers.
ARITHMETIC = {
    "AddV2": _arithmetic("Add", np.add, _DAYS, _HOURS, np.array(["2024-02-29T12", "2024-03-01T12"], "M8[h]")),
    "Sub": _arithmetic("Sub", np.subtract, _DAYS, _DAYS[:1], np.array([0, 2], "m8[D]")),
    "Mul": _arithmetic("Mul", np.multiply, _HOURS, np.array(2), np.array([72, 24], "m8[h]")),
    "RealDiv": _arithmetic("Div", np.divide, _HOURS, np.array(1, "m8[D]"), np.array([1.5, 0.5])),
    "FloorDiv": _arithmetic("FloorDiv", np.floor_divide, _HOURS, np.array(1, "m8[D]"), np.array([1, 0])),
    "FloorMod": _arithmetic("Mod", np.remainder, _HOURS, np.array(1, "m8[D]"), np.array([12, 12], "m8[h]")),
}
