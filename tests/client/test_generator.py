"""`eg.random.default_rng` against NumPy's generator, and random numbers of every kind on a mesh."""

import inspect

import numpy as np
import pytest
from scipy import stats

import eagerly as eg
from eagerly import errors
from meshes import assert_same, scatter
from support import T0, T1, T2

CALLS = {
    "beta": (2, 3), "binomial": (20, 0.3), "chisquare": (3,), "exponential": (2,), "f": (4, 9), "gamma": (2, 3),
    "geometric": (0.2,), "gumbel": (1, 2), "hypergeometric": (10, 20, 7), "integers": (-3, 9), "laplace": (1, 2),
    "logistic": (1, 2), "lognormal": (1, 0.5), "logseries": (0.7,), "negative_binomial": (5, 0.4),
    "noncentral_chisquare": (3, 2), "noncentral_f": (3, 9, 2), "normal": (1, 2), "pareto": (3,), "poisson": (4,),
    "power": (3,), "random": (), "rayleigh": (2,), "standard_cauchy": (), "standard_exponential": (),
    "standard_gamma": (2,), "standard_normal": (), "standard_t": (3,), "triangular": (0, 1, 4), "uniform": (-1, 3),
    "vonmises": (1, 2), "wald": (1, 2), "weibull": (2,), "zipf": (2,), "dirichlet": ([1, 2, 5],),
    "multinomial": (9, [0.2, 0.5, 0.3]), "multivariate_hypergeometric": ([4, 9, 6], 7),
    "multivariate_normal": ([1, -1], [[2, 1], [1, 3]]), "choice": ([1.5, 2.5, 7.0],),
}  # fmt: skip
LARGE = 300_001


@pytest.fixture
def mesh(module_ctx):
    yield eg.Mesh([T0, T1, T2])
    module_ctx.sync()


def test_it_has_every_method_of_numpys_with_its_arguments():
    for name in [name for name in dir(np.random.Generator) if name[0] != "_" and name != "bit_generator"]:
        ours = inspect.signature(getattr(eg.random.Generator, name)).parameters
        theirs = inspect.getdoc(getattr(np.random.Generator, name)).partition("\n\n")[0]
        assert all(parameter in theirs for parameter in list(ours)[1:]), name


@pytest.mark.parametrize("name", CALLS)
def test_a_distribution_is_numpys(name):
    ours, theirs = (getattr(rng, name) for rng in (eg.random.default_rng(0), np.random.default_rng(1)))
    expected = theirs(*CALLS[name], size=3000)
    for parameters in (CALLS[name], [eg.asarray(np.array(each)) for each in CALLS[name]]):
        found = ours(*parameters, size=3000).numpy()
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert np.min(stats.ks_2samp(found, expected, method="asymp").pvalue) > 1e-4
    assert ours(*CALLS[name]).shape == expected.shape[1:]


def test_dtypes_bounds_and_out():
    rng = eg.random.default_rng(0)
    assert rng.random(3, np.float32).dtype == rng.standard_normal(3, dtype="float32").dtype == np.float32
    assert set(rng.integers(254, 256, 99, np.uint8).numpy()) == {254, 255}
    assert set(rng.integers(2, size=99, endpoint=True).numpy()) == {0, 1, 2}
    assert set(rng.integers(2, size=99, dtype=bool).numpy()) == {False, True}
    assert rng.integers(2**64, size=99, dtype=np.uint64).numpy().max() > 2**63
    assert rng.integers([0, 10], [1, 11], (2, 2)).numpy().tolist() == [[0, 10], [0, 10]]
    out = eg.zeros(5, dtype=eg.float64)
    assert rng.random(out=out) is out and out.numpy().all()
    assert len(rng.bytes(5)) == 5


def draws(rng, put):
    rates, table = np.linspace(0, 50, LARGE), np.arange(LARGE * 2.0).reshape(-1, 2)
    shuffled = put(table)
    rng.shuffle(shuffled)
    return [
        rng.random((LARGE, 2), np.float32),
        rng.normal(1, 2, (2, LARGE)),
        rng.uniform([0, 5], [1, 9], (LARGE, 2)),
        rng.integers(200, size=4 * LARGE, dtype=np.uint8),
        rng.poisson(put(rates)),
        rng.gamma([1, 2, 3], size=(LARGE // 3, 3)),
        rng.dirichlet([1, 2, 3], LARGE // 3),
        rng.permutation(LARGE),
        rng.choice(10**9, LARGE, replace=False),
        rng.choice(put(rates), LARGE),
        rng.choice(3, LARGE, p=[0.5, 0.25, 0.25]),
        rng.permuted(put(table), axis=1),
        shuffled,
    ]


def test_a_mesh_gives_the_numbers_of_one_device_and_keeps_them_split(mesh):
    cuts = np.random.default_rng(0)
    found = draws(eg.random.default_rng(5, device=mesh), lambda x: scatter(mesh, x, cuts, 0))
    for ours, expected in zip(found, draws(eg.random.default_rng(5), eg.asarray), strict=True):
        assert ours.sharding.axis is not None
        assert_same(mesh, ours, expected.numpy(), rtol=0)
    assert_same(mesh, eg.random.default_rng(5, device=mesh).random(4), eg.random.default_rng(5).random(4).numpy())


def test_blocks_calls_seeds_and_children_share_no_numbers():
    rng = eg.random.default_rng(0)
    values = np.concatenate([each.random(140_000) for each in (rng, rng, eg.random.default_rng(1), *rng.spawn(2))])
    assert len(np.unique(values)) == len(values)


@pytest.mark.parametrize("count", [0, 1, 1000, 65_537, LARGE])
def test_a_permutation_has_each_position_once(count):
    assert np.array_equal(np.sort(eg.random.default_rng(0).permutation(count).numpy()), np.arange(count))


def test_a_large_permutation_keeps_nothing_of_the_order():
    order = eg.random.default_rng(0).permutation(LARGE).numpy()
    side = int(np.ceil(np.sqrt(LARGE)))
    for first, second in [(np.arange(LARGE), order), (order[1:], order[:-1]), (order[side:], order[:-side])]:
        for cell in (lambda x: x * 30 // LARGE, lambda x: x % side):
            assert (
                stats.chi2_contingency(stats.contingency.crosstab(cell(first) % 30, cell(second) % 30).count)[1] > 1e-4
            )


def test_choices_follow_their_weights():
    rng, p = eg.random.default_rng(0), [0.6, 0, 0.3, 0.1]
    assert np.allclose(np.bincount(rng.choice(4, 20_000, p=p).numpy()) / 20_000, p, atol=0.02)
    pairs = np.array([rng.choice(4, 2, replace=False, p=p).numpy() for _ in range(400)])
    assert (pairs[:, 0] != pairs[:, 1]).all() and 1 not in pairs
    assert np.allclose(np.bincount(pairs[:, 0]) / 400, p, atol=0.08)
    assert rng.choice(np.ones((2, 5)), (3, 4), axis=1).shape == (2, 3, 4)


@pytest.mark.parametrize("kind", [list, np.array, eg.asarray, eg.Variable])
def test_shuffle_works_in_place(kind):
    x = kind(list(range(20)))
    eg.random.default_rng(0).shuffle(x)
    assert np.asarray(x).tolist() == eg.random.default_rng(0).permutation(20).numpy().tolist() != list(range(20))


@pytest.mark.parametrize("keeps_state", [True, False])
@pytest.mark.parametrize("place", ["worker", "mesh"])
def test_a_traced_function_goes_on_with_the_sequence(mesh, place, keeps_state):
    device = mesh if place == "mesh" else T1
    rng, plain = eg.random.default_rng(3, device=device if keeps_state else None), eg.random.default_rng(3)
    draw = eg.function(lambda: rng.normal(size=LARGE))
    with eg.device(device):
        for found in (draw(), draw(), rng.normal(size=LARGE), draw()):
            assert found.device == eg.zeros(1).device
            np.testing.assert_array_equal(found.numpy(), plain.normal(size=LARGE).numpy())


def test_members_of_a_parallel_device_differ(module_ctx):
    replicas = eg.ParallelDevice([T0, T1])
    for seed, device in enumerate([None, replicas]):
        rng = eg.random.default_rng(seed, device=device)
        draw = eg.function(lambda rng=rng: rng.random())
        with eg.device(replicas):
            values = [part.item() for each in (rng.random(), draw(), draw()) for part in replicas.unpack(each)]
        assert len(set(values)) == 6


def test_a_checkpoint_resumes_the_sequence(tmp_path):
    rng, other = eg.random.default_rng(0), eg.random.default_rng()
    rng.random()
    eg.checkpoint.save(tmp_path / "a", {"rng": rng.state})
    eg.checkpoint.restore(tmp_path / "a", {"rng": other.state})
    assert other.random().item() == rng.random().item()


def test_gradients_reach_the_parameters_of_a_normal():
    scale = eg.Variable(np.array([1.0, 2.0]))
    with eg.GradientTape() as tape:
        x = eg.random.default_rng(0).normal(0, scale)
    np.testing.assert_allclose(tape.gradient(x, scale).numpy(), x.numpy() / [1, 2])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda rng: rng.normal(0, -1), "scale < 0"),
        (lambda rng: rng.normal(0, eg.asarray(-1.0)), "scale < 0"),
        (lambda rng: rng.poisson([1, -1]), "lam < 0"),
        (lambda rng: rng.poisson(eg.asarray([1.0, -1.0])), "lam < 0"),
        (lambda rng: rng.poisson([1, 2], 3), "size"),
        (lambda rng: rng.poisson("many"), "real numbers"),
        (lambda rng: rng.random(-1), "negative"),
        (lambda rng: rng.random(2, int), "dtype"),
        (lambda rng: rng.integers(3, 3), "low > high"),
        (lambda rng: rng.choice(3, 4, replace=False), "cannot choose 4 of 3"),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), "add up to 1"),
        (lambda rng: rng.choice(2, p=eg.asarray([0.5, 0.6])), "add up to 1"),
        (lambda rng: rng.multivariate_normal([0, 0], [[1, 2], [2, 1]], check_valid="raise"), "semidefinite"),
        (lambda rng: eg.random.default_rng(-1), "a seed is"),
    ],
)
def test_bad_arguments(call, complaint):
    with pytest.raises(errors.InvalidArgumentError, match=complaint):
        call(eg.random.default_rng(0))


def truncated(shape, seed, device, dtype):
    keys = np.array([seed], np.uint64), np.array([2**64 - 9, 9], np.uint64), np.int32(1)
    return eg.raw_ops.StatelessTruncatedNormalV2(shape, *keys, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("draw", "dtype"),
    [
        *(
            (draw, dtype)
            for draw in (eg.random.normal, eg.random.uniform, truncated)
            for dtype in ("float32", "float64")
        ),
        (lambda shape, **options: eg.random.randint(-5, 99, shape, **options), "int64"),
        (lambda shape, **options: eg.random.randint(-(2**63), 2**62, shape, **options), "int64"),
    ],
)
def test_seeded_functions_give_the_same_values_on_a_mesh(mesh, draw, dtype):
    for shape in [(LARGE,), (2, LARGE // 2 + 1)]:
        found = draw(shape, seed=3, device=mesh, dtype=dtype)
        assert found.sharding.axis is not None
        assert_same(mesh, found, draw(shape, seed=3, device=None, dtype=dtype).numpy(), rtol=0)


def test_a_member_draws_only_its_piece(mesh, module_ctx):
    def traffic():
        module_ctx.sync()
        return sum(each["bytes_sent"] for each in module_ctx.stats().values())

    before = traffic()
    with eg.device(mesh):
        first, second = (eg.random.uniform(LARGE, dtype="float64") for _ in range(2))
        kept = eg.nn.dropout(first + 1, 0.25) > 0
        drawn = [eg.random.normal(LARGE, seed=0), eg.random.default_rng(0).permutation(LARGE), first, kept]
    assert traffic() - before < 100_000
    assert [each.sharding.axis for each in drawn] == [0] * 4
    assert len(np.unique([first.numpy(), second.numpy()])) == 2 * LARGE
    shuffled = eg.random.permutation(first)
    assert shuffled.sharding.axis == 0 and not np.array_equal(shuffled.numpy(), first.numpy())
    assert np.array_equal(np.sort(shuffled.numpy()), np.sort(first.numpy()))
    assert abs(kept.numpy().mean() - 0.75) < 0.01


@pytest.mark.parametrize("wrap", [lambda function: function, eg.function])
def test_dropout_draws_for_the_pieces_as_they_lie(mesh, module_ctx, wrap):
    def traffic():
        module_ctx.sync()
        return sum(each["bytes_sent"] for each in module_ctx.stats().values())

    @wrap
    def dropped(x):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = eg.nn.dropout(x, 0.5)
        return y, tape.gradient(y, x)

    x = mesh.shard(np.ones((600, 600)), 1)
    before = traffic()
    (first, gradient), (second, _) = dropped(x), dropped(x)
    assert traffic() - before < 100_000
    assert first.sharding == x.sharding and abs(first.numpy().mean() - 1) < 0.02
    assert np.array_equal(first.numpy(), gradient.numpy()) and not np.array_equal(first.numpy(), second.numpy())


def test_each_turn_of_a_loop_on_a_worker_draws_anew(module_ctx):
    rng, plain = eg.random.default_rng(0, device=T1), eg.random.default_rng(0)

    @eg.function
    def total(x):
        return eg.while_loop(lambda turn, x: turn < 3, lambda turn, x: (turn + 1, x + rng.random()), (0, x))[1]

    assert total(eg.zeros((), dtype=eg.float64, device=T1)).item() == sum(plain.random().item() for _ in range(3))
