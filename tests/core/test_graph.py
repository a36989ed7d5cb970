"""Graphs built by hand, their functions, and FunctionDef."""

import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly.errors import (
    AlreadyExistsError,
    EagerlyError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
)
from eagerly.graph import Edge, Function, FunctionDef, FunctionDefLibrary, Graph
from support import T0, T1

M = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)


def unary(op, name="f", **options):
    graph = Graph()
    x = graph.parameter(eg.float32, name="x")
    return graph.to_function(name, [x], graph.add(op, x).outputs, **options)


def values(tensors):
    return [tensor.numpy().tolist() for tensor in tensors]


def test_parameter_shapes_read_back_and_provable_mismatches_raise():
    graph = Graph()
    shapes = [(), (2, 4), (2, None), None]
    _, wide, partial, unknown = edges = [graph.parameter(eg.float32, shape) for shape in shapes]
    assert [edge.shape for edge in edges] == shapes
    assert graph.add("MatMul", partial, unknown).outputs[0].shape == (2, None)
    with pytest.raises(InvalidArgumentError, match="MatMul"):
        graph.add("MatMul", wide, wide)


def test_node_names_are_made_unique():
    graph = Graph()
    x = graph.parameter(eg.float32, name="x")
    names = [graph.add("Neg", x, name=name).name for name in ("x_1", "x", "x", None, None)]
    assert names == ["x_1", "x_2", "x_3", "Neg", "Neg_1"]


def test_a_draft_needs_its_op_first_and_cannot_change_once_built():
    graph = Graph()
    x = graph.parameter(eg.float32)
    draft = graph.draft()
    for early in (lambda: draft.name("early"), lambda: draft.attr("transpose_a", True), draft.build):
        with pytest.raises(FailedPreconditionError, match="no op yet"):
            early()
    node = draft.op("MatMul").name("gram").input(x).input(x).attr("transpose_a", True).build()
    for late in (lambda: draft.name("late"), lambda: draft.input(x), lambda: draft.op("Neg"), draft.build):
        with pytest.raises(FailedPreconditionError):
            late()
    assert node.name == "gram"
    np.testing.assert_array_equal(graph.to_function("f", [x], node.outputs)(M), M.T @ M)


def test_functions_may_have_no_inputs_no_outputs_or_repeat_a_tensor(device):
    graph = Graph()
    x = graph.parameter(eg.int64)
    first, _, third = graph.add("Split", 0, graph.constant([1, 2, 3, 4, 5, 6]), num_split=3).outputs
    assert values(graph.to_function("parts", [], [first, third])()) == [[1, 2], [5, 6]]
    assert graph.to_function("nothing", [x], [])(1) == []
    assert values(graph.to_function("twice", [x], [x, x, first, first])(7)) == [7, 7, [1, 2], [1, 2]]


def test_any_edges_can_be_the_inputs(device):
    graph = Graph()
    first, _, third = graph.add("Split", 0, graph.parameter(eg.int64), num_split=3).outputs
    assert graph.to_function("f", [first, third], graph.add("AddV2", first, third).outputs)(2, 3).item() == 5


def test_a_body_that_does_not_add_up_is_refused():
    graph = Graph()
    a, b = graph.parameter(eg.float32), graph.parameter(eg.float32)
    negated = graph.add("Neg", a)
    total = graph.add("AddV2", *negated.outputs, b)
    waiting = graph.add("Neg", b, control=[negated])
    (out,) = total.outputs
    for complaint, inputs, outputs, options in [
        ("given twice", [a, a, b], [out], {}),
        ("different names", [a, b], [out, out], {"output_names": ["y", "y"]}),
        ("None is not a node", [a, b], [out], {"body": [negated, None]}),
        ("not None", [a, None], [out], {}),
        ("an output of 'f' needs node 'AddV2'", [a, b], [out], {"body": [negated]}),
        ("node 'AddV2' needs node 'Neg'", [a, b], [out], {"body": [total]}),
        ("node 'Neg_1' needs node 'Neg'", [b], waiting.outputs, {"body": [waiting]}),
        ("needs node 'input_1'", [a], [out], {}),
        ("not a node of this graph", [a, b], [Graph().parameter(eg.float32)], {}),
    ]:
        with pytest.raises(InvalidArgumentError, match=complaint):
            graph.to_function("f", inputs, outputs, **options)
    with pytest.raises(OutOfRangeError, match="no output 3"):
        graph.to_function("f", [a, b], [Edge(total, 3)])


def test_a_function_survives_serialisation_with_its_names_description_and_attrs(device):
    graph = Graph()
    a, b, c = (graph.parameter(eg.int32, (), name=name) for name in "abc")
    (ab,) = graph.add("AddV2", a, b).outputs
    outputs = [ab, *graph.add("AddV2", ab, c).outputs]
    written = graph.to_function("sums", [a, b, c], outputs, output_names=["two", "three"], description="Adds.")
    written.set_attr("version", 3)
    written.set_attr("tags", ["x", "y"])
    for form in (written.serialize(), written.to_proto(), written.to_proto().SerializeToString()):
        read = Function.parse(form)
        assert values(read(2, 10, 3)) == [12, 15]
        signature = read.definition()
        assert [arg.name for arg in (*signature.input_arg, *signature.output_arg)] == ["a", "b", "c", "two", "three"]
        assert (read.name, read.description, read.attr("version"), read.attr("tags")) == (
            "sums",
            "Adds.",
            3,
            ("x", "y"),
        )
    with pytest.raises(InvalidArgumentError, match="no attr 'absent'"):
        read.attr("absent")


def test_a_traced_function_with_control_flow_and_variables_survives_serialisation(device):
    v = eg.Variable(1.0)

    @eg.function
    def f(x):
        _, y = eg.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * x + v), (0, x))
        return eg.cond(y > 0, lambda: v.assign_add(y), lambda: v)

    exported = f.graph(eg.TensorSpec(()))
    other = eg.Variable(2.0)
    assert Function.parse(exported.serialize())(2.0, other).item() == 32
    assert (exported(2.0).item(), other.item(), v.item()) == (24, 32, 24)


def test_the_hash_suffix_follows_the_body_and_not_the_process_or_the_traces():
    script = (
        "import eagerly as eg; g = eg.graph.Graph(); x = g.parameter(eg.float32, name='x');"
        "print(g.to_function('f', [x], g.add('Neg', x).outputs, append_hash=True).name)"
    )
    elsewhere = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert unary("Neg", append_hash=True).name == elsewhere.strip() != unary("Exp", append_hash=True).name
    assert elsewhere.startswith("f_")


def test_a_stateful_node_makes_its_function_and_its_callers_stateful():
    inner = Graph()
    inner.add("Assert", True, ["never"])
    outer = Graph()
    outer.add(inner.to_function("checks", [], []))
    assert outer.to_function("calls", [], []).definition().is_stateful
    assert not unary("Neg").stateful


def test_a_gradient_function_is_used_shared_and_serialised(device):
    graph = Graph()
    x, dy = graph.parameter(eg.float32), graph.parameter(eg.float32)
    sevenfold = graph.to_function("sevenfold", [x, dy], graph.add("Mul", dy, 7.0).outputs)
    exp, neg, one = unary("Exp"), unary("Neg"), eg.asarray(1.0)
    assert eg.grad(neg)(one).item() == -1
    for function in (exp, exp, neg):
        function.set_gradient(sevenfold)
    assert [eg.grad(each)(one).item() for each in (exp, neg, Function.parse(neg.serialize()))] == [7, 7, 7]
    assert exp.gradient.name == "sevenfold"
    with pytest.raises(InvalidArgumentError, match="already has the gradient"):
        exp.set_gradient(graph.to_function("other", [x, dy], [dy]))
    with pytest.raises(InvalidArgumentError, match=r"must be \(float32, float32\)"):
        unary("Exp").set_gradient(neg)


def test_functions_are_registered_called_by_name_and_removed(device):
    eg.graph.register(unary("Neg", "Flip"))
    eg.graph.register(unary("Neg", "Flip"))
    flipped = eg.graph.call("Flip", eg.graph.call("MatMul", M, M))
    assert (flipped.numpy().tolist(), str(flipped.device)) == ((-M @ M).tolist(), device)
    assert [arg.name for arg in eg.graph.op_def("Flip").input_arg] == ["x"]
    assert eg.graph.op_def("Add") == eg.op_def("Add")
    for clash in (unary("Exp", "Flip"), unary("Neg", "MatMul")):
        with pytest.raises(AlreadyExistsError):
            eg.graph.register(clash)
    for arguments in ((), (M, M), (eg.asarray(1),)):
        with pytest.raises(InvalidArgumentError, match="function 'Flip'"):
            eg.graph.call("Flip", *arguments)
    eg.graph.unregister("Flip")
    for use in (eg.graph.call, eg.graph.unregister, eg.graph.op_def, eg.graph.lookup):
        with pytest.raises(NotFoundError):
            use("Flip")


def test_nodes_keep_their_frames_through_serialisation_and_optimisation(device):
    graph = Graph()
    x = graph.parameter(eg.int64)
    fed = graph.add("Identity", x, name="feed", frames=[("feed.py", 10, "alpha")])
    divided = graph.add("FloorDiv", 1, *fed.outputs, name="neg", frames=[("neg.py", 15, "beta")])
    here = graph.add("Neg", *divided.outputs)
    function = Function.parse(graph.to_function("traced", [x], here.outputs).serialize())
    assert function.stack_trace("feed") == 'File "feed.py", line 10, in alpha'
    assert function.stack_trace("neg") == 'File "neg.py", line 15, in beta'
    assert f'File "{__file__}"' in function.stack_trace("Neg").splitlines()[-1]
    with pytest.raises(InvalidArgumentError, match="node 'neg' of function 'traced'") as caught:
        function(0).numpy()
    assert (caught.value.source, caught.value.device) == (function.stack_trace("neg"), device)


def test_device_requests_are_kept_obeyed_and_drawn(module_ctx):
    @eg.function
    def f(x):
        with eg.device("/job:worker/task:1"):
            y = eg.exp(x)
        return y, (-y).to_device(T0)

    exported = f.graph(eg.TensorSpec((2,)))
    assert {node.op: node.device for node in exported.to_proto().node_def} == {
        "Exp": "/job:worker/task:1",
        "Neg": "",
        "Identity": T0,
    }
    assert [str(each.device) for each in Function.parse(exported.serialize())([0, 0])] == [T1, T0]
    clusters = {block.split('"')[1]: block.partition("}")[0] for block in exported.to_dot().split("subgraph")[1:]}
    assert clusters.keys() == {T0, T1}
    assert all(op in clusters[name] for op, name in (("Exp", T1), ("Neg", T1), ("Identity", T0)))


def test_names_are_only_ever_text():
    graph, name = Graph(), '"]; x = __import__("os") \\'
    x = graph.parameter(eg.float32, name=name)
    function = graph.to_function(name, [x], graph.add("Neg", x, name=name).outputs)
    assert function(1.0).item() == -1
    assert r'digraph "\"]; x = __import__(\"os\") \\" {' in function.to_dot()


def library(*functions):
    """Each function is a name and its nodes in text form. It takes the float `x`, and returns `y:...`."""
    texts = [
        f'function {{ signature {{ name: "{name}" input_arg {{ name: "x" type: DT_FLOAT }}'
        f' output_arg {{ name: "out" type: DT_FLOAT }} }} {nodes} ret {{ key: "out" value: "{result}" }} }}'
        for name, nodes, result in functions
    ]
    return text_format.Parse(" ".join(texts), FunctionDefLibrary())


def node(name, op, *inputs, more=""):
    return f'node_def {{ name: "{name}" op: "{op}" input: {list(inputs)} {more} }}'


def chain(depth, calls):
    """Functions that each call the next, so many times."""
    names = ["x", *(f"c{n}:out:0" for n in range(calls))]
    body = " ".join(node(f"c{n}", "NEXT", names[n]) for n in range(calls))
    links = [(f"f{n}", body.replace("NEXT", f"f{n + 1}"), names[-1]) for n in range(depth)]
    return library(*links, (f"f{depth}", node("y", "Neg", "x"), "y:y:0"))


MALFORMED = {
    "neither a FunctionDef": b"\xff\xfe not a proto",
    "0 bytes": b"",
    "on a cycle": library(("f", node("a", "Neg", "b:y:0") + node("b", "Neg", "a:y:0"), "b:y:0")),
    "'a' is on a cycle": library(("f", node("a", "Neg", "x", "^a"), "a:y:0")),
    "f -> g -> f": library(("f", node("y", "g", "x"), "y:out:0"), ("g", node("y", "f", "x"), "y:out:0")),
    "nest more than": chain(2000, 1),
    "expand to more than": chain(30, 2),
    "no node or argument has that name": library(("f", node("y", "Neg", "ghost"), "y:y:0")),
    r"that node gives \['y:y:0'\]": library(("f", node("y", "Neg", "x"), "y:z:0")),
    "used twice": library(("f", node("x", "Neg", "x"), "x")),
    "got 2 inputs": library(("f", node("y", "Neg", "x", "x"), "y:y:0")),
    "has no attr 'odd'": library(("f", node("y", "Neg", "x", more='attr { key: "odd" value { i: 1 } }'), "y:y:0")),
    "not a device name": library(("f", node("y", "Neg", "x", more='device: "mars"'), "y:y:0")),
    r"outputs are \(bool\)": library(("f", node("y", "IsNan", "x"), "y:y:0")),
}


@pytest.mark.parametrize("complaint", MALFORMED)
def test_a_malformed_function_is_refused_by_clients_and_by_workers_which_serve_on(module_ctx, complaint):
    bad = MALFORMED[complaint]
    with pytest.raises(InvalidArgumentError, match=complaint):
        Function.parse(bad)
    data = np.frombuffer(bad if isinstance(bad, bytes) else bad.SerializeToString(), np.uint8)
    handle, _ = eg.raw_ops._DefineFunction(data, device=T0)
    with pytest.raises(InvalidArgumentError, match=complaint):
        eg.raw_ops._CallFunction(handle, [1.0], Tout=[eg.float32])[0].numpy()
    assert (eg.ones((), device=T0) + 1).item() == 2


def test_a_missing_op_or_function_is_named():
    with pytest.raises(NotFoundError, match="node 'y' of function 'f': no op is named 'Nge'"):
        Function.parse(library(("f", node("y", "Nge", "x"), "y:y:0")))


def test_calls_may_nest_to_the_limit_and_nodes_may_be_listed_in_any_order(device):
    assert Function.parse(chain(31, 1))(2.0).item() == -2
    backwards = library(("f", node("b", "Exp", "a:y:0") + node("a", "Neg", "x"), "b:y:0"))
    assert Function.parse(backwards.function[0])(0.0).item() == 1


def test_a_function_with_placeholder_attrs_is_instantiated_by_its_caller():
    generic = text_format.Parse(
        """signature { name: "Twice" attr { name: "T" type: "type" }
                       input_arg { name: "x" type_attr: "T" } output_arg { name: "out" type_attr: "T" } }
           node_def { name: "y" op: "AddV2" input: ["x", "x"] attr { key: "T" value { placeholder: "T" } } }
           ret { key: "out" value: "y:z:0" }""",
        FunctionDef(),
    )
    caller = library(("f", node("y", "Twice", "x", more='attr { key: "T" value { type: DT_FLOAT } }'), "y:out:0"))
    assert Function.parse(caller, generic)(4.0).item() == 8


@pytest.fixture(scope="module")
def serialized():
    v = eg.Variable(1.0)
    f = eg.function(
        lambda x: eg.cond(eg.sum(x) > v, lambda: x @ M, lambda: eg.while_loop(lambda y: eg.sum(y) > 0, eg.negative, x))
    )
    library = FunctionDefLibrary.FromString(f.graph(M).serialize())
    for each in (node for function in library.function for node in function.node_def):
        each.attr.pop("_trace", None)
    return library.SerializeToString(deterministic=True)


@given(st.randoms(use_true_random=False))
def test_damaged_bytes_parse_or_raise_one_of_our_errors(serialized, random):
    refused = 0
    for _ in range(20):
        damaged = bytearray(serialized)
        damaged[random.randrange(len(damaged))] ^= 1 << random.randrange(8)
        try:
            Function.parse(damaged).serialize()
        except EagerlyError as error:
            assert isinstance(error, InvalidArgumentError | NotFoundError)
            refused += 1
    assert refused


def test_a_graph_says_that_it_lacks_a_custom_gradient_instead_of_giving_zeros():
    @eg.custom_gradient
    def doubled(x):
        return 2 * x, lambda dy: 2 * dy

    graph = eg.graph.Function.parse(eg.function(doubled).graph(eg.TensorSpec(())).serialize())
    assert graph(3.0).item() == 6
    with pytest.raises(NotFoundError, match=r"custom gradient of doubled.*set_gradient"):
        eg.grad(graph)(3.0)
    graph.set_gradient(eg.function(lambda x, dy: 2 * dy).graph(eg.TensorSpec(()), eg.TensorSpec(())))
    assert eg.grad(graph)(3.0).item() == 2


@pytest.mark.parametrize("count", [2, 100])
def test_an_argument_whose_size_was_unknown_is_checked_when_the_function_runs(module_ctx, count):
    total = eg.function(lambda *xs: sum(xs), input_signature=[eg.TensorSpec((2,), eg.float32)] * count)
    ones, positive = eg.ones(2, device=T1), eg.function(lambda x: x[x > 0])
    assert total(*[ones] * (count - 1), positive(ones)).numpy().tolist() == [count, count]
    with pytest.raises(InvalidArgumentError, match=r"argument .*float32\[1\]"):
        total(*[ones] * (count - 1), positive(ones[:1])).numpy()


def test_a_function_of_many_variables_and_tensors_runs(device):
    count = 100
    variables, xs = [eg.Variable(np.full(2, at)) for at in range(count)], [eg.arange(2) + at for at in range(count)]
    total = eg.function(lambda xs: sum(v * x for v, x in zip(variables, xs, strict=True)))
    assert total(xs).numpy().tolist() == [sum(at * (at + more) for at in range(count)) for more in (0, 1)]
