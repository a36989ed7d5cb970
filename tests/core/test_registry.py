"""Tests that are generated from the op registry: every op is tried on its own samples."""

import itertools

import numpy as np
import pytest

import eagerly as eg
from eagerly._extend.user_ops import _UserOp
from eagerly._runtime.scope import scoped
from eagerly_core import dtypes
from eagerly_core.ops import registry
from eagerly_core.runtime import Host, Runtime
from eagerly_core.specs import compatible, spec_of

# Other test files register ops of their own as they are collected.
OPS = [op for op in registry.all_ops() if not isinstance(op, _UserOp)]
SAMPLED = [op for op in OPS if op.samples()]


def mapped(function, value):
    if isinstance(value, list):
        return [mapped(function, each) for each in value]
    return function(value) if isinstance(value, np.ndarray | np.generic) else value


def run(op, inputs, attrs):
    results = getattr(eg.raw_ops, op.name)(*inputs, **attrs)
    return [results] if op.signature.has_one_output else results


class Spy:
    """Sees the flat inputs and the attrs with which an op reaches dispatch."""

    def record(self, op, inputs, attrs, outputs):
        self.inputs, self.attrs, self.outputs = inputs, attrs, outputs


def observed(op, inputs, attrs):
    spy = Spy()
    with eg.device("/job:localhost"), scoped(recorders=(spy,)):
        run(op, inputs, attrs)
    return spy


def test_every_pure_public_op_has_samples():
    def takes_only_data(op):
        """A sample cannot hold a variable or a function."""
        kinds = [attr.kind for attr in op.signature.attrs.values()]
        return "func" not in kinds and not any(arg.dtype is dtypes.resource for arg in op.signature.inputs)

    pure = [op for op in OPS if not op.stateful and not op.name.startswith("_") and takes_only_data(op)]
    assert [op for op in pure if op not in SAMPLED] == []


@pytest.mark.parametrize("op", SAMPLED, ids=str)
def test_samples_give_the_expected_values_in_the_promised_dtype_and_shape(op, device):
    for sample in op.samples():
        results = run(op, [mapped(eg.asarray, each) for each in sample.inputs], sample.attrs)
        expected = sample.expect(*sample.inputs) if callable(sample.expect) else sample.expect
        for result, wanted in zip(results, [expected] if op.signature.has_one_output else expected, strict=True):
            promised, found = result.shape, result.numpy()
            assert str(result.device) == device
            assert found.dtype == result.dtype
            assert compatible(promised, found.shape)
            assert found.shape == np.shape(wanted)
            if found.dtype in dtypes.INEXACT:
                tolerance = 1e-7 if found.real.dtype == np.float64 else 1e-4
                np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance / 100)
            else:
                np.testing.assert_array_equal(found, wanted)


def vaguer(spec):
    """The spec itself, and less and less of it."""
    blank = spec._replace(value=None)
    sizes = [blank._replace(shape=(None,) * n + spec.shape[n:]) for n in {min(1, spec.rank), spec.rank}]
    return [spec, blank, *sizes, blank._replace(shape=None)]


def assert_inferred_rightly(op, call, specs):
    inferred = op.resolve(tuple(specs), call.attrs).outputs
    for promised, output in zip(inferred, call.outputs, strict=True):
        assert promised.dtype == output.spec.dtype, specs
        assert compatible(promised.shape, output.spec.shape), specs


@pytest.mark.parametrize("op", SAMPLED, ids=str)
def test_shape_rule_holds_when_values_sizes_and_ranks_are_unknown(op):
    for sample in op.samples():
        call = observed(op, sample.inputs, sample.attrs)
        choices = [vaguer(value.spec) for value in call.inputs]
        for specs in itertools.islice(itertools.product(*choices), 0, None, max(1, 5 ** len(choices) // 130) | 1):
            assert_inferred_rightly(op, call, specs)
        assert_inferred_rightly(op, call, [each[-1] for each in choices])


def variations(op, sample):
    """The sample with its floats in every dtype that the op allows for T, and with an empty first axis."""
    allowed = getattr(op.signature.attrs.get("T"), "allowed", None) or ()
    for dtype in sorted(set(allowed) - {dtypes.string}, key=str):

        def convert(x, dtype=dtype):
            return (x if dtype in dtypes.INEXACT else abs(x) + 1).astype(dtype) if x.dtype == np.float64 else x

        yield [mapped(convert, each) for each in sample.inputs]
    yield [mapped(lambda x: x[:0] if x.ndim else x, each) for each in sample.inputs]


@pytest.mark.parametrize("op", SAMPLED, ids=str)
def test_kernel_keeps_the_rules_promise_for_every_dtype_and_for_empty_inputs(op):
    for sample in op.samples():
        for inputs in variations(op, sample):
            try:
                call = observed(op, inputs, sample.attrs)
            except eg.errors.InvalidArgumentError as error:
                # A refusal is fine, as long as it is the op's own and not an error that NumPy happened to raise.
                assert error.__cause__ is None, error
            else:
                assert_inferred_rightly(op, call, [value.spec for value in call.inputs])


@pytest.mark.parametrize("op", [op for op in SAMPLED if "out" in op.kernel_keywords], ids=str)
def test_kernel_gives_the_same_result_into_a_buffer(op):
    for sample in op.samples():
        call = observed(op, sample.inputs, sample.attrs)
        arrays, expected = [value.data for value in call.inputs], np.asarray(call.outputs[0].data)
        attrs = op.resolve(tuple(map(spec_of, arrays)), call.attrs).attrs
        found = op.bind(attrs, Runtime(Host(), "task"))(*arrays, out=np.full_like(expected, 7))
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("op", [op for op in SAMPLED if op.shortcut_rule], ids=str)
def test_shortcut_gives_exactly_what_the_kernel_does(op):
    taken = 0
    for sample in op.samples():
        for inputs in [sample.inputs, *variations(op, sample)]:
            try:
                call = observed(op, inputs, sample.attrs)
            except eg.errors.InvalidArgumentError as error:
                assert error.__cause__ is None, error
                continue
            arrays, expected = [value.data for value in call.inputs], np.asarray(call.outputs[0].data)
            specs = op.specs_of(arrays, attrs := op.resolve(tuple(map(spec_of, arrays)), call.attrs).attrs)
            if shortcut := op.shortcut_rule(specs, spec_of(expected), attrs):
                declared = zip(arrays, op.signature.inputs, strict=True)
                with np.errstate(all="ignore"):
                    found = shortcut(*[array for array, arg in declared if arg.name not in op.static])
                np.testing.assert_array_equal(found, expected, strict=True)
                taken += 1
    assert taken
