"""Nothing outside an engine looks inside its arrays."""

import subprocess

import numpy as np
import pytest

import eagerly as eg
from support import EAGERLY, ROOT, T0, T1, TASKS, serving

X = np.random.default_rng(0).normal(size=(300, 200))


@pytest.fixture(scope="module")
def addresses():
    """A worker whose arrays are sealed, and an ordinary one."""
    common = ("worker", "--listen", "127.0.0.1:0", "--allow-path", "*")
    sealed = (*common, "--plugin", "sealed_engine", "--engine", "sealed")
    with serving(*sealed, cwd=ROOT / "tests") as first, serving(*common) as second:
        yield [first.address, second.address]


@pytest.fixture
def mixed(addresses):
    with eg.connect({"worker": addresses}) as context:
        yield context


def program(x):
    w = x[:, :3] * 1
    w[0] += eg.sum(x[x > 2])
    steps, y = eg.while_loop(lambda at, y: at < 3, lambda at, y: (at + 1, eg.tanh(y @ (w.T @ w) / 900)), (0, w))
    chosen = eg.cond(steps == 3, lambda: eg.sum(y), lambda: eg.sum(x))
    return chosen + eg.mean(eg.reshape(x, (-1, len(w))) ** 2)


@pytest.mark.parametrize("compiled", [lambda code: code, eg.function], ids=["eager", "traced"])
def test_ops_functions_and_gradients_agree_with_the_client(mixed, compiled):
    run = eg.value_and_grad(compiled(program))
    for found, expected in zip(run(eg.asarray(X, device=T0)), run(eg.asarray(X)), strict=True):
        assert str(found.device) == T0
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    assert eg.asarray(["a", "b"], device=T0)[1].item() == "b"


@pytest.mark.parametrize("compiled", [lambda code: code, eg.function], ids=["eager", "traced"])
def test_workers_with_different_engines_train_together(mixed, compiled, tmp_path):
    replicas = eg.ParallelDevice([T0, T1])
    x, w = replicas.shard(X), eg.Variable(np.ones(200), device=replicas)
    optimizer = eg.optim.SGD(w, 0.1)
    step = compiled(lambda x: optimizer.apply(eg.collectives.all_reduce(eg.grad(lambda w: eg.sum(x @ w))(w))))
    with eg.profile(tmp_path / "trace.json"), eg.device(replicas):
        step(x)
    eg.checkpoint.save(tmp_path / "w", {"w": w})
    restored = eg.Variable(np.zeros(200), device=T0)
    eg.checkpoint.restore(tmp_path / "w", {"w": restored})
    np.testing.assert_allclose(restored.to_device(T1), 1 - 0.1 * X.sum(0))
    assert mixed.stats()[TASKS[0]]["bytes"] >= X.nbytes / 2


def test_an_unknown_engine_is_refused():
    done = subprocess.run([*EAGERLY, "worker", "--engine", "steam"], capture_output=True, text=True, timeout=30)
    assert done.returncode
    assert "no engine named 'steam'; use one of numpy" in done.stderr
