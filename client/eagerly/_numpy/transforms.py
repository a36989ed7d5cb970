"""`np.fft`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import fft
from eagerly._numpy.table import FUNCTIONS, averaged


def _transform(ours: Any, a: Any, norm: str | None, **options: Any) -> Any:
    """The transform of a weak tensor is weak too."""
    result = ours(x := averaged(a), norm=norm or "backward", **options)
    result._value.weak = x._value.weak
    return result


def _one_axis(ours: Any) -> Callable[..., Any]:
    return lambda a, n=None, axis=-1, norm=None: _transform(ours, a, norm, n=n, axis=axis)


def _many_axes(ours: Any, default: Any) -> Callable[..., Any]:
    return lambda a, s=None, axes=default, norm=None: _transform(ours, a, norm, s=s, axes=axes)


for _name in ("fft", "ifft", "rfft", "irfft"):
    FUNCTIONS[getattr(np.fft, f"{_name}2")] = _many_axes(getattr(fft, f"{_name}n"), (-2, -1))
    FUNCTIONS[getattr(np.fft, f"{_name}n")] = _many_axes(getattr(fft, f"{_name}n"), None)
for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    FUNCTIONS[getattr(np.fft, _name)] = _one_axis(getattr(fft, _name))
FUNCTIONS[np.fft.fftshift] = lambda x, axes=None: fft.fftshift(x, axes=axes)
FUNCTIONS[np.fft.ifftshift] = lambda x, axes=None: fft.ifftshift(x, axes=axes)
