"""NumPy's everyday functions give NumPy's values and dtypes, on a worker and on random splits."""

import random
import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._distributed.mesh import splits
from everyday import ARRAYS, CALLS, WRITES, named, results
from meshes import assert_same, scatter
from support import T1

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:numpy.fix:DeprecationWarning")


def assert_close(found, expected):
    assert isinstance(found, eg.Tensor)
    if (expected := np.asarray(expected)).dtype.kind not in "fc":
        return np.testing.assert_array_equal(found.numpy(), expected, strict=True)
    tolerance = 1e-5 if expected.dtype == np.float32 else 1e-9
    np.testing.assert_allclose(found.numpy(), expected, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("call", CALLS + WRITES)
def test_on_a_mesh(call, mesh):
    rng = np.random.default_rng(zlib.crc32(f"{call}{splits.SPLIT_FROM}".encode()))
    found = results(call, {name: scatter(mesh, array, rng) for name, array in named(call).items()})
    for result, expected in zip(found, results(call, named(call)), strict=True):
        assert_same(mesh, result, expected)


@pytest.mark.parametrize("call", CALLS + WRITES)
def test_on_a_worker(call, module_ctx):
    found = results(call, {name: eg.asarray(array, device=T1) for name, array in named(call).items()})
    for result, expected in zip(found, results(call, named(call)), strict=True):
        assert_close(result, expected)
        assert str(result.device) == T1


# They must know values, or sizes that depend on them.
UNTRACEABLE = ("reduceat", "unique(n,True", "unique(n,axis", "eigvals(", "maximum.at(v,v<0")


@pytest.mark.parametrize("call", [call for call in CALLS + WRITES if not any(each in call for each in UNTRACEABLE)])
def test_in_a_trace(call):
    traced = eg.function(lambda arrays: results(call, arrays))
    found = traced({name: eg.asarray(array) for name, array in named(call).items()})
    for result, expected in zip(found, results(call, named(call)), strict=True):
        assert_close(result, expected)


SMOOTH = """nanmean(g,0)[:2] nanstd(g,1) nanmax(g,1) nanmedian(g,1) quantile(v,.3) average(v,weights=w) corrcoef(v,w)
pad(v,3,'reflect') convolve(v,w[:4]) gradient(v,t) interp(v,t-4,w) polyfit(t,v,1) histogram(v,[-1,0,2],weights=w)[0]
add.at(w,k,v) maximum.at(w,k,v)""".split()  # noqa: SIM905


@pytest.mark.parametrize("call", SMOOTH)
def test_gradients_on_a_mesh_match_numpys_differences(call, mesh):
    rng, arrays = np.random.default_rng(0), named(call)
    steps = {name: rng.normal(size=x.shape) for name, x in arrays.items() if x.dtype == float}

    def loss(given):
        return np.sum(np.sin(results(call, {name: x.copy() for name, x in given.items()})[0]))

    tensors = {name: scatter(mesh, x, rng) for name, x in arrays.items()}
    with eg.GradientTape() as tape:
        tape.watch(sources := [tensors[name] for name in steps])
        total = loss(tensors)
    pairs = zip(tape.gradient(total, sources), steps.values(), strict=True)
    slope = sum(float(np.sum(gradient * step)) for gradient, step in pairs if gradient is not None)
    above, below = (loss(arrays | {name: arrays[name] + h * steps[name] for name in steps}) for h in (1e-6, -1e-6))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5)


def by_key(ufunc, start):
    def program(x):
        keys, groups = np.unique(np.floor(x[:, 0]), return_inverse=True)
        found = np.full_like(keys, start)
        ufunc.at(found, groups, x[:, 1])
        return found / np.bincount(groups)

    return program


LARGE = {
    "sums": by_key(np.add, 0),
    "maxima": by_key(np.maximum, -np.inf),
    "minima": by_key(np.minimum, np.inf),
    "quantiles": lambda x: np.nanpercentile(x, [5, 50]),
    "histogram": lambda x: np.histogram(x, 20)[0],
    "covariance": lambda x: np.corrcoef(x, rowvar=False),
    "rolling": lambda x: np.lib.stride_tricks.sliding_window_view(np.pad(x, 2, "edge"), 5, 0).mean(-1),
    "convolve": lambda x: np.convolve(x[:, 0], np.ones(7), "same"),
    "gradient": lambda x: np.gradient(x - np.nanmean(x, 0), axis=0),
    "interp": lambda x: np.interp(x, [-1, 0, 1], [3, 1, 2]),
    "detrend": lambda x: x[:, 1] - np.polyval(np.polyfit(x[:, 0], x[:, 1], 2), x[:, 0]),
    "delete": lambda x: np.insert(np.delete(x, [3, 900], 0), [5, 700], 0.0, 0),
}


@pytest.mark.parametrize("name", LARGE)
def test_nothing_large_is_gathered_and_large_results_stay_split(name, module_ctx, monkeypatch):
    for limit, size in {"SPLIT_FROM": 2000, "GATHER_LIMIT": 4000}.items():
        monkeypatch.setattr(splits, limit, size)
    mesh, x = eg.Mesh(module_ctx.tasks("worker")), np.random.default_rng(2).normal(size=(1200, 4))
    found = LARGE[name](mesh.shard(x))
    assert_same(mesh, found, LARGE[name](x))
    assert found.size < 100 or max(part.size for part in mesh.parts(found)) < 0.45 * found.size


def test_sums_by_key_reach_a_numpy_array(mesh):
    found, expected = np.zeros(5), np.bincount(ARRAYS["k"], ARRAYS["v"])
    np.add.at(found, mesh.shard(ARRAYS["k"]), mesh.shard(ARRAYS["v"]))
    np.testing.assert_allclose(found, expected)


def test_whole_arrays_compare_to_a_bool(mesh):
    a, g = (mesh.shard(ARRAYS[name]) for name in "ag")
    assert np.allclose(a, a + 1e-9) is np.array_equal(a, ARRAYS["a"]) is np.array_equal(g, g, equal_nan=True) is True
    assert np.allclose(a, a + 1e-3) is np.array_equal(a, a[1:]) is np.array_equal(g, g) is False


MISTAKES = {
    "sum(a,2)": np.exceptions.AxisError,
    "nanmean(k,1)": np.exceptions.AxisError,
    "swapaxes(a,0,2)": np.exceptions.AxisError,
    "quantile(a,.5,-3)": np.exceptions.AxisError,
    "take(v,k+30)": IndexError,
    "maximum.at(w,k+30,v)": IndexError,
    "add.at(w,k+30,v)": IndexError,
    "delete(v,23)": IndexError,
    "insert(v,24,0)": IndexError,
    "linalg.inv(s*0)": np.linalg.LinAlgError,
    "linalg.inv(a)": np.linalg.LinAlgError,
    "linalg.cholesky(s*0)": np.linalg.LinAlgError,
    "linalg.svd(g)[1]": np.linalg.LinAlgError,
    "nanargmax(g,0)": ValueError,
    "histogram(g)": ValueError,
    "histogram(v,[2,1])": ValueError,
    "quantile(v,w*9)": ValueError,
    "digitize(v,w)": ValueError,
    "pad(v,-1)": ValueError,
    "lib.stride_tricks.sliding_window_view(v,24)": ValueError,
}


@pytest.mark.parametrize("call", MISTAKES)
@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_mistake_raises_the_type_that_numpy_does(call, on_mesh, ctx):
    with pytest.raises(MISTAKES[call]):
        results(call, named(call))
    place = eg.Mesh(ctx.tasks("worker")).shard if on_mesh else lambda x: eg.asarray(x, device=T1)
    tensors = {name: place(array) for name, array in named(call).items()}
    with pytest.raises(MISTAKES[call]) as caught:
        for each in results(call, tensors):
            (next(iter(tensors.values())) if each is None else each).numpy()
    assert isinstance(caught.value, eg.errors.InvalidArgumentError)


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("library", [np.random.RandomState, np.random.default_rng, random.Random])
@pytest.mark.parametrize("name", ["a", "v"])
def test_a_shuffle_keeps_every_row(library, name, mesh):
    x, rows = mesh.shard(ARRAYS[name]), ARRAYS[name].tolist()
    library(0).shuffle(x)
    assert x.tolist() != rows
    assert sorted(x.tolist()) == sorted(rows)


def test_windows_spill_as_the_array_that_they_view():
    with eg.LocalCluster(workers=1, memory_limit=200 << 20) as cluster, eg.connect(cluster) as ctx:
        (task,), count = ctx.tasks("worker"), 3 << 20
        held = [np.lib.stride_tricks.sliding_window_view(eg.arange(count, device=task) + at, 50) for at in range(9)]
        assert [each[-1, -1].item() for each in held] == [count - 1 + at for at in range(9)]
        assert 0 < sum(each["spilled_bytes"] for each in ctx.stats().values()) <= 9 * 8 * count
