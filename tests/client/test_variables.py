import copy
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from eagerly_core import dtypes
from eagerly_core.library.state import variable_ops
from eagerly_core.runtime import Host, Runtime
from eagerly_core.specs import Spec
from eagerly_core.variables import VariableHandle, VariableTable, use_table
from support import T0, T1

ops = eg.raw_ops
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def read(handle):
    return ops.ReadVariableOp(handle, dtype=eg.float32).numpy()


def rows_where(mask):
    """On a worker, the client does not know how many rows this has."""
    return ops.GatherNd(TABLE, ops.Where(eg.asarray(mask)))


def test_assign_and_add_leave_earlier_reads_alone(device):
    v = eg.Variable(0.0)
    assert v.assign(111).item() == 111
    before = v.assign(20).read()
    v.assign_add(3)
    after = v.read()
    v.assign_sub(1)
    assert (before.item(), after.item(), v.item()) == (20, 23, 22)
    assert str(v.device) == device


@pytest.mark.parametrize(
    "take", [eg.Variable.read, eg.Variable.numpy, lambda v: eg.reshape(v, (-1,)), lambda v: v.T, lambda v: v[1:3]]
)
@pytest.mark.parametrize(
    "change", [lambda v: v.assign_add(TABLE), lambda v: v.scatter_add([1], 5), lambda v: v.__setitem__(slice(2), 7)]
)
def test_no_update_reaches_a_value_or_view_taken_earlier(device, take, change):
    v = eg.Variable(TABLE - 1).assign_add(np.ones_like(TABLE))
    taken = take(v)
    change(v)
    assert not np.array_equal(v, TABLE)
    np.testing.assert_array_equal(taken, take(eg.Variable(TABLE)))


def test_variables_made_from_one_tensor_or_array_are_independent(device):
    array = TABLE.copy()
    tensor = eg.asarray(array)
    a, b, c = eg.Variable(tensor), eg.Variable(tensor), eg.Variable(array)
    array += 1
    a.scatter_add([0], 1)
    for untouched in (tensor, b, c):
        np.testing.assert_array_equal(untouched, TABLE)


def test_updates_are_in_place_only_while_nothing_shares_the_buffer():
    handle = VariableHandle(Spec(dtypes.float32, TABLE.shape), "")
    handle.assign(TABLE.copy())
    address = handle.read().ctypes.data
    handle.combine(np.add, TABLE)
    rows = variable_ops.resource_gather.kernel(handle, np.array(1), dtype=dtypes.float32)
    handle.update(lambda array: array.fill(1))
    assert handle.read().ctypes.data == address
    np.testing.assert_array_equal(rows, 2 * TABLE[1])
    view = memoryview(handle.read()[1:])
    handle.update(lambda array: array.fill(2))
    assert handle.read().ctypes.data != address
    assert view[0, 0] == 1


def test_a_buffer_that_the_variable_does_not_own_is_never_written():
    backing = bytearray(8)
    handle = VariableHandle(Spec(dtypes.float32, (2,)), "")
    handle.assign(np.frombuffer(backing, np.float32))
    handle.combine(np.add, np.ones(2, np.float32))
    assert handle.read().tolist() == [1, 1]
    assert not any(backing)


@pytest.mark.parametrize("destroyed", [False, True])
@pytest.mark.parametrize("update", [None, "AssignAddVariableOp", "AssignSubVariableOp"])
def test_a_variable_with_no_value_refuses_reads_and_updates(device, destroyed, update):
    handle = ops.VarHandleOp(dtype=eg.float32, shape=())
    if destroyed:
        ops.AssignVariableOp(handle, 1.0)
        assert ops.VarIsInitializedOp(handle).item()
        ops.DestroyResourceOp(handle)
    with pytest.raises(FailedPreconditionError, match="destroyed, or never assigned"):
        if update:
            getattr(ops, update)(handle, 1.0)
        read(handle)
    assert not ops.VarIsInitializedOp(handle).item()


def test_storage_is_shared_by_container_and_name(device, name):
    def handle(**attrs):
        return ops.VarHandleOp(dtype=eg.float32, shape=(), **attrs)

    ops.AssignVariableOp(handle(shared_name=name), 5.0)
    assert read(handle(shared_name=name)) == 5
    assert not ops.VarIsInitializedOp(handle(shared_name=name, container="other")).item()
    ops.DestroyResourceOp(handle(shared_name=name))
    for anonymous in ("", "cd2c89b7-88b7-44c8-ad83-06c2a9158347"):
        first = handle(shared_name=anonymous)
        ops.AssignVariableOp(first, 5.0)
        assert not ops.VarIsInitializedOp(handle(shared_name=anonymous)).item()


def test_the_first_creator_of_a_shared_variable_wins(device, name):
    eg.Variable([1.0, 2.0], shared_name=name)
    second = eg.Variable([7.0, 7.0], shared_name=name)
    third = eg.Variable(lambda: pytest.fail("the value was made although it is not needed"), shared_name=name)
    opened = eg.Variable.open(name).assign_add([1, 1])
    assert (opened.shape, opened.dtype, opened.name) == ((2,), eg.float32, name)
    assert second.numpy().tolist() == third.numpy().tolist() == [2, 3]
    with pytest.raises(InvalidArgumentError, match=r"holds float32\[2\], but was declared here as float32\[3\]"):
        eg.Variable([0.0, 0.0, 0.0], shared_name=name)
    opened.destroy()
    with pytest.raises(NotFoundError, match=name):
        eg.Variable.open(name)
    again = eg.Variable(9, shared_name=name)
    assert again.item() == 9
    again.destroy()


def test_a_shared_variable_outlives_its_client_and_belongs_to_one_worker(cluster, name):
    with eg.connect(cluster):
        eg.Variable(3.0, shared_name=name, device=T0).assign_add(1).numpy()
    with eg.connect(cluster):
        with pytest.raises(NotFoundError):
            eg.Variable.open(name, device=T1)
        with eg.device(T0):
            found = eg.Variable.open(name)
        assert found.item() == 4
        found.destroy()


def test_clients_that_race_to_create_a_shared_variable_get_the_same_one(cluster, name):
    seen = []

    def create(value):
        with eg.connect(cluster):
            seen.append(eg.Variable([value, 0], shared_name=name, device=T0).assign_add([0, 1])[0].item())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, range(4)))
    with eg.connect(cluster):
        found = eg.Variable.open(name, device=T0)
        assert (seen, found[1].item()) == ([found[0].item()] * 4, 4)
        found.destroy()


def test_a_context_can_be_kept_from_the_shared_variables_of_its_host():
    host = Host()
    first, second, apart = (Runtime(host, "task") for _ in range(3))
    use_table(apart, VariableTable())
    attrs = {"dtype": dtypes.float32, "shape": (), "container": "", "shared_name": "v", "debug_name": ""}
    handles = [variable_ops.var_handle.bind(attrs, runtime)() for runtime in (first, second, apart)]
    handles[0].assign(np.float32(1))
    assert [handle.is_initialized() for handle in handles] == [True, True, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda v: v.assign(TABLE.astype(np.float64)),
        lambda v: v.assign(TABLE.T),
        lambda v: v.assign_add(TABLE[0]),
        lambda v: v.assign_sub(eg.asarray(TABLE, dtype=eg.int32)),
        lambda v: v.scatter_add([0, 1], TABLE),
        lambda v: v.scatter_add([0, 4], TABLE[:2]),
        lambda v: v.scatter_add([0, 0, -5], TABLE[:3]),
        lambda v: v.scatter_add([0.5], 1),
        lambda v: v.__setitem__([0, 9], 1),
        lambda v: v.__setitem__((slice(None), 0), [1, 2]),
        lambda v: v.assign(rows_where([True, False, True, True])),
        lambda v: v.assign_add(rows_where([True, False, False, False])),
    ],
)
def test_an_update_that_does_not_fit_leaves_the_value_intact(device, change):
    v = eg.Variable(TABLE)
    with pytest.raises(InvalidArgumentError):
        change(v)
        v.numpy()
    np.testing.assert_array_equal(v, TABLE)


def test_destroying_twice_is_an_error_only_in_strict_mode(device):
    v = eg.Variable(1.0)
    v.destroy()
    v.destroy()
    assert not ops.VarIsInitializedOp(v.handle).item()
    with pytest.raises(NotFoundError, match="already destroyed"):
        ops.DestroyResourceOp(v.handle, ignore_lookup_error=False)
        ops.VarIsInitializedOp(v.handle).item()


def test_updates_from_many_threads_are_atomic(device):
    scalar, table = eg.Variable(0), eg.Variable(np.zeros((2, 4096)))

    def work():
        for _ in range(100):
            scalar.assign_add(1)
            table.scatter_add([1], 1)

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert scalar.item() == 800
    assert np.unique(table[1]).tolist() == [800]


def test_ops_on_a_variable_run_on_its_device_whatever_the_scope(ctx):
    with eg.device(T0):
        v = eg.Variable(lambda: eg.ones((4, 3)))
    with eg.device(T1):
        v.assign_add(eg.asarray(TABLE))
        assert [str(x.device) for x in (v, v.read(), v[[1]], v[:, 0], v + 1)] == [T0, T0, T0, T0, T1]
    np.testing.assert_array_equal(v, TABLE + 1)


def test_a_variable_is_made_in_the_scope_or_else_beside_its_value(ctx):
    x = eg.asarray(TABLE, device=T1)
    assert str(eg.Variable(x).device) == T1
    with eg.device(T0), eg.transfer_guard("disallow"):
        assert str(eg.Variable(x).device) == T0


def test_describing_a_variable_runs_no_op(ctx):
    v = eg.Variable(TABLE, name="table", device=T0)
    before = ctx.stats()
    assert (v.shape, v.ndim, v.size, v.dtype, len(v), str(v.device)) == ((4, 3), 2, 12, eg.float32, 4, T0)
    assert repr(v) == f"Variable(name='table', shape=[4, 3], dtype=float32, device={T0!r})"
    assert [each["ops"] for each in ctx.stats().values()] == [each["ops"] for each in before.values()]


KEYS = [
    1,
    -1,
    [2, 0],
    [],
    np.array([[0], [3]]),
    slice(1, None, 2),
    (slice(None), 1),
    (2, -1),
    ([0, 3], [1, 2]),
    (..., None, 0),
    TABLE > 6,
    [True, False, False, True],
]


@pytest.mark.parametrize("key", KEYS, ids=repr)
def test_indexing_a_variable_matches_numpy(device, key):
    v, expected = eg.Variable(TABLE), TABLE.copy()
    np.testing.assert_array_equal(v[key], TABLE[key], strict=True)
    for value in (-1.0, -TABLE[key]):
        v[key] = expected[key] = value
        np.testing.assert_array_equal(v, expected)


@pytest.mark.parametrize("indices", [[2, 0], [1, -3, 1], [[0, 1], [1, 3]], 2, []], ids=repr)
@pytest.mark.parametrize(
    "kind, ufunc",
    [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply), ("Min", np.minimum), ("Max", np.maximum)],
)
def test_scatters_apply_every_occurrence_of_a_row(device, indices, kind, ufunc):
    v, expected, indices = eg.Variable(TABLE), TABLE.copy(), np.array(indices, np.int32)
    updates = np.random.default_rng(0).integers(12, size=(*indices.shape, 3)).astype(np.float32)
    getattr(ops, f"ResourceScatter{kind}")(v.handle, indices, updates)
    ufunc.at(expected, indices, updates)
    np.testing.assert_array_equal(v, expected)


def test_in_place_operators_keep_the_variable(device):
    v = same = eg.Variable([1.0, 2.0])
    v += 1
    v *= 3
    v -= eg.asarray([1.0, 1.0])
    v /= 2
    v[0] += 1
    v **= 2
    assert v is same
    assert v.numpy().tolist() == [12.25, 16]


@pytest.mark.parametrize("value", [[True, False], ["a", "b\0"], [1j, 2], np.array([1, 2], np.uint8)], ids=repr)
def test_variables_hold_any_dtype(device, value):
    v = eg.Variable(value)
    v[0] = v[1]
    assert v.numpy().tolist() == [value[1], value[1]]


def test_a_variable_may_have_a_size_that_is_known_only_where_it_lives(ctx):
    with eg.device(T0):
        v = eg.Variable(rows_where([True, False, True, True]))
    assert v.shape == (None, 3)
    with eg.GradientTape() as tape:
        y = v.gather([[0], [2]])
    v.assign_add(tape.gradient(y, v))
    assert ops.VariableShape(v.handle).numpy().tolist() == [3, 3]
    np.testing.assert_array_equal(v, TABLE[[0, 2, 3]] + [[1], [0], [1]])


def test_a_copy_of_a_variable_has_storage_of_its_own(device):
    model = {"w": eg.Variable([1.0], name="w")}
    other = copy.deepcopy(model)
    model["w"].assign([2.0])
    assert (other["w"].item(), other["w"].name, other["w"].device) == (1, "w", model["w"].device)


def test_making_a_variable_while_tracing_says_what_to_write_instead():
    with pytest.raises(FailedPreconditionError, match="make it outside"):
        eg.function(lambda: eg.Variable(1.0))()
