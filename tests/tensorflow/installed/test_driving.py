"""Our client on stock TensorFlow servers. The independent answer is the same op on the client's own CPU."""

import asyncio
import itertools
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from sklearn.datasets import load_digits

import eagerly as eg
from eagerly_core import dtypes
from eagerly_core.ops import registry
from eagerly_tensorflow.driving.lowering import is_supported
from faults import freeze
from support import LOCAL, MM, T0, T1, T2, TASKS, M, eventually, failing, free_port, serving

pytestmark = pytest.mark.timeout(240)

DIGITS = str(Path(__file__).parents[3] / "examples" / "train_digits.py")
# Importing TensorFlow takes seconds, so one process does it and forks a server for each address on its input.
# The servers' own names differ from those that the tests give them, and an op takes the only thread of each.
SERVERS = """
import os, sys, tensorflow as tf
config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=1)
for line in sys.stdin:
    if not os.fork():
        server = tf.distribute.Server({"stock": {3: line.strip()}}, job_name="stock", task_index=3, config=config)
        print(os.getpid(), flush=True)
        server.join()
"""


@pytest.fixture(scope="module")
def start_stock():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    with subprocess.Popen([sys.executable, "-c", SERVERS], env=environment, process_group=0, **pipes) as parent:

        def start(address=None):
            address = address or f"127.0.0.1:{free_port()}"
            print(address, file=parent.stdin, flush=True)
            return address, int(parent.stdout.readline())

        try:
            yield start
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def addresses(start_stock):
    return [start_stock()[0] for _ in range(2)]


@pytest.fixture
def ctx(addresses):
    with eg.connect({"worker": addresses}) as context:
        yield context


def here(tensor):
    return tensor.numpy().tolist()


# Lowering


def mapped(function, value):
    if isinstance(value, list):
        return [mapped(function, each) for each in value]
    return function(value) if isinstance(value, np.ndarray | np.generic) else value


def of_unknown_shape(array):
    return eg.raw_ops.Reshape(eg.asarray(array), eg.asarray(np.array(array.shape, np.int64)))


def assert_close(found, expected, what=""):
    if expected.dtype not in dtypes.INEXACT:
        return np.testing.assert_array_equal(found, expected, what, strict=True)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
    tolerance = {2: 2e-2, 4: 2e-5, 8: 1e-9}[expected.real.dtype.itemsize]
    np.testing.assert_allclose(found.astype(complex), expected.astype(complex), tolerance, tolerance, err_msg=what)


def results_on(device, compute):
    with eg.device(device):
        results = compute()
    results = results if isinstance(results, list | tuple) else [results]
    assert {str(each.device) for each in results} <= {device}
    return [each.numpy() for each in results]


def assert_same_on_stock(compute, what="", prepare=np.asarray):
    for found, expected in zip(results_on(T0, compute), results_on(LOCAL, compute), strict=True):
        assert_close(prepare(found), prepare(expected), what)


@pytest.mark.parametrize("op", [op for op in registry.all_ops() if op.samples() and is_supported(op.name)], ids=str)
def test_an_op_gives_our_results_on_its_samples(op, ctx):
    # The columns of these ops' outputs have an arbitrary sign.
    prepare = abs if op.name in ("Eig", "Qr", "SelfAdjointEigV2", "Svd") else np.asarray
    samples = op.samples()
    if "Pool3D" in op.name:  # TensorFlow has no kernel for float64.
        samples = [each for each in samples if each.inputs[-1].dtype == np.float32]
    assert samples
    for sample, form in itertools.product(samples, (np.asarray, eg.asarray, of_unknown_shape)):

        def compute(sample=sample, form=form):
            return getattr(eg.raw_ops, op.name)(*[mapped(form, each) for each in sample.inputs], **sample.attrs)

        assert_same_on_stock(compute, form.__name__, prepare)


def awkward(dtype):
    dtype = dtypes.as_dtype(dtype)
    if dtype == dtypes.bool_:
        return np.array([True, False, True])
    if dtype in dtypes.INTEGER:
        top = np.iinfo(dtype).max
        return np.array([3, 1, 2, 3, 7, 70, top, top - 1, *([-1, -7, -top] if dtype in dtypes.SIGNED else [])], dtype)
    return np.array([1, 0.1, -0.0, 0, np.nan, -2.5, 8, 1000, np.inf, -np.inf, 0.5, 1], dtype)


UNARY = (
    "abs ceil floor trunc round sign signbit isnan isinf isfinite conj log2 log10 log log1p exp expm1 sqrt square tanh "
    "bitwise_invert sort argsort unique_values unique_all sum mean max min argmax argmin cumulative_sum"
)
BINARY = (
    "add multiply divide floor_divide remainder maximum minimum hypot logaddexp copysign equal less bitwise_and "
    "bitwise_xor bitwise_left_shift bitwise_right_shift isin"
)


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split(), "nn.relu", "nn.sigmoid", "nn.softmax"])
def test_awkward_values_give_our_results(name, ctx):
    function, compared = getattr(eg.nn, name[3:]) if "." in name else getattr(eg, name), set()
    for dtype in ("bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"):
        x = awkward(dtype)
        operands = [x[:, None], x] if name in BINARY.split() else [x]

        def compute(operands=operands):
            return function(*map(eg.asarray, operands))

        try:
            results_on(LOCAL, compute)
        except eg.errors.InvalidArgumentError:
            continue
        assert_same_on_stock(compute, dtype)
        compared.add(dtype)
    assert compared & {"float32", "int64"}


def test_careful_results_and_gradients_are_ours_or_an_error(ctx):
    x = np.array([[1, 2], [2, 4]], np.float32)
    for function in (eg.linalg.det, eg.prod, eg.std, eg.nn.layer_norm, lambda x: eg.linalg.vector_norm(x * 1e20)):
        assert_same_on_stock(lambda function=function: eg.value_and_grad(function)(eg.asarray(x)))
    with pytest.raises(eg.errors.UnimplementedError, match="so wide a range"):
        eg.random.randint(-(2**63), 2**62, device=T0)
    with eg.device(T0), pytest.raises(eg.errors.InvalidArgumentError, match="values repeat"):
        eg.grad(lambda x: eg.linalg.eigh(x).eigenvectors)(eg.eye(2)).numpy()


ROWS, MASK = np.array([[2, -1], [0, 1]]), np.array([True, False, True, True])


@pytest.mark.parametrize(
    "key",
    [(ROWS,), (..., ROWS), (ROWS, slice(None, None, -2), ROWS), (None, 1, MASK), (slice(1), MASK, 0), (..., ROWS[:0])],
    ids=str,
)
def test_advanced_indexing_reads_writes_and_differentiates(key, ctx):
    def compute():
        x = eg.asarray(np.arange(60.0).reshape(3, 4, 5))
        written, variable = x + 0, eg.Variable(x)
        written[key] = variable[key] = -1.0
        return x[key], written, variable.read(), eg.grad(lambda x: eg.sum(x[key] ** 2))(x) + 0

    assert_same_on_stock(compute)


def test_an_index_past_its_own_axis_is_an_error_and_writes_nothing(ctx):
    x, variable = eg.ones((3, 4), device=T0), eg.Variable(np.zeros(3), device=T0)
    with pytest.raises(eg.errors.InvalidArgumentError, match="4"):
        x[eg.asarray([0]), eg.asarray([4])].numpy()
    variable.scatter_add([0, -4], np.ones(2))
    with pytest.raises(eg.errors.InvalidArgumentError, match="out of range"):
        variable.numpy()
    assert here(variable.scatter_add([0, -1], np.ones(2))) == [1, 0, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda w: eg.optim.SGD(w, 0.1),
        lambda w: eg.optim.SGD(w, 0.1, momentum=0.9),
        lambda w: eg.optim.Adam(w, 0.1, weight_decay=0.1),
        lambda w: eg.optim.Adam(w, 0.1, lazy=True),
    ],
)
def test_optimizers_take_our_steps(make, ctx):
    def compute():
        weights = [eg.Variable(eg.random.normal((4, 3), seed=seed)) for seed in range(2)]
        optimizer = make(weights)
        for _ in range(3):
            with eg.GradientTape() as tape:
                loss = eg.mean((weights[0].gather([1, -1, 1]) @ weights[1].T) ** 2)
            optimizer.apply(tape.gradient(loss, weights))
        return [each.read() for each in weights]

    assert_same_on_stock(compute)


def test_what_tensorflow_passes_over_in_silence_is_an_error(ctx):
    with pytest.raises(eg.errors.InvalidArgumentError, match="not positive definite"):
        eg.linalg.cholesky(eg.zeros((2, 2), device=T0)).numpy()
    never_assigned = eg.Variable(failing(T0))
    for message in ("7", "[Ss]hape"):
        with pytest.raises(eg.errors.InvalidArgumentError, match=message):
            never_assigned.numpy()


def test_products_of_narrow_integers_and_stacked_solves_give_our_results(ctx):
    small, stack = np.array([[100, -7], [3, 50]], np.int8), np.arange(12.0).reshape(3, 2, 2)
    assert_same_on_stock(lambda: [eg.asarray(small) @ small, eg.linalg.solve(eg.asarray(np.array(M)), stack)])


def test_a_sharded_variable_is_gathered_and_scattered(ctx):
    table, rows = eg.ShardedVariable((5, 2), [T0, T1]), eg.asarray([[4, 0], [-1, 1]], device=T0)
    table.scatter_add(rows, eg.reshape(eg.arange(8.0, device=T0), (2, 2, 2)))
    assert here(table.gather(rows)) == [[[4, 6], [2, 3]], [[4, 6], [6, 7]]]


def test_what_tensorflow_cannot_do_is_refused_by_name(ctx):
    @eg.register_op("Rint", shape=lambda shape: shape)
    def rint(x):
        return x + 1

    with eg.device(T0):
        with pytest.raises(eg.errors.UnimplementedError, match="cannot run _Fourier"):
            eg.fft.fft(eg.ones(4, dtype=eg.complex64))
        with pytest.raises(eg.errors.UnimplementedError, match="shared name"):
            eg.Variable(1.0, shared_name="v")
        with pytest.raises(eg.errors.UnimplementedError, match="cannot run DestroyResourceOp"):
            eg.Variable(1.0).destroy()
        with pytest.raises(eg.errors.ResourceExhaustedError, match="in slices"):
            eg.asarray(np.broadcast_to(np.uint8(0), 2 << 30), copy=False)
        # TensorFlow has an op of this name, with another meaning.
        with pytest.raises(eg.errors.UnimplementedError, match="cannot run Rint"):
            rint(eg.ones(2))


# The runtime


def test_tensors_move_between_stock_workers_and_ours(addresses, cluster):
    jobs = {"worker": [*addresses, cluster.server_def.tasks[TASKS[2]]]}
    with eg.connect(jobs, token=cluster.token) as ctx:
        assert [str(device) for device in ctx.devices] == [LOCAL, T0, T1, T2]
        a = eg.asarray(M, device=T0)
        with eg.device(T2):
            b = a @ a
        with eg.device(T1):
            c = b + a
        assert (str(c.device), here(c - a)) == (T1, MM)
        totals = eg.collectives.all_reduce([a, b, c])
        assert [(str(each.device), here(each)) for each in totals] == [(at, here(c * 2)) for at in (T0, T2, T1)]
        ctx.coordination.set("key", "value")
        assert list(ctx.stats()) == TASKS[:3]
        assert all(map(ctx.check_alive, TASKS[:3]))


def test_large_tensors_and_strings_arrive_whole(ctx):
    large, strings = np.arange(6 << 20, dtype=np.float32), np.array([b"", b"a" * 300, b"\0b"], object)
    for array, expected in ((large, large), (strings, [each.decode() for each in strings])):
        found = eg.asarray(array, device=T0).to_device(T1).numpy()
        np.testing.assert_array_equal(found, np.asarray(expected, array.dtype))


async def test_a_tensor_can_be_awaited(ctx):
    a = eg.asarray(M, device=T0)
    assert [each.tolist() for each in await asyncio.gather(a, a @ a)] == [M, MM]


def test_dropped_tensors_are_released(ctx):
    x = eg.ones(3, device=T0)
    for _ in range(50):
        x = eg.sort(x + 1)
    with pytest.raises(eg.errors.InvalidArgumentError):
        (failing(T0) + 1).numpy()
    assert here(x) == [51] * 3
    assert ctx.stats()[TASKS[0]]["tensors"] == 1


def test_an_error_has_the_users_line_and_spoils_only_what_depends_on_it(ctx):
    variable = eg.Variable([1.0], device=T0)
    bad = eg.raw_ops.GatherV2(eg.ones(2, device=T0), eg.asarray([7], device=T0), 0)
    variable.assign_add(bad)
    good = eg.ones(2, device=T0) + 1
    assert here(good) == [2, 2]
    with pytest.raises(eg.errors.InvalidArgumentError, match="7") as caught:
        variable.numpy()
    assert (caught.value.op, caught.value.task) == ("GatherV2", TASKS[0])
    assert "bad = eg.raw_ops.GatherV2" in caught.value.source
    assert here(variable) == [1]
    with pytest.raises(eg.errors.InvalidArgumentError):
        (bad * 2).numpy()
    with pytest.raises(eg.errors.InvalidArgumentError):
        variable.assign(bad).numpy()
    ctx.sync()
    failing(T1)
    with pytest.raises(eg.errors.InvalidArgumentError):
        ctx.sync()


def test_each_write_runs_once_however_many_ops_fail_around_it(ctx):
    counter = eg.Variable(0, device=T0)

    def work(_):
        for step in range(300):
            counter.assign_add(1)
            if step % 7 == 0:
                failing(T0)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert counter.item() == 900
    with pytest.raises(eg.errors.InvalidArgumentError) as caught:
        ctx.sync()
    assert caught.value.op == "GatherV2"
    assert caught.value.__notes__[-1] == f"And {3 * 43 - 6} more errors."


def test_a_synchronous_context_raises_at_the_op(addresses):
    with eg.connect({"worker": addresses}, synchronous=True), pytest.raises(eg.errors.InvalidArgumentError):
        failing(T0)


def test_functions_with_control_flow_run_and_differentiate(ctx):
    w = eg.Variable([0.5, 2.0], device=T1)

    @eg.function
    def f(x):
        with eg.device(T0):
            _, y = eg.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * x), (eg.asarray(0), x))
        return eg.cond(eg.sum(x) > 0, lambda: y * w, lambda: -y)

    x = eg.asarray([1.0, 2.0], device=T0)
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
        total = eg.sum(y)
    assert (here(y), here(f(-x))) == ([0.5, 32], [-1, -16])
    assert list(map(here, tape.gradient(total, [x, w]))) == [[2, 64], [1, 16]]


def test_a_checkpoint_is_saved_and_restored(ctx, tmp_path):
    w = eg.Variable(M, device=eg.ParallelDevice([T0, T1]))
    prefix = eg.checkpoint.save(tmp_path / "model", {"w": w, "t": eg.asarray(MM, device=T1)})
    w, t = eg.Variable(np.zeros((2, 2), np.float32), device=T0), eg.Variable(M, device=T1)
    eg.checkpoint.restore(prefix, {"w": w, "t": t})
    assert (here(w), here(t)) == (M, MM)


def test_an_idle_context_outlives_its_lease(addresses):
    with eg.connect({"worker": addresses}, lease=1):
        x = eg.asarray(M, device=T0)
        threading.Event().wait(3.5)
        assert here(x) == M


def test_a_killed_worker_is_named_and_a_restarted_one_taken_in(addresses, start_stock):
    address, pid = start_stock()
    with eg.connect({"worker": [addresses[0], address]}) as ctx:
        kept, lost = (eg.asarray(M, device=device) for device in (T0, T1))
        ctx.sync()
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(eg.errors.UnavailableError, match=TASKS[1]):
            lost.numpy()
        eventually(lambda: not ctx.check_alive(TASKS[1]))
        start_stock(address)
        assert ctx.recover(2) == TASKS[:2]
        assert here(kept.to_device(T1) @ kept) == MM
        with pytest.raises(eg.errors.AbortedError, match="restarted"):
            lost.numpy()


def test_waits_on_a_frozen_worker_end(start_stock):
    address, pid = start_stock()
    with eg.connect({"worker": [address]}, failure_timeout=3) as ctx:
        x = eg.asarray(M, device=T0)
        ctx.sync()
        freeze(pid)
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            x.numpy()
        threading.Timer(0.2, ctx.cancel).start()
        with pytest.raises(eg.errors.CancelledError):
            x.numpy()
        os.kill(pid, signal.SIGCONT)
        assert here(x @ x) == MM
        freeze(pid)
        with pytest.raises(eg.errors.UnavailableError, match=TASKS[0]):
            x.numpy()


def test_a_slow_op_is_no_failure(addresses):
    with eg.connect({"worker": addresses}, failure_timeout=1), eg.device(T0):
        x = eg.ones((3000, 3000), dtype=eg.float64)
        assert eg.linalg.inv(x + eg.eye(3000, dtype=eg.float64))[0, 0].item() == pytest.approx(1 - 1 / 3001)


def test_a_server_is_never_shown_the_token(addresses):
    shown = []

    class Forwarder(grpc.GenericRpcHandler):
        def service(self, call):
            shown.append((call.method, "authorization" in dict(call.invocation_metadata)))

            def forward(requests, context):
                try:
                    yield from channel.stream_stream(call.method)(
                        (each.replace(port, addresses[0][-5:].encode()) for each in requests), timeout=30
                    )
                except grpc.RpcError as failure:
                    context.abort(failure.code(), failure.details())

            return grpc.stream_stream_rpc_method_handler(forward)

    with ThreadPoolExecutor(4) as threads, grpc.insecure_channel(addresses[0]) as channel:
        proxy = grpc.server(threads, [Forwarder()])
        port = b"%d" % proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        with eg.connect({"worker": [f"127.0.0.1:{int(port)}"]}, token="secret") as ctx:
            assert here(eg.asarray(M, device=T0)) == M
            assert ctx.check_alive(TASKS[0])
            with pytest.raises(eg.errors.UnimplementedError, match="coordination"):
                ctx.coordination.set("key", "value")
            ctx.update_server_def(ctx.server_def)
            ctx.recover()
        proxy.stop(0).wait()
    assert [method for method, has_token in shown if has_token] == []
    assert "/tensorflow.eager.EagerService/CloseContext" in dict(shown)


def test_a_worker_that_speaks_both_protocols_is_driven_natively():
    with (
        serving("worker", "--listen", "127.0.0.1:0", "--tensorflow") as worker,
        eg.connect({"worker": [worker.address]}),
    ):
        assert here(eg.fft.fft(eg.ones(2, dtype=eg.complex64, device=T0))) == [2, 0]


# The digits model


def test_the_digits_model_reaches_the_weights_that_our_workers_reach(addresses, cluster):
    images, labels = load_digits(return_X_y=True)
    train, weights = runpy.run_path(DIGITS)["train"], []
    for target in ({"worker": addresses}, cluster):
        with eg.connect(target):
            trained = train(TASKS[:2], (images / 16).astype(np.float32), labels, 20)
            weights.append({name: each.numpy() for name, each in trained.items()})
    for name, expected in weights[1].items():
        np.testing.assert_allclose(weights[0][name], expected, atol=1e-4)


def test_the_digits_example_trains_on_two_stock_workers(addresses, tmp_path):
    path = tmp_path / "cluster.json"
    path.write_text(json.dumps({"worker": addresses}))
    with serving("coordinator", "--listen", "127.0.0.1:0", "--server-def", path) as coordinator:
        environment = os.environ | {"EAGERLY_COORDINATOR": coordinator.address}
        command = [sys.executable, DIGITS, "--workers", "2", "--steps", "100"]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Training on 2 workers" in output
    assert float(output.rpartition("accuracy: ")[2].partition("%")[0]) >= 85


def test_max_pooling_keeps_nan(addresses):
    x = np.array([np.nan, 1, 2, 3, 4, np.nan, 5, 6], np.float32).reshape(1, 1, 8, 1)
    with eg.connect({"worker": addresses[:1]}), eg.device(T0):
        pooled = eg.nn.max_pool2d(eg.asarray(x), (1, 2))
        np.testing.assert_array_equal(pooled.numpy().ravel(), [np.nan, 3, np.nan, 6])


def test_a_trainers_failed_step_makes_no_write_outside_its_state(addresses):
    with eg.connect({"worker": addresses[:1]}) as ctx:
        outside = eg.Variable(0, device=T0)
        trainer = eg.elastic.Trainer(ctx, eg.Variable(0))
        with pytest.raises(ZeroDivisionError):
            trainer.step(lambda: [outside.assign_add(1), 1 / 0])
        trainer.step(lambda: [outside.assign_add(10), None][1])
        assert outside.item() == 10
