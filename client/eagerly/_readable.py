"""What Python can learn of a tensor or a variable: its spec at once, and its elements by waiting."""

from collections.abc import Generator
from typing import Any

import numpy as np

from eagerly._operands import HasValue
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.scope import SCOPE
from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError

_DLPACK_CPU = (1, 0)


class Readable(HasValue):
    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def shape(self) -> Any:
        """A tuple of sizes. It never waits: a size that is not yet known is None, and so is an unknown rank."""
        return self._spec.shape

    @property
    def ndim(self) -> Any:
        return self._spec.rank

    @property
    def size(self) -> Any:
        return self._spec.size

    @property
    def device(self) -> Device:
        return self._value.backend.device

    def numpy(self) -> Array:
        """Waits for the value, and returns it as a read-only array."""
        value = _readable(self._value)
        return _fetched(value, value.backend.download(value))

    def item(self, *position: Any) -> Any:
        """Waits for the only element, or for the one at a flat position or an index, and gives a Python scalar."""
        if position:
            return self._element(position[0] if len(position) == 1 and type(position[0]) is tuple else position).item()
        value = _readable(self._value)
        array = value.backend.download(value)
        if array.size != 1:
            raise InvalidArgumentError(f"item() needs exactly one element, but the shape is {list(array.shape)}")
        return (dtypes.for_users(array) if array.dtype.hasobject else array).item()

    def _element(self, position: tuple[Any, ...]) -> "Readable":
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, Array]:
        value = _readable(self._value)
        return _fetched(value, (yield from value.backend.download_async(value).__await__()))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.dtype == dtypes.bool_ and dtype is not None and np.dtype(dtype) == np.intp:
            # This is how pandas reads `iloc[mask]`, and it would pick rows 0 and 1.
            raise TypeError("a bool tensor cannot stand for positions or ints; pass its numpy(), or use astype")
        # Where we give a scalar tensor NumPy gives a number, and an array that is made from a number can be written to.
        return np.array(self._constant().numpy(), dtype, copy=True if copy is None and self.shape == () else copy)

    def _constant(self) -> "Readable":
        """The value as of now, for a conversion that other code may make unasked, as `math.sin(x)` does."""
        held = _Held()
        held._value = self._value
        if is_recorded(held._value):
            raise FailedPreconditionError(
                "a tape is recording this tensor, and its gradient would be lost in a float or a NumPy array; use "
                "eagerly's functions, or take its item() or numpy() to treat it as a constant"
            )
        return held

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Waits for the value, and gives a copy unless `copy` is False: PyTorch ignores the read-only flag."""
        copy = True if copy is None else copy
        return self.numpy().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return _DLPACK_CPU

    def __bool__(self) -> bool:
        if self.size not in (1, None):
            raise InvalidArgumentError(f"only one element has a truth value, not {self._spec}; use any or all")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self._constant().item())

    def __complex__(self) -> complex:
        return complex(self._constant().item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._constant().item(), digits)

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGER or self.shape not in ((), None):
            raise TypeError(f"only an integer scalar can be an index, not {self._spec}")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)


class _Held(Readable):
    __slots__ = ("_value",)


def is_recorded(value: Value) -> bool:
    """Whether a tape would follow the gradient of what is made from this value."""
    scope = SCOPE.get()
    return not value.backend.symbolic and any(each.watches(value) for each in scope.recorders)


def _readable(value: Value) -> Value:
    if value.spec.dtype is dtypes.resource:
        raise InvalidArgumentError("a resource handle has no elements; read the variable instead")
    return value


def _fetched(value: Value, array: Array) -> Array:
    if value.spec.shape != array.shape:
        value.spec = value.spec._replace(shape=array.shape)
    if array.dtype.hasobject:
        array = dtypes.for_users(array)
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array
