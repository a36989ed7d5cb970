"""Results and gradients at the edges: long sums, values near the ends of a dtype's range, and singular points."""

import math

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError

INF = math.inf
N = 3_000_000


def half(values):
    return eg.asarray(values, dtype=eg.float16)


def double(values):
    return eg.asarray(values, dtype=eg.float64)


def tenths(*shape):
    return eg.full(shape, 0.1, dtype=eg.float32)


def assert_near(found, expected):
    rtol = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2e-6, "complex64": 2e-6, "float64": 1e-13}[
        found.dtype.name
    ]
    np.testing.assert_allclose(found.numpy().astype(complex), np.broadcast_to(expected, found.shape), rtol)


RESULTS = {
    "float16 norm": (lambda: eg.linalg.vector_norm(half([600, 800])), 1000),
    "float32 norm": (lambda: eg.linalg.vector_norm(eg.asarray([3e20, 4e20])), 5e20),
    "tiny norm": (lambda: eg.linalg.vector_norm(eg.asarray([3e-30, 4e-30])), 5e-30),
    "float64 norm": (lambda: eg.linalg.vector_norm(double([3e200, 4e200])), 5e200),
    "complex norm": (lambda: eg.linalg.vector_norm(eg.asarray([3e20j, 4e20])), 5e20),
    "infinite norm": (lambda: eg.linalg.vector_norm(eg.asarray([INF, 1])), INF),
    "high order": (lambda: eg.linalg.vector_norm(double([10, 20]), ord=1000), 20),
    "float16 std": (lambda: eg.std(half([500, -500])), 500),
    "widest std": (lambda: eg.std(eg.asarray([3e38, -3e38, -3e38])), 2e38 * 2**0.5),
    "float64 std": (lambda: eg.std(double([1e200, -1e200])), 1e200),
    "small spread": (lambda: eg.var(eg.asarray([1e7, 1e7 + 1])), 0.25),
    "no spread": (lambda: eg.var(tenths(100_000, 2), axis=0), 0),
    "layer_norm": (lambda: eg.nn.layer_norm(eg.asarray([3e30, -1e30])), [1, -1]),
    "mean of columns": (lambda: eg.mean(tenths(N, 2), axis=0), 0.1),
    "sum of a slice": (lambda: eg.sum(tenths(N // 3, 3)[:, :2]), N / 15),
    "sum of many short axes": (lambda: eg.sum(tenths(30, 30, 30, 30, 2), axis=(0, 1, 2, 3)), 81_000),
    "huge mean": (lambda: eg.mean(eg.asarray([3e38, 3e38])), 3e38),
    "huge float64 mean": (lambda: eg.mean(double([1e308, 1e308])), 1e308),
    "cumulative_sum": (lambda: eg.cumulative_sum(tenths(N))[-1], 300_000),
    "prod": (lambda: eg.prod(eg.asarray([2.0**-100] * 20 + [2.0**100] * 20)), 1),
    "matrix times vector": (lambda: eg.ones(N // 3) @ tenths(N // 3, 2), 100_000),
    "terms that cancel": (lambda: eg.asarray([[2.0, -3.0]]) @ eg.asarray([[3e38], [1e38]]), 3e38),
    "einsum": (lambda: eg.einsum("ij->j", tenths(N // 3, 2)), 100_000),
    "vecdot": (lambda: eg.vecdot(*[eg.full(2**16, 2**-14, dtype=eg.float16)] * 2), 2**-12),
    "cross": (lambda: eg.linalg.cross(half([300, 300, 0]), half([299, 300, 0])), [0, 0, 300]),
    "tiny loss": (lambda: eg.nn.cross_entropy(eg.asarray([[30.0, 0.0]]), [0]), math.exp(-30)),
    "masked class": (lambda: eg.raw_ops.SoftmaxCrossEntropyWithLogits([[0, 0, -INF]], [[1.0, 0, 0]])[0], math.log(2)),
    "AddN": (lambda: eg.raw_ops.AddN([eg.ones(2, dtype=eg.bfloat16)] * 1024), 1024),
    "scatter_add": (
        lambda: (
            eg.Variable(eg.zeros((1, 2), dtype=eg.bfloat16))
            .scatter_add([0] * 1024, eg.ones((1024, 2), dtype=eg.bfloat16))
            .read()
        ),
        1024,
    ),
    "ifft": (lambda: eg.fft.ifft(eg.asarray([3e38 + 0j, 3e38])), [3e38, 0]),
    "linspace": (lambda: eg.linspace(-1e308, 1e308, 3, dtype=eg.float64), [-1e308, 0, 1e308]),
    "float attr": (lambda: eg.raw_ops.LeakyRelu(double(-1), alpha=0.1), -0.1),
    "default float attr": (lambda: eg.raw_ops.LeakyRelu(double(-1)), -0.2),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_that_fits_its_dtype_is_given(name, device):
    compute, expected = RESULTS[name]
    assert_near(compute(), expected)


@pytest.mark.parametrize("name", ["float32 norm", "mean of columns", "huge mean", "terms that cancel", "float attr"])
def test_tracing_gives_the_same_results(name, device):
    compute, expected = RESULTS[name]
    assert_near(eg.function(compute)(), expected)


def test_the_shortcuts_of_traced_functions_are_as_careful(device):
    x = eg.asarray([[3e38, 3e38], [1e38, 3e38]])
    assert_near(eg.function(eg.mean)(x), 2.5e38)
    assert_near(eg.function(lambda x: eg.asarray([[2.0, -3.0]]) @ x)(x), [[3e38, -3e38]])
    assert_near(eg.function(lambda x: eg.sum(x, axis=0))(tenths(100_000, 2)), 10_000)


def first(count):
    return eg.zeros(count, dtype=eg.int64)


def mixed_derivative(y):
    return eg.grad(lambda x: x**y)(eg.asarray(4.0))


def written_twice(values):
    x = eg.zeros(2)
    x[eg.asarray([1, 1])] = values
    return x


def added_in_a_loop(x):
    return eg.function(lambda x: eg.while_loop(lambda i, y: i < 512, lambda i, y: (i + 1, y + x), (0, x * 0))[1])(x)


GRADIENTS = {
    "while_loop": (added_in_a_loop, np.ones(1, eg.bfloat16), 512),
    "float64 cumulative_prod": (eg.cumulative_prod, np.array([1e-200, 1e-200, 3]), [1, 4e-200, 0]),
    "overwritten": (written_twice, np.ones(2, "f"), [0, 1]),
    "overwritten row": (lambda x: eg.raw_ops.TensorScatterUpdate(eg.zeros(2), [[1], [1]], x), np.ones(2, "f"), [0, 1]),
    "take": (lambda x: eg.take(x, first(1024)), np.ones(2, eg.bfloat16), [1024, 0]),
    "long take": (lambda x: eg.take(x, first(N // 3)) * 0.1, np.ones(2, "f"), [100_000, 0]),
    "index": (lambda x: x[first(1024), first(1024)], np.ones((1, 1), eg.bfloat16), 1024),
    "rare rows": (lambda x: x[:, first(1024)], np.ones((1, 2048), eg.bfloat16), [[1024] + [0] * 2047]),
    "many uses": (lambda x: eg.stack([x] * 512), np.ones(2, eg.bfloat16), 512),
    "broadcast": (lambda x: x * tenths(N // 3, 2), np.ones(2, "f"), 100_000),
    "scaled mean": (lambda x: eg.mean(x) * 30_000, np.zeros(N, np.float16), 0.01),
    "many ties": (lambda x: eg.max(x) * 1024, np.zeros(2**17, np.float16), 2**-7),
    "pow by both": (mixed_derivative, np.float32(0), 0.25),
    "pow at zero": (eg.grad(eg.grad(lambda x: x**2 + x**1 + x**0)), np.float32(0), 0),
    "logaddexp far out": (lambda x: eg.logaddexp(x[0], x[1]), np.float32([-1e10, -1e10]), 0.5),
    "logaddexp at inf": (lambda x: eg.logaddexp(x[0], x[1]), np.float32([INF, 1]), [1, 0]),
    "logaddexp at -inf": (lambda x: eg.logaddexp(x[0], x[1]), np.float32([-INF, -INF]), 0.5),
    "logaddexp twice": (eg.grad(lambda x: eg.logaddexp(x, 1.0)), np.float32(1), 0.25),
    "hypot at inf": (lambda x: eg.hypot(x[0], x[1]), np.float32([-INF, 1]), [-1, 0]),
    "atan2": (lambda x: eg.atan2(x[0], x[1]), np.float32([3e20, 4e20]), [1.6e-21, -1.2e-21]),
    "prod": (eg.prod, np.float32([1e-25, 1e-25, 3]), [3e-25, 3e-25, 0]),
    "float64 prod": (eg.prod, np.array([[1e-200, 1e-200], [3, 1]]), [[3e-200, 3e-200], [0, 0]]),
    "prod twice at zeros": (lambda x: eg.grad(eg.prod)(x)[0], np.float32([0, 0, 3]), [0, 3, 0]),
    "cumulative_prod": (lambda x: eg.cumulative_prod(x)[-1], np.float32([1e-25, 1e-25, 3]), [3e-25, 3e-25, 0]),
    "norm": (eg.linalg.vector_norm, np.float32([3e-30, 4e-30]), [0.6, 0.8]),
    "variance twice at zero": (lambda x: eg.grad(eg.var)(x)[0], np.zeros(2), [0.5, -0.5]),
    "tiny loss": (lambda x: eg.nn.cross_entropy(x, [0]), np.float32([[30, 0]]), [[-math.exp(-30), math.exp(-30)]]),
    "singular det": (eg.linalg.det, np.float32([[1, 2], [2, 4]]), [[4, -2], [-2, 1]]),
    "tiny det": (eg.linalg.det, np.diag([1e-200, 1e-200, 3]), np.diag([3e-200, 3e-200, 0])),
    "det twice": (lambda x: eg.grad(eg.linalg.det)(x)[0, 0], np.zeros((2, 2)), [[0, 0], [0, 1]]),
    "repeated eigenvalues alone": (lambda x: eg.linalg.eigvalsh(x) ** 2, np.eye(2), 2 * np.eye(2)),
    "a distinct eigenvector": (
        lambda x: eg.prod(eg.linalg.eigh(x).eigenvectors[1:, -1]),
        np.diag([1.0, 1, 3]),
        [[0, 0, 0], [0, 0, 0], [0, 0.5, 0]],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_at_the_edges(name, device):
    function, x, expected = GRADIENTS[name]
    for gradient in (eg.grad(function), eg.function(eg.grad(function))):
        assert_near(gradient(eg.asarray(x)), expected)


@pytest.mark.parametrize("rank", [6, 5, 4])
def test_the_gradient_of_det_is_the_cofactors_at_any_rank(rank, device):
    rng = np.random.default_rng(rank)
    x = rng.normal(size=(20, 6, rank)) @ rng.normal(size=(20, rank, 6))
    expected = np.empty_like(x)
    for row, column in np.ndindex(6, 6):
        expected[:, row, column] = (-1) ** (row + column) * np.linalg.det(np.delete(np.delete(x, row, 1), column, 2))
    np.testing.assert_allclose(eg.grad(eg.linalg.det)(eg.asarray(x)), expected, atol=1e-9)


def through_eigh(x):
    w, v = eg.linalg.eigh(x)
    return (v * w) @ v.T


def through_svd(x):
    u, s, vh = eg.linalg.svd(x, full_matrices=False)
    return (u * s) @ vh


TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3))).Q
REPEATED, HERMITIAN = TURN @ np.diag([1, 1, 3]) @ TURN.T, np.array([[1, 2j], [-2j, 3]])


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (through_eigh, np.eye(3), "where its values repeat"),
        (through_eigh, np.zeros((2, 2)), "where its values repeat"),
        (through_eigh, REPEATED, "where its values repeat"),
        (through_eigh, REPEATED.astype("f"), "where its values repeat"),
        (through_svd, REPEATED, "where its values repeat"),
        (lambda x: eg.abs(eg.linalg.eig(x).eigenvectors), np.eye(2), "where its values repeat"),
        (through_svd, np.outer([1, 2, 4], [0.3, 0.7]), "singular value of zero"),
        (lambda x: eg.linalg.svd(x).U[0, -1], np.arange(8.0).reshape(4, 2), "extra vectors"),
        (lambda x: eg.real(eg.linalg.eigh(x).eigenvectors * 1j), HERMITIAN, "phase"),
        (lambda x: eg.real(eg.linalg.svd(x).U * 1j), HERMITIAN, "phase"),
        (lambda x: eg.real(eg.linalg.eig(x).eigenvectors), np.array([[1.0, -2], [3, 1]]), "phase"),
        (lambda x: eg.linalg.qr(x).Q, np.outer([1, 2, 3], [0.1, 0.7]), "a column is a combination"),
        (lambda x: eg.linalg.slogdet(x).logabsdet, np.ones((2, 2)), "Singular matrix"),
    ],
)
def test_a_gradient_that_cannot_be_found_is_an_error(function, x, message, device):
    for gradient in (eg.grad(function), eg.function(eg.grad(function))):
        with pytest.raises(InvalidArgumentError, match=message):
            gradient(eg.asarray(x)).numpy()


def test_a_singular_square_matrix_has_a_gradient_through_its_svd(device):
    np.testing.assert_allclose(eg.grad(through_svd)(double([[1, 2], [2, 4]])), np.ones((2, 2)))


def test_a_pair_is_not_added_up_for_want_of_has_aux():
    with pytest.raises(InvalidArgumentError, match="has_aux=True"):
        eg.value_and_grad(lambda x: (x * x, x))(3.0)


def test_max_pooling_of_volumes_gives_a_tie_one_gradient_and_each_gradient_op_its_transpose(device):
    window = {"ksize": (1, 2, 2, 2, 1), "strides": (1, 1, 1, 1, 1), "padding": "VALID"}
    x, rng = eg.zeros((1, 3, 3, 3, 1)), np.random.default_rng(0)
    y = eg.raw_ops.MaxPool3D(x, **window)
    assert eg.sum(eg.grad(lambda x: eg.raw_ops.MaxPool3D(x, **window))(x)).item() == y.size
    for op, like in [(eg.raw_ops.MaxPool3DGrad, y), (eg.raw_ops.MaxPool3DGradGrad, x)]:
        given = eg.asarray(rng.normal(size=like.shape), dtype=eg.float32)
        eg.check_gradients(
            lambda given, op=op: op(*[eg.astype(each, given.dtype) for each in (x, y)], given, **window), [given]
        )


@pytest.mark.parametrize(
    "label", [np.int8(-1), np.uint8(255), np.int32(3), np.int64(2**32), np.uint64(2**63)], ids=repr
)
def test_a_label_out_of_range_fails_the_loss_and_its_gradient(label, device):
    def loss(x):
        return eg.mean(eg.nn.cross_entropy(x, eg.asarray(np.full((1, 1), label))))

    for compute in (loss, eg.grad(loss), eg.function(loss), eg.function(eg.grad(loss))):
        with pytest.raises(InvalidArgumentError, match="out of range"):
            compute(eg.zeros((1, 1, 3))).numpy()
