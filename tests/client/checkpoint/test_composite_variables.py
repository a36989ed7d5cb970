"""Mirrored and sharded variables, restored onto another number of workers."""

import numpy as np
import pytest

import eagerly as eg
from checkpoint_samples import assert_holds, assert_same_bits
from eagerly import errors
from eagerly.checkpoint import load, restore, save
from support import LOCAL, T0, T1, T2

W = np.arange(14, dtype=np.float32).reshape(7, 2)


def sharded(array, devices):
    return eg.ShardedVariable(array.shape, devices, init=array)


def rows_of(table):
    return np.concatenate([shard.numpy() for shard in table.shards])


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("array", [W, W[:2], W[:1], W[:0]], ids=len)
def test_a_sharded_variable_is_one_tensor_that_any_layout_restores(ctx, tmp_path, array, shared):
    save(tmp_path / "m", {"w": sharded(array, [T0, T1, T2])}, shared=shared)
    assert_holds(load(tmp_path / "m"), {"w": array})
    for devices in ([T2, T0], [T1], [T0, LOCAL, T1, T2]):
        table = sharded(array * 0, devices)
        restore(tmp_path / "m", {"w": table}, shared=shared)
        assert_same_bits(rows_of(table), array)
    plain = eg.Variable(array * 0, device=T1)
    restore(tmp_path / "m", {"w": plain}, shared=shared)
    assert_same_bits(plain.numpy(), array)


def test_rows_taken_from_a_larger_slice_are_checked_with_all_of_it(ctx, tmp_path):
    array = np.random.default_rng(0).random((1001, 700), np.float32)
    table = sharded(array * 0, [T0, T1, T2])
    restore(save(tmp_path / "m", {"w": array}), {"w": table})
    assert_same_bits(rows_of(table), array)
    with open(tmp_path / "m.data-00000-of-00001", "r+b") as shard:
        shard.write(b"oops")
    with pytest.raises(errors.DataLossError, match="no variable was changed"):
        restore(tmp_path / "m", {"w": table})


@pytest.mark.parametrize("shared", [True, False])
def test_a_mirrored_variable_and_its_optimizer_are_saved_once_and_restored_to_every_member(ctx, tmp_path, shared):
    def start(*devices):
        replicas = eg.ParallelDevice(devices)
        with eg.device(replicas):
            w = eg.Variable(W)
            optimizer = eg.optim.Adam([w], learning_rate=0.1)

        def step():
            with eg.device(replicas):
                optimizer.apply([w.read()])
                return replicas.unpack(w.read())

        return {"w": w, "optimizer": optimizer.state}, step

    state, step = start(T0, T1)
    step()
    save(tmp_path / "m", state, shared=shared)
    assert load(tmp_path / "m").shapes["w"] == W.shape
    expected = step()[0].numpy()
    state, step = start(T2, T1, T0)
    restore(tmp_path / "m", state, shared=shared)
    for member in step():
        assert_same_bits(member.numpy(), expected)


def test_a_parallel_tensor_is_not_saved_as_its_first_member(ctx, tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="unpack a parallel tensor"):
        save(tmp_path / "m", {"x": eg.ParallelDevice([T0, T1]).shard(W)})


@pytest.mark.parametrize("devices", [[T2, T0], [T1], None], ids=["two", "one", "plain"])
def test_the_optimizer_of_a_sharded_variable_resumes_on_any_layout(ctx, tmp_path, devices):
    def step(state, rows):
        with eg.GradientTape() as tape:
            loss = eg.sum(state["w"][rows] ** 2)
        state["optimizer"].apply(tape.gradient(loss, [state["w"]]))
        return state["w"].numpy()

    before, after = (
        {"w": w, "optimizer": eg.optim.Adam([w], 0.1)}
        for w in (sharded(W, [T0, T1, T2]), sharded(W * 0, devices) if devices else eg.Variable(W * 0))
    )
    step(before, [6])
    step(before, [3, 6])
    restore(save(tmp_path / "m", before), after)
    np.testing.assert_allclose(step(after, [0, 6]), step(before, [0, 6]), rtol=1e-6)


def test_a_list_that_starts_with_a_number_keeps_its_variables_apart(tmp_path):
    saved = load(save(tmp_path / "m", {"run": [2**40 + 1, eg.Variable(0.5)]}))
    assert {name: value.item() for name, value in saved.items()} == {"run/0": 2**40 + 1, "run/1": 0.5}


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("size", [6, 7])
def test_copies_that_differ_are_all_saved_and_need_as_many_members(ctx, tmp_path, shared, size):
    def start(devices, whole):
        replicas = eg.ParallelDevice(devices)
        return replicas, {
            "v": eg.Variable(replicas.shard(whole), device=replicas),
            "w": eg.Variable(W, device=replicas),
        }

    whole = np.arange(float(size))
    save(tmp_path / "m", start([T0, LOCAL, T1], whole)[1], shared=shared)
    parts = np.array_split(whole, 3)
    assert_holds(load(tmp_path / "m"), {"w": W} | {f"v/.REPLICAS/{n}": part for n, part in enumerate(parts)})
    replicas, state = start([T2, T1, LOCAL], whole * 0)
    restore(tmp_path / "m", state, shared=shared)
    assert [part.numpy().tolist() for part in replicas.unpack(state["v"])] == [part.tolist() for part in parts]
    for other in (start([T0, T1], whole)[1], {"v": eg.Variable(parts[0])}):
        with pytest.raises(errors.InvalidArgumentError, match="different value on each of 3 members"):
            restore(tmp_path / "m", other)
