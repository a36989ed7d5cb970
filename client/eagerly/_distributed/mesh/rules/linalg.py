"""Factorizations of a tall matrix, by way of a QR of each member's rows, and Fourier transforms across members."""

import math
from typing import Any

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.call import Call, rule
from eagerly._distributed.mesh.pieces import Pieces
from eagerly._runtime.composite import Split
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.library.linalg.fourier import OPPOSITE_NORM, output_dtype, signal_lengths
from eagerly_core.ops.floats import DOUBLE
from eagerly_core.ops.gradient_tools import cast, conj


def _is_tall(call: Call, x: Tensor) -> bool:
    """From this ratio on, LAPACK too begins an SVD with a QR, so that the vectors get the same signs."""
    return x.ndim == 2 and call.mesh.split_of(x) is not None and 0 < 2 * x.shape[1] <= x.shape[0]


def _tall_qr(mesh: Pieces, x: Tensor) -> tuple[Tensor, Tensor]:
    """The first rows go into the second QR as they are. They decide the signs, which then equal one device's."""
    x, split = mesh.split_along(x, 0)
    width = x.shape[1]
    factors = mesh.each(lambda _, part: raw_ops.Qr(part), x[width:])
    small = mesh.joined([r for _, r in factors], 0)
    mixing, r = raw_ops.Qr(raw_ops.ConcatV2([mesh.laid_out(each, None) for each in (x[:width], small)], 0))
    tops = mesh.laid_out(mixing[:width], Split(0, splits.clipped(split.bounds, 0, width)))

    def own_rows(rank: int, top: Tensor, mix: Tensor) -> Any:
        rows = raw_ops.MatMul(factors[rank][0], mix)
        return raw_ops.ConcatV2([top, rows], 0) if top.size else rows

    return mesh.joined(mesh.each(own_rows, tops, mesh.laid_out(mixing[width:], mesh.split_of(small))), 0), r


def _adjoint(x: Tensor) -> Any:
    return conj(raw_ops, raw_ops.Transpose(x, (1, 0)))


@rule("Qr")
def _(call: Call, x: Tensor) -> Any:
    return _tall_qr(call.mesh, x) if _is_tall(call, x) and not call.attrs["full_matrices"] else None


@rule("Svd")
def _(call: Call, x: Tensor) -> Any:
    has_vectors = call.attrs["compute_uv"]
    if x.ndim != 2 or (has_vectors and call.attrs["full_matrices"]):
        return None
    is_wide = x.shape[0] < x.shape[1]
    if not _is_tall(call, tall := _adjoint(x) if is_wide else x):
        return None
    q, r = _tall_qr(call.mesh, tall)
    s, u, v = call.again(call.mesh.laid_out(_adjoint(r) if is_wide else r, None))
    return [s, u, v] if not has_vectors else [s, u, q @ v] if is_wide else [s, q @ u, v]


@rule("_LeastSquares", "_PseudoInverse", "_MatrixRank")
def _(call: Call, x: Tensor, *others: Tensor) -> Any:
    *rhs, rtol = others
    if not _is_tall(call, x) or any(each.ndim != 2 for each in rhs):
        return None
    # As on one device, it is done in double precision, and the default tolerance grows with the rows.
    rtol = raw_ops.SelectV2(rtol < 0, len(x) * float(np.finfo(x.dtype).eps), rtol)
    wide = DOUBLE.get(x.dtype, x.dtype)
    q, r = _tall_qr(call.mesh, cast(raw_ops, x, wide))
    projected = [_adjoint(q) @ cast(raw_ops, each, wide) for each in rhs]
    found = call.again(*(call.mesh.laid_out(each, None) for each in (r, *projected)), rtol)
    results = found if rhs else [found @ _adjoint(q) if found.ndim else found]
    return [cast(raw_ops, result, spec.dtype) for result, spec in zip(results, call.outputs, strict=True)]


def _transform(x: Tensor, kind: str, axis: int, length: int, norm: str) -> Any:
    return raw_ops._Fourier(x, kind=kind, axes=(axis,), lengths=(length,), norm=norm, Tout=output_dtype(kind, x.dtype))


def _resized(x: Tensor, axis: int, length: int) -> Any:
    if length <= x.shape[axis]:
        return x[(slice(None),) * axis + (slice(length),)]
    return raw_ops.Pad(x, np.array(splits.with_size([(0, 0)] * x.ndim, axis, (0, length - x.shape[axis]))))


def _turns(numerators: Tensor, denominator: int, sign: int, dtype: dtypes.DType) -> Any:
    """exp(sign * 2 pi i * numerators / denominator)"""
    angles = cast(raw_ops, numerators, dtypes.float64) * (sign * 2 * math.pi / denominator)
    return cast(raw_ops, raw_ops.Complex(raw_ops.Cos(angles), raw_ops.Sin(angles), Tout=dtypes.complex128), dtype)


def _count(length: int) -> Any:
    return raw_ops.Range(0, length, 1, Tidx=dtypes.int64)


def _long_transform(x: Tensor, sign: int) -> Any:
    """The unscaled transform of a split vector: as a matrix's if its length has good factors, else by a convolution."""
    length = len(x)
    kind, norm = ("fftn", "backward") if sign < 0 else ("ifftn", "forward")
    rows = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    if rows > 1 and 64 * rows * rows >= length:
        columns = length // rows
        first = _transform(raw_ops.Reshape(x, (rows, columns)), kind, 0, rows, norm)
        turned = first * _turns(_count(rows)[:, None] * _count(columns), length, sign, x.dtype)
        return raw_ops.Reshape(raw_ops.Transpose(_transform(turned, kind, 1, columns, norm), (1, 0)), (length,))
    # Bluestein's method, since j k = (j^2 + k^2 - (k - j)^2) / 2.
    padded = 1 << (2 * length).bit_length()
    chirp = _turns(_count(length) ** 2 % (2 * length), 2 * length, sign, x.dtype)
    window = _resized(raw_ops.Conj(raw_ops.ConcatV2([chirp[:0:-1], chirp], 0)), 0, padded)
    spectrum = _long_transform(_resized(x * chirp, 0, padded), -1) * _long_transform(window, -1)
    return _long_transform(spectrum, 1)[length - 1 : 2 * length - 1] * chirp / padded


@rule("_Fourier")
def _(call: Call, x: Tensor) -> Any:
    kind, norm, axes = call.attrs["kind"], call.attrs["norm"], [axis % x.ndim for axis in call.attrs["axes"]]
    lengths = signal_lengths(x.shape, kind, axes, call.attrs["lengths"])
    if call.split(x).axis not in axes or not x.size:
        return None
    if len(axes) > 1:  # One axis at a time. The real transform is that of the last.
        plain = "ifftn" if kind.startswith("i") else "fftn"
        steps = [*zip([plain] * len(axes), axes[:-1], lengths, strict=False), (kind, axes[-1], lengths[-1])]
        for step, axis, length in steps if kind == "irfftn" else reversed(steps):
            x = _transform(x, step, axis, length, norm)
        return x
    if x.ndim > 1 or not splits.is_large(x._spec):
        return None
    (length,), inverse = lengths, kind.startswith("i")
    if kind == "irfftn":
        half = _resized(x, 0, length // 2 + 1)
        x = raw_ops.ConcatV2([half, raw_ops.Conj(half[(length - 1) // 2 : 0 : -1])], 0)
    y = _long_transform(
        cast(raw_ops, _resized(x, 0, length), np.result_type(x.dtype, dtypes.complex64)), 2 * inverse - 1
    )
    scale = {"backward": 1, "ortho": length**-0.5, "forward": 1 / length}[OPPOSITE_NORM[norm] if inverse else norm]
    return cast(raw_ops, _resized(y if scale == 1 else y * scale, 0, call.shape[0]), call.outputs[0].dtype)
