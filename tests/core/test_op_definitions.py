"""Op definitions, attrs, and the checks that raw ops make."""

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError, NotFoundError
from eagerly_core.ops import attrs
from eagerly_protos.v1.graph_pb2 import AttrValue


def test_definition_lists_inputs_outputs_and_attrs():
    add = eg.op_def("Add")
    assert [(arg.name, arg.type_attr) for arg in (*add.input_arg, *add.output_arg)] == [(name, "T") for name in "xyz"]
    assert [(attr.name, attr.type) for attr in add.attr] == [("T", "type")]
    assert add == eg.graph.op_def("Add")


def test_registered_function_has_a_definition_too():
    @eg.function
    def doubled_for_its_definition(x):
        return x + x

    function = doubled_for_its_definition.graph(eg.TensorSpec((2,), eg.float32))
    eg.graph.register(function)
    try:
        definition = eg.op_def(function.name)
    finally:
        eg.graph.unregister(function.name)
    assert (definition.name, len(definition.input_arg), len(definition.output_arg)) == (function.name, 1, 1)


def test_unknown_op_is_not_found_and_a_near_name_is_suggested():
    with pytest.raises(NotFoundError, match="did you mean MatMul"):
        eg.op_def("Matmul")
    with pytest.raises(NotFoundError):
        eg.raw_ops.Matmul(1, 2)


ATTRS = {
    "string": "naïve",
    "int": -(2**40),
    "float": 0.25,
    "bool": True,
    "type": eg.bfloat16,
    "shape": (2, None),
    "func": attrs.FunctionRef("f", (("T", eg.int8),)),
}


def over_the_wire(value, kind):
    return attrs.from_proto(AttrValue.FromString(attrs.to_proto(value, kind).SerializeToString()))


@pytest.mark.parametrize(("kind", "value"), [*ATTRS.items(), ("shape", None), ("shape", ())])
def test_attr_survives_the_wire_alone_and_in_a_list(kind, value):
    assert over_the_wire(value, kind) == value
    assert over_the_wire([value, value], f"list({kind})") == (value, value)
    assert over_the_wire([], f"list({kind})") == ()


def test_attrs_of_each_kind_reach_the_kernel(device):
    ops, x = eg.raw_ops, eg.asarray([[-2.0, 4.0]])
    assert ops.Const(value=np.array([1, 2], np.int8), dtype=eg.int8).numpy().tolist() == [1, 2]
    assert ops.Squeeze(x, squeeze_dims=[0]).numpy().shape == (2,)
    assert ops.LeakyRelu(x, alpha=0.25).numpy().tolist() == [[-0.5, 4]]
    assert ops.MatMul(x, x, transpose_b=True).item() == 20
    assert ops.SearchSorted(x[0], x[0, 1], side="right").item() == 2
    assert ops.Pack([x, x], axis=2).numpy().shape == (1, 2, 2)
    for shape in (None, (None, 2)):
        assert ops.EnsureShape(x, shape=shape).numpy().shape == (1, 2)


def test_dtype_attrs_are_inferred_from_inputs(device):
    x = eg.ones(2, dtype=eg.uint16)
    assert eg.raw_ops.AddV2(x=x, y=x).numpy().dtype == eg.uint16
    with pytest.raises(InvalidArgumentError, match="must be float32"):
        eg.raw_ops.AddV2(x, x, T=eg.float32)


def ones(*shape, dtype=eg.float32):
    return eg.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ops: ops.AddV2(ones(), ones(dtype=eg.int32)), "y is int32, but must be float32"),
        (lambda ops: ops.AddV2(ones()), r"got 1 inputs, but takes \(x, y\)"),
        (lambda ops: ops.AddV2(ones(), ones(), colour=1), "has no attr 'colour'"),
        (lambda ops: ops.Cast(ones()), "needs the attr DstT"),
        (lambda ops: ops.MatMul(*[ones(2, 2, dtype=eg.bool)] * 2), "bool is not allowed"),
        (lambda ops: ops.MatMul(ones(2, 3), ones(2, 2)), "must have 3 rows, not 2"),
    ],
)
def test_mistake_in_a_call_raises_on_its_line(mistake, message, device):
    with pytest.raises(InvalidArgumentError, match=message):
        mistake(eg.raw_ops)


@pytest.mark.parametrize("name", ["Div", "FloorDiv", "FloorMod"])
def test_integer_division_by_zero_is_an_invalid_argument(name, device):
    with pytest.raises(InvalidArgumentError, match="division by zero"):
        getattr(eg.raw_ops, name)(eg.asarray([1, 2]), eg.asarray([1, 0])).numpy()
    assert eg.raw_ops.Div(eg.asarray([-7, 7]), 2).numpy().tolist() == [-3, 3]


def test_check_numerics_refuses_nan_with_the_given_message(device):
    with pytest.raises(InvalidArgumentError, match="loss: the tensor has NaN values"):
        eg.raw_ops.CheckNumerics(eg.asarray([1.0, eg.nan]), message="loss").numpy()


def test_merging_attrs_adds_missing_ones_and_overwrites_none():
    assert attrs.merge({"T": eg.int8}, {"T": eg.float32, "axis": 1}) == {"T": eg.int8, "axis": 1}
