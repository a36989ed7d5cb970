"""Programs as TensorFlow's users write them. None knows of eagerly. Each takes its workers' addresses."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow.python.eager import context

CLIENT = "/job:localhost/task:0"
FIRST, SECOND, THIRD = (f"/job:worker/replica:0/task:{index}/device:CPU:0" for index in range(3))


def server(workers, index=0):
    config = tf.compat.v1.ConfigProto(experimental={"collective_group_leader": "/job:worker/replica:0/task:0"})
    tf.distribute.Server({"worker": workers}, task_index=index, config=config).join()


def connect(workers):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": list(workers)}))


def variable(device, value):
    with tf.device(device):
        return tf.Variable(value)


def both_ways(function, *arguments):
    """In a worker's scope a function travels whole. Outside it, the client splits it and lowers its control flow."""
    with tf.device(FIRST):
        whole = function(*arguments)
    context.async_wait()  # TensorFlow puts no order between the two ways.
    return [whole, function(*arguments)]


def ops_and_copies(*workers):
    connect(workers)
    matrix = np.random.default_rng(0).normal(size=(3, 3))
    with tf.device(FIRST):
        gram = tf.matmul(matrix, matrix, transpose_b=True)
        low, high = tf.split(gram, [1, 2])
    with tf.device(SECOND):
        rolled = tf.concat([high, low], 0)
    assert (gram.device, rolled.device) == (FIRST, SECOND)
    assert_allclose(rolled, np.roll(matrix @ matrix.T, -1, 0))
    numbers = (tf.bool, tf.int8, tf.uint64, tf.float16, tf.bfloat16, tf.complex64)
    samples = [tf.cast([[0, 1, 5]], dtype) for dtype in numbers]
    # The last is larger than the messages that a worker takes without --tensorflow.
    for sample in (*samples, tf.constant([b"", b"\0\xff" * 200]), tf.zeros((0, 3)), tf.range(5_000_000)):
        moved = sample
        for device in (FIRST, SECOND):
            with tf.device(device):
                moved = tf.raw_ops.Reshape(tensor=moved, shape=sample.shape)
        assert moved.device == SECOND
        assert_array_equal(moved.numpy(), sample.numpy(), strict=True)


def one_host(worker, *_):
    tf.config.experimental_connect_to_host(worker)
    with tf.device(FIRST):
        total = tf.reduce_sum(tf.range(5))
    assert (total.device, total.numpy()) == (FIRST, 10)


def variables(*workers):
    connect(workers)
    table, twin = (variable(SECOND, [[1.0, 2.0], [3.0, 4.0]]) for _ in range(2))
    before = table.read_value()
    table.scatter_add(tf.IndexedSlices([[10.0, 10.0]], [1]))
    with tf.device(FIRST), tf.GradientTape() as tape:
        cubes = table**3
    assert_allclose(tape.gradient(cubes, table), 3 * np.square([[1, 2], [13, 14]]), rtol=1e-6)
    for unchanged in (before, twin.numpy()):
        assert_array_equal(unchanged, [[1, 2], [3, 4]])


def functions_over_tasks(*workers):
    connect(workers)
    scale, calls, offset = variable(FIRST, [2.0, 3.0]), variable(SECOND, 0.0), variable(CLIENT, 100.0)
    shifted = tf.function(lambda x: x + offset.assign_add(100.0))

    @tf.function
    def there_and_back(x):
        with tf.device(FIRST):
            x = x * scale
        with tf.device(SECOND):
            x = x + calls.assign_add(1.0)
        with tf.device(FIRST):
            return shifted(x * scale)

    with tf.device(SECOND):
        x = tf.ones(2) + 1
    for count, result in enumerate([*both_ways(there_and_back, x), *both_ways(there_and_back, x)], 1):
        assert_array_equal(result, (np.array([4, 6]) + count) * [2, 3] + 100 * (count + 1))
    assert (calls.numpy(), offset.numpy()) == (4, 500)


def a_function_for_any_shape(*workers):
    connect(workers)
    mean = tf.function(tf.reduce_mean, input_signature=[tf.TensorSpec([None])])
    with tf.device(FIRST):
        assert [mean(tf.range(float(size))).numpy() for size in range(1, 14)] == [n / 2 for n in range(13)]


def control_flow(*workers):
    connect(workers)

    def collatz(number):
        steps = tf.constant(0)
        while number != 1:
            with tf.device(FIRST):
                if number % 2 == 0:
                    number //= 2
                else:
                    with tf.device(SECOND):
                        number = 3 * number + 1
            steps += 1
        return steps

    def triangle(number):
        with tf.device(SECOND):
            total = tf.constant(0)
            for row in tf.range(number):
                for column in tf.range(row):
                    with tf.device(FIRST):
                        total += row * column
            return total

    def loop_in_a_branch(number):
        with tf.device(FIRST):
            if number > 3:
                while number < 100_000:
                    number += number // 2
            return number

    for program in (collatz, triangle, loop_in_a_branch):
        traced = tf.function(program)
        for number in (1, 7):
            with tf.device(CLIENT):
                expected = {collatz: {1: 0, 7: 16}, triangle: {1: 0, 7: 175}}.get(program, {}).get(number)
                expected = int(program(tf.constant(number))) if expected is None else expected
            assert [int(each) for each in both_ways(traced, tf.constant(number))] == [expected] * 2, program


def errors(*workers):
    connect(workers)

    def fails(kind, message, action):
        with pytest.raises(kind, match=message):
            action().numpy()
            context.async_wait()
        tf.experimental.async_clear_error()
        with tf.device(FIRST):
            assert (tf.constant(20) + 1).numpy() == 21

    @tf.function(input_signature=[tf.TensorSpec(None)])
    def relay(x):
        with tf.device(FIRST):
            x = tf.reshape(x, [2, 2])
        with tf.device(SECOND):
            return -x

    with tf.device(FIRST):
        fails(tf.errors.InvalidArgumentError, "index 9", lambda: tf.gather([1.0, 2.0], [9]))
        fails(tf.errors.InvalidArgumentError, "index -1", lambda: tf.gather([1.0, 2.0], [-1]))
        fails(tf.errors.NotFoundError, "'Lgamma'", lambda: tf.math.lgamma(3.0))
        fails(tf.errors.NotFoundError, "'Lgamma'", lambda: tf.function(tf.math.lgamma)(tf.constant(3.0)))
        fails(tf.errors.NotFoundError, "'ReadFile'", lambda: tf.io.read_file(__file__))
    fails(tf.errors.InvalidArgumentError, "Reshape", lambda: relay(tf.ones(3)))
    assert_array_equal(relay(tf.ones(4)), -np.ones((2, 2)))


def cluster_updates(*workers):
    def keep(count):
        changed = tf.train.ServerDef.FromString(context.get_server_def().SerializeToString())
        (job,) = (job for job in changed.cluster.job if job.name == "worker")
        job.ClearField("tasks")
        job.tasks.update(enumerate(workers[:count]))
        context.update_server_def(changed)

    connect(workers[:1])
    counter = variable(FIRST, 5)
    for expected in (12, 14):
        keep(2)
        assert context.check_alive("/job:worker/replica:0/task:1")
        with tf.device(SECOND):
            assert (counter.assign_add(1) * 2).numpy() == expected
        context.async_wait()
        keep(1)
    assert counter.numpy() == 7


def parameter_server(worker, holder, *_):
    cluster = tf.train.ClusterSpec({"worker": [worker], "ps": [holder]})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        total = tf.Variable(0.0)
    add = tf.function(lambda x: strategy.run(lambda: total.assign_add(x * x) * 1))
    sums = [coordinator.schedule(add, args=(tf.constant(x),)) for x in (1.0, 2.0, 3.0)]
    assert coordinator.fetch(sums) == [1, 5, 14]
    assert "/job:ps" in total.device and total.numpy() == 14


def all_reduce(*workers):
    """The first worker leads."""
    connect(workers)
    devices = [FIRST, SECOND, THIRD][: len(workers)]
    tokens = [variable(device, 0.0) for device in devices]

    def reduce(shares, instance, merge, final):
        results = []
        for device, token, share in zip(devices, tokens, shares, strict=True):
            with tf.device(device):
                keys = {"group_size": len(devices), "group_key": 7, "instance_key": instance}
                settings = {"merge_op": merge, "final_op": final, "timeout_seconds": 30}
                results.append(
                    tf.raw_ops.CollectiveReduceV2(input=share, ordering_token=[token.handle], **keys, **settings)
                )
        return results

    random, traced = np.random.default_rng(0), tf.function(reduce)
    cases = [
        ((), "f4", "Add", "Id", np.sum),
        ((17, 3), "f8", "Add", "Div", np.mean),
        ((300_001,), "f4", "Max", "Id", np.max),
        ((40,), "i8", "Add", "Div", lambda shares, axis: np.trunc(np.mean(shares, axis))),
    ]
    for instance, (shape, dtype, merge, final, answer) in enumerate(cases):
        shares = random.integers(-99, 99, (len(devices), *shape)).astype(dtype)
        for results in both_ways(traced, list(map(tf.constant, shares)), instance, merge, final):
            assert_allclose([each.numpy() for each in results], [answer(shares, axis=0)] * len(devices))


def datasets(*workers):
    connect(workers)

    def pipelines():
        numbers, rows = tf.data.Dataset.range(7), tf.data.Dataset.from_tensor_slices(np.arange(10.0).reshape(5, 2))
        factor = tf.constant(3, tf.int64) + 0
        return [
            numbers.map(lambda x: x * factor).skip(1).batch(4),
            numbers.repeat(2).batch(4, drop_remainder=True).prefetch(1),
            numbers.take(0).repeat(),
            tf.data.Dataset.zip(numbers.repeat(), rows.concatenate(rows.take(2))),
            rows.flat_map(tf.data.Dataset.from_tensor_slices).take(3),
        ]

    def contents(device):
        with tf.device(device):
            return [(int(each.cardinality()), list(each.as_numpy_iterator())) for each in pipelines()]

    np.testing.assert_equal(contents(FIRST), contents(CLIENT))
    with tf.device(FIRST):
        shuffled = tf.data.Dataset.range(20).shuffle(8, seed=1).batch(20)
        first, second = (next(iter(shuffled)) for _ in range(2))
    assert first.device == FIRST
    assert sorted(first.numpy()) == sorted(second.numpy()) == list(range(20))
    assert list(first.numpy()) != list(second.numpy())


def gradients_of_loops(*workers):
    connect(workers)

    @tf.function
    def slope(x, steps):
        with tf.GradientTape() as tape:
            tape.watch(x)
            states, state = tf.TensorArray(tf.float32, 0, dynamic_size=True), x[0]
            for step in tf.range(steps):
                state = tf.sin(state * x[step]) if step % 2 == 0 else state * state
                for _ in tf.range(step):
                    state *= tf.cos(state)
                states = states.write(step, state)
            stacked = states.stack()
            total = tf.reduce_sum(tf.map_fn(tf.square, stacked)) + tf.reduce_sum(stacked * states.read(1))
        return tf.convert_to_tensor(tape.gradient(total, x))

    x = np.random.default_rng(0).normal(size=(5, 2)).astype("f")
    with tf.device(CLIENT):
        expected = slope(x, tf.constant(4))
    assert np.count_nonzero(expected) >= 4
    for found in both_ways(slope, variable(FIRST, x), tf.constant(4)):
        assert_allclose(found, expected, rtol=1e-4)


def recurrent_model(folder, *workers):
    connect(workers)
    x, y = np.ones((6, 3, 2), "f"), np.ones(6, "f")
    with tf.device(FIRST):
        model = keras.Sequential([layers.Input((3, 2)), layers.LSTM(2), layers.Dense(1)])
        model.compile("sgd", "mse")
        (first,) = model.fit(x, y, verbose=0).history["loss"]
        assert tf.function(tf.square, jit_compile=True)(tf.constant(3.0)).numpy() == 9
    batches = tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda x, y: y > 0).batch(6)
    (second,) = model.fit(batches, shuffle=False, verbose=0).history["loss"]
    assert second < first and model.weights[0].value.device == FIRST
    weights = model.get_weights()
    model.save_weights(f"{folder}/model.weights.h5")
    model.set_weights([each * 0 for each in weights])
    model.load_weights(f"{folder}/model.weights.h5")
    np.testing.assert_equal(model.get_weights(), weights)


def checkpoint(folder, *workers):
    connect(workers)
    state = tf.train.Checkpoint(count=variable(SECOND, 5))
    here = tf.train.CheckpointOptions(experimental_io_device=CLIENT)
    path = state.write(f"{folder}/state", here)
    state.count.assign(0)
    state.read(path, here)
    assert state.count.numpy() == 5
    with pytest.raises(tf.errors.NotFoundError, match="eagerly worker has no op"):
        state.write(f"{folder}/there")
        context.async_wait()


def _mlp(random):
    hidden = [layers.Dense(16, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([layers.Input((8,)), *hidden, layers.Dense(3)]), random.normal(size=(20, 8)), "adam"


def _convolutional(random):
    hidden = [layers.Conv2D(4, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    return keras.Sequential([layers.Input((8, 8, 1)), *hidden, layers.Dense(3)]), random.random((20, 8, 8, 1)), "sgd"


def _grouped(random):
    hidden = [
        layers.Conv2D(4, 3, groups=2),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.Conv2D(4, 1, groups=4),
    ]
    hidden += [layers.Resizing(5, 3, "nearest"), layers.Flatten()]
    return keras.Sequential([layers.Input((6, 6, 2)), *hidden, layers.Dense(3)]), random.random((20, 6, 6, 2)), "sgd"


def _volumes(random):
    hidden = [layers.ZeroPadding3D(), layers.Conv3D(2, 3, activation="relu"), layers.MaxPooling3D()]
    hidden += [layers.Conv3DTranspose(2, 2), layers.AveragePooling3D(2, padding="same"), layers.Flatten()]
    shape = (4, 5, 4, 1)
    return keras.Sequential([layers.Input(shape), *hidden, layers.Dense(3)]), random.random((20, *shape)), "sgd"


def _attention(random):
    tokens = layers.Input((5,), dtype="int32")
    x = layers.Embedding(12, 8)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    model = keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    return model, random.integers(0, 12, (20, 5)), "adam"


def _embedding(optimizer):
    def build(random):
        hidden = [
            layers.Embedding(12, 4),
            layers.GlobalAveragePooling1D(),
            layers.Dense(3, kernel_initializer="identity"),
        ]
        return (
            keras.Sequential([layers.Input((5,), dtype="int32"), *hidden]),
            random.integers(0, 12, (20, 5)),
            optimizer,
        )

    return build


_MODELS = {each.__name__[1:]: each for each in (_mlp, _convolutional, _grouped, _volumes, _attention)}
_MODELS |= {name: _embedding(name) for name in ("rmsprop", "adagrad", "adadelta")}


def _sigmoid_of_complex(x):
    return tf.abs(tf.sigmoid(tf.complex(x, x)))


def keras_metrics(worker):
    connect([worker])
    random = np.random.default_rng(0)
    labels, scores = random.integers(0, 2, (12, 3)), random.random((12, 3), np.float32)
    with tf.device(FIRST):
        metrics = [keras.metrics.AUC(multi_label=True, num_labels=3), keras.metrics.BinaryIoU()]
        for metric in metrics:
            metric.update_state(labels, scores)
            tf.function(metric.update_state)(tf.constant(1 - labels[:5]), tf.constant(scores[:5]))
        return [float(metric.result()) for metric in metrics]


def unsupported_layer(name, method, worker):
    """Keras never reads a step's outputs, so it would report its untouched metrics: a loss of zero."""
    connect([worker])
    x, y = np.ones((4, 8, 8, 2), np.float32), np.ones(4, np.float32)
    layer, kind, message = {
        "resizing": (layers.UpSampling2D(interpolation="bicubic"), tf.errors.NotFoundError, "ResizeBicubic"),
        "dtype": (layers.Lambda(_sigmoid_of_complex), tf.errors.UnimplementedError, "complex64 is not allowed"),
        "band": (layers.Lambda(lambda x: tf.linalg.diag_part(x, k=(0, 1))), tf.errors.UnimplementedError, "not a band"),
    }[name]
    with tf.device(FIRST):
        model = keras.Sequential([keras.Input(x.shape[1:]), layer, keras.layers.GlobalMaxPooling2D()])
        model.add(keras.layers.Dense(1))
        model.compile("sgd", "mse")
        # Keras returns a loss that it could not read as the failed tensor itself.
        with pytest.raises(kind, match=message):
            result = getattr(model, method)(x, y, verbose=0)
            float(result.history["loss"][0] if method == "fit" else result)


def failed_step(fault, method, scope, *workers):
    """A step that fails, on the model's worker or on another, must not leave Keras with a loss of zero."""
    connect(workers)
    x, y = np.ones((4, 2), np.float32), np.array([0, 1, 2, 7 if fault == "label" else 0])
    with tf.device(FIRST):
        model = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(3)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    hooks = dict.fromkeys(
        ["on_train_batch_begin", "on_test_batch_begin"], lambda *_, **__: os.kill(fault, signal.SIGKILL)
    )
    callback = type("Killer", (keras.callbacks.Callback,), {} if fault == "label" else hooks)()
    with tf.device(scope), pytest.raises(tf.errors.OpError, match="7" if fault == "label" else None):
        result = getattr(model, method)(x, y, verbose=0, callbacks=[callback])
        print(float(result.history["loss"][0] if method == "fit" else result))


def keras_losses(name, worker=None):
    """From one seed: the loss of each eager epoch, of each traced epoch, and then of three ways to evaluate."""
    home = FIRST if worker else "/job:localhost/replica:0/task:0/device:CPU:0"
    if worker:
        connect([worker])
    keras.utils.set_random_seed(0)
    random, losses = np.random.default_rng(0), []
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    with tf.device(home):
        model, x, optimizer = _MODELS[name](random)
        y = random.integers(0, 3, len(x))
        for eagerly in (True, False):
            model.compile(optimizer, loss, metrics=["accuracy"], run_eagerly=eagerly)
            losses += model.fit(x, y, batch_size=12, epochs=2, verbose=0).history["loss"]
    # Outside the scope the data stays here, and the client splits each step. Keras compiles a grouped convolution with
    # XLA, which the client then runs itself and cannot give a remote variable, whichever server holds it.
    with tf.device(home if name == "grouped" else None):
        losses.append(float(model.train_on_batch(x[:12], y[:12])[0]))
    with tf.device(home):
        losses.append(model.evaluate(x, y, verbose=0)[0])
        losses.append(float(loss(y, model.predict(x, verbose=0))))
    assert {each.value.device for each in model.weights} == {home}
    return losses
