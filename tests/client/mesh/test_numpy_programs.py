"""NumPy code gives NumPy's answer on any split, and never gathers a whole tensor for lack of a rule."""

import inspect
import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._distributed.mesh import splits
from meshes import assert_same, scatter

_rng = np.random.default_rng(0)
ARRAYS = {
    "v": _rng.normal(size=23),
    "w": _rng.normal(size=23),
    "ties": _rng.integers(0, 5, 23),
    "gaps": np.where(_rng.random(23) < 0.2, np.nan, _rng.integers(0, 4, 23)),
    "days": np.datetime64("2020-01-01") + _rng.integers(0, 9, 23),
    "a": _rng.normal(size=(9, 6)),
    "b": _rng.normal(size=(6, 7)),
    "square": _rng.normal(size=(7, 7)),
    "tall": _rng.normal(size=(23, 3)),
    "cube": _rng.normal(size=(4, 5, 6)),
    "half": _rng.normal(size=(9, 6)).astype(np.float16),
    "rows": _rng.integers(-9, 9, (2, 5)),
}


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def through_a_view(a):
    a = a.copy()
    a[2:7].T[1] += 5
    return a


def stencil(a):
    for _ in range(2):
        a = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
    return a


PROGRAMS = [
    lambda a, b: a @ b,
    lambda a: a.T @ a,
    lambda tall, v: v @ tall,
    lambda square: square @ square + square.T,
    lambda cube, b: np.einsum("ijk,kl->lji", cube, b),
    lambda v, w: v[:, None] - w,
    lambda a: (a - a.mean(axis=0)) / a.std(axis=0),
    lambda cube: (cube.sum((0, 2)), cube.max(1), cube.min(), cube.prod(0), cube.var(ddof=1), (cube > 0).any(2)),
    lambda v: (v + 1e9).var(),
    lambda half: (half.sum(0), half.mean(), half.T @ half),
    lambda gaps, ties, a: (gaps.argmax(), ties.argmin(), a.argmax(0), a.argmin(), gaps.max(), (ties > 3).argmax()),
    lambda a, ties: (np.cumsum(a, 0), np.cumsum(a), np.cumprod(a, 1), np.cumsum(ties), np.diff(a, axis=0)),
    lambda cube: [cube.reshape(shape) for shape in [-1, (20, 6), (6, 20), (2, 2, 30), (1, 8, 15), (4, 1, 3, 10)]],
    lambda cube: (cube[1], cube[:, -1], cube[::-2, 1:4, ::3], cube[None, ..., 2, None], cube[3:1], cube[2, 3, 4]),
    stencil,
    lambda a, b: (np.concatenate([a, b.T, a[:1]]), np.concatenate([a, a], 1), np.stack([a, a * 2], 1)),
    lambda a: (np.roll(a, 4, 0), np.roll(a, (-1, 2), (0, 1)), np.flip(a), np.tile(a, (2, 3)), np.repeat(a, 2, 0)),
    lambda square: (np.tril(square, -1), np.triu(square, 2)),
    lambda a, rows: (a[rows], a[:, [4, 0, 0]], a[rows, rows % 6], a[rows[0], 1:4], a[3, [1, 2]]),
    lambda cube, rows: (cube[rows % 4, :, rows % 6], cube[:, rows % 5, [1]], cube[1, ..., rows % 6]),
    lambda a, cube: (a[a > 0], a[a[:, 0] > 0], a[:, a[0] > 0], a[a > 9], cube[:, cube[0] > 0], cube[1:, cube[0] > 0]),
    lambda a: (*np.nonzero(a > 0), np.take_along_axis(a, np.argsort(a, 0), 0)),
    lambda a, b: (written(a, np.s_[7:0:-1], b.T), written(a, 4, b[:, 0]), written(a, np.s_[::2, None, 1], 3.0)),
    lambda a, v: (written(a, a > 0, 0.0), written(a, a > 0, -a[a > 0]), written(v, [3, 3, -1], v[:3])),
    lambda a, rows: (written(a, rows, a[0]), written(a, np.s_[1:4, [5, 0]], a[:3, :2])),
    through_a_view,
    lambda v, gaps, tall, a: (np.sort(v), np.sort(gaps), np.sort(tall[:, :2], 0), np.sort(a, 0), np.sort(a)),
    lambda ties, gaps: (np.argsort(ties, stable=True), np.argsort(gaps, stable=True)),
    lambda v, a: (np.median(v), np.median(a, 0), np.median(a)),
    lambda v, w, ties: (np.searchsorted(np.sort(v), w), np.isin(ties, ties[:2]), np.isin(ties, ties[:2], invert=True)),
    lambda ties, rows: (*np.unique_all(ties), *np.unique_all(rows), np.unique(ties)),
    lambda ties, v: (np.bincount(ties), np.bincount(ties, v, 9)),
    lambda days: (np.sort(days), days.max(), days - days.min(), np.unique(days), days[days > days[0]]),
    lambda tall: (*np.linalg.qr(tall), *np.linalg.svd(tall, False), *np.linalg.svd(tall.T, False)),
    lambda tall, v: (np.linalg.lstsq(tall, v)[0], np.linalg.pinv(tall), np.linalg.matrix_rank(tall)),
    lambda a, v: (np.linalg.norm(a), np.linalg.norm(a, axis=0), np.linalg.norm(v, 1)),
    lambda a: (np.fft.fft(a, axis=0), np.fft.fft2(a), np.fft.rfft2(a), np.fft.irfft2(np.fft.rfft2(a))),
    lambda v: (np.fft.fft(v), np.fft.ifft(v, 24, norm="ortho"), np.fft.rfft(v), np.fft.irfft(np.fft.rfft(v), 23)),
]


def flat(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def shuffled(mesh, x, rng):
    array, (axis, bounds) = rng.permutation(x.numpy().ravel()).reshape(x.shape), x.sharding
    return mesh.replicate(array) if axis is None else mesh.join(np.split(array, bounds[1:-1], axis), axis)


def name(program):
    return inspect.getsource(program).strip().splitlines()[0][:70]


@pytest.mark.parametrize("program", PROGRAMS, ids=name)
def test_a_program_gives_numpys_answer_on_random_splits(program, mesh):
    rng = np.random.default_rng(zlib.crc32(name(program).encode()))
    arrays = [ARRAYS[each] for each in inspect.signature(program).parameters]
    for attempt in range(4):
        tensors = [scatter(mesh, array, rng) for array in arrays]
        if attempt % 2:  # Other values with the same splits go first, and leave their plans behind.
            program(*(shuffled(mesh, x, rng) for x in tensors))
        found = program(*tensors)
        for result, expected in zip(flat(found), flat(program(*arrays)), strict=True):
            assert_same(mesh, result, expected, rtol=1e-6)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("values", ["distinct", "few", "equal", "sorted"])
def test_a_long_sort_is_stable(mesh, values, descending):
    rng = np.random.default_rng(1)
    x = {
        "distinct": rng.random(5000),
        "few": rng.integers(0, 3, 5000),
        "equal": np.ones(5000),
        "sorted": np.arange(5000),
    }
    order = np.argsort(-x[values] if descending else x[values], stable=True)
    tensor = scatter(mesh, x[values], rng, axis=0)
    assert_same(mesh, eg.argsort(tensor, descending=descending), order)
    assert_same(mesh, eg.sort(tensor, descending=descending), x[values][order])


LARGE = [
    lambda x: x @ x.T @ x,
    lambda x: (x - x.mean(0)) / x.std(),
    lambda x: np.cumsum(x, 0)[::-1].reshape(-1, 8)[5:],
    lambda x: np.sort(x.ravel()),
    lambda x: x[np.argsort(x[:, 0])],
    lambda x: written(x, x > 0, x[x > 0] * 2),
    lambda x: np.unique(x),
    lambda x: np.linalg.qr(x)[0],
    lambda x: np.fft.fft(x.ravel()[1:]),
    lambda x: np.concatenate([x, np.roll(x, 7, 0)]),
]


@pytest.mark.parametrize("program", LARGE, ids=name)
def test_results_stay_split_and_nothing_large_is_gathered(program, module_ctx, monkeypatch):
    for limit, size in {"SPLIT_FROM": 2000, "BLOCK_BYTES": 2000, "GATHER_LIMIT": 4000}.items():
        monkeypatch.setattr(splits, limit, size)
    mesh, x = eg.Mesh(module_ctx.tasks("worker")), np.random.default_rng(2).normal(size=(240, 4))
    found = program(mesh.shard(x))
    assert_same(mesh, found, program(x))
    assert max(part.size for part in mesh.parts(found)) < 0.45 * found.size
