"""The package as a user gets it: built, installed elsewhere, and run with no checkout in sight."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

from support import ROOT, TASKS

PACKAGES = ("eagerly", "eagerly_server", "eagerly_core", "eagerly_protos", "eagerly_tensorflow")
PIP = [sys.executable, "-m", "pip", "--isolated", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-deps"]

JOB = """
import eagerly as eg

with eg.connect() as ctx:
    tasks = ctx.tasks("worker")
    parts = [eg.asarray([1, 10], device=task) * (rank + 1) for rank, task in enumerate(tasks)]
    for task, total in zip(tasks, eg.collectives.all_reduce(parts), strict=True):
        print(task, total.device.task, total.numpy().tolist())
"""

pytestmark = pytest.mark.timeout(300)


def run(*command, cwd):
    """Neither Python's nor git's variables may lead back to the checkout."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a clone would hold if the checkout's changes were committed."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git, and a git checkout")
    path = tmp_path_factory.mktemp("repository")
    run("git", "init", "--quiet", cwd=path)
    git = ["git", "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", "--all", cwd=path)
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message", "Everything", cwd=path)
    run("git", "reset", "--quiet", "--hard", cwd=path)
    return path


def new_environment(path):
    """Returns its site-packages. It sees our dependencies, but not the .pth files that lead to the checkout."""
    venv.create(path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": path}))
    homes = {str(metadata.distribution(name).locate_file("")) for name in ("numpy", "grpcio", "hatchling")}
    (site / "dependencies.pth").write_text("\n".join(homes))
    return site


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_installed_package_runs_a_job_that_all_reduces(source, repository, tmp_path):
    site, programs = new_environment(tmp_path / "environment"), tmp_path / "environment" / "bin"
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=repository)
        (requirement,) = tmp_path.glob("eagerly-*-py3-none-any.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    install = ["install", *OFFLINE, "--ignore-installed", "--no-compile", requirement]
    run(*PIP, "--python", programs / "python", *install, cwd=tmp_path)

    find = f"from importlib.util import find_spec; [print(find_spec(name).origin) for name in {PACKAGES}]"
    origins = run(programs / "python", "-c", find, cwd=tmp_path).splitlines()
    assert origins == [str(site / name / "__init__.py") for name in PACKAGES]
    assert (site / "eagerly" / "py.typed").exists()

    (tmp_path / "job.py").write_text(JOB)
    printed = run(programs / "eagerly", "run", "--workers", "2", "job.py", cwd=tmp_path)
    assert printed.splitlines() == [f"{task} {task} [3, 30]" for task in TASKS[:2]]
