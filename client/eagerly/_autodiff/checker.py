"""Checking gradients against finite differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eagerly._autodiff.tape import GradientTape
from eagerly._autodiff.transforms import chosen_positions, or_zeros
from eagerly._runtime import nests
from eagerly._runtime.backend import Device
from eagerly._tensor import Operand, Tensor, from_host
from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError

_RELATIVE_STEP = 1e-4

# From flat tensors to flat floating-point tensors.
_Flat: TypeAlias = Callable[[Sequence[Tensor]], list[Any]]


class _Input(NamedTuple):
    name: str
    array: Array
    device: Device | None


def check_gradients(
    f: Callable[..., Any],
    args: Sequence[Any],
    *,
    argnums: int | Sequence[int] | None = None,
    order: int = 1,
    rtol: float = 1e-3,
    atol: float = 1e-6,
) -> list[Array]:
    """Raises AssertionError unless the gradients of `f(*args)` match central differences, taken in float64.

    It checks the arguments at `argnums`, by default all the floating-point ones, and derivatives up to `order`.
    It returns the numerical gradient of the sum of the results, for each argument checked. `f` is called
    twice for each element, so keep the arguments small.

    The step is 1e-4 * max(|x|, 1). Besides the sum of the results it tries a random weighting of them, which catches
    mistakes that a sum hides.
    """
    if not isinstance(args, list | tuple):
        raise InvalidArgumentError(f"args is a list or tuple of f's arguments, not a {type(args).__name__}")
    if not isinstance(order, int) or order < 1:
        raise InvalidArgumentError(f"order must be at least 1, not {order!r:.80}")
    chosen: dict[int, _Input] = {}
    for position in range(len(args)) if argnums is None else chosen_positions(argnums, len(args)):
        arg = args[position]
        if (array := _widened(arg)) is not None:
            chosen[position] = _Input(f"argument {position}", array, arg.device if isinstance(arg, Operand) else None)
        elif argnums is not None:
            raise InvalidArgumentError(f"argument {position} is not floating-point, so it has no gradient to check")
    if not chosen:
        raise InvalidArgumentError("there is no floating-point argument to check")

    def flat(tensors: Sequence[Tensor]) -> list[Any]:
        given = dict(zip(chosen, tensors, strict=True))
        returned = nests.flatten(f(*(given.get(position, arg) for position, arg in enumerate(args))))
        results = [each for each in returned if isinstance(each, Operand) and each.dtype in dtypes.INEXACT]
        if not results:
            raise InvalidArgumentError("f returned no floating-point tensor")
        return results

    function: _Flat = flat
    inputs = list(chosen.values())
    numerical: list[Array] = []
    for level in range(1, order + 1):
        of_sum, weights = _check(function, inputs, f"derivative {level}", rtol, atol)
        numerical = numerical or of_sum
        # The next order's function is this one's backward pass, with the output gradients as further inputs.
        function = _backward(function, len(inputs))
        inputs = inputs + [_Input("an output gradient", weight, None) for weight in weights]
    return numerical


def _widened(arg: Any) -> Array | None:
    array = np.asarray(arg)
    if array.dtype not in dtypes.INEXACT:
        return None
    return array.astype(dtypes.complex128 if array.dtype in dtypes.COMPLEX else dtypes.float64)


def _backward(function: _Flat, count: int) -> _Flat:
    def gradients(tensors: Sequence[Tensor]) -> list[Any]:
        inputs = list(tensors[:count])
        with GradientTape() as tape:
            tape.watch(inputs)
            results = function(inputs)
        return or_zeros(tape.gradient(results, inputs, list(tensors[count:])), inputs)

    return gradients


def _check(
    function: _Flat, inputs: list[_Input], what: str, rtol: float, atol: float
) -> tuple[list[Array], list[Array]]:
    """Returns the numerical gradients of the results' sum, and the random weights that it also tried."""
    tensors = [from_host(each.array, each.device) for each in inputs]
    results = [np.asarray(result) for result in function(tensors)]
    # A plain sum hides mistakes: a softmax's is constant, and a transposed gradient of ones is still ones.
    random = np.random.default_rng(0)
    weightings = [[np.ones_like(result) for result in results], [_random_like(result, random) for result in results]]
    numerical = [_differences(function, tensors, position, each, weightings) for position, each in enumerate(inputs)]
    for which, weights in enumerate(weightings):
        computed = _backward(function, len(tensors))([*tensors, *map(from_host, weights)])
        for each, found, expected in zip(inputs, map(np.asarray, computed), numerical, strict=True):
            _compare(found, expected[which], f"{what}, for {each.name},", rtol, atol)
    return [each[0] for each in numerical], weightings[1]


def _random_like(array: Array, random: np.random.Generator) -> Array:
    real, imaginary = random.uniform(0.5, 1.5, (2, *array.shape))
    return np.asarray(real + 1j * imaginary if array.dtype in dtypes.COMPLEX else real).astype(array.dtype)


def _differences(
    function: _Flat, tensors: list[Tensor], position: int, varied: _Input, weightings: list[list[Array]]
) -> list[Array]:
    """For each weighting, the gradient of the weighted sum. A complex one is d/dreal + i d/dimaginary."""

    def evaluate(index: tuple[int, ...], offset: complex) -> Iterator[Array]:
        moved = varied.array.copy()
        moved[index] += offset
        return map(
            np.asarray, function([*tensors[:position], from_host(moved, varied.device), *tensors[position + 1 :]])
        )

    gradients = [np.zeros_like(varied.array) for _ in weightings]
    for index in np.ndindex(varied.array.shape):
        step = _RELATIVE_STEP * max(float(np.abs(varied.array[index])), 1)
        for unit in (1, 1j) if varied.array.dtype in dtypes.COMPLEX else (1,):
            changes = list(map(np.subtract, evaluate(index, unit * step), evaluate(index, -unit * step)))
            for gradient, weights in zip(gradients, weightings, strict=True):
                gradient[index] += unit * sum(map(np.vdot, weights, changes)).real / (2 * step)
    return gradients


def _compare(found: Array, expected: Array, what: str, rtol: float, atol: float) -> None:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        raise AssertionError(
            f"{what} is {found.dtype}{list(found.shape)}, but must be {expected.dtype}{list(expected.shape)}"
        )
    wrong = np.argwhere(~np.isclose(found, expected, rtol, atol))
    if len(wrong):
        index = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what} is {found[index]:.6g} at {list(index)}, but finite differences give {expected[index]:.6g} "
            f"({len(wrong)} of {found.size} elements differ)"
        )
