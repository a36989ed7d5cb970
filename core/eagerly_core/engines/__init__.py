"""Engines. An engine owns a device's arrays, and the kernels that work on them."""

from collections.abc import Callable

from eagerly_core.engines.base import Engine
from eagerly_core.engines.numpy import NumPyEngine
from eagerly_core.errors import InvalidArgumentError

__all__ = ["ENGINES", "Engine", "engine_named"]

# A worker's plugin may add to these.
ENGINES: dict[str, Callable[[], Engine]] = {"numpy": NumPyEngine}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise InvalidArgumentError(f"there is no engine named {name!r:.80}; use one of {', '.join(ENGINES)}")
    return ENGINES[name]()
