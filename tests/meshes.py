"""What the tests of the mesh share."""

import numpy as np

from eagerly._distributed.mesh import splits


def lower_thresholds(monkeypatch):
    """Even tiny tensors are then split, blocked and sent in rounds."""
    for name, size in {"SPLIT_FROM": 24, "BLOCK_BYTES": 40, "SCATTERED_FROM": 48, "ROUND_BYTES": 64}.items():
        monkeypatch.setattr(splits, name, size)


def scatter(mesh, array, rng, axis=None):
    """The array, replicated or split at random bounds, which often leave a piece empty."""
    array = np.asarray(array)
    if axis is None:
        if not array.ndim or rng.random() < 0.15:
            return mesh.replicate(array)
        axis = rng.integers(array.ndim)
    cuts = np.sort(rng.integers(0, array.shape[axis] + 1, len(mesh) - 1))
    return mesh.join(np.split(array, cuts, axis), int(axis))


def assert_same(mesh, found, expected, rtol=1e-9):
    """Also that each member holds what the tensor's sharding says."""
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    axis, bounds = found.sharding
    pieces = [expected] * len(mesh) if axis is None else np.split(expected, bounds[1:-1], axis)
    for part, piece, member in zip(mesh.parts(found), pieces, mesh.members, strict=True):
        assert part.device == member
        if expected.dtype.kind in "fc":
            tolerance = max(rtol, 100 * np.finfo(expected.dtype).eps)
            np.testing.assert_allclose(part.numpy(), piece, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(part.numpy(), piece, strict=True)
