"""A client and a worker of different releases work together, or say at connect which to upgrade."""

import os
import subprocess
import sys

import pytest

import eagerly as eg
from eagerly_core.transport import protocol
from support import ROOT, serving

RELEASED = "f9dd27d"
PROGRAM = """
import sys
import numpy as np
import eagerly as eg

assert eg.__file__.startswith(sys.argv[1])
with eg.connect({"worker": sys.argv[2:]}) as ctx:
    replicas = eg.ParallelDevice(ctx.tasks())
    x, w = replicas.shard(np.arange(4.0)), eg.Variable(np.ones(1), device=replicas)
    optimizer = eg.optim.SGD(w, 0.5)

    @eg.function
    def step(x):
        optimizer.apply(eg.collectives.all_reduce(eg.grad(lambda w: eg.sum(x * w))(w)))

    with eg.device(replicas):
        step(x)
    eg.checkpoint.save("run", {"w": w})
    v = eg.Variable(np.zeros(1), device=ctx.tasks()[1])
    eg.checkpoint.restore("run", {"w": v})
    v[0] += 1
    print(v.item())
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of the last release, and the environment in which Python finds it."""
    folder, parts = tmp_path_factory.mktemp("released"), ["client", "core", "protos", "server"]
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASED, *parts], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder, {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in parts)}


def test_an_old_client_works_on_new_workers(released, tmp_path):
    folder, environment = released
    with serving("worker", "--allow-path", "*") as first, serving("worker", "--allow-path", "*") as second:
        command = [sys.executable, "-c", PROGRAM, folder, first.address, second.address]
        done = subprocess.run(command, env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "-1.0\n", done.stderr


def test_a_new_client_asks_for_an_old_worker_to_be_upgraded(released):
    with serving("worker", env=released[1]) as worker, pytest.raises(eg.errors.FailedPreconditionError) as caught:
        eg.connect({"worker": [worker.address]})
    assert f"{worker.address} runs an older release of eagerly than this client" in str(caught.value)


def test_a_client_that_a_worker_no_longer_serves_asks_to_be_upgraded(cluster, coordinator, monkeypatch):
    monkeypatch.setattr(protocol, "REVISION", protocol.OLDEST_REVISION - 1)
    for target in (cluster, coordinator):
        with pytest.raises(eg.errors.FailedPreconditionError, match="upgrade this client"):
            eg.connect(target, token=cluster.token)
