"""Traced functions whose ops are on several devices."""

import logging
import os
import signal

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InternalError, InvalidArgumentError, NotFoundError, ResourceExhaustedError, UnavailableError
from support import LOCAL, T0, T1, T2, T3, TASKS

M = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)

FAULT = """
import os
import eagerly as eg

@eg.register_op("FailsWhileFlagged", shape=lambda x: x)
def fails_while_flagged(x):
    if os.path.exists({flag!r}):
        raise eg.errors.InternalError("injected")
    return x
"""


def counts(ctx, name):
    return np.array([stats[name] for task, stats in sorted(ctx.stats().items()) if task in TASKS])


@pytest.mark.parametrize("caller", [LOCAL, T0, T1])
def test_inputs_come_from_any_task_and_a_pinned_output_stays_where_it_was_made(any_ctx, caller):
    @eg.function
    def f(a, b):
        product = a @ b
        with eg.device(T2):
            return product, product + 1

    late = eg.asarray(M, device=T2)
    for _ in range(50):
        late = late * 1
    for _ in range(2):
        with eg.device(caller):
            product, pinned = f(eg.asarray(M, device=T0), late)
        assert [str(product.device), str(pinned.device)] == [caller, T2]
        np.testing.assert_array_equal(product, M @ M)
        np.testing.assert_array_equal(pinned, M @ M + 1)


def test_a_body_reads_a_variable_on_one_task_adds_on_another_and_returns_through_a_third(any_ctx):
    v = eg.Variable(2.0, device=T2)

    @eg.function
    def f():
        with eg.device(T1):
            doubled = v + v
        return doubled.to_device(T0)

    result = f()
    assert (result.item(), str(result.device)) == (4, T0)


def test_effects_run_in_order_even_if_no_output_needs_them(any_ctx):
    a, b, calls = (eg.Variable(value, device=T2) for value in (0.0, 10.0, 0.0))

    @eg.function
    def f():
        calls.assign_add(1.0)
        return a.assign_add(1.0) + b.assign_sub(2.0)

    for caller, expected in ((T0, 9), (T1, 8)):
        with eg.device(caller):
            total = f()
        assert (total.item(), str(total.device)) == (expected, caller)
    assert calls.item() == 2


def test_a_call_is_one_op_for_each_task_and_the_graph_is_sent_once(ctx):
    @eg.function
    def f(x):
        for step in range(200):
            with eg.device((T0, T1)[step >= 100]):
                x = x + step
        return x

    x = eg.asarray(0, device=T0)
    assert f(x).item() == sum(range(200))
    ops, received = counts(ctx, "ops"), counts(ctx, "bytes_received")
    assert [f(x).item() for _ in range(3)] == [sum(range(200))] * 3
    assert (counts(ctx, "ops") - ops).tolist() == [3, 3, 0]
    assert max(counts(ctx, "bytes_received") - received) < 2000


def test_a_failing_part_stops_the_others_and_its_error_is_the_one_raised(tmp_path, monkeypatch):
    flag = tmp_path / "flag"
    (tmp_path / "fault_plugin.py").write_text(FAULT.format(flag=str(flag)))
    monkeypatch.syspath_prepend(tmp_path)
    from fault_plugin import fails_while_flagged

    with eg.LocalCluster(workers=3) as cluster, eg.connect(cluster) as ctx:
        v = eg.Variable(2.0, device=T2)

        @eg.function
        def f():
            with eg.device(T2):
                value = fails_while_flagged(v)
            with eg.device(T1):
                return (value + value).to_device(T0)

        # Here T2 cannot even prepare its part.
        with pytest.raises(NotFoundError, match="FailsWhileFlagged") as caught:
            f().numpy()
        assert caught.value.task == TASKS[2]
        ctx.upload_module(tmp_path / "fault_plugin.py")
        flag.touch()
        with pytest.raises(InternalError, match="injected") as caught:
            f().numpy()
        assert caught.value.task == TASKS[2]
        flag.unlink()
        assert f().item() == 4


def test_a_part_that_loops_stops_when_another_fails(ctx):
    @eg.function
    def f(x):
        with eg.device(T1):
            eg.raw_ops.Assert(x < 0, ["x must be negative"])
        with eg.device(T0):
            return eg.while_loop(lambda y: y > 0, lambda y: y * x, x)

    with pytest.raises(InvalidArgumentError, match="x must be negative"):
        f(np.float32(1)).numpy()


@pytest.mark.parametrize("where", [LOCAL, T1])
def test_an_error_names_function_node_device_and_the_users_frames(ctx, where):
    def divide(a, b):
        with eg.device(where):
            return eg.raw_ops.FloorDiv(a * 1, b)

    @eg.function
    def outer(a):
        with eg.device(T0):
            return divide(a, a - a) + 1

    with pytest.raises(InvalidArgumentError) as caught:
        outer(np.int64(3)).numpy()
    error, text = caught.value, str(caught.value)
    assert (error.op, error.device, error.task) == ("FloorDiv", where, where.rpartition("/")[0])
    assert "node 'FloorDiv' of function 'outer'" in text
    inner_line, outer_line = divide.__code__.co_firstlineno + 2, divide.__code__.co_firstlineno + 7
    assert error.source.split("\n  ") == [
        f'File "{__file__}", line {outer_line}, in outer',
        f'File "{__file__}", line {inner_line}, in divide',
    ]


def test_a_packed_variable_is_each_tasks_own(any_ctx):
    members = [eg.Variable(float(value), device=name) for value, name in ((1, T0), (2, T1), (3, T2))]
    packed = eg.graph.pack_variables(members)
    assert str(packed.handle.device) == "/job:worker/replica:0/task:0/device:COMPOSITE:0"
    assert packed.handle.shape == ()

    def total(variable):
        values = []
        for name in (T0, T1, T2):
            with eg.device(name):
                values.append(variable.read())
        return sum(values)

    traced = eg.function(total)
    for caller in (T0, T1):
        with eg.device(caller):
            assert [traced(packed).item(), eg.function(lambda: total(packed))().item(), total(packed).item()] == [6] * 3
    with pytest.raises(InvalidArgumentError, match=r"eg\.device block"):
        packed.read()
    with pytest.raises(InvalidArgumentError, match="different devices"):
        eg.graph.pack_variables([members[0], members[0]])


def test_workers_that_join_or_restart_get_the_function_and_a_dead_one_is_reported():
    @eg.function
    def f(x):
        with eg.device(T0):
            x = x @ x
        return x + 1

    with eg.LocalCluster(workers=1) as cluster, eg.connect(cluster) as ctx:
        with eg.device(T0):
            np.testing.assert_array_equal(f(M), M @ M + 1)
        cluster.add_worker()
        ctx.update_server_def(cluster.server_def)
        with eg.device(T1):
            np.testing.assert_array_equal(f(M), M @ M + 1)
            os.kill(cluster.pids[TASKS[0]], signal.SIGKILL)
            with pytest.raises(UnavailableError):
                f(M).numpy()
            cluster.restart(TASKS[0])
            ctx.recover(min_workers=2)
            np.testing.assert_array_equal(f(M), M @ M + 1)


def test_a_function_outlives_its_context(cluster):
    f = eg.function(lambda x: (x.to_device(T1) + 1).to_device(LOCAL) * 2)
    for _ in range(2):
        with eg.connect(cluster):
            assert f(eg.asarray(1.0)).item() == 4
    with pytest.raises(InvalidArgumentError, match="unknown device"):
        f(eg.asarray(1.0))


def test_a_request_for_the_first_callers_own_device_still_holds_for_the_next(ctx):
    @eg.function
    def f(x):
        with eg.device(T0):
            return x + 1

    for caller in (T0, T1):
        with eg.device(caller):
            assert str(f(M).device) == T0


def test_partial_names_are_completed_from_each_callers_scope(ctx):
    @eg.function
    def f(x):
        with eg.device("cpu:0"):
            return x + 1

    for caller in (T0, T1):
        with eg.device(caller):
            assert str(f(M).device) == caller
    with pytest.raises(InvalidArgumentError, match="unknown device"):
        eg.function(lambda x: x.to_device(T3))(M)


def test_outputs_and_variables_may_be_on_the_clients_other_cpus():
    with eg.Context(cpus=2):
        v = eg.Variable(1.0, device="cpu:1")
        a, b = eg.function(lambda x: (v.assign_add(x), x.to_device("cpu:0") * 2))(eg.asarray(2.0))
        assert [(each.item(), str(each.device)[-5:]) for each in (a, b)] == [(3, "CPU:1"), (4, "CPU:0")]


def test_the_transfer_guard_sees_the_copies_that_a_function_did_not_ask_for(ctx, caplog):
    x, y = eg.ones(4, device=T0), eg.ones((), device=T1)
    implicit, explicit = eg.function(lambda x, y: x + y * 2), eg.function(lambda x, y: x + y.to_device(T0) * 2)
    with eg.transfer_guard("disallow"):
        np.testing.assert_array_equal(explicit(x, y), 3)
        with pytest.raises(InvalidArgumentError, match=f"transfer guard.*from {T1} to {T0}"):
            implicit(x, y)
    with eg.transfer_guard("log"), caplog.at_level(logging.WARNING):
        np.testing.assert_array_equal(implicit(x, y), 3)
    assert [record.getMessage() for record in caplog.records] == [f"copying float32[] from {T1} to {T0}"]


def test_a_transfer_guard_inside_a_function_covers_the_ops_in_its_block(ctx, caplog):
    @eg.function
    def guarded(x, level):
        with eg.device(T1):
            with eg.transfer_guard(level):
                y = x + 1
            return y * 2

    near, far = eg.ones((), device=T1), eg.ones((), device=T0)
    assert guarded(near, "disallow").item() == 4
    with pytest.raises(eg.errors.InvalidArgumentError, match="transfer guard disallows"):
        guarded(far, "disallow")
    with eg.transfer_guard("disallow"):
        assert guarded(far, "allow").item() == 4
    assert not caplog.records
    assert guarded(far, "log").item() == 4
    assert [record.getMessage() for record in caplog.records] == [f"copying float32[] from {T0} to {T1}"]


def test_large_tensors_cross_between_parts_and_earlier_results_never_change(any_ctx):
    @eg.function
    def f(x):
        with eg.device(T0):
            y = (x + 1) * 2
        with eg.device(T1):
            return y, -(y + 1)

    results = [f(eg.full((200_000,), float(n), device=T0)) for n in range(4)]
    for n, (y, z) in enumerate(results):
        np.testing.assert_array_equal(y, 2 * n + 2)
        np.testing.assert_array_equal(z, -2 * n - 3)


def test_a_function_keeps_to_the_workers_memory_limit(monkeypatch):
    monkeypatch.setenv("EAGERLY_MEMORY_LIMIT", "400MB")
    with eg.LocalCluster(workers=1) as cluster, eg.connect(cluster), eg.device(T0):
        f = eg.function(lambda x, n: eg.sum(eg.full((n,), 1.0) + x))
        with pytest.raises(ResourceExhaustedError):
            f(np.float32(1), 10**9).numpy()
        assert f(np.float32(1), 10).item() == 20
        # Such a result could have been a view of its input, so it is judged once it exists.
        x = eg.ones((60_000_000,))
        for rolled in (lambda x: eg.roll(x, 1)), eg.function(lambda x: eg.roll(x, 1)):
            with pytest.raises(ResourceExhaustedError):
                rolled(x)[0].item()
        assert x[0].item() == 1


def test_collectives_run_in_functions_and_their_loops(ctx):
    @eg.function
    def f(a, b):
        def step(i, a, b):
            return i + 1, *eg.collectives.all_reduce([a, b + 1])

        return eg.while_loop(lambda i, a, b: i < 3, step, (0, *eg.collectives.all_reduce([a, b])))[1:]

    totals = f(eg.asarray(1.0, device=T0), eg.asarray(2.0, device=T1))
    assert [(total.item(), str(total.device)) for total in totals] == [(31, T0), (31, T1)]


def test_a_parallel_function_that_asserts_and_reduces_raises_the_assertion(ctx):
    replicas = eg.ParallelDevice([T1, T2])

    @eg.function
    def f(holds, x):
        eg.raw_ops.Assert(holds, ["a member objects"])
        return eg.collectives.all_reduce(x)

    def run(*conditions):
        arguments = [replicas.pack([eg.asarray(each) for each in pair]) for pair in (conditions, (1.0, 2.0))]
        with eg.device(replicas):
            return [each.item() for each in replicas.unpack(f(*arguments))]

    assert run(True, True) == [3, 3]
    with pytest.raises(InvalidArgumentError, match="a member objects"):
        run(True, False)
    assert run(True, True) == [3, 3]


def test_gradients_pass_through_a_function_and_a_loop_on_a_parallel_device(ctx):
    replicas = eg.ParallelDevice([T0, T1])
    x = replicas.pack([eg.asarray(2.0), eg.asarray(3.0)])
    with eg.device(replicas):
        w = eg.Variable(2.0)

    def cube(x):
        return eg.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, replicas_mul(y, w)), (0, x))[1]

    def replicas_mul(a, b):
        with eg.device(replicas):
            return a * b

    for f in (lambda x: replicas_mul(replicas_mul(replicas_mul(x, w), w), w), cube):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = eg.function(f)(x)
        dx, dw = tape.gradient(y, [x, w])
        assert [[each.item() for each in replicas.unpack(t)] for t in (y, dx, dw)] == [[16, 24], [8, 8], [24, 36]]


@pytest.mark.parametrize("fails", ["in the function", "in its argument"])
def test_peer_clients_hear_of_a_failure_that_comes_before_a_functions_collective(cluster, fails):
    @eg.function
    def f(divisor, rank):
        group = eg.collectives.Group(fails, 2, rank)
        return eg.collectives.all_reduce(eg.raw_ops.FloorDiv(6, divisor), group=group)

    with eg.connect(cluster) as first, eg.connect(cluster) as second:
        devices = [{str(each): each for each in ctx.devices}[name] for ctx, name in ((first, T0), (second, T1))]

        def run(*divisors):
            tensors = [eg.asarray(divisor, device=device) for divisor, device in zip(divisors, devices, strict=True)]
            if fails == "in its argument":
                tensors = [eg.raw_ops.FloorDiv(each * each, each) for each in tensors]
            return [f(each, rank) for rank, each in enumerate(tensors)]

        assert [each.item() for each in run(2, 3)] == [5, 5]
        for result in run(2, 0):
            with pytest.raises(InvalidArgumentError, match="division by zero"):
                result.numpy()
        assert [each.item() for each in run(1, 6)] == [7, 7]


def test_a_slice_of_a_variable_keeps_its_value_when_the_variable_changes(ctx):
    table = eg.Variable(np.arange(64.0).reshape(8, 8), device=T0)

    @eg.function
    def step():
        used_at_once, used_later, returned = table[0, :2] * 2, table[1, :2].reshape(2, 1).mT, table[2, :2]
        table.assign_add(eg.ones_like(table))
        return used_at_once, used_later * 2, returned

    results = [step() for _ in range(2)]
    for calls, (at_once, later, returned) in enumerate(results):
        rows = np.arange(64.0).reshape(8, 8)[:, :2] + calls
        np.testing.assert_array_equal(at_once, rows[0] * 2)
        np.testing.assert_array_equal(later, rows[1:2] * 2)
        np.testing.assert_array_equal(returned, rows[2])


@pytest.mark.parametrize("where", [LOCAL, T0])
def test_a_shape_that_only_folding_reveals_gives_the_same_result_as_eagerly(ctx, where):
    def body(x):
        cube = eg.raw_ops.Reshape(x, eg.raw_ops.Shape(x[None]) * 1)
        return eg.raw_ops.Squeeze(cube), eg.raw_ops.Squeeze(cube, squeeze_dims=(0,)), eg.mean(cube, axis=1)

    x = eg.asarray(M, device=where)
    for found, expected in zip(eg.function(body)(x), (M, M, M.mean(0)[None]), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("key", [np.s_[::2, ::4], np.s_[:, 1], np.s_[:4, 2:9], np.s_[::-4, :9]], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_product_of_a_variables_slices_rounds_as_it_does_eagerly(ctx, key, dtype):
    table = eg.Variable(np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32).view(dtype), device=T0)

    def body():
        part = table[key]
        return part @ (part.mT if part.ndim == 2 else part)

    np.testing.assert_array_equal(eg.function(body)().numpy(), body().numpy(), strict=True)
