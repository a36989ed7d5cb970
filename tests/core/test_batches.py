"""A worker with several threads runs a large op in batches of its first axis, and gives what one thread does."""

import numpy as np
import pytest

import eagerly as eg
from eagerly._runtime import nests
from eagerly_core.built_in import BUILT_IN
from eagerly_core.ops.axes import spell_out
from eagerly_core.specs import total_bytes
from support import T0

BYTES = 5 << 20


@pytest.fixture(scope="module", autouse=True)
def worker():
    with eg.LocalCluster(workers=1, threads=2) as cluster, eg.connect(cluster):
        yield


def repeated(op, sample):
    """A sample's inputs with their batch repeated until they are large, and how often. None if they have no batch."""
    inputs = [np.int32(x) if type(x) is int else np.asarray(x) for x in sample.inputs]
    specs = op.specs_of(inputs, sample.attrs)
    call = op.resolve(specs, tuple(sample.attrs.items()))
    axes = spell_out(op.axes, specs, call.attrs, call.outputs)
    label = axes.outputs[0][:1]
    cut = [at for at, term in enumerate(axes.inputs) if set(label) & set(term)]
    terms = [*axes.outputs, *(axes.inputs[at] for at in cut)]
    if label in [(), (None,)] or any(term[:1] != label or label[0] in term[1:] for term in terms):
        return None
    times = BYTES // total_bytes([*call.outputs, *(specs[at] for at in cut if at not in axes.shapes)]) | 1
    for at in cut:
        x = inputs[at]
        inputs[at] = np.array([x[0] * times, *x[1:]], x.dtype) if at in axes.shapes else np.concatenate([x] * times)
    return inputs, times


def cases():
    for op in BUILT_IN:
        if op.axes and op.scratch and not (op.is_elementwise or op.stateful or op.signature.has_list_input):
            yield from (pytest.param(op, each, id=op.name) for each in op.samples()[:2] if has_batch(op, each))


def has_batch(op, sample):
    return all(np.asarray(x).dtype.kind in "biufc" for x in sample.inputs) and repeated(op, sample) is not None


@pytest.mark.parametrize(("op", "sample"), list(cases()))
def test_a_repeated_sample_gives_its_result_repeated(op, sample):
    function, (inputs, times) = getattr(eg.raw_ops, op.name), repeated(op, sample)
    expected = nests.flatten(function(*sample.inputs, **sample.attrs))
    with eg.device(T0):
        found = nests.flatten(function(*inputs, **sample.attrs))
    for large, small in zip(found, expected, strict=True):
        assert large.dtype == small.dtype
        np.testing.assert_allclose(large.numpy(), np.concatenate([small.numpy()] * times), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("traced", [False, True])
def test_rows_stay_in_their_places(traced):
    x = np.random.default_rng(0).normal(size=(1003, 30, 30))

    def program(x):
        diagonals = eg.einsum("iji->ij", eg.reshape(x, (-1,))[: 90**3].reshape(90, 90, 90))
        return [eg.sort(x), eg.cumulative_sum(x, axis=1), eg.argmax(x, axis=2), x @ x.mT, eg.std(x, axis=1), diagonals]

    found = (eg.function(program) if traced else program)(eg.asarray(x, device=T0))
    diagonals = np.einsum("iji->ij", x.ravel()[: 90**3].reshape(90, 90, 90))
    expected = [np.sort(x), x.cumsum(1), x.argmax(2), x @ x.mT, x.std(1), diagonals]
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each.numpy(), wanted, atol=1e-12)


def test_a_batch_that_overflows_is_rescued_alone():
    x = np.random.default_rng(0).normal(size=(4096, 256)).astype(np.float32)
    x[-1] *= 1e30
    exact = x.astype(np.float64)
    exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(eg.nn.layer_norm(eg.asarray(x, device=T0), epsilon=1e-5).numpy(), exact, atol=1e-5)


def test_an_error_in_one_batch_is_the_ops():
    labels = np.zeros(4096, np.int64)
    labels[-1] = 256
    with pytest.raises(eg.errors.InvalidArgumentError, match="label 256 is out of range"):
        eg.nn.cross_entropy(eg.zeros((4096, 256), dtype=eg.float32, device=T0), labels).numpy()


def test_a_filters_gradient_does_not_depend_on_which_thread_takes_which_part():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(37, 32, 32, 16)).astype(np.float32), rng.normal(size=(3, 3, 16, 8)).astype(np.float32)
    dy = rng.normal(size=(37, 30, 30, 8)).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (1, 2))
    with eg.device(T0):
        slope = eg.grad(lambda w: eg.sum(eg.nn.conv2d(eg.asarray(x), w, padding="valid") * dy))
        first, *others = (slope(eg.asarray(w)).numpy() for _ in range(4))
    np.testing.assert_allclose(first, np.einsum("nhwcij,nhwo->ijco", windows, dy, optimize=True), atol=1e-3)
    assert all((first == other).all() for other in others)
