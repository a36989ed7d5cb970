"""The ops that Keras models really run are all in the registry, and give TensorFlow's results on the real operands."""

import graphlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

import eagerly as eg
import fused_samples
from eagerly_core import dtypes
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops import registry
from eagerly_protos.v1.graph_pb2 import AttrValue
from eagerly_tensorflow.serving import fused

RNG = np.random.default_rng()


@pytest.fixture(autouse=True)
def same_weights_and_data():
    keras.utils.set_random_seed(0)
    RNG.bit_generator.state = np.random.PCG64(0).state


def dense():
    hidden = [layers.Dense(8, name) for name in ("gelu", "tanh", "elu", "selu", "silu", "leaky_relu", "softplus")]
    model = keras.Sequential([
        layers.Input((8,)),
        layers.Dense(8, "relu", kernel_initializer="he_normal", kernel_regularizer="l2"),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        *hidden,
        layers.Dense(3, "softmax", kernel_initializer="random_normal"),
    ])  # fmt: skip
    return model, RNG.normal(size=(6, 8)).astype("f"), RNG.integers(0, 3, 6), "sparse_categorical_crossentropy"


def convolutional():
    model = keras.Sequential([
        layers.Input((12, 12, 2)),
        layers.Conv2D(4, 3, activation="relu"),
        layers.BatchNormalization(),
        layers.MaxPooling2D(),
        layers.ZeroPadding2D(),
        layers.Conv2D(4, 3, strides=2),
        layers.SeparableConv2D(4, 2, padding="same", depth_multiplier=2),
        layers.Conv2DTranspose(4, 2),
        layers.Conv2D(4, 2, padding="same", dilation_rate=2),
        layers.AveragePooling2D(2),
        layers.LayerNormalization(),
        layers.Flatten(),
        layers.Dense(3, "softmax"),
    ])  # fmt: skip
    labels = np.eye(3, dtype="f")[RNG.integers(0, 3, 4)]
    return model, RNG.normal(size=(4, 12, 12, 2)).astype("f"), labels, "categorical_crossentropy"


def volumes():
    model = keras.Sequential([
        layers.Input((5, 6, 4, 2)),
        layers.ZeroPadding3D(),
        layers.Conv3D(4, (2, 3, 3), activation="relu"),
        layers.MaxPooling3D(padding="same"),
        layers.Conv3DTranspose(3, 2, strides=(2, 1, 2)),
        layers.Conv3D(2, 2, strides=2, padding="same", use_bias=False),
        layers.AveragePooling3D(2, padding="same"),
        layers.Reshape((2, 1, -1)),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.Resizing(3, 5, "nearest"),
        layers.Flatten(),
        layers.Dense(3, "softmax"),
    ])  # fmt: skip
    return model, RNG.normal(size=(3, 5, 6, 4, 2)).astype("f"), RNG.integers(0, 3, 3), "sparse_categorical_crossentropy"


def attention():
    tokens = layers.Input((6,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True)(tokens)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)])
    x = layers.LayerNormalization()(x)
    x = layers.Attention()([x, x])
    pooled = [layers.GlobalAveragePooling1D()(x), layers.GlobalMaxPooling1D()(layers.Conv1D(4, 2)(x))]
    model = keras.Model(tokens, layers.Dense(1, "sigmoid")(layers.Concatenate()(pooled)))
    return model, RNG.integers(1, 20, (4, 6), "i"), RNG.integers(0, 2, (4, 1)).astype("f"), "binary_crossentropy"


each_model = pytest.mark.parametrize("build", [dense, convolutional, volumes, attention])


def run(name, inputs, attrs):
    """Our op on flat inputs, as TensorFlow lists them."""
    if name in fused.OPS:
        return list(fused_samples.run(name, inputs, attrs).values())
    signature = registry.lookup(name).signature
    attrs = {key: value for key, value in attrs.items() if not key.startswith("_")}
    complete = signature.complete(attrs.items(), [x.dtype for x in inputs])
    results = getattr(eg.raw_ops, name)(
        *signature.group(inputs, signature.input_lengths(len(inputs), complete)), **complete
    )
    return [each.numpy() for each in ([results] if signature.has_one_output else results)]


def assert_close(found, expected, message=""):
    if found.dtype in dtypes.INEXACT:
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=message, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=message, strict=True)


@each_model
def test_each_op_of_building_training_and_evaluating_eagerly(build):
    seen = []

    def note(name, inputs, attrs, outputs, op_name=None, graph=None):
        if graph is None:
            seen.append((tf.compat.as_str(name), inputs, attrs, outputs))

    op_callbacks.add_op_callback(note)
    try:
        model, x, y, loss = build()
        for optimizer in (keras.optimizers.SGD(momentum=0.9), keras.optimizers.SGD(), keras.optimizers.Adam()):
            model.compile(optimizer, loss, metrics=["accuracy"], run_eagerly=True)
            model.train_step((tf.constant(x), tf.constant(y)))
        model.test_step((tf.constant(x), tf.constant(y)))
    finally:
        op_callbacks.remove_op_callback(note)
    assert {name for name, *_ in seen if registry.find(name) is None} == set()
    pure = [call for call in seen if not any(x.dtype == tf.resource for x in [*call[3], *call[1]] if tf.is_tensor(x))]
    assert len(pure) > 200
    for name, inputs, flat, outputs in pure:
        declared = registry.lookup(name).signature.attrs
        attrs = {key: value for key, value in zip(flat[::2], flat[1::2], strict=True) if value is not None}
        attrs |= {key: tf.as_dtype(value).name for key, value in attrs.items() if declared[key].kind == "type"}
        for found, expected in zip(run(name, [np.asarray(x) for x in inputs], attrs), outputs, strict=True):
            assert_close(found, expected.numpy(), name)


def interpret(graph, arguments):
    nodes, values, results = {node.name: node for node in graph.node}, {}, {}
    sources = {name: [text.partition(":") for text in node.input if text[0] != "^"] for name, node in nodes.items()}
    for name in graphlib.TopologicalSorter(
        {name: [s[0] for s in each] for name, each in sources.items()}
    ).static_order():
        node, inputs = nodes[name], [values[source][int(index or 0)] for source, _, index in sources[name]]
        if node.op in ("_Arg", "_DeviceArg"):
            values[name] = [arguments[node.attr["index"].i]]
        elif node.op in ("_Retval", "_DeviceRetval"):
            results[node.attr["index"].i] = inputs[0]
        else:
            protos = {key: AttrValue.FromString(value.SerializeToString()) for key, value in node.attr.items()}
            attrs = {key: attr_kinds.from_proto(proto) for key, proto in protos.items() if not key.startswith("_")}
            values[name] = run(node.op, inputs, attrs)
    return [results[index] for index in sorted(results)]


@each_model
@pytest.mark.parametrize("training", [True, False])
def test_the_graph_that_tensorflows_optimiser_makes_of_a_step(build, training):
    model, x, y, loss = build()

    @tf.function
    def step(x, y, weights, state):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            predicted, _ = model.stateless_call(weights, state, x, training=training)
            value = tf.reduce_mean(keras.losses.get(loss)(y, predicted))
        return [value, *map(tf.convert_to_tensor, tape.gradient(value, weights))] if training else [value]

    arguments = (
        x,
        y,
        [v.numpy() for v in model.trainable_variables],
        [v.numpy() for v in model.non_trainable_variables],
    )
    function = step.get_concrete_function(*arguments)
    tensors = tf.nest.map_structure(tf.constant, arguments)
    context.enable_run_metadata()
    try:
        expected = function(*tensors)
        (graph,) = context.export_run_metadata().function_graphs[-1].partition_graphs
    finally:
        context.disable_run_metadata()
    for found, wanted in zip(interpret(graph, tf.nest.flatten(arguments)), expected, strict=True):
        assert_close(found, wanted.numpy())
