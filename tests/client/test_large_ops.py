"""Large ops run together in tiles, and write over inputs that have died. No value that lives on may change."""

import numpy as np
import pytest

import eagerly as eg
from support import T0, T1

SHAPE = (600, 700)
_rng = np.random.default_rng(0)
A, B = _rng.normal(size=SHAPE), _rng.normal(size=SHAPE)


def run_program(seed, values):
    """Random ops on a pool of values, some of which are dropped, viewed or written to on the way."""
    rng, pool = np.random.default_rng(seed), list(values)
    steps = [
        lambda x, y: np.tanh(x * 0.5 + y) - x,
        lambda x, y: np.where(x > y, x, y[0]) + y[:, :1],
        lambda x, y: (x + y).astype(np.float32).astype(np.float64),
        lambda x, y: x[::-1] - y,
        lambda x, y: (x.reshape(SHAPE[::-1]).T + y).copy(),
        lambda x, y: ((x * 9).astype(np.int64) // 4 + 1) * 0.25,
    ]
    for _ in range(12):
        first, second, target = rng.integers(len(pool), size=3)
        if rng.random() < 0.3:
            pool[target][rng.integers(SHAPE[0])] = pool[first][0] + 1
            pool[target][pool[second] > 1] = 0.5
        else:
            pool[target] = steps[rng.integers(len(steps))](pool[first], pool[second])
    return pool


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_give_numpys_answers(module_ctx, seed):
    expected = run_program(seed, [A.copy(), B.copy(), A + B])
    a, b = (eg.asarray(each, device=T0) for each in (A, B))

    def program(a, b):
        return run_program(seed, [a * 1, b * 1, a + b])

    for each in (program, eg.function(program)):
        for found, wanted in zip(each(a, b), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-12, atol=1e-12)
    np.testing.assert_array_equal(a.numpy(), A)


@pytest.mark.parametrize(
    "keep",
    [
        lambda x: eg.reshape(x, (-1,), copy=True),
        lambda x: eg.raw_ops.Reshape(x, (-1,)),
        lambda x: eg.raw_ops.Identity(x),
        lambda x: eg.Variable(x),
        lambda x: x.to_device(T1),
        lambda x: x.numpy(),
    ],
)
def test_memory_that_something_else_holds_is_not_written_over(any_ctx, keep):
    for change in (lambda x: x + 1, lambda x: eg.raw_ops.TensorScatterUpdate(x, np.array([[0, 0]]), np.array([9.0]))):
        x = eg.asarray(A, device=T0) * 2
        kept = keep(x)
        x = change(x)
        assert x.numpy()[0, 0] != 2 * A[0, 0]
        np.testing.assert_array_equal(np.asarray(kept).ravel(), 2 * A.ravel())


def test_an_error_in_the_middle_spoils_only_what_depends_on_it(ctx):
    x = eg.asarray(np.arange(A.size), device=T0)
    before, failed, after = x * 0.5, (x + 1) // x * 2.0, x * 0.25
    with pytest.raises(eg.errors.InvalidArgumentError, match="division by zero") as caught:
        failed.numpy()
    assert caught.value.op == "FloorDiv"
    np.testing.assert_array_equal((before + after).numpy(), np.arange(A.size) * 0.75)


def test_a_loop_fills_an_array_without_changing_the_one_that_it_was_given(module_ctx):
    empty = eg.zeros((40, 4096), dtype=eg.float64, device=T0)

    def body(i, rows):
        rows[i] = rows[i - 1] + 1
        return i + 1, rows

    np.testing.assert_array_equal(eg.while_loop(lambda i, _: i < 40, body, (0, empty))[1].numpy()[:, 5], range(1, 41))
    assert not empty.numpy().any()


def test_a_worker_with_several_threads_shares_out_the_tiles():
    with eg.LocalCluster(workers=1, threads=2) as cluster, eg.connect(cluster):
        x = eg.asarray(np.tile(A, (4, 1)), device=T0)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose((eg.log(x) + 1 / (x * 0)).numpy(), np.log(x.numpy()) + 1 / (x.numpy() * 0))


def test_a_local_write_leaves_alone_whatever_still_holds_the_old_value():
    x = eg.asarray(A)
    for hold in (lambda: x.numpy(), lambda: eg.asarray(x, copy=True), lambda: eg.Variable(x), lambda: +x):
        held, before = hold(), x.numpy().copy()
        x[0, 0] += 1
        np.testing.assert_array_equal(np.asarray(held), before)
        assert x[0, 0] == before[0, 0] + 1
    with pytest.raises(eg.errors.InvalidArgumentError):
        x[[0, 600]] = 0.0
    assert x[0, 1] == A[0, 1]


@pytest.mark.parametrize("axis", [None, 0, 1, (0, 2), -1])
@pytest.mark.parametrize("scale", [1, 1e30])
def test_the_spread_of_a_large_array(ctx, axis, scale):
    x = (np.random.default_rng(0).normal(3, size=(1001, 100, 9)) * scale).astype(np.float32)
    found = eg.std(eg.asarray(x, device=T0), axis=axis)
    np.testing.assert_allclose(found.numpy(), x.astype(np.float64).std(axis), rtol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("place", "dtype", "count"),
    [("worker", np.float32, 300), ("client", np.float16, 12), ("mesh", np.float16, 12), ("replicas", np.float64, 12)],
)
def test_the_gradients_of_many_slices_add_up(module_ctx, place, compiled, dtype, count):
    keys = [np.s_[:, 3::7], np.s_[5:400, ::-1], np.s_[None, 7], np.s_[...], *(np.s_[at % 9] for at in range(count))]
    x = A.astype(dtype)
    expected = np.zeros(SHAPE)
    for key in keys:
        expected[key] += 2 * x[key].astype(np.float64)

    def slope(x):
        with eg.GradientTape() as tape:
            tape.watch(x)
            squares = [x[key] * x[key] for key in keys]
        return tape.gradient(squares, x)

    makers = {
        "client": lambda _: "/job:localhost",
        "worker": lambda _: T0,
        "mesh": eg.Mesh,
        "replicas": eg.ParallelDevice,
    }
    device = makers[place]([T0, T1])
    with eg.device(device):
        found = (eg.function(slope) if compiled else slope)(eg.asarray(x, device=device))
    for each in device.unpack(found) if place == "replicas" else [found]:
        assert each.dtype == dtype
        np.testing.assert_allclose(np.asarray(each), expected, rtol=4 * np.finfo(dtype).eps)


def test_a_slices_gradient_is_not_added_into_the_one_that_was_given(module_ctx):
    x, given = eg.asarray(A, device=T0), eg.asarray(B, device=T0) + 0
    with eg.GradientTape() as tape:
        tape.watch(x)
        targets = [x[0], x[1], x + 1]
    found = tape.gradient(targets, x, output_gradients=[None, None, given])
    np.testing.assert_array_equal(np.asarray(found), B + (np.arange(SHAPE[0]) < 2)[:, None])
    np.testing.assert_array_equal(np.asarray(given), B)


def test_the_gradients_of_slices_can_be_differentiated_and_mapped(module_ctx):
    slope = eg.grad(lambda x: eg.sum(x[0] * x[1]) + eg.sum(x[1] ** 3))
    x, expected = eg.asarray(A, device=T0), np.zeros(SHAPE)
    expected[0], expected[1] = 1, 1 + 6 * A[1]
    np.testing.assert_allclose(np.asarray(eg.grad(lambda x: eg.sum(slope(x)))(x)), expected)
    expected[0], expected[1] = B[1], B[0] + 3 * B[1] ** 2
    np.testing.assert_allclose(np.asarray(eg.vmap(slope)(eg.stack([x, eg.asarray(B, device=T0)])))[1], expected)


def layer(x, approximate, mask):
    """Its gradient takes the forward pass's work if both are in one trace."""
    q = eg.nn.gelu(x, approximate=approximate)
    return eg.nn.attention(q, x, x[..., :20], mask=mask, causal=approximate)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("case", ["plain", "large scores", "masked", "overflow", "transposed"])
def test_a_trace_that_keeps_work_for_its_gradient_gives_the_same_bits(module_ctx, approximate, case):
    x = np.random.default_rng(0).normal(size=(5, 70, 6, 48)).astype(np.float32)
    x *= {"large scores": 30, "overflow": 1e19}.get(case, 1)
    mask = np.arange(70) > 3 if case == "masked" else None

    def both(x):
        with eg.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = layer(eg.permute_dims(x, (0, 2, 1, 3)) if case == "transposed" else x, approximate, mask)
            targets = y, y[::2] * 3
        return y, *(tape.gradient(each, x) for each in targets)

    given = eg.asarray(x, device=T0)
    for traced, eager in zip(eg.function(both)(given), both(given), strict=True):
        assert np.isfinite(eager.numpy()).all()
        np.testing.assert_array_equal(traced.numpy(), eager.numpy())


@pytest.mark.parametrize("compiled", [False, True])
def test_ops_on_views_in_any_order_of_axes(module_ctx, compiled):
    images = A.reshape(6, 100, 1, 35, 20)

    def program(x, xp):
        first, other = xp.permute_dims(x + 1, (0, 4, 2, 1, 3)), xp.permute_dims(x * 2, (0, 4, 2, 1, 3))
        usual = xp.reshape(x - 1, first.shape)
        y = xp.tanh(first) * other + first[:1, :, :, :1, :1]
        z = xp.where(y > 0, y, usual)
        y[2] = 7
        return y, z, xp.reshape(other * other, (-1,)), np.pad(other - 1, 1), other

    found = (eg.function if compiled else lambda f: f)(lambda x: program(x, eg))(eg.asarray(images, device=T0))
    for each, expected in zip(found, program(images, np), strict=True):
        np.testing.assert_array_equal(each.numpy(), expected)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float32, np.int64, np.complex64, np.complex128])
def test_where_keeps_every_bit(module_ctx, dtype):
    x, y = np.abs(A * 3).astype(dtype), np.abs(B[0] * 3).astype(dtype)
    if x.dtype.kind == "f":
        x[0, :3], y[:3] = [np.nan, -0.0, np.inf], [-0.0, -np.inf, np.nan]
    for t, e in [(x, y), (y, x[::-1]), (y[0], y[1])]:
        found = eg.where(eg.asarray(B > 0, device=T0), eg.asarray(t, device=T0), e)
        assert found.numpy().tobytes() == np.where(B > 0, t, e).tobytes()


@pytest.mark.parametrize("exponent", [3, 4])
def test_small_powers_are_rounded_once(module_ctx, exponent):
    x = (A * 10.0 ** _rng.integers(-14, 14, SHAPE)).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = (x.astype(np.longdouble) ** exponent).astype(np.float32)
    np.testing.assert_array_equal((eg.asarray(x, device=T0) ** exponent).numpy(), expected)
