"""The user's nested state as names, and the values or variables behind each."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

from eagerly._runtime import composite, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand
from eagerly.optim import _Optimizer, _State
from eagerly_core.checkpoint.slices import Part
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError

State = Mapping[Any, Any]

_KEY = re.compile(r"[^\0\ud800-\udfff]+")
_DEEPEST = 100


@dataclass(frozen=True)
class Setting:
    """The leaf for one of an optimizer's settings."""

    optimizer: _Optimizer
    name: str


def replica_name(name: str, member: int) -> str:
    """The name of one copy of a mirrored variable whose copies differ."""
    return f"{name}/.REPLICAS/{member}"


def flatten(state: State) -> dict[str, Any]:
    """The leaves by name: the keys and list positions that lead to each, joined by "/"."""
    if SCOPE.get().tracer is not None:
        raise FailedPreconditionError("checkpoints cannot be saved or restored inside eg.function; do it between calls")
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"the state must be a dict, such as {{'w': variable}}, not a {type(state).__name__}")
    leaves: dict[str, Any] = {}
    for path, leaf in _walk(state, ()):
        name = "/".join(path)
        if name in leaves:
            raise InvalidArgumentError(f"two parts of the state are both named {name!r}; rename one")
        leaves[name] = leaf
    return leaves


def _walk(nest: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(path) > _DEEPEST:
        raise InvalidArgumentError(f"the state contains itself, or is nested over {_DEEPEST} deep, at {path[0]!r}")
    if isinstance(nest, _Optimizer):
        nest = nest.state
    if isinstance(nest, _State):
        optimizer = nest.optimizer  # It may have been given a momentum since its empty state was taken.
        nest = (nest or optimizer.state) | {"settings": {key: Setting(optimizer, key) for key in optimizer._settings}}
    if type(nest) is not Setting and (named := nests.fields(nest)) is not None:
        nest = named
    if isinstance(nest, Mapping):
        items = list(nest.items())
    elif isinstance(nest, list | tuple) and not _is_plain_data(nest):
        items = list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    else:
        yield path, nest
        return
    for key, item in items:
        if not isinstance(key, str | int) or not _KEY.fullmatch(str(key)):
            raise InvalidArgumentError(
                f"{key!r:.80} cannot be a key of the state; use an int, or text that is not empty and has no zero byte"
            )
        yield from _walk(item, (*path, str(key)))


def _is_plain_data(nest: Any) -> bool:
    """Whether a list is a tensor written out, such as `[[1, 2], [3, 4]]`."""
    if any(issubclass(kind, Operand | Mapping | _Optimizer) or is_dataclass(kind) for kind in set(map(type, nest))):
        return False
    for _ in range(_DEEPEST):
        if type(nest) not in (list, tuple) or not nest:
            break
        nest = nest[0]
    return isinstance(nest, int | float | complex | str | bytes)


class Block(NamedTuple):
    """A variable or a tensor, or a part of one, and each copy of that. A variable's copies are handles."""

    part: Part | None
    copies: list[Value]


def blocks_of(name: str, value: Value) -> list[Block]:
    """Where a tensor or the handle of a variable keeps its elements. Empty pieces are left out."""
    copies, layout = members(name, value), composite.layout_of(value)
    if layout is None or layout.split is None:
        return [Block(None, copies)]
    pieces = list(zip(layout.split.runs, composite.direct_parts(value), strict=True))
    filled = [piece for piece in pieces if piece[0]]
    if len(filled) < 2:
        return [Block(None, members(name, (filled or pieces)[0][1]))]
    return [Block(Part(layout.split.axis, run.start, run.stop), members(name, part)) for run, part in filled]


def is_on_mesh(value: Value) -> bool:
    """If so its copies are one value, and never differ."""
    return composite.sharding_of(value) is not None


def members(name: str, value: Value) -> list[Value]:
    """The values on ordinary devices that a value is made of."""
    try:
        return composite.parts([value])
    except composite.OpaqueValue:
        raise InvalidArgumentError(
            f"{name!r} is on {value.backend.device}, whose values cannot be taken apart"
        ) from None
