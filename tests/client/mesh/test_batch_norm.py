"""Batch norm on a mesh has the statistics of the whole batch."""

import collections
import json

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError
from meshes import assert_same, scatter


def with_gradients(x, scale, offset, dy, epsilon=1e-5):
    with eg.GradientTape() as tape:
        tape.watch(given := [x, scale, offset])
        y = eg.nn.batch_norm(*given, epsilon=epsilon)
    return [y, *tape.gradient(y, given, output_gradients=dy)]


def by_definition(x, scale, offset, dy, epsilon=1e-5):
    """Also gives the spread."""
    x, dy, axes = x.astype(np.longdouble), dy.astype(np.longdouble), tuple(range(x.ndim - 1))
    away = x - x.mean(axes)
    away -= away.mean(axes)
    unit = away / (spread := np.sqrt((away**2).mean(axes) + epsilon))
    dx = (dy - dy.mean(axes) - unit * (dy * unit).mean(axes)) * scale / spread
    return [unit * scale + offset, dx, (dy * unit).sum(axes), dy.sum(axes)], spread


@pytest.mark.parametrize("cuts", [(3000, 6000), (1, 1), (0, 8999)])
@pytest.mark.parametrize(
    ("dtype", "centre", "spread"),
    [(np.float32, *pair) for pair in [(0, 1), (3e4, 0.1), (0, 1e25), (0, 5e37), (1e-20, 1e-24), (5, 0), (1e30, 0)]]
    + [(np.float64, *pair) for pair in [(0, 1), (1e12, 0.1), (0, 1e200), (0, 1e-200), (1.1e100, 0)]],
)
def test_results_and_gradients_keep_their_digits(module_ctx, cuts, dtype, centre, spread):
    mesh, rng, rows = eg.Mesh(module_ctx.tasks("worker")), np.random.default_rng(0), 9001
    x, dy = rng.normal(centre, spread, (rows, 24)).astype(dtype), rng.normal(size=(rows, 24)).astype(dtype)
    x[:, :12].sort(0)  # The pieces then have different means.
    scale, offset = rng.normal(size=(2, 24)).astype(dtype)
    epsilon = 1e-5 * (spread or 1) ** 2 if spread < 2 else 0
    pieces, vectors = [mesh.join(np.split(each, cuts)) for each in (x, dy)], map(mesh.replicate, (scale, offset))
    found = with_gradients(pieces[0], *vectors, pieces[1], epsilon)
    expected, size = by_definition(x, scale, offset, dy, epsilon)
    for each, exact, typical in zip(found, expected, [4, 4 / size, 4 * rows**0.5, 4 * rows**0.5], strict=True):
        assert (abs(each.numpy() - exact) <= (5e-7 if dtype is np.float32 else 1e-14) * typical).all()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("axis", range(4))
def test_any_axis_may_be_split_and_the_results_keep_that_split(mesh, axis, traced):
    rng = np.random.default_rng(axis)
    (x, dy), (scale, offset) = rng.normal(3, 2, (2, 5, 4, 6, 7)), rng.normal(size=(2, 7))
    kept = {name: eg.Variable(mesh.replicate(np.zeros(7))) for name in ("mean", "variance")}

    def step(x, *others):
        eg.nn.batch_norm(x, **kept, momentum=1)
        return with_gradients(x, *others)

    split = scatter(mesh, x, rng, axis)
    found = (eg.function(step) if traced else step)(split, *map(mesh.replicate, (scale, offset, dy)))
    for each, exact in zip(found, by_definition(x, scale, offset, dy)[0], strict=True):
        assert_same(mesh, each, exact.astype(float))
    assert found[0].sharding.axis == axis
    assert_same(mesh, kept["mean"], x.mean((0, 1, 2)))
    assert_same(mesh, kept["variance"], x.var((0, 1, 2), ddof=1))


def test_second_derivatives_and_vmap(mesh):
    rng = np.random.default_rng(0)
    x, scale = rng.normal(size=(2, 7, 3)), rng.normal(size=3)

    def function(x, scale):
        return eg.sin(eg.nn.batch_norm(mesh.shard(x), mesh.replicate(scale)))

    eg.check_gradients(function, [x[0], scale], order=2)
    found = eg.vmap(lambda x: eg.grad(lambda x: eg.sum(eg.nn.batch_norm(x) ** 3))(x))(mesh.shard(x, 1))
    for example, gradient in zip(x, found.numpy(), strict=True):
        unit = by_definition(example, 1, 0, example)[0][0]
        np.testing.assert_allclose(gradient, by_definition(example, 1, 0, 3 * unit**2)[0][1].astype(float), atol=1e-12)


@pytest.mark.parametrize("traced", [False, True])
def test_members_meet_once_each_way(module_ctx, tmp_path, traced):
    mesh, rng = eg.Mesh(module_ctx.tasks("worker")), np.random.default_rng(0)
    x, dy = (mesh.shard(each) for each in rng.normal(size=(2, 7, 4, 4, 5)))
    scale, offset = map(mesh.replicate, rng.normal(size=(2, 5)))
    with eg.profile(tmp_path / "timeline.json"):
        (eg.function(with_gradients) if traced else with_gradients)(x, scale, offset, dy)
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    exchanges = collections.Counter(event["name"] for event in events if event.get("cat") == "collective")
    assert exchanges == {"all_gather": len(mesh), "all_reduce": len(mesh)}


@pytest.fixture(params=["client", "worker", "mesh", "traced on a mesh", "unknown size"])
def train(request, module_ctx):
    """Gives running statistics that start at 2 and 1, and a function that trains them on a batch."""
    mesh, worker = eg.Mesh(module_ctx.tasks("worker")), module_ctx.tasks("worker")[0]
    device = {"client": None, "worker": worker, "unknown size": worker}.get(request.param, mesh)

    def prepare(dtype, kept_dtype, **options):
        kept = [eg.Variable(np.full(2, start, kept_dtype), device=device) for start in (2, 1)]

        def step(x):
            return eg.nn.batch_norm(x, **{"mean": kept[0], "variance": kept[1], **options})

        if request.param == "unknown size":
            step = eg.function(step, input_signature=[eg.TensorSpec((None, 2), dtype)])
        elif request.param == "traced on a mesh":
            step = eg.function(step)
        place = mesh.shard if device is mesh else lambda x: eg.asarray(x, device=device)
        return kept, lambda x: step(place(np.asarray(x, dtype))).numpy()

    return prepare


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_batch_that_is_too_small_changes_no_statistic(module_ctx, train, dtype):
    kept, step = train(dtype, dtype)
    assert step(np.ones((0, 2))).shape == (0, 2)
    with pytest.raises(InvalidArgumentError, match="more than one value for each channel"):
        step([[5, 7]])
    assert [each.numpy().tolist() for each in kept] == [[2, 2], [1, 1]]
    kept, step = train(dtype, dtype, variance=None, momentum=0.5)
    assert step([[4, 8]]).tolist() == [[0, 0]]
    assert kept[0].numpy().tolist() == [3, 5]


@pytest.mark.parametrize("scale", [None, 1.0])
@pytest.mark.parametrize(
    ("dtype", "kept_dtype", "top", "momentum"),
    [
        ("float16", "float16", 600, 0.1),
        ("float16", "float16", 600, 0),
        ("float32", "float32", 4e19, 0.1),
        ("float32", "float32", 1e-6, 1),
        ("float32", "float64", 1e30, 0.1),
        ("float64", "float32", 1e21, 1e-4),
    ],
)
def test_running_statistics_that_fit_their_dtype_are_kept(train, dtype, kept_dtype, top, momentum, scale):
    kept, step = train(dtype, kept_dtype, momentum=momentum, scale=scale)
    step(x := np.array([[0, 0], [top, 1]], dtype))
    x, tolerance = x.astype(float), max(np.finfo(each).eps for each in (dtype, kept_dtype))
    for found, start, own in zip(kept, (2, 1), (x.mean(0), x.var(0, ddof=1)), strict=True):
        np.testing.assert_allclose(found.numpy().astype(float), (1 - momentum) * start + momentum * own, tolerance)
