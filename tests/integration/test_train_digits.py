import re
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

import eagerly as eg
from support import EAGERLY, ROOT, eventually

SCRIPT = str(ROOT / "examples" / "train_digits.py")


@pytest.fixture(scope="module")
def train():
    images, labels = load_digits(return_X_y=True)
    train = runpy.run_path(SCRIPT)["train"]
    return lambda workers, *args: {
        name: weights.numpy()
        for name, weights in train(workers, (images / 16).astype(np.float32), labels, *args).items()
    }


def accuracy(output):
    return float(re.fullmatch(r"Held-out accuracy: ([\d.]+)% on 450 images", output.splitlines()[-1])[1])


@pytest.mark.timeout(180)
def test_the_demo_can_be_stopped_and_resumed_and_ends_above_95_percent(tmp_path):
    command = [sys.executable, SCRIPT, "--checkpoint", str(tmp_path)]
    with subprocess.Popen([*command, "--steps", "1000000"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as first:
        try:
            eventually(lambda: first.poll() is not None or eg.checkpoint.Manager(tmp_path).steps, timeout=120)
        finally:
            first.send_signal(signal.SIGINT)
        assert (first.stderr.read(), first.wait()) == (b"", 130)
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.match(r"Resuming after step \d+0\nTraining on 2 workers", output)
    assert accuracy(output) >= 95


def test_the_demo_uses_the_cluster_that_it_is_run_in():
    command = [*EAGERLY, "run", "--workers", "3", SCRIPT, "--steps", "100"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Training on 3 workers" in output
    assert accuracy(output) >= 85


def test_one_worker_and_three_reach_the_same_weights(ctx, train):
    workers = ctx.tasks("worker")
    start, one, three = train(workers[:1], 0), train(workers[:1], 30), train(workers[:3], 30)
    for name, weights in one.items():
        assert np.abs(weights - start[name]).max() > 0.01
        np.testing.assert_allclose(three[name], weights, atol=1e-5)


def test_a_resumed_run_reaches_the_same_weights_as_an_unbroken_one(ctx, train, tmp_path, capsys):
    workers = ctx.tasks("worker")
    train(workers[:2], 10, tmp_path)
    resumed = train(workers[1:], 20, tmp_path)
    assert "Resuming after step 10" in capsys.readouterr().out
    np.testing.assert_equal(resumed, train(workers[:2], 20))
