"""A worker's memory limit: its default, what it counts, and spilling to disk."""

import os
import resource
import signal
import stat
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import eagerly as eg
from eagerly import errors
from support import PLUGINS, T0, T1, TASKS, eventually, free_port, serving, worker_counters

MIB = 1 << 20
LIMIT = 200 * MIB
ELEMENTS = 4 * MIB  # Of a part, which then has 16 MiB.
PARTS = 16  # More than the limit.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("spill")


@pytest.fixture(scope="module")
def workers(folder):
    with eg.LocalCluster(2, memory_limit=LIMIT, spill_dir=folder) as cluster:
        yield cluster


@pytest.fixture
def limited(workers, folder):
    """No test may take a worker past its limit, or leave a file."""
    statuses = [Path(f"/proc/{pid}/status") for pid in workers.pids.values()]
    for status in statuses:
        status.with_name("clear_refs").write_text("5")
    yield workers
    assert max(int(each.read_text().partition("VmHWM:")[2].split()[0]) << 10 for each in statuses) < 1.1 * LIMIT
    eventually(lambda: not files(folder))


def files(folder):
    return [name for _, _, names in os.walk(folder) for name in names if name != "lock"]


def parts(count=PARTS):
    return [eg.full((ELEMENTS,), float(n), device=T0) for n in range(count)]


def ranges(tensors):
    return [(eg.min(each).item(), eg.max(each).item()) for each in tensors]


def numbered(count=PARTS):
    return [(n, n) for n in range(count)]


def spilled(context):
    return context.stats()[TASKS[0]]["spilled_bytes"]


def test_the_default_limit_is_a_share_of_the_machine(cluster, ctx):
    ctx.stats()
    share = psutil.virtual_memory().total / len(cluster.pids)
    assert 0 < worker_counters(cluster, TASKS[0])["memory_limit_bytes"] <= max(share, 512 * MIB)
    assert spilled(ctx) == 0


@pytest.mark.parametrize(("transport", "times"), [("auto", 4), ("tcp", 1.2), ("grpc", 1.2)])
def test_a_program_holds_more_than_the_limit(limited, folder, transport, times):
    ramp, count = np.arange(ELEMENTS, dtype=np.int32), int(times * LIMIT) // (4 * ELEMENTS)
    with eg.connect(limited, transport=transport) as context:
        held = [eg.asarray(ramp + n, device=T0) for n in range(count)]
        assert (times - 1) * LIMIT < spilled(context) == worker_counters(limited, TASKS[0])["spilled_bytes"]
        assert context.stats()[TASKS[0]]["bytes"] == count * ramp.nbytes
        assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o700}
        fetched = [(each + 1).numpy() for each in held]
        assert all(np.array_equal(each, ramp + n + 1) for n, each in enumerate(fetched))
        del held
        assert spilled(context) == 0 and not files(folder)


def test_a_limit_keeps_shared_memory(limited):
    with eg.connect(limited):
        x = eg.asarray(np.ones(ELEMENTS, np.float32), device=T0)
        assert x[0].item() == 1
        assert "memfd:eagerly" in Path(f"/proc/{limited.pids[TASKS[0]]}/maps").read_text()


def test_the_least_recently_used_go_first(limited):
    with eg.connect(limited) as context:
        hot, cold = eg.ones(ELEMENTS + 1024, device=T0), []
        for n in range(PARTS):
            cold.append(hot[:ELEMENTS] * n)
            assert spilled(context) % (4 * ELEMENTS) == 0
        assert spilled(context) and ranges(cold) == numbered()


def test_views_are_written_once_and_come_back_as_they_were(limited):
    table = np.arange(ELEMENTS, dtype=np.float32).reshape(1024, -1)
    takes = [lambda x: x, lambda x: x.T, lambda x: x[::-3, 5:], lambda x: x[7:9], lambda x: x.reshape(-1)]
    with eg.connect(limited) as context:
        whole = eg.asarray(table, device=T0) + 0
        views = [take(whole) for take in takes]
        wide = eg.broadcast_to(whole[3], (4, table.shape[1]))
        parts()
        assert table.nbytes <= spilled(context) < 1.1 * table.nbytes
        assert all(np.array_equal(view.numpy(), take(table)) for view, take in zip(views, takes, strict=True))
        assert np.array_equal(wide.numpy(), table[[3] * 4])


def test_variables_spill_and_keep_their_updates(limited):
    with eg.connect(limited) as context, eg.device(T0):
        variables = [eg.Variable(eg.full((ELEMENTS,), float(n))) for n in range(PARTS)]
        before = variables[0] * 1, eg.asarray(variables[1])
        assert spilled(context)
        one = eg.ones(ELEMENTS)

        @eg.function
        def add_to_all():
            for variable in variables:
                variable.assign_add(one)

        add_to_all()
        for variable in variables:
            variable[0] = -1.0
        assert ranges(variables) == [(-1, n + 1) for n in range(PARTS)]
        assert ranges(before) == numbered(2)


@pytest.mark.parametrize("shared", [True, False])
def test_a_state_larger_than_the_limit_is_saved_and_restored(limited, tmp_path, shared):
    with eg.connect(limited):
        state = {n: eg.Variable(eg.full((ELEMENTS,), float(n), device=T0)) for n in range(10)}
        eg.checkpoint.save(tmp_path / "state", state, shared=shared)
        for variable in state.values():
            variable[0] = -1.0
        eg.checkpoint.restore(tmp_path / "state", state)
        assert ranges(state.values()) == numbered(10)


def test_a_shared_variable_spills_after_its_client_has_gone(tmp_path):
    with eg.LocalCluster(1, memory_limit=LIMIT, spill_dir=tmp_path) as cluster:
        with eg.connect(cluster), eg.device(T0):
            assert eg.Variable(eg.full((4 * ELEMENTS,), 3.0), shared_name="kept")[0].item() == 3
        with eg.connect(cluster), eg.device(T0):
            assert eg.ones(6 * ELEMENTS)[0].item() == 1 and files(tmp_path)
            assert ranges([eg.Variable.open("kept", device=T0)]) == [(3, 3)]
    assert not list(tmp_path.iterdir())


def test_copies_kept_for_another_device_spill(limited):
    with eg.connect(limited) as context:
        sources = parts()
        with eg.device(T1):
            assert ranges(sources) == ranges(sources) == numbered()
        assert context.stats()[TASKS[1]]["spilled_bytes"]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_copies_that_arrive_long_before_their_use_spill(limited, gate, transport):
    before = worker_counters(limited, TASKS[1])["bytes_received"]
    with eg.connect(limited, transport=transport) as context:
        sources, one = parts(), gate.closed(context, T1)
        copies = [each.to_device(T1) * one for each in sources]
        assert eg.ones((), device=T0).item() == 1
        eventually(lambda: worker_counters(limited, TASKS[1])["bytes_received"] >= before + PARTS * 4 * ELEMENTS, 30)
        gate.open()
        assert ranges(copies) == numbered()


def test_a_stuck_clients_tensors_make_room_for_another(limited, gate):
    with eg.connect(limited) as stuck:
        held = parts(6)
        blocked = gate.closed(stuck, T0)
        gate.wait_until_reached()
        with eg.connect(limited):
            assert eg.ones(6 * ELEMENTS, device=T0)[0].item() == 1
        gate.open()
        assert blocked.item() == 1 and spilled(stuck) and ranges(held) == numbered(6)


def test_clients_that_spill_each_others_tensors_get_the_right_answers(limited):
    def work(_):
        with eg.connect(limited), eg.device(T0):
            held, total = parts(5), eg.Variable(eg.zeros(ELEMENTS))
            for _ in range(3):
                held = [each + 1 for each in held]
                for each in held:
                    total.assign_add(each)
            return ranges([total])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, range(3))) == [[(60, 60)]] * 3


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (eg.argsort, (ELEMENTS,)),
        (eg.unique_values, (ELEMENTS,)),
        (lambda x: eg.unique_all(x).counts, (MIB,)),
        (eg.linalg.svdvals, (40_000, 100)),
        (lambda x: eg.linalg.qr(x)[1], (20_000, 100)),
    ],
)
def test_temporaries_get_room_or_the_op_is_refused(limited, call, shape, traced):
    array = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.float32)
    expected, call = call(eg.asarray(array)).numpy(), eg.function(call) if traced else call
    with eg.connect(limited) as context:
        held = parts(6)
        np.testing.assert_allclose(call(eg.asarray(array, device=T0)).numpy(), expected, rtol=1e-4, atol=10)
        assert spilled(context)
        del held
        with pytest.raises(errors.ResourceExhaustedError, match="memory-limit"):
            call(eg.ones((20 * MIB // np.prod(shape[1:], dtype=int), *shape[1:]), device=T0)).numpy()


def masked(x):
    return x[eg.broadcast_to(eg.asarray(True, device=T0), x.shape)]


def scaled_in_place(x):
    variable = eg.Variable(x)
    del x
    variable *= 2
    return variable


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (masked, eg.float32),
        (eg.var, eg.float32),
        (lambda x: eg.nn.cross_entropy(x, eg.zeros(x.shape[0], dtype=eg.int64, device=T0)), eg.float32),
        (lambda x: x @ eg.ones((1024, 2), dtype=eg.float16, device=T0), eg.float16),
        (lambda x: x @ eg.full((1024, 2), 3e38, device=T0), eg.float32),
        (lambda x: eg.reshape(x.T, (-1,)) + 0, eg.float32),
        (scaled_in_place, eg.float32),
    ],
    ids=["mask", "var", "cross_entropy", "float16 product", "product that overflows", "reshape", "in place"],
)
def test_an_op_on_a_tensor_that_nearly_fills_the_worker_is_refused_before_it_passes_the_limit(limited, call, dtype):
    def large():
        return eg.ones((100 * MIB // 1024 // np.dtype(dtype).itemsize, 1024), dtype=dtype, device=T0)

    with eg.connect(limited):
        assert eg.max(large()).item() == 1
        with pytest.raises(errors.ResourceExhaustedError, match="memory-limit"):
            eg.max(call(large())).item()


@pytest.mark.parametrize(("name", "bounds"), [("normal", ()), ("uniform", ()), ("randint", (0, 9))])
def test_a_seeded_draw_stays_within_the_limit(limited, name, bounds):
    with eg.connect(limited), eg.device(T0):
        assert eg.max(getattr(eg.random, name)(*bounds, (12_000_000,), seed=1)).item() > 0.9


def test_a_limit_below_the_workers_own_size_stops_the_start():
    with pytest.raises(errors.UnavailableError, match="before it holds any tensor"):
        eg.LocalCluster(1, memory_limit=20 * MIB)


def test_an_op_waits_for_another_clients_op_to_let_go_of_its_input(limited, gate):
    with eg.connect(limited) as first:
        plugins = first.upload_module(PLUGINS)
        path = eg.asarray(np.frombuffer(bytes(gate.path), np.uint8), device=T0)
        _, held = plugins.hold_until_file(path, eg.ones(20 * MIB, device=T0))
        gate.wait_until_reached()
        with eg.connect(limited), ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(eg.max(eg.ones(20 * MIB, device=T0)).item)
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
            gate.open()
            assert waiting.result() == 1
        assert held.item() == 1


def test_an_op_that_cannot_fit_is_refused_before_anything_is_written(limited):
    with eg.connect(limited) as context:
        held = parts(3)
        with pytest.raises(errors.ResourceExhaustedError, match=f"{190 * MIB:,} bytes.*{LIMIT:,}"):
            eg.ones(190 * MIB, dtype=eg.uint8, device=T0).numpy()
        assert spilled(context) == 0 and ranges(held) == numbered(3)


def test_many_small_tensors_spill_too(limited):
    with eg.connect(limited) as context:
        one = eg.ones(50_000, device=T0)
        many = [one * n for n in range(2000)]
        assert spilled(context)
        assert [each[-1].item() for each in many[::50]] == list(range(0, 2000, 50))


def test_a_full_disk_loses_nothing(tmp_path):
    with eg.LocalCluster(1, memory_limit=LIMIT, spill_dir=tmp_path) as cluster, eg.connect(cluster) as context:
        worker, held = psutil.Process(cluster.pids[TASKS[0]]), parts()
        before, room = (spilled(context), sorted(files(tmp_path))), worker.rlimit(resource.RLIMIT_FSIZE)
        worker.rlimit(resource.RLIMIT_FSIZE, (MIB, room[1]))
        for needs_room in (lambda: eg.ones(5 * ELEMENTS, device=T0).numpy(), lambda: [x.numpy() for x in held]):
            with pytest.raises(errors.ResourceExhaustedError, match="cannot spill"):
                needs_room()
        assert set(files(tmp_path)) <= set(before[1]) and spilled(context) <= before[0]
        worker.rlimit(resource.RLIMIT_FSIZE, room)
        assert [each.numpy()[-1] for each in held] == list(range(PARTS)) and ranges(held) == numbered()


def test_the_next_start_removes_a_crashed_workers_folder_and_no_other(limited, folder):
    with eg.connect(limited) as context:
        held = parts()
        assert spilled(context)
        living = set(folder.iterdir())
        with eg.LocalCluster(1, memory_limit=LIMIT, spill_dir=folder) as cluster:
            with eg.connect(cluster) as other:
                lost = [eg.Variable(part, shared_name=f"v{n}") for n, part in enumerate(parts())]
                assert spilled(other) and lost
            assert set(folder.iterdir()) > living
            cluster.restart(TASKS[0])  # It kills the worker.
            assert set(folder.iterdir()) == living
        assert ranges(held) == numbered()


def test_a_worker_whose_launcher_is_killed_removes_its_folder(tmp_path):
    script = f"""
import os, eagerly as eg
context = eg.connect(eg.LocalCluster(1, memory_limit={LIMIT}, spill_dir={str(tmp_path)!r}))
held = [eg.ones({ELEMENTS}, device={T0!r}) for _ in range({PARTS})]
assert context.stats()[{TASKS[0]!r}]["spilled_bytes"]
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    eventually(lambda: not list(tmp_path.iterdir()))


def test_a_spilled_file_that_was_cut_short_is_reported(limited, folder):
    with eg.connect(limited) as context:
        held = parts()
        assert spilled(context)
        for path in folder.glob("*/[0-9]*"):
            os.truncate(path, 10)
        with pytest.raises(errors.DataLossError, match="spilled"):
            held[0].numpy()


def test_the_metrics_show_what_is_spilled(tmp_path):
    port = free_port()
    flags = ("--memory-limit", LIMIT, "--spill-dir", tmp_path, "--http", f"127.0.0.1:{port}")
    with serving("worker", *flags) as worker, eg.connect({"worker": [worker.address]}) as context:
        held = parts()
        expected = spilled(context)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            (line,) = [line for line in page if line.startswith(b"eagerly_worker_spilled_bytes")]
        assert held and float(line.split()[-1]) == expected > 0


def test_a_spill_dir_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(errors.UnavailableError, match="--spill-dir"):
        eg.LocalCluster(1, spill_dir=tmp_path / "file")
