"""Lists, tuples, dicts and dataclasses inside one another, and their leaves."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from eagerly_core.errors import InvalidArgumentError

_NESTS = (list, tuple, dict)


def fields(nest: Any) -> dict[str, Any] | None:
    """Those of a dataclass that is compared by them. One that is compared by identity is a leaf, like other objects."""
    kind: Any = type(nest)
    if not hasattr(kind, "__dataclass_fields__") or not kind.__dataclass_params__.eq or hasattr(kind, "_is_leaf"):
        return None
    return {field.name: getattr(nest, field.name, None) for field in dataclasses.fields(nest)}


def flatten(nest: Any, like: Any = None) -> list[Any]:
    """The leaves, in order. With `like`, what `nest` has in the place of each leaf of `like`."""
    like = nest if like is None else like
    if not isinstance(like, _NESTS):
        if (items := fields(like)) is None:
            return [nest]
        if type(nest) is not type(like):
            raise _mismatch(nest, like)
        return flatten(fields(nest), items)
    if isinstance(like, dict):
        if not isinstance(nest, dict) or nest.keys() != like.keys():
            raise _mismatch(nest, like)
        return [leaf for key in like for leaf in flatten(nest[key], like[key])]
    if isinstance(nest, dict) or not isinstance(nest, _NESTS) or len(nest) != len(like):
        raise _mismatch(nest, like)
    return [leaf for leaves in map(flatten, nest, like) for leaf in leaves]


def _mismatch(nest: Any, like: Any) -> InvalidArgumentError:
    def describe(each: Any) -> str:
        if isinstance(each, dict):
            return f"a dict with the keys {list(each)!r:.200}"
        return f"a list or tuple of {len(each)}" if isinstance(each, list | tuple) else f"a {type(each).__name__}"

    return InvalidArgumentError(f"expected {describe(like)}, but got {describe(nest)}")


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if not isinstance(nest, _NESTS):
        if (named := fields(nest)) is None:
            return function(nest)
        changed = copy.copy(nest)  # Its `__init__` may check or convert what it is given.
        for name, item in named.items():
            object.__setattr__(changed, name, map_leaves(function, item))
        return changed
    if isinstance(nest, dict):
        mapped = {key: map_leaves(function, item) for key, item in nest.items()}
        return mapped if (named := fields(nest)) is None else _both(type(nest), mapped, named)
    items = [map_leaves(function, item) for item in nest]
    return getattr(nest, "_make", type(nest))(items)


def _both(kind: Any, items: dict[str, Any], attributes: dict[str, Any]) -> Any:
    """A dataclass that is also a dict of its fields, as Hugging Face's outputs are."""
    made = kind.__new__(kind)
    for name, item in attributes.items():
        object.__setattr__(made, name, items.get(name, item))
    for key, item in items.items():
        made[key] = item
    return made


def pack(like: Any, leaves: Iterable[Any]) -> Any:
    """The structure of `like`, filled with these leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), like)
