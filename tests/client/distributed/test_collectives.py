"""Collectives among the devices of one context."""

import os
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import eagerly as eg
from collective_answers import check, check_every_kind, expected
from eagerly import collectives
from eagerly.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from faults import freeze
from support import LOCAL, T0, T1, T2, TASKS

WORKERS = [T0, T1, T2]


def on(devices, *values):
    return [eg.asarray(value, device=device) for device, value in zip(devices, values, strict=True)]


def lists(tensors):
    return [tensor.numpy().tolist() for tensor in tensors]


def of_unknown_size(values, device):
    """A vector whose length only the worker knows."""
    hidden = eg.raw_ops.Reshape(eg.asarray(values, device=device), eg.asarray([-1], device=device))
    assert hidden.shape == (None,)
    return hidden


def assert_the_next_one_works(devices=(T0, T1)):
    assert lists(collectives.all_reduce(on(devices, *[1.0] * len(devices)))) == [len(devices)] * len(devices)


def test_all_reduce_adds_averages_and_multiplies(any_ctx):
    assert lists(collectives.all_reduce(on([T0, T1], 1.0, 2.0))) == [3, 3]
    assert lists(collectives.all_reduce(on([T0, T1], 1.0, 2.0), op="mean")) == [1.5, 1.5]
    assert lists(collectives.all_reduce(on([LOCAL, T1], 7.0, 9.0), op="prod")) == [63, 63]


def test_groups_of_one_to_eight_match_numpy_over_each_transport(connect):
    with connect():
        for size in range(1, 9):
            for shape in [(7,), (20_011,)]:
                check_every_kind([WORKERS[rank % 3] for rank in range(size)], shape, ops=["mean"])


@pytest.fixture(scope="module")
def eight_workers():
    with eg.LocalCluster(workers=8) as cluster:
        yield cluster


def test_eight_separate_workers_match_numpy(eight_workers):
    with eg.connect(eight_workers) as ctx:
        for size in (5, 8):
            check_every_kind(ctx.tasks()[:size], (3,), ops=["sum"])
            check_every_kind(ctx.tasks()[:size], (20_011,), ops=["sum"])


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (1,), (131, 2, 67)], ids=str)
@pytest.mark.parametrize("devices", [WORKERS, [LOCAL, T1, LOCAL, T0], [LOCAL] * 3], ids=["remote", "mixed", "local"])
def test_scalars_empty_tensors_and_sizes_that_do_not_divide(ctx, devices, shape):
    check_every_kind(devices, shape)


def many_chunks():
    return [np.arange(2_300_003) * (rank + 1) for rank in range(3)]


def test_a_tensor_of_many_chunks_is_reduced_over_each_transport(connect):
    with connect():
        check("all_reduce", many_chunks(), WORKERS)


@pytest.mark.parametrize("kind", ["reduce_scatter", "all_gather", "all_to_all", "broadcast"])
def test_a_tensor_of_many_chunks_arrives_whole(ctx, kind):
    check(kind, many_chunks(), WORKERS)


@given(st.integers(1, 20), array_shapes(min_dims=0, min_side=0, max_side=30))
def test_any_size_of_group_and_shape_matches_numpy(size, shape):
    check_every_kind([LOCAL] * size, shape)


@pytest.mark.parametrize("dtype", [eg.bool, eg.int8, eg.uint64, eg.bfloat16, eg.float16, eg.complex128], ids=str)
@pytest.mark.parametrize("length", [5, 70_001])
def test_every_dtype_can_be_reduced_and_moved(ctx, dtype, length):
    arrays = [(np.arange(length) % (rank + 2)).astype(dtype) for rank in range(3)]
    for kind in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"):
        check(kind, arrays, WORKERS)


@pytest.mark.parametrize("kind", ["all_gather", "all_to_all", "broadcast"])
def test_strings_can_be_moved(ctx, kind):
    check(kind, [np.array(["a", "", "c\0" * rank], object) for rank in range(3)], WORKERS)


def test_a_mean_in_half_precision_does_not_overflow(ctx):
    means = collectives.all_reduce(on([T0, T1], np.float16(60000), np.float16(60000)), op="mean")
    assert lists(means) == [60000, 60000] and means[0].dtype == eg.float16


def test_the_mean_of_integers_is_a_float_and_gathered_scalars_are_stacked(ctx):
    assert lists(collectives.all_reduce(on([T0, T1], 1, 2), op="mean")) == [1.5, 1.5]
    assert lists(collectives.all_gather(on([T0, T1], 1, 2))) == [[1, 2], [1, 2]]


@pytest.mark.parametrize("length", [100, 100_000])
def test_members_get_identical_bits_on_every_run_and_wherever_they_are(ctx, length):
    rng = np.random.default_rng(0)
    arrays = [(rng.standard_normal(length) * 10.0 ** rng.integers(-4, 4, length)).astype(np.float32) for _ in range(6)]
    runs = [collectives.all_reduce(on(devices, *arrays)) for devices in (WORKERS * 2, WORKERS * 2, [LOCAL] * 6)]
    assert len({result.numpy().tobytes() for run in runs for result in run}) == 1
    np.testing.assert_allclose(runs[0][0].numpy(), np.sum(arrays, 0, np.float64), rtol=1e-3, atol=1e-2)
    zeros = collectives.all_reduce(on([T0, T1], np.full(length, 0.0), np.full(length, -0.0)), op="min")
    assert zeros[0].numpy().tobytes() == zeros[1].numpy().tobytes()


def test_data_goes_between_the_workers_and_stays_within_twice_the_tensor(ctx):
    nbytes = 3 << 20
    collectives.all_reduce([eg.ones(nbytes // 4, device=device) for device in WORKERS])
    for counters in ctx.stats().values():
        assert nbytes < counters["peer_bytes_sent"] <= 2 * nbytes
        assert counters["bytes_sent"] - counters["peer_bytes_sent"] < 1000


@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"])
def test_a_dict_travels_as_one_op(ctx, kind):
    shapes = {"w": (4, 3), "count": (5,), "big": (1_100_000,), "b": (2,), "empty": (0, 2)}
    arrays = [
        {name: np.random.default_rng(rank).integers(0, 9, shape) for name, shape in shapes.items()} for rank in range(3)
    ]
    arrays = [{name: a if name == "count" else a.astype(np.float32) for name, a in own.items()} for own in arrays]
    members = [
        {name: eg.asarray(own[name], device=device) for name in own}
        for own, device in zip(arrays, WORKERS, strict=True)
    ]
    members[1] = dict(reversed(members[1].items()))
    before = ctx.stats()[TASKS[0]]["ops"]
    results = getattr(collectives, kind)(members)
    assert ctx.stats()[TASKS[0]]["ops"] == before + 1
    assert [list(result) for result in results] == [list(member) for member in members]
    for name in shapes:
        for result, answer in zip(results, expected(kind, [own[name] for own in arrays]), strict=True):
            np.testing.assert_array_equal(result[name].numpy(), answer, strict=True)


def test_many_queued_collectives_never_mix(ctx):
    pairs = [[T0, T1], [T1, T2], [T2, T0], [T1, T0]]
    results = [collectives.all_reduce(on(pairs[i % 4], i, 1000 * i)) for i in range(200)]
    assert [lists(pair) for pair in results] == [[1001 * i] * 2 for i in range(200)]


def test_two_local_cpus_each_get_their_result():
    with eg.Context(cpus=2), eg.transfer_guard("disallow"):
        check_every_kind(["/cpu:1", "/cpu:0"], (3, 2))


def test_sizes_that_only_the_workers_know_are_agreed_on(ctx):
    uneven = [of_unknown_size([1.0, 2.0], T0), of_unknown_size([3.0], T1), eg.asarray([4.0], device=T2)]
    assert lists(collectives.all_gather(uneven)) == [[1, 2, 3, 4]] * 3
    assert lists(collectives.all_reduce(uneven[1:])) == [[7], [7]]


@pytest.mark.parametrize(
    ("other", "shown"), [([1.0, 2.0, 3.0], r"float32\[3\]"), ([1, 2], r"int64\[2\]"), (1.0, r"float32\[\]")]
)
def test_members_that_disagree_are_refused_on_the_users_line(ctx, other, shown):
    with pytest.raises(
        InvalidArgumentError, match=rf"(?s)^the members.*member 0: .*float32\[2\]\n.*member 1: .*{shown}"
    ):
        collectives.all_reduce(on([T0, T1], [1.0, 2.0], other), op="mean")
    assert_the_next_one_works()


def test_a_disagreement_that_only_the_workers_see_reaches_every_member(any_ctx):
    members = [of_unknown_size([1.0] * size, device) for size, device in zip((2, 3, 2), WORKERS, strict=True)]
    for rank in range(3):
        with pytest.raises(InvalidArgumentError, match=r"(?s)task:0.*task:2.*float32\[2\].*task:1.*float32\[3\]"):
            collectives.all_reduce(members)[rank].numpy()
    assert_the_next_one_works(WORKERS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda xs: collectives.all_reduce(xs, op="avg"), "'sum', 'mean'"),
        (lambda xs: collectives.all_reduce(xs, op=["sum"]), "'sum', 'mean'"),
        (lambda xs: collectives.all_reduce(xs, timeout=-1), "positive number"),
        (lambda xs: collectives.all_reduce([]), "at least one"),
        (lambda xs: collectives.all_reduce(xs[0]), "a tensor for each member"),
        (lambda xs: collectives.all_reduce([xs[0], 1.0]), "not a float"),
        (lambda xs: collectives.all_reduce([{"a": xs[0]}, {"b": xs[1]}]), "nest their tensors differently"),
        (lambda xs: collectives.all_reduce([xs, xs]), "on one device"),
        (lambda xs: collectives.all_reduce([eg.asarray(1j)], op="max"), "cannot take complex64"),
        (lambda xs: collectives.broadcast(xs, root=2), "ranks are 0 to 1"),
        (lambda xs: collectives.all_gather(xs, axis=1), "valid axes are -1 to 0"),
        (lambda xs: collectives.all_gather(xs, axis=0.5), "integer"),
        (lambda xs: collectives.reduce_scatter([x[0] for x in xs]), "a scalar has no axes"),
        (lambda xs: collectives.barrier(), "needs its members"),
    ],
)
def test_bad_arguments_say_what_would_be_valid(ctx, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(on([T0, T1], [1.0], [2.0]))


def test_a_failed_input_gives_every_member_its_error(ctx):
    members = on(WORKERS * 2, *[[1.0]] * 6)
    members[4] = eg.take(members[4], eg.asarray([7], device=T1))
    for result in collectives.all_reduce(members):
        with pytest.raises(InvalidArgumentError, match="7") as caught:
            result.numpy()
        assert caught.value.task == TASKS[1]
    assert_the_next_one_works(WORKERS)


def test_a_member_that_never_arrives_is_named_and_one_that_dies_fails_the_rest(eight_workers):
    cluster = eight_workers
    with eg.connect(cluster) as ctx:
        tasks = ctx.tasks()
        members = [eg.ones(50_000, device=task) for task in tasks]
        collectives.barrier(tasks)
        freeze(cluster.pids[tasks[3]])
        try:
            for result in collectives.all_reduce(members, timeout=1)[:3]:
                with pytest.raises(DeadlineExceededError, match=rf"member 3 \({tasks[3]}\) did not reach all_reduce"):
                    result.numpy()
        finally:
            os.kill(cluster.pids[tasks[3]], signal.SIGCONT)
        assert_the_next_one_works(tasks)

        freeze(cluster.pids[tasks[3]])
        results = collectives.all_reduce(members, timeout=3600)
        os.kill(cluster.pids[tasks[3]], signal.SIGKILL)
        for result in results:
            with pytest.raises(UnavailableError, match="task:3"):
                result.numpy()
        assert_the_next_one_works(ctx.recover())
    cluster.restart(tasks[3])


GRADIENT_CASES = [
    *[(kind, {"op": op}) for kind in ("all_reduce", "reduce_scatter") for op in ("sum", "mean", "prod", "min", "max")],
    ("all_gather", {"axis": 1}),
    ("all_to_all", {"axis": 0}),
    ("broadcast", {"root": 1}),
]


def numeric_gradients(loss, arrays):
    gradients = [np.zeros_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            for sign in (1, -1):
                array[index] += sign * 1e-6
                gradient[index] += sign * loss(arrays) / 2e-6
                array[index] -= sign * 1e-6
    return gradients


@pytest.mark.parametrize(("kind", "options"), GRADIENT_CASES, ids=str)
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_gradients_match_finite_differences(ctx, kind, options, traced):
    rng = np.random.default_rng(1)
    shapes = {"all_gather": [(2, 1), (2, 3), (2, 0)], "all_to_all": [(4, 2), (1, 2), (5, 2)]}.get(kind, [(4, 2)] * 3)
    arrays = [rng.standard_normal(shape) for shape in shapes]
    if options.get("op") == "prod":
        arrays[0][:2] = arrays[1][1] = 0

    def run(*xs):
        return getattr(collectives, kind)(list(xs), **options)

    xs = on(WORKERS, *arrays)
    with eg.GradientTape() as tape:
        tape.watch(xs)
        ys = (eg.function(run) if traced else run)(*xs)
        # The last member's result is not used, but it must still take part.
        loss = eg.sum(eg.sin(ys[0])) + 2 * eg.sum(eg.cos(ys[1]))

    def numpy_loss(arrays):
        ys = expected(kind, arrays, **options)
        return np.sin(ys[0]).sum() + 2 * np.cos(ys[1]).sum()

    for found, answer in zip(tape.gradient(loss, xs), numeric_gradients(numpy_loss, arrays), strict=True):
        np.testing.assert_allclose(0 if found is None else found.numpy(), answer, atol=1e-6)


@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "all_to_all", "reduce_scatter"])
def test_gradients_differentiate_again(ctx, kind):
    def squares(a, b):
        return sum(eg.sum(y * y * y) for y in getattr(collectives, kind)([a.to_device(T0), b.to_device(T1)]))

    eg.check_gradients(squares, [np.array([1.0, 2.0, 3.0]), np.array([0.5, -1.0, 2.0])], order=2)


def test_the_gradient_of_a_gather_finds_sizes_that_only_the_workers_know(ctx):
    xs = [of_unknown_size([1.0, 2.0], T0), of_unknown_size([3.0], T1)]
    with eg.GradientTape() as tape:
        tape.watch(xs)
        loss = eg.sum(collectives.all_gather(xs)[1] * eg.asarray([10.0, 20.0, 30.0]))
    assert lists(tape.gradient(loss, xs)) == [[10, 20], [30]]


def test_collectives_run_inside_a_function(any_ctx):
    @eg.function
    def mix(xs):
        totals = collectives.all_reduce(xs)
        collectives.barrier(xs)
        return collectives.all_gather([total * x for total, x in zip(totals, xs, strict=True)])

    for scale in (1, 2):
        assert lists(mix(on(WORKERS, [scale], [2], [3]))) == [[(5 + scale) * x for x in (scale, 2, 3)]] * 3
