"""Refusing a module whose calls differ in ways that one exported call cannot show."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from eagerly_core.errors import UnimplementedError


class _Reads(TorchFunctionMode):  # type: ignore[misc]
    """Notes the ids of the arguments of torch's functions."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, torch.utils._pytree.tree_leaves((args, kwargs))))
        return func(*args, **kwargs or {})


def _generators() -> dict[str, bytes]:
    return {"random": pickle.dumps(random.getstate()), "numpy.random": pickle.dumps(np.random.get_state())}


def _plain_tensors(module: Any) -> dict[str, Any]:
    attributes = ((f"{path}.{name}", x) for path, each in module.named_modules() for name, x in vars(each).items())
    return {name.lstrip("."): x for name, x in attributes if isinstance(x, torch.Tensor)}


@contextlib.contextmanager
def refusing_hidden_state(module: Any) -> Iterator[None]:
    """Compares the state just before and after `forward`, since an export undoes the module's assignments."""
    generators: dict[str, bytes] = {}
    tensors: dict[str, Any] = {}
    faults, reads, running = [], _Reads(), contextlib.ExitStack()

    def before(*_: Any) -> None:
        generators.update(_generators())
        tensors.update(_plain_tensors(module))
        if tensors:
            running.enter_context(reads)

    def after(*_: Any) -> None:
        running.close()
        now = _plain_tensors(module)
        for name in (name for name, state in _generators().items() if state != generators[name]):
            faults.append(f"draws from {name}, and every call would repeat that draw; use torch's random numbers")
        for name in (name for name, x in tensors.items() if now.get(name) is not x and id(x) in reads.ids):
            faults.append(f"reads and replaces {name}, and no call would see the change; use register_buffer")

    with module.register_forward_pre_hook(before, prepend=True), module.register_forward_hook(after, always_call=True):
        yield
    if faults:
        raise UnimplementedError(f"from_torch: {type(module).__name__} {faults[0]}")
