"""The mesh's own names, its limits, and its faults."""

import os
import signal

import numpy as np
import pytest
import scipy.signal

import eagerly as eg
from eagerly._distributed.mesh import splits
from eagerly.errors import InvalidArgumentError, UnavailableError, UnimplementedError
from meshes import assert_same
from support import LOCAL, T0, T1, T2

A = np.arange(35.0).reshape(5, 7)


@pytest.fixture
def mesh(module_ctx):
    yield eg.Mesh(module_ctx.tasks("worker"))
    module_ctx.sync()


def test_shard_replicate_parts_and_join(mesh):
    x = mesh.shard(A)
    assert (x.sharding.axis, x.sharding.bounds) == (0, (0, 2, 4, 5))
    assert mesh.shard(x, -1).sharding == (1, (0, 3, 5, 7))
    assert mesh.replicate(x).sharding.axis is None
    assert eg.asarray(A).sharding is None
    assert x.device == mesh != eg.Mesh(mesh.members)
    assert [str(part.device) for part in mesh.parts(x)] == [T0, T1, T2]
    for each in (
        x,
        mesh.shard(x, 1),
        mesh.replicate(x),
        mesh.join(mesh.parts(x)),
        mesh.shard(eg.asarray(A, device=T1)),
    ):
        assert_same(mesh, each, A)
        np.testing.assert_array_equal(each.numpy(), A)
        np.testing.assert_array_equal(each.to_device(T2).numpy(), A)


def test_a_sharded_array_is_a_snapshot(mesh):
    array = np.zeros((1 << 11, 1 << 10))
    x = mesh.shard(array)
    array += 1
    assert x.sum() == 0


def test_map_passes_over_an_empty_piece_that_scipy_refuses(mesh):
    flat = mesh.map(lambda x: scipy.signal.detrend(x, axis=1), mesh.join([A[:0], A[:1], A[1:]]))
    assert_same(mesh, flat, scipy.signal.detrend(A, axis=1))
    for x in (mesh.join([A[:0], A[:1], A[1:]]), mesh.shard(A[:0])):
        with pytest.raises(ValueError, match="Trend type"):
            mesh.map(lambda x: scipy.signal.detrend(x, type="other"), x)


@pytest.mark.parametrize("function", [np.sum, lambda x: None])
def test_map_says_when_a_result_lacks_the_axis_to_join_along(function, mesh):
    with pytest.raises(ValueError, match="map joins its function's results along axis 0"):
        mesh.map(function, mesh.shard(A))


def test_map_lines_up_its_tensors_and_joins_nested_results(mesh):
    uneven = mesh.join([A[:0, 0], A[:1, 0], A[1:, 0]])
    found = mesh.map(lambda x, v, k: {"sum": x + v[:, None] * k, "few": x[x > 20]}, mesh.shard(A), uneven, 2)
    assert_same(mesh, found["sum"], A + A[:, :1] * 2)
    assert_same(mesh, found["few"], A[A > 20])


@pytest.mark.parametrize(
    "make",
    [
        lambda n, **on: eg.zeros((n, 3), **on),
        lambda n, **on: eg.full((2, n), 1.5, **on),
        lambda n, **on: eg.asarray(np.arange(n), **on),
        lambda n, **on: eg.arange(5, 3 * n, 3, **on),
        lambda n, **on: eg.arange(0.5, n / 4, 0.25, dtype=eg.float64, **on),
        lambda n, **on: eg.linspace(-1, 2, n, dtype=eg.float64, **on),
        lambda n, **on: eg.eye(n, 2, k=-4, **on),
        lambda n, **on: eg.random.normal((n,), seed=3, **on),
        lambda n, **on: eg.random.randint(0, 9, (2, n), seed=3, **on),
    ],
)
def test_a_new_tensor_is_split_if_it_is_large_and_equals_one_devices(mesh, make):
    for size in (10, 300_001):
        made = make(size, device=mesh)
        assert (made.sharding.axis is not None) == (size > 10)
        np.testing.assert_array_equal(made.numpy(), make(size).numpy(), strict=True)


def test_a_draw_without_a_seed_is_one_value_on_all_members(mesh):
    first, *others = mesh.parts(eg.random.normal((4,), device=mesh))
    assert all((first.numpy() == other.numpy()).all() for other in others)
    assert len(eg.unique_values(eg.random.uniform((200_000,), dtype=eg.float64, device=mesh))) == 200_000


def test_a_tensor_like_another_is_split_like_it(mesh):
    x = mesh.join([A[:, :1], A[:, 1:1], A[:, 1:]], 1)
    assert {each.sharding for each in (eg.zeros_like(x), eg.full_like(x, 2), x * 2, x + A, x.astype(int))} == {
        x.sharding
    }


def test_tensors_move_between_meshes_and_members_may_share_a_task(mesh, cluster):
    with eg.connect(cluster, cpus=2) as context:
        mixed = eg.Mesh(["/job:localhost/device:CPU:1", LOCAL, context.tasks("worker")[1]])
        x = mixed.shard(A)
        assert_same(mixed, eg.sort(-eg.reshape(x @ x.T, (-1,)))[[7, 0]], np.sort(-(A @ A.T).ravel())[[7, 0]])
        other = eg.Mesh(context.tasks("worker")[:2])
        assert_same(other, other.shard(x, 1) + x.to_device(other), 2 * A)
        with pytest.raises(InvalidArgumentError, match="move one with to_device"):
            x + other.shard(A)


def test_a_scalar_reads_as_a_number_and_a_tensor_shows_its_split(mesh):
    x = mesh.shard(A)
    assert (str(x.sum()), f"{x.mean():.1f}", bool(x.max() > 3), {x[1, 1]: 1}[8.0]) == ("595.0", "17.0", True, 1)
    assert repr(x).endswith("split on axis 0 at 0, 2, 4, 5)")
    assert repr(eg.Variable(mesh.replicate(A))).endswith("replicated)")
    assert x._repr_html_().count("<rect") == 3


async def test_a_tensor_can_be_awaited(mesh):
    np.testing.assert_array_equal(await mesh.shard(A, 1), A)


def test_the_profiler_shows_a_move_and_the_line_that_caused_it(mesh, tmp_path):
    x = mesh.shard(A[:, :5])
    with eg.profile(tmp_path / "trace.json"):
        (x + x.T).numpy()
    trace = (tmp_path / "trace.json").read_text()
    assert "mesh move" in trace
    assert "test_mesh.py" in trace


def test_what_cannot_run_on_pieces_is_not_gathered_past_the_limit(mesh, monkeypatch):
    matrix = A[:, :5] + 9 * np.eye(5)
    x = mesh.shard(matrix)
    assert_same(mesh, eg.linalg.inv(x), np.linalg.inv(matrix))
    monkeypatch.setattr(splits, "GATHER_LIMIT", 100)
    with pytest.raises(UnimplementedError, match=r"MatrixInverse cannot run on the pieces.*mesh\.replicate"):
        eg.linalg.inv(mesh.shard(x, 1))
    with pytest.raises(UnimplementedError, match=r"NumPy's busday_count.*numpy\(\)"):
        np.busday_count(*[mesh.shard(np.arange(50).astype("M8[D]"))] * 2)
    assert_same(mesh, eg.linalg.inv(mesh.replicate(x)), np.linalg.inv(matrix))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda mesh: eg.Mesh([]), "at least one device"),
        (lambda mesh: eg.Mesh([T0, T0]), "only once"),
        (lambda mesh: eg.Mesh([mesh]), "ordinary devices"),
        (lambda mesh: mesh.shard(A, 2), "axis 2 is out of range"),
        (lambda mesh: mesh.shard(1.0), "a scalar has no axes"),
        (lambda mesh: mesh.parts(eg.asarray(A)), "a tensor on this mesh"),
        (lambda mesh: mesh.join([A, A]), "a list of 3"),
        (lambda mesh: mesh.join([A, A, A.T]), "may differ only along axis 0"),
        (lambda mesh: mesh.map(abs, mesh.replicate(A)), "split over this mesh"),
        (lambda mesh: mesh.shard(A) @ A, "has 7 columns"),
        (lambda mesh: mesh.shard(A)[5], "index 5 is out of range"),
        (lambda mesh: mesh.shard(A)[[1, 5]].numpy(), "index 5 is out of range"),
        (lambda mesh: (mesh.shard(np.arange(6)) // 0).sum().item(), "division by zero"),
    ],
)
def test_a_mistake_is_named_and_raised_only_once(mesh, mistake, message):
    with pytest.raises(InvalidArgumentError, match=message):
        mistake(mesh)


def test_a_dead_member_is_named_and_the_survivors_go_on_from_a_checkpoint(tmp_path):
    with eg.LocalCluster(workers=3) as cluster, eg.connect(cluster) as context:
        tasks = context.tasks("worker")
        w = eg.Variable(eg.Mesh(tasks).shard(A))
        eg.checkpoint.save(tmp_path / "w", {"w": w})
        os.kill(list(cluster.pids.values())[1], signal.SIGKILL)
        with pytest.raises(UnavailableError, match="task:1"):
            float((w @ w.T).sum())
        survivors = eg.Mesh([tasks[0], tasks[2]])
        w = eg.Variable(survivors.shard(np.zeros_like(A)))
        eg.checkpoint.restore(tmp_path / "w", {"w": w})
        assert_same(survivors, w @ w.T, A @ A.T)


def test_members_may_hold_several_pieces(module_ctx):
    mesh = eg.Mesh(module_ctx.tasks("worker")[:2], pieces=3)
    x, w = mesh.shard(A), eg.Variable(mesh.replicate(eg.asarray(A.T, device=T0)))
    w += 1
    assert_same(mesh, eg.sort(eg.reshape(x @ w - x.mean(), (-1,)))[::-1], np.sort(A @ (A.T + 1) - A.mean(), None)[::-1])


def test_an_array_larger_than_all_the_members_memory_spills(tmp_path):
    with eg.LocalCluster(workers=2, memory_limit=160 << 20) as cluster, eg.connect(cluster) as context:
        count = 48 << 20
        x = eg.reshape(eg.arange(count, dtype=eg.int64, device=eg.Mesh(context.tasks("worker"), pieces=16)), (-1, 1024))
        assert (x % 4).sum(axis=0)[:4].tolist() == [0, count >> 10, count >> 9, 3 * count >> 10]
        assert x.max() == count - 1


def scattered_out_of_range(x):
    v = eg.Variable(x)
    v.scatter_add([0, 9], np.ones((2, 3), np.int64))
    return v.read()


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize("fail", [lambda x: x // 0, lambda x: eg.take(x, x[0] + 8, axis=1), scattered_out_of_range])
def test_an_error_of_several_members_is_raised_once(mesh, module_ctx, rows, fail):
    reads = [eg.max, eg.argmax, lambda y: y[0], lambda y: y.to_device(mesh.members[0])]
    for read in reads:
        with pytest.raises(eg.errors.InvalidArgumentError):
            read(fail(mesh.shard(np.ones((rows, 3), np.int64)))).numpy()
        module_ctx.sync()


def test_the_errors_of_two_calls_on_one_line_stay_apart(mesh, module_ctx):
    first, _ = (1 // mesh.shard(np.array(divisors)) for divisors in ([0, 1, 1], [1, 0, 1]))
    with pytest.raises(eg.errors.InvalidArgumentError):
        first.numpy()
    with pytest.raises(eg.errors.InvalidArgumentError) as caught:
        module_ctx.sync()
    assert caught.value.task.endswith("task:1")
