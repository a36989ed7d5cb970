"""Tracing Python code with eg.function."""

import collections
import copy
import dataclasses
import gc
import pickle
import threading
import warnings

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from support import LOCAL, T0, T1

M = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)
kernel_runs = []


@eg.register_op("CountedInTracing", shape=lambda x: x)
def counted(x):
    kernel_runs.append(x)
    return x


def counting(code, **options):
    """The traced function, and a list that grows each time that its Python code runs."""
    traces = []

    def wrapper(*args, **kwargs):
        traces.append(None)
        return code(*args, **kwargs)

    return eg.function(wrapper, **options), traces


def test_a_model_gives_equal_results_eagerly_and_traced(device):
    w = eg.Variable(M)

    def model(x):
        return eg.nn.softmax(eg.tanh(x @ w / 10) + 1)

    x = eg.asarray(M)
    traced = eg.function(model)(x)
    np.testing.assert_array_equal(traced, model(x))
    assert (str(traced.device), traced.shape, traced.dtype) == (device, (2, 2), eg.float32)


def test_tracing_runs_no_kernels():
    kernel_runs.clear()
    f = eg.function(lambda x: counted(x) + counted(eg.asarray(1.0)))
    f.graph(eg.asarray(2.0))
    assert not kernel_runs
    assert f(eg.asarray(2.0)).item() == 3
    assert len(kernel_runs) == 2


def test_nested_arguments_and_results_keep_their_structure_and_their_nones(device):
    pair = collections.namedtuple("pair", "first second")

    @eg.function
    def f(batch, *, scale):
        total = batch["a"] + batch["b"][0]
        return None, pair(total * scale, "label"), {"same": batch["a"], "again": [total, total, 7]}

    nothing, named, rest = f({"a": eg.asarray(1.0), "b": (np.float32(2),)}, scale=10)
    assert nothing is None
    assert (named.first.item(), named.second) == (30, "label")
    assert [rest["same"].item(), *map(float, rest["again"])] == [1, 3, 3, 7]


def test_it_is_traced_once_for_each_signature():
    f, traces = counting(lambda x, n=1: x * n)
    for value in (1.0, 2.0):
        assert f(eg.asarray(value)).item() == value
    assert f(np.float32(5)).item() == 5
    assert len(traces) == 1
    assert f(eg.asarray([1.0]), 2).item() == 2
    assert f(eg.asarray([1.0]), 3).item() == 3
    assert f(eg.asarray([1]), 3).dtype == eg.int64
    assert len(traces) == 4


def test_python_values_that_compare_equal_are_still_told_apart():
    f = eg.function(lambda value: eg.asarray(value))
    assert [f(value).dtype for value in (1, 1.0, True)] == [eg.int64, eg.float32, eg.bool]
    g = eg.function(lambda zero: 1 / eg.asarray(zero))
    assert [g(0.0).item(), g(-0.0).item()] == [np.inf, -np.inf]


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: object

    @eg.function
    def scaled(self, x):
        return x * self.scale

    @classmethod
    @eg.function
    def doubled(cls, x):
        return 2 * x


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(Settings, lambda each: each.scale), (lambda value: frozenset([value]), min), (lambda value: {value: 0}, min)],
)
def test_equal_python_values_are_told_apart_inside_other_values(wrap, unwrap):
    f, traces = counting(lambda wrapped: eg.asarray(unwrap(wrapped)))
    assert [f(wrap(value)).dtype for value in (1, 1.0, True, 1)] == [eg.int64, eg.float32, eg.bool, eg.int64]
    assert len(traces) == 3


def test_a_mapping_that_is_not_a_dict_is_refused_and_never_frozen_into_the_trace():
    with pytest.raises(InvalidArgumentError, match="UserDict cannot be an argument"):
        eg.function(lambda batch: batch["x"] * 10)(collections.UserDict(x=eg.asarray(2.0)))


def test_an_instance_with_traced_methods_can_be_pickled_and_copied():
    original, one = Settings(3), eg.asarray(1)
    assert original.scaled(one).item() == 3
    for other in (pickle.loads(pickle.dumps(original)), copy.copy(original), copy.deepcopy(original)):
        object.__setattr__(other, "scale", 4)
        assert (other.scaled(one).item(), original.scaled(one).item()) == (4, 3)


def test_a_class_method_can_be_traced():
    assert Settings.doubled(eg.asarray(1)).item() == 2


def test_one_trace_serves_every_device(ctx):
    f, traces = counting(lambda x: x @ x + eg.ones((2, 2)))
    for name in (LOCAL, T0, T1):
        assert str(f(eg.asarray(M, device=name)).device) == name
        with eg.device(name):
            result = f(M)
        assert str(result.device) == name
        np.testing.assert_array_equal(result, M @ M + 1)
    assert len(traces) == 1


def test_repeated_retracing_warns():
    f = eg.function(lambda step: eg.asarray(step))
    with pytest.warns(RuntimeWarning, match="retraced.*Pass numbers as tensors") as caught:
        for step in range(6):
            f(step)
    assert caught[0].filename == __file__


def test_occasional_retracing_does_not_warn():
    f = eg.function(lambda x: x + 1)
    with warnings.catch_warnings(action="error"):
        for size in range(8):
            for _ in range(5):
                f(np.zeros(size))


def test_an_input_signature_lets_sizes_vary_under_one_trace(device):
    seen = []

    @eg.function(input_signature=[eg.TensorSpec((None, 2), eg.float32)])
    def f(x):
        seen.append(x.shape)
        return eg.mean(x @ M, axis=0)

    for rows in (1, 3):
        x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        np.testing.assert_allclose(f(x), (x @ M).mean(0))
    np.testing.assert_allclose(f(x=[[1, 0]]), M[0])
    assert seen == [(None, 2)]
    for wrong in (eg.ones((2, 3)), eg.ones(2), eg.ones((2, 2), dtype=eg.float64)):
        with pytest.raises(InvalidArgumentError, match=r"must be float32\[\?, 2\]"):
            f(wrong)


@pytest.mark.parametrize("shape", [(), (2, 4), (2, None), None])
def test_parameter_shapes_read_back_as_given(shape):
    seen = []
    eg.function(lambda x: seen.append(x.shape)).graph(eg.TensorSpec(shape))
    assert seen == [shape]


def test_a_provable_shape_mismatch_raises_while_tracing():
    with pytest.raises(InvalidArgumentError, match="MatMul"):
        eg.function(lambda a, b: eg.raw_ops.MatMul(a, b)).graph(eg.TensorSpec((None, 3)), eg.TensorSpec((2, None)))


def test_a_mismatch_of_unknown_sizes_raises_when_it_runs(device):
    f = eg.function(lambda a, b: a + b, input_signature=[eg.TensorSpec((None,))] * 2)
    with pytest.raises(InvalidArgumentError, match="do not broadcast"):
        f([1, 2], [1, 2, 3]).numpy()
    assert f([1], [2]).item() == 3


def test_captured_variables_are_read_at_each_call_and_effects_keep_their_order(device):
    v = eg.Variable(1.0)

    @eg.function
    def f():
        before = v.read()
        v.assign_add(1.0)
        v.assign(v * 10)
        return before, v

    assert [[each.item() for each in f()] for _ in range(2)] == [[1, 20], [20, 210]]


def test_variables_can_be_arguments(device):
    f, traces = counting(lambda v: v.assign_add(1.0))
    a, b = eg.Variable(0.0), eg.Variable(10.0)
    assert [f(a).item(), f(b).item(), f(a).item(), len(traces)] == [1, 11, 2, 1]


def test_a_variable_that_is_both_passed_and_captured_is_one_variable(device):
    w, other = eg.Variable(3.0), eg.Variable(5.0)

    @eg.function
    def f(v):
        with eg.GradientTape() as tape:
            y = v * w
        return tape.gradient(y, w)

    assert [f(other).item(), f(w).item(), f(other).item()] == [5, 6, 5]


def test_arrays_are_snapshotted(device):
    array = np.ones(3, np.float32)
    same = eg.function(lambda x: x)(array)
    array[:] = 0
    np.testing.assert_array_equal(same, 1)


def test_random_ops_give_new_values_at_each_call(device):
    f = eg.function(lambda: (eg.random.normal((4,)), eg.random.normal((4,))))
    assert len({each.numpy().tobytes() for each in (*f(), *f())}) == 4


def test_methods_are_traced_for_each_instance():
    class Counter:
        def __init__(self, start):
            self.total = eg.Variable(start)

        @eg.function
        def add(self, x):
            return self.total.assign_add(x)

    a, b, one = Counter(0.0), Counter(10.0), eg.asarray(1.0)
    assert [a.add(one).item(), b.add(one).item(), a.add(one).item()] == [1, 11, 2]


def test_a_function_may_have_an_ops_name():
    assert eg.function(eg.raw_ops.Exp)(eg.asarray(0.0)).item() == 1


def test_threads_share_one_trace(ctx):
    v = eg.Variable(0, device=T0)
    f, traces = counting(lambda: v.assign_add(1))
    threads = [threading.Thread(target=lambda: [f() for _ in range(50)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (v.item(), len(traces)) == (200, 1)


def test_a_long_graph_needs_no_recursion(device):
    @eg.function
    def f(x):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in range(1500):
                y = y + x
        return y, tape.gradient(y, x)

    assert [each.item() for each in f(eg.asarray(2.0))] == [3002, 1501]


def test_dropping_a_function_frees_what_it_captured(ctx):
    def make():
        big = eg.ones(1000, device=T0)
        return eg.function(lambda: eg.while_loop(lambda x: x < 3000, lambda x: x + eg.sum(big), 0.0))

    gc.disable()
    try:
        f = make()
        assert f().item() == 3000
        del f
        assert ctx.stats()[T0.rpartition("/")[0]]["tensors"] == 0
    finally:
        gc.enable()


def test_gradients_pass_through_a_function_to_any_order(device):
    w = eg.Variable(np.float64(2))
    f, traces = counting(lambda x: (x**3 * w * w, x, eg.astype(x, eg.int32)))
    x = eg.asarray(np.float64(3))
    with eg.GradientTape() as third:
        with eg.GradientTape() as second:
            second.watch(x)
            with eg.GradientTape() as first:
                first.watch(x)
                cubed, same, _ = f(x)
                y = cubed + same
            dx, dw = first.gradient(y, [x, w])
        dxx, dxw = second.gradient(dx, [x, w])
    found = [dx, dw, dxx, dxw, third.gradient(dxw, w)]
    assert [each.item() for each in found] == pytest.approx([109, 108, 72, 108, 54])
    assert len(traces) == 1


def test_the_gradient_of_a_call_uses_the_values_that_the_call_saw(device):
    w = eg.Variable(2.0)

    @eg.function
    def f(x):
        mask = eg.random.uniform((5,))
        y = x * mask * w
        w.assign(100.0)
        return y

    x = eg.ones(5)
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    np.testing.assert_allclose(tape.gradient(y, x), y, rtol=1e-6)


def test_unconnected_inputs_of_a_function_get_no_gradient(device):
    a, b = eg.asarray(1.0), eg.asarray(2.0)
    with eg.GradientTape() as tape:
        tape.watch([a, b])
        y, _ = eg.function(lambda a, b: (a * eg.stop_gradient(b), b * b))(a, b)
    da, db = tape.gradient(y, [a, b])
    assert (da.item(), db) == (2, None)


def test_custom_gradients_hold_through_a_function(device):
    @eg.custom_gradient
    def clipped(x):
        y = eg.exp(x)
        return y, lambda dy: dy * eg.minimum(y, 2.0)

    assert eg.grad(eg.function(lambda x: 3 * clipped(x)))(eg.asarray(5.0)).item() == 6


def test_an_op_with_no_gradient_runs_under_a_tape_and_is_named_when_differentiated():
    x = eg.asarray(1.0)
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = eg.function(counted)(x)
    assert y.item() == 1
    with pytest.raises(NotFoundError, match="CountedInTracing has no gradient"):
        tape.gradient(y, x)


@pytest.mark.parametrize("read", [bool, float, np.asarray, lambda x: x.item(), lambda x: 1 if x > 0 else 2])
def test_reading_or_branching_on_a_traced_tensor_says_what_to_write(read):
    with pytest.raises(InvalidArgumentError, match=r"eg\.cond"):
        eg.function(read)(eg.asarray(1.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.numpy(),
        lambda x: x + 1,
        lambda x: x.to_device(T0),
        lambda x: eg.ones(()) * x,
        lambda x: eg.function(lambda: x + 1)(),
        lambda x: eg.function(lambda y: y + 1)(x),
    ],
)
def test_a_tensor_that_leaks_from_a_trace_says_what_to_write(module_ctx, use):
    leaks = []
    eg.function(lambda x: leaks.append(x * 2))(eg.asarray(1.0))
    with pytest.raises(InvalidArgumentError, match="return it from there"):
        use(leaks[0])


def test_making_a_variable_while_tracing_says_what_to_write():
    with pytest.raises(FailedPreconditionError, match="make it outside"):
        eg.function(lambda: eg.Variable(1.0))()
    assert (eg.asarray(1.0) + 1).item() == 2


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: eg.function(3), "takes a function"),
        (lambda: eg.function(abs, input_signature=[(2, 3)]), "TensorSpec"),
        (lambda: eg.function(abs, input_signature=[eg.TensorSpec(())])(), "got 0 arguments"),
        (lambda: eg.function(len)({1, 2}), "not hashable"),
        (lambda: eg.TensorSpec((-2,)), "not a valid shape"),
    ],
)
def test_misuse_is_named(misuse, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        misuse()


def test_an_endless_trace_is_refused(monkeypatch):
    monkeypatch.setattr("eagerly._tracing.trace._MOST_OPS", 1000)

    @eg.function
    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(eg.errors.InvalidArgumentError, match="more than 1,000 ops"):
        endless(eg.ones(1))


def test_tracing_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    assert eg.function(lambda x: eg.function(eg.negative)(x))(eg.ones(())).item() == -1
    with pytest.raises(ZeroDivisionError):
        eg.function(lambda: 1 // 0)()
    assert gc.get_threshold() == before
