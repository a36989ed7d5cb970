"""The ops that TensorFlow's optimiser writes give the results of the ordinary ops that they stand for."""

import numpy as np
import pytest

from eagerly import errors
from eagerly_core import dtypes
from eagerly_tensorflow.serving import fused
from fused_samples import SAMPLES, flat_inputs, run, single


@pytest.mark.parametrize("shapes_known", [True, False])
@pytest.mark.parametrize("name", sorted(fused.OPS))
def test_results_on_samples(name, shapes_known):
    assert SAMPLES[name]
    for sample in SAMPLES[name]:
        found = list(run(name, flat_inputs(sample), sample.attrs, shapes_known).values())
        expected = sample.expect if len(found) > 1 else [sample.expect]
        for result, wanted in zip(found, expected, strict=True):
            wanted = np.asarray(wanted(*sample.inputs) if callable(wanted) else wanted, result.dtype)
            np.testing.assert_allclose(result, wanted, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("name", sorted(fused.FUSED))
def test_16_bit_results_are_rounded_once(name, dtype):
    for sample in SAMPLES[name]:
        narrow = [x.astype(dtype) if x.dtype == np.float32 else x for x in flat_inputs(sample)]
        wide = [x.astype(np.float32) if x.dtype == dtype else x for x in narrow]
        found, expected = (next(iter(run(name, inputs, sample.attrs).values())) for inputs in (narrow, wide))
        np.testing.assert_array_equal(found, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("step", ["_LoadFile", "RandomShuffle", "MatMul", "Nothing"])
def test_only_elementwise_ops_can_be_steps(step):
    with pytest.raises(errors.UnimplementedError, match="cannot be part of a fused op"):
        run("_UnaryOpsComposition", [single(3)], {"op_names": (step,)})


def test_a_step_that_lacks_its_argument_is_refused():
    with pytest.raises(errors.InvalidArgumentError, match="no argument is left"):
        run("_FusedMatMul", [single(2, 2)] * 2, {"fused_ops": ("BiasAdd",)})
