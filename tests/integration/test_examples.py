"""What holds for every example. Most have a test file of their own."""

import ast
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import eagerly as eg
from support import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PRIVATE = re.compile(r"_(?!_\w+__$)\w+|eagerly_(core|server|protos)")

every_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)


def private_names(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                names += name.split(".")
            case ast.Call(func=ast.Name(id="getattr" | "setattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                names.append(name)
    return [name for name in names if PRIVATE.fullmatch(name)]


@pytest.mark.parametrize(
    "source",
    [
        "x._value",
        "import eagerly._tensor",
        "from eagerly import _math",
        "from eagerly_core import x",
        "getattr(x, '_y')",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_names(source)


@every_example
def test_no_example_reaches_into_a_private_name(example):
    assert private_names(example.read_text()) == []


@every_example
def test_every_example_has_a_test_and_is_in_the_manual(example):
    path = f'"examples" / "{example.name}"'
    assert any(path in test.read_text() for test in (ROOT / "tests").rglob("test_*.py")), f"no test opens {path}"
    assert f"(../examples/{example.name})" in (ROOT / "docs" / "guide.md").read_text()


def test_the_model_parallel_example_learns_with_one_op_a_step_on_each_worker():
    command = [sys.executable, ROOT / "examples" / "model_parallel.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(re.findall(r"accuracy (\d+)%", output)[-1]) >= 95
    assert re.findall(r"ran (\d+) ops in 300 steps", output) == ["300", "300"]


@pytest.mark.parametrize(
    ("option", "complaint"), [("--workers=0", "from 1 to 1024 workers"), ("--plot=absent/plot.png", "no folder absent")]
)
def test_the_out_of_core_example_explains_a_bad_option(option, complaint, tmp_path):
    command = [sys.executable, ROOT / "examples" / "out_of_core.py", "--rows=100", option]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode and complaint in done.stderr and "Traceback" not in done.stderr


@pytest.mark.timeout(180)
def test_the_split_model_trains_under_a_limit_that_one_worker_cannot_meet():
    command = [sys.executable, ROOT / "examples" / "split_model.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(re.findall(r"accuracy (\d+)%", output)[-1]) >= 85
    assert "spilled 0 bytes" in output
    alone = subprocess.run([*command, "--workers", "1"], capture_output=True, text=True)
    assert "ResourceExhaustedError" in alone.stderr


def test_the_xarray_example_stays_on_the_mesh_and_prints_what_numpy_finds(ctx):
    path = ROOT / "examples" / "city_temperatures.py"
    example = runpy.run_path(str(path))
    data, mesh = example["load"](), eg.Mesh(ctx.tasks("worker"))
    found = example["analyse"](data.copy(data=mesh.shard(data.values)))
    output = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout
    for name, expected in example["analyse"](data).items():
        assert found[name].data.sharding is not None
        np.testing.assert_allclose(found[name], expected)
        assert re.search(rf"{name} +{expected[0].item():.2f} +{expected[1].item():.2f}", output)
