"""eg.nn against plain NumPy definitions and finite differences."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly.errors import InvalidArgumentError
from support import T1


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def layer_norm(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


DEFINITIONS = {
    "relu": (eg.nn.relu, lambda x: np.where(x > 0, x, 0)),
    "sigmoid": (eg.nn.sigmoid, lambda x: np.exp(x) / (1 + np.exp(x))),
    "gelu": (eg.nn.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    "tanh gelu": (
        lambda x: eg.nn.gelu(x, approximate=True),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    ),
    "softmax": (eg.nn.softmax, softmax),
    "softmax by column": (lambda x: eg.nn.softmax(x, axis=0), lambda x: softmax(x, 0)),
    "log_softmax": (lambda x: eg.nn.log_softmax(x, axis=-2), lambda x: np.log(softmax(x, -2))),
    "layer_norm": (lambda x: eg.nn.layer_norm(x, 2.0, 1.0), lambda x: 2 * layer_norm(x) + 1),
    "layer_norm of planes": (lambda x: eg.nn.layer_norm(x, axis=(1, 2)), lambda x: layer_norm(x, (1, 2))),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_functions_match_their_definitions_and_keep_the_dtype(name, device):
    function, definition = DEFINITIONS[name]
    for dtype, tolerance in [(eg.float64, 1e-12), (eg.float32, 1e-5), (eg.float16, 1e-2), (eg.bfloat16, 5e-2)]:
        x = normal(2, 3, 4).astype(dtype)
        y = function(eg.asarray(x))
        assert (y.dtype, y.shape, str(y.device), y.numpy().dtype) == (dtype, x.shape, device, dtype)
        np.testing.assert_allclose(y.numpy().astype(float), definition(x.astype(float)), tolerance, tolerance)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_gradients_match_finite_differences(name):
    eg.check_gradients(lambda x: DEFINITIONS[name][0](x) * normal(2, 2, 3, seed=1), [normal(2, 2, 3)], order=2)


@pytest.mark.parametrize(("dtype", "highest"), [(np.float32, 9), (np.float64, 26)])
def test_the_error_functions_are_accurate_to_a_few_units_in_the_last_place(dtype, highest):
    x = np.concatenate([np.linspace(-7, highest, 40_000), np.geomspace(1e-30, 1, 500)]).astype(dtype)
    for op, exact in [(eg.raw_ops.Erf, math.erf), (eg.raw_ops.Erfc, math.erfc)]:
        np.testing.assert_allclose(op(x).numpy(), np.vectorize(exact)(x.astype(float)), rtol=6 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(eg.raw_ops.Erf(dtype([np.nan, np.inf, -np.inf])).numpy(), [np.nan, 1, -1])


def test_a_row_has_the_same_softmax_alone_and_among_many(device):
    rows = np.concatenate([1e3 * normal(60, 3), [[-np.inf, 0, 1], [np.nan, 0, 1], [np.inf, 0, 1], [-np.inf] * 3]])
    alone = [eg.nn.softmax(eg.asarray(row)).numpy() for row in rows]
    np.testing.assert_array_equal(eg.nn.softmax(eg.asarray(rows)).numpy(), alone, strict=True)


def test_huge_logits_do_not_overflow(device):
    logits = eg.asarray([[1e4, 0.0, -1e4], [-np.inf, 0.0, 0.0]])
    np.testing.assert_allclose(eg.nn.softmax(logits).numpy(), [[1, 0, 0], [0, 0.5, 0.5]])
    np.testing.assert_allclose(eg.nn.log_softmax(logits).numpy()[0], [0, -1e4, -2e4])
    np.testing.assert_allclose(eg.nn.cross_entropy(logits, [2, 1]).numpy(), [2e4, np.log(2)])
    np.testing.assert_allclose(eg.nn.sigmoid(logits).numpy()[0], [1, 0.5, 0])


@pytest.mark.parametrize("examples", [(), (0,), (5,), (2, 3), (100,)])
def test_cross_entropy_gives_one_loss_for_each_label(examples, device):
    logits, labels = normal(*examples, 4), np.random.default_rng(0).integers(4, size=examples, dtype=np.uint8)
    expected = -np.log((softmax(logits) * np.eye(4)[labels]).sum(-1))
    np.testing.assert_allclose(eg.nn.cross_entropy(eg.asarray(logits), labels).numpy(), expected, strict=True)


def test_cross_entropy_of_transposed_logits_has_the_right_gradient():
    eg.check_gradients(lambda x: eg.nn.cross_entropy(x.T, [2, 0]) ** 2, [normal(3, 2)], order=2)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(label, device):
    with pytest.raises(InvalidArgumentError, match=f"label {label} is out of range: valid labels are 0 to 2"):
        eg.nn.cross_entropy(eg.zeros((2, 3)), eg.asarray([0, label])).numpy()


def slide(x, size, stride, dilation, padding, fill):
    """Every window, as [batch, row, column, window row, window column, channel]."""
    spans = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
    if padding == "same":
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, s, k in zip(x.shape[1:3], stride, spans, strict=True)]
        sides = [(total // 2, total - total // 2) for total in totals]
    else:
        sides = [(n, n) for n in ((0, 0) if padding == "valid" else padding)]
    padded = np.pad(x, [(0, 0), *sides, (0, 0)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    return np.moveaxis(windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]], 3, -1)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def test_conv2d_matches_a_sum_over_windows_and_its_gradients_are_its_adjoints(device):
    @given(pairs(5, 8), pairs(1, 3), pairs(1, 3), pairs(1, 2), st.sampled_from(["valid", "same"]) | pairs(0, 2))
    def check(extent, size, stride, dilation, padding):
        def expected(x, w):
            return np.einsum("nhwijc,ijco->nhwo", slide(x, size, stride, dilation, padding, 0), w)

        x, w = normal(2, *extent, 3), normal(*size, 3, 2)
        inputs = [eg.asarray(x), eg.asarray(w)]
        with eg.GradientTape() as tape:
            tape.watch(inputs)
            y = eg.nn.conv2d(*inputs, stride, padding, dilation=dilation)
            loss = eg.sum(y * normal(*y.shape))
        assert y.shape == expected(x, w).shape
        np.testing.assert_allclose(y.numpy(), expected(x, w), atol=1e-12)
        dx, dw = (each.numpy() for each in tape.gradient(loss, inputs))
        u, v = normal(*x.shape, seed=1), normal(*w.shape, seed=1)
        assert np.vdot(dx, u) == pytest.approx(np.vdot(normal(*y.shape), expected(u, w)))
        assert np.vdot(dw, v) == pytest.approx(np.vdot(normal(*y.shape), expected(x, v)))

    check()


@pytest.mark.parametrize("groups", [2, 6])
def test_a_grouped_convolution_is_one_convolution_for_each_group(groups, device):
    x, w = normal(2, 5, 4, 6), normal(2, 3, 6 // groups, 12)
    windows = np.split(slide(x, (2, 3), (2, 2), (1, 1), "same", 0), groups, -1)
    expected = np.concatenate(
        [np.tensordot(*pair, 3) for pair in zip(windows, np.split(w, groups, -1), strict=True)], -1
    )
    np.testing.assert_allclose(eg.nn.conv2d(x, w, 2, "same", groups=groups).numpy(), expected, atol=1e-12)
    eg.check_gradients(lambda x, w: eg.nn.conv2d(x, w, 2, groups=groups) ** 2, [x[:1, :2], w[..., :6]], order=2)


@pytest.mark.parametrize("shape", [(40, 20, 20, 4), (2, 150, 150, 4), (0, 5, 5, 4)])
def test_conv2d_of_many_images_or_large_ones_or_none(shape):
    x, w = normal(*shape), normal(3, 3, 4, 2)
    windows = slide(x, (3, 3), (1, 1), (1, 1), "valid", 0)
    np.testing.assert_allclose(eg.nn.conv2d(x, w).numpy(), np.tensordot(windows, w, 3), atol=1e-10, strict=True)
    dw = eg.grad(lambda w: eg.sum(eg.nn.conv2d(x, w)))(eg.asarray(w))
    np.testing.assert_allclose(dw.numpy()[..., 1], windows.sum((0, 1, 2)), atol=1e-8)


@pytest.mark.parametrize(("pool", "reduce"), [(eg.nn.max_pool2d, np.nanmax), (eg.nn.avg_pool2d, np.nanmean)])
def test_pooling_matches_a_reduction_over_windows_that_leaves_out_padding(pool, reduce, device):
    @given(pairs(3, 7), pairs(1, 3), st.none() | pairs(1, 3), st.sampled_from(["valid", "same"]))
    def check(extent, size, stride, padding):
        x = normal(2, *extent, 2) - 5
        expected = reduce(slide(x, size, stride or size, (1, 1), padding, np.nan), (3, 4))
        y = pool(eg.asarray(x), size, stride, padding)
        assert y.shape == expected.shape
        np.testing.assert_allclose(y.numpy(), expected)

    check()


@pytest.mark.parametrize("pool", [eg.nn.max_pool2d, eg.nn.avg_pool2d])
def test_overlapping_windows_have_the_right_gradient(pool):
    eg.check_gradients(lambda x: pool(x, 3, 2, "same") ** 2, [normal(1, 4, 5, 1)], order=2)


def test_the_first_of_equal_maxima_gets_the_whole_gradient():
    dx = eg.grad(lambda x: eg.sum(eg.nn.max_pool2d(x)))(eg.ones((1, 2, 2, 1)))
    assert dx.numpy().ravel().tolist() == [1, 0, 0, 0]


def test_channels_first_gives_the_same_numbers():
    def gradient(x, w, layout, order):
        def network(x):
            steps = {"strides": np.array([1, 2, 1, 1])[order].tolist(), "padding": "SAME", "data_format": layout}
            window = np.array([1, 2, 3, 1])[order].tolist()
            y = eg.raw_ops.Conv2D(eg.permute_dims(x, order), w, **steps)
            y = eg.raw_ops.MaxPool(eg.raw_ops.DepthwiseConv2dNative(y, w, **steps), ksize=window, **steps)
            return eg.sum(eg.raw_ops.AvgPool(y, ksize=window, **steps) ** 2)

        return eg.grad(network)(eg.asarray(x)).numpy()

    x, w = normal(2, 19, 5, 2), normal(2, 3, 2, 2)
    np.testing.assert_allclose(gradient(x, w, "NCHW", [0, 3, 1, 2]), gradient(x, w, "NHWC", [0, 1, 2, 3]))


def test_dropout_zeroes_at_its_rate_and_keeps_the_mean(device):
    x = eg.ones(20_000)
    with eg.GradientTape() as tape:
        tape.watch(x)
        y = eg.nn.dropout(x, 0.2, seed=1)
    assert set(y.numpy()) == {0, 1.25}
    assert y.numpy().mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(tape.gradient(y, x).numpy(), y.numpy())
    np.testing.assert_array_equal(eg.nn.dropout(x, 0.2, seed=1).numpy(), y.numpy())
    assert (eg.nn.dropout(x).numpy() != eg.nn.dropout(x).numpy()).any()
    assert (eg.nn.dropout(x, training=False).numpy() == 1).all()


def test_a_network_traced_with_unknown_sizes_matches_the_eager_one(device):
    filters = eg.asarray(normal(3, 3, 2, 4))

    def step(images, labels):
        with eg.GradientTape() as tape:
            tape.watch([images, filters])
            x = eg.nn.max_pool2d(eg.nn.gelu(eg.nn.conv2d(images, filters, padding="same")))
            x = eg.nn.dropout(eg.nn.layer_norm(eg.nn.avg_pool2d(x, 2, 1, "same")), 0.25, seed=3)
            loss = eg.mean(eg.nn.cross_entropy(eg.nn.softmax(x, axis=1), labels))
        return [loss, *tape.gradient(loss, [images, filters])]

    specs = [eg.TensorSpec((None, None, None, 2), eg.float64), eg.TensorSpec((None, None, None), eg.int64)]
    traced = eg.function(step, input_signature=specs)
    for batch, side in [(1, 4), (3, 6)]:
        inputs = eg.asarray(normal(batch, side, 4, 2)), eg.ones((batch, side // 2, 2), dtype=eg.int64)
        for found, expected in zip(traced(*inputs), step(*inputs), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-12, strict=True)


def test_nothing_is_copied_to_or_from_the_client(ctx):
    x = eg.ones((2, 4, 4, 4), device=T1)
    with eg.transfer_guard("disallow"):
        results = [function(x) for function, _ in DEFINITIONS.values()]
        results += [eg.nn.dropout(x), eg.nn.dropout(x, seed=1), eg.nn.cross_entropy(x[0, 0], [0, 1, 2, 3])]
        results += [eg.nn.conv2d(x, x), eg.random.permutation(x, seed=1), eg.random.normal((2,), 1, 2, device=T1)]
    assert {str(each.device) for each in results} == {T1}


IMAGES, FILTERS = np.ones((1, 4, 4, 3), np.float32), np.ones((2, 2, 3, 1), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eg.nn.softmax([1, 2]), "softmax: needs real floats, not int64"),
        (lambda: eg.nn.softmax([1.0], axis=1), "valid axes are -1 to 0"),
        (lambda: eg.nn.cross_entropy([[1.0, 2.0]], [[0.0, 1.0]]), "needs integer labels"),
        (lambda: eg.nn.cross_entropy([[1.0, 2.0]], [0, 1]), r"labels the shape \[batch\]"),
        (lambda: eg.nn.cross_entropy(IMAGES, [0]), "one more axis for the classes"),
        (lambda: eg.nn.conv2d(IMAGES[0], FILTERS), "four axes"),
        (lambda: eg.nn.conv2d(IMAGES[..., :2], FILTERS), "takes 3 channels, but the images have 2"),
        (lambda: eg.nn.conv2d(IMAGES, FILTERS[:, :, :1]), "takes 1 channels, but the images have 3"),
        (lambda: eg.nn.conv2d(IMAGES, np.ones((1, 1, 1, 4), IMAGES.dtype), groups=3), "do not split into 3 groups"),
        (lambda: eg.nn.conv2d(IMAGES, FILTERS, groups=0), "groups must be"),
        (lambda: eg.nn.conv2d(IMAGES, FILTERS, padding="full"), "use 'valid' or 'same'"),
        (lambda: eg.nn.conv2d(IMAGES, FILTERS, stride=0), "at least 1"),
        (lambda: eg.nn.max_pool2d(IMAGES, 5), "does not fit"),
        (lambda: eg.nn.avg_pool2d(IMAGES, 10**6, padding="same"), "at most"),
        (lambda: eg.nn.dropout([1.0], 1), "not including 1"),
        (lambda: eg.nn.layer_norm([1.0], epsilon=-1), "must not be negative"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, message, device):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


def attended(q, k, v, allowed, bias=0.0):
    k, v = (np.repeat(each, q.shape[2] // k.shape[2], 2) for each in (k, v))
    weights = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / q.shape[3] ** 0.5 + bias) * allowed
    return np.einsum("bhij,bjhd->bihd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), v)


@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (300, 300), (150, 90)])
def test_attention_with_masks_and_fewer_heads(device, queries, keys):
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(2, queries, 4, 3)), rng.normal(size=(2, keys, 2, 3)), rng.normal(size=(2, keys, 2, 5))
    mask, bias, past = rng.random((2, 1, queries, keys)) < 0.5, rng.normal(size=(4, 1, keys)), np.tri(queries, keys)
    mask[0, 0, 1] = False
    weights, direction = rng.normal(size=(2, queries, 4, 5)), [rng.normal(size=x.shape) for x in (q, k, v)]
    for options, reference in [
        ({"causal": True}, (past,)),
        ({"mask": mask, "causal": True}, (mask * past,)),
        ({"mask": bias}, (1, bias)),
    ]:
        np.testing.assert_allclose(eg.nn.attention(q, k, v, **options), attended(q, k, v, *reference), atol=1e-12)
        gradients = eg.grad(lambda *x, o=options: eg.sum(eg.nn.attention(*x, **o) * weights), (0, 1, 2))(q, k, v)
        moved = [[x + step * d for x, d in zip((q, k, v), direction, strict=True)] for step in (1e-6, -1e-6)]
        slope = ((attended(*moved[0], *reference) - attended(*moved[1], *reference)) * weights).sum() / 2e-6
        assert sum((np.asarray(g) * d).sum() for g, d in zip(gradients, direction, strict=True)) == pytest.approx(
            slope, 1e-5
        )


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_in_float32_keeps_its_digits_far_into_the_tail(approximate):
    x = np.linspace(-9, 9, 200_001, dtype=np.float32)
    for function in (
        lambda x: eg.nn.gelu(x, approximate=approximate),
        eg.grad(lambda x: eg.sum(eg.nn.gelu(x, approximate=approximate))),
    ):
        near_zero = 1e-7 * (abs(x + 0.75) < 0.5)  # The slope changes sign there.
        found, exact = function(x).numpy(), function(x.astype(float)).numpy()
        assert (abs(found - exact) <= (2e-7 + 5e-8 * x**2) * abs(exact) + near_zero).all()
    assert np.isnan(eg.nn.gelu(np.array([np.nan], np.float32), approximate=approximate).item())


def test_batch_norm_trains_on_the_batch_and_then_uses_what_it_kept(device):
    x = np.random.default_rng(0).normal(3, 2, (5, 4, 3))
    kept = {"mean": eg.Variable(np.zeros(3)), "variance": eg.Variable(np.ones(3))}
    found = eg.nn.batch_norm(x, 2.0, 1.0, **kept)
    np.testing.assert_allclose(found, 2 * (x - x.mean((0, 1))) / np.sqrt(x.var((0, 1)) + 1e-5) + 1)
    mean, variance = 0.1 * x.mean((0, 1)), 0.9 + 0.1 * x.var((0, 1), ddof=1)
    np.testing.assert_allclose(eg.nn.batch_norm(x, **kept, training=False), (x - mean) / np.sqrt(variance + 1e-5))


def test_rms_norm_silu_and_conv1d(device):
    rng = np.random.default_rng(0)
    x, filters = rng.normal(size=(2, 6, 1)), rng.normal(size=(3, 1, 1))
    np.testing.assert_allclose(eg.nn.rms_norm(x[..., 0], 2.0), 2 * x[..., 0] / np.sqrt((x**2).mean(1) + 1e-6))
    np.testing.assert_allclose(eg.nn.silu(x), x / (1 + np.exp(-x)))
    expected = [np.correlate(row, filters.ravel(), "same")[::2] for row in x[..., 0]]
    np.testing.assert_allclose(eg.nn.conv1d(x, filters, 2, 1)[..., 0], expected)


def test_cross_entropy_ignores_a_label_and_smooths(device):
    logits, labels = np.random.default_rng(0).normal(size=(3, 4)), np.array([2, -100, 0])
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    expected = -((0.8 * np.eye(4)[[2, 0, 0]] + 0.05) * logs).sum(1) * [1, 0, 1]
    np.testing.assert_allclose(eg.nn.cross_entropy(logits, labels, ignore_index=-100, label_smoothing=0.2), expected)


@pytest.mark.parametrize("rows", [2, 33, 9001])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (3e4, 0.1), (0, 1e25), (1e-20, 1e-24), (5, 0)])
def test_batch_norm_and_its_gradients_keep_their_digits(device, rows, centre, spread):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(centre, spread, (rows, 24)).astype(np.float32), rng.normal(size=(rows, 24)).astype(np.float32)
    scale, offset = rng.normal(size=(2, 24)).astype(np.float32)
    epsilon = 1e-5 * (spread or 1) ** 2 if spread < 2 else 0
    with eg.GradientTape() as tape:
        tape.watch(given := [eg.asarray(each) for each in (x, scale, offset)])
        y = eg.nn.batch_norm(*given, epsilon=epsilon)
    found = [y, *tape.gradient(y, given, output_gradients=dy)]

    x, dy = x.astype(float), dy.astype(float)
    unit = (x - x.mean(0)) / (size := np.sqrt(x.var(0) + epsilon))
    dx = (dy - dy.mean(0) - unit * (dy * unit).mean(0)) * scale / size
    expected = [unit * scale + offset, dx, (dy * unit).sum(0), dy.sum(0)]
    for each, exact, typical in zip(found, expected, [4, 4 / size, 4 * rows**0.5, 4 * rows**0.5], strict=True):
        assert (abs(each.numpy() - exact) <= 5e-7 * typical).all()


@pytest.mark.parametrize(("groups", "outputs"), [(2, 4), (6, 6), (6, 12)])
@pytest.mark.parametrize("options", [{"padding": "same"}, {"stride": 2, "padding": 1}, {"dilation": 2, "padding": 5}])
def test_groups_give_what_a_filter_with_zeros_between_them_does(device, groups, outputs, options):
    rng = np.random.default_rng(0)
    x, filters = rng.normal(size=(2, 7, 9, 6)), rng.normal(size=(3, 2, 6 // groups, outputs))
    same_group = np.arange(6)[:, None] * groups // 6 == np.arange(outputs) * groups // outputs

    def grouped(x, w):
        return eg.sum(eg.sin(eg.nn.conv2d(x, w, groups=groups, **options)))

    def dense(x, w):
        return eg.sum(eg.sin(eg.nn.conv2d(x, eg.tile(w, (1, 1, groups, 1)) * same_group, **options)))

    for found, expected in zip(*(eg.grad(f, (0, 1))(x, filters) for f in (grouped, dense)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("padding", ["same", 2])
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("shape", [(2, 0, 5, 3), (2, 5, 0, 3)])
def test_images_with_an_empty_side_have_gradients(device, shape, groups, padding):
    x, filters = eg.ones(shape), eg.ones((3, 3, 3 // groups, 3))
    dx, dfilters = eg.grad(lambda x, w: eg.sum(eg.nn.conv2d(x, w, 1, padding, groups=groups)), (0, 1))(x, filters)
    assert dx.numpy().shape == shape
    np.testing.assert_array_equal(dfilters.numpy(), np.zeros(filters.shape))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("mode", ["align_corners", "half_pixel_centers", None])
def test_bilinear_resizing_has_two_derivatives(device, mode, dtype):
    def weights(old, new):
        at = np.arange(new)
        places = {"align_corners": at * (old - 1) / (new - 1), "half_pixel_centers": (at + 0.5) * old / new - 0.5}
        return np.stack([np.interp(places.get(mode, at * old / new), range(old), row) for row in np.eye(old)], 1)

    def loss(x):
        return eg.sum(eg.raw_ops.ResizeBilinear(x, (7, 3), **({mode: True} if mode else {})) ** 2) / 2

    def by_matrices(x):
        down, across = weights(4, 7), weights(5, 3)
        return np.einsum("ih,jw,bhwc->bijc", down.T @ down, across.T @ across, x)

    x = np.random.default_rng(0).normal(size=(2, 4, 5, 3)).astype(dtype)
    curvature = eg.grad(lambda x: eg.sum(eg.grad(loss)(x) ** 2) / 2)
    for gradient, expected in ((eg.grad(loss), by_matrices(x)), (curvature, by_matrices(by_matrices(x)))):
        for each in (gradient, eg.function(gradient, input_signature=[eg.TensorSpec((None,) * 4, dtype)])):
            found = each(x)
            assert found.dtype == dtype
            np.testing.assert_allclose(found.numpy(), expected, atol=1e-2 if dtype is np.float16 else 1e-5)
