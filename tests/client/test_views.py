"""Views and writes, against NumPy."""

import ctypes
import operator
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import FailedPreconditionError, InvalidArgumentError
from support import T0, TASKS

SHAPE = (4, 3, 2)
OPERATORS = [operator.iadd, operator.isub, operator.imul]


def random_key(draw, shape):
    def item(size):
        if size and draw.random() < 0.3:
            return draw.randrange(-size, size)
        return slice(draw.choice([None, 0, 1]), draw.choice([None, None, -1, 2]), draw.choice([None, None, -1, 2]))

    key = [item(size) for size in shape[: draw.randint(0, len(shape))]]
    if draw.random() < 0.2:
        key.insert(draw.randint(0, len(key)), None)
    return (*key, ...)


def random_view(draw, shape):
    """A function of a namespace and an array."""
    rank, size = len(shape), int(np.prod(shape))
    key, axes = random_key(draw, shape), tuple(draw.sample(range(rank), rank))
    rows = draw.choice([each for each in (1, 2, 3) if size % each == 0])
    choices = [
        lambda xp, x: x[key],
        lambda xp, x: x[key],
        lambda xp, x: xp.permute_dims(x, axes),
        lambda xp, x: xp.reshape(x, (rows, size // rows)),
        lambda xp, x: np.ravel(x),
        lambda xp, x: xp.expand_dims(x, axis=0),
    ]
    if rank:
        choices.append(lambda xp, x: xp.flip(x, axis=0))
    if rank > 1 and shape[0]:
        choices += [lambda xp, x: xp.unstack(x)[-1], lambda xp, x: next(iter(x)), lambda xp, x: x.mT]
    return draw.choice(choices)


def random_program(seed):
    """Steps that take a namespace and a list of arrays, and make views, write to them, or drop them."""
    draw, steps = random.Random(seed), []
    arrays = [np.zeros(SHAPE), np.zeros(())]
    for _ in range(14):
        at = draw.choice([at for at, each in enumerate(arrays) if each is not None and at != 1])
        shape, number, apply = arrays[at].shape, draw.randint(1, 3), draw.choice(OPERATORS)
        key, view, kind = random_key(draw, shape), random_view(draw, shape), draw.random()
        if shape and shape[0] and draw.random() < 0.3:
            key = [draw.randrange(shape[0]), 0]

        def step(xp, xs, at=at, number=number, apply=apply, key=key, view=view, kind=kind):
            if kind < 0.45:
                xs.append(view(xp, xs[at]))
            elif kind < 0.6:
                xs[at][key] = xs[1] * number
            elif kind < 0.75:
                xs[at][key] = apply(xs[at][key], number)
            elif kind < 0.85:
                apply(xs[at], xs[1])
            elif kind < 0.92:
                xs[at] += xp.flip(xs[at]) * 0.5
            elif sum(each is not None for each in xs) > 2:
                xs[at] = None

        step(np, arrays)
        steps.append(step)

    def run(xp, base, scale):
        xs = [base * 1, scale]
        for step in steps:
            step(xp, xs)
        return [each for each in xs if each is not None]

    return run


def start():
    return np.arange(24.0).reshape(SHAPE) / 8, np.array(1.5)


def total(xp, arrays):
    return sum(xp.sum(each * each) * (at + 1) for at, each in enumerate(arrays))


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_random_programs_of_views_and_writes_agree_with_numpy(device, traced):
    for seed in range(60):
        program = random_program(seed)
        run = eg.function(program) if traced else program
        found, expected = run(eg, *map(eg.asarray, start())), program(np, *start())
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs, f"seed {seed}", strict=True)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_their_gradients_agree_with_differences_in_numpy(device, traced):
    for seed in range(25):
        program = random_program(seed)

        def loss(base, scale, xp=eg, program=program):
            return total(xp, program(xp, base, scale))

        found = eg.grad(eg.function(loss) if traced else loss, (0, 1))(*map(eg.asarray, start()))
        direction = np.random.default_rng(seed).normal(size=SHAPE), np.array(0.7)
        # A tiny imaginary step gives the derivative of a polynomial to full precision.
        moved = [np.asarray(each + 1e-30j * way) for each, way in zip(start(), direction, strict=True)]
        slope = sum(np.sum(gradient.numpy() * way) for gradient, way in zip(found, direction, strict=True))
        assert slope == pytest.approx(loss(*moved, np).imag / 1e-30, rel=1e-9), f"seed {seed}"


@pytest.mark.parametrize("hold", [eg.asarray, eg.Variable])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_writes_through_views_reach_a_tensor_a_variable_or_an_argument(hold, traced, device):
    def program(xp, t):
        for row in t:
            row *= 3
        t[0][1] = 5
        t[:, 0][1:] -= 1
        t.T[2] += 10
        xp.reshape(t, (-1,))[-1] = 0
        for at in xp.arange(2):
            t[at][0] += 100
        t[[0, 0]] += 1
        t[1] //= 2
        t @= xp.asarray(np.eye(3)[::-1])

    expected = np.arange(6.0).reshape(2, 3)
    found = hold(expected)
    for _ in range(2):
        program(np, expected)
        (eg.function(program) if traced else program)(eg, found)
        np.testing.assert_array_equal(found.numpy(), expected)


def test_an_element_and_a_reshape_that_numpy_would_copy_are_copies(device):
    t = eg.zeros((2, 3))
    element, flat = t[0, 0], eg.reshape(t.T, (-1,))
    element += 1
    flat += 1
    eg.reshape(t, (-1,), copy=True)[0] = 1
    assert not t.numpy().any()
    with pytest.raises(InvalidArgumentError, match="copy is False"):
        eg.reshape(t.T, (-1,), copy=False)


def test_an_index_that_changes_later_does_not_move_the_view(device):
    t, at = eg.zeros((2, 2)), eg.asarray(0)
    row = t[at]
    at += 1
    row += 1
    assert t.numpy().tolist() == [[1, 1], [0, 0]]


def test_a_long_chain_of_views_can_be_written_through():
    t = rest = eg.zeros(1200)
    while len(rest) > 1:
        rest = rest[1:]
    rest += 1
    assert t.numpy().nonzero()[0].tolist() == [1199]


def test_reading_through_views_runs_no_extra_op_and_a_lone_slice_frees_its_base(ctx):
    t = eg.ones((1000, 100), device=T0)
    before = ctx.stats()[TASKS[0]]["ops"]
    row = t[3]
    doubled = row + row
    assert ctx.stats()[TASKS[0]]["ops"] - before == 2
    del t
    assert ctx.stats()[TASKS[0]]["bytes"] == 800
    row += doubled
    assert row.numpy().tolist() == [3] * 100


def test_a_variables_slice_keeps_the_value_that_it_was_read_with(device):
    v = eg.Variable(np.zeros((2, 2)))
    row, element = v[0], v[1, 1]
    v += 1
    assert row.numpy().tolist() == [0, 0]
    element += 5
    v[1, 1] = element
    v[0] = row
    assert v.numpy().tolist() == [[0, 0], [1, 5]]


def bump_element(v):
    v[0, 0] += 1


def bump_row(v):
    v[0] += 1


def bump_listed(v):
    v[[0]] += 1


def bump_nested(v):
    v[0][0] += 1


def flip_twice_and_bump(v):
    v ^= 1 << 40
    v += 1
    v ^= 1 << 40


@pytest.mark.parametrize("bump", [bump_element, bump_row, bump_listed, bump_nested, flip_twice_and_bump])
def test_an_in_place_update_of_a_variable_is_atomic(bump, device):
    v = eg.Variable(np.zeros((2, 2), np.int64))
    in_four_threads(lambda _: bump(v), 300)
    assert v[0, 0].item() == 1200


def test_threads_that_write_different_parts_of_a_tensor_lose_nothing():
    t = eg.zeros((4, 2))

    def bump(at):
        t[at, 0] += 1
        row = t[at]
        row += 1

    in_four_threads(bump, 500)
    assert t.tolist() == [[1000, 500]] * 4


def in_four_threads(work, times):
    previous = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda at: [work(at) for _ in range(times)], range(4)))
    finally:
        sys.setswitchinterval(previous)


def test_a_gradient_is_for_the_value_that_was_watched(device):
    x = eg.asarray([1.0, 2.0])
    with eg.GradientTape() as tape:
        tape.watch(x)
        head = x[:1]
        x *= x
    assert head.item() == 1
    assert tape.gradient(head, x).numpy().tolist() == [2, 0]


def test_a_watched_view_that_changes_through_its_base_is_refused():
    t = eg.ones((2, 2))
    row = t[0]
    with eg.GradientTape() as tape, pytest.raises(FailedPreconditionError, match="watch the base"):
        tape.watch(row)
        t[1] = 0
        row * 2


def test_a_traced_function_writes_to_nested_arguments_views_and_arrays(device):
    @eg.function(input_signature=[{"w": eg.TensorSpec((None,))}])
    def step(state, row, array):
        state["w"] -= 0.5
        row[0] = 7
        array += 1

    state, t, array = {"w": eg.ones(2)}, eg.zeros((2, 2)), np.zeros(2)
    step(state, t[1], array)
    eg.function(lambda state, t: step(state, t[0], eg.zeros(1)))(state, t)
    assert (state["w"].numpy().tolist(), t.numpy().tolist(), array.tolist()) == ([0, 0], [[7, 0], [7, 0]], [1, 1])


def test_arguments_that_share_elements_see_each_others_writes(device):
    def program(a, b):
        a += 1
        return b * 1

    t, step = eg.zeros((2, 2)), eg.function(program)
    assert step(t, eg.zeros(2)).numpy().tolist() == [0, 0]
    assert step(t, t[0]).numpy().tolist() == [2, 2]
    assert step(t, t).numpy().tolist() == [[3, 3], [3, 3]]
    assert eg.function(lambda a: program(a, t))(t).numpy().tolist() == [[4, 4], [4, 4]]


def test_a_write_to_a_captured_tensor_happens_at_each_call(device):
    t = eg.zeros(3)
    tail = t[1:]

    @eg.function
    def step(x):
        t[0] += x
        tail[0] += 2 * x

    for _ in range(3):
        step(eg.ones(()))
    assert (t.numpy().tolist(), tail.numpy().tolist()) == ([3, 6, 0], [6, 0])


def test_a_branch_cannot_write_to_a_tensor_from_outside_and_leaves_it_whole(device):
    t = eg.zeros(2)
    with pytest.raises(InvalidArgumentError, match="cannot write to a tensor from outside"):
        eg.cond(eg.asarray(True), lambda: operator.iadd(t[:1], 1), lambda: t[:1])
    assert t.numpy().tolist() == [0, 0]


def test_a_write_to_a_large_fetched_array_changes_neither_the_tensor_nor_later_fetches(ctx):
    for value in (1, 2, 3):
        t = eg.full(1 << 22, value, device=T0)
        array = t.numpy()
        # As a library does that ignores the read-only flag.
        ctypes.memset(array.ctypes.data, 0, 8)
        assert (array[0], t.numpy()[0], t[0].item()) == (0, value, value)
