"""`pytest -p on_torch` gives the client and its workers the torch engine, which then takes even tiny tensors."""

import os

from eagerly._runtime.local import LOCAL_RUNTIME
from fake_gpus import WithGpus


def pytest_sessionstart():
    LOCAL_RUNTIME.engine = LOCAL_RUNTIME.host.engine = WithGpus()
    os.environ.update(EAGERLY_PLUGIN="fake_gpus", EAGERLY_ENGINE="gpus")
