"""What the comparison with array-api-strict leaves out: defaults, extensions, refusals and gradients."""

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError
from eagerly_core.ops.samples import floats
from support import T1, TASKS

CUBE = floats(2, 3, 4)


def test_python_data_takes_the_default_dtypes_and_numpy_data_keeps_its_own(device):
    made = [eg.asarray(each) for each in (True, 1, 1.0, 1j, [1, 2.0], np.ones(2), np.int8(1))]
    made += [eg.zeros(1), eg.full(1, 2), eg.arange(2), eg.arange(2.0), eg.linspace(0, 1, 2), eg.eye(1)]
    names = "bool int64 float32 complex64 float32 float64 int8 float32 int64 int64 float32 float32 float32"
    assert [each.numpy().dtype.name for each in made] == names.split()


def test_host_arrays_are_snapshotted_unless_copy_is_false():
    array = np.zeros(3)
    snapshot, shared = eg.asarray(array), eg.asarray(array, copy=False)
    assert not np.shares_memory(snapshot.numpy(), array)
    assert np.shares_memory(shared.numpy(), array)


def test_nested_lists_of_tensors_are_stacked_where_they_are(device):
    x = eg.asarray(1.5, dtype=eg.float64)
    nested = eg.asarray([[x, 2], [0.1, x]])
    assert (nested.numpy().tolist(), str(nested.device)) == ([[1.5, 2], [0.1, 1.5]], device)


def test_sizes_may_be_tensors(device):
    size = eg.asarray(2, dtype=eg.int32)
    assert eg.ones((size, 3)).numpy().shape == eg.ones(np.array([2, 3])).shape == eg.ones(6).reshape(2, -1).shape
    assert eg.reshape(eg.arange(size * 2), (-1, size)).numpy().tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_median_agrees_with_numpy(axis, keepdims, device):
    for array in (CUBE, np.where(CUBE > 1.6, np.nan, CUBE), CUBE[:, :, :3]):
        found = eg.median(eg.asarray(array), axis=axis, keepdims=keepdims)
        np.testing.assert_allclose(found, np.median(array, axis, keepdims=keepdims), strict=True)


def test_bincount_agrees_with_numpy(device):
    values, weights = np.array([3, 0, 3, 1], np.uint8), floats(4)
    for keywords in ({}, {"minlength": 6}, {"weights": weights}, {"weights": values}):
        found = eg.bincount(eg.asarray(values), **keywords)
        assert found.shape == np.bincount(values, **keywords).shape
        np.testing.assert_allclose(found, np.bincount(values, **keywords), strict=True)
    assert eg.bincount(eg.zeros(0, dtype=eg.int64), minlength=2).numpy().tolist() == [0, 0]


def test_isin_can_be_inverted(device):
    assert eg.isin(eg.arange(3), eg.asarray([1, 5]), invert=True).numpy().tolist() == [True, False, True]


def test_statistics_of_integers_and_bools_are_floats(device):
    x = eg.arange(4)
    found = [eg.mean(x), eg.mean(x > 0), eg.var(x), eg.median(x)]
    assert [each.item() for each in found] == [1.5, 0.75, 1.25, 1.5]
    assert [each.dtype for each in found] == [eg.float64, eg.float32, eg.float64, eg.float64]


@pytest.mark.parametrize("dtype", [eg.float16, eg.bfloat16], ids=str)
def test_half_precision_accumulates_in_float32(dtype, device):
    x = eg.ones((4096, 2), dtype=dtype)
    totals = [eg.sum(x, axis=0)[0], eg.cumulative_sum(x, axis=0)[-1, 0], (x.T @ x)[0, 0], eg.mean(x, axis=0)[0] * 4096]
    assert [(float(each), each.dtype) for each in totals] == [(4096, dtype)] * 4


def test_inspection_namespace_describes_the_current_device(device):
    info = eg.__array_namespace_info__()
    assert str(info.default_device()) == device
    assert info.default_device() in info.devices()
    assert info.capabilities() == {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}
    assert info.dtypes(kind="real floating", device=device) == {"float32": eg.float32, "float64": eg.float64}
    assert len(info.dtypes()) == 13
    assert info.default_dtypes()["real floating"] == eg.asarray(1.0).dtype


REFUSED = {
    "sin": lambda: eg.sin(eg.arange(2)),
    "add": lambda: eg.ones(2, dtype=eg.uint64) + eg.arange(2),
    "subtract": lambda: eg.ones(2) - eg.ones(3),
    "multiply": lambda: eg.ones(2, dtype=eg.int8) * 1000,
    "bitwise_and": lambda: eg.ones(2) & 1,
    "less": lambda: eg.asarray(1j) < 1,
    "matmul": lambda: eg.ones((2, 3)) @ eg.ones((2, 2)),
    "sum": lambda: eg.sum(eg.ones(2), axis=1),
    "max": lambda: eg.max(eg.ones(0)),
    "std": lambda: eg.std(eg.asarray([1j])),
    "reshape": lambda: eg.reshape(eg.ones(6), (4, -1)),
    "concat": lambda: eg.concat([eg.ones((1, 2)), eg.ones((1, 3))]),
    "stack": lambda: eg.stack([]),
    "squeeze": lambda: eg.squeeze(eg.ones(2), 0),
    "zeros": lambda: eg.zeros((-1,)),
    "ones": lambda: eg.ones((2.5,)),
    "full": lambda: eg.full(2, 0.5, dtype=eg.int32),
    "arange": lambda: eg.arange(0, 5, 0),
    "asarray": lambda: eg.asarray([[1], [2, 3]]),
    "astype": lambda: eg.astype(eg.asarray(1j), eg.float32),
    "take": lambda: eg.take(eg.ones((2, 2)), eg.arange(1)),
    "nonzero": lambda: eg.nonzero(eg.asarray(1)),
    "sort": lambda: eg.sort(eg.asarray([1j])),
    "where": lambda: eg.where(eg.ones(2), 1, 2),
    "vecdot": lambda: eg.vecdot(eg.ones(1), eg.ones(3)),
    "exp": lambda: eg.exp([eg.ones(1)]),
    "linspace": lambda: eg.linspace(0, 1, -1),
    "from_dlpack": lambda: eg.from_dlpack([1]),
    "finfo": lambda: eg.finfo(eg.int8),
}


@pytest.mark.parametrize("name", REFUSED)
def test_mistake_raises_at_once_and_names_the_function(name, device):
    with pytest.raises(InvalidArgumentError, match=f"^{name}: "):
        REFUSED[name]()


def updated(x, key, value):
    x = +x
    x[key] = value
    return x


COMPOSITES = {
    "var": lambda x: eg.var(x, axis=(0, 2), correction=1),
    "median": lambda x: eg.median(x, axis=-1),
    "sort": lambda x: eg.sort(x, axis=1, descending=True),
    "clip": lambda x: eg.clip(x, -1, x[0] ** 2),
    "diff": lambda x: eg.diff(x, n=2),
    "cumulative_prod": lambda x: eg.cumulative_prod(x, axis=1, include_initial=True),
    "repeat": lambda x: eg.repeat(x, 2, axis=1),
    "roll": lambda x: eg.roll(x, 5),
    "tile": lambda x: eg.tile(x, (2, 1, 1, 2)),
    "tensordot": lambda x: eg.tensordot(x, x, axes=((0, 2), (0, 2))),
    "matmul": lambda x: x @ x[0, 0] + (x @ x.mT)[..., 0] + (x @ x[0].T)[..., 1],
    "take_along_axis": lambda x: eg.take_along_axis(x, eg.argmax(x, axis=1, keepdims=True), axis=1),
    "concat": lambda x: eg.concat([x, x[:, :1]], axis=1),
    "broadcasting": lambda x: x[:, :1] * x + x[0, 0] / (2 + eg.max(x, axis=(1, 2), keepdims=True)),
    "mean": lambda x: eg.mean(x, axis=0) * eg.mean(x),
    "gather": lambda x: x[[1, 1, 0]][:, [[2], [0]]],
    "mask": lambda x: x[x > 0],
    "update": lambda x: updated(updated(x, np.s_[:, 1], x[0, 0] * 2), np.s_[[0, 1], :, [1, 2]], x[0, :, 0]),
    "complex": lambda x: eg.abs(eg.exp(x * 1j) * x[0] + 1) + eg.imag(eg.sign(x + 1j) @ (x[0].T * (1 + 2j)))[..., :1],
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_gradient_of_a_composite_function_matches_finite_differences(name):
    def loss(x):
        return eg.sum(eg.sin(COMPOSITES[name](x)))

    step, direction = 1e-6, floats(2, 3, 4, seed=3)
    ahead, behind = (loss(eg.asarray(CUBE + sign * step * direction)).item() for sign in (1, -1))
    slope = np.sum(np.asarray(eg.grad(loss)(eg.asarray(CUBE))) * direction)
    assert slope == pytest.approx((ahead - behind) / (2 * step), rel=1e-5)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (eg.prod, [2, 0, 3], [0, 6, 0]),
        (eg.prod, [0, 0, 3], [0, 0, 0]),
        (eg.cumulative_prod, [2, 0, 3, 0], [1, 8, 0, 0]),
        (eg.max, [3, 1, 3], [0.5, 0, 0.5]),
        (lambda x: x**0.0, [0], [0]),
        (lambda x: 0**x, [2], [0]),
    ],
)
def test_gradients_are_right_at_zeros_and_ties(function, x, expected, device):
    gradient = eg.grad(lambda x: eg.sum(function(x)))(eg.asarray(x, dtype=eg.float32))
    assert gradient.numpy().tolist() == expected


@pytest.mark.parametrize("name", COMPOSITES)
def test_tracing_with_unknown_sizes_changes_no_value_or_gradient(name):
    def both(x):
        return COMPOSITES[name](x), eg.grad(lambda x: eg.sum(eg.sin(COMPOSITES[name](x))))(x)

    traced = eg.function(both, input_signature=[eg.TensorSpec((None, None, None), eg.float64)])
    for found, expected in zip(traced(eg.asarray(CUBE)), both(eg.asarray(CUBE)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, strict=True)


def test_creation_works_while_tracing_with_unknown_sizes(device):
    def make(x):
        return eg.ones_like(x), eg.arange(2.0), eg.asarray(x, dtype=eg.int8), eg.repeat(x, 2), eg.unique_values(x)

    traced = eg.function(make, input_signature=[eg.TensorSpec((None,), eg.float32)])
    made = traced(eg.asarray([3.0, 3.0]))
    assert [each.numpy().tolist() for each in made] == [[1, 1], [0, 1], [3, 3], [3, 3, 3, 3], [3]]
    assert {str(each.device) for each in made} == {device}


def test_broadcast_is_undone_when_an_unknown_size_turns_out_to_be_one():
    vague = eg.TensorSpec((None, None), eg.float32)
    gradients = eg.function(eg.grad(lambda x, y: eg.sum(x * y), argnums=(0, 1)), input_signature=[vague, vague])
    assert [each.numpy().tolist() for each in gradients(eg.ones((2, 1)), eg.ones((1, 3)))] == [[[3], [3]], [[2, 2, 2]]]


def test_sizes_that_depend_on_data_are_known_at_once_but_for_nonzero(ctx):
    x = eg.asarray([0, 3, 3, 1], device=T1)
    (positions,) = eg.nonzero(x)
    assert positions.shape == (None,)
    found = [x[x > 1], x[positions], eg.repeat(x, x), eg.unique_values(x), eg.unique_all(x).counts, eg.bincount(x)]
    assert [each.shape for each in found] == [(2,), (3,), (7,), (3,), (3,), (4,)]
    assert positions.numpy().tolist() == [1, 2, 3]
    assert positions.shape == (3,)


def test_large_tensors_are_made_and_used_on_the_worker_without_moving_their_bytes(ctx):
    n, makers = 500, (eg.zeros, eg.ones, eg.empty)
    with eg.device(T1):
        made = [make((n, n)) for make in makers] + [eg.full((n, n), 2.0), eg.eye(n), eg.linspace(0, 1, n * n)]
    x = eg.arange(n * n, dtype=eg.float32, device=T1)
    made += [
        eg.zeros_like(x),
        eg.sort(x),
        eg.unique_values(x),
        x[x > 5],
        eg.repeat(x, 2),
        eg.median(x),
        eg.tril(made[0]),
    ]
    with eg.transfer_guard("disallow"):
        made.append(eg.take_along_axis(made[0], eg.argsort(made[0])))
    assert {str(each.device) for each in made} == {T1}
    stats = ctx.stats()[TASKS[1]]
    assert stats["bytes_sent"] + stats["bytes_received"] < n * n / 10
