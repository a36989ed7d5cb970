"""Functions that no worker can import: closures, lambdas, and those of a script."""

import os
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import scipy.ndimage

import eagerly as eg
from eagerly.errors import FailedPreconditionError, InvalidArgumentError, PermissionDeniedError
from eagerly_core import pickled
from eagerly_core.ops import registry
from support import T0, serving

X = np.arange(12.0).reshape(6, 2)


@pytest.fixture
def register():
    yield eg.register_op("Sent", shape=lambda x: x)
    registry.unregister(registry.lookup("Sent"))


def test_a_closure_runs_on_a_worker_with_the_values_that_it_has_at_each_call(ctx, register):
    settings = {"add": 1}
    shifted = register(lambda x: x * 0 + os.getpid() + settings["add"])
    x = eg.asarray([0], device=T0)
    first = shifted(x).item()
    settings["add"] = 3
    assert shifted(x).item() == eg.function(shifted)(x).item() == first + 2 != os.getpid() + 3


def test_a_script_can_define_an_op_again(tmp_path):
    script = """
import eagerly as eg
with eg.LocalCluster(workers=1) as cluster, eg.connect(cluster), eg.device("/job:worker"):
    for factor in (2, 5):
        @eg.register_op("Scaled")
        def scaled(x):
            return x * factor
        print(scaled(eg.asarray(3)).item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["6", "15"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_worker_that_allows_no_code_unpickles_nothing(register, tmp_path):
    trap = Trap(str(tmp_path / "unpickled"))
    sent = register(lambda x: trap and x)
    with serving("worker", "--listen", "127.0.0.1:0", "--insecure") as worker, eg.connect({"worker": [worker.address]}):
        x, mesh = eg.asarray(X, device=T0), eg.Mesh([T0])
        for call in (sent, eg.function(sent), lambda x: mesh.map(lambda y: trap and np.asarray(y), mesh.shard(x))):
            with pytest.raises(PermissionDeniedError, match="--allow-code"):
                call(x).numpy()
    assert not (tmp_path / "unpickled").exists()


def test_what_stops_a_function_from_running_is_named(ctx, register, monkeypatch):
    used = [threading.Lock()]
    sent, x = register(lambda x: used and x), eg.asarray(X, device=T0)
    with pytest.raises(InvalidArgumentError, match=r"cannot be sent.*lock"):
        sent(x).numpy()
    used[0] = types.ModuleType("only_here")
    monkeypatch.setitem(sys.modules, "only_here", used[0])
    with pytest.raises(FailedPreconditionError, match=r"lacks.*only_here"):
        sent(x).numpy()
    monkeypatch.setattr(pickled, "_PYTHON", "3.99")
    with pytest.raises(FailedPreconditionError, match=r"from Python 3\.99"):
        sent(x).numpy()


def test_map_sends_code_that_needs_arrays_to_the_members(ctx):
    mesh = eg.Mesh(ctx.tasks("worker"))

    def smooth(piece, width):
        return {"smooth": scipy.ndimage.uniform_filter1d(piece, width), "pid": np.array([os.getpid()])}

    found = mesh.map(smooth, mesh.shard(X), 2)
    np.testing.assert_array_equal(found["smooth"].numpy(), scipy.ndimage.uniform_filter1d(X, 2))
    assert len({os.getpid(), *found["pid"].tolist()}) == 4
    with pytest.raises(InvalidArgumentError, match="the function raised ValueError"):
        mesh.map(lambda piece: np.asarray(piece).reshape(7), mesh.shard(X))
