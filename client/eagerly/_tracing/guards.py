"""Guards: what traced code read from outside itself, and the check that none of it has changed."""

import collections
import functools
import inspect
import io
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from eagerly._runtime import composite
from eagerly._tensor import Operand, Tensor

# What an attribute or item is when it does not exist, and when it cannot be found without running the user's code.
MISSING, UNKNOWN = object(), object()

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)
_CONTAINERS = (list, dict, set, collections.deque, bytearray)
# Calling these changes a container, but does not make the code depend on what it holds.
_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "clear"}
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "a").a))  # type: ignore[attr-defined]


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
        return isinstance(self.value, _PLAIN)


class _Contents(NamedTuple):
    """A copy of what a container or an array holds."""

    items: Any


def _contents(owner: Any) -> _Contents:
    if isinstance(owner, np.ndarray | np.generic):
        return _Contents((owner.shape, owner.dtype, np.asarray(owner).tobytes()))
    return _Contents([*dict.keys(owner), *dict.values(owner)] if isinstance(owner, dict) else list(owner))


def _same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then):
        return False
    if type(now) is _Contents:
        a, b = now.items, then.items
        if type(a) is tuple:
            return bool(a == b)
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_same, a, b)))
    if type(now) is tuple:
        return len(now) == len(then) and all(map(_same, now, then))
    if isinstance(now, _PLAIN):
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
    if type(value) is _Contents:
        # Python keeps one object for each length up to 256.
        if type(owner) is not list or len(value.items) > 256:
            return None
        items = [(bind(operator.getitem, owner, at), item) for at, item in enumerate(value.items)]
        return [(owner.__len__, len(items)), *items]
    if read is cell_contents:
        return [(bind(getattr, owner, "cell_contents"), value)]
    if read is item_of and value is not MISSING and type(owner) in (list, tuple, dict):
        return [(bind(operator.getitem, owner, key), value)]
    if read is _own_attribute and type(own := _own_attributes(owner)) is dict and own:
        return [(bind(getattr, owner, "__dict__"), own), (bind(own.get, key, MISSING), value)]
    return [(guard.read, value)]


class _Record:
    """What the code did with one object. A place is a function that reads the object, and a key for it."""

    __slots__ = ("owner", "read", "updated", "used", "written")

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.read: dict[tuple[Any, Any], tuple[str, Any]] = {}
        # Places that `+=` changed, with what they held before, and places that were assigned before any read.
        self.updated: dict[tuple[Any, Any], Any] = {}
        self.written: set[tuple[Any, Any]] = set()
        self.used = False

    def references(self) -> int:
        return sys.getrefcount(self.owner)


_ONLY_OURS = _Record(object()).references()


class Reads:
    """Collects the reads of code that is being traced. Its methods give the value read, where they can find it.

    A read that only serves `+=` is not guarded: code that counts its own runs does not depend on the count.
    """

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        # By id: the objects that existed before the trace, and those that each object leads to.
        self._outside: set[int] = set()
        self._links: dict[int, set[int]] = collections.defaultdict(set)
        self._instances: list[Any] = []
        self._searched: dict[str, int] = {}

    def from_outside(self, objects: Iterable[Any]) -> None:
        self._outside.update(id(self._record(each).owner) for each in objects)

    def _record(self, owner: Any) -> _Record:
        if id(owner) not in self._records:
            self._records[id(owner)] = _Record(owner)
        return self._records[id(owner)]

    def note(self, owner: Any, read: Any, key: Any, name: str, value: Any, update: bool = False) -> Any:
        """Notes that `read(owner, key, MISSING)` gave `value`."""
        record, place = self._record(owner), (read, key)
        self._links[id(owner)].add(id(value))
        if update and not isinstance(value, Operand):
            record.updated.setdefault(place, value)
            return UNKNOWN
        if place not in record.written:
            record.read.setdefault(place, (name, record.updated.get(place, value)))
        return UNKNOWN if value is MISSING else value

    def assigned(self, owner: Any, read: Any, key: Any) -> None:
        record = self._record(owner)
        if (read is getattr or _is_key(key)) and (read, key) not in record.read and (read, key) not in record.updated:
            record.written.add((read, key))

    def attribute(self, owner: Any, name: str, update: bool = False) -> Any:
        if owner is UNKNOWN:
            return self._attribute_of_any(name)
        kind = type(owner)
        if issubclass(kind, _PLAIN) or (issubclass(kind, _CONTAINERS) and name in _ADDING):
            return UNKNOWN
        if issubclass(kind, np.ndarray) and name in ("shape", "dtype", "ndim", "size"):
            return UNKNOWN
        own = _own_attributes(owner)
        if name == "__dict__":
            self._links[id(owner)].add(id(own))
            return own
        label = f"{owner.__name__ if issubclass(kind, type | types.ModuleType) else kind.__name__}.{name}"
        found = inspect.getattr_static(owner, name, MISSING)
        is_stored = found is not MISSING and (not hasattr(type(found), "__get__") or own.get(name, MISSING) is found)
        if is_stored or (isinstance(found, _FIELDS) and not issubclass(kind, type)):
            return self.note(owner, getattr, name, label, getattr(owner, name, MISSING), update)
        # A method, a property or `__getattr__`. If that is Python code, its own reads are seen when it runs.
        self.use(owner)
        if not issubclass(kind, Operand) and not isinstance(found, property):
            self.note(owner, _own_attribute, name, label, _own_attribute(owner, name, MISSING), update)
            if isinstance(found, types.FunctionType) and not issubclass(kind, type):
                self.note(kind, getattr, name, label, found)
        return UNKNOWN

    def _attribute_of_any(self, name: str) -> Any:
        """For `f().name`, where the object is not known. It may be any that the code has met."""
        start, self._searched[name] = self._searched.get(name, 0), len(self._instances)
        for owner in self._instances[start:]:
            if inspect.getattr_static(owner, name, MISSING) is not MISSING:
                self.use(self.attribute(owner, name))
        return UNKNOWN

    def all_attributes(self, owner: Any) -> None:
        self.use(self.attribute(owner, "__dict__"))

    def item(self, owner: Any, key: Any, update: bool = False) -> Any:
        getter = getattr(type(owner), "__getitem__", None)
        if _is_key(key) and getter in (dict.__getitem__, list.__getitem__, tuple.__getitem__):
            if not isinstance(key, slice):
                value = item_of(owner, key, MISSING)
                if isinstance(owner, tuple):  # It cannot change.
                    self._links[id(owner)].add(id(value))
                    return UNKNOWN if value is MISSING else value
                return self.note(owner, item_of, key, f"the item {key!r:.40}", value, update)
        elif isinstance(owner, np.ndarray) and (type(key) is int or _is_plain_slice(key)):
            place = key if type(key) is int else (key.start, key.stop, key.step)
            self.note(owner, _rows_of, place, "an array's contents", _rows_of(owner, place, MISSING))
            return UNKNOWN
        self.use(owner)
        self.use(key)
        return UNKNOWN

    def use(self, value: Any) -> None:
        """Notes that the code may depend on anything that a value holds, as when it passes it to a library."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value is UNKNOWN or isinstance(value, _PLAIN) or (record := self._record(value)).used:
                continue
            record.used = True
            inner = self._used(value)
            self._links[id(value)].update(map(id, inner))
            pending += inner

    def _used(self, value: Any) -> list[Any]:
        """Guards a value's contents, and gives the values inside it."""
        kind = type(value)
        if issubclass(kind, Tensor):
            if not composite.is_symbolic(value._value):
                self.note(value, getattr, "_value", "a tensor's value", value._value)
        elif issubclass(kind, (*_CONTAINERS, np.ndarray)):
            contents = self.note(value, _contents_of, None, f"the contents of a {kind.__name__}", _contents(value))
            if type(contents.items) is list:
                return list(contents.items)
        elif issubclass(kind, tuple | frozenset):
            return list(value)
        elif issubclass(kind, types.MethodType | types.BuiltinMethodType):
            return [value.__self__]
        elif issubclass(kind, functools.partial):
            return [value.func, value.args, value.keywords]
        elif issubclass(kind, random.Random | np.random.Generator | np.random.RandomState | Iterator):
            if not issubclass(kind, io.IOBase):
                self.note(value, _never_the_same, None, f"the state of a {kind.__name__}", UNKNOWN)
        elif not issubclass(kind, Operand | types.FunctionType | types.ModuleType):
            self._instances.append(value)
        return []

    def finish(self, guards: Guards) -> None:
        """Adds a guard for each read of an object that the trace did not make for itself."""
        self._instances.clear()
        outside, pending = set(), list(self._outside)
        while pending:
            if (each := pending.pop()) not in outside:
                outside.add(each)
                pending += self._links.get(each, ())
        records = self._records
        # What only this class refers to cannot change any more. Dropping it may leave others so.
        while gone := [key for key, record in records.items() if record.references() <= _ONLY_OURS]:
            for key in gone:
                del records[key]
        for key, record in records.items():
            for (read, place), (name, value) in record.read.items():
                if isinstance(value, Tensor) and composite.is_symbolic(value._value):
                    continue
                guard = Guard(name, functools.partial(read, record.owner, place, MISSING), value)
                # The code changed this after reading it. If it came from outside, the next call has to run again.
                if key in outside or guard.holds():
                    guards.add(guard)
            if isinstance(record.owner, Tensor) and record.read:
                guards.tensors.append(record.owner)


def _own_attributes(owner: Any) -> Any:
    try:
        return object.__getattribute__(owner, "__dict__") if not isinstance(owner, type) else vars(owner)
    except AttributeError:
        return {}


def _own_attribute(owner: Any, name: str, default: Any) -> Any:
    return _own_attributes(owner).get(name, default)


def cell_contents(cell: Any, key: None, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def item_of(owner: Any, key: Any, default: Any) -> Any:
    if isinstance(owner, dict):
        return dict.get(owner, key, default)
    return owner[key] if type(key) is int and -len(owner) <= key < len(owner) else default


def _rows_of(array: Any, place: Any, default: Any) -> Any:
    rows = slice(*place) if type(place) is tuple else slice(place, place + 1 or None)
    return _contents(array[rows]) if array.ndim else default


def _contents_of(owner: Any, *_: Any) -> _Contents:
    return _contents(owner)


def _never_the_same(*_: Any) -> Any:
    return MISSING


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else isinstance(key, _PLAIN)


def _is_plain_slice(key: Any) -> bool:
    return (
        type(key) is slice and key.step != 0 and {type(key.start), type(key.stop), type(key.step)} <= {int, type(None)}
    )
