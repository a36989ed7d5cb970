"""What a module keeps in plain Python, outside its parameters and buffers."""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import pickle
import random
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_SCALARS = (type(None), int, float, complex, str, bytes, np.generic, torch.SymInt, torch.SymFloat)
_LEAVES = (torch.Tensor, *_SCALARS)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_OPAQUE = (type, types.ModuleType, logging.Logger)
_TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}
_DEEPEST = 6  # Objects and containers, from a module.


class Snapshot:
    """`tensors` and `values` are by path, such as "encoder.cache['keys']". Values are compared with `==`."""

    def __init__(self, module: Any) -> None:
        self.tensors: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self._undo: list[Callable[[], object]] = []
        modules = dict(module.named_modules())
        self._seen = set(map(id, modules.values()))
        for path, each in modules.items():
            own = vars(each)
            for container in (own, *(own[name] for name in _TORCHS_OWN if isinstance(own.get(name), dict))):
                self._keep(container)
            self._add_all(((f"{path}.{name}".lstrip("."), own[name]) for name in own if name not in _TORCHS_OWN), 0)
            self._add_outer(getattr(each.forward, "__func__", None))
            for kind in filter(self._is_new, type(each).__mro__):
                for name in [
                    name for name, value in vars(kind).items() if isinstance(value, _LEAVES) and name[:2] != "__"
                ]:
                    self._add_attribute(f"{kind.__name__}.{name}", kind, name)

    def differs_from(self, other: "Snapshot") -> bool:
        same = self.tensors.keys() == other.tensors.keys() and all(
            x is other.tensors[at] for at, x in self.tensors.items()
        )
        return not same or self.values != other.values

    def restore(self) -> None:
        """Puts back all that can be. An iterator cannot."""
        for undo in self._undo:
            undo()

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _add_all(self, named: Iterable[tuple[str, Any]], depth: int) -> None:
        for path, value in named:
            self._add(path, value, depth)

    def _add(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
        elif isinstance(value, _SCALARS):
            self.values[path] = repr(value)  # NaN is not equal to itself, and comparing a dynamic size would fix it.
        elif depth > _DEEPEST or isinstance(value, _OPAQUE) or not (type(value) is tuple or self._is_new(value)):
            return
        elif isinstance(value, np.ndarray):
            self.values[path] = hashlib.sha256(value.tobytes()).digest()
            if value.flags.writeable:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, _GENERATORS):
            with contextlib.suppress(NotImplementedError):  # SystemRandom has no state.
                self.values[path] = pickle.dumps(value)
        elif isinstance(value, itertools.count):
            self.values[path] = repr(value)
        elif isinstance(value, dict | list | tuple | set | collections.deque):
            self._keep(value)
            self.values[path] = len(value)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._add_all(((f"{path}[{key!r}]", item) for key, item in items), depth + 1)
        elif isinstance(value, types.FunctionType):
            self._add_outer(value)
        elif type(own := getattr(value, "__dict__", None)) is dict:
            self._keep(own)
            self._add_all(((f"{path}.{name}", item) for name, item in own.items()), depth + 1)

    def _keep(self, container: Any) -> None:
        if not isinstance(container, tuple):
            items = list(container.items() if isinstance(container, dict) else container)
            self._undo.append(functools.partial(_refill, container, items))

    def _add_outer(self, function: Any) -> None:
        """The globals and closure variables that the function names."""
        if not isinstance(function, types.FunctionType):
            return
        code, outer = function.__code__, function.__globals__
        for name in code.co_names:
            self._add_binding(
                name, functools.partial(outer.get, name, outer), functools.partial(outer.__setitem__, name)
            )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                self._add_attribute(name, cell, "cell_contents")

    def _add_attribute(self, path: str, owner: Any, name: str) -> None:
        self._add_binding(path, functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))

    def _add_binding(self, path: str, read: Callable[[], Any], assign: Callable[[Any], None]) -> None:
        """Containers that the module does not own are left out. Callers collect results in those."""
        if isinstance(value := read(), _LEAVES):
            self._add(path, value, 0)
            self._undo.append(lambda: None if read() is value else assign(value))


def _refill(container: Any, items: list[Any]) -> None:
    is_dict = isinstance(container, dict)
    now, before = (itertools.chain(*container.items()), itertools.chain(*items)) if is_dict else (container, items)
    if list(map(id, now)) != list(map(id, before)):  # Some containers refuse all changes.
        container.clear()
        (container.extend if hasattr(container, "extend") else container.update)(dict(items) if is_dict else items)
