"""A dtype that nobody named changes no exact value, and leaves a float32 model float32."""

import numpy as np
import pytest

import eagerly as eg

SECONDS = 1_700_000_060


@pytest.fixture(params=[False, True], ids=["eager", "traced"])
def compiled(request):
    return eg.function if request.param else lambda code: code


EXACT = {
    "comparison": (lambda t: t > 1700000001.0, True),
    "comparison with float32": (lambda t: t > eg.asarray([1.7e9], dtype=eg.float32), True),
    "days": (lambda t: eg.floor((t + 6339) / 86400), 19675),
    "offset": (lambda t: t + 0.5, SECONDS + 0.5),
    "difference from float32": (lambda t: t - eg.asarray([1.7e9], dtype=eg.float32), 60),
    "weak minus float32": (lambda t: t / 1 - eg.asarray(1700000000.0), 60),
    "mean": (lambda t: eg.mean(eg.concat([t, t + 2])), SECONDS + 1),
    "where": (lambda t: eg.where(t > 0, t, 0.5), SECONDS),
    "where of numbers": (lambda t: eg.where(t > 0, 1700000001.0, 0), 1700000001),
    "isin": (lambda t: eg.isin(t, eg.asarray([1.7e9], dtype=eg.float32)), False),
    "asarray": (lambda t: eg.asarray([1700000001.0]) - 1700000000, 1),
    "mixed list": (lambda t: eg.asarray([1700000001, 0.5])[0], 1700000001),
    "huge": (lambda t: eg.asarray(1e300), 1e300),
    "full": (lambda t: eg.full(1, 1700000001.0), 1700000001),
    "arange": (lambda t: eg.arange(1700000000.0, 1700000003.0)[1], 1700000001),
    "linspace": (lambda t: eg.linspace(SECONDS, SECONDS + 2, 3)[1], SECONDS + 1),
    "numpy's sqrt": (lambda t: np.sqrt(t * t), SECONDS),
    "float16 by a large number": (lambda t: eg.asarray([35000], dtype=eg.float16) / 70016, 0.5),
}


@pytest.mark.parametrize("case", EXACT)
def test_exact_values_stay(case, device, compiled):
    code, expected = EXACT[case]
    assert compiled(code)(eg.asarray([SECONDS])).item() == expected


def test_python_types_mean_what_they_do_in_numpy():
    assert [eg.zeros(1, dtype=kind).dtype for kind in (float, complex, int)] == [eg.float64, eg.complex128, eg.int64]
    assert [each.dtype for each in (eg.zeros(1), eg.asarray([0.1, 3e20]), eg.arange(2.0))] == [eg.float32] * 3


def loop(x, n):
    return eg.while_loop(lambda at, y: at < 2, lambda at, y: (at + 1, y * x), (0, n / 2))[1]


STAYS_FLOAT32 = {
    "numpy scalar": lambda x, n: x / np.sqrt(64),
    "numpy scalar first": lambda x, n: np.sqrt(64) * x,
    "positions": lambda x, n: x + eg.sin(n / 10000 ** (n / 8))[None][0],
    "mask": lambda x, n: x + (1 - n) * -1e9,
    "pixels": lambda x, n: eg.astype(n, eg.uint8) / 255,
    "mean": lambda x, n: x * eg.mean(n),
    "product": lambda x, n: eg.stack([n / 2] * 3) @ x,
    "joined": lambda x, n: eg.concat([n / 2, x]),
    "like": lambda x, n: eg.ones_like(n / 2) * x,
    "raw op": lambda x, n: eg.raw_ops.AddV2(n / 2, x),
    "layer": lambda x, n: eg.nn.layer_norm(eg.nn.softmax(n / 2) * x),
    "function result": lambda x, n: eg.function(lambda n: n / 2)(n) * x,
    "function argument": lambda x, n: eg.function(lambda a, b: x * a * b)(n / 2, np.sqrt(2)),
    "signature": lambda x, n: eg.function(eg.negative, input_signature=[eg.TensorSpec(None)])(n / 2),
    "cond": lambda x, n: eg.cond(n[0] > 0, lambda: n / 2, lambda: x),
    "loop": loop,
    "gradient": lambda x, n: eg.grad(lambda x: eg.sum(x * (n / 2)))(x),
}


@pytest.mark.parametrize("case", STAYS_FLOAT32)
def test_a_float32_model_stays_float32(case, device, compiled):
    code = compiled(STAYS_FLOAT32[case])
    assert code(eg.ones(3), eg.arange(3)).dtype == eg.float32


def test_a_float64_that_the_user_chose_wins(device):
    x, halves = eg.ones(3), eg.arange(3) / 2
    chosen = [eg.astype(halves, eg.float64), eg.asarray(halves, dtype=float), halves + np.zeros(3), eg.Variable(halves)]
    assert [(x * each).dtype for each in chosen] == [eg.float64] * 4
    assert eg.result_type(x, halves) == eg.float32


def test_a_variable_takes_a_weak_update_and_a_weak_tensor_keeps_its_digits(device):
    v, step, seconds = eg.Variable([1.0, 1.0]), eg.Variable(2), eg.asarray([SECONDS]) / 1
    v.assign_sub(eg.arange(2) / step)
    v *= 1 / step
    seconds += eg.ones(1)
    assert (v.numpy().tolist(), v.dtype, seconds.item()) == ([0.5, 0.25], eg.float32, SECONDS + 1)


def test_a_mean_of_integers_over_members_is_exact(ctx):
    means = eg.collectives.all_reduce([eg.asarray(SECONDS + 2 * at, device=ctx.tasks()[at]) for at in (0, 1)], "mean")
    assert [(mean.item(), (mean * eg.ones(())).dtype) for mean in means] == [(SECONDS + 1, eg.float32)] * 2


def test_libraries_get_a_namespace_with_numpys_defaults():
    xp = eg.ones(1).__array_namespace__()
    made = [xp.zeros(1), xp.asarray([0.1]), xp.full(1, 0.1), xp.arange(2.0), xp.eye(1), xp.linspace(0, 1, 2)]
    assert {each.dtype for each in made} == {xp.__array_namespace_info__().default_dtypes()["real floating"]}
    assert [each.dtype for each in (made[0], xp.arange(2), xp.full(1, 1))] == [eg.float64, eg.int64, eg.int64]
    assert xp.sum is eg.sum


def test_a_saved_weak_tensor_is_restored_into_a_float32_variable(tmp_path):
    eg.checkpoint.save(tmp_path / "run", {"accuracy": eg.asarray(1) / 2})
    eg.checkpoint.restore(tmp_path / "run", {"accuracy": (accuracy := eg.Variable(0.0))})
    assert accuracy.item() == 0.5
