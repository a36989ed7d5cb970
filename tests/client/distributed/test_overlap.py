"""A traced function computes while its large all-reduces are on their way."""

import asyncio
import json
import os
import signal

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from faults import cutting
from support import PLUGINS, ROOT, T0, T1, TASKS, serving

WIDTH, LAYERS = 448, 9  # Three weights fill a bucket.
_rng = np.random.default_rng(0)
WEIGHTS = [(_rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float32) for _ in range(LAYERS)]
BATCH = _rng.normal(size=(12, WIDTH)).astype(np.float32)
ROWS = _rng.normal(size=(3, 300_000)).astype(np.float32)


def after_a_step(weights):
    layers = [BATCH.astype(np.float64)]
    for w in weights:
        layers.append(np.tanh(layers[-1] @ w))
    dy, stepped = np.ones_like(layers[-1]), []
    for w, x, y in list(zip(weights, layers, layers[1:], strict=False))[::-1]:
        dy = dy * (1 - y * y)
        stepped.insert(0, w - 0.001 * x.T @ dy)
        dy = dy @ w.T
    return stepped


def on(device, function, *arguments):
    with eg.device(device):
        return function(*arguments)


def training(tasks, form):
    """A step, and a function that reads the weights."""
    device = eg.Mesh(tasks) if form.startswith("mesh") else eg.ParallelDevice(tasks)
    transposed = form == "mesh, transposed"
    weights = [eg.Variable(w.T if transposed else w, device=device) for w in WEIGHTS]
    optimizer, batch = eg.optim.SGD(weights, 0.001), device.shard(BATCH)

    @eg.function
    def step(x):
        with eg.GradientTape() as tape:
            for w in weights:
                x = eg.tanh(x @ (w.T if transposed else w))
            loss = eg.sum(x)
        gradients = tape.gradient(loss, weights)
        if form == "nest":
            gradients = eg.collectives.all_reduce(gradients)
        elif form == "scaled":
            gradients = eg.collectives.all_reduce([each * len(tasks) for each in gradients], "mean")
        elif form == "one by one":
            gradients = list(map(eg.collectives.all_reduce, gradients))
        optimizer.apply(gradients)

    def read():
        if form.startswith("mesh"):
            return [w.numpy().T if transposed else w.numpy() for w in weights]
        copies = [[each.numpy() for each in device.unpack(w.read())] for w in weights]
        assert all(each.tobytes() == own[0].tobytes() for own in copies for each in own)
        return [own[0] for own in copies]

    return lambda: on(device, step, batch), read


def slices_by_task(path):
    events = [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"]
    pids = {each["pid"] for each in events if each["name"] == "all_reduce"}
    return [sorted((each for each in events if each["pid"] == pid), key=lambda each: each["ts"]) for pid in pids]


@pytest.mark.parametrize("form", ["nest", "scaled", "one by one", "mesh", "mesh, transposed"])
def test_buckets_begin_during_the_backward_pass_and_end_after_it(connect, tmp_path, form):
    with connect() as ctx:
        step, read = training(ctx.tasks("worker"), form)
        step()
        with eg.profile(tmp_path / "trace.json", top=0):
            step()
        np.testing.assert_allclose(read(), after_a_step(after_a_step(WEIGHTS)), atol=1e-5)
    tasks = slices_by_task(tmp_path / "trace.json")
    assert len(tasks) == 3
    for slices in tasks:
        names = [each["name"] for each in slices]
        last_product = max(at for at, name in enumerate(names) if "MatMul" in name)
        assert names[:last_product].count("begin all_reduce") >= 2
        assert names.index("wait for a collective") > last_product


def test_the_bits_depend_neither_on_the_transport_nor_on_where_the_members_are(cluster):
    found, run = [], eg.function(lambda x: eg.collectives.all_reduce([eg.sort(x[0, at::2]) for at in range(5)]))
    for transport, members in [("auto", TASKS[:3]), ("tcp", TASKS[:3]), ("tcp", ["/job:localhost", *TASKS[:2]])]:
        with eg.connect(cluster, transport=transport):
            replicas = eg.ParallelDevice(members)
            for _ in range(2):
                totals = map(replicas.unpack, on(replicas, run, replicas.shard(ROWS)))
                found += [b"".join(each.numpy().tobytes() for each in own) for own in zip(*totals, strict=True)]
    assert len(set(found)) == 1


def within(seconds, tensor):
    return asyncio.run(asyncio.wait_for(tensor, seconds))


def held_between(ctx, gate, tasks):
    """The first member waits at the gate between the beginning of an all-reduce and its end."""
    plugins = ctx.upload_module(PLUGINS)
    path = eg.asarray(np.frombuffer(bytes(gate.path), np.uint8), device=T0)

    @eg.function
    def run(rows):
        doubled = [row * 2 for row in rows]
        with eg.device(T0):
            one = plugins.wait_for_file(path)
        return eg.collectives.all_reduce(doubled), one

    return run([eg.asarray(row, device=task) for row, task in zip(ROWS, tasks, strict=False)])[0]


def test_over_a_network_a_busy_member_does_its_part_of_an_all_reduce(cluster, gate):
    with eg.connect(cluster, transport="tcp") as ctx:
        totals = held_between(ctx, gate, TASKS[:3])
        try:
            gate.wait_until_reached()
            np.testing.assert_allclose(within(20, totals[1]), 2 * ROWS.sum(0), atol=1e-5)
        finally:
            gate.open()
        assert totals[0].numpy().tobytes() == totals[1].numpy().tobytes()


def test_a_member_may_need_anothers_result_before_its_own(connect):
    @eg.function
    def run(rows):
        first, second = eg.collectives.all_reduce([row * 2 for row in rows])
        with eg.device(T0):
            return eg.max(second, keepdims=True) * 2 + first

    with connect():
        rows, total = [eg.asarray(ROWS[0], device=T0), eg.asarray(ROWS[1], device=T1)], 2 * ROWS[0] + 2 * ROWS[1]
        for _ in range(3):
            np.testing.assert_array_equal(run(rows).numpy(), total.max() * 2 + total)


def test_each_turn_of_a_loop_has_its_own_buckets(connect):
    @eg.function
    def run(x):
        def body(turn, x, y):
            x, y = eg.collectives.all_reduce([x + 1, eg.sort(y)], "mean")
            return turn + 1, x, y

        return eg.while_loop(lambda turn, *_: turn < 4, body, (0, x, x))[1:]

    with connect() as ctx:
        replicas = eg.ParallelDevice(ctx.tasks("worker"))
        for _ in range(2):
            x, y = (replicas.unpack(each)[2].numpy() for each in on(replicas, run, replicas.shard(ROWS)))
            np.testing.assert_allclose(x[0], ROWS.mean(0) + 4, atol=1e-5)
            np.testing.assert_allclose(y[0], np.sort(ROWS).mean(0), atol=1e-5)


@pytest.mark.parametrize("failing_member", [0, 2])
def test_a_failure_between_two_buckets_reaches_all_and_changes_no_variable(connect, failing_member):
    with connect() as ctx:
        replicas = eg.ParallelDevice(ctx.tasks("worker"))
        x, v = replicas.shard(ROWS), eg.Variable(np.zeros_like(ROWS[:1]), device=replicas)

        @eg.function
        def step(x, index):
            first, second = eg.collectives.all_reduce([x * 2, eg.take(x, index, axis=0)])
            v.assign_add(first)
            v.assign_add(second)
            return first

        for good_steps in range(3):
            bad = replicas.shard(np.where(np.arange(3) == failing_member, 7, 0))
            for result in replicas.unpack(on(replicas, step, x, bad)):
                with pytest.raises(errors.InvalidArgumentError, match="index 7") as caught:
                    result.numpy()
                assert caught.value.task == TASKS[failing_member]
            for copy in replicas.unpack(v.read()):
                np.testing.assert_allclose(copy.numpy()[0], 3 * good_steps * ROWS.sum(0), atol=1e-4)
            on(replicas, step, x, replicas.shard(np.zeros(3, np.int64)))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("fault", ["death", "cancel"])
def test_a_dead_member_or_a_cancel_ends_the_wait_for_a_bucket(gate, transport, fault):
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster, transport=transport, failure_timeout=2) as ctx:
        rows = [eg.asarray(ROWS[0], device=T0), eg.asarray(ROWS[1], device=T1)]
        eg.collectives.all_reduce(rows)[0].numpy()
        run = eg.function(lambda rows: eg.collectives.all_reduce([[row * 2, eg.sort(row)] for row in rows]))
        gate.closed(ctx, T1)
        total = run(rows)[0][0]
        gate.wait_until_reached()
        if fault == "death":
            os.kill(cluster.pids[TASKS[1]], signal.SIGKILL)
        else:
            with pytest.raises(TimeoutError):
                within(0.5, total)
            ctx.cancel()
        with pytest.raises(errors.UnavailableError if fault == "death" else errors.CancelledError):
            total.numpy()
        np.testing.assert_array_equal((rows[0] + 1).numpy(), ROWS[0] + 1)
        gate.open()
        if fault == "cancel":
            np.testing.assert_array_equal(run(rows)[1][0].numpy(), 2 * ROWS[0] + 2 * ROWS[1])


def test_a_member_may_have_arrays_that_numpy_cannot_read():
    common = ("worker", "--listen", "127.0.0.1:0")
    sealed = (*common, "--plugin", "sealed_engine", "--engine", "sealed")
    with (
        serving(*sealed, cwd=ROOT / "tests") as first,
        serving(*common) as second,
        eg.connect({"worker": [first.address, second.address]}, transport="tcp") as ctx,
    ):
        step, read = training(ctx.tasks("worker"), "nest")
        step()
        np.testing.assert_allclose(read(), after_a_step(WEIGHTS), atol=1e-5)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_buckets_outlive_broken_connections(transport):
    run = eg.function(lambda x: eg.collectives.all_reduce([eg.sort(x * scale) for scale in (1, 2, 4, 8)]))
    with eg.LocalCluster(workers=3) as cluster, eg.connect(cluster, transport=transport) as ctx:
        replicas = eg.ParallelDevice(ctx.tasks("worker"))
        x, expected = replicas.shard(ROWS), np.sort(ROWS).sum(0)
        with cutting(list(cluster.pids.values()), lambda: 0.2) as cuts:
            while len(cuts) < 8:
                for scale, total in zip((1, 2, 4, 8), on(replicas, run, x), strict=True):
                    np.testing.assert_allclose(replicas.unpack(total)[1].numpy()[0], scale * expected, atol=1e-4)
        assert sum(cuts)
