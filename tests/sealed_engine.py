"""A worker's plugin: an engine whose arrays NumPy cannot read, so that any code which looks inside one fails."""

import numpy as np

from eagerly_core.engines import ENGINES, Engine


class Sealed:
    __slots__ = ("_content", "dtype", "shape")

    def __init__(self, array):
        assert isinstance(array, np.ndarray | np.generic), array
        self._content, self.dtype, self.shape = array, array.dtype, array.shape

    def __array__(self, *args, **keywords):
        raise AssertionError("NumPy was given an engine's array")

    __bool__ = __array__


class SealedEngine(Engine):
    def from_host(self, array):
        return Sealed(array)

    def to_host(self, array):
        return array._content


ENGINES["sealed"] = SealedEngine
