"""Ops that are short for a formula of other ops, and exist because one kernel can do the whole faster.

The formula takes an `OpBuilder`, and then what a kernel does. It is the op's definition: it serves where the op has no
kernel or gradient of its own, and on TensorFlow's servers.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import DOUBLE, WIDER
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.ops.registry import Kernel, Node, Op, op
from eagerly_core.ops.room import room
from eagerly_core.runtime import Host, Runtime

_FORMULA_COPIES = 4


class _OnArrays(OpBuilder):
    """Runs each op at once, on NumPy's arrays."""

    _runtime = Runtime(Host(), "")

    def _dtype_of(self, value: Any) -> DType | None:
        return value.dtype if isinstance(value, np.ndarray | np.generic) else None

    def _convert(self, value: Any, dtype: DType | None, static: bool) -> Any:
        return dtypes.to_array(value, dtypes.int64 if dtype is None and static else dtype)

    def _apply(self, op: Op, inputs: Sequence[Any], attrs: Attrs, device: Any) -> Sequence[Any]:
        result = op.bind(op.resolve(op.specs_of(inputs, dict(attrs)), attrs).attrs, self._runtime)(*inputs)
        return [result] if op.signature.has_one_output else result


ON_ARRAYS = _OnArrays()


def fused(name: str, arguments: str, attrs: str, formula: Callable[..., Any], **facts: Any) -> Callable[[Kernel], Op]:
    """As `op`. The kernel gets no 16-bit floats. It may return None to leave a hard case to the formula, in float64."""
    named = inspect.getfullargspec(formula).kwonlyargs

    def define(kernel: Kernel) -> Op:
        def run(*inputs: Any, **attrs: Any) -> Any:
            given = {key: attrs[key] for key in named}
            result = _widely(new, WIDER, ON_ARRAYS, functools.partial(kernel, **given), inputs)
            if result is not None:
                return result
            with room(_FORMULA_COPIES * 8 * sum(x.size for x in inputs)):
                return _widely(new, DOUBLE, ON_ARRAYS, functools.partial(formula, ON_ARRAYS, **given), inputs)

        new = op(name, arguments, attrs, **facts)(run)
        new.formula = lambda f, inputs, attrs: _widely(
            new, DOUBLE, f, functools.partial(formula, f, **{key: attrs[key] for key in named}), inputs
        )
        return new

    return define


def _widely(op: Op, wider: Mapping[DType, DType], f: OpBuilder, function: Kernel, inputs: Sequence[Any]) -> Any:
    """Inputs and outputs whose dtype the signature fixes keep it."""
    if (narrow := inputs[0].dtype) not in wider:
        return function(*inputs)
    if (result := function(*(cast(f, x, wider[narrow]) if x.dtype == narrow else x for x in inputs))) is None:
        return None
    made = [narrow if arg.dtype is None else arg.dtype for arg in op.signature.outputs]
    if op.signature.has_one_output:
        return cast(f, result, made[0])
    return [cast(f, y, dtype) for y, dtype in zip(result, made, strict=True)]


def by_formula(fused_op: Op) -> Callable[..., Sequence[Any]]:
    """The gradient that follows from an op's formula."""

    def rule(f: OpBuilder, node: Node, *dys: Any) -> Sequence[Any]:
        formula: Any = fused_op.formula
        return f.pull_back(lambda inputs: formula(f, inputs, node.attrs), node, dys)

    return rule
