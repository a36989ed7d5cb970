"""Rules for variables and optimizers. A rule writes last, so one that fails leaves the variable as it was."""

from typing import Any

from eagerly_core import dtypes
from eagerly_core.library.state.variable_ops import ANONYMOUS
from eagerly_core.ops.gradient_tools import cast, is_known
from eagerly_tensorflow.driving.lowering.builder import Lowering, Term, lowers
from eagerly_tensorflow.driving.lowering.indexing import check_rows, from_start


def _held(variable: Term) -> Any:
    return variable.spec.held


def _read(f: Lowering, variable: Term) -> Any:
    return f.ReadVariableOp(variable, dtype=_held(variable).dtype)


@lowers("VarHandleOp")
def _(f: Lowering, *, shared_name: str) -> Any:
    return f.same(shared_name=shared_name or ANONYMOUS)


@lowers("_InitializeVariable", "_DescribeVariable")
def _(f: Lowering, *inputs: Term) -> Any:
    raise f.refusal("for a variable with a shared name, since it cannot let the first creator's value win")


@lowers("ReadVariableOp")
def _(f: Lowering, variable: Term) -> Any:
    """For a variable whose first assignment failed, TensorFlow gives an empty tensor and no error."""
    value = f.same(variable)
    return f.EnsureShape(value, shape=value.shape)


@lowers("AssignVariableOp")
def _(f: Lowering, variable: Term, value: Term) -> Any:
    """TensorFlow would let the variable take the value's shape."""
    return f.same(variable, value if is_known(value.shape) else f.EnsureShape(value, shape=_held(variable).shape))


def _rows(f: Lowering, variable: Term, indices: Term) -> tuple[Any, Any]:
    """Indices from the start, and the number of rows."""
    count = (_held(variable).shape or [None])[0]
    if count is None:
        count = f.GatherV2(f.VariableShape(variable, out_type=dtypes.int64), 0, 0)
    return from_start(f, indices, count), count


@lowers("ResourceGather")
def _(f: Lowering, variable: Term, indices: Term) -> Any:
    return f.same(variable, _rows(f, variable, indices)[0])


@lowers(*(f"ResourceScatter{kind}" for kind in ("Update", "Add", "Sub", "Mul", "Min", "Max")))
def _(f: Lowering, variable: Term, indices: Term, updates: Term) -> Any:
    rows, count = _rows(f, variable, indices)
    # TensorFlow would write the rows that come before a bad index.
    check_rows(f, rows, count)
    return f.same(variable, rows, updates)


@lowers("_ResourceIndexUpdate")
def _(f: Lowering, variable: Term, value: Term, indices: list[Term], *, key: str) -> Any:
    return f.AssignVariableOp(variable, f._IndexUpdate(_read(f, variable), value, indices, key=key))


def _adam(f: Lowering, value: Any, m: Any, v: Any, count: Any, grad: Any, settings: list[Term]) -> tuple[Any, Any, Any]:
    """What to subtract, and the new moments. `value` is a function, called only for weight decay."""
    rate = cast(f, settings[0], dtypes.float64)
    # A traced step reads its settings from variables, and waiting for those would stall the client.
    numbers: list[Any] = [float(each.data) if each.is_constant else each for each in settings[1:]]
    beta1, beta2, epsilon, weight_decay = numbers

    def narrow(number: Any) -> Any:
        return cast(f, number, m.dtype) if isinstance(number, Term) else number

    steps, wide = cast(f, count, dtypes.float64), cast(f, grad, m.dtype)
    m = m * narrow(beta1) + wide * narrow(1 - beta1)
    v = v * narrow(beta2) + f.Square(wide) * narrow(1 - beta2)
    correction = f.Sqrt(f.Sub(1, f.Pow(beta2, steps)))
    scale = cast(f, rate * correction / f.Sub(1, f.Pow(beta1, steps)), m.dtype)
    change = m * scale / (f.Sqrt(v) + cast(f, correction * epsilon, m.dtype))
    if isinstance(weight_decay, Term) or weight_decay:
        change += cast(f, value(), m.dtype) * cast(f, rate * weight_decay, m.dtype)
    return cast(f, change, grad.dtype), m, v


@lowers("_ApplyAdam")
def _(f: Lowering, var: Term, m: Term, v: Term, step: Term, settings: list[Term], grad: Term) -> Any:
    count = _read(f, step) + 1
    if grad.shape != _held(var).shape:
        grad = f.EnsureShape(grad, shape=_held(var).shape)
    change, *moments = _adam(f, lambda: _read(f, var), _read(f, m), _read(f, v), count, grad, settings)
    f.AssignSubVariableOp(var, change)
    for variable, value in zip((m, v, step), (*moments, count), strict=True):
        f.AssignVariableOp(variable, value)
    return []


@lowers("_ApplyAdamToRows")
def _(f: Lowering, var: Term, m: Term, v: Term, step: Term, settings: list[Term], grad: Term, indices: Term) -> Any:
    rows, _, positions, _ = f.UniqueAll(_rows(f, var, indices)[0])
    value, first, second = (f.ResourceGather(each, rows, dtype=_held(each).dtype) for each in (var, m, v))
    summed = f.UnsortedSegmentSum(cast(f, grad, first.dtype), positions, f.Size(rows))
    count = _read(f, step) + 1
    change, first, second = _adam(f, lambda: value, first, second, count, summed, settings)
    f.ResourceScatterSub(var, rows, cast(f, change, value.dtype))
    f.ResourceScatterUpdate(m, rows, first)
    f.ResourceScatterUpdate(v, rows, second)
    return f.AssignVariableOp(step, count)
