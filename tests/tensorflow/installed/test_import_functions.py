"""FunctionDefs exported from tf.function run on our workers, which never load TensorFlow."""

import numpy as np
import psutil
import pytest
import tensorflow as tf

import eagerly as eg
from support import T0, T1

rng = np.random.default_rng(0)
X, W, B = (rng.standard_normal(shape).astype(np.float32) for shape in ((4, 3), (3, 3), (3,)))


def imported(code, *specs):
    concrete = tf.function(code).get_concrete_function(*specs)
    library = concrete.graph.as_graph_def().library
    return eg.graph.Function.parse(concrete.function_def.SerializeToString(), library.SerializeToString()), concrete


@tf.function
def dense(x):
    return tf.nn.relu(tf.nn.bias_add(tf.matmul(x, W), B))


def classifier(x):
    return tf.nn.softmax(dense(dense(x)))


def with_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_mean(tf.square(tf.tanh(x @ W + B)))
    return tape.gradient(loss, x)


def branching(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: dense(x))


def looping(x):
    def step(i, y):
        return i + 1, tf.cond(i % 2 == 0, lambda: tf.tanh(y @ W), lambda: y + x)

    return tf.while_loop(lambda i, y: i < tf.shape(x)[0], step, (0, x))[1]


def rearranging(x):
    left, right = tf.split(tf.concat([x, x[::-1]], 0), 2)
    return tf.reshape(tf.transpose(tf.where(left > right, left, -right)), [-1])[1:]


@pytest.mark.parametrize("code", [classifier, with_gradient, branching, looping, rearranging])
def test_an_imported_function_gives_tensorflows_results(cluster, module_ctx, code):
    ours, theirs = imported(code, tf.TensorSpec((None, 3)))
    for x in (X, -X[:3]):
        result = ours(eg.asarray(x, device=T0))
        assert str(result.device) == T0
        np.testing.assert_allclose(result, theirs(tf.constant(x)), rtol=1e-5, atol=1e-6)
    assert not any(
        "libtensorflow" in each.path for pid in cluster.pids.values() for each in psutil.Process(pid).memory_maps()
    )


@pytest.mark.parametrize("code", [classifier, branching, looping])
def test_an_imported_function_has_tensorflows_gradient(module_ctx, code):
    ours, theirs = imported(code, tf.TensorSpec((None, 3)))
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(theirs(x) ** 2)
    found = eg.grad(lambda x: eg.sum(ours(x) ** 2))(eg.asarray(X, device=T0))
    np.testing.assert_allclose(found, tape.gradient(loss, x), rtol=1e-4, atol=1e-5)


def test_captured_variables_become_the_last_arguments_and_devices_are_obeyed(module_ctx):
    w = tf.Variable(W)

    def train(x):
        for _ in tf.range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(x @ w))
            w.assign_sub(0.1 * tape.gradient(loss, w))
        with tf.device("/job:worker/task:1"):
            return tf.reduce_sum(w) + 0

    ours, _ = imported(train, tf.TensorSpec((4, 3)))
    mine = eg.Variable(W, device=T0)
    total = ours(X, mine)
    expected = W.copy()
    for _ in range(3):
        expected -= 0.1 * 2 * X.T @ (X @ expected) / 12
    np.testing.assert_allclose(mine, expected, rtol=1e-5)
    assert (total.item(), str(total.device)) == (pytest.approx(expected.sum(), rel=1e-5), T1)


def test_an_assertion_fails_with_its_message(module_ctx):
    def checked(x):
        tf.debugging.assert_positive(x, message="too small")
        return x

    ours, _ = imported(checked, tf.TensorSpec(()))
    assert ours(eg.asarray(1.0, device=T0)).item() == 1
    with pytest.raises(eg.errors.InvalidArgumentError, match="too small"):
        ours(eg.asarray(-1.0, device=T0)).numpy()


def test_an_op_that_we_lack_is_refused_by_name():
    with pytest.raises(eg.errors.NotFoundError, match="RGBToHSV"):
        imported(tf.image.rgb_to_hsv, tf.TensorSpec((3,)))


def test_tensorflow_runs_a_function_of_ours():
    from tensorflow.core.framework import function_pb2
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

    ours = eg.function(lambda x: eg.sum(eg.tanh(x @ W + B), axis=0)).graph(X)
    graph = function_def_to_graph(function_pb2.FunctionDef.FromString(ours.to_proto().SerializeToString()))
    with tf.compat.v1.Session(graph=graph) as session:
        (theirs,) = session.run(graph.outputs, {graph.inputs[0].name: X})
    np.testing.assert_allclose(ours(X), theirs, rtol=1e-5)
