import re
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest

import eagerly as eg
from support import ROOT

SCRIPT = str(ROOT / "examples" / "parameter_server.py")
EXAMPLE = runpy.run_path(SCRIPT)


@pytest.fixture
def make_model(ctx):
    """It takes the place of the model that it made before."""
    made = []

    def destroy():
        for model in made[-1:]:
            for variable in (model.table, model.steps, model.stop):
                variable.destroy()

    def make(rows):
        destroy()
        made.append(EXAMPLE["Model"](ctx.tasks("worker"), rows))
        return made[-1]

    yield make
    destroy()


def run(*arguments):
    done = subprocess.run([sys.executable, SCRIPT, "--rows=300", *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    reports = re.findall(r"step +(\d+): error ([\d.]+), (\d+) clients", done.stdout)
    return [(int(step), float(error), int(clients)) for step, error, clients in reports]


@pytest.mark.timeout(180)
def test_the_clients_go_on_after_one_is_killed_and_a_later_run_resumes(tmp_path):
    start, middle, end = run("--steps=200", "--checkpoint", tmp_path)
    assert (start[2], middle[2], end[2]) == (3, 3, 2)
    assert middle[0] >= 100 and end[0] >= middle[0] + 100
    assert end[1] < middle[1] and end[1] < start[1] / 20
    resumed, *_ = run("--steps=2", "--servers=1", "--clients=2", "--checkpoint", tmp_path)
    assert resumed[:2] == end[:2]


# A client takes half a second to notice that the servers are gone, so the parent lingers as it does on a busy machine.
LINGERING = f"""
import runpy, time, eagerly as eg
close = eg.LocalCluster.close
eg.LocalCluster.close = lambda cluster: (close(cluster), time.sleep(1.5))
runpy.run_path({SCRIPT!r}, run_name="__main__")
"""


def test_ctrl_c_ends_the_clients_before_they_can_complain_of_the_servers():
    command = [sys.executable, "-uc", LINGERING, "--steps=3000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert any(line.startswith(b"Killed") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_a_step_is_gradient_descent_on_the_rows_of_its_batch(make_model):
    model = make_model(1000)
    (users, items), targets = batch = EXAMPLE["ratings"](1000, np.random.default_rng(0))
    before = model.table.numpy()
    model.step(*batch)
    slopes = 2 * ((before[users] * before[items]).sum(axis=1) - targets)[:, None]
    expected = before.copy()
    np.subtract.at(expected, users, EXAMPLE["LEARNING_RATE"] * slopes * before[items])
    np.subtract.at(expected, items, EXAMPLE["LEARNING_RATE"] * slopes * before[users])
    np.testing.assert_allclose(model.table.numpy(), expected, atol=1e-6)


def test_a_step_moves_no_more_data_when_the_table_is_larger(ctx, make_model):
    def moved():
        return sum(stats["bytes_sent"] + stats["bytes_received"] for stats in ctx.stats().values())

    def cost(rows):
        model, random = make_model(rows), np.random.default_rng(0)
        model.step(*EXAMPLE["ratings"](rows, random))
        before = moved()
        model.step(*EXAMPLE["ratings"](rows, random))
        return moved() - before

    assert 0 < cost(100_000) == pytest.approx(cost(10_000), rel=0.05)


def test_a_second_client_shares_the_model(cluster, make_model):
    model = make_model(100)
    before = model.table.numpy()
    with eg.connect(cluster) as other:
        EXAMPLE["Model"](other.tasks("worker"), 100).step(*EXAMPLE["ratings"](100, np.random.default_rng(0)))
    assert model.steps.item() == 1
    assert not np.array_equal(model.table.numpy(), before)
