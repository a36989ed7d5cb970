"""eg.cond and eg.while_loop, on one device and across workers."""

import contextlib
import threading

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import CancelledError, InvalidArgumentError, UnimplementedError
from support import LOCAL, T0, T1, T2, TASKS

A = np.array([[0.5, -0.2], [0.3, 0.8]])


def python_cond(pred, if_true, if_false):
    return if_true() if pred else if_false()


def python_loop(cond, body, variables):
    while cond(*variables):
        variables = body(*variables)
    return variables


@contextlib.contextmanager
def cancelling(ctx):
    """Cancels the context's work again and again, so that it does not matter when the block's work starts."""
    done = threading.Event()

    def cancel():
        while not done.wait(0.1):
            ctx.cancel()

    thread = threading.Thread(target=cancel)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_only_the_chosen_branch_has_effects(device):
    yes, no = eg.Variable(0), eg.Variable(0)
    f = eg.function(lambda x: eg.cond(x > 0, lambda: (yes.assign_add(1), x), lambda: (no.assign_add(1), -x)))
    assert [f(eg.asarray(x))[1].item() for x in (2.0, -3.0, 4.0)] == [2, 3, 4]
    assert (yes.item(), no.item()) == (2, 1)


def test_branches_may_differ_in_shape_and_return_host_data(device):
    def choose(pred):
        return eg.cond(pred, lambda: {"x": eg.ones(2), "n": None}, lambda: {"n": None, "x": np.zeros(3, np.float32)})

    assert choose(eg.asarray(True))["x"].numpy().tolist() == [1, 1]
    assert choose(eg.asarray(False))["x"].numpy().tolist() == [0, 0, 0]
    assert choose(eg.asarray(False))["n"] is None


def test_python_numbers_take_the_dtype_of_the_tensors_that_they_meet(device):
    x = eg.asarray(np.float64(0.1))
    total = eg.while_loop(lambda total: total < 0.25, lambda total: total + x, 0)
    assert (total.item(), total.dtype) == (0.1 + 0.1 + 0.1, eg.float64)
    assert eg.cond(x > 0, lambda: 0, lambda: x).dtype == eg.float64


def test_members_of_a_parallel_device_loop_together_and_must_agree(module_ctx):
    replicas = eg.ParallelDevice([T0, T1])
    x = replicas.pack([eg.asarray(1.0), eg.asarray(2.0)])

    def step(i, y):
        return i + 1, eg.cond(i > 0, lambda: eg.collectives.all_reduce(y) + x, lambda: y * x)

    with eg.device(replicas):
        with eg.GradientTape() as tape:
            tape.watch(x)
            _, y = eg.while_loop(lambda i, y: i < 2, step, (0, x))
        assert [each.item() for each in replicas.unpack(y)] == [6, 7]
        assert [each.item() for each in replicas.unpack(tape.gradient(y, x))] == [5, 9]
        chosen = eg.grad(lambda x: eg.cond(x > 0, lambda: x, lambda: -x))(x)
        assert [each.item() for each in replicas.unpack(chosen)] == [1, 1]
        with pytest.raises(InvalidArgumentError, match="differs among the members"):
            [each.item() for each in replicas.unpack(eg.cond(x > 1, lambda: x * 2, lambda: -x))]


def test_loops_and_conds_nest(device):
    @eg.function
    def collatz_steps(limit):
        def steps(n):
            def step(n, count):
                return eg.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

            return eg.while_loop(lambda n, count: n != 1, step, (n, 0))[1]

        return eg.while_loop(lambda n, total: n <= limit, lambda n, total: (n + 1, total + steps(n)), (1, 0))[1]

    assert collatz_steps(eg.asarray(7)).item() == 0 + 1 + 7 + 2 + 5 + 8 + 16
    assert collatz_steps(eg.asarray(0)).item() == 0


def test_a_loop_variable_may_grow_or_swap(device):
    (grown,) = eg.while_loop(lambda x: eg.sum(x) < 8, lambda x: eg.concat([x, x]), [eg.ones(1)])
    assert grown.numpy().shape == (8,)
    swapped = eg.while_loop(lambda i, a, b: i < 3, lambda i, a, b: (i + 1, b, a), (0, 1.0, 2.0))
    assert [each.item() for each in swapped] == [3, 2, 1]


def test_a_loop_is_one_op_even_when_its_counter_comes_from_the_client(ctx):
    x, start, limit = eg.ones((), device=T1), eg.asarray(0), eg.asarray(2000)
    _, total = eg.while_loop(lambda i, total: i < limit, lambda i, total: (i + 1, total + x), (start, 0.0))
    assert (total.item(), str(total.device)) == (2000, T1)
    stats = ctx.stats()[TASKS[1]]
    assert stats["ops"] < 10
    assert stats["bytes_sent"] + stats["bytes_received"] < 10_000


@pytest.mark.parametrize("homes", [(T0, T0), (T0, T1), (LOCAL, T1)])
def test_an_endless_loop_can_be_cancelled(ctx, homes):
    a, b = (eg.Variable(0, device=home) for home in homes)
    f = eg.function(lambda n: eg.while_loop(lambda i: i != n, lambda i: i + 1 + a * b, 0))
    assert f(np.int64(2)).item() == 2
    with cancelling(ctx), pytest.raises(CancelledError):
        f(np.int64(-1)).numpy()
    assert f(np.int64(3)).item() == 3


def test_a_function_works_after_its_very_first_call_was_cancelled(ctx):
    x = eg.asarray(1.0, device=T0)
    f = eg.function(lambda: x + 1)
    with eg.device(T0):
        eg.while_loop(lambda y: y > 0, lambda y: y * x, x)
    stuck = f()
    ctx.cancel()
    with pytest.raises(CancelledError):
        stuck.numpy()
    assert f().item() == 2


def test_bodies_may_use_variables_of_several_tasks(any_ctx):
    a, b, c = (eg.Variable(1, device=name) for name in (T0, T1, LOCAL))

    def step(i):
        eg.cond(a % 2 == 0, lambda: b.assign_add(a), lambda: c.assign_add(b))
        a.assign_add(1)
        with eg.device(T2):
            return i + 1

    assert eg.while_loop(lambda i: i < 5, step, 0).item() == 5
    assert [a.item(), b.item(), c.item()] == [6, 7, 12]


@pytest.mark.parametrize("homes", [(LOCAL, LOCAL), (T0, T0), (T0, T1), (T2, LOCAL)])
@pytest.mark.parametrize("tape_is", ["inside a function", "around a function", "eager"])
def test_gradients_match_those_of_python_control_flow(module_ctx, homes, tape_is):
    w, unused = eg.Variable(A, device=homes[0]), eg.Variable(1.0)
    scale, x = eg.asarray(np.float64(1.5), device=homes[1]), eg.asarray(A, device=homes[1])

    def model(x, cond, loop):
        def inner(j, y):
            with eg.device(homes[1]):
                return j + 1, eg.sin(y) * scale

        def outer(i, y):
            y = cond(i % 2 == 0, lambda: eg.tanh(y @ w), lambda: loop(lambda j, y: j < i, inner, (0, y + x))[1])
            return i + 1, y

        return eg.sum(loop(lambda i, y: i < 4, outer, (0, x))[1] ** 2)

    def gradients(f, x):
        with eg.GradientTape() as tape:
            tape.watch([x, scale])
            y = f(x)
        return y, *tape.gradient(y, [x, w, scale, unused])

    def in_graph(x):
        return model(x, eg.cond, eg.while_loop)

    *expected, _ = gradients(lambda x: model(x, python_cond, python_loop), x)
    if tape_is == "inside a function":
        *found, none = eg.function(lambda x: gradients(in_graph, x))(x)
    else:
        *found, none = gradients(in_graph if tape_is == "eager" else eg.function(in_graph), x)
    assert none is None
    for have, need in zip(found, expected, strict=True):
        np.testing.assert_allclose(have, need, rtol=1e-10)


def test_a_loops_gradient_uses_what_each_iteration_read(device):
    w = eg.Variable(1.0)

    def step(i, y):
        w.assign_add(1.0)
        return i + 1, y * w

    assert eg.grad(lambda x: eg.while_loop(lambda i, y: i < 3, step, (0, x))[1])(eg.asarray(1.0)).item() == 2 * 3 * 4


def test_a_cond_has_second_derivatives(device):
    w = eg.Variable(2.0)
    second = eg.grad(eg.grad(lambda x: eg.cond(x > 0, lambda: w * x**3, lambda: x * x)))
    assert [second(eg.asarray(x)).item() for x in (2.0, -1.0)] == [24, 2]


def test_a_loop_has_two_derivatives():
    def power(x):
        return eg.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * y), (0, x))[1]

    assert eg.grad(power)(eg.asarray(2.0)).item() == 32
    assert eg.grad(eg.grad(power))(eg.asarray(2.0)).item() == 48
    with pytest.raises(UnimplementedError, match="second derivative"):
        eg.grad(eg.grad(eg.grad(power)))(eg.asarray(2.0))


def test_a_loop_with_no_gradient_keeps_no_history():
    f = eg.function(lambda x: eg.while_loop(lambda y: y < 100, lambda y: y * x, x))
    library = eg.graph.FunctionDefLibrary.FromString(f.graph(eg.asarray(2.0)).serialize())
    ops = {node.op for function in library.function for node in function.node_def}
    assert ops == {"StatelessWhile", "Less", "Mul", "Const"}


def leak_from_a_branch():
    leaks = []
    eg.cond(eg.asarray(True), lambda: leaks.append(eg.ones(()) * 2), lambda: None)
    return leaks[0] + 1


def endlessly_nested():
    return eg.cond(eg.asarray(True), endlessly_nested, lambda: 0)


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: eg.cond(eg.ones(()), lambda: 1, lambda: 2), "must be a scalar bool, not float32"),
        (lambda: eg.cond(eg.ones(2) > 0, lambda: 1, lambda: 2), r"must be a scalar bool, not bool\[2\]"),
        (lambda: eg.cond(eg.asarray(True), 1, 2), "wrap it in a lambda"),
        (lambda: eg.cond(eg.asarray(True), lambda: (1, 2), lambda: (1,)), "same nesting"),
        (lambda: eg.cond(eg.asarray(True), lambda: eg.ones(()), lambda: (eg.ones(()),)), "same nesting"),
        (lambda: eg.cond(eg.asarray(True), lambda: None, lambda: 1), "None in the same places"),
        (lambda: eg.cond(eg.asarray(True), lambda: eg.ones(()), lambda: eg.asarray(1)), "float32 and int64"),
        (lambda: eg.while_loop(lambda i: i, lambda i: i, [0]), "must be a scalar bool, not int64"),
        (lambda: eg.while_loop(lambda i: i < 3, lambda i: i / 2, [eg.asarray(0)]), "same dtype"),
        (lambda: eg.while_loop(lambda i, j: i < 3, lambda i, j: i, (0, 0)), "must return its variables"),
        (lambda: eg.while_loop(lambda i: True, lambda i: i, [None]), "cannot be None"),
        (eg.function(leak_from_a_branch), "return it from there"),
        (endlessly_nested, "nest more than 32 deep"),
    ],
)
def test_misuse_is_named(misuse, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        misuse()


addresses = []


@eg.register_op("NoteAddress", shape=(), dtype=eg.bool, stateful=True)
def note_address(x):
    addresses.append(x.ctypes.data)
    return np.True_


def written(rows, at, h):
    rows[at] = h
    return rows


def in_a_function(rows, at, h):
    return eg.function(lambda rows, at, h: written(rows.copy(), at, h))(rows, at, h)


def in_a_cond(rows, at, h):
    return eg.cond(at >= 0, lambda: written(rows.copy(), at, h), lambda: rows)


def in_a_loop(rows, at, h):
    return eg.while_loop(lambda i, _: i <= at, lambda i, rows: (i + 1, written(rows, i, h)), (at, rows))[1]


@eg.custom_gradient
def noting_its_gradient(x):
    return x, lambda dy: (note_address(dy), dy)[1]


@pytest.mark.parametrize("write", [written, in_a_function, in_a_cond, in_a_loop])
def test_a_loop_writes_its_rows_in_place(write):
    """A copy would be made while the old array lives, and so at another address."""

    def body(at, h, rows):
        note_address(rows)
        return at + 1, h + 1, write(rows, at, h)

    addresses.clear()
    rows = eg.while_loop(lambda at, *_: at < 20, body, (0, eg.zeros(5000), eg.zeros((20, 5000))))[2]
    np.testing.assert_array_equal(rows.numpy(), np.arange(20.0)[:, None] * np.ones(5000))
    assert len(addresses) == 20 and len(set(addresses[1:])) == 1


def test_the_gradient_of_a_loop_clears_its_rows_in_place():
    def total(h):
        def body(at, h, rows):
            return at + 1, h * 0.5, written(noting_its_gradient(rows), at, h)

        return eg.sum(eg.while_loop(lambda at, *_: at < 20, body, (0, h, eg.zeros((20, 5000))))[2])

    addresses.clear()
    np.testing.assert_allclose(eg.function(eg.grad(total))(eg.ones(5000)).numpy(), 2 - 0.5**19, rtol=1e-6)
    assert len(addresses) == 20 and len(set(addresses)) == 1
