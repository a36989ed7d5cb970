"""Optimizer steps as single ops, so that a step on one variable is made or skipped as a whole."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.engines.tiles import TILE_BYTES, contiguous, tiles_of
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.indexing.gather import add_at
from eagerly_core.library.state.variable_ops import checked_rows
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.registry import op
from eagerly_core.ops.room import in_parallel, room
from eagerly_core.specs import Spec, spec_of
from eagerly_core.variables import VariableHandle


def _check_gradient(variable: VariableHandle, gradient: Spec) -> None:
    held = variable.extract(spec_of)
    if gradient != held:
        raise InvalidArgumentError(f"the gradient is {gradient}, but {variable} holds {held}")


@op(
    "ResourceApplyGradientDescent",
    "var: resource, alpha: T, delta: T ->",
    "T: {inexact}; use_locking: bool = False",
    axes=ELEMENTWISE,
    shape=None,
    scratch=scratch.copies(1, of=slice(2, 3)),
    writes=True,
    differentiable=False,
)
def apply_gradient_descent(var: VariableHandle, alpha: Any, delta: Any) -> tuple[()]:
    var.combine(np.subtract, alpha * delta)
    return ()


@op(
    "ResourceApplyMomentum",
    "var: resource, accum: resource, lr: T, grad: T, momentum: T ->",
    "T: {inexact}; use_locking: bool = False; use_nesterov: bool = False",
    axes=ELEMENTWISE,
    shape=None,
    scratch=scratch.copies(3, of=slice(3, 4)),
    writes=True,
    differentiable=False,
)
def apply_momentum(
    var: VariableHandle, accum: VariableHandle, lr: Any, grad: Any, momentum: Any, *, use_nesterov: bool
) -> tuple[()]:
    _check_gradient(var, spec_of(grad))
    velocity = accum.read() * momentum + grad
    accum.assign(velocity)
    var.combine(np.subtract, lr * (grad + momentum * velocity if use_nesterov else velocity))
    return ()


def _adam(value: Array, m: Array, v: Array, count: int, grad: Array, settings: list[Any]) -> Any:
    """Updates the moments, in whose dtype the arithmetic is done, and gives what to subtract from `value`."""
    rate, beta1, beta2, epsilon, weight_decay = map(float, settings)
    grad, correction = grad.astype(m.dtype, copy=False), (1 - beta2**count) ** 0.5
    m *= beta1
    m += (1 - beta1) * grad
    v *= beta2
    v += (1 - beta2) * np.square(grad)
    change = m * (rate * correction / (1 - beta1**count))
    change /= np.sqrt(v) + epsilon * correction
    if weight_decay:
        change += rate * weight_decay * value.astype(m.dtype, copy=False)
    return change.astype(value.dtype, copy=False)


def adam_in_tiles(value: Array, m: Array, v: Array, count: int, grad: Array, settings: list[Any]) -> None:
    def work(tiles: Iterable[tuple[slice, ...]]) -> None:
        for tile in tiles:
            key: Any = (*tile, ...)
            value[key] -= _adam(value[key], m[key], v[key], count, grad[key], settings)

    in_parallel(work, list(tiles_of(grad.shape, (), TILE_BYTES // m.itemsize)))


_ADAM_INPUTS = "var: resource, m: resource, v: resource, step: resource, settings: Tsettings, grad: T"
_ADAM_ATTRS = "T: {float}; Tsettings: list(type)"


@op(
    "_ApplyAdam",
    f"{_ADAM_INPUTS} ->",
    _ADAM_ATTRS,
    axes=ELEMENTWISE,
    shape=None,
    writes=True,
    differentiable=False,
)
def apply_adam(
    var: VariableHandle, m: VariableHandle, v: VariableHandle, step: VariableHandle, settings: list[Any], grad: Any
) -> tuple[()]:
    """`settings` are the learning rate, both betas, epsilon and the weight decay."""
    return adam_step(adam_in_tiles, var, m, v, step, settings, grad)


def adam_step(
    in_place: Callable[..., None],
    var: VariableHandle,
    m: VariableHandle,
    v: VariableHandle,
    step: VariableHandle,
    settings: list[Any],
    grad: Any,
) -> tuple[()]:
    """An engine may bring its own `in_place`, which does what `adam_in_tiles` does."""
    _check_gradient(var, spec_of(grad))
    count = step.read() + 1
    if any(type(each) is not VariableHandle for each in (var, m, v)):  # A stand-in takes its writes one by one.
        with room(5 * grad.size * m.held.dtype.itemsize):
            first, second = np.array(m.read()), np.array(v.read())
            var.combine(np.subtract, _adam(var.read(), first, second, int(count), grad, settings))
        m.assign(first)
        v.assign(second)
    else:
        with room(0 if grad.flags.c_contiguous else grad.nbytes):
            grad = contiguous(grad)

        def write(value: Array, first: Array, second: Array) -> None:
            in_place(value, first, second, int(count), grad, settings)

        # Nothing is written until all three may be.
        var.update(lambda value: m.update(lambda first: v.update(lambda second: write(value, first, second))))
    step.assign(count)
    return ()


@op(
    "_ApplyAdamToRows",
    f"{_ADAM_INPUTS}, indices: Tindices ->",
    f"{_ADAM_ATTRS}; Tindices: {{integer}}",
    axes=lambda inputs, _: f"_...,_...,_...,{',' * (len(inputs) - 5)}_...->",
    shape=None,
    writes=True,
    differentiable=False,
)
def apply_adam_to_rows(
    var: VariableHandle,
    m: VariableHandle,
    v: VariableHandle,
    step: VariableHandle,
    settings: list[Any],
    grad: Any,
    indices: Any,
) -> tuple[()]:
    """The same for a sparse gradient. Other rows, and their moments, stay as they are."""
    rows, positions = np.unique(var.extract(lambda array: checked_rows(array, indices)), return_inverse=True)
    value, first, second = (handle.extract(lambda array: array[rows]) for handle in (var, m, v))
    summed = add_at(np.zeros_like(first), (positions,), grad.astype(first.dtype, copy=False))
    count = step.read() + 1
    change = _adam(value, first, second, int(count), summed, settings)
    var.update(lambda array: array.__setitem__(rows, array[rows] - change))
    m.update(lambda array: array.__setitem__(rows, first))
    v.update(lambda array: array.__setitem__(rows, second))
    step.assign(count)
    return ()
