"""Values, and the backends that hold them and run ops on them."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import UnimplementedError
from eagerly_core.names import DeviceName
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.specs import Spec

# An op with no placement goes to the input whose backend has the highest pull.
LOCAL_PULL, REMOTE_PULL, COMPOSITE_PULL = 1, 2, 3


class Value:
    """One immutable result. `data` means what its backend says: an array, a handle, a graph edge.

    `copies` is for `Backend.keep_copy`. A remote value stores its release in the `__del__`
    slot as a C callable, so dropping it runs no Python code: it cannot deadlock or swallow Ctrl-C.
    A `weak` value is a float64 that takes the dtype of any float beside it: see `weak.py`.
    """

    __slots__ = ("__del__", "__weakref__", "backend", "copies", "data", "spec", "weak")

    def __init__(self, spec: Spec, backend: "Backend", data: Any) -> None:
        self.spec = spec
        self.backend = backend
        self.data = data
        self.copies: dict[Backend, tuple[int, Value]] | None = None
        self.weak = False


class Each(Sequence[Value]):
    """A value for each of several backends, all with one `spec`. They are made only when one is first asked for."""

    __slots__ = ("spec",)
    spec: Spec

    @abc.abstractmethod
    def values(self) -> Sequence[Value]: ...

    def __getitem__(self, index: Any) -> Any:
        return self.values()[index]

    def __iter__(self) -> Iterator[Value]:
        return iter(self.values())

    def __len__(self) -> int:
        return len(self.values())


class Device:
    """A place where tensors live and ops run. `str()` gives its full name.

    A context has one for each name, and keeps it when the task behind the name is replaced.
    """

    __slots__ = ("__weakref__", "_backend", "_name")
    _backend: "Backend"

    def __init__(self, name: DeviceName) -> None:
        self._name = name

    @property
    def task(self) -> str:
        """The full name of the device's task."""
        return self._name.task_name

    def __str__(self) -> str:
        return str(self._name)

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __deepcopy__(self, memo: Any) -> "Device":
        return self


class Backend(abc.ABC):
    """What stands behind a device for one lifetime of its task."""

    pull = LOCAL_PULL
    context: object = None  # Through this, a worker's tensor or device keeps its context open.
    # It refuses an op that only an input pulls to it.
    strict = False
    # It can run a part of an op or a function that spans tasks. If not, the client does that work in steps.
    takes_parts = True
    # Its values stand for results that a trace will compute later.
    symbolic = False
    # Its values are made of others: see `composite.py`.
    is_composite = False
    # Each of its values is one array, which Python may read. A parallel device's has one for each member.
    has_one_value = True
    # Each of its values stands for one example of a batch, inside `eg.vmap`.
    is_batch = False

    def __init__(self, device: Device) -> None:
        self.device = device

    @abc.abstractmethod
    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        """Runs or queues an op. Inputs may be anywhere: `placement.localize` brings them here."""

    @abc.abstractmethod
    def upload(self, array: Array, borrowed: bool = False) -> Value:
        """A value with this content. A borrowed array may change once the call has returned."""

    @abc.abstractmethod
    def download(self, value: Value) -> Array:
        """Waits for the content of one of this backend's values. The caller must not change it."""

    def download_soon(self, value: Value) -> Callable[[], Array]:
        """Asks now. The result waits for the content, but need not wait for anything that is queued later."""
        return lambda: self.download(value)

    async def download_async(self, value: Value) -> Array:
        return self.download(value)

    def execute_together(self, parts: Sequence["Part"]) -> list[Sequence[Value]]:
        """See the function `execute_together`. This is called on the part's backend that has the highest pull."""
        if len(parts) != 1:
            raise UnimplementedError(f"{self.device} cannot take part in an op that spans tasks")
        return [self.execute(parts[0].op, parts[0].inputs, parts[0].attrs)]

    def execute_each(
        self, backends: tuple["Backend", ...], op: Op, inputs: Sequence[Value | Sequence[Value]], attrs: Attrs
    ) -> Sequence[Sequence[Value]]:
        """See the function `execute_each`. This is called on the first of the backends."""
        columns = [[each] * len(backends) if isinstance(each, Value) else each for each in inputs]
        results = [backend.execute(op, own, attrs) for backend, *own in zip(backends, *columns, strict=True)]
        return list(zip(*results, strict=True))

    def copy_in(self, value: Value) -> Value:
        """A copy here of another backend's value."""
        return value.backend.copy_out(value, self)

    def copy_out(self, value: Value, target: "Backend") -> Value:
        """A copy on `target` of one of this backend's values, when `target` knows no better way."""
        return target.upload(self.download(value))

    def keep_copy(self, source: Value, entry: tuple[int, Value]) -> None:
        """Caches a copy here, with the `setbacks` at which it was made, for as long as its source lives."""
        source.copies = {**(source.copies or {}), self: entry}

    def kept_copy(self, source: Value) -> tuple[int, Value] | None:
        return source.copies.get(self) if source.copies else None

    @property
    def setbacks(self) -> int:
        """Rises whenever a copy to here may have failed, so that cached ones are made again."""
        return 0

    @property
    def host(self) -> "Backend":
        """For a GPU, its worker's CPU, whose ops can take the GPU's variables as they are."""
        return self

    def check_alive(self) -> None:
        """Raises if this backend's values are gone."""
        return

    def take_literal(self, value: Value) -> Value:
        """Host data that is an operand of an op here, in a form that `execute` can use."""
        return self.upload(np.asarray(value.data))

    def accepts_resource(self, value: Value) -> bool:
        """Whether `copy_in` can take another backend's resource. Their state does not travel."""
        return False

    def choose(self, rivals: Sequence[Value]) -> "Backend":
        """Where an op runs whose strongest inputs are on several backends, of which this is the first."""
        return max(rivals, key=_weight).backend

    def split_like(self, value: Value, like: Value) -> Value:
        """`value`, cut into parts as `like` is, if this backend cuts its values and the two have one shape."""
        return value

    def gradient_for(self, term: Value, source: Value) -> Value:
        """One of this backend's values, as a term of the gradient of a value that may be elsewhere."""
        return term

    def peek(self, value: Value) -> Array | None:
        """The content, if that takes no waiting."""
        return None


def _weight(value: Value) -> float:
    nbytes = value.spec.nbytes
    return math.inf if nbytes is None else nbytes


class Part(NamedTuple):
    """One task's op. Its kernel may send to and receive from `peers`, by default all the other parts' tasks."""

    backend: Backend
    op: Op
    inputs: Sequence[Value]
    attrs: Attrs = ()
    peers: tuple[str, ...] | None = None


_pull_of = attrgetter("backend.pull")


def execute_each(
    backends: tuple[Backend, ...], op: Op, inputs: Sequence[Value | Sequence[Value]], attrs: Attrs
) -> Sequence[Sequence[Value]]:
    """Runs an op once on each backend. An input is one value for all, or has one for each, as every output does.

    It is cheapest on workers when outputs are passed back in as they are, unopened. Tapes and tracers do not see it.
    """
    return backends[0].execute_each(backends, op, inputs, attrs)


def execute_together(parts: Sequence[Part]) -> list[Sequence[Value]]:
    """Queues all the parts or none, at most one for each task. A local part runs in this thread.

    Tapes and tracers do not see it.
    """
    return max(parts, key=_pull_of).backend.execute_together(parts)
