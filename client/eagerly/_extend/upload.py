"""Sending a module of the user's own ops to workers."""

import sys
import types
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from eagerly._runtime.backend import Device
from eagerly._runtime.scope import scoped
from eagerly._tensor import raw_ops
from eagerly_core import plugins
from eagerly_core.errors import EagerlyError


class Upload:
    """A module's source as it was when it was read and loaded here, so that later workers get the same."""

    def __init__(self, path: str | Path) -> None:
        self.path, self._source = plugins.read_module(path)
        self.module: types.ModuleType = _main_module(self.path) or plugins.load_source(self.path, self._source)

    def send(self, devices: Iterable[Device]) -> None:
        """Loads the module on each device's worker, and waits for them all."""
        source = np.frombuffer(self._source, np.uint8)
        with scoped(tracer=None):
            answers = [raw_ops._LoadModule(source, path=self.path, device=device) for device in devices]
        refusals = []
        for answer in answers:
            # Each is read, or closing the context would raise the others' errors as unseen.
            try:
                answer.item()
            except EagerlyError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]


def _main_module(path: str) -> types.ModuleType | None:
    """A script that uploads itself is already running here."""
    main = sys.modules["__main__"]
    return main if str(Path(getattr(main, "__file__", None) or "").resolve()) == path else None


def upload_module(path: str | Path, devices: Iterable[Device]) -> Upload:
    """Loads a module here and on the devices' workers. An edited one replaces its earlier ops."""
    upload = Upload(path)
    upload.send(devices)
    return upload
