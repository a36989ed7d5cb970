"""Variables whose rows are spread over workers."""

import operator

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError
from support import T0, T1, T2, TASKS

WORKERS = [T0, T1, T2]
TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)


@pytest.fixture
def table(ctx):
    return eg.ShardedVariable(TABLE.shape, WORKERS, init=TABLE)


@pytest.mark.parametrize(
    ("init", "answer"),
    [
        (TABLE, TABLE),
        (1.5, np.full((10, 2), 1.5)),
        (eg.ones, np.ones((10, 2))),
        (lambda shape, rows: TABLE[rows], TABLE),
    ],
    ids=["array", "scalar", "function", "function of rows"],
)
def test_each_device_holds_a_run_of_rows(ctx, init, answer):
    table = eg.ShardedVariable((10, 2), WORKERS, init=init)
    assert table.row_ranges == [range(4), range(4, 7), range(7, 10)]
    assert [str(shard.device) for shard in table.shards] == WORKERS
    np.testing.assert_array_equal(table.numpy(), answer)
    np.testing.assert_array_equal(table.assign(eg.asarray(-TABLE, device=T1)).read().numpy(), -TABLE)


@pytest.mark.parametrize("indices", [[9, 0, 4, 9, -1], [[1, 8], [5, 5]], 6, []], ids=str)
@pytest.mark.parametrize("how", ["host", "remote", "traced"])
def test_gather_and_scatter_add_match_numpy(table, indices, how):
    rows = np.array(indices, np.int64)
    updates = np.arange(2 * rows.size, dtype=np.float32).reshape(*rows.shape, 2)

    def update(indices, updates):
        return table.scatter_add(indices, updates).scatter_add(indices, 0.5)[indices]

    arguments = (indices, updates) if how == "host" else (eg.asarray(rows, device=T1), eg.asarray(updates, device=T2))
    found = (eg.function(update) if how == "traced" else update)(*arguments)
    answer = TABLE.copy()
    np.add.at(answer, rows, updates + 0.5)
    assert found.shape == updates.shape
    np.testing.assert_array_equal(found.numpy(), answer[rows])
    np.testing.assert_array_equal(table.numpy(), answer)


def test_only_the_rows_touched_move_and_only_their_shards_work(ctx):
    table = eg.ShardedVariable((30_000, 64), WORKERS)
    before = ctx.stats()
    table.scatter_add([5, 29_000], np.ones((2, 64)))
    assert table.gather([29_000, 6]).numpy().sum() == 64
    after = ctx.stats()
    assert after[TASKS[1]]["ops"] == before[TASKS[1]]["ops"]
    assert sum(after[task]["bytes_sent"] - before[task]["bytes_sent"] for task in after) < 2000


def test_gradients_are_sparse_and_train_the_shards(table):
    with eg.GradientTape() as tape:
        loss = eg.sum(table.gather([[9, 1], [9, 0]]) * eg.asarray([1.0, 10.0]))
    gradients = tape.gradient(loss, table.shards)
    assert isinstance(gradients[0], eg.IndexedSlices) and gradients[1] is None
    eg.optim.SGD(table.shards, 1.0).apply(gradients)
    answer = TABLE.copy()
    np.subtract.at(answer, [9, 1, 9, 0], [1, 10])
    np.testing.assert_array_equal(table.numpy(), answer)


def trained(variable, make_optimizer, wrap=lambda step: step):
    optimizer = make_optimizer({"table": variable})

    @wrap
    def step(rows):
        with eg.GradientTape() as tape:
            loss = eg.sum(variable[rows] ** 2)
        optimizer.apply(tape.gradient(loss, {"table": variable}))

    for rows in ([0, 1], [9, 8], [5, 5], [0, 9]):
        step(np.array(rows))
    return variable.numpy()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "make_optimizer",
    [eg.optim.SGD, lambda v: eg.optim.SGD(v, momentum=0.9), eg.optim.Adam, lambda v: eg.optim.Adam(v, lazy=True)],
    ids=["sgd", "momentum", "adam", "lazy adam"],
)
def test_training_does_not_depend_on_the_sharding(table, make_optimizer, traced):
    found = trained(table, make_optimizer, *[eg.function] * traced)
    np.testing.assert_allclose(found, trained(eg.Variable(TABLE), make_optimizer), rtol=1e-6)


@pytest.mark.parametrize("traced", [False, True])
def test_used_as_a_tensor_it_keeps_its_gradient(table, traced):
    def loss(table):
        return eg.sum(table.gather([9])) + eg.sum(eg.ones((1, 10)) @ table) + eg.sum(table**2)

    gradients = (eg.function(eg.grad(loss)) if traced else eg.grad(loss))(table)
    answer = 1 + 2 * TABLE + (np.arange(10) == 9)[:, None]
    np.testing.assert_array_equal(np.concatenate([each.numpy() for each in gradients]), answer)


def test_each_replica_gathers_and_scatters_its_own_rows(table):
    replicas = eg.ParallelDevice([T0, T2])
    with eg.device(replicas):
        indices = replicas.shard([9, 0, 4])
        rows = table.gather(indices)
        table.scatter_add(indices, -rows)
    assert [part.numpy().tolist() for part in replicas.unpack(rows)] == [TABLE[[9, 0]].tolist(), TABLE[[4]].tolist()]
    assert not table.numpy()[[9, 0, 4]].any()


def test_clients_share_a_table_by_name(cluster, ctx):
    first = eg.ShardedVariable((2,), WORKERS, init=1.0, shared_name="sharded")
    first.scatter_add([1], 2.0)
    ctx.sync()
    with eg.connect(cluster):
        assert eg.ShardedVariable((2,), WORKERS, init=9.0, shared_name="sharded").numpy().tolist() == [1, 3]
        with pytest.raises(InvalidArgumentError, match=r"is float32\[1\], but must be float32\[3\]"):
            eg.ShardedVariable((9,), WORKERS, shared_name="sharded")
    first.destroy()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table.scatter_add([0, 10], 1.0), "index 10 is out of range for a variable with 10 rows"),
        (lambda table: table.scatter_add(eg.asarray([0, -11], device=T0), 1.0).numpy(), "index -11 is out of range"),
        (lambda table: table.scatter_add([0, 9], np.ones((3, 2))), r"float32\[2, 2\], not float32\[3, 2\]"),
        (lambda table: operator.iadd(table, 1), "use assign or scatter_add"),
        (lambda table: table.gather([0.5]), "must be integers"),
        (lambda table: table[1:3], "list or tensor of rows"),
        (lambda table: table.assign(np.ones((9, 2))), r"shape \[10, 2\]"),
        (lambda table: eg.ShardedVariable((), WORKERS), "one or more sizes"),
        (lambda table: eg.ShardedVariable((3,), WORKERS, init=lambda shape: eg.ones(2)), "but must be"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(table, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(table)
    np.testing.assert_array_equal(table.numpy(), TABLE)
