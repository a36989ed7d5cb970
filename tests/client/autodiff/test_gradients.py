import asyncio
import contextlib
import copy
import gc
import threading

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from support import T0, T1, T2

ops = eg.raw_ops
M = np.array([[1, 2], [3, 4]], np.float32)
A = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
B = 10 - A
eagerly_or_traced = pytest.mark.parametrize("wrap", [lambda f: f, lambda f: eg.function(f)], ids=["eager", "traced"])


def gradients(f, *values):
    inputs = [eg.asarray(value) for value in values]
    with eg.GradientTape() as tape:
        tape.watch(inputs)
        result = f(*inputs)
    return [None if each is None else each.numpy() for each in tape.gradient(result, inputs)]


KNOWN = [
    (ops.AddV2, (2.0, 2.0), (1, 1)),
    (ops.Sub, (2.0, 2.0), (1, -1)),
    (ops.Mul, (2.0, 2.0), (2, 2)),
    (ops.Neg, (2.0,), (-1,)),
    (ops.Exp, (2.0,), (7.389056,)),
    (ops.Exp, (0.0,), (1,)),
    (ops.Exp, (-1.0,), (0.367879,)),
    (ops.Sqrt, (2.0,), (0.353553,)),
    (ops.Log1p, (2.0,), (0.333333,)),
    (ops.DivNoNan, (2.0, 2.0), (0.5, -0.5)),
    (ops.MatMul, (A, B), ([[24, 15, 6]] * 3, np.transpose([[12, 15, 18]] * 3))),
    (
        lambda a, b: ops.MatMul(a, b, transpose_a=True, transpose_b=True),
        (A, B),
        (np.transpose([[18, 15, 12]] * 3), [[6, 15, 24]] * 3),
    ),
    (ops.AddV2, (A[:2], A[0]), (np.ones((2, 3)), [2, 2, 2])),
    (ops.BiasAdd, (M, [2.0, 3.0]), (np.ones((2, 2)), [2, 2])),
    (lambda x: x, (3.0,), (1,)),
    (lambda x: x * x + x, (3.0,), (7,)),
]


@eagerly_or_traced
@pytest.mark.parametrize("f, args, expected", KNOWN)
def test_gradients_have_their_known_values(device, wrap, f, args, expected):
    for found, known in zip(gradients(wrap(f), *args), expected, strict=True):
        assert (found.dtype, found.shape) == (np.float32, np.shape(known))
        np.testing.assert_allclose(found, known, rtol=1e-5)


@pytest.mark.parametrize("f, args, expected", KNOWN)
def test_the_checker_finds_the_known_values_numerically(f, args, expected):
    for found, known in zip(eg.check_gradients(f, args), expected, strict=True):
        np.testing.assert_allclose(found, known, rtol=1e-3)


def test_safe_division_by_zero_has_zero_gradients(device):
    assert gradients(ops.DivNoNan, 2.0, 0.0) == [0, 0]


def test_what_the_target_does_not_depend_on_gets_none(device):
    unwatched, unused, x = (eg.asarray(2.0) for _ in range(3))
    with eg.GradientTape(persistent=True) as tape:
        tape.watch([unused, x])
        product = x * unwatched
        blocked = [eg.stop_gradient(x) * 2, eg.astype(eg.astype(x, eg.int32), eg.float32), eg.zeros_like(x), x > 1]
    assert tape.gradient(product, [unwatched, unused]) == [None, None]
    assert tape.gradient(unwatched, unwatched) is None
    assert tape.gradient(blocked, x) is None
    assert tape.gradient(x * 2, x) is None
    assert gradients(lambda a, b: ops.IdentityN([a, b])[1], 1.0, 2.0) == [None, 1]


def test_output_gradients_replace_the_ones(device):
    x = eg.asarray([1.0, 2.0])
    with eg.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = {"square": x * x, "total": eg.sum(x)}
    assert tape.gradient(y["square"], x, [10, 100]).numpy().tolist() == [20, 400]
    assert tape.gradient(y, x, {"total": eg.asarray(5.0), "square": None}).numpy().tolist() == [7, 9]
    with pytest.raises(InvalidArgumentError, match=r"is float32\[3\], but must be float32\[2\]"):
        tape.gradient(y["square"], x, [1, 2, 3])


def test_a_tape_answers_once_unless_it_is_persistent():
    v = eg.Variable(3.0)
    with eg.GradientTape() as tape:
        y = v * v
    with pytest.raises(InvalidArgumentError, match="asarray"):
        tape.gradient(y, [3.0])
    assert tape.gradient(y, v).item() == 6
    with pytest.raises(FailedPreconditionError, match="persistent=True"):
        tape.gradient(y, v)


def test_sources_may_be_nested_repeated_and_intermediate(device):
    v = eg.Variable(3.0)
    with eg.GradientTape() as tape:
        y = v * v
        z = y * y + v
    found = tape.gradient([z, v], {"v": (v, v), "y": [y]})
    first, second = found["v"]
    first += 1
    assert (first.item(), second.item(), found["y"][0].item()) == (111, 110, 18)


def test_the_gradient_uses_a_variable_as_it_was_read(device):
    v = eg.Variable([3.0])
    with eg.GradientTape() as tape:
        y = v * v
        v.assign_add([100.0])
    assert tape.gradient(y, v).item() == 6


def test_a_tape_refuses_what_it_cannot_watch():
    with eg.GradientTape() as tape:
        with pytest.raises(InvalidArgumentError, match="floating-point"):
            tape.watch(eg.asarray([1, 2]))
        with pytest.raises(FailedPreconditionError, match="already recording"), tape:
            pass


@eagerly_or_traced
def test_derivatives_of_any_order(device, wrap):
    f = wrap(lambda x: x * x * x)
    for expected in (12, 12, 6, 0, 0):
        f = eg.grad(f)
        assert f(2.0).item() == expected
    assert wrap(eg.grad(eg.grad(eg.sin)))(eg.asarray(1.0)).item() == pytest.approx(-np.sin(1))


def test_a_persistent_tape_records_its_own_gradients(device):
    v = eg.Variable(2.0)
    with eg.GradientTape(persistent=True) as tape:
        first = tape.gradient(v * v * v, v)
    assert (first.item(), tape.gradient(first, v).item()) == (12, 12)


def test_an_inner_derivative_is_not_confused_with_an_outer_one():
    assert eg.grad(lambda x: x * eg.grad(lambda y: x + y)(x))(5.0).item() == 1
    x = eg.asarray(3.0)
    assert [each.item() for each in eg.grad(lambda a, b: a * a * b, (0, 1))(x, x)] == [18, 9]


def test_value_and_grad_takes_nests_and_passes_extra_results_on():
    def loss(scale, parameters, *, offset):
        parameters["w"] *= scale
        return eg.sum(parameters["w"] * parameters["b"][0]) + offset, "extra"

    parameters = {"w": np.array([1.0, 2.0]), "b": (eg.Variable(np.float64(3)), 7.0)}
    (value, extra), found = eg.value_and_grad(loss, 1, has_aux=True)(2, parameters, offset=1)
    assert (value.item(), extra) == (19, "extra")
    assert (found["w"].numpy().tolist(), [each.item() for each in found["b"]]) == ([6, 6], [6, 0])
    with pytest.raises(InvalidArgumentError, match="among 1 positional"):
        eg.grad(eg.sin, 1)(1.0)
    with pytest.raises(InvalidArgumentError, match="floating-point"):
        eg.grad(eg.sin)(1)


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        y = x
        for _ in range(3000):
            y = y + x
        return y

    assert gradients(chain, 1.0) == [3001]


async def test_a_tape_sees_only_its_own_thread_and_task():
    v, results = eg.Variable(3.0), []

    async def other():
        await started.wait()
        results.append(v * v)

    started = asyncio.Event()
    task = asyncio.create_task(other())
    with eg.GradientTape() as tape:
        started.set()
        await task
        thread = threading.Thread(target=lambda: results.append(v * v))
        thread.start()
        thread.join()
    assert len(results) == 2
    assert tape.gradient(results, v) is None


@eagerly_or_traced
def test_the_gradient_of_a_gather_stays_sparse(device, wrap):
    table = eg.Variable(A)
    with eg.GradientTape() as tape:
        y = [table[[[2], [0]]] * 2, table.gather(eg.asarray([-1], dtype=eg.int32))]
    found = tape.gradient(y, table)
    assert isinstance(found, eg.IndexedSlices)
    assert (found.indices.shape, found.values.shape, found.dense_shape) == ((3,), (3, 3), (3, 3))
    expected = np.array([[2], [0], [3]]) * np.ones_like(A)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(found + A, expected + A)
    update = -(0.5 * found + found / 2)
    assert isinstance(update, eg.IndexedSlices)
    wrap(lambda: table.assign_sub(update))()
    np.testing.assert_array_equal(table, A + expected)


def test_sparse_gradients_meet_dense_ones_and_other_rules():
    def f(x):
        return eg.sin(x)[[1, 1, 0]] * x + x[[2]] ** 2

    assert len(eg.check_gradients(f, [A], order=2)) == 1


@eg.custom_gradient
def exp_passing_through(x):
    return eg.exp(x), lambda dy: dy


@eg.custom_gradient
def softplus(x):
    e = eg.exp(x)
    return eg.log1p(e), lambda dy: dy * (1 - 1 / (1 + e))


@eagerly_or_traced
def test_a_custom_gradient_replaces_the_real_one(device, wrap):
    assert wrap(exp_passing_through)(eg.asarray(1.0)).item() == pytest.approx(np.e)
    assert gradients(wrap(exp_passing_through), 1.0) == [1]
    assert wrap(eg.grad(exp_passing_through))(eg.asarray(1.0)).item() == 1
    assert gradients(wrap(softplus), 100.0) == [1]


@eagerly_or_traced
def test_a_custom_gradient_is_differentiated_through_the_values_that_it_closes_over(wrap):
    assert len(eg.check_gradients(wrap(softplus), [[0.5, -1.0]], order=3)) == 1


@eagerly_or_traced
def test_a_custom_gradient_takes_nests_variables_and_several_results(wrap):
    @eg.custom_gradient
    def f(mode, pair, *, scale):
        assert mode is None
        return (pair["a"] + 0, pair["b"] + 0), lambda da, db: (None, {"b": db + 1, "a": da * scale})

    a, b = eg.Variable(1.0), eg.Variable(2.0)
    with eg.GradientTape() as tape:
        y = wrap(lambda: f(None, {"a": a, "b": b}, scale=5)[0])()
    assert [each.item() for each in tape.gradient(y, [a, b])] == [5, 1]


@eagerly_or_traced
def test_a_custom_gradient_does_not_silently_drop_a_variable_that_it_uses(wrap):
    v, x = eg.Variable(2.0), eg.asarray(3.0)
    f = wrap(eg.custom_gradient(lambda x: (x * v, lambda dy: dy * v)))
    with eg.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = f(x)
    assert tape.gradient(y, x).item() == 2
    with pytest.raises(InvalidArgumentError, match="pass it as a positional argument"):
        tape.gradient(y, v)


@pytest.mark.parametrize(
    "gradient, complaint",
    [
        (None, "its result and a function"),
        (lambda dy: (dy, dy), "a tensor or None for each argument"),
        (lambda dy: eg.sum(dy), r"is float32\[\], but must be float32\[2, 2\]"),
        (lambda dy: np.ones((2, 2)), "eagerly's ops"),
    ],
)
def test_a_custom_gradient_that_does_not_fit_is_refused(gradient, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        gradients(eg.custom_gradient(lambda x: (x, gradient)), M)
    assert gradients(eg.negative, 1.0) == [-1]


def test_an_op_with_no_gradient_runs_but_cannot_be_differentiated_until_it_has_one():
    scale = eg.register_op("ScaleWithLateGradient")(lambda x, *, by=2.0: x * by)
    assert scale(eg.asarray(3.0)).item() == 6
    v, w = eg.Variable(1.0), eg.Variable(1.0)
    with eg.GradientTape(persistent=True) as tape:
        y = scale(v, by=4.0) * w
    assert tape.gradient(y, w).item() == 4
    with pytest.raises(NotFoundError, match="ScaleWithLateGradient has no gradient"):
        tape.gradient(y, v)
    with pytest.raises(InvalidArgumentError, match="must be a function"):
        eg.register_gradient("ScaleWithLateGradient")(None)
    seen = []

    @eg.register_gradient("ScaleWithLateGradient")
    def _(dy, y, x, *, by):
        seen.extend([y.item(), x.item(), by])
        return dy * by

    assert (tape.gradient(y, v).item(), seen) == (4, [4, 1, 4])
    for name in ("ScaleWithLateGradient", "Exp"):
        with pytest.raises(AlreadyExistsError, match=name):
            eg.register_gradient(name)(lambda dy, y, x: dy)


def test_the_checker_flags_wrong_gradients():
    with pytest.raises(AssertionError, match=r"argument 0, is 1 at \[\], but finite differences give 2.718"):
        eg.check_gradients(exp_passing_through, [1.0])
    # The gradient of its sum is right.
    with pytest.raises(AssertionError):
        eg.check_gradients(eg.custom_gradient(lambda x: (x.T, lambda dy: dy)), [M])
    frozen = eg.custom_gradient(lambda x: (x * x, lambda dy: dy * 2 * eg.stop_gradient(x)))
    eg.check_gradients(frozen, [M])
    with pytest.raises(AssertionError, match="derivative 2"):
        eg.check_gradients(frozen, [M], order=2)


@pytest.mark.parametrize("args, argnums", [([1.0, 2.0], 2), ([1.0, 2], 1), ([1, 2], None), (M, None)])
def test_the_checker_refuses_a_bad_index_or_an_integer_input(args, argnums):
    with pytest.raises(InvalidArgumentError):
        eg.check_gradients(eg.multiply, args, argnums=argnums)


def test_each_gradient_op_runs_where_its_forward_op_ran(ctx):
    w0, w1 = eg.Variable(M, device=T0), eg.Variable(M, device=T1)
    with eg.transfer_guard("disallow"):
        with eg.GradientTape() as tape:
            hidden = w0 * w0
            loss = eg.sum(hidden.to_device(T1) @ w1) + eg.sum(hidden).to_device(T1)
        idle = ctx.stats()[eg.asarray(0, device=T2).device.task]["ops"]
        with eg.device(T2):
            found = tape.gradient(loss, [w0, w1])
    assert [str(each.device) for each in found] == [T0, T1]
    assert [each["ops"] for each in ctx.stats().values()][-1] == idle
    np.testing.assert_array_equal(found[0], 2 * M * (M.sum(axis=1) + 1))
    np.testing.assert_array_equal(found[1], (M * M).T @ np.ones((2, 2)))


def test_gradients_pass_through_copies_that_nobody_asked_for(ctx):
    local, remote = eg.asarray(2.0), eg.Variable(3.0, device=T0)
    with eg.GradientTape() as tape, eg.device(T1):
        tape.watch(local)
        y = local * remote
    assert [(each.item(), str(each.device)) for each in tape.gradient(y, [local, remote])] == [(3, T1), (2, T1)]


@contextlib.contextmanager
def no_cycle_collection():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_finished_tape_holds_no_tensor(ctx, persistent):
    def live():
        return sum(each["tensors"] for each in ctx.stats().values())

    v = eg.Variable(M, device=T0)
    with no_cycle_collection():
        before = live()
        with eg.GradientTape(persistent) as tape:
            y = eg.sum(softplus(eg.tanh(v @ v))[eg.asarray([0, 0])] * v[[1, 0]])
        assert live() > before + 2
        found = tape.gradient(y, v)
        if persistent:
            del tape
        assert live() == before + 2
    assert found.shape == (2, 2)


@pytest.mark.parametrize(
    "copied",
    [
        copy.copy,
        copy.deepcopy,
        eg.positive,
        eg.clip,
        lambda x: eg.asarray(x, copy=True),
        lambda x: eg.astype(x, x.dtype),
    ],
)
def test_watching_a_copy_does_not_watch_its_original(copied, device):
    def slope(original):
        perturbed = copied(original)
        with eg.GradientTape() as tape:
            tape.watch(perturbed)
            product = perturbed * original
        return tape.gradient(product, perturbed)

    assert slope(eg.asarray(3.0)).item() == eg.function(slope)(eg.asarray(3.0)).item() == 3
    assert eg.grad(lambda x: copied(x) * x)(3.0).item() == 6


def test_a_loss_that_was_computed_from_fetched_elements_is_refused():
    with pytest.raises(InvalidArgumentError, match="no gradient passes through numpy"):
        eg.grad(lambda x: np.sum(np.sin(x.numpy())))(eg.ones(2))
