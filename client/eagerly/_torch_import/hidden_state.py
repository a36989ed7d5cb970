"""Refusing a module whose calls differ in ways that one exported call cannot show.

Few modules change their Python state in `forward`, and most of those only fill a cache or keep a result. To tell which,
such a module is called twice for real.
"""

import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from eagerly._torch_import.python_state import Snapshot
from eagerly_core.errors import UnimplementedError

_ADVICE = "and no later call of the model would see that; keep it in a tensor from register_buffer, or pass it in"


def _tensors_in(nest: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(nest) if isinstance(x, torch.Tensor)]


class _Flow(TorchFunctionMode):  # type: ignore[misc]
    """Notes by id which tensors are read, and which may vary: those made from the given ones, or by chance."""

    def __init__(self, varying: Iterable[Any]) -> None:
        self.read: dict[int, Any] = {}
        self.varying = {id(x): x for x in varying}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, chance = getattr(func, "__name__", ""), torch.get_rng_state()
        given = _tensors_in((args, kwargs))
        self.read.update((id(x), x) for x in given)
        result = func(*args, **kwargs or {})
        if name in ("to", "type_as", "expand_as") or name.startswith("new_") or name.endswith("_like"):
            # These take only the dtype or the shape of one argument.
            given = given[:1] if name in ("to", "type_as", "expand_as") else given[1:]
        if any(id(x) in self.varying for x in given) or not torch.equal(chance, torch.get_rng_state()):
            made = _tensors_in(args[0] if name == "__setitem__" else result)
            written = [x._base for x in made if x._base is not None and any(x is each for each in given)]
            self.varying.update((id(x), x) for x in (*made, *written))
        return result


def _generators() -> dict[str, bytes]:
    return {"random": pickle.dumps(random.getstate()), "numpy.random": pickle.dumps(np.random.get_state())}


@contextlib.contextmanager
def refusing_hidden_state(module: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """For the block that exports the module. It looks just before and after `forward`, as an export undoes a part."""
    start, states = Snapshot(module), []

    def look(*_: Any) -> None:
        states.append((_generators(), Snapshot(module)))

    with module.register_forward_pre_hook(look, prepend=True), module.register_forward_hook(look, always_call=True):
        yield
    (generators, before), (generators_now, after) = states[0], states[-1]
    drawn = [name for name, state in generators.items() if state != generators_now[name]]
    fault = None
    if drawn:
        fault = f"draws from {drawn[0]}, and every call would repeat that draw; use torch's random numbers"
    elif before.differs_from(after):
        start.restore()
        try:
            fault = _fault_in_two_calls(module, args, kwargs)
        finally:
            start.restore()
    if fault:
        raise UnimplementedError(f"from_torch: {type(module).__name__} {fault}")


def _fault_in_two_calls(module: Any, args: Any, kwargs: Any) -> str | None:
    start = Snapshot(module)
    outputs, made, first = _call(module, args, kwargs)
    again, used, second = _call(module, args, kwargs)
    for path, x in first.tensors.items():
        if id(x) in used.read and second.tensors.get(path) is not x:
            return f"reads and replaces {path}, {_ADVICE}"
        if id(x) in used.read and id(x) in made.varying:
            return f"keeps in {path} a result that its next call reads, {_ADVICE}"
    if changed := _changed(first.values, second.values):
        return f"changes {changed[0]} in each call, {_ADVICE}"
    if not _are_close(outputs, again):
        replaced = [path for path, x in first.tensors.items() if start.tensors.get(path) is not x]
        names = ", ".join(dict.fromkeys([*_changed(start.values, first.values), *replaced]))
        return f"gives another result once its first call has set {names:.200}, {_ADVICE}"
    return None


def _call(module: Any, args: Any, kwargs: Any) -> tuple[list[Any], _Flow, Snapshot]:
    """A call on copies of the inputs, parameters and buffers, with the same random numbers each time."""
    parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    args, kwargs, parameters, buffers = pytree.tree_map_only(
        torch.Tensor, torch.clone, (args, kwargs, parameters, buffers)
    )
    with torch.random.fork_rng(devices=()), _Flow(_tensors_in((args, kwargs, parameters))) as flow:
        outputs = torch.func.functional_call(module, (parameters, buffers), args, kwargs)
    return [x.detach().clone() for x in _tensors_in(outputs)], flow, Snapshot(module)


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [path for path in before | after if before.get(path) != after.get(path)]


def _are_close(xs: list[Any], ys: list[Any]) -> bool:
    try:
        torch.testing.assert_close(xs, ys, equal_nan=True)
    except AssertionError:
        return False
    return True
