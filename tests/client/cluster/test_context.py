"""Contexts, placement, order and errors."""

import asyncio
import contextlib
import itertools
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from support import LOCAL, MM, T0, T1, T2, TASKS, M, eventually, failing, free_port


def test_with_no_context_ops_run_locally():
    product = eg.asarray(M) @ eg.asarray(M)
    assert (product.dtype, product.shape, str(product.device)) == (eg.float32, (2, 2), LOCAL)
    assert product.numpy().tolist() == MM


def test_a_new_context_has_one_local_cpu_or_as_many_as_asked():
    with eg.Context() as context:
        assert list(map(str, context.devices)) == [LOCAL]
        assert (context.tasks(), context.server_def, context.stats()) == ([], None, {})
    with eg.Context(cpus=2) as context, eg.device("cpu:1"):
        assert [str(device)[-5:] for device in context.devices] == ["CPU:0", "CPU:1"]
        assert eg.ones(2).device == context.devices[1]


def test_a_context_lists_its_tasks_and_devices_in_order(ctx, cluster):
    assert list(map(str, ctx.devices)) == [LOCAL, T0, T1, T2]
    assert ctx.tasks() == ctx.tasks("worker") == TASKS[:3]
    assert ctx.tasks("ps") == []
    assert ctx.server_def == cluster.server_def


@pytest.mark.parametrize(
    ("name", "full"),
    [("/job:worker/task:1", T1), ("cpu:0", LOCAL), ("/job:worker", T0), ("/task:2/device:CPU:0", T2), (T2, T2)],
)
def test_a_partial_name_constrains_placement_and_the_result_has_the_full_name(ctx, name, full):
    with eg.device(name):
        assert str(eg.ones(2).device) == full
    assert str(eg.ones(2, device=name).device) == full


def test_a_scope_that_ends_out_of_turn_puts_back_only_what_it_changed(ctx):
    def batches():
        with eg.device(T1):
            yield eg.ones(2)

    source = batches()
    batch = next(source)
    with eg.transfer_guard("disallow"):
        source.close()
        assert str(eg.ones(2).device) == LOCAL
        with pytest.raises(errors.InvalidArgumentError, match="transfer guard"), eg.device(T0):
            batch + batch
    assert str(eg.ones(2).device) == LOCAL


def test_nested_scopes_complete_each_other_and_none_lifts_them(ctx):
    with eg.device("/job:worker"), eg.device("/task:1"):
        assert str(eg.ones(1).device) == T1
        with eg.device("/job:localhost"):
            assert str(eg.ones(1).device) == LOCAL
        with eg.device(None):
            assert str(eg.ones(1).device) == LOCAL


def test_a_name_that_allows_several_devices_leaves_an_op_with_its_inputs(ctx):
    x = eg.ones(2, device=T2)
    with eg.device("/job:worker"):
        assert str((x + x).device) == T2


def test_an_unplaced_op_goes_to_its_largest_remote_input(ctx):
    small, large, local = eg.ones(1, device=T0), eg.ones(9, device=T1), eg.ones((5, 9))
    assert [str(each.device) for each in (small + large, large + small, local + small)] == [T1, T1, T0]


@pytest.mark.parametrize("wrap", [lambda code: code, eg.function], ids=["eager", "traced"])
def test_the_largest_input_decides_wherever_it_stands_among_others_of_its_device(ctx, wrap):
    inputs = eg.ones(1, device=T0), eg.ones(9, device=T0), eg.ones(2, device=T1), eg.ones(99)
    assert {str(wrap(eg.concat)(order).device) for order in itertools.permutations(inputs)} == {T0}


@pytest.mark.parametrize("name", ["worker1", "/job:worker/task:x", "/job:a/job:b", "/job:worker/task:-1"])
def test_a_malformed_device_name_shows_the_form(ctx, name):
    with pytest.raises(errors.InvalidArgumentError, match="/job:worker/replica:0/task:0/device:CPU:0"):
        eg.ones(1, device=name)


def test_an_unknown_device_lists_the_known_ones(ctx):
    with pytest.raises(errors.InvalidArgumentError, match=f"unknown device.*task:7.*{T2}"), eg.device("/task:7"):
        pass
    with pytest.raises(errors.InvalidArgumentError, match="has the torch engine"):
        eg.ones(1, device="/job:worker/task:0/device:GPU:0")


def test_a_wrong_shape_raises_on_the_calling_line_and_queues_nothing(ctx):
    a, b = eg.ones((2, 3), device=T1), eg.ones((2, 2), device=T1)
    with pytest.raises(errors.InvalidArgumentError, match=r"\[2, 3\].*\[2, 2\]"):
        a @ b
    assert ctx.stats()[TASKS[1]]["ops"] == 2


def test_the_transfer_guard_allows_logs_or_refuses_implicit_copies(any_ctx, caplog):
    with eg.device(T1):
        assert (eg.asarray(M, device=T0) @ eg.asarray(M)).numpy().tolist() == MM
        with caplog.at_level(logging.WARNING, "eagerly"), eg.transfer_guard("log"):
            assert (eg.asarray(M, device=T0) + 1).numpy()[0, 0] == 2
        assert [T0 in record.message and T1 in record.message for record in caplog.records] == [True]
        with eg.transfer_guard("disallow"):
            x = eg.asarray(M, device=T0)
            with pytest.raises(errors.InvalidArgumentError, match="to_device"):
                x + 1
            assert (x.to_device(T1) * 2 + np.float32(1)).numpy()[0, 0] == 3


def test_ops_keep_their_issue_order_across_threads(connect):
    with connect():
        v, turn = eg.Variable(eg.zeros((), dtype=eg.int64, device=T1)), threading.Lock()
        expected = [0]

        def work(number):
            for _ in range(100):
                with turn:
                    v.assign((v * 3 + number).to_device(T2) % 1_000_003)
                    expected[0] = (expected[0] * 3 + number) % 1_000_003

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert v.item() == expected[0]


def test_threads_that_copy_in_opposite_directions_do_not_deadlock(connect):
    def bounce(route):
        x = eg.zeros(4, device=route[0])
        for step in range(150):
            x = x.to_device(route[step % len(route)]) + 1
        return x.numpy()[0]

    with connect(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bounce, [(T0, T1), (T1, T0), (T2, T1, T0), (T0, T2)])) == [150] * 4


def test_calls_return_at_once_until_the_window_is_full(connect, gate):
    with connect() as context:
        x = gate.closed(context, T1)
        issued = []

        def issue():
            y = x
            for step in range(100_000):
                y = y + x
                issued.append(step)
            return y.item()

        with ThreadPoolExecutor(1) as pool:
            total = pool.submit(issue)
            eventually(lambda: len(issued) > 10_000)
            with pytest.raises(TimeoutError):
                total.result(1)
            assert len(issued) < 100_000
            gate.open()
            assert total.result() == 100_001


def test_a_failed_op_poisons_what_depends_on_it_for_good_and_nothing_else(connect):
    with connect():
        bad = failing(T1)
        dependents = [bad, bad + 1, (bad * 2).to_device(T2) + 1]
        assert (eg.ones(1, device=T1) + 1).item() == 2
        for tensor in dependents * 2:
            with pytest.raises(errors.InvalidArgumentError, match="7") as caught:
                tensor.numpy()
            error = caught.value
            assert (error.op, error.device, error.task) == ("GatherV2", T1, TASKS[1])
            assert "support.py" in error.source and "GatherV2(" in error.source


def test_an_error_that_nobody_read_is_raised_once_by_sync_or_close(connect):
    context = connect()
    failing(T1) + 1
    with pytest.raises(errors.InvalidArgumentError):
        context.sync()
    context.sync()
    failing(T2)
    with pytest.raises(errors.InvalidArgumentError, match="task:2"):
        context.close()
    context.close()


def test_sync_mentions_every_unseen_error(ctx):
    failing(T0), failing(T2)
    with pytest.raises(errors.InvalidArgumentError, match="task:0") as caught:
        ctx.sync()
    assert "task:2" in caught.value.__notes__[0]


def test_a_synchronous_context_raises_at_the_op(connect):
    with connect(synchronous=True), pytest.raises(errors.InvalidArgumentError):
        failing(T1)


def test_a_skipped_write_keeps_the_value_and_the_variable_raises_until_that_is_seen(connect):
    with connect():
        v = eg.Variable(eg.ones(1, device=T2))
        v.assign_add(failing(T1))
        with pytest.raises(errors.InvalidArgumentError, match="GatherV2"):
            v.numpy()
        assert v.numpy().tolist() == [1]


def test_cancel_ends_a_blocked_op_and_later_ops_work(connect, gate):
    with connect() as context, ThreadPoolExecutor(1) as pool:
        kept = eg.ones(1, device=T1)
        blocked = gate.closed(context, T1)
        copied = (blocked + 1).to_device(T2)
        waiting = pool.submit(copied.numpy)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        context.cancel()
        assert isinstance(waiting.exception(5), errors.CancelledError)
        gate.open()
        with pytest.raises(errors.CancelledError):
            copied.numpy()
        assert (kept + 1).to_device(T2).item() == 2


def test_a_closed_context_and_its_handles_refuse_use(connect):
    context = connect()
    x = eg.asarray(M, device=T1)
    fetched = (x @ x).numpy()
    context.close()
    context.close()
    for use in (x.numpy, lambda: x + x, lambda: x.to_device(LOCAL), context.sync, context.stats, context.tasks):
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            use()
    assert fetched.tolist() == MM


def test_the_newest_context_is_the_default_and_with_makes_one_current(cluster):
    first, second = eg.connect(cluster), eg.connect(cluster)
    with first:
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(eg.ones, 1, device=T0).result()
        here = eg.ones(1, device=T0)
        assert here.device in first.devices and elsewhere.device in second.devices
        for mix in (lambda: here + elsewhere, lambda: elsewhere.to_device(T1)):
            with pytest.raises(errors.InvalidArgumentError, match="two contexts"):
                mix()
    second.close()


async def test_awaiting_a_tensor_leaves_the_loop_free(connect, gate):
    with connect() as context:
        blocked = gate.closed(context, T1)
        reads = asyncio.gather(*[asyncio.ensure_future(blocked + k) for k in range(200)])
        await asyncio.to_thread(gate.wait_until_reached)
        assert not reads.done()
        assert (await eg.ones(2, device=T2)).tolist() == [1, 1]
        gate.open()
        assert [value.item() for value in await reads] == list(range(1, 201))
        with pytest.raises(errors.InvalidArgumentError):
            await failing(T1)


async def test_each_asyncio_task_has_its_own_device_scope(ctx):
    async def place(name):
        with eg.device(name):
            await asyncio.sleep(0)
            return str(eg.ones(1).device)

    assert await asyncio.gather(place(T0), place(T1)) == [T0, T1]


def test_shape_and_repr_never_wait(ctx, gate):
    found = eg.nonzero(eg.reshape(gate.closed(ctx, T1), (1,)))[0]
    assert found.shape == (None,)
    assert "[?]" in repr(found) and T1 in repr(found)
    gate.open()
    assert found.numpy().shape == found.shape == (1,)


@pytest.mark.parametrize(
    "options",
    [{"transport": "udp"}, {"route": "x"}, {"route": "relay"}, {"lease": -1}, {"timeout": "3"}, {"job": "worker"}],
)
def test_connect_refuses_a_bad_option_by_name(cluster, options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        eg.connect(cluster, **options)


def test_connect_with_no_cluster_says_how_to_give_one():
    with pytest.raises(errors.InvalidArgumentError, match="EAGERLY_COORDINATOR"):
        eg.connect()


def test_an_implicit_copy_that_was_cancelled_is_made_again(ctx, gate):
    a = eg.ones(1, device=T0)
    ctx.sync()
    gate.closed(ctx, T1)
    with eg.device(T1):
        a + 1
        ctx.cancel()
        gate.open()
        assert (a + 1).item() == 2


def test_cancel_ends_a_call_that_waits_for_the_window(ctx, gate):
    gate.closed(ctx, T1)

    def upload_for_ever():
        while True:
            eg.asarray(np.ones(1 << 20), device=T1)

    with ThreadPoolExecutor(1) as pool:
        uploading = pool.submit(upload_for_ever)
        with pytest.raises(TimeoutError):
            uploading.result(1)
        ctx.cancel()
        assert isinstance(uploading.exception(10), errors.CancelledError)
    gate.open()


def test_a_signal_handler_that_uses_the_context_works_or_is_refused_and_never_hangs(ctx):
    x, outcomes, handling = eg.ones(1, device=T1), set(), []

    def handler(*_):
        if not handling:
            handling.append(True)
            try:
                outcomes.add((x + x).item())
            except errors.FailedPreconditionError as error:
                outcomes.add("signal handler" in str(error))
            handling.clear()

    before = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        while len(outcomes) < 2:
            assert (x * 3).item() == 3
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert outcomes == {2, True}


def test_a_write_of_a_tensor_whose_error_was_seen_earlier_is_reported_again(ctx):
    v, bad = eg.Variable(eg.ones(1, device=T2)), failing(T1)
    v.assign(bad)
    with pytest.raises(errors.InvalidArgumentError):
        bad.numpy()
    ctx.sync()
    v.assign(bad)
    with pytest.raises(errors.InvalidArgumentError, match="GatherV2"):
        ctx.sync()
    v.assign_add([1.0])
    assert v.item() == 2


@pytest.mark.parametrize("wait", ["fetch", "close", "update", "key"])
def test_a_watchdogs_cancel_ends_each_kind_of_wait_and_the_with_block(cluster, gate, wait):
    with pytest.raises(errors.CancelledError), eg.connect(cluster, timeout=None) as context:
        stuck = gate.closed(context, T1)
        waits = {
            "fetch": stuck.numpy,
            "close": context.close,
            "update": lambda: context.update_server_def({"worker": [f"127.0.0.1:{free_port()}"]}),
            "key": lambda: context.coordination.get("never set", timeout=None),
        }
        threading.Timer(0.5, context.cancel).start()
        waits[wait]()
    assert not gate.path.exists()


def test_blocks_that_end_out_of_order_leave_no_closed_context_current():
    first, second = eg.Context().__enter__(), eg.Context().__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert eg.ones(1, device="cpu:0").item() == 1


def test_a_generators_block_holds_for_it_and_not_for_its_reader(ctx):
    @contextlib.contextmanager
    def on(name):
        with eg.device(name):
            yield

    def batches(block):
        with block(T1), eg.transfer_guard("disallow"):
            for _ in range(2):
                with eg.device(T0):
                    inner = eg.ones(1)
                yield eg.ones(1), inner

    def single():
        with eg.device(T1):
            yield eg.ones(1)

    for block in (eg.device, on):
        for batch, inner in batches(block):
            assert [str(each.device) for each in (batch, inner, eg.ones(1))] == [T1, T0, LOCAL]
            assert (batch + inner).item() == 2
    source = batches(eg.device)
    next(source)
    with eg.device(T0):
        assert [str(each.device) for each in (next(source)[0], eg.ones(1))] == [T1, T0]
        source.close()
        assert str(eg.ones(1).device) == T0
    source = single()
    assert [str(each.device) for each in (next(source), eg.ones(1))] == [T1, LOCAL]
    with on(T1):
        assert str(eg.ones(1).device) == T1
    with contextlib.contextmanager(lambda: (yield from single()))():
        assert str(eg.ones(1).device) == T1


async def test_an_async_generators_block_does_not_hold_for_its_reader(ctx):
    async def batches():
        with eg.device(T1):
            for _ in range(2):
                await asyncio.sleep(0)
                yield eg.ones(1)

    assert [(str(batch.device), str(eg.ones(1).device)) async for batch in batches()] == [(T1, LOCAL)] * 2
