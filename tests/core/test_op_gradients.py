"""Generated from the op registry: the gradient of every op is checked on the op's own samples."""

import numpy as np
import pytest

import eagerly as eg
from eagerly._runtime import nests
from eagerly_core import dtypes
from eagerly_core.ops import registry


def is_inexact(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype in dtypes.INEXACT


def as_function(op, sample):
    """The op as a function of the sample's floating-point arrays, and those arrays."""
    # A tuple in a sample is a constant, such as a shape.
    arrays = [x for each in sample.inputs for x in (each if isinstance(each, list) else [each]) if is_inexact(x)]

    def function(*tensors):
        given = iter(tensors)
        inputs = nests.map_leaves(lambda x: next(given) if is_inexact(x) else x, sample.inputs)
        return getattr(eg.raw_ops, op.name)(*inputs, **sample.attrs)

    return function, arrays


def cases(op):
    for sample in op.samples():
        function, arrays = as_function(op, sample)
        if not arrays or any(array.real.dtype != np.float64 for array in arrays):
            continue
        if any(result.dtype in dtypes.INEXACT for result in nests.flatten(function(*arrays))):
            yield function, arrays, sample.attrs


# The rule of PreventGradient is to raise.
WITH_GRADIENT = [op for op in registry.all_ops() if op.gradient_rule and op.samples() and op.name != "PreventGradient"]
# Their formulas differ for tall and wide matrices, so they refuse one of unknown size.
NEED_KNOWN_SIZES = {"Qr", "Svd"}
# They work in float32 whatever they are given, which is too rough for differences. test_nn.py checks them by matrices.
ONLY_FLOAT32 = {"ResizeBilinear", "ResizeBilinearGrad"}


@pytest.mark.parametrize("op", [op for op in WITH_GRADIENT if op.name not in ONLY_FLOAT32], ids=str)
def test_gradients_match_finite_differences_to_second_order(op):
    checked = [eg.check_gradients(function, arrays, order=2) for function, arrays, _ in cases(op)]
    assert checked, "no sample has float64 inputs and a floating-point result"


@pytest.mark.parametrize("op", [op for op in registry.all_ops() if op.differentiable and op.samples()], ids=str)
def test_an_op_from_floats_to_floats_has_a_gradient_or_says_that_it_has_none(op):
    assert op.gradient_rule is not None or not list(cases(op))


@pytest.mark.parametrize("op", WITH_GRADIENT, ids=str)
def test_gradients_are_the_same_in_float32_traced_and_with_unknown_sizes(op):
    for function, arrays, attrs in cases(op):

        def squared(*tensors, function=function):
            return sum(eg.sum(y * y) for y in nests.flatten(function(*tensors)) if y.dtype in dtypes.INEXACT)

        gradient = eg.grad(squared, range(len(arrays)))
        expected = gradient(*arrays)
        unknown = [eg.TensorSpec((None,) * array.ndim, array.dtype) for array in arrays]
        signature = None if op.name in NEED_KNOWN_SIZES else unknown
        for found, wanted in zip(eg.function(gradient, input_signature=signature)(*arrays), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12, strict=True)
        fixes_precision = "Tout" in attrs or any(arg.dtype in dtypes.INEXACT for arg in op.signature.inputs)
        if all(array.dtype == np.float64 for array in arrays) and not fixes_precision:
            for found, wanted in zip(gradient(*(array.astype(np.float32) for array in arrays)), expected, strict=True):
                assert found.dtype == np.float32
                np.testing.assert_allclose(found, wanted, rtol=1e-2, atol=1e-3)
