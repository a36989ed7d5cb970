"""Importing this module registers every op and engine that eagerly comes with."""

import importlib
import pkgutil

from eagerly_core import collectives, library, torch_engine  # noqa: F401
from eagerly_core.engines import ENGINES
from eagerly_core.graph import calls  # noqa: F401
from eagerly_core.ops.registry import all_ops

for _module in pkgutil.walk_packages(library.__path__, f"{library.__name__}."):
    importlib.import_module(_module.name)

ENGINES["torch"] = torch_engine.load

BUILT_IN = tuple(all_ops())
