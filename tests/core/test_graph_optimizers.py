"""The built-in passes, the plan, and optimizer plugins."""

import contextlib
import os
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError
from support import T0

runs = []

SWAP = """
import eagerly as eg

class NegToAbs:
    device_type = "CPU"

    def optimize(self, view):
        for node in view.graph.node_def:
            node.op = node.op.replace("Neg", "Abs")
"""


@eg.register_op("CountedInPasses", shape=lambda x: x)
def counted(x):
    runs.append(x.item())
    return x + 1


@contextlib.contextmanager
def plugin(optimize, device_type="CPU", **more):
    eg.graph.register_optimizer(types.SimpleNamespace(device_type=device_type, optimize=optimize, **more))
    try:
        yield
    finally:
        eg.graph.unregister_optimizer(device_type)


def runs_of_two_calls():
    @eg.function
    def f(x):
        counted(x * 100)
        return counted(x) + counted(x) + counted(eg.asarray(50.0))

    runs.clear()
    assert [f(eg.asarray(x)).item() for x in (1.0, 2.0)] == [55, 57]
    return sorted(runs)


def test_unused_repeated_and_constant_nodes_are_not_run_again():
    assert runs_of_two_calls() == [1, 2, 50]


@pytest.mark.parametrize(
    ("disabled", "expected"), [("constant_folding", [1, 2, 50, 50]), ("common_subexpressions", [1, 1, 2, 2, 50])]
)
def test_a_plugin_may_switch_passes_off(disabled, expected):
    with plugin(lambda view: None, disabled_passes=[disabled]):
        assert runs_of_two_calls() == expected


def test_passes_keep_effects_signed_zeros_and_broadcasts():
    v = eg.Variable(1.0)

    @eg.function
    def f(x):
        first = v * 1
        v.assign_add(1.0)
        v.assign_add(1.0)
        return first, v * 1, 1 / (x * 0.0), 1 / (x * -0.0), 1 / (-x * 0 + 0), x * eg.ones(2)

    assert [each.numpy().tolist() for each in f(eg.asarray(1.0))] == [1, 3, np.inf, -np.inf, np.inf, [1, 1]]


def test_a_constant_that_fails_to_fold_raises_only_if_it_is_reached():
    f = eg.function(lambda pred: eg.cond(pred, lambda: eg.raw_ops.FloorDiv(1, 0), lambda: 5))
    assert f(eg.asarray(False)).item() == 5
    with pytest.raises(InvalidArgumentError, match="node 'FloorDiv'"):
        f(eg.asarray(True))


def test_a_buffer_is_not_reused_while_a_view_a_variable_or_the_caller_has_it():
    v = eg.Variable(np.zeros(4, np.float32))

    @eg.function
    def f(x):
        viewed, assigned = x + 1, x + 2
        view = eg.reshape(viewed, (2, 2))
        v.assign(assigned)
        return view, -viewed + 0.5, -assigned + 0.5, -x + 0.5

    x = eg.zeros(4)
    assert [np.unique(each).item() for each in (*f(x), v, x)] == [1, -0.5, -1.5, 0.5, 2, 0]


def test_each_intermediate_is_freed_after_its_last_use():
    @eg.function
    def f(x):
        for _ in range(30):
            x = eg.cumulative_sum(x) * 0
        return x

    x = eg.zeros(100_000)
    f(x)
    tracemalloc.start()
    try:
        f(x)
        assert tracemalloc.get_traced_memory()[1] < 4 * x.numpy().nbytes
    finally:
        tracemalloc.stop()


def test_a_plugin_needs_a_type_and_a_hook_and_each_type_has_one():
    for incomplete in ({"device_type": "CPU"}, {"optimize": print}):
        with pytest.raises(FailedPreconditionError):
            eg.graph.register_optimizer(types.SimpleNamespace(**incomplete))
    with pytest.raises(InvalidArgumentError, match="they are constant_folding"), plugin(print, disabled_passes=["x"]):
        pass
    seen = []
    with plugin(seen.append, "TPU"):
        with pytest.raises(AlreadyExistsError), plugin(print, "TPU"):
            pass
        assert eg.function(eg.negative)(eg.asarray(1.0)).item() == -1
    assert not seen


def test_a_plugin_sees_the_graph_what_to_keep_and_what_was_inferred():
    v, views = eg.Variable(0.0), []

    @eg.function
    def f(x):
        v.assign_add(1.0)
        return eg.raw_ops.AddN([x, x, x])

    with plugin(views.append):
        np.testing.assert_array_equal(f(eg.ones((10, 1))), 3)
    (view,) = views
    assert [node.op for node in view.graph.node_def] == ["Const", "AssignAddVariableOp", "AddN"]
    assert (view.fetch, view.preserve) == (("AddN",), {"AddN", "AssignAddVariableOp"})
    assert view.op_def("AddN") == eg.op_def("AddN")
    specs = [*view.input_specs("AddN"), *view.output_specs("AddN")]
    assert [(spec.dtype, spec.shape) for spec in specs] == [(eg.float32, (10, 1))] * 4


def drop_effects(view):
    del view.graph.node_def[:2]
    view.graph.control_ret.clear()


def spoil_and_fail(view):
    view.graph.node_def[-1].op = "Abs"
    raise RuntimeError("out of ideas")


@pytest.mark.parametrize(
    ("optimize", "complaint"),
    [(drop_effects, "dropped the preserved node"), (spoil_and_fail, "out of ideas"), (lambda view: 3, "failed")],
)
def test_the_original_graph_runs_when_a_plugin_goes_wrong(optimize, complaint):
    v = eg.Variable(0.0)
    f = eg.function(lambda x: (v.assign_add(1.0), -x)[1])
    with plugin(optimize), pytest.warns(RuntimeWarning, match=complaint):
        assert (f(eg.asarray(2.0)).item(), v.item()) == (-2, 1)


def test_workers_take_an_optimizer_as_a_plugin(tmp_path, monkeypatch):
    (tmp_path / "swap_plugin.py").write_text(SWAP + "\neg.graph.register_optimizer(NegToAbs())\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with eg.LocalCluster(workers=1, plugins=["swap_plugin"]) as cluster, eg.connect(cluster):
        assert eg.function(eg.negative)(eg.asarray(2.0, device=T0)).item() == 2


def test_an_installed_optimizer_is_found_by_its_entry_point(tmp_path):
    (tmp_path / "swap_plugin.py").write_text(SWAP)
    info = tmp_path / "swap_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: swap-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[eagerly.optimizers]\nbroken = absent:Nothing\nswap = swap_plugin:NegToAbs\n"
    )
    script = "import eagerly as eg; print(eg.function(eg.negative)(eg.asarray(2.0)).item())"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "2.0\n"
    assert "'broken' was not loaded" in done.stderr
