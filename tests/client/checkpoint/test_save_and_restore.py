"""Saving and restoring within one process."""

import collections
import os
import threading
import tracemalloc
import uuid

import numpy as np
import pytest

import eagerly as eg
from checkpoint_samples import assert_holds, assert_same_bits, blank, every_kind, names_in
from eagerly import errors


@pytest.fixture(params=["plain", "file", "memory"])
def prefix(request, tmp_path):
    path = f"{tmp_path}/run [1]/my *model"
    return {"plain": path, "file": f"file://{path}", "memory": f"memory://{uuid.uuid4().hex}/run [1]/m"}[request.param]


def test_every_dtype_comes_back_bit_for_bit(prefix):
    arrays = every_kind()
    eg.checkpoint.save(prefix, {name: eg.Variable(array) for name, array in arrays.items()})
    variables = {name: eg.Variable(blank(array)) for name, array in arrays.items()}
    eg.checkpoint.restore(prefix, variables)
    assert_holds({name: variable.numpy() for name, variable in variables.items()}, arrays)
    assert_holds(eg.checkpoint.load(prefix), arrays)


def test_names_are_keys_and_positions_joined_by_slashes(tmp_path):
    layer = collections.namedtuple("Layer", "w b")(eg.Variable([1.0]), eg.Variable([2.0]).read())
    state = {"net": {"layers": [layer, {3: np.int8(4)}]}, "epoch": 5, "sizes": [[1, 2]], "note": "hi", "none": {}}
    assert eg.checkpoint.save(tmp_path / "m", state) == str(tmp_path / "m")
    expected = {
        "net/layers/0/w": np.float32([1]),
        "net/layers/0/b": np.float32([2]),
        "net/layers/1/3": np.int8(4),
        "epoch": np.int64(5),
        "sizes": np.int64([[1, 2]]),
        "note": b"hi",
    }
    assert_holds(eg.checkpoint.load(tmp_path / "m"), expected)


def test_an_empty_state_makes_an_empty_checkpoint(tmp_path):
    assert dict(eg.checkpoint.load(eg.checkpoint.save(tmp_path / "m", {}))) == {}


def _cycle():
    state = {}
    state["self"] = state
    return state


@pytest.mark.parametrize(
    ("state", "complaint"),
    [
        ([np.ones(1)], "must be a dict"),
        ({"a/b": 1, "a": {"b": 2}}, "both named 'a/b'"),
        ({"": 1}, "cannot be a key"),
        ({"\0a": 1}, "cannot be a key"),
        ({(1, 2): 1}, "cannot be a key"),
        ({"\ud800": 1}, "cannot be a key"),
        ({"a": {"b": None}}, "cannot save 'a/b'"),
        ({"a": np.zeros(1, "datetime64[s]")}, "cannot save 'a'"),
        (_cycle(), "contains itself"),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused_before_anything_is_written(tmp_path, state, complaint):
    with pytest.raises(errors.InvalidArgumentError, match=complaint):
        eg.checkpoint.save(tmp_path / "m", state)
    assert names_in(tmp_path) == []


def test_a_traced_function_cannot_save(tmp_path):
    with pytest.raises(errors.FailedPreconditionError, match=r"inside eg\.function"):
        eg.function(lambda: eg.checkpoint.save(tmp_path / "m", {}))()


def test_a_directory_is_not_a_prefix(tmp_path):
    for path in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(errors.InvalidArgumentError, match="save to a prefix in it"):
            eg.checkpoint.save(path, {"w": 1})


def test_saving_over_a_prefix_replaces_it_and_touches_no_other(tmp_path):
    eg.checkpoint.save(tmp_path / "m.v2", {"other": 1})
    for value in range(3):
        eg.checkpoint.save(tmp_path / "m", {f"w{value}": value})
        assert_holds(eg.checkpoint.load(tmp_path / "m"), {f"w{value}": np.int64(value)})
    assert names_in(tmp_path) == ["m.data-00000-of-00001", "m.index", "m.v2.data-00000-of-00001", "m.v2.index"]


def test_saving_over_a_damaged_checkpoint_works(tmp_path):
    eg.checkpoint.save(tmp_path / "m", {"w": 1})
    (tmp_path / "m.index").write_bytes(b"junk")
    eg.checkpoint.save(tmp_path / "m", {"w": 2})
    assert eg.checkpoint.load(tmp_path / "m")["w"] == 2


def test_an_open_checkpoint_keeps_its_values_when_it_is_saved_over(tmp_path):
    opened = eg.checkpoint.load(eg.checkpoint.save(tmp_path / "m", {"w": 1}))
    for value in (2, 3):
        eg.checkpoint.save(tmp_path / "m", {"w": value})
        assert opened["w"] == 1


def test_savers_to_one_prefix_take_turns(tmp_path):
    def keep_saving(value):
        for _ in range(5):
            eg.checkpoint.save(tmp_path / "m", {"a": np.full(100_000, value), "b": value})

    threads = [threading.Thread(target=keep_saving, args=[value]) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    saved = eg.checkpoint.load(tmp_path / "m")
    assert (saved["a"] == saved["b"]).all()


def test_files_are_synced_before_they_are_renamed_and_the_directory_after(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(("sync", os.fstat(fd).st_ino)), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda a, b: (events.append(("rename", os.stat(a).st_ino)), replace(a, b)))
    eg.checkpoint.save(tmp_path / "m", {"w": 1})
    shard, index, directory = (os.stat(tmp_path / name).st_ino for name in ("m.data-00000-of-00001", "m.index", ""))
    assert {("sync", shard), ("sync", index)} <= set(events[:-4])
    assert events[-4:] == [("rename", shard), ("sync", directory), ("rename", index), ("sync", directory)]


def test_restoring_takes_only_the_names_that_are_asked_for(tmp_path):
    eg.checkpoint.save(tmp_path / "m", {"w": [1.0, 2.0], "extra": 3})
    w = eg.Variable([0.0, 0.0])
    eg.checkpoint.restore(tmp_path, {"w": w})
    assert w.assign_add([1.0, 1.0]).numpy().tolist() == [2.0, 3.0]


def test_a_failed_restore_lists_every_name_and_changes_no_variable(tmp_path):
    eg.checkpoint.save(tmp_path / "m", {"fine": 1.0, "weights": 1.0, "shape": [1.0, 2.0], "dtype": 1, "array": 1.0})
    state = {name: eg.Variable(0.0) for name in ("fine", "weight", "absent", "shape", "dtype")} | {"array": np.ones(())}
    with pytest.raises(errors.InvalidArgumentError) as raised:
        eg.checkpoint.restore(tmp_path / "m", state)
    assert str(raised.value).splitlines()[1:] == [
        "  'weight' is missing; did you mean 'weights'?",
        "  'absent' is missing",
        "  'shape' is float32[2] in the checkpoint, but the variable is float32[]",
        "  'dtype' is int64[] in the checkpoint, but the variable is float32[]",
        "  'array' is a ndarray, but only variables can be restored; read it with load()",
    ]
    with pytest.raises(errors.NotFoundError, match="'absent' is missing"):
        eg.checkpoint.restore(tmp_path / "m", {name: state[name] for name in ("fine", "absent")})
    assert state["fine"].item() == 0


@pytest.mark.parametrize("size", [4, 3_000_000], ids=["held", "read twice"])
def test_damage_found_half_way_is_listed_and_changes_no_variable(tmp_path, size):
    eg.checkpoint.save(tmp_path / "m", {name: np.ones(size, np.float32) for name in "abcd"})
    with open(tmp_path / "m.data-00000-of-00001", "r+b") as shard:
        for position in (1, 3):
            shard.seek(position * size * 4)
            shard.write(b"\x01")
    state = {name: eg.Variable(np.zeros(size, np.float32)) for name in "abcd"}
    with pytest.raises(errors.DataLossError, match=r"(?s)m.data-00000-of-00001 is damaged at 'b'.*at 'd'"):
        eg.checkpoint.restore(tmp_path / "m", state)
    assert not any(variable.numpy().any() for variable in state.values())


def test_saving_and_restoring_hold_no_second_copy_of_the_state(tmp_path):
    tracemalloc.start()
    try:
        state = {n: eg.Variable(np.full(1 << 20, n, np.float64)) for n in range(10)}
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        eg.checkpoint.restore(eg.checkpoint.save(tmp_path / "m", state), state)
        assert tracemalloc.get_traced_memory()[1] - before < 12 << 20
    finally:
        tracemalloc.stop()
    assert_same_bits(state[9].numpy(), np.full(1 << 20, 9.0))


def test_training_resumes_exactly_with_the_optimizer_state(tmp_path):
    def start():
        w = eg.Variable([1.0, -2.0])
        optimizer = eg.optim.Adam({"w": w}, learning_rate=0.1)
        return w, optimizer, {"w": w, "optimizer": optimizer.state}

    def train(w, optimizer):
        for _ in range(3):
            optimizer.apply({"w": w.read()})

    w, optimizer, state = start()
    train(w, optimizer)
    eg.checkpoint.save(tmp_path / "m", state)
    train(w, optimizer)
    resumed, optimizer, state = start()
    eg.checkpoint.restore(tmp_path / "m", state)
    train(resumed, optimizer)
    assert_same_bits(resumed.numpy(), w.numpy())


@pytest.mark.parametrize("shared_name", [None, "tied"])
def test_names_that_lead_to_one_variable_must_agree(device, tmp_path, shared_name):
    eg.checkpoint.save(tmp_path / "m", {"a": [1.0, 2.0], "same": [1.0, 2.0], "other": [1.0, 3.0]})
    tied = eg.Variable([0.0, 0.0], shared_name=shared_name)
    alias = eg.Variable.open(shared_name) if shared_name else tied
    with pytest.raises(errors.InvalidArgumentError, match="'a' and 'other' are one variable"):
        eg.checkpoint.restore(tmp_path / "m", {"a": tied, "other": alias})
    assert not tied.numpy().any()
    eg.checkpoint.restore(tmp_path / "m", {"a": tied, "same": alias})
    assert tied.numpy().tolist() == [1, 2]
    tied.destroy()


def test_python_floats_come_back_exactly_and_fit_a_float32_variable(device, tmp_path):
    saved = eg.checkpoint.load(eg.checkpoint.save(tmp_path / "m", {"time": 1700000060.0, "losses": [0.1, 0.5]}))
    assert (saved["time"].item(), saved["losses"].tolist()) == (1700000060.0, [0.1, 0.5])
    losses = eg.Variable([0.0, 0.0])
    eg.checkpoint.restore(tmp_path / "m", {"losses": losses})
    assert_same_bits(losses.numpy(), np.float32([0.1, 0.5]))
