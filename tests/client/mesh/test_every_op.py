"""Generated from the op registry: on random splits, every op gives one device's values and gradients."""

import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly._extend.user_ops import _UserOp
from eagerly._runtime import nests
from eagerly_core import dtypes
from eagerly_core.ops import registry
from meshes import assert_same, scatter

SAMPLED = [op for op in registry.all_ops() if op.samples() and not isinstance(op, _UserOp)]
TRIES = 2


def is_array(value):
    return isinstance(value, np.ndarray | np.generic)


def as_function(op, sample):
    """The op as a function of the sample's arrays. Static inputs stay constants."""
    pairs = list(zip(op.signature.inputs, sample.inputs, strict=True))
    arrays = [x for arg, given in pairs if arg.name not in op.static for x in nests.flatten(given) if is_array(x)]

    def function(*tensors):
        remaining = iter(tensors)
        inputs = [
            given if arg.name in op.static else nests.map_leaves(lambda x: next(remaining) if is_array(x) else x, given)
            for arg, given in pairs
        ]
        return nests.flatten(getattr(eg.raw_ops, op.name)(*inputs, **sample.attrs))

    return function, arrays


def with_gradients(function, differentiate):
    def run(*tensors):
        sources = [x for x in tensors if x.dtype in dtypes.INEXACT] if differentiate else []
        with eg.GradientTape() as tape:
            tape.watch(sources)
            outputs = function(*tensors)
            loss = sum(eg.sum(eg.sin(y)) for y in outputs if y.dtype in dtypes.INEXACT)
        gradients = tape.gradient(loss, sources) if sources and isinstance(loss, eg.Tensor) else []
        return [*outputs, *(each + 0 * x for each, x in zip(gradients, sources, strict=False) if each is not None)]

    return run


@pytest.mark.parametrize("op", SAMPLED, ids=str)
def test_an_op_on_random_splits_equals_one_device(op, mesh):
    rng = np.random.default_rng(zlib.crc32(op.name.encode()))
    # Their gradients raise, by design or for these samples.
    differentiate = op.gradient_rule and op.name not in ("PreventGradient", "Eig")
    for sample in op.samples():
        function, arrays = as_function(op, sample)
        run = with_gradients(function, differentiate)
        expected = [each.numpy() for each in run(*map(eg.asarray, arrays))]
        for attempt in range(TRIES):
            tensors = [scatter(mesh, array, rng) for array in arrays]
            with eg.device(mesh):
                found = (eg.function(run) if attempt == 1 else run)(*tensors)
            for result, wanted in zip(found, expected, strict=True):
                result.numpy()  # A trace leaves unknown the sizes that depend on data.
                assert_same(mesh, result, wanted)
