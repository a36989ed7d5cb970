"""eg.random: distributions, seeds and devices."""

import math

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError
from eagerly_core.philox import Stream
from support import T0, T1

DRAWS = {
    "normal": lambda **options: eg.random.normal((4, 5), 1, 2, **options),
    "uniform": lambda **options: eg.random.uniform((4, 5), -1, 1, **options),
    "randint": lambda **options: eg.random.randint(-9, 99, (4, 5), **options),
    "permutation": lambda **options: eg.random.permutation(20, **options),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def test_philox_gives_the_published_answer_for_zeros():
    assert Stream(0, 0).words(4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@each_draw
def test_a_seed_gives_the_same_values_on_any_device(draw, device):
    here, at_home = draw(seed=7), draw(seed=7, device="/job:localhost")
    assert (str(here.device), at_home.device.task) == (device, "/job:localhost/replica:0/task:0")
    np.testing.assert_array_equal(here.numpy(), at_home.numpy())
    np.testing.assert_array_equal(here.numpy(), draw(seed=eg.asarray(7, dtype=eg.int32)).numpy())
    assert (here.numpy() != draw(seed=8).numpy()).any()
    np.testing.assert_array_equal(draw(seed=0).numpy(), draw(seed=0).numpy())


@each_draw
def test_calls_without_a_seed_differ(draw, device):
    assert (draw().numpy() != draw().numpy()).any()


@each_draw
def test_a_traced_function_draws_anew_on_each_call_unless_seeded(draw, device):
    unseeded, seeded = eg.function(lambda: [draw(), draw()]), eg.function(lambda seed: draw(seed=seed))
    assert len({each.numpy().tobytes() for each in [*unseeded(), *unseeded()]}) == 4
    for seed in (1, 2):
        np.testing.assert_array_equal(seeded(eg.asarray(seed)).numpy(), draw(seed=seed).numpy())


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("wrap", [lambda function: function, eg.function], ids=["eager", "traced"])
def test_each_replica_draws_its_own_values(wrap, seed, ctx):
    replicas = eg.ParallelDevice([T0, T1])
    for draw in [*DRAWS.values(), lambda seed: eg.nn.dropout(eg.ones(64), seed=seed)]:
        with eg.device(replicas):
            drawn = wrap(lambda draw=draw: draw(seed=seed))()
        first, second = replicas.unpack(drawn)
        assert (first.numpy() != second.numpy()).any()


@pytest.mark.parametrize("dtype", [eg.float32, eg.float64])
@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda n, **k: eg.random.normal((n,), 3, 2, **k), np.vectorize(lambda x: math.erfc((3 - x) / 8**0.5) / 2)),
        (lambda n, **k: eg.random.uniform(n, -2, 6, **k), lambda x: (x + 2) / 8),
    ],
)
def test_values_pass_the_kolmogorov_smirnov_test(draw, distribution, dtype):
    count = 50_001
    values = draw(count, dtype=dtype, seed=1).numpy()
    assert values.dtype == dtype
    assert np.abs(distribution(np.sort(values)) - np.arange(count) / count).max() < 1.63 / count**0.5
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", [eg.float16, eg.bfloat16])
def test_narrow_uniform_values_stay_below_one(dtype):
    values = eg.random.uniform(20_000, dtype=dtype, seed=1).numpy()
    assert values.dtype == dtype
    assert 0 <= values.min() < 0.01 and 0.99 < values.max() < 1


def test_randint_covers_its_range_evenly():
    values = eg.random.randint(-128, 128, 256 * 400, dtype=eg.int8, seed=1).numpy()
    counts = np.bincount(values.astype(int) + 128, minlength=256)
    assert values.dtype == np.int8
    assert 300 < counts.min() <= counts.max() < 500
    widest = eg.random.randint(-(2**63), 2**63 - 1, 1000, seed=1).numpy()
    assert 400 < (widest < 0).sum() < 600


def test_permutation_reorders_rows_and_passes_gradients(device):
    rows = eg.reshape(eg.arange(20.0), (10, 2))
    order = eg.random.permutation(10, seed=3).numpy()
    assert sorted(order) == list(range(10))
    np.testing.assert_array_equal(eg.random.permutation(rows, seed=3).numpy(), rows.numpy()[order])
    eg.check_gradients(lambda x: eg.random.permutation(x, seed=3) * np.arange(4.0), [np.arange(4.0)])


def test_every_order_of_three_is_about_equally_likely():
    orders = [eg.random.permutation(3, seed=seed).numpy() for seed in range(300)]
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 6
    assert counts.min() > 25


def test_empty_and_scalar_shapes(device):
    assert eg.random.normal(seed=1).numpy().shape == eg.random.randint(0, 2).numpy().shape == ()
    assert eg.random.normal((0, 3)).numpy().shape == eg.random.uniform((0, 3)).numpy().shape == (0, 3)
    assert eg.random.permutation(0).numpy().shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eg.random.normal((2, -1)), "cannot be negative"),
        (lambda: eg.random.normal(2, std=-1), "std must not be negative"),
        (lambda: eg.random.normal(2, dtype=eg.int32), "use one of bfloat16, float16, float32, float64"),
        (lambda: eg.random.uniform((2,), 3, 1), "low must not exceed high"),
        (lambda: eg.random.uniform(2, seed=0.5), "the seed must be an integer"),
        (lambda: eg.random.uniform(2, seed=2**64), "fits in int64"),
        (lambda: eg.random.randint(3, 3), "low < high"),
        (lambda: eg.random.randint(0, 300, dtype=eg.uint8), "high <= 256"),
        (lambda: eg.random.permutation(-1), "must not be negative"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, message, device):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


@pytest.mark.parametrize("draw", [eg.random.normal, eg.random.uniform])
def test_a_call_in_numpys_order_is_refused(draw):
    for args in [(0, 1, 1000), (0, 1), (2, 5, 1000), (-1.0, 1.0, (2, 3))]:
        with pytest.raises(InvalidArgumentError, match="takes the shape first"):
            draw(*args)
    assert draw(1000, 0, 1).shape == draw((1000,), 2, 5).shape == draw(1000, 2.0, 5.0).shape == (1000,)


@pytest.mark.parametrize(
    "draw", [lambda x, **k: eg.random.normal(mean=x, **k), lambda x, **k: eg.random.uniform(low=x, **k)]
)
def test_each_element_of_an_array_of_parameters_gets_its_own_draw(draw, device):
    expected = draw(0, shape=(2, 3), seed=1).numpy()
    np.testing.assert_array_equal(draw(eg.zeros((2, 3)), seed=1), expected, strict=True)
    np.testing.assert_array_equal(draw([0, 0, 0], shape=(2, 1), seed=1), expected, strict=True)
    traced = eg.function(lambda x: draw(x, shape=3, seed=1), input_signature=[eg.TensorSpec((None, 1), eg.float32)])
    np.testing.assert_array_equal(traced(eg.zeros((2, 1))), expected, strict=True)
    assert len(set(draw(eg.zeros(3), seed=2).numpy())) == 3


@pytest.mark.parametrize(("dtype", "end"), [(eg.float16, 5e4), (eg.float32, 3e38), (eg.float64, 1e308)])
def test_a_range_may_be_wider_than_the_largest_number(dtype, end, device):
    units, normals = (
        draw(1000, dtype=dtype, seed=1).numpy().astype(float) for draw in (eg.random.uniform, eg.random.normal)
    )
    for bound in (end, eg.asarray(end, dtype=dtype)):
        values = eg.random.uniform(1000, low=-bound, high=bound, dtype=dtype, seed=1).numpy().astype(float)
        np.testing.assert_allclose(values / end, 2 * units - 1, atol=2e-3)
    values, fit = (
        eg.random.normal(1000, mean=-end, std=end, dtype=dtype, seed=1).numpy().astype(float),
        abs(normals - 1) < 1,
    )
    np.testing.assert_allclose(values[fit] / end, normals[fit] - 1, atol=2e-3)


@pytest.mark.parametrize("seed", [1, 2])
def test_randint_covers_a_very_wide_range_evenly(seed, device):
    values = eg.random.randint(-(2**63), 2**62, 30_000, seed=seed).numpy()
    np.testing.assert_allclose(np.bincount(values // 2**62 + 2), [10_000] * 3, rtol=0.03)
    assert len(np.unique(values)) == len(values)
