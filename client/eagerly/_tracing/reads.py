"""The reads of code that is being traced, and which of them become guards."""

import array
import collections
import contextvars
import functools
import gc
import inspect
import io
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from eagerly._runtime import composite, nests
from eagerly._tensor import Operand, Tensor
from eagerly._tracing.guards import (
    MISSING,
    PLAIN,
    UNKNOWN,
    Contents,
    Guard,
    Guards,
    contents,
    item_of,
    own_attribute,
    own_attributes,
)
from eagerly_core.graph import ir

_CONTAINERS = (list, dict, set, collections.deque, bytearray, array.array)
# Objects of Python's own that only lead to others.
_WINDOWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_CACHED = type(functools.cache(len))
# Calling these changes a container, but does not make the code depend on what it holds.
_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "clear"}
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "a").a))  # type: ignore[attr-defined]


class Getter(NamedTuple):
    """The `get` method of a dict, before it is known which key it is called with."""

    owner: dict[Any, Any]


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
        if issubclass(kind, PLAIN) or (issubclass(kind, _CONTAINERS) and name in _ADDING):
            return UNKNOWN
        if issubclass(kind, np.ndarray) and name in ("shape", "dtype", "ndim", "size"):
            return UNKNOWN
        if issubclass(kind, dict) and name == "get" and kind.get is dict.get:
            return Getter(owner)
        own = own_attributes(owner)
        if name == "__dict__":
            self._links[id(owner)].add(id(own))
            return own
        label = f"{owner.__name__ if issubclass(kind, type | types.ModuleType) else kind.__name__}.{name}"
        found = inspect.getattr_static(owner, name, MISSING)
        is_stored = found is not MISSING and (not hasattr(type(found), "__get__") or own.get(name, MISSING) is found)
        if (
            is_stored
            or (issubclass(kind, threading.local) and found is MISSING)
            or (isinstance(found, _FIELDS) and not issubclass(kind, type))
        ):
            return self.note(owner, getattr, name, label, getattr(owner, name, MISSING), update)
        # A method, a property or `__getattr__`. If that is Python code, its own reads are seen when it runs.
        self.use(owner)
        if not issubclass(kind, Operand) and not isinstance(found, property):
            self.note(owner, own_attribute, name, label, own_attribute(owner, name, MISSING), update)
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
        elif isinstance(owner, np.ndarray) and (place := _basic_key(key)) is not None:
            self.note(owner, _part_of, place, "an array's contents", _part_of(owner, place, MISSING))
            return UNKNOWN
        self.use(owner)
        self.use(key)
        return UNKNOWN

    def length(self, owner: Any) -> bool:
        """Notes `len(owner)`, and says whether that is all there is to note."""
        if type(owner) not in (*_CONTAINERS, np.ndarray) or getattr(owner, "ndim", 1) == 0:
            return False
        self.note(owner, _length_of, None, f"the length of a {type(owner).__name__}", len(owner))
        return True

    def use(self, value: Any) -> None:
        """Notes that the code may depend on anything that a value holds, as when it passes it to a library."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value is UNKNOWN or isinstance(value, PLAIN) or (record := self._record(value)).used:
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
            held = self.note(value, _contents_of, None, f"the contents of a {kind.__name__}", contents(value))
            if type(held.items) is list:
                return list(held.items)
        elif issubclass(kind, tuple | frozenset):
            return list(value)
        elif issubclass(kind, types.MethodType | types.BuiltinMethodType):
            return [value.__self__]
        elif issubclass(kind, weakref.ref):
            return [value()]
        elif issubclass(kind, _WINDOWS):
            return gc.get_referents(value)
        elif kind is _CACHED:
            # A cache grows, so only the results that are in it are followed.
            held = [each for each in gc.get_referents(value) if each is not vars(value)]
            table = next(each for each in reversed(held) if type(each) is dict)
            return [*(each for each in held if each is not table), *table.values()]
        elif kind is contextvars.ContextVar:
            return [self.note(value, _context_value, None, value.name, _context_value(value, None, MISSING))]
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
                if (holds := guard.holds()) or key in outside:
                    guards.add(guard if holds else _after_caching(guard))
            if isinstance(record.owner, Tensor) and record.read:
                guards.tensors.append(record.owner)


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else isinstance(key, PLAIN)


def _basic_key(key: Any) -> tuple[Any, ...] | None:
    """A key of ints and slices in a hashable form."""
    items = [
        (x.start, x.stop) if type(x) is slice and x.step is None else x for x in (key if type(key) is tuple else (key,))
    ]
    ends = [end for item in items for end in (item if type(item) is tuple else (item,))]
    return tuple(items) if set(map(type, ends)) <= {int, type(None)} else None


def _part_of(whole: Any, place: tuple[Any, ...], default: Any) -> Any:
    try:
        return contents(np.asarray(whole[tuple(slice(*each) if type(each) is tuple else each for each in place)]))
    except IndexError:
        return default


def _length_of(owner: Any, *_: Any) -> int:
    return len(owner)


def _context_value(variable: Any, key: None, default: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return default


def _contents_of(owner: Any, *_: Any) -> Contents:
    return contents(owner)


def _never_the_same(*_: Any) -> Any:
    return MISSING


def _is_constant(tensor: Tensor) -> bool:
    """Whether a traced tensor is the same in every call, since no argument and no state went into it."""
    pending, seen = (
        [part.data[1].node for part in composite.parts([tensor._value]) if part.backend.symbolic],
        set[ir.Node](),
    )
    while pending:
        node = pending.pop()
        if node.stateful or (node.op is ir.PARAMETER and node.site in node.site.sites.arguments):
            return False
        pending += {edge.node for edge in node.inputs} - seen
        seen.update(pending)
    return True


def _after_caching(guard: Guard) -> Guard:
    """A guard that expects what the code stored, if that was a constant which it made on first use, such as a mask."""
    now = guard.read()
    leaves = nests.flatten(now.items if type(now) is Contents else now)
    traced = [leaf for leaf in leaves if isinstance(leaf, Tensor) and composite.is_symbolic(leaf._value)]
    was_empty = guard.value is None or guard.value is MISSING or type(guard.value) is Contents
    return guard._replace(value=now) if traced and was_empty and all(map(_is_constant, traced)) else guard
