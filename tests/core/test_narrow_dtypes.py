"""Generated from the op registry: each op and its gradient in a narrow dtype, against float64 on the same inputs.

The inputs are the op's samples, scaled to the ends of the dtype's range or stretched to a great length. Wherever the
float64 answer fits the dtype, the op must give it, as nearly as a few roundings of its inputs and result allow.
"""

import itertools

import ml_dtypes
import numpy as np
import pytest

import eagerly as eg
from eagerly._extend.user_ops import _UserOp
from eagerly._runtime import nests
from eagerly_core import dtypes
from eagerly_core.ops import registry
from eagerly_core.ops.samples import floats

NARROW = [dtypes.float16, dtypes.bfloat16, dtypes.float32]
LENGTH = 20_000
# Roundings allowed, for each dtype. Sixteen-bit ops compute in float32, and so round only once.
ROUNDINGS = {dtypes.float16: 2, dtypes.bfloat16: 2, dtypes.float32: 32}


def raw(op, sample):
    return lambda *inputs: getattr(eg.raw_ops, op.name)(*inputs, **sample.attrs), list(sample.inputs)


CASES = {
    op.name: [raw(op, sample) for sample in op.samples()]
    for op in registry.all_ops()
    if op.samples() and not isinstance(op, _UserOp) and not op.stateful
    # The result of NextAfter is meant to depend on the dtype, and a fused op rounds after each op that it stands for.
    if op.name != "NextAfter" and "fused_ops" not in op.signature.attrs
}
# Functions that are made of several ops, where a step may not fit though the result does.
CASES |= {
    name: [(function, [floats(4, 3)])]
    for name, function in {
        "var": lambda x: eg.var(x, axis=0),
        "std": lambda x: eg.std(x, axis=0, correction=1),
        "median": lambda x: eg.median(x, axis=0),
        "vector_norm": lambda x: eg.linalg.vector_norm(x, axis=0),
        "3-norm": lambda x: eg.linalg.vector_norm(x, axis=0, ord=3),
        "negative norm": lambda x: eg.linalg.vector_norm(x, axis=0, ord=-2),
        "matrix_norm": eg.linalg.matrix_norm,
        "vecdot": lambda x: eg.vecdot(x, x, axis=0),
        "layer_norm": lambda x: eg.nn.layer_norm(x, axis=0),
        "batch_norm": eg.nn.batch_norm,
        "softmax": lambda x: eg.nn.softmax(x, axis=0),
        "gelu": eg.nn.gelu,
        "approximate gelu": lambda x: eg.nn.gelu(x, approximate=True),
        "take": lambda x: eg.take(x, eg.zeros(x.shape[0], dtype=eg.int64), axis=0),
    }.items()
}
# These pass through a number near 1, so they resolve no more than float32 does beside 1.
SATURATING = {
    "result": {"LogSoftmax", "SoftmaxCrossEntropyWithLogits"},
    "gradient": {"Tanh", "Sigmoid", "Elu", "Selu", "softmax", *(name for name in CASES if "Softmax" in name)},
}


def is_array(x):
    return isinstance(x, np.ndarray | np.generic)


def is_float(x):
    return is_array(x) and x.dtype in dtypes.FLOAT


def with_floats(change, inputs):
    return nests.map_leaves(lambda x: change(x) if is_float(x) else x, inputs)


def evaluate(function, inputs, dtype, jitter=lambda x: x):
    """The floating-point results and the gradients of their weighted sum, as two lists of float64 arrays."""
    inputs = with_floats(lambda x: eg.asarray(np.asarray(jitter(x), dtype)), inputs)
    sources = [x for x in nests.flatten(inputs) if isinstance(x, eg.Tensor)]
    with eg.GradientTape() as tape:
        tape.watch(sources)
        results = [y for y in nests.flatten(function(*inputs)) if y.dtype in dtypes.FLOAT]
    # Every dtype holds these weights exactly. Added in order, they round the same way again and again.
    weights = [np.asarray(jitter(np.resize([0.8515625, 0.3515625, 0.6015625], y.shape)), y.dtype) for y in results]
    try:
        gradients = tape.gradient(results, sources, weights) if results else []
    except eg.errors.NotFoundError:
        gradients = []
    return [[np.asarray(x).astype(float) for x in each if x is not None] for each in (results, gradients)]


def check(name, function, inputs, dtype):
    limits, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    eps, tiny, largest = float(limits.eps), float(limits.tiny), float(limits.max)
    inputs = with_floats(lambda x: np.asarray(x, dtype).astype(float), inputs)
    try:
        exact, found = evaluate(function, inputs, float), evaluate(function, inputs, dtype)
    except (eg.errors.InvalidArgumentError, eg.errors.UnimplementedError):
        return  # The op does not take this dtype or these sizes.

    def jitter(x):
        return x * (1 + eps * rng.normal(size=x.shape))

    nearby = None
    for which, what in enumerate(["result", "gradient"]):
        for position, (given, wanted) in enumerate(zip(found[which], exact[which], strict=True)):
            # The weights are below 1, and it is the unweighted slope that must fit.
            fits = abs(wanted) < largest * (0.3 if which else 1 - 4 * eps)
            floor = 2**-22 if name in SATURATING[what] else tiny
            allowed = ROUNDINGS[dtype] * eps * abs(wanted) + floor
            if (fits & ~(abs(given - wanted) <= allowed)).any():
                # Terms may cancel. Then the error is measured against what rounding the inputs does to the answer.
                nearby = nearby or [evaluate(function, inputs, float, jitter) for _ in range(6)]
                allowed = allowed + 8 * np.fmax.reduce([abs(each[which][position] - wanted) for each in nearby])
            wrong = fits & ~(abs(given - wanted) <= allowed)
            shown = [np.ravel(x)[:6] for x in nests.flatten(inputs) if is_float(x)]
            assert not wrong.any(), (
                f"{what} {position} in {dtype}: {given[wrong][:3]}, not {wanted[wrong][:3]}, {shown}"
            )
        if not all((abs(each) < largest).all() for each in exact[0]):
            break  # An infinite result has no gradient.


def scaled(inputs, dtype):
    """All inputs, and then each alone, with sizes whose squares or sums leave the range of the dtype."""
    limits, count = ml_dtypes.finfo(dtype), sum(map(is_float, nests.flatten(inputs)))
    largest, tiny = float(limits.max), float(limits.tiny)
    for size in (12, largest**0.4, largest**0.6, 0.9 * largest, tiny**0.6, tiny * 64):
        for chosen in [range(count), *([[0], [1]] if count > 1 else [])]:
            places = itertools.count()

            def scale(x, size=size, chosen=chosen, places=places):
                return x.astype(float) / (abs(x).max(initial=0) or 1) * size if next(places) in chosen else x

            yield with_floats(scale, inputs)


def stretched(function, inputs):
    """For each size that the inputs' axes have, the inputs with those axes repeated, and floats all near 0.1."""

    def stretch(size, times):
        def repeat(x):
            return np.tile(x, [times if each == size else 1 for each in x.shape]) if is_array(x) and x.ndim else x

        return with_floats(lambda x: 0.1 + abs(x) / 64, nests.map_leaves(repeat, inputs))

    def elements(size, times):
        given = stretch(size, times)
        return sum(np.size(x) for x in nests.flatten([given, list(map(np.asarray, nests.flatten(function(*given))))]))

    for size in sorted({size for x in nests.flatten(inputs) if is_array(x) for size in x.shape} - {0, 1}):
        try:
            first, second, third = (elements(size, times) for times in (2, 3, 4))
        except eg.errors.InvalidArgumentError:
            continue
        # Only where the work grows in step with the length.
        if third - second == second - first:
            yield stretch(size, min(LENGTH // size, 8 * LENGTH // (third - second)))


def with_any_float(cases):
    return [case for case in cases if any(map(is_float, nests.flatten(case[1])))]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name, cases in CASES.items() if with_any_float(cases)])
def test_extreme_values(name):
    for (function, inputs), dtype in itertools.product(with_any_float(CASES[name])[:3], NARROW):
        for given in scaled(inputs, dtype):
            check(name, function, given, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name, cases in CASES.items() if with_any_float(cases)])
def test_extreme_sizes(name):
    for function, inputs in with_any_float(CASES[name])[:3]:
        for given, dtype in itertools.product(stretched(function, inputs), NARROW):
            check(name, function, given, dtype)
