"""Saving and restoring variables that live on workers."""

import os
import resource
import signal
import threading
import tracemalloc
import uuid

import numpy as np
import pytest

import eagerly as eg
from checkpoint_samples import assert_holds, blank, every_kind, names_in
from eagerly import errors
from eagerly.checkpoint import load, restore, save
from support import LOCAL, T0, T1, T2, free_port, serving

W = np.arange(14, dtype=np.float32).reshape(7, 2)
either_way = pytest.mark.parametrize("shared", [True, False], ids=["by the workers", "through the client"])


def spread(arrays, *devices):
    return {
        name: eg.Variable(array, device=devices[n % len(devices)]) for n, (name, array) in enumerate(arrays.items())
    }


def values_of(variables):
    return {name: variable.numpy() for name, variable in variables.items()}


def traffic(ctx):
    return sum(each["bytes_sent"] + each["bytes_received"] for each in ctx.stats().values())


@either_way
def test_variables_saved_on_one_worker_are_restored_on_another_bit_for_bit(any_ctx, tmp_path, shared):
    arrays = every_kind()
    save(tmp_path / "m", spread(arrays, T1), shared=shared)
    variables = spread({name: blank(array) for name, array in arrays.items()}, T2)
    restore(tmp_path / "m", variables, shared=shared)
    assert_holds(values_of(variables), arrays)


@either_way
def test_each_task_makes_one_shard_and_keeps_nothing(ctx, tmp_path, shared):
    # Sizes on both sides of a whole number of chunks.
    arrays = {str(n): np.random.default_rng(n).integers(0, 255, (16 << 20) - 1 + n, np.uint8) for n in range(4)}
    variables = spread(arrays, T0, T1, T2, LOCAL)
    held = [each["tensors"] for each in ctx.stats().values()]
    save(tmp_path / "m", variables, shared=shared)
    assert names_in(tmp_path) == [*(f"m.data-0000{n}-of-00004" for n in range(4)), "m.index"]
    for variable in variables.values():
        variable.assign(eg.zeros(variable.shape, dtype=eg.uint8, device=variable.device))
    restore(tmp_path / "m", variables, shared=shared)
    assert [each["tensors"] for each in ctx.stats().values()] == held
    assert_holds(values_of(variables), arrays)


def test_with_a_shared_store_the_data_bypasses_the_client(ctx, tmp_path):
    variables = spread({name: np.ones(1 << 20, np.float32) for name in "ab"}, T0, T1)
    before = traffic(ctx)
    restore(save(tmp_path / "m", variables), variables)
    assert traffic(ctx) - before < 100_000
    restore(save(tmp_path / "m", variables, shared=False), variables, shared=False)
    assert traffic(ctx) - before > 16 << 20


def test_large_values_stream_through_the_client_onto_other_shards(connect, tmp_path):
    table = np.random.default_rng(0).integers(0, 1 << 30, (7001, 3001), np.int32)
    with connect():
        save(tmp_path / "m", {"t": eg.ShardedVariable(table.shape, [T0, T1, T2], init=table)})
        split = eg.ShardedVariable(table.shape, [T2, T0], init=table * 0)
        whole = eg.Variable(table * 0, device=T1)
        tracemalloc.start()
        try:
            for variable in (split, whole):
                restore(tmp_path / "m", {"t": variable}, shared=False)
            assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
        finally:
            tracemalloc.stop()
        assert np.array_equal(split.numpy(), table) and np.array_equal(whole.numpy(), table)

        whole.assign(whole + 1)
        with open(tmp_path / "m.data-00002-of-00003", "r+b") as shard:
            shard.seek(-4, os.SEEK_END)
            shard.write(b"oops")
        with pytest.raises(errors.DataLossError, match="no variable was changed"):
            restore(tmp_path / "m", {"t": whole}, shared=False)
        assert np.array_equal(whole.numpy(), table + 1)


def test_a_store_that_only_the_client_has_is_filled_through_it(ctx):
    prefix, target = f"memory://{uuid.uuid4().hex}/m", spread({"w": W * 0}, T2)
    restore(save(prefix, spread({"w": W}, T1)), target)
    assert_holds(values_of(target), {"w": W})
    for operation in (save, restore):
        with pytest.raises(errors.NotFoundError, match="task:2 cannot use the checkpoint's files"):
            operation(prefix, target, shared=True)
    ctx.sync()


def test_a_worker_that_may_touch_no_file_is_saved_through_the_client(tmp_path):
    with serving("worker", "--listen", "127.0.0.1:0") as worker, eg.connect({"worker": [worker.address]}):
        target = spread({"w": W * 0}, T0)
        restore(save(tmp_path / "m", spread({"w": W}, T0)), target)
        assert_holds(values_of(target), {"w": W})
        for operation in (save, restore):
            with pytest.raises(errors.PermissionDeniedError, match="--allow-path"):
                operation(tmp_path / "m", target, shared=True)
    assert names_in(tmp_path) == ["m.data-00000-of-00001", "m.index"]


def test_tensors_are_saved_even_before_their_shape_is_known(ctx, tmp_path):
    x = eg.asarray(W, device=T1)
    assert_holds(load(save(tmp_path / "m", {"x": x[x > 10]})), {"x": W[W > 10]})


def test_too_many_values_on_one_worker_are_refused(ctx, tmp_path):
    state = {"w": [eg.Variable(1.0, device=T1)] * 524_289}
    with pytest.raises(errors.ResourceExhaustedError, match="at most 524,288"):
        save(tmp_path / "m", state)


def test_ten_thousand_variables_are_saved_and_restored_with_adam(ctx, tmp_path):
    variables = [eg.Variable(float(n), device=T1) for n in range(10_000)]
    adam = eg.optim.Adam(variables)
    state = {"w": variables, "adam": adam}
    saved = load(save(tmp_path / "m", state))
    assert len(saved) > 32_768 and [saved[f"w/{n}"] for n in range(10_000)] == list(range(10_000))
    for variable in variables[::1111]:
        variable.assign(-1.0)
    restore(tmp_path / "m", state)
    assert [variable.item() for variable in variables[::1111]] == list(range(0, 10_000, 1111))


def test_a_client_that_is_itself_a_task_saves_its_own_variables_too(tmp_path):
    with serving("worker", "--listen", "127.0.0.1:0") as worker:
        cluster = {"worker": [f"127.0.0.1:{free_port()}", worker.address]}
        with eg.connect(cluster, job="worker", task=0):
            arrays, variables = {"a": W, "b": W + 1}, spread({"b": W * 0, "a": W * 0}, T0, T1)
            restore(save(tmp_path / "m", spread(arrays, T0, T1)), variables)
            assert_holds(values_of(variables), arrays)


def test_a_save_is_one_moment_of_another_threads_training(ctx, tmp_path):
    first, second = (eg.Variable(0, device=device) for device in (T0, T1))
    padding = spread({str(n): W for n in range(100)}, T0, T1)
    stop = threading.Event()

    def train():
        while not stop.is_set():
            first.assign_add(1)
            second.assign_add(1)

    thread = threading.Thread(target=train)
    thread.start()
    try:
        saves = [dict(load(save(tmp_path / "m", {"first": first, **padding, "second": second}))) for _ in range(5)]
    finally:
        stop.set()
        thread.join()
    assert {int(each["first"] - each["second"]) for each in saves} <= {0, 1}
    assert saves[-1]["first"] > saves[0]["first"]


@either_way
def test_damage_in_one_shard_changes_no_variable_on_any_worker(ctx, tmp_path, shared):
    save(tmp_path / "m", spread(dict.fromkeys("abcde", W), T0, T1, T2))
    (tmp_path / "m.data-00001-of-00003").write_bytes(bytes(2 * W.nbytes))
    variables = spread(dict.fromkeys("abcde", W * 0), T0, T1, LOCAL)
    with pytest.raises(errors.DataLossError, match=r"(?s)00001-of-00003 is damaged at 'b'.*at 'e'"):
        restore(tmp_path / "m", variables, shared=shared)
    (tmp_path / "m.data-00002-of-00003").unlink()
    with pytest.raises(errors.DataLossError, match=r"(?s)'c' is in a missing shard.*damaged at 'b'"):
        restore(tmp_path / "m", variables)
    assert not any(array.any() for array in values_of(variables).values())


def test_a_worker_restores_more_than_it_could_hold_twice_and_still_checks_it_all_first(tmp_path):
    size = 5 << 20
    with eg.LocalCluster(1, memory_limit=320 << 20) as cluster, eg.connect(cluster):
        state = {n: eg.Variable(eg.full((size,), float(n), device=T0)) for n in range(8)}
        save(tmp_path / "m", state, shared=True)
        for _ in range(2):
            state[0].assign_add(state[1])
            restore(tmp_path / "m", state, shared=True)
        assert [eg.max(variable).item() for variable in state.values()] == list(range(8))
        state[0].assign_add(state[1])
        with open(tmp_path / "m.data-00000-of-00001", "r+b") as shard:
            shard.seek(-4, os.SEEK_END)
            shard.write(b"oops")
        with pytest.raises(errors.DataLossError, match="no variable was changed"):
            restore(tmp_path / "m", state, shared=True)
        assert state[0][0].item() == 1


@either_way
def test_a_failed_op_fails_the_save_and_leaves_the_previous_checkpoint(ctx, tmp_path, shared):
    save(tmp_path / "m", {"w": W})
    failed = eg.raw_ops.CheckNumerics(eg.asarray([np.nan], device=T1), message="diverged")
    with pytest.raises(errors.InvalidArgumentError, match="diverged"):
        save(tmp_path / "m", {"w": eg.Variable(W * 2, device=T0), "loss": failed}, shared=shared)
    ctx.sync()
    assert names_in(tmp_path) == ["m.data-00000-of-00001", "m.index"]
    assert_holds(load(tmp_path / "m"), {"w": W})


def test_a_worker_with_a_full_disk_or_no_life_harms_no_checkpoint_and_no_variable(tmp_path):
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        _, pid = cluster.pids.values()
        save(tmp_path / "m", {"a": W, "b": W})
        variables = spread(dict.fromkeys("ab", W * 0), T0, T1)
        ctx.sync()
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (10, 10))
        with pytest.raises(errors.ResourceExhaustedError, match="task:1"):
            save(tmp_path / "m", variables, shared=True)
        os.kill(pid, signal.SIGKILL)
        for operation in (save, restore):
            with pytest.raises(errors.UnavailableError, match="task:1"):
                operation(tmp_path / "m", variables)
        assert not variables["a"].numpy().any()
        ctx.recover()
    assert names_in(tmp_path) == ["m.data-00000-of-00001", "m.index"]
    assert_holds(load(tmp_path / "m"), {"a": W, "b": W})
