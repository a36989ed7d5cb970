"""One program on several devices."""

import numpy as np
import pytest

import eagerly as eg
from eagerly.collectives import all_gather, all_reduce
from eagerly.errors import InvalidArgumentError
from support import LOCAL, T0, T1, T2, TASKS

SECOND_CPU = LOCAL[:-1] + "1"


@pytest.fixture(params=[(LOCAL, SECOND_CPU), (LOCAL, LOCAL), (T1, T2)], ids=["two-cpus", "one-cpu-twice", "remote"])
def pair(request, cluster):
    with eg.connect(cluster, cpus=2):
        yield eg.ParallelDevice(request.param)


@pytest.fixture(params=[lambda function: function, eg.function], ids=["eager", "traced"])
def compiled(request):
    return request.param


def parts(replicas, tensor):
    components = replicas.unpack(tensor)
    assert [component.device for component in components] == list(replicas.members)
    return [component.numpy().tolist() for component in components]


def test_a_variable_has_a_copy_on_each_member(pair):
    with eg.device(pair):
        variable = eg.Variable(0.0)
    variable.assign(20.0)
    variable.assign_add(pair.pack([3.0, -2.0]))
    assert parts(pair, variable) == [23, 18]
    assert parts(pair, pair.device_ids) == [0, 1]


def test_a_tensor_is_copied_on_but_leaves_only_by_unpacking(pair):
    x = eg.asarray(3.0).to_device(pair)
    assert parts(pair, x) == parts(pair, pair.replicate(3.0)) == [3, 3]
    for refused in (x.numpy, lambda: x.to_device(LOCAL), lambda: x + 1):
        with pytest.raises(InvalidArgumentError, match="unpack"):
            refused()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pair: pair.pack([1.0]), "a list of 2"),
        (lambda pair: pair.pack([1.0, 2.0, 3.0]), "a list of 2"),
        (lambda pair: pair.pack([pair.replicate(1.0), 2.0]), "already on"),
        (lambda pair: pair.pack([1.0, 2]), "dtypes must be equal"),
        (lambda pair: pair.unpack(eg.asarray(1.0)), "its own tensors"),
        (lambda pair: pair.shard(pair.replicate([1.0])), "already on"),
        (lambda pair: pair.shard(1.0), "a scalar has no axes"),
        (lambda pair: eg.ParallelDevice([]), "at least one"),
        (lambda pair: eg.ParallelDevice(LOCAL), "a list of devices"),
        (lambda pair: eg.ParallelDevice(["/job:nowhere"]), "unknown device"),
    ],
)
def test_bad_arguments_say_what_is_wrong(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(eg.ParallelDevice([LOCAL, LOCAL]))


def test_components_may_differ_in_shape(pair):
    x = pair.pack([[3.0, 4.0], [5.0, 6.0, 7.0]])
    assert x.shape == (None,)
    assert parts(pair, eg.raw_ops.Size(x, device=pair)) == [2, 3]
    assert pair.pack([1.0, [2.0]]).shape is None
    with eg.device(pair):
        assert parts(pair, eg.mean(x)) == [3.5, 6]


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("place", [np.asarray, lambda array: eg.asarray(array, device=T0)], ids=["array", "tensor"])
def test_shards_are_as_even_as_can_be_and_may_be_empty(ctx, axis, place):
    replicas, whole = eg.ParallelDevice([T0, T1, T2]), np.arange(14).reshape(7, 2)
    with eg.device(replicas):
        shards = replicas.shard(place(whole), axis)
    assert parts(replicas, shards) == [part.tolist() for part in np.array_split(whole, 3, axis)]
    assert parts(replicas, all_gather(shards, axis)) == [whole.tolist()] * 3


def test_parallel_devices_nest(pair, compiled):
    outer = eg.ParallelDevice([pair, T0])
    with eg.device(outer):
        tripled = compiled(lambda x: x * 3)(outer.pack([pair.pack([1.0, 2.0]), 3.0]))
    inner, last = outer.unpack(tripled)
    assert (parts(pair, inner), last.item()) == ([3, 6], 9)


def test_a_collective_on_nested_devices_runs_along_the_outer_one(ctx):
    rows = [eg.ParallelDevice([T0, T1]), eg.ParallelDevice([T2, LOCAL])]
    mesh = eg.ParallelDevice(rows)
    total = all_reduce(mesh.pack([rows[0].pack([1, 2]), rows[1].pack([10, 20])]))
    assert [parts(row, own) for row, own in zip(rows, mesh.unpack(total), strict=True)] == [[11, 22]] * 2


def test_remote_components_stay_with_their_members(any_ctx):
    replicas = eg.ParallelDevice([T1, T2])
    x = replicas.pack([3.0, -2.0])
    with eg.device(replicas):
        squares = [x * x for _ in range(100)]
    assert all(parts(replicas, square) == [9, 4] for square in squares)


def test_members_run_concurrently_so_a_collective_completes(pair, compiled):
    reduce = compiled(lambda x: all_reduce({"sum": x, "none": None, "twice": [2 * x]}))
    for first in (1.0, 5.0):
        with eg.device(pair):
            result = reduce(pair.pack([first, 2.0]))
        assert result["none"] is None
        assert (parts(pair, result["sum"]), parts(pair, result["twice"][0])) == ([first + 2] * 2, [2 * first + 4] * 2)


def test_a_failed_assertion_on_one_member_is_the_error_of_all(pair):
    @eg.function
    def checked_sum(condition, x):
        eg.raw_ops.Assert(condition, ["the condition is false"])
        return all_reduce(x)

    def run(*conditions):
        with eg.device(pair):
            return checked_sum(pair.pack(conditions), pair.pack([1.0, 2.0]))

    assert parts(pair, run(True, True)) == [3, 3]
    for member in range(2):
        with pytest.raises(InvalidArgumentError, match="the condition is false"):
            pair.unpack(run(True, False))[member].numpy()
    assert parts(pair, run(True, True)) == parts(pair, all_reduce(pair.pack([1.0, 2.0]))) == [3, 3]


def test_a_failing_member_raises_its_error_and_the_next_op_works(pair):
    with eg.device(pair):
        with pytest.raises(InvalidArgumentError, match="9"):
            parts(pair, all_reduce(eg.take(pair.replicate([1.0, 2.0]), pair.pack([[0], [9]]))))
        assert parts(pair, pair.replicate(1.0) + 1) == [2, 2]


def test_with_uneven_shards_the_gradient_equals_the_single_device_one(ctx, compiled):
    rng = np.random.default_rng(0)
    images, labels = rng.standard_normal((11, 4)), rng.integers(0, 3, 11)
    initial = [rng.standard_normal(shape) for shape in [(4, 5), (5,), (5, 3)]]

    def gradients(x, y, weights):
        with eg.GradientTape() as tape:
            loss = eg.sum(eg.nn.cross_entropy(eg.tanh(x @ weights[0] + weights[1]) @ weights[2], y)) / 11
        return tape.gradient(loss, weights)

    alone = gradients(eg.asarray(images), eg.asarray(labels), list(map(eg.Variable, initial)))
    replicas = eg.ParallelDevice([T0, T1, T2])
    with eg.device(replicas):
        weights = list(map(eg.Variable, initial))
        shared = compiled(lambda x, y: all_reduce(gradients(x, y, weights)))(*map(replicas.shard, (images, labels)))
    for gradient, answer in zip(shared, alone, strict=True):
        np.testing.assert_allclose(parts(replicas, gradient), [answer.numpy()] * 3, atol=1e-12)


def test_gradients_flow_through_shard_replicate_collectives_and_unpack(pair, compiled):
    def loss(x, scale):
        with eg.device(pair):
            total = all_reduce(eg.sum(pair.shard(x) ** 2) * pair.replicate(scale))
        return pair.unpack(total)[1]

    x, scale = eg.asarray([1.0, 2.0, 3.0]), eg.asarray(10.0)
    with eg.GradientTape() as tape:
        tape.watch([x, scale])
        y = compiled(loss)(x, scale)
    assert [gradient.numpy().tolist() for gradient in tape.gradient(y, [x, scale])] == [[20, 40, 60], 14]


def test_a_tape_around_a_function_reaches_a_mirrored_variable(pair):
    with eg.device(pair):
        w = eg.Variable(3.0)
        with eg.GradientTape() as tape:
            y = eg.function(lambda x: w * w * x)(pair.pack([1.0, 2.0]))
    assert parts(pair, tape.gradient(y, w)) == [6, 12]


def test_a_plain_tensor_can_be_used_in_a_trace_and_again_after_it(pair):
    plain = eg.asarray(2.0)
    with eg.device(pair):
        x = pair.pack([1.0, 2.0])
        assert parts(pair, eg.function(lambda x: x * plain)(x)) == parts(pair, x * plain) == [2, 4]


def test_each_replica_draws_its_own_values_and_a_variable_starts_from_one_draw(pair, compiled):
    outer = eg.ParallelDevice([pair, T0])
    with eg.device(outer):
        inner, last = outer.unpack(compiled(lambda: eg.random.uniform((), seed=7))())
    assert len({*parts(pair, inner), last.item()}) == 3
    with eg.device(pair):
        drawn = eg.Variable(0.1 * eg.random.normal((3,)))
        packed = eg.Variable(pair.pack([1.0, 2.0]))
    first, second = parts(pair, drawn)
    assert first == second and len(set(first)) == 3
    assert parts(pair, packed) == [1, 2]


def noise():
    return eg.random.normal((3,))


DRAWS = {
    "seeded": lambda compiled: compiled(lambda: eg.random.normal((3,), seed=1))(),
    "unseeded": lambda compiled: compiled(noise)(),
    "from a tensor seed": lambda compiled: compiled(lambda seed: eg.random.uniform((3,), seed=seed))(eg.asarray(1)),
    "passed through": lambda compiled: compiled(lambda x: 0.1 * x)(noise()),
    "in a branch": lambda compiled: compiled(lambda: eg.cond(eg.asarray(False), lambda: eg.zeros(3), noise))(),
    "in a loop": lambda compiled: compiled(
        lambda: eg.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x + noise()), (0, eg.zeros(3)))[1]
    )(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DRAWS)
def test_a_variable_starts_from_the_first_members_draw_however_it_was_made(pair, compiled, name):
    with eg.device(pair):
        drawn = DRAWS[name](compiled)
        variable = eg.Variable(drawn)
    first, second = parts(pair, drawn)
    assert first != second
    assert parts(pair, variable) == [first, first]


@pytest.mark.filterwarnings("error")
def test_a_draw_may_be_mixed_with_what_is_equal_on_every_member(pair, compiled):
    mirrored = eg.Variable(pair.replicate(eg.ones(3)), device=pair)
    with eg.device(pair):
        variable = eg.Variable(compiled(lambda: mirrored + all_reduce(pair.pack([1.0, 2.0])) * noise())())
    first, second = parts(pair, variable)
    assert first == second


def test_a_variable_starts_from_one_draw_under_a_device_that_wraps_the_parallel_one(pair, compiled):
    logged = eg.LoggingDevice(pair)
    with eg.device(logged):
        variable = eg.Variable(compiled(noise)())
    first, second = parts(pair, *logged.unpack(variable))
    assert first == second


def test_a_variable_on_nested_devices_starts_from_one_draw(pair, compiled):
    outer = eg.ParallelDevice([pair, T0])
    with eg.device(outer):
        inner, last = outer.unpack(eg.Variable(compiled(noise)()))
    assert parts(pair, inner) == [last.numpy().tolist()] * 2


@pytest.mark.filterwarnings("error")
def test_a_traced_function_keeps_draws_and_members_own_data_apart(pair):
    double = eg.function(lambda x: 2 * x)
    with eg.device(pair):
        drawn, own = eg.Variable(double(eg.random.normal())), eg.Variable(double(pair.pack([1.0, 2.0])))
    assert len(set(parts(pair, drawn))) == 1
    assert parts(pair, own) == [2, 4]


@pytest.mark.parametrize("hold", [eg.asarray, eg.Variable])
def test_a_draw_that_is_mixed_with_members_own_data_is_refused_until_the_user_chooses(pair, compiled, hold):
    with eg.device(pair):
        mixed = compiled(lambda x: x + eg.random.uniform())(hold(pair.pack([10.0, 20.0])))
        with pytest.raises(eg.errors.InvalidArgumentError, match="copies would differ"):
            eg.Variable(mixed)
        apart, equal = eg.Variable(pair.pack(pair.unpack(mixed))), eg.Variable(eg.collectives.broadcast(mixed))
    assert np.floor(parts(pair, apart)).tolist() == [10, 20]
    assert np.floor(parts(pair, equal)).tolist() == [10, 10]


def test_dropped_tensors_leave_nothing_on_the_members(ctx):
    replicas = eg.ParallelDevice(ctx.tasks())
    with eg.device(replicas):
        eg.collectives.barrier()
        all_reduce(replicas.shard(np.ones((9, 10_000))) + eg.Variable(np.float64(1)))
    assert [counters["tensors"] for counters in ctx.stats().values()] == [0, 0, 0]


def tensors_held(context):
    return [counters["tensors"] for counters in context.stats().values()]


def test_a_component_outlives_its_tensor_and_keeps_no_other(ctx):
    replicas = eg.ParallelDevice([T0, T1, T2])
    with eg.device(replicas):
        x = replicas.pack([1.0, 2.0, 3.0])
        for _ in range(300):
            x = x + 1
    assert tensors_held(ctx) == [1, 1, 1]
    kept = replicas.unpack(x)[1]
    del x
    assert tensors_held(ctx) == [0, 1, 0] and kept.item() == 302
    del kept
    assert tensors_held(ctx) == [0, 0, 0]


def test_ops_on_all_members_and_on_one_run_in_the_order_of_the_program(any_ctx):
    replicas = eg.ParallelDevice([T0, T1])
    own = eg.Variable(np.int64(1), device=T1)
    with eg.device(replicas):
        mirrored = eg.Variable(np.int64(1))
    expected = [1, 1]
    for _ in range(12):
        added = replicas.pack([np.int64(0), own + 0])
        with eg.device(replicas):
            mirrored.assign(mirrored * 2 + added)
        own.assign(replicas.unpack(mirrored)[1])
        expected = [expected[0] * 2, expected[1] * 3]
    assert parts(replicas, mirrored) == expected


def test_an_op_that_fails_on_one_member_spares_the_others(ctx):
    replicas = eg.ParallelDevice([T0, T1])
    with eg.device(replicas):
        taken = eg.take(eg.arange(3), replicas.pack([np.array([2]), np.array([7])])) + 1
    good, bad = replicas.unpack(taken)
    with pytest.raises(InvalidArgumentError, match="task:1"):
        bad.numpy()
    assert good.item() == 3


def test_a_dead_member_is_named_and_its_replacement_takes_ops():
    with eg.LocalCluster(2) as cluster, eg.connect(cluster) as context:
        replicas = eg.ParallelDevice([T0, T1])
        with eg.device(replicas):
            x = eg.ones(1)
            context.sync()
            cluster.restart(TASKS[1])
            with pytest.raises((eg.errors.UnavailableError, eg.errors.AbortedError), match="task:1"):
                while True:
                    x = x + 1
        context.recover()
        with eg.device(replicas):
            assert parts(replicas, eg.ones(1) + 1) == [[2], [2]]
