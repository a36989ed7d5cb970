import json
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, settings

import eagerly as eg
from support import LOCAL, PLUGINS, T1, eventually, serving

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith(("EAGERLY_", "TF_CONFIG", "SLURM_"))]:
    if variable != "EAGERLY_BASE_IMAGE":  # The Docker tests build on it.
        del os.environ[variable]

# SciPy reads this when it is imported, and scikit-learn will not use the array API without it.
os.environ["SCIPY_ARRAY_API"] = "1"

# A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

WAYS = {
    "shared-memory": {},
    "tcp": {"transport": "tcp"},
    "grpc": {"transport": "grpc"},
    "relay": {"route": "relay"},
}
# Started once by libraries, for the life of the process.
LIBRARY_THREADS = ("tqdm_monitor", "fsspec", "zarr", "asyncio_", "pytest_timeout", "Dummy-")
shared_pids = set()


@pytest.fixture(scope="module", autouse=True)
def nothing_is_left_behind():
    def alive():
        threads = {thread for thread in threading.enumerate() if not thread.name.startswith(LIBRARY_THREADS)}
        return threads | {child for child in psutil.Process().children() if child.pid not in shared_pids}

    before = alive()
    yield
    deadline = time.monotonic() + 10
    while (left := alive() - before) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not left


@pytest.fixture(scope="session")
def cluster():
    """Three workers that all tests share. A test that harms workers starts its own."""
    with eg.LocalCluster(workers=3) as cluster:
        shared_pids.update(cluster.pids.values())
        yield cluster


@pytest.fixture(scope="session")
def coordinator(cluster, tmp_path_factory):
    """The address of a standalone coordinator for the shared workers."""
    path = tmp_path_factory.mktemp("coordinator") / "cluster.json"
    path.write_text(json.dumps(cluster.server_def.jobs))
    arguments = ("coordinator", "--listen", "127.0.0.1:0", "--server-def", path)
    with serving(*arguments, env={"EAGERLY_TOKEN": cluster.token}) as process:
        shared_pids.add(process.pid)
        yield process.address


@pytest.fixture
def ctx(cluster):
    with eg.connect(cluster) as context:
        yield context


@pytest.fixture(params=WAYS)
def connect(request, cluster):
    """Opens contexts on the shared workers, over each transport and route in turn."""
    target = request.getfixturevalue("coordinator") if request.param == "relay" else cluster
    return lambda **options: eg.connect(target, token=cluster.token, **WAYS[request.param], **options)


@pytest.fixture(params=["pipelined", "synchronous"])
def any_ctx(request, connect):
    with connect(synchronous=request.param == "synchronous") as context:
        yield context


@pytest.fixture(scope="module")
def module_ctx(cluster):
    with eg.connect(cluster) as context:
        yield context


@pytest.fixture(params=["local", "remote"])
def device(request):
    """The test runs in the scope of this device."""
    context = request.getfixturevalue("module_ctx") if request.param == "remote" else None
    with eg.device(LOCAL if context is None else T1):
        yield LOCAL if context is None else T1
    if context is not None:
        context.sync()


class Gate:
    """An op that holds up a worker until the test lets it go on."""

    def __init__(self, path):
        self.path = path

    def closed(self, context, device):
        """A float32 1 on `device`, once the gate is open."""
        plugins = context.upload_module(PLUGINS)
        return plugins.wait_for_file(eg.asarray(np.frombuffer(bytes(self.path), np.uint8), device=device))

    def wait_until_reached(self):
        eventually(self.path.with_suffix(".reached").exists)

    def open(self):
        self.path.touch()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
