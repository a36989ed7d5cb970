import uuid

import pytest

import eagerly as eg
from checkpoint_samples import names_in
from eagerly import errors
from eagerly.checkpoint import Manager


@pytest.fixture(params=["local", "memory"])
def directory(request, tmp_path):
    return tmp_path / "runs" / "[1]" if request.param == "local" else f"memory://{uuid.uuid4().hex}/[1]"


def test_a_new_manager_carries_on_from_the_directory(directory):
    w = eg.Variable(-1)
    assert Manager(directory).restore({"w": w}) is None and w.item() == -1
    for step in (0, 5, 10, 15):
        Manager(directory, keep=2).save(step, {"w": step * 2})
    manager = Manager(directory)
    assert manager.steps == [10, 15]
    assert (manager.restore({"w": w}), w.item()) == (15, 30)
    assert (manager.restore({"w": w}, step=10), w.item()) == (10, 20)
    with pytest.raises(errors.NotFoundError, match="the directory has ckpt-10, ckpt-15"):
        manager.restore({"w": w}, step=5)


def test_the_latest_is_the_one_saved_last_even_after_going_back(tmp_path):
    manager = Manager(tmp_path, keep=2)
    for step in (100, 200, 110, 110, 120):
        manager.save(step, {"w": step})
    assert manager.steps == [110, 120]


def test_only_the_managers_own_old_checkpoints_are_deleted(tmp_path):
    manager = Manager(tmp_path, keep=1)
    manager.save(1, {"w": 1})
    eg.checkpoint.save(tmp_path / "best", {"w": 1})
    (tmp_path / "ckpt-1.notes").touch()
    manager.save(10, {"w": 2})
    assert names_in(tmp_path) == [
        *("best.data-00000-of-00001", "best.index", "checkpoint", "ckpt-1.notes"),
        *("ckpt-10.data-00000-of-00001", "ckpt-10.index"),
    ]


def test_keep_none_keeps_all_and_the_directory_can_move(tmp_path):
    for step in range(5):
        Manager(tmp_path / "a", keep=None).save(step, {})
    (tmp_path / "a").rename(tmp_path / "b")
    assert Manager(tmp_path / "b").steps == [0, 1, 2, 3, 4]


def test_a_lost_latest_checkpoint_stops_a_restore_but_not_a_save(tmp_path, caplog):
    manager, w = Manager(tmp_path), eg.Variable(0)
    for step in (1, 2):
        manager.save(step, {"w": step})
    (tmp_path / "ckpt-2.index").unlink()
    with pytest.raises(errors.NotFoundError, match="'ckpt-2', which is missing"):
        manager.restore({"w": w})
    manager.save(3, {"w": 3})
    assert "starting a new list" in caplog.text
    assert (manager.restore({"w": w}), manager.restore({"w": w}, step=1)) == (3, 1)


@pytest.mark.parametrize("wrong", [-1, 1.0, "3", True])
def test_steps_and_keep_are_whole_numbers(tmp_path, wrong):
    with pytest.raises(errors.InvalidArgumentError, match="keep must be a whole number from 1"):
        Manager(tmp_path, keep=wrong)
    with pytest.raises(errors.InvalidArgumentError, match="step must be a whole number from 0"):
        Manager(tmp_path).save(wrong, {})


def test_a_file_is_not_taken_for_an_empty_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(errors.FailedPreconditionError, match="is a file"):
        Manager(tmp_path / "file").restore({})
