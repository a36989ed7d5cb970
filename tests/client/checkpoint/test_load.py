"""Finding checkpoints, and reading them as mappings."""

import os
import shutil

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from eagerly.checkpoint import Manager, load, save


def test_a_checkpoint_is_a_read_only_mapping(tmp_path):
    found = load(save(tmp_path / "m", {"weights": np.ones((4, 2), np.float32), "b": 7}))
    assert (list(found), len(found), found.path) == (["b", "weights"], 2, str(tmp_path / "m"))
    assert found.shapes == {"weights": (4, 2), "b": ()}
    assert found.dtypes == {"weights": eg.float32, "b": eg.int64}
    assert "b" in found and "x" not in found and found.get("x") is None and found.get(3) is None
    with pytest.raises(errors.NotFoundError, match="no tensor 'weight'; did you mean 'weights'"):
        found["weight"]
    with pytest.raises(TypeError):
        found["b"] = 1


def test_names_and_shapes_come_from_the_index_alone(tmp_path):
    save(tmp_path / "m", {f"layer {n}": {"w": np.full(3, n)} for n in range(10_000)})
    assert load(tmp_path / "m")["layer 9876/w"].tolist() == [9876] * 3
    (tmp_path / "m.data-00000-of-00001").unlink()
    found = load(tmp_path / "m")
    assert len(found.shapes) == 10_000 and "layer 17/w" in found
    with pytest.raises(errors.NotFoundError, match=r"m\.data-00000-of-00001"):
        found["layer 17/w"]


@pytest.mark.parametrize("name", ["", "/", "/ckpt-10", "/ckpt-10.index", "/ckpt-10.data-00000-of-00001", "/checkpoint"])
def test_any_name_for_a_checkpoint_finds_it(tmp_path, name):
    manager = Manager(tmp_path / "my [run]")
    for step in (9, 10):
        manager.save(step, {"step": step})
    assert load(manager.directory + name)["step"] == 10


def test_nothing_there_is_not_found_and_says_what_is(tmp_path):
    for path in (tmp_path, tmp_path / "m", tmp_path / "no" / "m", tmp_path / "m.index"):
        with pytest.raises(errors.NotFoundError, match="there is no"):
            load(path)
    save(tmp_path / "model", {})
    with pytest.raises(errors.NotFoundError, match="the directory has model"):
        load(tmp_path / "m")


@pytest.mark.parametrize("carry", [os.rename, shutil.copytree])
def test_a_directory_that_was_moved_or_copied_uses_its_own_files(tmp_path, carry):
    old, new = tmp_path / "old", tmp_path / "new"
    for step in (1, 2):
        save(old / f"m-{step}", {"step": step})
    (old / "checkpoint").write_text(f'model_checkpoint_path: "{old}/m-1"\n')
    carry(old, new)
    assert load(new).path == str(new / "m-1")


@pytest.mark.parametrize(
    "content",
    [
        b'model_checkpoint_path: "m-1"',
        b'\xef\xbb\xbfmodel_checkpoint_path: "m-1"\r\nall_model_checkpoint_paths: "m-1"\r\n',
        '# best\rmodel_checkpoint_path: "m-1"\r'.encode("utf-16"),
        b'model_checkpoint_path: "C:\\\\Users\\\\me\\\\m-1"\nlast_preserved_timestamp: 1.5e9\n',
        b'model_checkpoint_path: "gs://gone/run/m-1"\n',
        b"model_checkpoint_path: './m-1.index'\n",
    ],
)
def test_the_state_file_is_read_as_people_and_other_systems_write_it(tmp_path, content):
    for step in (1, 2):
        save(tmp_path / f"m-{step}", {"step": step})
    (tmp_path / "checkpoint").write_bytes(content)
    assert load(tmp_path)["step"] == 1


@pytest.mark.parametrize(
    ("content", "error", "complaint"),
    [
        (b"", errors.DataLossError, "checkpoint is damaged"),
        (b"m-1", errors.DataLossError, "checkpoint is damaged"),
        (b'model_checkpoint_path: "m-', errors.DataLossError, "checkpoint is damaged"),
        (b"\xff\0\xfe", errors.DataLossError, "checkpoint is damaged"),
        (b'model_checkpoint_path: "m-3"', errors.NotFoundError, "'m-3', which is missing; the directory has m-1"),
    ],
)
def test_a_wrong_state_file_never_picks_another_checkpoint(tmp_path, content, error, complaint):
    save(tmp_path / "m-1", {})
    (tmp_path / "checkpoint").write_bytes(content)
    with pytest.raises(error, match=complaint):
        load(tmp_path)


def test_without_a_state_file_the_highest_step_is_the_latest(tmp_path):
    for step in (9, 100, 20):
        save(tmp_path / f"cp-{step}.ckpt", {"step": step})
    assert load(tmp_path)["step"] == 100
    save(tmp_path / "best", {})
    with pytest.raises(errors.InvalidArgumentError, match=r"cannot tell which.*best, cp-9"):
        load(tmp_path)
