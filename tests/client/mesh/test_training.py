"""One model's code, on one device and on a mesh: with split data, split weights, or both."""

import collections
import json

import numpy as np
import pytest

import eagerly as eg
from meshes import assert_same, scatter

_rng = np.random.default_rng(0)
TOKENS, LABELS = _rng.integers(0, 11, (7, 4)), _rng.integers(0, 11, (7, 4))
WEIGHTS = {
    name: _rng.normal(size=shape) / 2
    for name, shape in {"table": (11, 6), "qkv": (6, 18), "up": (6, 10), "down": (10, 6), "scale": (6,)}.items()
}
# The split axis of the data, and of each weight.
PLANS = {
    "data": (0, {}),
    "tensor": (None, {"qkv": 1, "up": 1, "down": 0, "table": 0}),
    "everything": (0, dict.fromkeys(WEIGHTS, 0)),
}
OPTIMIZERS = {
    "adam": lambda variables: eg.optim.Adam(variables, 0.05),
    "lazy": lambda variables: eg.optim.Adam(variables, 0.05, lazy=True),
    "momentum": lambda variables: eg.optim.SGD(variables, 0.1, momentum=0.5),
    "plain": lambda variables: eg.optim.SGD(variables, 0.1),
}


def loss_of(w, tokens, labels):
    x = w["table"][tokens]
    q, k, v = eg.unstack(eg.reshape(eg.nn.layer_norm(x, w["scale"]) @ w["qkv"], (7, 4, 3, 2, 3)), axis=2)
    mixed = eg.einsum("bhij,bjhd->bihd", eg.nn.softmax(eg.einsum("bihd,bjhd->bhij", q, k)), v)
    x = x + eg.reshape(mixed, x.shape)
    x = x + eg.nn.gelu(x @ w["up"]) @ w["down"]
    return eg.mean(eg.nn.cross_entropy(x @ w["qkv"][:, :11], labels))


def train(variables, optimizer, data, wrap=lambda step: step):
    @wrap
    def step(tokens, labels):
        with eg.GradientTape() as tape:
            loss = loss_of(variables, tokens, labels)
        optimizer.apply(tape.gradient(loss, variables))
        return loss

    return [float(step(*data)) for _ in range(3)]


def placed(mesh, array, axis):
    return mesh.replicate(array) if axis is None else mesh.shard(array, axis)


@pytest.mark.parametrize(
    ("plan", "kind", "traced"),
    [*((plan, "adam", traced) for plan in PLANS for traced in (False, True))]
    + [("everything", kind, kind == "lazy") for kind in ("lazy", "momentum", "plain")],
)
def test_losses_and_weights_equal_one_devices(mesh, plan, kind, traced):
    alone = {name: eg.Variable(array) for name, array in WEIGHTS.items()}
    expected = train(alone, OPTIMIZERS[kind](alone), (TOKENS, LABELS))
    data_axis, axes = PLANS[plan]
    variables = {name: eg.Variable(placed(mesh, array, axes.get(name))) for name, array in WEIGHTS.items()}
    optimizer, data = OPTIMIZERS[kind](variables), [placed(mesh, each, data_axis) for each in (TOKENS, LABELS)]
    losses = train(variables, optimizer, data, eg.function if traced else lambda step: step)
    np.testing.assert_allclose(losses, expected, rtol=1e-9)
    for name, variable in variables.items():
        assert variable.sharding.axis == axes.get(name)
        assert_same(mesh, variable, alone[name].numpy(), rtol=1e-6)
        for slots in (optimizer.state.get(moment) for moment in ("m", "v", "momentum")):
            assert slots is None or slots[name].sharding == variable.sharding


def test_a_gradient_is_split_as_its_source_and_a_replicated_loss_counts_once(mesh):
    a, b = WEIGHTS["up"], WEIGHTS["down"]
    w, x = eg.Variable(mesh.shard(a, 1)), mesh.join([b[:1], b[1:1], b[1:]])
    for loss_function in (lambda x: eg.sum(w @ x), eg.function(lambda x: eg.sum(w @ x))):
        with eg.GradientTape() as tape:
            tape.watch(x)
            loss = loss_function(x)
        dw, dx = tape.gradient(loss, [w, x])
        assert (dw.sharding, dx.sharding) == (w.sharding, x.sharding)
        assert_same(mesh, dw, np.ones((6, 6)) @ b.T)
        assert_same(mesh, dx, a.T @ np.ones((6, 6)))


def test_gradients_pass_through_shard_parts_join_and_map(mesh):
    def function(x, w):
        split = mesh.map(lambda piece, whole: eg.sin(piece) @ whole, mesh.shard(x), mesh.replicate(w))
        pieces = mesh.parts(mesh.shard(split, 1))
        return mesh.join([piece * (rank + 1) for rank, piece in enumerate(pieces)], 1) ** 2

    for each in (function, eg.function(function)):
        eg.check_gradients(each, [_rng.normal(size=(4, 2)), _rng.normal(size=(2, 3))])


def test_a_second_derivative(mesh):
    x = WEIGHTS["up"]
    curvature = eg.grad(lambda x: eg.sum(eg.grad(lambda x: eg.sum(eg.tanh(x @ x.T)[1:]))(x) ** 2))
    assert_same(mesh, curvature(mesh.shard(x)), curvature(eg.asarray(x)).numpy())


def test_loops_and_conds_take_tensors_whose_splits_change(mesh):
    def function(x):
        def body(i, y, total):
            y = eg.cond(eg.sum(y) > 0, lambda: y.T * 0.5, lambda: eg.tanh(y[::-1]))
            return i + 1, y, total + y[i] * x

        return eg.sum(eg.while_loop(lambda i, *_: i < 3, body, (0, x, eg.zeros((6, 6), dtype=eg.float64)))[2] ** 2)

    x = WEIGHTS["qkv"][:, :6]
    found, expected = (eg.value_and_grad(function)(each) for each in (mesh.shard(x), eg.asarray(x)))
    for result, wanted in zip(found, expected, strict=True):
        assert_same(mesh, result, wanted.numpy())


def test_a_trace_is_made_for_each_split(mesh):
    traced, x = eg.function(lambda x: eg.cumulative_sum(x, axis=0) @ x.T), WEIGHTS["up"]
    for seed in range(4):
        assert_same(mesh, traced(scatter(mesh, x, np.random.default_rng(seed))), x.cumsum(0) @ x.T)


def updates(v):
    v[1] = 3.0
    v[::-2, 1:3] += 1.5
    v[[4, 0]] *= 2
    v.T[2][1:] -= 1
    v[v > 1] = 0.25
    v -= v.mean(axis=0)
    return v[[5, -1, 0]]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_variable_takes_numpys_writes(mesh, axis):
    expected, v = WEIGHTS["up"].copy(), eg.Variable(placed(mesh, WEIGHTS["up"], axis))
    assert_same(mesh, updates(v), updates(expected))
    v.scatter_add([2, 2, -1], np.ones((3, 10)))
    np.add.at(expected, [2, 2, -1], 1)
    assert_same(mesh, v, expected)
    assert v.sharding.axis == axis


def test_a_bad_index_leaves_a_split_variable_as_it_was(mesh):
    v = eg.Variable(mesh.shard(np.zeros((6, 2))))
    with pytest.raises(eg.errors.InvalidArgumentError, match="out of range"):
        v.scatter_add([0, 6], np.ones((2, 2))).numpy()
    assert_same(mesh, v, np.zeros((6, 2)))


@pytest.mark.parametrize("keeps_a_term", [False, True])
def test_a_traced_step_reduces_the_gradients_of_shared_weights_together(module_ctx, tmp_path, keeps_a_term):
    mesh = eg.Mesh(module_ctx.tasks("worker"))
    x, w = _rng.normal(size=(5, 7, 3)), _rng.normal(size=(2, 3, 3))

    def totals(x, w):
        terms = [x[at].T @ (x[at] @ w[at % 2]) for at in range(5)]
        return terms[0] + terms[2] + terms[4], terms[1] + terms[3], x[0].sum(0), terms[2] if keeps_a_term else w[0]

    step, inputs = eg.function(totals), (mesh.shard(x, 1), mesh.replicate(w))
    with eg.profile(tmp_path / "trace.json", top=0):
        for found, expected in zip(step(*inputs), totals(x, w), strict=True):
            np.testing.assert_allclose(found.numpy(), expected)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    per_task = collections.Counter(each["pid"] for each in events if each["name"] == "all_reduce")
    assert set(per_task.values()) == {1 + keeps_a_term}  # A term that is kept is reduced before it is added.


@pytest.mark.parametrize("keeps_it_split", [False, True])
def test_a_traced_step_does_not_scatter_a_large_sum_only_to_gather_it(module_ctx, tmp_path, keeps_it_split):
    mesh, x = eg.Mesh(module_ctx.tasks("worker")), _rng.normal(size=(3000, 1024))

    @eg.function
    def step(x):
        total = x.T @ x
        return [mesh.replicate(total), *[total] * keeps_it_split]

    split = mesh.shard(x)
    with eg.profile(tmp_path / "trace.json", top=0):
        for found in step(split):
            assert_same(mesh, found, x.T @ x)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kinds = {each["name"].split()[-1] for each in events if each.get("cat") == "collective"}
    assert kinds == ({"reduce_scatter", "all_gather"} if keeps_it_split else {"all_reduce"})
