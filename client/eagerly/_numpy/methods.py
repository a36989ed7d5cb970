"""NumPy's everyday methods, for tensors and variables."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from eagerly import _math
from eagerly._tensor import Operand, ReadOnly, Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError

_LIKE_FUNCTIONS = (
    "all any argmax argmin argpartition argsort choose clip conjugate copy cumprod cumsum diagonal dot max mean min "
    "nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Operand, *args: Any, **keywords: Any) -> Any:
        return function(self, *args, **keywords)

    method.__name__, method.__doc__ = function.__name__, f"`np.{function.__name__}` of this tensor."
    return method


def astype(self: Operand, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Tensor:
    """A tensor has no order in memory, so `order` changes nothing."""
    if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
        raise TypeError(f"astype: cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
    return _math.astype(self, dtype, copy=copy)


def flatten(self: Operand, order: Any = "C") -> Any:
    return np.reshape(self, -1, order, copy=True)


def reshape(self: Operand, *shape: Any, order: Any = "C") -> Any:
    sizes = shape[0] if len(shape) == 1 else shape
    return _math.reshape(self, sizes) if order == "C" else np.reshape(self, sizes, order)


def transpose(self: Operand, *axes: Any) -> Any:
    return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def sort(self: Any, axis: int = -1, kind: str | None = None) -> None:
    """In place, as NumPy's method is."""
    self[...] = _math.sort(self, axis=axis)


def partition(self: Any, kth: Any, axis: int = -1) -> None:
    """In place, as NumPy's method is."""
    self[...] = np.partition(self, kth, axis)


def compress(self: Any, condition: Any, axis: int | None = None) -> Any:
    return np.compress(condition, self, axis)


class Flat:
    """`x.flat`: the elements in row-major order, to read and to write."""

    def __init__(self, base: Any) -> None:
        self._base = base

    def __len__(self) -> int:
        return len(np.ravel(self._base))

    def __iter__(self) -> Iterator[Any]:
        return iter(np.ravel(self._base))

    def __getitem__(self, key: Any) -> Any:
        return np.ravel(self._base)[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        line = flatten(self._base)
        line[key] = np.ravel(value) if np.ndim(value) > 1 else value
        self._base[...] = line.reshape(self._base.shape)


def fill(self: Any, value: Any) -> None:
    self[...] = value


def tolist(self: Operand) -> Any:
    """Waits for the elements, and gives them as nested lists."""
    return self.numpy().tolist()


def tobytes(self: Operand, order: Any = "C") -> bytes:
    """Waits for the elements. A tensor has no order in memory, so only "F" differs from "C"."""
    if self.dtype == dtypes.string:
        raise InvalidArgumentError("tobytes: strings have no fixed size; encode the items of tolist()")
    return self.numpy().tobytes("F" if order == "F" else "C")


def view(self: Any, dtype: Any = None) -> Any:
    """The same bytes as another dtype, which is read-only. If its size differs, so does the last axis."""
    source, target = self.dtype, self.dtype if dtype is None else dtypes.as_dtype(dtype)
    if target == source:
        return self[...]
    if dtypes.string in (source, target):
        raise InvalidArgumentError("view: strings have no fixed size")
    x, plain = _math.astype(self, _number_for(source)), _number_for(target)
    if plain.itemsize != source.itemsize:
        if not self.shape or None in self.shape or self.shape[-1] * source.itemsize % plain.itemsize:
            raise InvalidArgumentError(f"view: the last axis of {self._spec} makes no whole number of {target}")
        shape = (*self.shape[:-1], self.shape[-1] * source.itemsize // plain.itemsize)
        if plain.itemsize > source.itemsize:
            x = _math.reshape(x, (*shape, plain.itemsize // source.itemsize))
        x = _math.reshape(raw_ops.Bitcast(x, type=plain), shape)
    else:
        x = raw_ops.Bitcast(x, type=plain)
    return ReadOnly(_math.astype(x, target)._value)


def _number_for(dtype: dtypes.DType) -> dtypes.DType:
    """A numeric dtype to which a cast keeps the bytes."""
    return dtypes.uint8 if dtype == dtypes.bool_ else dtypes.int64 if dtype in dtypes.TIME else dtype


_OWN = (astype, compress, fill, flatten, partition, reshape, sort, tobytes, tolist, transpose, view)
METHODS: dict[str, Any] = {
    **{name: _method(getattr(np, name)) for name in _LIKE_FUNCTIONS.split()},
    **{method.__name__: method for method in _OWN},
    "__divmod__": _method(np.divmod),
    "conj": _method(np.conj),
    "flat": property(Flat),
    "itemsize": property(lambda self: self.dtype.itemsize),
    "real": property(np.real),
    "imag": property(np.imag),
    "nbytes": property(lambda self: self._spec.nbytes),
}
