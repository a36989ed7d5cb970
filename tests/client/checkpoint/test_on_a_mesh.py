import itertools

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from meshes import assert_same, scatter
from support import T0, T1, T2

CUBE = np.arange(5 * 6 * 7.0).reshape(5, 6, 7)


@pytest.fixture
def three(ctx):
    return eg.Mesh([T0, T1, T2])


@pytest.mark.parametrize("shared", [True, False])
def test_any_split_restores_on_any_other_and_on_one_device(three, tmp_path, shared):
    rng, two = np.random.default_rng(0), eg.Mesh([T2, T0])

    def every_layout(mesh, array):
        return [mesh.replicate(array), *(scatter(mesh, array, rng, axis) for axis in (0, 1, 2, 0, 1, 2))]

    tensors = every_layout(three, CUBE)
    eg.checkpoint.save(tmp_path / "a", {"tensors": tensors, "variables": [*map(eg.Variable, tensors)]}, shared=shared)
    saved = eg.checkpoint.load(tmp_path / "a")
    assert len(saved) == 14
    for name in saved:
        np.testing.assert_array_equal(saved[name], CUBE, strict=True)
    for mesh, zeros in [(each, x) for each in (two, three) for x in every_layout(each, 0 * CUBE)]:
        variables = [eg.Variable(zeros) for _ in tensors]
        eg.checkpoint.restore(tmp_path / "a", {"variables": variables}, shared=shared)
        for variable in variables:
            assert variable.sharding == zeros.sharding
            assert_same(mesh, variable.read(), CUBE)
    plain = [eg.Variable(0 * CUBE, device=T1) for _ in tensors]
    eg.checkpoint.restore(tmp_path / "a", {"tensors": plain}, shared=shared)
    assert all(np.array_equal(each.numpy(), CUBE) for each in plain)


@pytest.mark.parametrize("array", [np.array([["a", "bc", ""], ["d", "e", "fgh"]], object), np.zeros((4, 0))])
def test_strings_and_arrays_with_no_elements(three, tmp_path, array):
    for saved, restored in itertools.product((0, 1), repeat=2):
        eg.checkpoint.save(tmp_path / "a", {"x": three.shard(array, saved)})
        variable = eg.Variable(three.shard(array[::-1], restored))
        eg.checkpoint.restore(tmp_path / "a", {"x": variable})
        assert_same(three, variable.read(), array)


@pytest.mark.parametrize("shared", [True, False])
def test_large_pieces_change_their_axis(ctx, three, tmp_path, shared):
    array = np.random.default_rng(0).random((3, 2, 500_001), np.float32)
    for saved, restored in [(0, 2), (2, 1)]:
        x, variable = three.shard(array, saved), eg.Variable(three.shard(0 * array, restored))
        ctx.sync()
        before = sum(each["bytes_sent"] + each["bytes_received"] for each in ctx.stats().values())
        eg.checkpoint.save(tmp_path / "a", {"x": x}, shared=shared)
        eg.checkpoint.restore(tmp_path / "a", {"x": variable}, shared=shared)
        after = sum(each["bytes_sent"] + each["bytes_received"] for each in ctx.stats().values())
        assert not shared or after - before < 100_000
        assert [size for path in tmp_path.glob("a.data-*") if (size := path.stat().st_size)] == [array.nbytes // 3] * 3
        assert_same(three, variable.read(), array)


def test_damage_is_found_when_the_axis_changes(three, tmp_path):
    eg.checkpoint.save(tmp_path / "a", {"x": three.shard(CUBE, 0)})
    shard = min(tmp_path.glob("a.data-*"))
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    variable = eg.Variable(three.shard(-CUBE, 2))
    with pytest.raises(errors.DataLossError, match="checksum"):
        eg.checkpoint.restore(tmp_path / "a", {"x": variable})
    assert_same(three, variable.read(), -CUBE)


def test_training_goes_on_with_its_moments_on_a_smaller_mesh(three, tmp_path):
    def train(state, steps):
        for _ in range(steps):
            with eg.GradientTape() as tape:
                loss = eg.sum(eg.sin(state["w"]))
            state["optimizer"].apply(tape.gradient(loss, [state["w"]]))
        return state

    def start(value):
        w = eg.Variable(value)
        return {"w": w, "optimizer": eg.optim.Adam([w], learning_rate=0.1)}

    eg.checkpoint.save(tmp_path / "a", train(start(three.shard(CUBE, 1)), 3))
    resumed = start(eg.Mesh([T1, T2]).shard(0 * CUBE, 2))
    eg.checkpoint.restore(tmp_path / "a", resumed)
    np.testing.assert_allclose(train(resumed, 3)["w"].numpy(), train(start(CUBE), 6)["w"].numpy(), rtol=1e-12)


def test_copies_that_differ_do_not_fit_a_replicated_variable(three, tmp_path):
    replicas = eg.ParallelDevice([T0, T1, T2])
    eg.checkpoint.save(tmp_path / "a", {"x": eg.Variable(replicas.pack([1.0, 2.0, 3.0]), device=replicas)})
    with pytest.raises(errors.InvalidArgumentError, match="a different value on each of 3 members"):
        eg.checkpoint.restore(tmp_path / "a", {"x": eg.Variable(0.0, device=three)})
