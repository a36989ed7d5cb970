import subprocess
import sys
from pathlib import Path

import pytest

import eagerly as eg
from checkpoint_samples import names_in


@pytest.mark.parametrize("how", ["kill", "interrupt", "fill"])
@pytest.mark.parametrize("kind", ["prefix", "manager"])
def test_a_save_stopped_at_any_point_leaves_a_whole_checkpoint(tmp_path, kind, how):
    command = [sys.executable, Path(__file__).with_name("interrupted_saver.py"), tmp_path, kind, how]
    attempts = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert attempts > 8
    found = []
    for directory in (tmp_path / str(attempt) for attempt in range(attempts)):
        saved = eg.checkpoint.load(directory)
        assert (saved["a"] == saved["b"]).all()
        found.append(saved["b"].item())
        if how == "fill" and found[-1] == 1:
            assert names_in(directory) == names_in(tmp_path / "start")

        # The next save clears away whatever this one left.
        if kind == "prefix":
            prefix = eg.checkpoint.save(directory / "m", {"b": 3})
        else:
            prefix = eg.checkpoint.Manager(directory, keep=1).save(3, {"b": 3})
        assert eg.checkpoint.load(directory)["b"] == 3
        left = [name for name in names_in(directory) if name != "checkpoint"]
        assert left[-1] == f"{Path(prefix).name}.index"
        assert {name.split(".")[0] for name in left} == {Path(prefix).name}
        assert len(left) == 1 + int(left[0][-5:])
    assert found == sorted(found) and (found[0], found[-1]) == (1, 2)
