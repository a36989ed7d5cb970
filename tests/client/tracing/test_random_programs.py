"""Random programs with random placement give NumPy's values and gradients, however they are run."""

import contextlib
import random

import numpy as np
import pytest

import eagerly as eg
from support import LOCAL, T0, T1, T2

PLACES = [T0, T1, T2, LOCAL, None, None]


class OnNumPy:
    sin, tanh, sum, reshape = np.sin, np.tanh, staticmethod(np.sum), staticmethod(np.reshape)
    device = staticmethod(contextlib.nullcontext)

    @staticmethod
    def cond(pred, if_true, if_false):
        return if_true() if pred else if_false()

    @staticmethod
    def while_loop(cond, body, variables):
        while cond(*variables):
            variables = body(*variables)
        return variables


# Each takes a namespace, two 3x3 tensors, and two functions that run nested programs.
STEPS = [
    lambda xp, a, b, *_: a + b,
    lambda xp, a, b, *_: xp.sin(a * b),
    lambda xp, a, b, *_: xp.tanh(a @ b.T),
    lambda xp, a, b, *_: a - xp.sum(b, axis=0) / 3,
    lambda xp, a, b, *_: xp.reshape(a * 1, (3, 3)),
    lambda xp, a, b, *_: xp.sin(a) + xp.sin(a) * b[1],
    lambda xp, a, b, one, other: xp.cond(xp.sum(a) > 0.123, lambda: one(a, b), lambda: other(b, a)),
    lambda xp, a, b, one, _: xp.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, xp.tanh(one(y, b))), (0, a))[1],
]
PLAIN_STEPS = STEPS[:-2]


def make_program(rng, length, depth):
    return [
        (
            rng.choice(STEPS if depth else PLAIN_STEPS),
            rng.choice(PLACES),
            (-rng.randint(1, 2), -rng.randint(1, 2 + at)),
            [make_program(rng, 2, depth - 1) for _ in range(2)] if depth else [],
        )
        for at in range(length)
    ]


def run(program, xp, *inputs):
    values = list(inputs)
    for step, place, (first, second), nested in program:
        inner = [lambda a, b, each=each: run(each, xp, a, b) for each in nested]
        with xp.device(place) if place else contextlib.nullcontext():
            values.append(step(xp, values[first], values[second], *inner))
    return values[-1]


def central_differences(f, arrays, step=1e-6):
    gradients = [np.zeros_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            sides = []
            for offset in (step, -2 * step):
                array[index] += offset
                sides.append(f(*arrays))
            array[index] += step
            gradient[index] = (sides[0] - sides[1]) / (2 * step)
    return gradients


@pytest.mark.parametrize("seed", range(25))
def test_eager_traced_and_reloaded_runs_agree_with_numpy(module_ctx, seed):
    rng = random.Random(seed)
    program = make_program(rng, rng.randint(3, 7), depth=2)
    arrays = list(np.random.default_rng(seed).standard_normal((2, 3, 3)))
    x = eg.asarray(arrays[0], device=rng.choice(PLACES))
    w = eg.Variable(arrays[1], device=rng.choice(PLACES))

    def loss(xp, x, w):
        return xp.sum(xp.sin(run(program, xp, x, w)))

    def value_and_gradients(f, x):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return [y, *(eg.zeros_like(x) if each is None else each for each in tape.gradient(y, [x, w]))]

    def model(x):
        return loss(eg, x, w.read())

    whole = eg.function(lambda x: value_and_gradients(model, x))
    reloaded = eg.graph.Function.parse(eg.function(model).graph(x).serialize())
    expected = [loss(OnNumPy, *arrays), *central_differences(lambda *both: loss(OnNumPy, *both), arrays)]
    for found in (
        value_and_gradients(model, x),
        whole(x),
        value_and_gradients(eg.function(model), x),
        value_and_gradients(lambda x: reloaded(x, w), x),
    ):
        for have, need in zip(found, expected, strict=True):
            np.testing.assert_allclose(have, need, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(25, 35))
def test_the_passes_change_no_bit_of_a_result(seed):
    class NoPasses:
        device_type = "CPU"
        disabled_passes = ("constant_folding", "simplification", "common_subexpressions", "pruning")

        def optimize(self, view):
            return view.graph

    def anywhere(program):
        return [(step, None, operands, list(map(anywhere, nested))) for step, _, operands, nested in program]

    program = anywhere(make_program(random.Random(seed), 8, depth=1))
    x, w = map(eg.asarray, np.random.default_rng(seed).standard_normal((2, 3, 3)))

    def traced_run():
        value, gradient = eg.function(eg.value_and_grad(lambda x: eg.sum(run(program, eg, w, x) * x)))(x)
        return value.item(), gradient.numpy().tolist()

    optimised = traced_run()
    eg.graph.register_optimizer(NoPasses())
    try:
        assert traced_run() == optimised
    finally:
        eg.graph.unregister_optimizer("CPU")
