"""Every op that TensorFlow also has is compared with TensorFlow's: its definition, and its results."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, op_def_pb2
from tensorflow.python.framework import op_def_registry

import eagerly as eg
import fused_samples
from eagerly_core import dtypes
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops import registry
from eagerly_tensorflow.serving import fused

SHARED = [op for op in registry.all_ops() if op_def_registry.get(op.name) is not None]
# Outputs whose columns or rows have an arbitrary sign, and those that are private to oneDNN.
UP_TO_SIGN = {"Eig", "Qr", "SelfAdjointEigV2", "Svd"}
PRIVATE_OUTPUTS = {"_MklNativeMaxPool": 1, "_MklNativeMaxPool3D": 1}
# These read the private output of TensorFlow's own forward op, so a sample cannot feed them.
NEEDS_PRIVATE_INPUT = {"_MklNativeMaxPoolGrad", "_MklNativeMaxPool3DGrad"}
# Where ours take more than TensorFlow's, which may refuse some of the samples, but not all.
MORE_LENIENT = {
    "Conj": "real numbers",
    "ExpandDims": "several axes",
    "GatherNd": "negative indices",
    "GatherV2": "negative indices",
    "ScatterNd": "negative indices",
    **dict.fromkeys(["AvgPool3D", "AvgPool3DGrad", "MaxPool3D", "MaxPool3DGrad", "MaxPool3DGradGrad"], "float64"),
    **dict.fromkeys(["ReciprocalGrad", "RsqrtGrad", "SqrtGrad", "TanhGrad"], "broadcasting"),
}
FURTHER_SAMPLES = {
    "Conj": [registry.Sample(np.array([1 + 2j, -3j]))],
    "ScatterNd": [registry.Sample(np.array([[2], [0], [2]]), np.arange(6.0).reshape(3, 2), (3, 2))],
}
ADDED_ATTRS = {"LinSpace": {"endpoint"}}


def arguments(protos):
    return [(arg.name, arg.type, arg.type_attr, arg.number_attr, arg.type_list_attr) for arg in protos]


@pytest.mark.parametrize("op", SHARED, ids=str)
def test_definitions_agree(op):
    ours, theirs = op_def_pb2.OpDef.FromString(op.definition().SerializeToString()), op_def_registry.get(op.name)
    assert arguments(ours.input_arg) == arguments(theirs.input_arg)
    assert arguments(ours.output_arg) == arguments(theirs.output_arg)
    added = ADDED_ATTRS.get(op.name, ())
    assert {attr.name: attr.type for attr in ours.attr if attr.name not in added} == {
        attr.name: attr.type for attr in theirs.attr
    }
    # Functions leave out the attrs that are at their default, so each default must be the same here.
    defaults = {attr.name: attr.default_value for attr in ours.attr}
    for attr in theirs.attr:
        if attr.HasField("default_value"):
            assert defaults[attr.name] == attr.default_value, attr.name


def in_tensorflow(name, inputs, attrs):
    """Runs one node in a graph that is not optimised, which also reaches the ops that have no Python wrapper."""
    kinds = {attr.name: attr.type for attr in op_def_registry.get(name).attr}
    protos = {
        key: attr_value_pb2.AttrValue.FromString(attr_kinds.to_proto(value, kinds[key]).SerializeToString())
        for key, value in attrs.items()
        if key not in ADDED_ATTRS.get(name, ())
    }
    if name.startswith("_Mkl") and name not in (
        "_MklSwish",
        "_MklLayerNorm",
        "_MklFusedMish",
        "_MklFusedBatchMatMulV2",
    ):
        protos["_kernel"] = attr_value_pb2.AttrValue(s=b"MklNameChangeOp")
    with tf.Graph().as_default() as graph:
        node = graph._create_op_internal(name, [tf.constant(x) for x in inputs], attrs=protos, name="node")
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.compat.v1.Session(config=config) as session:
            return session.run(node.outputs)


class Watcher(type(eg.raw_ops)):
    """Notes the flat inputs and the complete attrs that a sample stands for."""

    def _apply(self, op, inputs, attrs, device):
        self.inputs = [np.asarray(value.data) for value in inputs]
        self.attrs = op.resolve(tuple(value.spec for value in inputs), attrs).attrs
        return super()._apply(op, inputs, attrs, device)


def assert_same(op, inputs, attrs):
    watcher = Watcher()
    ours = getattr(watcher, op.name)(*inputs, **attrs)
    ours = [each.numpy() for each in ([ours] if op.signature.has_one_output else ours)]
    assert_equal_outputs(op.name, ours, in_tensorflow(op.name, watcher.inputs, watcher.attrs))


def assert_equal_outputs(name, ours, theirs):
    assert len(ours) == len(theirs)
    for found, expected in list(zip(ours, theirs, strict=True))[: PRIVATE_OUTPUTS.get(name)]:
        expected = np.asarray(expected, object if found.dtype == object else None)
        if found.dtype not in dtypes.INEXACT:
            np.testing.assert_array_equal(found, expected, strict=True)
            continue
        if name in UP_TO_SIGN:
            found, expected = abs(found), abs(expected)
        tolerance = 1e-9 if found.real.dtype == np.float64 else 1e-5
        np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("op", [op for op in SHARED if op.samples()], ids=str)
def test_results_on_samples_agree(op):
    compared = 0
    for sample in [*op.samples(), *FURTHER_SAMPLES.get(op.name, ())]:
        if sample.attrs.keys() & ADDED_ATTRS.get(op.name, set()):
            continue
        try:
            assert_same(op, sample.inputs, sample.attrs)
            compared += 1
        except (ValueError, tf.errors.InvalidArgumentError):
            if op.name not in MORE_LENIENT:
                raise
    assert compared


@pytest.mark.parametrize("name", sorted(fused.OPS))
def test_the_optimisers_ops_agree_on_samples(name):
    definition = op_def_registry.get(name)
    for sample in fused_samples.SAMPLES[name]:
        inputs = fused_samples.flat_inputs(sample)
        # Attrs that the sample leaves out take each side's own default.
        ours = fused_samples.run(name, inputs, sample.attrs)
        assert list(ours) == [f"{arg.name}:0" for arg in definition.output_arg]
        if name not in NEEDS_PRIVATE_INPUT:
            theirs = in_tensorflow(name, inputs, implied_attrs(definition, sample) | sample.attrs)
            assert_equal_outputs(name, list(ours.values()), theirs)


def implied_attrs(definition, sample):
    """The dtypes and lengths that the sample's inputs give."""
    attrs = {"T": dtypes.float32}
    for arg, given in zip(definition.input_arg, sample.inputs, strict=False):
        kinds = [x.dtype for x in fused_samples.flat_inputs(registry.Sample(given))]
        attrs |= {arg.number_attr: len(kinds), arg.type_list_attr: kinds, arg.type_attr: kinds and kinds[0]}
        if arg.name == "args":
            attrs["num_args"] = len(kinds)
    return {key: value for key, value in attrs.items() if key}


@pytest.mark.parametrize("alignment", [{}, {"align_corners": True}, {"half_pixel_centers": True}], ids=str)
def test_resizing_picks_tensorflows_pixels_for_any_sizes(alignment):
    random = np.random.default_rng(0)
    for old, new in random.integers(1, 30, (60, 2, 2), np.int32):
        x, dy = (random.normal(size=(2, *size, 2)).astype(np.float32) for size in (old, new))
        for name, inputs in [
            ("ResizeBilinear", {"images": x, "size": new}),
            ("ResizeBilinearGrad", {"grads": dy, "original_image": x}),
            ("ResizeNearestNeighbor", {"images": x, "size": new}),
            ("ResizeNearestNeighborGrad", {"grads": dy, "size": old}),
        ]:
            ours, theirs = (getattr(ops, name)(**inputs, **alignment).numpy() for ops in (eg.raw_ops, tf.raw_ops))
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=f"{name}: {old} to {new}", strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", ["RandomUniform", "RandomNormal", "TruncatedNormal"])
def test_stateless_random_numbers_are_tensorflows(name, dtype):
    ours, theirs = (
        getattr(ops, f"Stateless{name}V2")(shape=[100_001], key=key, counter=counter, alg=3, dtype=dtype).numpy()
        for ops in (eg.raw_ops, tf.raw_ops)
        for key, counter in [ops.StatelessRandomGetKeyCounter(seed=np.array([-5, 2**40]))]
    )
    step = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-21, "float64": 2**-50}[dtype]
    np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=step, atol=step)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("name", "rank"), [("MaxPool", 4), ("MaxPool3D", 5)])
def test_max_pooling_sends_the_gradient_of_tied_elements_where_tensorflow_does(name, rank, stride, padding):
    rng, sides = np.random.default_rng(0), rank - 2
    x = rng.choice(np.array([0, 0.5, 0.5 - 4e-6, 0.5 - 3e-5], "f"), (2, *[5] * sides, 3))
    window = {"ksize": [1, *[2] * sides, 1], "strides": [1, *[stride] * sides, 1], "padding": padding}
    y = getattr(tf.raw_ops, name)(input=x, **window).numpy()
    operands = {"orig_input": x, "orig_output": y, "grad": rng.normal(size=y.shape).astype("f")}
    ours, theirs = (getattr(ops, f"{name}Grad")(**operands, **window) for ops in (eg.raw_ops, tf.raw_ops))
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5, strict=True)


def test_a_seed_of_ours_is_tensorflows_seed_with_a_zero():
    for ours, theirs in [
        (eg.random.normal, tf.random.stateless_normal),
        (eg.random.uniform, tf.random.stateless_uniform),
    ]:
        np.testing.assert_allclose(ours((3, 5), seed=11).numpy(), theirs((3, 5), seed=[11, 0]).numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("RandomUniform", {"shape": [7], "dtype": "float32"}),
        ("RandomStandardNormal", {"shape": [7], "dtype": "float32"}),
        ("TruncatedNormal", {"shape": [7], "dtype": "float32"}),
        ("RandomUniformInt", {"shape": [7], "minval": np.int32(-3), "maxval": np.int32(999)}),
        ("RandomShuffle", {"value": np.arange(10)}),
    ],
)
def test_a_seeded_stateful_op_gives_tensorflows_sequence(name, keywords):
    for _ in range(3):
        ours, theirs = (getattr(ops, name)(seed=len(name), seed2=9, **keywords) for ops in (eg.raw_ops, tf.raw_ops))
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6, strict=True)
