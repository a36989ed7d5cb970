"""Guards: what traced code read from outside itself, and the check that none of it has changed."""

import collections
import functools
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eagerly._tensor import Tensor

# What an attribute or item is when it does not exist, and when it cannot be found without running the user's code.
MISSING, UNKNOWN = object(), object()

PLAIN = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)


class Guard(NamedTuple):
    """`read()` gave `value` while the code was traced. `name` is for the user."""

    name: str
    read: Callable[[], Any]
    value: Any

    def holds(self) -> bool:
        return _same(self.read(), self.value)

    @property
    def may_return(self) -> bool:
        """Whether the value is a setting, such as `training=True`, that a later call may well have again."""
        return isinstance(self.value, PLAIN)


class Contents(NamedTuple):
    """A copy of what a container or an array holds."""

    items: Any


def contents(owner: Any) -> Contents:
    if isinstance(owner, np.ndarray | np.generic):
        return Contents((owner.shape, owner.dtype, np.asarray(owner).tobytes()))
    if isinstance(owner, collections.OrderedDict):
        return Contents([*collections.OrderedDict.keys(owner), *collections.OrderedDict.values(owner)])
    return Contents([*dict.keys(owner), *dict.values(owner)] if isinstance(owner, dict) else list(owner))


def _same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if type(now) is Contents:
        a, b = now.items, then.items
        if type(a) is tuple:
            return bool(a == b)
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_same, a, b)))
    if type(now) is tuple:
        return len(now) == len(then) and all(map(_same, now, then))
    if isinstance(now, PLAIN):
        # By its text, since zero equals minus zero and NaN does not equal itself.
        return repr(now) == repr(then) if isinstance(now, float | complex | np.inexact) else bool(now == then)
    return isinstance(now, types.MethodType | types.BuiltinMethodType | range) and bool(now == then)


class Guards:
    """The guards of one trace."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._guards: list[Guard] = []
        # While each of these functions gives its very object, only the `_slow` guards need a look.
        self._reads: list[Callable[[], Any]] = []
        self._objects: list[Any] = []
        self._slow: list[Guard] = []

    def add(self, guard: Guard) -> None:
        self._guards.append(guard)
        checks = _identity_checks(guard)
        if checks is None:
            self._slow.append(guard)
        for read, value in checks or ():
            self._objects.append(value)
            self._reads.append(read)

    def broken(self) -> Guard | None:
        """A guard that no longer holds. When nothing has changed, most are checked without running any Python."""
        try:
            unchanged = all(map(operator.is_, map(operator.call, self._reads), self._objects))
        except (LookupError, ValueError):  # An item or a closure's variable is gone.
            unchanged = False
        for guard in self._slow if unchanged else self._guards:
            if not guard.holds():
                return guard
        return None


def _identity_checks(guard: Guard) -> list[tuple[Callable[[], Any], Any]] | None:
    """Functions written in C, with the objects that they give while the guard holds. None if there are no such."""
    bind, value = functools.partial, guard.value
    read, (owner, key, *_) = getattr(guard.read, "func", None), getattr(guard.read, "args", (None, None))
    if type(value) is Contents:
        # Python keeps one object for each length up to 256.
        if type(owner) is not list or len(value.items) > 256:
            return None
        items = [(bind(operator.getitem, owner, at), item) for at, item in enumerate(value.items)]
        return [(owner.__len__, len(items)), *items]
    if read is cell_contents:
        return [(bind(getattr, owner, "cell_contents"), value)]
    if read is item_of and value is not MISSING and type(owner) in (list, tuple, dict):
        return [(bind(operator.getitem, owner, key), value)]
    if read is own_attribute and type(own := own_attributes(owner)) is dict and own:
        return [(bind(getattr, owner, "__dict__"), own), (bind(own.get, key, MISSING), value)]
    return [(guard.read, value)]


def own_attributes(owner: Any) -> Any:
    try:
        return object.__getattribute__(owner, "__dict__") if not isinstance(owner, type) else vars(owner)
    except AttributeError:
        return {}


def own_attribute(owner: Any, name: str, default: Any) -> Any:
    return own_attributes(owner).get(name, default)


def cell_contents(cell: Any, key: None, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def item_of(owner: Any, key: Any, default: Any) -> Any:
    if isinstance(owner, dict):
        return dict.get(owner, key, default)
    return owner[key] if type(key) is int and -len(owner) <= key < len(owner) else default
