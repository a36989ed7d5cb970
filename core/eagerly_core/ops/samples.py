"""Arrays for the samples of ops. They are float64, so that finite differences can check gradients on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array


def floats(*shape: int, low: float = -2.0, high: float = 2.0, seed: int = 0) -> Array:
    """Distinct values strictly between `low` and `high`, in no order, and none at a round number."""
    steps = np.arange(1, math.prod(shape) + 1) * (math.sqrt(5) - 1) / 2 + seed * math.sqrt(2)
    return np.asarray(low + (high - low) * (0.05 + 0.9 * (steps % 1))).reshape(shape)


def positives(*shape: int, seed: int = 0) -> Array:
    return floats(*shape, low=0.5, high=2.5, seed=seed)


def complexes(*shape: int, seed: int = 0) -> Array:
    return np.asarray(floats(*shape, seed=seed) + 1j * floats(*shape, seed=seed + 1))


def ints(*shape: int, low: int = -5, high: int = 6, seed: int = 0) -> Array:
    return np.asarray(np.floor(floats(*shape, low=low, high=high, seed=seed)), np.int32)


def bools(*shape: int, seed: int = 0) -> Array:
    return np.asarray(floats(*shape, seed=seed) > 0)


def each(function: Callable[..., Any]) -> Callable[..., Array]:
    """An `expect` that applies a function of Python scalars to every element of the broadcast inputs."""
    return lambda *inputs: np.array(np.asarray(np.frompyfunc(function, len(inputs), 1)(*inputs)).tolist())


def slopes(function: Callable[..., Any], inputs: Sequence[Array], dy: Array) -> list[Array]:
    """The gradient for each input of `function`'s first result, by imaginary steps, which lose no digits."""
    found = [np.empty(x.shape) for x in inputs]
    for at, slope in enumerate(found):
        for index in np.ndindex(slope.shape):
            moved = [x.astype(complex) for x in inputs]
            moved[at][index] += 1e-20j
            slope[index] = (function(*moved)[0] * dy).sum().imag / 1e-20
    return found
