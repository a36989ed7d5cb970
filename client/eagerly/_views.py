"""NumPy's views, over values that never change.

A view is a base tensor and a path of steps from it, such as an index and a transpose. Each step can read its part out
of a whole, and put a new part back. A write goes up the path and gives the base a new value; other views then read
theirs again when they are next used. A program that never writes runs no extra op.
"""

import contextlib
import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from eagerly._indexing import get_item, set_item
from eagerly._operands import HasValue, static_ints
from eagerly._runtime.backend import Value
from eagerly._runtime.dispatch import execute
from eagerly._runtime.local import LocalBackend
from eagerly._runtime.scope import SCOPE, scoped
from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import FailedPreconditionError
from eagerly_core.library.arranging.shapes import reshape, shape_, transpose
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.specs import LARGE, Shape

# Held for the few steps in which a base and its family change together, and for a write in place.
CHANGING = threading.RLock()
os.register_at_fork(after_in_child=CHANGING._at_fork_reinit)  # type: ignore[attr-defined]


class Index(NamedTuple):
    """A basic index. `given` is the caller's own key object, and `key` a copy of it that cannot change."""

    key: Any
    given: Any = None

    def read(self, whole: Value) -> Value:
        return get_item(whole, self.key)

    def put(self, whole: Value, part: Value) -> Value:
        return set_item(whole, self.key, Fixed(part))

    def layout(self, array: Array) -> Any:
        # Which position a tensor names makes no difference to the strides.
        items = self.key if type(self.key) is tuple else (self.key,)
        return array[tuple(0 if isinstance(item, HasValue) else item for item in items)]


class Reshape(NamedTuple):
    """Any op that changes only the shape, with its inputs after the first. `shape` is its result's."""

    op: Op
    inputs: Sequence[Value]
    attrs: Attrs
    shape: Shape

    def read(self, whole: Value) -> Value:
        return execute(self.op, (whole, *self.inputs), self.attrs)[0]

    def put(self, whole: Value, part: Value) -> Value:
        known = whole.spec.size is not None
        sizes = static_ints(whole.spec.shape) if known else execute(shape_, (whole,), (("out_type", dtypes.int64),))[0]
        (result,) = execute(reshape, (part, sizes))
        result.spec = result.spec._replace(shape=whole.spec.shape)
        return result

    def layout(self, array: Array) -> Array:
        sizes: Any = self.shape
        return array.reshape(sizes, copy=False)


class Transpose(NamedTuple):
    axes: tuple[int, ...]

    def read(self, whole: Value) -> Value:
        return execute(transpose, (whole, static_ints(self.axes)))[0]

    def put(self, whole: Value, part: Value) -> Value:
        return Transpose(tuple(np.argsort(np.mod(self.axes, len(self.axes) or 1)).tolist())).read(part)

    def layout(self, array: Array) -> Array:
        return array.transpose(self.axes)


Step: TypeAlias = Index | Reshape | Transpose


class Fixed(HasValue):
    """An operand as of one moment."""

    __slots__ = ("_value",)

    def __init__(self, value: Value) -> None:
        self._value = value


def index_step(key: Any, part: Value) -> Index | None:
    """The step for a key that gave `part`. None where NumPy gives a copy: for index arrays, and for one element."""
    if type(key) is int:
        return None if part.spec.shape == () else Index(key, key)
    items = key if isinstance(key, tuple) else (key,)
    if part.spec.shape == () and not any(item is ... for item in items):
        return None
    return Index(tuple(map(_fixed, items)), key) if all(map(_is_basic, items)) else None


def _is_basic(item: Any) -> bool:
    if isinstance(item, HasValue):
        return item._spec.shape == () and item._spec.dtype in dtypes.INTEGER
    if isinstance(item, bool | np.ndarray):
        return False
    return item is None or item is ... or type(item) is slice or hasattr(item, "__index__")


def _fixed(item: Any) -> Any:
    if type(item) is slice:
        return slice(_fixed(item.start), _fixed(item.stop), _fixed(item.step))
    if isinstance(item, HasValue):
        return FixedIndex(item._value)
    return item if item is None or item is ... else operator.index(item)


class FixedIndex(Fixed):
    __slots__ = ()

    def __index__(self) -> int:
        return int(self._value.backend.download(self._value))


class Path(NamedTuple):
    """The last step to a view, the tensor that it was taken from, and the path to that tensor."""

    step: Step
    source: Callable[[], Any]
    before: "Path | None"


def paths_to(path: Path | None, start: Path | None = None) -> list[Path]:
    """Each path on the way from `start`, shortest first."""
    found = []
    while path is not None and path is not start:
        found.append(path)
        path = path.before
    return found[::-1]


def stays_a_view(shape: Shape, path: Path, contiguous: bool = False) -> bool:
    """Whether NumPy would follow a path from an array of this shape without copying. A reshape may have to copy."""
    steps = [each.step for each in paths_to(path)]
    if all(type(step) is Reshape for step in steps):
        return True
    try:
        array = _strides_of(shape)
        for step in steps:
            array = step.layout(array)
    except (TypeError, ValueError, IndexError):  # NumPy would copy, or a size is not known.
        return False
    return not contiguous or array.flags.c_contiguous


@functools.lru_cache(maxsize=256)
def _strides_of(shape: Any) -> Array:
    """An array with the strides of a contiguous one, but no memory behind it. Its elements must never be read."""
    strides = np.cumprod((1, *shape[:0:-1]))[::-1][: len(shape)]
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides.tolist())


class Storage(Protocol):
    """What a write gives a new value: a tensor, or the family of one that is gone."""

    _value: Value

    def _assign(self, value: Value) -> None: ...


def _only_stored() -> int:
    """How many references `replace` counts to a value that only its storage holds. Interpreters differ in that."""
    storage = [object()]
    before = storage[0]
    return sys.getrefcount(before)


_ONLY_STORED = _only_stored()


def _over(dying: Value, change: Callable[[Value], Value]) -> Value:
    """Lets the change write over a local value that nothing will read again. Call it with `CHANGING` held."""
    LocalBackend.dying = dying
    try:
        after = change(dying)
    finally:
        LocalBackend.dying = None
    after.weak = dying.weak
    return after


def replace(storage: Storage, change: Callable[[Value], Value], partly: bool = False) -> None:
    """Gives a storage the value that `change` makes of its value. If that is only `partly` new, maybe in place."""
    tracer = SCOPE.get().tracer
    while True:
        with CHANGING:
            before = storage._value
            is_local = partly and type(before.backend) is LocalBackend and (before.spec.nbytes or 0) >= LARGE
            if is_local and tracer is None and not SCOPE.get().recorders and sys.getrefcount(before) == _ONLY_STORED:
                return storage._assign(_over(before, change))
        if tracer is not None:
            tracer.will_write(storage, before)
        after = change(before)
        after.weak = before.weak
        # Threads may fill different parts of one tensor. If another wrote meanwhile, this write is made again on top.
        with CHANGING:
            if storage._value is before:
                return storage._assign(after)


class Family:
    """What the views of one base share.

    A lone view that nobody has written to holds no reference to the base's value, so that a small slice does not
    keep a large tensor alive. A second view, or a write, makes the family keep that value.
    """

    __slots__ = ("__weakref__", "_value", "base", "copied", "keeps", "last_write", "shape", "start", "variable")
    _value: Value

    def __init__(self, base: HasValue | None, shape: Shape) -> None:
        self.base: Callable[[], Any] = _nobody if base is None else weakref.ref(base)
        self.shape = shape
        self.keeps = False
        # The path at which the kept value stands. It is longer than None if the base was gone before it was needed.
        self.start: Path | None = None
        # A new object for each write, with weak references to the tracer and the tapes that saw it.
        self.last_write: list[Any] | None = None
        # If the last write was `x[i] = x[j]`: that write, the one before it, i and j.
        self.copied: tuple[Any, Any, Any, Any] | None = None
        # The variable that the base was read from. Writes go there too.
        self.variable: Callable[[], Any] = _nobody

    def keep(self, path: Path | None, held: Value) -> None:
        """Starts to keep the base's value. Until now there was one view, which has this path and value."""
        with CHANGING:
            if not self.keeps:
                base = self.base()
                self._value, self.start = (held, path) if base is None else (base._value, None)
                self.keeps = True

    def _assign(self, value: Value) -> None:
        scope = SCOPE.get()
        self._value, self.keeps = value, True
        self.last_write = [scope.tracer and weakref.ref(scope.tracer), *map(weakref.ref, scope.recorders)]

    def read(self, path: Path | None, stale: Value) -> Value:
        """A view's value after a write. Its ops are traced and recorded as if they had come right after the write."""
        tracer, *recorders = [reference and reference() for reference in self.last_write or ()]
        recorders = list(filter(None, recorders))
        if any(tape.is_source(stale) for tape in recorders):
            raise FailedPreconditionError(
                "this view is watched by a tape, but was then changed through its base or another view; "
                "watch the base, or a copy made with eg.asarray(view, copy=True)"
            )
        value = self._value
        with scoped(tracer=tracer, recorders=tuple(recorders)), beside(value):
            for each in paths_to(path, self.start):
                value = each.step.read(value)
        return value

    def write(self, view: Any, change: Callable[[Value], Value]) -> None:
        """Gives a view the value that `change` makes of its present one, and the base the value that follows."""
        self.keep(view._path, view._held)
        paths = paths_to(view._path, self.start)
        # The views on the way keep their own values, since a tape may be watching those.
        views = [*(path.source() for path in paths[1:]), view]
        parts: list[Value] = []

        def change_base(base: Value) -> Value:
            values = [base]
            for path, known in zip(paths, views, strict=False):
                values.append(path.step.read(values[-1]) if known is None else known._value)
            parts[:] = [change(values.pop())]
            for path in reversed(paths):
                parts.insert(0, path.step.put(values.pop(), parts[0]))
            return parts[0]

        with beside(self._value):
            base = self.base()
            replace(self if base is None else base, change_base)
        with CHANGING:
            for known, part in zip(reversed(views), reversed(parts), strict=False):
                if known is not None and parts[0] is self._value:
                    part.weak = self._value.weak
                    known._held, known._seen = part, self.last_write


def beside(value: Value) -> contextlib.AbstractContextManager[None]:
    """The scope of a value's own device."""
    device = value.backend.device
    return scoped(devices=(device,), device_name=device._name) if value.backend.pull else contextlib.nullcontext()


def _nobody() -> None:
    return None
