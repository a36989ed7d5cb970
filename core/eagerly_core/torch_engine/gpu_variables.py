"""Variables whose values stay on a GPU.

Such a value stands in its `Storage` as a spilled one does. So checkpoints, and the ops that have no kernel here, bring
it to the host by themselves. An update makes a new tensor, and stores it only when nothing can fail any more.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from eagerly_core.ops.registry import Kernel
from eagerly_core.specs import Spec
from eagerly_core.torch_engine.arranging import take
from eagerly_core.torch_engine.gpu_array import GpuArray, GpuMemory
from eagerly_core.torch_engine.table import Attrs
from eagerly_core.torch_engine.tensors import Tensor
from eagerly_core.variables import VariableHandle


def _value(memory: GpuMemory, variable: VariableHandle) -> GpuArray | None:
    """None if it has no value of the declared kind. Call it with the lock held."""
    storage = variable.storage
    value: Any = storage.spilled
    if type(value) is not GpuArray or value.memory is not memory:
        if (array := storage.bring_back()) is None or Spec(array.dtype, array.shape) != variable.held:
            return None
        value = storage.spilled = GpuArray(memory, None, array)
        storage.array = None
    return value if Spec(value.dtype, value.shape) == variable.held else None


def _read(memory: GpuMemory, attrs: Attrs, variable: VariableHandle) -> GpuArray | None:
    with variable.storage.lock:
        return _value(memory, variable) if variable.held.dtype == attrs["dtype"] else None


def _gather(memory: GpuMemory, attrs: Attrs, variable: VariableHandle, indices: GpuArray) -> GpuArray | None:
    value = _read(memory, attrs, variable)
    rows = None if value is None else take(value.tensor(), indices.tensor())
    return None if rows is None else GpuArray(memory, rows)


def _assign(memory: GpuMemory, attrs: Attrs, variable: VariableHandle, value: GpuArray) -> tuple[()] | None:
    if Spec(value.dtype, value.shape) != variable.held:
        return None
    variable.assign_elsewhere(value)
    return ()


def _update(
    memory: GpuMemory, variables: Sequence[VariableHandle], by: GpuArray, rule: Callable[..., Sequence[Tensor]]
) -> tuple[()] | None:
    """Replaces the variables' tensors with `rule(by, *tensors)`. The first has the dtype of `by`, and all its shape."""
    if variables[0].held.dtype != by.dtype or any(each.held.shape != by.shape for each in variables):
        return None
    with contextlib.ExitStack() as stack:
        for storage in dict.fromkeys(each.storage for each in variables):
            stack.enter_context(storage.lock)
        values: list[Any] = [_value(memory, each) for each in variables]
        if None in values:
            return None
        results = rule(by.tensor(), *[value.tensor() for value in values])
        for variable, result in zip(variables, results, strict=True):
            variable.storage.spilled = GpuArray(memory, result)
    return ()


def _combine(operation: Kernel) -> Kernel:
    return lambda memory, attrs, variable, x: _update(memory, [variable], x, lambda x, old: [operation(old, x)])


def _descend(memory: GpuMemory, attrs: Attrs, variable: VariableHandle, rate: GpuArray, grad: GpuArray) -> Any:
    return _update(memory, [variable], grad, lambda grad, value: [value - rate.tensor() * grad])


def _momentum(memory: GpuMemory, attrs: Attrs, *inputs: Any) -> Any:
    *variables, rate, grad, momentum = inputs

    def rule(grad: Tensor, value: Tensor, velocity: Tensor) -> list[Tensor]:
        velocity = velocity * momentum.tensor() + grad
        step = grad + momentum.tensor() * velocity if attrs["use_nesterov"] else velocity
        return [value - rate.tensor() * step, velocity]

    return _update(memory, variables, grad, rule)


def _adam(memory: GpuMemory, attrs: Attrs, *inputs: Any) -> Any:
    step, count = inputs[3], inputs[3].read() + 1
    rate, beta1, beta2, epsilon, decay = (float(each.load()) for each in inputs[4:-1])
    correction = (1 - beta2 ** int(count)) ** 0.5

    def rule(grad: Tensor, value: Tensor, m: Tensor, v: Tensor) -> list[Tensor]:
        grad = grad.to(m.dtype)
        m = (m * beta1).add_(grad, alpha=1 - beta1)
        v = (v * beta2).addcmul_(grad, grad, value=1 - beta2)
        change = (m * (rate * correction / (1 - beta1 ** int(count)))).div_(v.sqrt().add_(epsilon * correction))
        if decay:
            change.add_(value, alpha=rate * decay)
        return [value - change.to(value.dtype), m, v]

    if (done := _update(memory, inputs[:3], inputs[-1], rule)) is not None:
        step.assign(np.asarray(count))
    return done


# Each takes the GPU's memory, the attrs, and then handles and `GpuArray`s. None leaves the case to the host.
VARIABLE_KERNELS: dict[str, Kernel] = {
    "ReadVariableOp": _read,
    "ResourceGather": _gather,
    "AssignVariableOp": _assign,
    "AssignAddVariableOp": _combine(torch.add),
    "AssignSubVariableOp": _combine(torch.sub),
    "ResourceApplyGradientDescent": _descend,
    "ResourceApplyMomentum": _momentum,
    "_ApplyAdam": _adam,
}
