"""The torch engine on a worker's CPU and GPUs. The GPUs are real only under `make test-gpu`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError, ResourceExhaustedError
from eagerly_core import dtypes
from eagerly_core.built_in import BUILT_IN
from gpu_counts import needs_compiler
from meshes import lower_thresholds
from support import EAGERLY, LOCAL, T0, T1, TASKS

G00, G01, G10, G11 = (f"{task}/device:GPU:{index}" for task in TASKS[:2] for index in (0, 1))
WAYS = pytest.mark.parametrize("compiled", [lambda code: code, eg.function], ids=["eager", "traced"])


@pytest.fixture(scope="module")
def workers():
    with eg.LocalCluster(2, ["fake_gpus"], engine="gpus") as cluster:
        yield cluster


@pytest.fixture
def gpus(workers):
    with eg.connect(workers) as context:
        yield context
        context.sync()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def trips(path):
    """The ops that a profile shows to have gone through the host."""
    names = {event["name"] for event in json.loads(path.read_text())["traceEvents"]}
    return {name.split()[0] for name in names if name.endswith(" on the host")}


def test_a_worker_lists_its_gpus_and_tensors_move_between_all_devices(gpus):
    assert list(map(str, gpus.devices)) == [LOCAL, T0, G00, G01, T1, G10, G11]
    for content in (normal(600, 500), np.arange(3, dtype=np.uint32), normal(3).astype(dtypes.bfloat16)):
        x = eg.asarray(content, device=G00)
        for device in (G01, T0, G00, G11, T0, G10, LOCAL):
            x = x.to_device(device) + 1
            content = content + content.dtype.type(1)
            assert str(x.device) == device
        np.testing.assert_array_equal(x, content)
    with eg.device(TASKS[1]):
        assert str(eg.ones(2).device) == T1
        with eg.device("GPU:1"):
            assert str(eg.ones(2).device) == G11
    assert eg.asarray(["a", "b"], device=G00)[1].item() == "b"
    with pytest.raises(InvalidArgumentError, match=r"unknown device .*GPU:2"):
        eg.ones(1, device="GPU:2")


def as_tensors(value):
    if isinstance(value, list):
        return [as_tensors(each) for each in value]
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return eg.asarray(value)


@needs_compiler
def test_every_sample_holds_on_a_gpu_and_each_kernel_there_takes_some(gpus, tmp_path):
    code = "import eagerly_core.torch_engine.gpu as gpu; print(*gpu.KERNELS, *gpu.ARRAY_KERNELS)"
    with_kernels = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert len(with_kernels) > 100 and with_kernels <= {op.name for op in BUILT_IN}
    with_kernels -= {op.name for op in BUILT_IN if not op.samples() and (op.stateful or op.name == "_PhiloxRange")}
    with eg.profile(tmp_path / "trace.json"), eg.device(G01):
        for op in BUILT_IN:
            for sample in op.samples():
                found = getattr(eg.raw_ops, op.name)(*as_tensors(list(sample.inputs)), **sample.attrs)
                wanted = sample.expect(*sample.inputs) if callable(sample.expect) else sample.expect
                for y, answer in [(found, wanted)] if op.signature.has_one_output else zip(found, wanted, strict=True):
                    assert (y.numpy().dtype, y.numpy().shape) == (y.dtype, np.shape(answer)), op
                    if y.dtype in dtypes.INEXACT:
                        tolerance = 1e-7 if y.numpy().real.dtype == np.float64 else 1e-4
                        np.testing.assert_allclose(y, answer, tolerance, tolerance / 100, err_msg=op.name)
                    else:
                        np.testing.assert_array_equal(y, answer, op.name)
        # The samples of these ops are all cases that their kernels leave to the host.
        x, rows = normal(2, 4, 4, 3), np.array([1, 0, 1])
        window = {"ksize": (1, 3, 3, 1), "strides": (1, 1, 1, 1), "padding": "SAME"}
        for program in (
            lambda x: eg.raw_ops.AvgPool(x, **window),
            lambda x: eg.raw_ops.MaxPool(x, **window),
            lambda x: eg.raw_ops._Index(x, [rows], key="*"),
            lambda x: eg.raw_ops.UnsortedSegmentSum(x[0, 1:], rows, 3),
            lambda x: eg.raw_ops.ScatterNd(rows[:, None], x[0, 1:], (3, 4, 3)),
            lambda x: eg.scan(lambda total, row: (eg.tanh(total + row), total), x[0, 0], x[1])[1],
            lambda x: x[eg.asarray(rows) // 2 + eg.asarray(rows) % 2],
            lambda x: eg.raw_ops.SplitV(x, (1, 3), 1, num_split=2)[1],
            lambda x: eg.raw_ops.TensorStridedSliceUpdate(x, (0,), (1,), (1,), x[1:] * 2),
        ):
            run = eg.value_and_grad(lambda x, program=program: eg.sum(eg.sin(program(x))))
            with eg.device(LOCAL):
                wanted = run(eg.asarray(x))
            for y, answer in zip(run(eg.asarray(x)), wanted, strict=True):
                np.testing.assert_allclose(y, answer, atol=1e-4)
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert " ".join(name for name in with_kernels if names.count(name) == names.count(f"{name} on the host")) == ""


def loss_of(p, tokens, images, labels):
    h = p["table"][tokens]
    qkv = eg.reshape(eg.nn.layer_norm(h) @ p["qkv"], (4, 6, 3, 2, 4))
    h = h + eg.reshape(eg.nn.attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], causal=True), h.shape)
    seen = eg.nn.avg_pool2d(eg.nn.relu(eg.nn.conv2d(images, p["filter"], padding="same")))
    features = eg.mean(eg.nn.gelu(h), axis=1) + eg.mean(eg.nn.max_pool2d(seen), axis=(1, 2))
    return eg.mean(eg.nn.cross_entropy(features @ p["table"].T, labels))


def training(device, compiled, optimizer=lambda p: eg.optim.Adam(p, 0.01, epsilon=1e-3, weight_decay=0.1)):
    """The variables, and a function that takes a step."""
    shapes = {"table": (10, 8), "qkv": (8, 24), "filter": (3, 3, 2, 8)}
    with eg.device(device):
        p = {name: eg.Variable(normal(*shape) / 2) for name, shape in shapes.items()}
        batch = [eg.asarray(x) for x in (np.arange(24).reshape(4, 6) % 7, normal(4, 8, 8, 2), np.arange(4))]
        updater = optimizer(p)

    @compiled
    def step(*batch):
        with eg.GradientTape() as tape:
            loss = loss_of(p, *batch)
        updater.apply(tape.gradient(loss, p))
        return loss

    return p, eg.device(device)(lambda: step(*batch))


def assert_trains_as_the_client(device, compiled, **options):
    (found, step), (wanted, reference) = training(device, compiled, **options), training(LOCAL, compiled, **options)
    for _ in range(3):
        np.testing.assert_allclose(step(), reference(), rtol=1e-5)
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-5)
    return step


@WAYS
def test_training_on_torchs_cpu_kernels_agrees_with_the_client(gpus, compiled):
    assert_trains_as_the_client(T0, compiled)


@WAYS
@needs_compiler
@pytest.mark.parametrize("momentum", [None, 0, 0.9], ids=["adam", "sgd", "momentum"])
def test_training_on_a_gpu_agrees_with_the_client_and_stays_there(gpus, compiled, momentum, tmp_path):
    options = {} if momentum is None else {"optimizer": lambda p: eg.optim.SGD(p, 0.1, momentum=momentum)}
    step = assert_trains_as_the_client(G01, compiled, **options)
    with eg.profile(tmp_path / "trace.json"):
        assert str(step().device) == G01
    assert trips(tmp_path / "trace.json") == set()
    assert ("function call" in (tmp_path / "trace.json").read_text()) == (compiled is eg.function)


@pytest.mark.parametrize("device", [T0, G00])
@pytest.mark.parametrize(
    "attrs",
    [
        {"strides": (1, 2, 1, 1), "padding": "SAME"},
        {"strides": (1, 1, 1, 1), "padding": "VALID", "dilations": (1, 2, 1, 1)},
        {"strides": (1, 1, 1, 2), "padding": "SAME", "data_format": "NCHW"},
        {"strides": (1, 1, 1, 1), "padding": "EXPLICIT", "explicit_paddings": (0, 0, 3, 0, 1, 2, 0, 0)},
    ],
)
def test_grouped_convolutions_and_their_gradients_agree_with_the_client(gpus, device, attrs):
    def run(x, w):
        with eg.GradientTape() as tape:
            tape.watch([x, w])
            y = eg.sin(eg.raw_ops.Conv2D(x, w, **attrs))
        return [y, *tape.gradient(y, [x, w])]

    inputs = normal(2, 6, 8, 6), normal(3, 2, 3, 4)
    found = run(*(eg.asarray(x, device=device) for x in inputs))
    for y, wanted in zip(found, run(*(eg.asarray(x, dtype=eg.float64) for x in inputs)), strict=True):
        np.testing.assert_allclose(y, wanted, atol=1e-4)


@pytest.mark.parametrize("device", [T0, G00])
@pytest.mark.parametrize("causal", [False, True])
def test_masked_attention_and_its_gradients_agree_with_the_client(gpus, device, causal):
    mask = normal(2, 1, 5, 7) > -0.5
    mask[0, 0, 2] &= causal  # A query that sees nothing.
    mask[:, :, :, 0] |= causal
    run = eg.value_and_grad(lambda x: eg.sum(eg.sin(eg.nn.attention(*x, mask=mask, causal=causal))))
    inputs = [normal(2, length, 3, 4, seed=seed) for seed, length in enumerate((5, 7, 7))]
    value, slopes = run([eg.asarray(x, device=device) for x in inputs])
    wanted, exact = run([eg.asarray(x, dtype=eg.float64) for x in inputs])
    for found, answer in zip([value, *slopes], [wanted, *exact], strict=True):
        np.testing.assert_allclose(found, answer, atol=1e-5)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_keeps_the_digits_of_negative_inputs_on_a_gpu(gpus, approximate):
    x = np.linspace(-8, 8, 4000, dtype=np.float32).reshape(40, 100).T
    found = eg.nn.gelu(eg.asarray(x, device=G00), approximate=approximate)
    wanted = eg.nn.gelu(eg.asarray(x, dtype=eg.float64), approximate=approximate).numpy()
    assert (abs(found.numpy() - wanted) <= abs(wanted) * 1.2e-7 * (8 + 2 * x * x)).all()


def test_the_profile_shows_an_op_that_goes_through_the_host(gpus, tmp_path):
    x = normal(40, 40)
    with eg.profile(tmp_path / "trace.json"):
        found = eg.linalg.det(eg.asarray(x, device=G00) / 4)
    np.testing.assert_allclose(found, np.linalg.det(x / 4), rtol=1e-4)
    assert (str(found.device), trips(tmp_path / "trace.json")) == (G00, {"MatrixDeterminant"})


def test_a_wrong_index_on_a_gpu_gives_the_usual_error_and_the_gpu_goes_on(gpus):
    x, wrong = eg.asarray(normal(3, 4), device=G00), eg.asarray([0, 9, 1], device=G00)
    for mistake in (lambda: x[wrong], lambda: eg.Variable(x)[wrong], lambda: eg.nn.cross_entropy(x, wrong)):
        with pytest.raises(InvalidArgumentError, match=r"9 is out of"):
            mistake().numpy()
    np.testing.assert_array_equal(x[eg.asarray([-1, 0], device=G00)], normal(3, 4)[[-1, 0]])


@WAYS
def test_a_function_may_span_a_workers_devices_and_loop(gpus, compiled):
    scale = eg.Variable(2.0, device=T0)

    @compiled
    def run(x):
        with eg.device(G00):
            _, y = eg.while_loop(lambda at, y: at < 3, lambda at, y: (at + 1, y * scale), (0, x))
        with eg.device(G11):
            return y + 1

    found = run(eg.asarray(normal(50), device=G01))
    assert str(found.device) == G11
    np.testing.assert_array_equal(found, normal(50) * 8 + 1)


def test_loops_conds_and_their_gradients_run_inside_a_gpus_plan(gpus):
    @eg.function
    def run(x):
        steps, y = eg.while_loop(lambda at, y: at < 3, lambda at, y: (at + 1, eg.tanh(y @ x)), (0, x))
        return eg.cond(steps == 3, lambda: eg.sum(y), lambda: eg.sum(x))

    found, wanted = (eg.grad(run)(eg.asarray(normal(8, 8) / 3, device=device)) for device in (G00, LOCAL))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_checkpoint_holds_a_gpus_variables_as_they_were(gpus, tmp_path):
    v, other = eg.Variable(normal(50, 4), device=G00), eg.Variable(normal(7), device=T0)
    v.assign_add(eg.ones((50, 4), dtype=eg.float32))
    v[3] = 0  # On the host.
    v.assign_sub(eg.ones((50, 4), dtype=eg.float32))
    eg.checkpoint.save(tmp_path / "state", {"v": v, "tensor": v * 2, "other": other})
    wanted = normal(50, 4) + 1
    wanted[3] = 0
    targets = {"v": eg.Variable(eg.zeros_like(v), device=G11), "other": eg.Variable(eg.zeros_like(other), device=G10)}
    targets["tensor"] = eg.Variable(eg.zeros_like(v), device=T1)
    eg.checkpoint.restore(tmp_path / "state", targets)
    np.testing.assert_array_equal(targets["v"] + 0, wanted - 1)
    np.testing.assert_array_equal(targets["tensor"], 2 * (wanted - 1))
    np.testing.assert_array_equal(targets["other"], normal(7))


@WAYS
@pytest.mark.parametrize("members", [[G00, G10], [G00, G01, G10, G11]], ids=["one each", "two each"])
def test_gpus_train_together(gpus, compiled, members):
    replicas = eg.ParallelDevice(members)
    x, w = replicas.shard(normal(40, 50)), eg.Variable(np.ones(50, np.float32), device=replicas)
    optimizer = eg.optim.SGD(w, 0.1)
    step = compiled(lambda x: optimizer.apply(eg.collectives.all_reduce(eg.grad(lambda w: eg.sum(x @ w))(w))))
    with eg.device(replicas):
        step(x)
        copies = replicas.unpack(w + 0)
    assert [str(each.device) for each in copies] == members
    np.testing.assert_allclose(copies[-1], 1 - 0.1 * normal(40, 50).sum(0), atol=1e-5)


@pytest.mark.parametrize("members", [[G00, G10], [G00, G01, G10, G11]], ids=["one each", "two each"])
def test_a_mesh_of_gpus_computes_as_numpy_does(gpus, members, monkeypatch):
    lower_thresholds(monkeypatch)
    content = normal(40, 6)
    x = eg.asarray(content, device=eg.Mesh(members))
    assert len(x.sharding.bounds) == len(members) + 1
    for program in (lambda x: x.T @ (x - x.mean(axis=0)), lambda x: np.sort(x[5:, 0]), lambda x: x[::-1] + x):
        np.testing.assert_allclose(program(x), program(content), atol=1e-4)


@WAYS
@pytest.mark.parametrize(("centre", "spread"), [(3e4, 0.1), (0, 1e25)])
def test_batch_norm_on_a_mesh_of_gpus_keeps_its_digits_and_stays_there(gpus, compiled, centre, spread, tmp_path):
    mesh, x, dy = eg.Mesh([G00, G01, G10]), normal(400, 70) * spread + centre, normal(400, 70, seed=1)

    def step(x, dy):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = eg.nn.batch_norm(x)
        return y, tape.gradient(y, x, output_gradients=dy)

    with eg.profile(tmp_path / "trace.json", top=0):
        y, dx = compiled(step)(*(mesh.join(np.split(each, [150, 150])) for each in (x, dy)))
    x, dy = x.astype(float), dy.astype(float)
    unit = (x - x.mean(0)) / (size := np.sqrt(x.var(0) + 1e-5))
    np.testing.assert_allclose(y, unit, atol=2e-6)
    np.testing.assert_allclose(dx.numpy() * size, dy - dy.mean(0) - unit * (dy * unit).mean(0), atol=2e-6)
    assert trips(tmp_path / "trace.json") == {"_CollectivePart"}


def test_a_full_gpu_spills_to_the_host_and_refuses_only_what_cannot_fit(monkeypatch):
    monkeypatch.setenv("EAGERLY_GPU_MEMORY_LIMIT", "100MiB")
    with eg.LocalCluster(1, ["fake_gpus"], engine="gpus") as cluster, eg.connect(cluster), eg.device(G00):
        ones, total = eg.ones(4 << 20, dtype=eg.float32), eg.Variable(eg.zeros(4 << 20, dtype=eg.float32))
        for x in [ones * factor for factor in range(10)]:  # 160 MiB.
            total.assign_add(x)
        with pytest.raises(ResourceExhaustedError, match="does not fit in the GPU's memory"):
            eg.concat([ones] * 8).numpy()
        assert eg.min(total).item() == eg.max(total).item() == 45


def test_a_gpu_keeps_its_name_through_a_restart(gpus, workers):
    device = eg.ones(1, device=G10).device
    gpus.sync()
    workers.restart(TASKS[1])
    gpus.recover(2)
    assert eg.sum(eg.ones(40, device=device)).item() == 40


def test_the_client_and_other_workers_never_import_torch():
    code = "import sys, eagerly, eagerly_server.worker, eagerly_server.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_torch_the_engine_names_its_extra(tmp_path):
    (tmp_path / "no_torch.py").write_text("import sys\nsys.modules['torch'] = None")
    command = [*EAGERLY, "worker", "--engine", "torch", "--plugin", tmp_path / "no_torch.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode and "install eagerly with its [torch] extra" in done.stderr


@pytest.mark.parametrize("transposed", [False, True])
def test_adam_on_a_large_variable_takes_the_same_steps_and_leaves_earlier_reads_alone(gpus, transposed):
    def trained(device):
        w = eg.Variable(normal(128, 128), device=device)
        optimizer, first = eg.optim.Adam([w], 0.01, epsilon=1e-3, weight_decay=0.1), w.read()
        for seed in range(1, 4):
            gradient = eg.asarray(normal(128, 128, seed=seed), device=device)
            optimizer.apply([gradient.T if transposed else gradient])
        np.testing.assert_array_equal(first.numpy(), normal(128, 128))
        return w.numpy()

    np.testing.assert_allclose(trained(T0), trained(LOCAL), atol=1e-6)


@WAYS
@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_a_worker_with_several_threads_trains_as_the_client_does(engine, compiled):
    images, start = normal(8, 16, 16, 32), [normal(3, 3, 32, 192) / 17, normal(192, 3072) / 14, normal(192) + 2]

    def train():
        filters, weights, scale = variables = list(map(eg.Variable, start))
        optimizer = eg.optim.Adam(variables, 1e-3)

        def step(x):
            with eg.GradientTape() as tape:
                x = eg.nn.gelu(eg.nn.batch_norm(eg.nn.conv2d(x, filters, padding="same"), scale))
                heads = eg.reshape(x, (16, 128, 4, 48))
                mixed = eg.reshape(eg.nn.attention(heads, heads / 4, heads, causal=True), (16, 128, 192))
                loss = eg.mean(eg.square(eg.nn.layer_norm(mixed) @ weights - 1))
            optimizer.apply(gradients := tape.gradient(loss, variables))
            return loss, *gradients

        step = eg.function(step) if compiled else step
        return [each.numpy() for _ in range(2) for each in step(eg.asarray(images))]

    expected = train()
    with eg.LocalCluster(1, engine=engine, threads=2) as cluster, eg.connect(cluster), eg.device(T0):
        for found, wanted in zip(train(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-4 * abs(wanted).max())


@pytest.mark.parametrize(("side", "channels", "groups"), [(400, 3, 1), (400, 3, 3), (12, 512, 1)])
def test_long_sums_in_a_convolution_keep_their_digits_on_the_cpu(gpus, side, channels, groups):
    def results(dtype):
        x = eg.full((1, side, side, channels), np.float32(0.1).item(), dtype=dtype)
        filters = eg.full((3, 3, channels // groups, channels), np.float32(0.7).item(), dtype=dtype)
        slopes = eg.grad(lambda x, w: eg.sum(eg.nn.conv2d(x, w, groups=groups)) * 0.375, (0, 1))(x, filters)
        return eg.nn.conv2d(x, filters, groups=groups), *slopes

    with eg.device(T0):
        for found, exact in zip(results(eg.float32), results(eg.float64), strict=True):
            np.testing.assert_allclose(found.numpy(), exact.numpy(), rtol=6e-6)


def test_max_pooling_has_the_same_gradient_on_both_engines_for_values_that_are_not_finite(gpus):
    x = normal(2, 33, 33, 8)
    x[0, :2, :2], x[1, -1] = np.nan, -np.inf
    slope = eg.grad(lambda x: eg.sum(eg.nn.max_pool2d(x, 3, 2, "same")))
    np.testing.assert_array_equal(slope(eg.asarray(x, device=T0)).numpy(), slope(eg.asarray(x)).numpy())


def test_many_images_with_an_empty_side_have_a_gradient_on_the_cpu(gpus):
    with eg.device(T0):
        x, filters = eg.ones((64, 0, 32, 8), dtype=eg.float32), eg.ones((3, 3, 8, 8), dtype=eg.float32)
        assert eg.grad(lambda x: eg.sum(eg.nn.conv2d(x, filters, 1, 2)))(x).numpy().shape == x.shape
