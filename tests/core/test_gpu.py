"""What a GPU waits for, copies and replays. The GPUs are real only under `make test-gpu`."""

import functools
import json
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError, ResourceExhaustedError
from eagerly_core import dtypes
from gpu_counts import IS_REAL, counted, needs_compiler
from meshes import lower_thresholds
from support import LOCAL, ROOT, T0, TASKS

GPU, OTHER = (f"{TASKS[0]}/device:GPU:{index}" for index in (0, 1))
PLUGINS = ["gpu_counts", "fake_gpus"]
WAYS = pytest.mark.parametrize("compiled", [lambda code: code, eg.function], ids=["eager", "traced"])
only_fake = pytest.mark.skipif(IS_REAL, reason="only the stand-in counts this")
pytestmark = needs_compiler


@pytest.fixture(scope="module")
def worker():
    with eg.LocalCluster(1, PLUGINS, engine="gpus") as cluster:
        yield cluster


@pytest.fixture
def gpu(worker):
    with eg.connect(worker) as context:
        yield context
        context.sync()


def counts(work):
    return counted(TASKS[0], work)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def transformer(p, seed, tokens, labels):
    h = eg.nn.dropout(p["table"][tokens] + p["places"][eg.arange(tokens.shape[1])], 0.1, seed=seed)
    qkv = eg.reshape(eg.nn.layer_norm(h, p["scale"], p["offset"]) @ p["qkv"], (*tokens.shape, 3, 2, 4))
    h = h + eg.reshape(eg.nn.attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], causal=True), h.shape)
    h = h + eg.nn.dropout(eg.nn.gelu(eg.nn.rms_norm(h) @ p["up"]), 0.2, seed=seed + 100) @ p["up"].T
    return eg.mean(eg.nn.cross_entropy(h @ p["table"].T, labels, ignore_index=-100))


def resnet(p, seed, images, labels):
    x = eg.nn.max_pool2d(eg.nn.relu(eg.nn.conv2d(images, p["stem"], padding="same")), 3, 2, "same")
    y = eg.nn.batch_norm(eg.nn.conv2d(x, p["block"], padding="same"), p["scale"], mean=p["mean"], variance=p["spread"])
    return eg.mean(eg.nn.cross_entropy(eg.mean(eg.nn.relu(x + y), axis=(1, 2)) @ p["head"], labels))


SHAPES = {
    transformer: {"table": (11, 8), "places": (12, 8), "scale": (8,), "offset": (8,), "qkv": (8, 24), "up": (8, 16)},
    resnet: {"stem": (3, 3, 2, 8), "block": (3, 3, 8, 8), "scale": (8,), "head": (8, 11), "mean": (8,), "spread": (8,)},
}
OPTIMIZERS = {
    "adam": lambda p: eg.optim.Adam(p, 0.01, epsilon=1e-3, weight_decay=0.1),
    "lazy": lambda p: eg.optim.Adam(p, 0.01, epsilon=1e-3, weight_decay=0.1, lazy=True),
    "sgd": lambda p: eg.optim.SGD(p, 0.1),
    "nesterov": lambda p: eg.optim.SGD(p, 0.05, momentum=0.9, nesterov=True),
}
STEPS = pytest.mark.parametrize(
    ("model", "optimizer"), [*((transformer, each) for each in ("adam", "lazy", "sgd")), (resnet, "nesterov")]
)


class Training:
    """Each step has another batch, seed and learning rate."""

    def __init__(self, device, model=transformer, compiled=eg.function, optimizer="adam"):
        self.device, self.model, self.steps = device, model, 0
        self.p = p = {name: eg.Variable(normal(*shape) / 2, device=device) for name, shape in SHAPES[model].items()}
        trained = {name: each for name, each in p.items() if name not in ("mean", "spread")}
        self.optimizer = updater = OPTIMIZERS[optimizer](trained)

        @compiled
        def update(*batch):
            with eg.GradientTape() as tape:
                loss = model(p, *batch)
            updater.apply(tape.gradient(loss, trained))
            return loss

        self.update = update

    def batch(self):
        generator = np.random.default_rng(self.steps)
        if self.model is resnet:
            return [normal(4, 8, 8, 2, seed=self.steps), generator.integers(11, size=4)]
        tokens = generator.integers(11, size=(4, 12))
        return [tokens, np.where(tokens == 3, -100, np.roll(tokens, 1))]

    def step(self, batch=None):
        self.steps += 1
        self.optimizer.learning_rate *= 0.9
        with eg.device(self.device):
            return self.update(*map(eg.asarray, [np.int64(self.steps), *(batch or self.batch())]))

    def assert_agrees_with(self, other):
        for name, variable in other.p.items():
            np.testing.assert_allclose(self.p[name], variable, atol=2e-5, err_msg=name)


@STEPS
def test_a_step_op_by_op_neither_waits_nor_visits_the_host(gpu, model, optimizer, tmp_path):
    found, wanted = (Training(device, model, lambda code: code, optimizer) for device in (GPU, LOCAL))
    losses = [found.step()]
    assert counts(lambda: losses.append(found.step()))["waits"] == 0
    with eg.profile(tmp_path / "trace.json"):
        losses.append(found.step())
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert "Mean" in names and not [name for name in names if name.endswith(" on the host")]
    np.testing.assert_allclose([x.item() for x in losses], [wanted.step().item() for _ in losses], rtol=1e-5)
    found.assert_agrees_with(wanted)


@STEPS
def test_a_replayed_step_follows_its_batch_seed_count_and_rate_and_leaves_earlier_values_alone(gpu, model, optimizer):
    def history(training):
        return [(training.step(), training.p["scale"].read(), training.p["scale"].read()[1:]) for _ in range(5)]

    found, wanted = (Training(device, model, optimizer=optimizer) for device in (GPU, LOCAL))
    seen = history(found)
    later = counts(lambda: seen.extend(history(found)))
    # Labels from which the ignored ones were taken out on the GPU are checked there, with one wait for each call.
    assert (later["replays"], later["captures"], later["waits"]) == (5, 0, 5 * (model is transformer))
    for values, answers in zip(seen, history(wanted) + history(wanted), strict=True):
        for value, answer in zip(values, answers, strict=True):
            np.testing.assert_allclose(value, answer, atol=2e-5)
    found.assert_agrees_with(wanted)


def test_a_replay_sees_changes_from_outside(gpu):
    def run(training):
        [training.step() for _ in range(4)]
        training.p["up"].assign(normal(8, 16, seed=1))
        training.step()
        training.p["qkv"].assign_add(normal(8, 24, seed=1))
        training.step()
        training.p["table"][2] = 0
        training.step()
        training.optimizer.beta1 = 0.5
        [training.step() for _ in range(4)]

    found, wanted = Training(GPU), Training(LOCAL)
    done = counts(lambda: run(found))
    assert (done["captures"], done["replays"]) == (2, 7)
    run(wanted)
    found.assert_agrees_with(wanted)


@WAYS
def test_a_pending_save_does_not_see_later_steps(gpu, compiled):
    training = Training(GPU, resnet, compiled)
    [training.step() for _ in range(4)]

    def snapshot():
        return eg.raw_ops._Snapshot([each.handle for each in training.p.values()])

    def checksums(taken):
        return eg.raw_ops._SnapshotChecksums(taken, np.arange(len(training.p))).numpy()

    before, pending = checksums(snapshot()), snapshot()
    [training.step() for _ in range(2)]
    assert (checksums(pending) == before).all() and (checksums(snapshot()) != before).all()


@WAYS
@pytest.mark.parametrize("which", [0, 1], ids=["token", "label"])
def test_a_wrong_index_gives_the_usual_error_and_changes_no_variable(gpu, compiled, which):
    found, wanted = Training(GPU, compiled=compiled), Training(LOCAL, compiled=compiled)
    for training in (found, wanted):
        [training.step() for _ in range(4)]
        for _ in range(4):
            batch = training.batch()
            batch[which][1, 2] = 11
            with pytest.raises(InvalidArgumentError, match="11 is out of"):
                training.step(batch).item()
        training.step()
        batch = training.batch()
        batch[0][0, 0] = -2
        training.step(batch)
        training.step()
    found.assert_agrees_with(wanted)


@pytest.mark.parametrize("count", [50, 200_000])
def test_indices_that_a_gpu_computed_are_checked_with_one_wait(gpu, count):
    x, places = eg.asarray(normal(5, 2), device=GPU), eg.asarray(np.arange(count) % 10 - 5.0, device=GPU)
    taken = []
    assert counts(lambda: taken.append(x[eg.astype(places, eg.int32)]))["waits"] == 1
    np.testing.assert_array_equal(taken[0], normal(5, 2)[np.arange(count) % 5])
    for shift in (1, -1):
        with pytest.raises(InvalidArgumentError, match="is out of"):
            x[eg.astype(places + shift, eg.int32)].numpy()


@pytest.mark.parametrize("dtype", [eg.float16, eg.bfloat16, eg.float32, eg.float64])
def test_seeded_numbers_are_drawn_on_a_gpu_as_on_a_cpu(gpu, dtype, monkeypatch, tmp_path):
    lower_thresholds(monkeypatch)
    with eg.profile(tmp_path / "trace.json"):
        for seed in (0, 7, -3, 2**62):
            wanted = eg.random.uniform((37, 3), dtype=dtype, seed=seed).numpy()
            for device in (GPU, OTHER, eg.Mesh([GPU, OTHER])):
                found = eg.random.uniform((37, 3), dtype=dtype, seed=seed, device=device)
                assert found.numpy().tobytes() == wanted.tobytes()
    assert " on the host" not in (tmp_path / "trace.json").read_text()


def lengthened(x):
    """Enough ops to be worth a graph."""
    for _ in range(8):
        x = x * 2 - x
    return x


def test_each_replay_draws_new_numbers(gpu):
    @eg.function
    def draw(x):
        return eg.nn.dropout(lengthened(x), 0.25), eg.random.normal(x.shape, device=GPU)

    x, drawn = eg.ones(4000, device=GPU), []
    assert counts(lambda: drawn.extend(draw(x) for _ in range(6)))["replays"] == 4
    assert len({each.numpy().tobytes() for pair in drawn for each in pair}) == 12
    for kept, noise in drawn:
        assert abs((kept.numpy() == 0).mean() - 0.25) < 0.05 and abs(noise.numpy().std() - 1) < 0.1


def counted_loop(x, flag):
    return eg.scan(lambda total, row: (eg.tanh(total + row), total), x[0], lengthened(x))[1]


def branch_on_an_argument(x, flag):
    return eg.cond(flag, lambda: lengthened(x), lambda: -x)


def branch_on_a_result(x, flag):
    return eg.cond(x[0, 0] > 0, lambda: lengthened(x), lambda: -x)


def masks_and_positions(x, flag):
    """As imported models make them."""
    places = eg.cumulative_sum(eg.astype((x > 0) & ~(x > 1) | (x < -1) ^ flag, eg.int64), axis=1) - 9
    padded = eg.raw_ops.PadV2(eg.cumulative_sum(x, axis=0), [[0, 0], [1, 2]], -np.float32(3))
    return padded[:, :40] + eg.astype(places // 4 + places % 3, eg.float32)


def trip_to_the_host(x, flag):
    return eg.sort(lengthened(x))


@pytest.mark.parametrize(
    ("code", "captures"),
    [
        (counted_loop, 1),
        (masks_and_positions, 1),
        (branch_on_an_argument, 2),
        (branch_on_a_result, 0),
        (trip_to_the_host, 0),
    ],
)
def test_a_plan_is_a_graph_only_as_far_as_the_host_need_not_follow_it(gpu, code, captures):
    function, found = eg.function(code), []
    calls = [(normal(6, 40, seed=seed), np.bool_(seed < 5)) for seed in range(10)]
    with eg.device(GPU):
        done = counts(lambda: found.extend(function(*map(eg.asarray, call)) for call in calls))
    assert done["captures"] == captures and (done["replays"] > 4) == bool(captures)
    for y, call in zip(found, calls, strict=True):
        np.testing.assert_allclose(y, code(*map(eg.asarray, call)), atol=1e-5)


def test_a_graph_may_swap_variables_and_serves_each_shape(gpu):
    def history(device):
        a, b = eg.Variable(normal(40), device=device), eg.Variable(normal(40, seed=1), device=device)

        @eg.function
        def swap(x):
            old = a.read()
            a.assign(b.read())
            b.assign(old)
            b.assign_add(eg.sum(lengthened(x), axis=0))
            return x, a.read()

        given = [eg.asarray(normal(rows, 40), device=device) for rows in (2, 3)]
        return [each.numpy() for pair in [swap(x) for x in given * 6] for each in pair]

    found = []
    assert counts(lambda: found.extend(history(GPU)))["replays"] == 8
    for y, wanted in zip(found, history(LOCAL), strict=True):
        np.testing.assert_allclose(y, wanted, atol=1e-5)


def test_a_plan_runs_as_usual_if_its_capture_fails(monkeypatch):
    monkeypatch.setenv("GPU_TROUBLE", "capture")
    with eg.LocalCluster(1, PLUGINS, engine="gpus") as cluster, eg.connect(cluster):
        found, wanted = Training(GPU), Training(LOCAL)
        done = counts(lambda: [(found.step(), wanted.step()) for _ in range(7)])
        assert (done["captures"], done["replays"]) == (1, 0)
        found.assert_agrees_with(wanted)


def test_training_goes_on_through_the_host_if_torchs_private_kernels_fail(monkeypatch, capfd):
    monkeypatch.setenv("GPU_TROUBLE", "kernels")
    with eg.LocalCluster(1, PLUGINS, engine="gpus") as cluster, eg.connect(cluster):
        found, wanted = Training(GPU), Training(LOCAL)
        [(found.step(), wanted.step()) for _ in range(4)]
        found.assert_agrees_with(wanted)
    log = capfd.readouterr().err
    for op in ("_Gelu", "_Attention", "_ApplyAdam"):
        assert log.count(f" {op} runs on the host, since torch failed: no kernel image") == 1


def test_a_graph_outlives_those_that_were_captured_before_and_after_it(gpu):
    def graphed(shift):
        function = eg.function(lambda x, flag: lengthened(eg.cond(flag, lambda: x @ x, lambda: x @ x.T)) + shift)
        return lambda flag: [function(x, eg.asarray(flag)).numpy() - shift for _ in range(4)]

    with eg.device(GPU):
        x = eg.asarray(content := normal(8, 8))
        first, kept, last = map(graphed, (1, 2, 3))
        # Another flag makes a function drop its graph, and capture a new one.
        for function, flag in [(first, True), (kept, True), (last, True), (first, False), (last, False)]:
            assert counts(functools.partial(function, flag))["captures"] == 1
            np.testing.assert_allclose(function(flag)[-1], content @ (content if flag else content.T), atol=1e-5)
        assert counts(lambda: kept(True))["replays"] == 4
        np.testing.assert_allclose(kept(True)[-1], content @ content, atol=1e-5)


def test_a_graph_that_is_garbage_does_not_break_a_capture(monkeypatch):
    monkeypatch.setenv("GPU_TROUBLE", "collection")
    with eg.LocalCluster(1, PLUGINS, engine="gpus") as cluster, eg.connect(cluster):
        function, x = eg.function(lengthened), eg.asarray(normal(40), device=GPU)
        assert counts(lambda: [function(x) for _ in range(4)])["replays"] == 2


def test_clients_that_share_a_gpu_capture_and_replay_side_by_side(worker):
    wanted, results = Training(LOCAL), []
    [wanted.step() for _ in range(8)]

    def train():
        with eg.connect(worker) as context:
            training = Training(GPU)
            for _ in range(8):
                training.step()
                context.sync()
            results.append(training.p["table"].numpy())

    threads = [threading.Thread(target=train) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join(50) for thread in threads]
    np.testing.assert_allclose(results, [wanted.p["table"].numpy()] * 3, atol=2e-5)


@pytest.mark.parametrize("dtype", [eg.bfloat16, eg.float32, eg.float64])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_updates_leave_reads_and_their_views_alone(gpu, optimizer, dtype):
    def history(device):
        v = eg.Variable(normal(9, 8), dtype=dtype, device=device)
        updater, seen = OPTIMIZERS[optimizer]([v]), []
        for look in (v.read, lambda: v.read().T, lambda: eg.raw_ops.Cast(v, DstT=dtype), lambda: v * 1) * 2:
            seen.append(look())
            rows = eg.asarray(normal(4, 8, seed=len(seen)), dtype=dtype, device=device)
            sparse = eg.IndexedSlices(rows, [1, -1, 1, len(seen)], v.shape)
            updater.apply([sparse if len(seen) % 3 else sparse.to_dense()])
        return [each.numpy().astype(float).ravel() for each in seen]

    tolerance = {2: 5e-2, 4: 1e-6, 8: 1e-13}[np.dtype(dtype).itemsize]
    np.testing.assert_allclose(history(GPU), history(LOCAL), atol=tolerance)


def test_an_update_leaves_alone_the_tensor_whose_row_was_assigned(gpu):
    x, v = eg.asarray(normal(3, 40), device=GPU), eg.Variable(normal(40), device=GPU)
    v.assign(x[1])
    v.assign_add(eg.ones(40, dtype=eg.float32, device=GPU))
    np.testing.assert_array_equal(v, normal(3, 40)[1] + 1)
    np.testing.assert_array_equal(x, normal(3, 40))


@only_fake
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_an_update_that_nobody_can_see_takes_no_new_memory(gpu, optimizer):
    v, grad = eg.Variable(normal(100, 100), device=GPU), eg.asarray(normal(100, 100), device=GPU)
    updater = OPTIMIZERS[optimizer]([v])
    updater.apply([grad])
    done = counts(lambda: updater.apply([grad]))
    assert done["allocated"] < 100 and 0 < done["kernels"] <= 3


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [8, 6], ids=["aligned", "odd"])
def test_attention_keeps_its_digits_beside_a_huge_bias(gpu, causal, size):
    bias = np.where(normal(2, 1, 1, 37) > 0, 0, -(2.0**30)).astype(np.float32)
    bias[0, ..., 0] = 0
    bias[1] = -(2.0**30) * (size == 8)  # Every key is turned down alike, so all count.
    bias[0] *= size == 8 or not causal
    run = eg.value_and_grad(lambda x: eg.sum(eg.sin(eg.nn.attention(*x[..., 1:], mask=bias, causal=causal))))
    x = normal(3, 2, 37, 2, size + 1)
    for found, wanted in zip(run(eg.asarray(x, device=GPU)), run(eg.asarray(x, dtype=eg.float64)), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)


@only_fake
def test_attention_never_holds_all_its_weights(gpu):
    x = eg.asarray(normal(1, 512, 2, 8), device=GPU)
    for mask in (None, np.arange(512) < 500):
        done = counts(lambda mask=mask: eg.grad(lambda x: eg.sum(eg.nn.attention(x, x, x, mask=mask)))(x))
        assert 0 < done["allocated"] < 512 * 512 * 4


@pytest.mark.parametrize(
    "attrs",
    [
        {"ksize": (1, 4, 2, 1), "strides": (1, 1, 1, 1), "padding": "SAME"},
        {"ksize": (1, 1, 3, 4), "strides": (1, 1, 2, 1), "padding": "SAME", "data_format": "NCHW"},
    ],
)
def test_max_pooling_with_uneven_padding_stays_on_a_gpu(gpu, attrs):
    run, found = eg.value_and_grad(lambda x: eg.sum(eg.sin(eg.raw_ops.MaxPool(x, **attrs)))), []
    assert counts(lambda: found.extend(run(eg.asarray(normal(2, 6, 8, 5) - 3, device=GPU))))["waits"] == 0
    for y, wanted in zip(found, run(eg.asarray(normal(2, 6, 8, 5) - 3)), strict=True):
        np.testing.assert_allclose(y, wanted, 1e-5, 1e-5)


@pytest.mark.parametrize("channels", [1, 5])
def test_the_gradient_of_mean_pooling_heeds_its_padding(gpu, channels):
    run, x = eg.grad(lambda x: eg.sum(eg.sin(eg.nn.avg_pool2d(x, 3, 1, "same")))), normal(2, 6, 8, channels)
    np.testing.assert_allclose(run(eg.asarray(x, device=GPU)), run(eg.asarray(x)), atol=1e-5)


def test_layer_norm_keeps_a_small_spread_around_a_large_mean(gpu):
    x, weights = 1e4 + normal(5, 300) / 10, normal(5, 300, seed=1)
    run = eg.value_and_grad(lambda x: eg.sum(eg.nn.layer_norm(x) * eg.asarray(weights, dtype=x.dtype)))
    for found, wanted in zip(run(eg.asarray(x, device=GPU)), run(eg.asarray(x, dtype=eg.float64)), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, dtypes.bfloat16, np.bool_])
def test_large_copies_arrive_whole_in_any_layout(gpu, dtype):
    content = (normal(2500, 2100) * 3).round().astype(dtype)
    x = eg.asarray(content.T, device=GPU)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[1:, 5:], lambda x: x[::7, 3], lambda x: x[:0]):
        np.testing.assert_array_equal(view(x).to_device(T0).numpy(), view(content.T))
    np.testing.assert_array_equal(eg.broadcast_to(x[0], (3, 2500)).numpy(), [content[:, 0]] * 3)


@only_fake
def test_large_copies_do_not_queue_behind_unrelated_kernels(gpu):
    early = eg.asarray(normal(300, 300), device=GPU) + 1
    eg.exp(early)
    assert counts(early.numpy)["early_downloads"] == 1
    eg.exp(early)
    done = counts(lambda: eg.asarray(normal(300, 300), device=GPU))
    assert (done["early_uploads"], done["waits"]) == (1, 0)


def test_gradients_leave_a_gpu_while_its_backward_pass_goes_on():
    def run(x, weights):
        def loss(weights):
            return eg.sum(functools.reduce(lambda h, pair: eg.tanh(h @ pair[0] + pair[1]), weights, x))

        return [each for pair in eg.grad(loss)(weights) for each in pair]

    x, weights = normal(4, 1024), [[normal(1024, 1024, seed=at) / 32, normal(1024, seed=at)] for at in range(4)]
    with eg.LocalCluster(2, PLUGINS, engine="gpus") as cluster, eg.connect(cluster):
        replicas, found = eg.ParallelDevice([f"{task}/device:GPU:0" for task in TASKS[:2]]), []
        step = eg.function(lambda x, weights: eg.collectives.all_reduce(run(x, weights)))
        given = replicas.shard(x), [list(map(replicas.replicate, pair)) for pair in weights]
        with eg.device(replicas):
            step(*given)
            done = counts(lambda: found.extend(step(*given)))
        assert done["waits_aside"] == 4  # One for each matrix.
        for y, wanted in zip(found, run(eg.asarray(x), [list(map(eg.asarray, each)) for each in weights]), strict=True):
            np.testing.assert_allclose(replicas.unpack(y)[1], wanted, atol=1e-4)


@pytest.mark.parametrize("rest", [(), (slice(None),)], ids=["i", "i,:"])
def test_a_loop_writes_its_rows_in_place_and_leaves_its_argument_alone(gpu, rest):
    @eg.function
    def run(ys, x):
        def body(at, ys, h):
            ys[(at, *rest)] = h = eg.tanh(x[at] + h)
            return at + 1, ys, h

        return eg.sum(eg.sin(eg.while_loop(lambda at, *_: at < 50, body, (0, eg.asarray(ys, copy=True), x[0]))[1]))

    given = [eg.asarray(normal(50, 100, seed=seed), device=GPU) for seed in (0, 1)]
    slope = eg.grad(lambda x: run(given[0], x))
    assert counts(lambda: run(*given))["allocated"] < 10 * 50 * 100 * 4
    found = []
    done = counts(lambda: found.append(slope(given[1])))
    assert done["allocated"] < 35 * 50 * 100 * 4 and done["waits"] == 0  # A copy in each turn would make it 50 more.
    found += [slope(given[1]) for _ in range(3)]
    wanted = eg.grad(lambda x: run(eg.asarray(normal(50, 100)), x))(eg.asarray(normal(50, 100, seed=1)))
    np.testing.assert_allclose([each.numpy() for each in found], [wanted.numpy()] * 4, atol=1e-5)
    np.testing.assert_array_equal(given[0], normal(50, 100))


@pytest.mark.parametrize(
    "key", [lambda at: at, lambda at: (slice(None), at), lambda at: (at, 3)], ids=["i", ":,i", "i,3"]
)
def test_the_gradient_of_a_loop_that_reads_what_it_wrote_copies_no_whole(gpu, key):
    def loss(x):
        def body(at, ys):
            ys[key(at)] = eg.tanh(0.5 + ys[key(at - 1)])
            return at + 1, ys

        return eg.sum(eg.sin(eg.while_loop(lambda at, _: at < 50, body, (0, x * 1))[1]))

    slope, x, found = eg.function(eg.grad(loss)), normal(50, 50, 30), []
    given = eg.asarray(x, device=GPU)
    done = counts(lambda: found.append(slope(given)))
    assert done["allocated"] < 35 * x.nbytes and done["waits"] == 0
    np.testing.assert_allclose(found[0], slope(eg.asarray(x)), rtol=1e-4, atol=1e-4)


@only_fake
def test_the_gradient_of_unrolled_writes_does_not_copy_the_whole_for_each(gpu):
    def loss(x):
        ys, h = eg.zeros_like(x), x[0]
        for at in range(40):
            ys[at] = h = eg.tanh(x[at] + h)
        return eg.sum(eg.sin(ys))

    slope, x, found = eg.function(eg.grad(loss)), normal(40, 2000), []
    assert counts(lambda: found.append(slope(eg.asarray(x, device=GPU))))["allocated"] < 30 * x.nbytes
    np.testing.assert_allclose(found[0], eg.grad(loss)(eg.asarray(x)), atol=1e-5)


def test_a_full_gpu_drops_its_graphs_and_training_goes_on(monkeypatch):
    monkeypatch.setenv("EAGERLY_GPU_MEMORY_LIMIT", "300MiB")
    with eg.LocalCluster(1, PLUGINS, engine="gpus") as cluster, eg.connect(cluster):
        constant = normal(300, 300)
        function = eg.function(lambda x: lengthened(x) + constant)
        found, wanted = Training(GPU), Training(LOCAL)
        for _ in range(2):
            x = eg.asarray(constant, device=GPU)
            done = counts(lambda x=x: [(found.step(), wanted.step(), function(x)) for _ in range(5)])
            assert done["captures"] == 2
            y = function(x)
            filling = [eg.full(8 << 20, float(at), device=GPU) for at in range(11)]
            assert [eg.max(each).item() for each in filling] == list(range(11))
            del filling
            np.testing.assert_array_equal(y, 2 * constant)
        found.assert_agrees_with(wanted)


def test_small_slices_do_not_fill_a_gpu_with_the_tensors_that_they_came_from(monkeypatch):
    monkeypatch.setenv("EAGERLY_GPU_MEMORY_LIMIT", "100MiB")
    with eg.LocalCluster(1, PLUGINS, engine="gpus") as cluster, eg.connect(cluster):
        corners = [eg.full((2048, 2048), at, device=GPU)[-1, :2] for at in range(12)]
        assert [each.numpy().tolist() for each in corners] == [[at, at] for at in range(12)]


def resident_bytes():
    """Of the newest worker, once it has used its GPU."""
    with eg.device(GPU):
        eg.max(eg.ones(100, dtype=eg.float32)).item()
    return max(psutil.Process().children(), key=psutil.Process.create_time).memory_info().rss


@pytest.fixture(scope="module")
def least_memory():
    with eg.LocalCluster(1, PLUGINS, engine="gpus") as cluster, eg.connect(cluster):
        return resident_bytes()


def test_what_leaves_a_full_gpu_counts_against_the_workers_limit_and_goes_on_to_the_disk(
    least_memory, monkeypatch, tmp_path
):
    monkeypatch.setenv("EAGERLY_GPU_MEMORY_LIMIT", "100MiB")
    limit = least_memory + (250 << 20)
    cluster = eg.LocalCluster(1, PLUGINS, engine="gpus", memory_limit=limit, spill_dir=tmp_path)
    with cluster, eg.connect(cluster), eg.device(GPU):
        parts = [eg.full(4 << 20, float(at)) for at in range(30)]  # 480 MiB.
        parts[::2] = map(eg.Variable, parts[::2])
        assert resident_bytes() <= limit
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) > 100 << 20
        assert [eg.max(each).item() for each in parts] == list(range(30))


def test_a_tensor_for_which_the_host_has_no_room_stays_on_its_gpu(least_memory):
    limit = least_memory + ((150 if IS_REAL else 350) << 20)  # A fake GPU's memory is the host's too.
    with eg.LocalCluster(1, PLUGINS, engine="gpus", memory_limit=limit) as cluster, eg.connect(cluster):
        x = eg.ones(50 << 20, dtype=eg.float32, device=GPU)
        with pytest.raises(ResourceExhaustedError, match="memory-limit"):
            x.numpy()
        assert x[5].item() == 1


MISTAKES = {
    "device-side assert": "x.index_select(0, torch.arange(5, device=gpu))",
    "several devices": "x + torch.ones(3)",
    "in no order": "with cuda.stream(side): x + 1",
    "freed while": "side.wait_stream(main)\nwith cuda.stream(side): x + 1\ndel x",
    "not permitted": "with cuda.stream(side): graph.capture_begin('thread_local'); x[0].item()",
    "has been freed": "with cuda.stream(side): graph.capture_begin('thread_local'); x + 1; graph.capture_end()\n"
    "del x; graph.replay()",
    "nan": "raise SystemExit(str(torch.empty(3, pin_memory=True).copy_(x, non_blocking=True)))",
}


@only_fake
def test_the_stand_in_fails_where_cuda_would():
    program = f"""
import fake_cuda, torch
from torch import cuda
gpu = fake_cuda.install()[0]
main, side = cuda.default_stream(gpu), cuda.Stream(gpu)
for message, code in {MISTAKES!r}.items():
    fake_cuda._faults.clear()
    fake_cuda._thread.graph = None
    names = dict(globals(), x=torch.ones(3, device=gpu), graph=cuda.CUDAGraph())
    try:
        exec(code + "\\ntorch.ones(1, device=gpu)", names)
    except BaseException as error:
        print(message in str(error))
    del names
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "tests", capture_output=True, text=True, timeout=50
    )
    assert done.stdout.split() == ["True"] * len(MISTAKES), done.stderr
