"""Variables whose values stay on a GPU.

Such a value stands in its `Storage` as a spilled one does. So checkpoints, and the ops that have no kernel here, bring
it to the host by themselves. An update is in place while nothing else can see the value. It is tried again if the GPU
is full, so it allocates all that it needs before its first write.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagerly_core import dtypes
from eagerly_core.specs import Spec
from eagerly_core.torch_engine.gpu_array import GpuArray, GpuMemory, is_sole
from eagerly_core.torch_engine.gpu_indexing import checked, take
from eagerly_core.torch_engine.table import Attrs, array_kernel
from eagerly_core.torch_engine.tensors import Tensor
from eagerly_core.variables import VariableHandle

_fused_adam = torch.ops.aten._fused_adamw_


def value_of(memory: GpuMemory, variable: VariableHandle) -> GpuArray | None:
    """None if it has no value of the declared kind. Call it with the lock held."""
    storage = variable.storage
    value: Any = storage.spilled
    if type(value) is not GpuArray or value.memory is not memory:
        if (array := storage.bring_back()) is None or Spec(array.dtype, array.shape) != variable.held:
            return None
        value = storage.spilled = GpuArray(memory, None, array)
        storage.array = None
    return value if Spec(value.dtype, value.shape) == variable.held else None


def _writable(variable: VariableHandle) -> Tensor:
    values: list[Any] = [variable.storage.spilled]
    return values[0].tensor() if is_sole(values) else values[0].tensor().clone(memory_format=torch.contiguous_format)


def _update(memory: GpuMemory, variables: Sequence[VariableHandle], write: Callable[..., object]) -> tuple[()] | None:
    """Lets `write` change the variables' tensors."""
    with contextlib.ExitStack() as stack:
        for storage in dict.fromkeys(each.storage for each in variables):
            stack.enter_context(storage.lock)
        if any(value_of(memory, each) is None for each in variables):
            return None
        write(*(tensors := list(map(_writable, variables))))
        for variable, tensor in zip(variables, tensors, strict=True):
            variable.storage.spilled = GpuArray(memory, tensor)
    return ()


def _fits(operand: GpuArray, *variables: VariableHandle) -> bool:
    return all(each.held == Spec(operand.dtype, operand.shape) for each in variables)


@array_kernel("ReadVariableOp")
def _read(memory: GpuMemory, attrs: Attrs, variable: VariableHandle) -> GpuArray | None:
    with variable.storage.lock:
        return value_of(memory, variable) if variable.held.dtype == attrs["dtype"] else None


@array_kernel("ResourceGather")
def _gather(memory: GpuMemory, attrs: Attrs, variable: VariableHandle, indices: GpuArray) -> Tensor:
    value = _read(memory, attrs, variable)
    return None if value is None else take(value.tensor(), checked(indices, value.shape[0]))


@array_kernel("AssignVariableOp")
def _assign(memory: GpuMemory, attrs: Attrs, variable: VariableHandle, value: GpuArray) -> tuple[()] | None:
    if not _fits(value, variable):
        return None
    variable.assign_elsewhere(value)
    return ()


def _add(sign: int, memory: GpuMemory, attrs: Attrs, variable: VariableHandle, x: GpuArray) -> Any:
    method = "add_" if sign > 0 else "sub_"
    return _update(memory, [variable], lambda old: getattr(old, method)(x.tensor())) if _fits(x, variable) else None


@array_kernel("ResourceApplyGradientDescent")
def _descend(memory: GpuMemory, attrs: Attrs, variable: VariableHandle, rate: GpuArray, grad: GpuArray) -> Any:
    if not _fits(grad, variable):
        return None
    return _update(memory, [variable], lambda value: value.addcmul_(grad.tensor(), rate.tensor(), value=-1))


@array_kernel("ResourceApplyMomentum")
def _momentum(memory: GpuMemory, attrs: Attrs, *inputs: Any) -> Any:
    if not _fits(inputs[3], *inputs[:2]) or inputs[2].shape or inputs[4].shape:
        return None
    rate, grad, momentum = (each.tensor() for each in inputs[2:])

    def write(value: Tensor, velocity: Tensor) -> None:
        ahead = grad.addcmul(grad.addcmul(velocity, momentum), momentum) if attrs["use_nesterov"] else velocity
        torch.addcmul(grad, velocity, momentum, out=velocity)
        value.addcmul_(ahead, rate, value=-1)

    return _update(memory, inputs[:2], write)


def _by_row(variable: VariableHandle, indices: GpuArray, terms: GpuArray) -> tuple[Tensor, Tensor] | None:
    """The rows, and for each the sum of all terms for that row. So a repeated row is written alike each time."""
    shape = variable.held.shape
    if not shape or shape[0] is None or terms.dtype not in dtypes.FLOAT:
        return None
    if Spec(terms.dtype, (*indices.shape, *shape[1:])) != variable.held._replace(shape=terms.shape):
        return None
    if (rows := checked(indices, shape[0])) is None:
        return None
    rows, wide = rows.long().reshape(-1).contiguous(), terms.tensor()
    wide = wide.to(torch.promote_types(wide.dtype, torch.float32)).reshape((len(rows), *shape[1:]))
    slots = torch.searchsorted(rows.sort().values, rows)
    return rows, torch.zeros_like(wide).index_add_(0, slots, wide).index_select(0, slots)


def _scatter(sign: int, memory: GpuMemory, attrs: Attrs, variable: VariableHandle, *inputs: GpuArray) -> Any:
    if (found := _by_row(variable, *inputs)) is None:
        return None
    rows, sums = found
    return _update(
        memory, [variable], lambda x: x.index_copy_(0, rows, x.index_select(0, rows).add(sums, alpha=sign).to(x.dtype))
    )


for _name, _sign in (("Add", 1), ("Sub", -1)):
    array_kernel(f"Assign{_name}VariableOp")(functools.partial(_add, _sign))
    array_kernel(f"ResourceScatter{_name}")(functools.partial(_scatter, _sign))


def _adam_formula(settings: Sequence[GpuArray], grad: Tensor, step: Tensor, *state: Tensor) -> list[Tensor]:
    """The new value and moments."""
    beta1, beta2, epsilon, decay = (float(each.load()) for each in settings[1:])
    (value, m, v), rate, count = state, settings[0].tensor(), step.double() + 1
    grad, correction = grad.to(m.dtype), (1 - beta2**count).sqrt()
    m = (m * beta1).add_(grad, alpha=1 - beta1)
    v = (v * beta2).addcmul_(grad, grad, value=1 - beta2)
    change = (m * (rate * correction / (1 - beta1**count))).div_(v.sqrt().add_(epsilon * correction))
    if decay:
        change.add_(value.to(m.dtype) * (rate * decay))
    return [value - change.to(value.dtype), m, v]


def _has_moments(variables: Sequence[VariableHandle]) -> bool:
    value, m, v, step = (each.held for each in variables)
    return value.shape == m.shape and m == v and step.shape == ()


@array_kernel("_ApplyAdam")
def _adam(memory: GpuMemory, attrs: Attrs, *inputs: Any) -> Any:
    """The count and the learning rate stay on the GPU, where a graph reads them afresh."""
    variables, settings, grad = inputs[:4], inputs[4:-1], inputs[-1]

    def write(value: Tensor, m: Tensor, v: Tensor, step: Tensor) -> None:
        if value.dtype is m.dtype is torch.float32:
            rate = settings[0].tensor().float() if settings[0].on_host is None else float(settings[0].load())
            # Left to choose, torch would wait for a rate that is a tensor, and make it a number.
            fused = _fused_adam.tensor_lr if torch.is_tensor(rate) else _fused_adam.default
            given = zip(("beta1", "beta2", "eps", "weight_decay"), settings[1:], strict=True)
            options = {name: float(each.load()) for name, each in given}
            tensors: Any = [value], [grad.tensor().contiguous()], [m], [v], [], [step + 1.0]
            fused(*tensors, lr=rate, **options, amsgrad=False, maximize=False)
        else:
            for old, new in zip((value, m, v), _adam_formula(settings, grad.tensor(), step, value, m, v), strict=True):
                old.copy_(new)
        step.add_(1)

    return _update(memory, variables, write) if _fits(grad, variables[0]) and _has_moments(variables) else None


@array_kernel("_ApplyAdamToRows")
def _adam_to_rows(memory: GpuMemory, attrs: Attrs, *inputs: Any) -> Any:
    if not _has_moments(inputs[:4]) or (found := _by_row(inputs[0], inputs[-1], inputs[-2])) is None:
        return None
    rows, sums = found

    def write(*tensors: Tensor) -> None:
        *state, step = tensors
        changed = _adam_formula(inputs[4:-2], sums, step, *(each.index_select(0, rows) for each in state))
        for whole, part in zip(state, changed, strict=True):
            whole.index_copy_(0, rows, part)
        step.add_(1)

    return _update(memory, inputs[:4], write)
