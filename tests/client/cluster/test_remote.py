"""Remote tensors over every transport and route."""

import contextlib
import os

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import eagerly as eg
from eagerly import errors
from support import LOCAL, MM, PLUGINS, T0, T1, T2, TASKS, M, eventually, free_port, worker_counters

MIB = 1 << 18  # float32 elements


@pytest.fixture(params=["plain client", "client as a task"])
def here(request, cluster):
    """The client's own device, in a context where T1 and T2 are remote."""
    jobs = cluster.server_def.jobs
    if request.param == "plain client":
        with eg.connect(cluster):
            yield LOCAL
    else:
        jobs["worker"][0] = f"127.0.0.1:{free_port()}"
        with eg.connect(jobs, token=cluster.token, job="worker", task=0):
            yield T0


def test_a_tensor_copied_to_a_worker_is_multiplied_there(any_ctx):
    m = eg.asarray(M).to_device(T1)
    product = m @ m
    assert (str(product.device), product.shape, product.dtype) == (T1, (2, 2), eg.float32)
    assert product.numpy().tolist() == np.asarray(product).tolist() == MM
    assert not product.numpy().flags.writeable


@pytest.mark.parametrize("where", [T1, T0])
def test_inputs_from_other_workers_arrive_behind_queued_copies_and_are_reused(any_ctx, where):
    a = eg.asarray(M, device=T0)
    ahead = [eg.full((100,), k, device=T2).to_device(where) for k in range(50)]
    b = eg.asarray(M, device=T2)
    with eg.device(where):
        assert (a @ b).numpy().tolist() == MM
        before = any_ctx.stats()
        assert (b @ a).numpy().tolist() == MM
    assert (str(a.device), str(b.device)) == (T0, T2)
    assert [each["peer_bytes_sent"] for each in any_ctx.stats().values()] == [
        each["peer_bytes_sent"] for each in before.values()
    ]
    assert [each.numpy()[0] for each in ahead] == list(range(50))


def test_the_client_takes_part_with_its_own_device(here):
    a, b = eg.asarray(M), eg.asarray(M, device=T2)
    assert str(a.device) == here
    for where in (T1, here):
        with eg.device(where):
            product = a @ b
        assert (str(product.device), product.numpy().tolist()) == (where, MM)


def test_a_chain_of_ops_gives_the_total_with_shapes_asked_midway(any_ctx):
    with eg.device(T1):
        total, ones = eg.zeros((2, 2)), eg.ones((2, 2))
    for _ in range(200):
        total = total + ones
        assert total.shape == (2, 2)
    assert total.numpy().tolist() == [[200, 200], [200, 200]]


def test_a_workers_error_keeps_its_code_and_text_and_the_worker_serves_on(any_ctx):
    with eg.device(T1):
        # The number of columns is known only on the worker.
        wide = eg.stack([eg.nonzero(eg.ones(3))[0]] * 2)
        with pytest.raises(errors.InvalidArgumentError, match=r"\[2, 3\].*\[2, 2\]") as caught:
            (eg.astype(wide, eg.float32) @ eg.asarray(M)).numpy()
        assert __file__ in caught.value.source and "@ eg.asarray(M)" in caught.value.source
        assert (eg.asarray(M) @ eg.asarray(M)).numpy().tolist() == MM


def test_closing_with_work_in_flight_frees_it_on_the_workers(connect, cluster):
    before = worker_counters(cluster, TASKS[1])
    with connect():
        x = eg.ones((100, 100), device=T1)
        kept = [x @ x for _ in range(100)]
    after = worker_counters(cluster, TASKS[1])
    assert (after["contexts"], after["tensors"]) == (before["contexts"], before["tensors"])
    assert after["ops"] - before["ops"] == len(kept) + 1


def test_dropping_a_handle_frees_its_tensor_after_its_pending_users(connect, gate):
    with connect() as context:
        x = eg.full((1000,), 2.0, device=T1)
        y = x * gate.closed(context, T1)
        z = y.to_device(T2) + eg.Variable(eg.ones(1000, device=T2))
        del x, y
        gate.open()
        assert z.numpy()[0] == 3
        assert [(each["tensors"], each["bytes"]) for each in context.stats().values()] == [(0, 0), (0, 0), (1, 4000)]
        del z
        assert [each["tensors"] for each in context.stats().values()] == [0, 0, 0]


def test_an_idle_client_still_starts_its_work_and_frees_its_tensors(connect, cluster):
    with connect():
        before = worker_counters(cluster, TASKS[2])
        x = eg.asarray(np.ones(5), device=T2)
        y = x + x
        eventually(lambda: worker_counters(cluster, TASKS[2])["ops"] == before["ops"] + 1)
        del x, y
        eventually(lambda: worker_counters(cluster, TASKS[2])["tensors"] == before["tensors"])


def test_ever_changing_shapes_and_constants_keep_the_workers_tables_bounded(ctx):
    total = eg.zeros((), dtype=eg.float64, device=T1)
    for size in range(1, 3001):
        total = total + eg.sum(eg.full((size,), size + 0.5, dtype=eg.float64, device=T1))
    assert total.item() == sum(size * (size + 0.5) for size in range(1, 3001))
    stats = ctx.stats()[TASKS[1]]
    assert stats["templates"] <= 4096 and stats["constants"] <= 1024 and stats["tensors"] == 1


def test_every_dtype_and_layout_survives_a_round_through_two_workers(connect):
    numeric = arrays.boolean_dtypes() | arrays.integer_dtypes(endianness="=") | arrays.floating_dtypes(endianness="=")
    with connect():

        @given(arrays.arrays(numeric | arrays.complex_number_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
        def check(array):
            back = eg.asarray(array.T, device=T0).to_device(T1).numpy()
            assert back.dtype == array.dtype.newbyteorder("=")
            np.testing.assert_array_equal(back, array.T)

        check()
        for special in (np.array(["a\0", "", "\udcff" * 300], object), np.arange(9000).astype(eg.bfloat16)):
            assert eg.asarray(special, device=T0).to_device(T1).numpy().tolist() == special.tolist()


@pytest.mark.parametrize("size", [2047, 2049, MIB // 4 - 1, MIB // 4, 3 * MIB + 1, 20 * MIB + 7])
def test_tensors_of_any_size_go_up_across_and_back_and_are_snapshotted(connect, size):
    with connect() as context:
        for shift in range(2):
            array = np.arange(size, dtype=np.int32) + shift
            x = eg.asarray(array, device=T0)
            array[:] = -1
            back = (x.to_device(T1) + 1)[::-1].to_device(T2).numpy()
            np.testing.assert_array_equal(back[::-1], np.arange(size) + shift + 1)
        stats = context.stats()
        assert stats[TASKS[0]]["bytes_sent"] == stats[TASKS[1]]["peer_bytes_received"] == 8 * size


def test_a_fetched_array_never_changes_while_memory_is_reused_nor_after_close(connect):
    with connect():
        kept = []
        for value in range(12):
            array = eg.full((MIB,), value, device=T1).numpy()
            if value % 3 == 0:
                kept.append((value, array[MIB // 2 :]))
            copied = eg.asarray(np.full(MIB, value), device=T0).to_device(T2)
        assert copied.numpy()[0] == 11
    assert all((array == value).all() for value, array in kept)


def test_more_large_tensors_than_a_frame_can_lend(ctx, gate):
    blocked = gate.closed(ctx, T1)
    tensors = [eg.full((MIB // 2,), float(value), device=T1) * blocked for value in range(150)]
    gate.open()
    assert [each.numpy()[-1] for each in [tensor.to_device(T2) for tensor in tensors]] == list(range(150))


@pytest.mark.timeout(240)
@pytest.mark.skipif(psutil.virtual_memory().available < 9 << 30, reason="needs 9 GiB of free memory")
def test_a_tensor_over_two_gibibytes_crosses_grpc(cluster):
    array = np.zeros(int(2.1 * 2**30), np.uint8)
    array[:: 1 << 20] = np.arange(len(array[:: 1 << 20])) % 251
    with eg.connect(cluster, transport="grpc"):
        back = eg.asarray(array, device=T0).to_device(T1).numpy()
    assert back.shape == array.shape and (back[:: 1 << 19] == array[:: 1 << 19]).all()


@pytest.mark.parametrize(("transport", "lanes"), [("auto", (1, 0)), ("tcp", (0, 1)), ("grpc", (0, 0))])
def test_the_transport_decides_which_lanes_open_and_links_open_on_first_use(cluster, transport, lanes):
    def open_lanes(task):
        connections = psutil.Process(cluster.pids[task]).net_connections("all")
        port = int(cluster.server_def.tasks[task].rpartition(":")[2])
        unix = sum(isinstance(each.laddr, str) and "eagerly" in each.laddr for each in connections) - 1
        return unix, sum(each.status == "ESTABLISHED" and each.laddr.port != port for each in connections)

    eventually(lambda: open_lanes(TASKS[1]) == (0, 0))
    with eg.connect(cluster, transport=transport):
        assert eg.ones(1, device=T1).item() == 1
        assert (open_lanes(TASKS[1]), open_lanes(TASKS[2])) == (lanes, (0, 0))


def test_two_clients_have_separate_tensors(cluster):
    with contextlib.ExitStack() as stack:
        contexts, tensors = [], []
        for value in range(3):
            contexts.append(stack.enter_context(eg.connect(cluster)))
            tensors.append(eg.full((2,), value, device=T1))
        assert [each.numpy()[0] for each in tensors] == [0, 1, 2]
        assert [context.stats()[TASKS[1]]["tensors"] for context in contexts] == [1, 1, 1]


def test_workers_on_one_host_share_its_cores_unless_told_how_many_to_use(ctx):
    def threads(context):
        plugins = context.upload_module(PLUGINS)
        return [plugins.blas_threads(eg.ones(1, device=task)).item() for task in context.tasks()]

    assert max(threads(ctx)) <= max(1, len(os.sched_getaffinity(0)) // 3)
    with eg.LocalCluster(1, threads=2) as cluster, eg.connect(cluster) as context:
        assert threads(context) == [2]
    with eg.LocalCluster(1, threads=os.cpu_count() + 1) as cluster, eg.connect(cluster) as context:
        assert threads(context)[0] <= len(os.sched_getaffinity(0))
