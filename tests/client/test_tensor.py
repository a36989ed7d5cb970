"""Indexing, operators and conversions, against NumPy."""

import copy
import ctypes
import operator
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import InvalidArgumentError


def assert_equal(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def random_key(draw, shape, advanced):
    key, axis = [], 0
    while axis < len(shape) and draw.random() < 0.85:
        size = shape[axis]
        kind = draw.choice(["int", "slice", "slice", "new", "rest", *["ints", "ints", "mask"] * advanced])
        if kind == "slice":
            ends = [draw.choice([None, draw.randint(-size - 2, size + 2)]) for _ in "ab"]
            key.append(slice(*ends, draw.choice([None, 1, 2, -1, -3])))
        elif kind == "new":
            key.append(None)
            continue
        elif kind == "rest":
            if not any(item is ... for item in key):
                key.append(...)
                axis = draw.randint(axis, len(shape))
            continue
        elif kind == "mask":
            covered = shape[axis : axis + draw.randint(0, 2)]
            key.append(np.array([draw.random() < 0.5 for _ in np.ndindex(covered)], bool).reshape(covered))
            axis += len(covered) - 1
        else:
            count = () if kind == "int" else draw.choice([(), (2,), (2,), (1,), (3, 1), (0,)])
            positions = np.array([draw.randint(-size, max(size - 1, 0)) for _ in np.ndindex(count)], int).reshape(count)
            key.append(positions.item() if kind == "int" else positions.astype(draw.choice([np.int8, np.int64])))
        axis += 1
    return key[0] if len(key) == 1 and draw.random() < 0.5 else tuple(key)


def with_tensors(key):
    if isinstance(key, tuple):
        return tuple(map(with_tensors, key))
    return eg.asarray(key) if isinstance(key, np.ndarray) else key


@pytest.mark.parametrize("advanced", [False, True], ids=["basic", "advanced"])
def test_reading_and_writing_by_index_agree_with_numpy(advanced, device):
    draw, compared = random.Random(0), 0
    for _ in range(400):
        shape = tuple(draw.choice([0, 1, 2, 3, 3, 4, 4, 5]) for _ in range(draw.randint(0, 4)))
        array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        key = random_key(draw, shape, advanced)
        tensor, tensor_key = eg.asarray(array), draw.choice([key, with_tensors(key)])
        try:
            expected = array[key]
        except (IndexError, DeprecationWarning):
            with pytest.raises(InvalidArgumentError):
                tensor[tensor_key].numpy()
            continue
        assert_equal(tensor[tensor_key], expected)
        new = draw.choice([-1, np.asarray(-expected), np.full((1, *expected.shape[1:]), -2, np.int8)[0]])
        tensor[tensor_key] = with_tensors(new)
        array[key] = new
        assert_equal(tensor, array)
        compared += 1
    assert compared > 250


def test_lists_numpy_ints_and_scalar_tensors_are_indices(device):
    array = np.arange(12).reshape(3, 4)
    x, one = eg.asarray(array), eg.asarray(1)
    assert_equal(x[[2, 0]], array[[2, 0]])
    assert_equal(x[[]], array[[]])
    assert_equal(x[[True, False, True]], array[::2])
    assert_equal(x[np.int64(1), np.uint8(1) :], array[1, 1:])
    assert_equal(x[one, one:], array[1, 1:])
    assert_equal(x[one:, [0]], array[1:, [0]])
    assert_equal(x[: 10**30], array)
    assert_equal(x[eg.asarray([1], dtype=eg.uint64)], array[1:2])


def test_bounds_of_a_slice_may_be_tensors_even_while_tracing(device):
    def window(x, start):
        x = eg.asarray(x, copy=True)
        x[0, start:] = -1
        return x[:, start : start + 2], x[start, ::start]

    for function in (window, eg.function(window)):
        found = function(eg.reshape(eg.arange(12), (3, 4)), eg.asarray(2, dtype=eg.int32))
        assert [each.numpy().tolist() for each in found] == [[[-1, -1], [6, 7], [10, 11]], [8, 10]]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "index 3 is out of range for axis 0, which has size 3"),
        ((0, 0, 0), "too many indices"),
        ((..., ...), "only one Ellipsis"),
        (1.0, "an index is an int"),
        ("a", "an index is an int"),
        (np.ones(3), "integers or bools"),
        (np.ones(2, bool), r"a mask of shape \[2\] cannot index \[3\]"),
    ],
)
def test_bad_index_is_an_index_error_on_the_users_line(key, message, device):
    with pytest.raises(IndexError, match=message) as caught:
        eg.zeros((3, 4))[key]
    assert isinstance(caught.value, InvalidArgumentError)


def test_position_out_of_range_in_an_index_tensor_raises(device):
    with pytest.raises(InvalidArgumentError, match="out of bounds"):
        eg.zeros(3)[eg.asarray([3])].numpy()


def test_small_slice_does_not_keep_its_source_alive():
    x = eg.zeros((1000, 100))
    assert not np.shares_memory(x[0].numpy(), x.numpy())
    assert not np.shares_memory(eg.unstack(x)[0].numpy(), x.numpy())
    assert not np.shares_memory(eg.raw_ops.Split(0, x, num_split=len(x))[0].numpy(), x.numpy())
    assert np.shares_memory(x[1:].numpy(), x.numpy())


def test_writing_changes_one_handle_and_no_other_value(device):
    x = eg.arange(4.0)
    alias, before, copies = (
        x,
        x.numpy(),
        [x[[0, 1, 2, 3]], +x, eg.asarray(x, copy=True), eg.astype(x, x.dtype), copy.deepcopy(x)],
    )
    x[0] = 9
    x += 1
    x[1:] *= 2
    assert alias is x
    assert x.numpy().tolist() == [10, 4, 6, 8]
    for untouched in (before, *copies):
        assert np.asarray(untouched).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"]
)
def test_in_place_operator_agrees_with_numpy(name, device):
    array = np.array([[1, 2], [3, 4]], np.float32 if name == "truediv" else np.int32)
    other, tensor, in_place = array[::-1].astype(np.int8), eg.asarray(array), getattr(operator, f"i{name}")
    assert in_place(tensor, eg.asarray(other)) is tensor
    assert_equal(tensor, in_place(array, other))


def test_writing_keeps_the_dtype_and_shape_or_raises(device):
    x = eg.zeros(2)
    x += eg.ones(2, dtype=eg.float64)
    assert_equal(x, np.ones(2, np.float32))
    with pytest.raises(InvalidArgumentError, match="in-place"):
        x += eg.ones((2, 2))
    with pytest.raises(InvalidArgumentError, match="does not broadcast"):
        x[:] = eg.ones(3)
    counts = eg.arange(2)
    with pytest.raises(InvalidArgumentError, match="cannot store float32 in a tensor of int64"):
        counts[0] = 0.5
    with pytest.raises(InvalidArgumentError, match="cannot store"):
        counts /= 2
    assert_equal(counts, np.arange(2))


@pytest.mark.parametrize("apply", [operator.add, operator.sub, operator.truediv, operator.matmul, operator.lt])
def test_numpy_operand_on_the_left_gives_a_tensor(apply, device):
    left, right = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[4.0, 1.0], [2.0, 8.0]])
    assert_equal(apply(left, eg.asarray(right)), apply(left, right))
    assert_equal(np.float64(2) * eg.asarray(right), 2 * right)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (eg.float16, 2.5, eg.float16),
        (eg.bfloat16, 2, eg.bfloat16),
        (eg.int8, 2, eg.int8),
        (eg.int8, 2.5, eg.float32),
        (eg.bool, 2, eg.int64),
        (eg.float64, 1j, eg.complex128),
        (eg.float64, [0.1, 0.2], eg.float64),
        (eg.float32, np.float64(2), eg.float32),
        (eg.float32, np.ones(2), eg.float64),
        (eg.float32, np.ones(2, np.int64), eg.float32),
        (eg.int16, np.ones(2, bool), eg.int16),
        (eg.bfloat16, np.ones(2, np.float16), eg.float32),
    ],
)
def test_python_data_is_weak_and_a_higher_kind_wins(first, second, expected, device):
    product = eg.ones(2, dtype=first) * second
    assert_equal(product, np.broadcast_to(second, 2).astype(expected))


def test_operator_declines_what_is_not_data():
    x = eg.ones(2)
    assert (x == None) is False  # noqa: E711
    assert {x: 1}[x] == 1
    with pytest.raises(TypeError, match="unsupported operand"):
        x + object()


def test_scalars_convert_to_python(device):
    assert (bool(eg.asarray(2)), int(eg.asarray(2.7)), float(eg.asarray(2)), complex(eg.asarray(1j))) == (1, 2, 2, 1j)
    assert [5, 6][eg.asarray(1)] == 6
    assert f"{eg.asarray(0.25):.1%}" == "25.0%"
    with pytest.raises(InvalidArgumentError, match="use any or all"):
        bool(eg.ones(2))
    with pytest.raises(TypeError):
        operator.index(eg.asarray(1.0))
    with pytest.raises(TypeError):
        iter(eg.asarray(1))


def test_length_and_iteration_wait_for_an_unknown_size(device):
    (positions,) = eg.nonzero(eg.asarray([0, 3, 0, 5]))
    assert len(positions) == 2
    assert [each.item() for each in positions] == [1, 3]


def test_dlpack_carries_values_both_ways(device):
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    tensor = eg.from_dlpack(array.T)
    array[0, 0] = 9
    assert str(tensor.device) == device
    assert np.from_dlpack(tensor).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert not np.from_dlpack(tensor, copy=False).flags.writeable


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_dlpack_consumer_that_ignores_the_read_only_flag_writes_to_a_copy(size, device):
    tensor = eg.ones(size, dtype=eg.uint8) * 2
    theirs = np.from_dlpack(tensor)
    ctypes.memset(theirs.ctypes.data, 7, size)
    assert (theirs == 7).all()
    assert (tensor.numpy() == 2).all()


def test_a_mask_is_not_dropped_silently():
    masked = np.ma.array([1.0, 100.0], mask=[False, True])
    for use in (eg.asarray, eg.sum, eg.Variable, eg.ones(2).__add__, eg.ones(2, dtype=eg.complex128).__add__):
        with pytest.raises(InvalidArgumentError, match="masked"):
            use(masked)
    assert eg.sum(masked[:1]).item() == 1


def test_strings_can_be_compared_indexed_and_joined(device):
    words = eg.asarray(["a", "bc"])
    assert (words == "bc").numpy().tolist() == [False, True]
    assert words[1].item() == words[eg.asarray(1)].item() == "bc"
    assert eg.concat([words, words[::-1]]).numpy().tolist() == ["a", "bc", "bc", "a"]
    assert eg.stack([words[0], words[1]]).numpy().tolist() == ["a", "bc"]


def test_threads_that_fill_different_parts_of_a_tensor_lose_no_write(device):
    rows, together = eg.zeros((4, 50)), threading.Barrier(4)

    class Column:
        """An index that makes the first writes of all the threads overlap."""

        met = False

        def __index__(self):
            if not self.met:
                self.met = True
                together.wait(30)
            return 0

    def fill(row):
        for column in (Column(), *range(1, 50)):
            rows[row, column] = 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(4)))
    assert rows.numpy().all()


@pytest.mark.filterwarnings("error")
def test_a_write_to_a_copy_leaves_the_original_alone():
    whole = eg.zeros((2, 2))
    whole[0] += 1
    for part in (whole[[0]], whole[whole > 0], eg.asarray(whole[0], copy=True), eg.zeros((2, 2))[0]):
        part[0] = 5
    assert whole.numpy().tolist() == [[1, 1], [0, 0]]
