"""Discrete Fourier transforms, with the meaning of NumPy's fftn, ifftn, rfftn and irfftn.

Each is linear, so the transform and its adjoint are each other's gradients.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.axes import letters
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.floats import noise, rechecked
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.specs import Shape, Spec, normalize_axis

_TYPES = "{float32, float64, complex}"
_ATTRS = (
    "kind: {'fftn', 'ifftn', 'rfftn', 'irfftn'}; axes: list(int); lengths: list(int) = []; "
    f"norm: {{'backward', 'ortho', 'forward'}} = 'backward'; T: {_TYPES}; Tout: {_TYPES}"
)
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def output_dtype(kind: str, dtype: DType) -> DType:
    allowed = {dtypes.float32, dtypes.float64} if kind == "rfftn" else dtypes.COMPLEX
    if dtype not in allowed:
        raise InvalidArgumentError(f"the input must be one of {dtypes.names(frozenset(allowed))}, not {dtype}")
    return np.finfo(dtype).dtype if kind == "irfftn" else np.result_type(dtype, dtypes.complex64)


def signal_lengths(shape: Sequence[Any], kind: str, axes: Sequence[int], lengths: Sequence[int]) -> list[Any]:
    """The signal's length along each axis. A stated length of -1 is the input's own."""
    if len({normalize_axis(axis, len(shape)) for axis in axes}) < max(len(axes), 1):
        raise InvalidArgumentError(f"the axes must be one or more, all different, not {list(axes)}")
    if lengths and len(lengths) != len(axes):
        raise InvalidArgumentError(f"the axes {list(axes)} need a length each, not {list(lengths)}")
    found = [shape[axis] if n == -1 else n for axis, n in zip(axes, lengths or [-1] * len(axes), strict=True)]
    if kind == "irfftn" and not lengths and found[-1] is not None:
        found[-1] = 2 * (found[-1] - 1)
    if any(n is not None and n < 1 for n in found):
        raise InvalidArgumentError(f"a transform needs at least one point along each axis, not {found}")
    return found


def _shape(x: Spec, *, kind: str, axes: Sequence[int], lengths: Sequence[int], Tout: DType) -> Shape:
    if Tout != output_dtype(kind, x.dtype):
        raise InvalidArgumentError(f"Tout must be {output_dtype(kind, x.dtype)}")
    if x.shape is None:
        return None
    shape = list(x.shape)
    for axis, length in zip(axes, signal_lengths(x.shape, kind, axes, lengths), strict=True):
        halved = kind == "rfftn" and axis == axes[-1] and length is not None
        shape[axis] = length // 2 + 1 if halved else length
    return tuple(shape)


def _scratch(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
    """About four copies in double precision. A length with a large prime factor is padded, and needs far more."""
    padded = 0
    for length in (side or 1 for side in inputs[0].shape or ()):
        rest = length
        for prime in (2, 3, 5, 7, 11, 13):
            while rest % prime == 0:
                rest //= prime
        padded = max(padded, length * (rest * rest > length))
    return 32 * max(spec.size or 0 for spec in (*inputs, *outputs)) + 128 * padded


def _samples(adjoint: bool) -> list[Sample]:
    """Each transform of three values with the length 4, as a product with a matrix."""
    waves = np.exp(-0.5j * np.pi * np.outer(np.arange(4), np.arange(3)))
    inverse = waves.conj() / 4
    samples = []
    for kind, matrix in {"fftn": waves, "ifftn": inverse, "rfftn": waves[:3], "irfftn": inverse * [1, 2, 1]}.items():
        x, dy = noise(3, imaginary=kind != "rfftn"), noise(len(matrix), seed=1, imaginary=kind != "irfftn")
        inputs, exact, like = ((dy, x), matrix.conj().T @ dy, x) if adjoint else ((x,), matrix @ x, dy)
        expect = exact if like.dtype.kind == "c" else exact.real
        samples.append(Sample(*inputs, expect=expect, kind=kind, axes=(0,), lengths=(4,), Tout=dy.dtype))
    return samples


def _untransformed(inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> str:
    return letters(inputs[0].rank, attrs["axes"])


@op(
    "_Fourier",
    "input: T -> output: Tout",
    _ATTRS,
    axes=_untransformed,
    shape=_shape,
    scratch=_scratch,
    samples=lambda: _samples(adjoint=False),
)
@rechecked
def fourier(x: Array, *, kind: str, axes: Sequence[int], lengths: Sequence[int], norm: str) -> Any:
    return getattr(np.fft, kind)(x, signal_lengths(x.shape, kind, axes, lengths), axes, norm)


@fourier.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [f._FourierAdjoint(dy, node.inputs[0], **node.attrs)]


@op(
    "_FourierAdjoint",
    "gradient: Tout, input: T -> output: T",
    _ATTRS,
    axes=_untransformed,
    shape=lambda dy, x: x.shape,
    scratch=_scratch,
    samples=lambda: _samples(adjoint=True),
)
@rechecked
def fourier_adjoint(dy: Array, x: Array, *, kind: str, axes: Sequence[int], lengths: Sequence[int], norm: str) -> Array:
    found = signal_lengths(x.shape, kind, axes, lengths)
    opposite = {"fftn": "ifftn", "ifftn": "fftn", "rfftn": "ifftn", "irfftn": "rfftn"}[kind]
    back = getattr(np.fft, opposite)(dy, found, axes, OPPOSITE_NORM[norm])
    if kind == "irfftn":
        # All frequencies but zero and the Nyquist frequency also stood for their mirror images.
        np.moveaxis(back, axes[-1], 0)[1 : (found[-1] + 1) // 2] *= 2
    dx = np.zeros(x.shape, x.dtype)
    shared = tuple(slice(min(sizes)) for sizes in zip(x.shape, back.shape, strict=True))
    dx[shared] = (back.real if kind == "rfftn" else back)[shared]
    return dx


@fourier_adjoint.gradient
def _(f: OpBuilder, node: Node, dx: Any) -> list[Any]:
    return [f._Fourier(dx, **node.attrs), None]
