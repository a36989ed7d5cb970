"""scan, vmap and remat, alone and together, against Python loops."""

import dataclasses
import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._extend.user_ops import _UserOp
from eagerly._runtime import nests
from eagerly.errors import InvalidArgumentError
from eagerly_core.ops import registry

_rng = np.random.default_rng(0)
W, XS, BATCH = _rng.normal(size=(3, 3)) / 2, _rng.normal(size=(4, 3)), _rng.normal(size=(2, 4, 3))


def assert_close(found, expected):
    for result, wanted in zip(nests.flatten(found), nests.flatten(expected), strict=True):
        np.testing.assert_allclose(np.asarray(result), np.asarray(wanted), rtol=1e-9, atol=1e-11)


def looped_scan(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, eg.stack(ys)


def looped_vmap(f, in_axes):
    return lambda w, batch: eg.stack([f(w, each) for each in batch])


def recurrent(scan, remat=lambda f: f):
    def loss(w, xs):
        cell = remat(lambda h, x: (eg.tanh(h @ w + x), eg.sum(h * x)))
        last, ys = scan(cell, xs[0] * 0.5, xs)
        return eg.sum(last) + eg.sum(ys**2)

    return loss


def twice(loss):
    return eg.grad(lambda *args: sum(eg.sum(each**2) for each in eg.grad(loss, (0, 1))(*args)), (0, 1))


USES = {
    "value": lambda loss, vmap: lambda w, batch: loss(w, batch[0]),
    "gradient": lambda loss, vmap: lambda w, batch: eg.grad(loss, (0, 1))(w, batch[0]),
    "second derivative": lambda loss, vmap: lambda w, batch: twice(loss)(w, batch[0]),
    "batch": lambda loss, vmap: vmap(loss, (None, 0)),
    "gradient of a batch": lambda loss, vmap: eg.grad(lambda *args: eg.sum(vmap(loss, (None, 0))(*args) ** 2), (0, 1)),
    "each example's gradient": lambda loss, vmap: vmap(eg.grad(loss), (None, 0)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("where", ["local", "worker", "traced", "mesh"])
@pytest.mark.parametrize("remat", [lambda f: f, eg.remat], ids=["kept", "remat"])
def test_the_transforms_compose(module_ctx, use, where, remat):
    expected = USES[use](recurrent(looped_scan), looped_vmap)(eg.asarray(W), eg.asarray(BATCH))
    function, workers = USES[use](recurrent(eg.scan, remat), eg.vmap), module_ctx.tasks("worker")
    if where == "mesh":
        mesh = eg.Mesh(workers[:2])
        inputs = mesh.shard(W, 1), mesh.shard(BATCH, 0)
    else:
        inputs = [eg.asarray(x, device=None if where == "local" else workers[0]) for x in (W, BATCH)]
    assert_close((eg.function(function) if where == "traced" else function)(*inputs), expected)


def test_scan_takes_nests_and_runs_backwards_or_not_at_all(device):
    def step(total, row):
        return total + row["a"] * row["b"], {"before": total, "nothing": None}

    total, ys = eg.scan(step, 0.0, {"a": XS[:, 0], "b": XS[:, 1]}, reverse=True)
    products = (XS[:, 0] * XS[:, 1])[::-1]
    assert_close([total, ys["before"]], [products.sum(), (products.cumsum() - products)[::-1]])
    assert ys["nothing"] is None
    assert eg.scan(lambda c, x: (c + x, c), XS[0], XS[:0])[1].shape == (0, 3)


def test_a_second_derivative_sees_the_loops_own_variables_and_random_numbers():
    v = eg.Variable(np.float64(0.7), dtype=eg.float64)
    with eg.GradientTape() as outer:
        with eg.GradientTape() as inner:
            y = eg.while_loop(
                lambda i, y: i < 3,
                lambda i, y: (i + 1, y * v * eg.random.uniform((), low=1, high=2, dtype=eg.float64)),
                (0, v * 1),
            )[1]
        slope = inner.gradient(y, v)
    assert_close(outer.gradient(slope, v), 12 * y.item() / 0.7**2)


def is_array(x):
    return isinstance(x, np.ndarray | np.generic)


SAMPLED = [op for op in registry.all_ops() if op.samples() and not isinstance(op, _UserOp) and not op.stateful]


@pytest.mark.parametrize("op", SAMPLED, ids=str)
def test_an_op_on_a_batch_equals_a_loop(op):
    rng = np.random.default_rng(zlib.crc32(op.name.encode()))
    for sample in op.samples():
        pairs = list(zip(op.signature.inputs, sample.inputs, strict=True))
        arrays = [x for arg, given in pairs if arg.name not in op.static for x in nests.flatten(given) if is_array(x)]

        def function(*tensors, pairs=pairs, sample=sample):
            left = iter(tensors)
            inputs = [
                x if arg.name in op.static else nests.map_leaves(lambda x: next(left) if is_array(x) else x, x)
                for arg, x in pairs
            ]
            return nests.flatten(getattr(eg.raw_ops, op.name)(*inputs, **sample.attrs))

        for chosen in {(True,) * len(arrays), tuple(rng.random(len(arrays)) < 0.5)} - {(False,) * len(arrays)}:
            other = [
                x * np.asarray(1.01, x.dtype) if flag and x.dtype.kind in "fc" else x
                for x, flag in zip(arrays, chosen, strict=True)
            ]
            expected = [
                np.stack(pair)
                for pair in zip(*(map(np.asarray, function(*each)) for each in (arrays, other)), strict=True)
            ]
            given = [np.stack([a, b]) if flag else a for a, b, flag in zip(arrays, other, chosen, strict=True)]
            found = eg.vmap(function, [0 if flag else None for flag in chosen])(*given)
            for result, wanted in zip(found, expected, strict=True):
                compare = np.testing.assert_array_equal if wanted.dtype.kind not in "fc" else np.testing.assert_allclose
                compare(result.numpy(), wanted, strict=True, **{"atol": 1e-6} if wanted.dtype.kind in "fc" else {})


def test_a_models_batch_takes_as_many_ops_whatever_its_size(ctx):
    worker = ctx.tasks("worker")[0]
    table = eg.Variable(XS, device=worker)

    def loss(w, tokens, label):
        hidden = eg.nn.layer_norm(eg.nn.gelu(table[tokens] @ w))
        return eg.nn.cross_entropy(eg.mean(hidden[1:], axis=0)[None], label[None])[0]

    counts = []
    for size in (2, 7):
        tokens, labels = _rng.integers(0, 4, (size, 5)), _rng.integers(0, 3, size)
        before = ctx.stats()[worker]["ops"]
        with eg.device(worker):
            found = eg.vmap(eg.grad(loss), (None, 0, 0))(W, tokens, labels)
        counts.append(ctx.stats()[worker]["ops"] - before)
        assert_close(
            found, eg.stack([eg.grad(loss)(W, *map(eg.asarray, each)) for each in zip(tokens, labels, strict=True)])
        )
    assert counts[0] == counts[1]


def test_vmap_nests_takes_other_axes_and_branches_for_each_example():
    assert_close(eg.vmap(eg.vmap(lambda a, b: a @ b, (None, 0)), (1, None), out_axes=1)(XS.T, W), W @ XS.T)
    assert_close(eg.vmap(lambda x: eg.cond(x[0] > 0, lambda: x, lambda: -x))(XS), XS * np.sign(XS[:, :1]))
    draws = eg.vmap(lambda x: eg.nn.dropout(x, 0.5))(np.ones((2, 100))).numpy()
    assert (draws[0] != draws[1]).any()
    for mistake, message in [
        (lambda: eg.vmap(eg.add)(XS, W), "one known size"),
        (lambda: eg.vmap(float)(XS[:, 0]), "Python cannot read it"),
        (lambda: eg.vmap(eg.Variable(XS[0]).assign)(XS), "differs between examples"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            mistake()


@pytest.mark.parametrize("wrap", [lambda f: f, eg.function], ids=["eager", "traced"])
def test_remat_draws_and_writes_only_once(wrap):
    calls = eg.Variable(0)

    @eg.remat
    def layer(x):
        calls.assign_add(1)
        return eg.nn.dropout(x, 0.5)

    (_, y), dx = wrap(eg.value_and_grad(lambda x: (eg.sum(y := layer(x)), y), has_aux=True))(eg.ones(50))
    assert_close(dx, y)
    assert calls.item() == 1


def test_remat_keeps_no_inner_value_on_the_worker(ctx):
    worker = ctx.tasks("worker")[0]
    held = []
    for wrap in (lambda f: f, eg.remat):
        x = eg.ones(1000, device=worker)
        with eg.GradientTape() as tape:
            tape.watch(x)
            wrap(lambda x: eg.sin(eg.sin(eg.sin(eg.sin(x)))))(x)
            held.append(ctx.stats()[worker]["bytes"])
        del tape
    assert held[1] < 0.5 * held[0]


def test_sparse_gradients_stay_sparse_into_out_of_and_through_a_function(device):
    table, rows = eg.Variable(XS), eg.asarray([2, 2, 0])
    with eg.GradientTape() as tape:
        loss = eg.function(lambda rows: eg.sum(table[rows]))(rows)
    for gradient in (found := tape.gradient(loss, table), eg.function(lambda g: g * 1.0)(found)):
        assert isinstance(gradient, eg.IndexedSlices)
        assert_close(gradient, np.array([[1], [0], [2], [0]]) * np.ones(3))


@pytest.mark.parametrize("wrap", [eg.function, eg.remat, lambda f: eg.function(lambda rows: eg.function(f)(rows))])
def test_a_sparse_gradient_through_nested_calls_has_only_its_rows(device, wrap):
    table = eg.Variable(np.ones((1000, 3)))
    look_up = wrap(lambda rows: eg.sum(table[rows]))

    @eg.function
    def gradient(rows):
        with eg.GradientTape() as tape:
            loss = look_up(rows) + 2 * look_up(rows + 1)
        return tape.gradient(loss, table)

    found, expected = gradient(eg.asarray([4, 5])), np.zeros((1000, 3))
    expected[4:7] = [[1], [3], [2]]
    assert isinstance(found, eg.IndexedSlices) and found.values.shape == (4, 3)
    assert_close(found, expected)


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    biases: list


def test_a_dataclass_is_a_nest(tmp_path):
    layer = Layer(eg.Variable(W), [eg.Variable(XS[0])])
    gradient = eg.function(eg.grad(lambda layer: eg.sum(layer.weight) + 2 * eg.sum(layer.biases[0])))(layer)
    (gradient,) = eg.collectives.all_reduce([gradient])
    optimizer = eg.optim.SGD(layer, 1.0, momentum=0.5)
    eg.checkpoint.save(tmp_path / "state", {"layer": layer, "optimizer": optimizer})
    optimizer.apply(gradient)
    assert_close(layer, Layer(W - 1, [XS[0] - 2]))
    eg.checkpoint.restore(tmp_path / "state", {"layer": layer, "optimizer": optimizer})
    assert_close(layer, Layer(W, [XS[0]]))


def test_each_examples_gradient_passes_through_a_traced_call_that_they_share():
    shared = eg.function(lambda w: eg.while_loop(lambda i, w: i < 2, lambda i, w: (i + 1, eg.tanh(w)), (0, w))[1])
    gradient = eg.grad(lambda w, x: eg.sum(x @ shared(w)) ** 2)
    assert_close(eg.vmap(gradient, (None, 0))(W, XS), eg.stack([gradient(W, x) for x in XS]))


@pytest.mark.parametrize("kind", ["tensor", "array", "variable", "mesh"])
@pytest.mark.parametrize("count", [0, np.zeros((), int)])
def test_scan_may_write_to_its_carry_and_the_first_value_stays(module_ctx, kind, count):
    def body(carry, i):
        ys, count = carry
        ys[i] = eg.tanh(ys[i - 1])
        count += 1
        return (ys, count), ys[i]

    def run(start):
        (ys, turns), rows = eg.scan(body, (start, count), eg.arange(1, 4))
        return ys, turns, rows

    mesh, expected = eg.Mesh(module_ctx.tasks("worker")), XS.copy()
    start = {"tensor": eg.asarray, "array": np.array, "variable": eg.Variable, "mesh": mesh.shard}[kind](XS)
    for i in range(1, 4):
        expected[i] = np.tanh(expected[i - 1])
    for each in (run, eg.function(run)):
        assert_close([*each(start), start, count], [expected, 3, expected[1:], XS, 0])
    assert_close(eg.vmap(lambda x: run(x)[0])(eg.stack([start, start]))[1], expected)
    slopes = np.zeros_like(XS)
    slopes[0] = 1 + np.cumprod(1 - expected[1:] ** 2, 0).sum(0)
    assert_close(eg.grad(lambda x: eg.sum(run(x)[0]))(start), slopes)
