import json

import numpy as np
from click.testing import CliRunner

import eagerly as eg
from eagerly_server.cli import main


def run(*arguments):
    return CliRunner().invoke(main, ["checkpoint", *map(str, arguments)])


def test_it_lists_names_dtypes_and_shapes(tmp_path):
    prefix = eg.checkpoint.save(tmp_path / "m", {"w": np.ones((4, 2), np.float32), "\x1b[2J": "text"})
    assert run(tmp_path).output.splitlines() == [
        r"'\x1b[2J'  string      []",
        r"w          float32     [4, 2]",
        f"2 tensors, 9 elements, in {prefix}",
    ]
    assert json.loads(run(tmp_path, "--json").output)["tensors"]["w"] == {"dtype": "float32", "shape": [4, 2]}


def test_it_reads_the_data_only_to_verify_it(tmp_path):
    eg.checkpoint.save(tmp_path / "m", {"w": 1})
    assert run(tmp_path, "--verify").exit_code == 0
    (tmp_path / "m.data-00000-of-00001").write_bytes(bytes(8))
    assert run(tmp_path).exit_code == 0
    verified = run(tmp_path, "--verify")
    assert verified.exit_code == 1 and "is damaged at 'w'" in verified.output


def test_a_wrong_path_is_one_line(tmp_path):
    result = run(tmp_path / "m")
    assert result.exit_code == 1 and result.output.startswith("eagerly: there is no checkpoint at")
