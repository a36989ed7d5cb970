"""What a kernel may ask of the task that runs it."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from eagerly_core.dtypes import Array, DType
from eagerly_core.engines import engine_named
from eagerly_core.errors import FailedPreconditionError
from eagerly_core.stages import Stages, finish
from eagerly_core.timeline import Timeline

T = TypeVar("T")


class Host:
    """What all contexts in one process share: a worker's settings, or the client's own.

    `allowed_paths` holds the roots that kernels may read and write, or is None for everything.
    """

    def __init__(self, *, allow_code: bool = True, allowed_paths: tuple[str, ...] | None = None) -> None:
        self.engine = engine_named("numpy")
        self.allow_code = allow_code
        self.allowed_paths = allowed_paths
        # Tensors that ops still write to, by id. They must not spill, or the copy on disk could miss a write.
        self.unfinished: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._state: dict[Any, Any] = {}

    def state(self, make: Callable[[], T]) -> T:
        """The one object that `make` has made for this host, such as its table of shared variables."""
        return _made_once(self._state, make)

    def reserve(self, nbytes: int) -> None:
        """Raises ResourceExhaustedError if the process may not take this much more memory."""

    def has_room(self, nbytes: int) -> bool:
        """Whether it may plainly take this much, with no wait and no spilling."""
        return True

    def claim(self, nbytes: int, perhaps: int = 0) -> contextlib.AbstractContextManager[None]:
        """As `reserve`, and keeps the room from other threads until the block ends.

        It also makes room for `perhaps` more bytes, as far as it can.
        """
        self.reserve(nbytes)
        return contextlib.nullcontext()

    @property
    def threads(self) -> int:
        """How many cores the process has of its own."""
        return 1

    def in_parallel(self, work: Callable[[Iterable[T]], object], items: Sequence[T], multiplies: bool = False) -> None:
        """Calls `work` in several threads, each with the items that it is the first to reach.

        An item is a tile's work, or if it `multiplies`, more than that, with matrix products.
        """
        work(items)

    def check_after(self, nbytes: int) -> None:
        """Raises if the process is past its limit, now that it may have taken this much unannounced."""
        self.reserve(0)


class Runtime:
    """One context on one task. This base has no peers and cannot be cancelled."""

    timeline: Timeline | None = None  # Set while `eg.profile` is on.

    def __init__(self, host: Host, task: str) -> None:
        self.host = host
        self.engine = host.engine
        self.task = task
        self.farewells: set[Callable[[Runtime], None]] = set()  # Each is called once, when the client has gone.
        self._state: dict[Any, Any] = {}

    def state(self, make: Callable[[], T]) -> T:
        """The one object that `make` has made for this context."""
        return _made_once(self._state, make)

    def allocate(self, shape: tuple[int, ...], dtype: DType, to_send: bool = False) -> Array:
        """An uninitialised array. A large one is cheap to send if such memory is spare, or if it is `to_send`."""
        return np.empty(shape, dtype)

    def send(self, task: str, key: str, value: Any) -> None:
        """Pushes a value to the part of the running op that is on `task`, without waiting.

        The value must never change afterwards. A key may be reused: its values arrive in order.
        """
        raise FailedPreconditionError(f"{task} takes no part in this op")

    def receive(self, task: str, key: str, timeout: float | None = None) -> Any:
        """Waits for what `task` sends under `key`. Raises its error if that part fails or its task dies."""
        raise FailedPreconditionError(f"{task} takes no part in this op")

    def expect(self, task: str, key: str, places: Sequence[Array | None]) -> None:
        """Offers memory for each of the next values from `task`. `receive` may then return a value that lies there."""

    def in_background(self, work: Callable[["Runtime"], Stages[T]]) -> Callable[[], T]:
        """Begins work that exchanges values with the running op's peers, and returns a call that waits for its result.

        It runs before the op next waits for a peer, at the latest. Its failure is the op's, and it ends with the op.
        """
        result = finish(work(self))
        return lambda: result

    def post(self, address: str, key: str, value: Any) -> None:
        """Pushes a value, or an EagerlyError, to the common mailbox of the worker at `address`, without waiting."""
        raise FailedPreconditionError("only a task of a cluster can exchange values with other clients")

    def watch(self, address: str) -> "Watch":
        """Begins to check on the worker at `address`, until the result is closed."""
        raise FailedPreconditionError("only a task of a cluster can exchange values with other clients")

    def collect(self, key: str, source: "Watch", timeout: float | None = None) -> Any:
        """Waits for what the watched worker posts here under `key`, or for its death."""
        raise FailedPreconditionError("only a task of a cluster can exchange values with other clients")

    def client_is_connected(self) -> bool:
        """False from the moment that the client's process ends, long before its lease does."""
        return True

    def client_has_gone(self) -> bool:
        """Whether it has had no connection for its failure timeout. One that is only paused still has one."""
        return False

    def call_client(self) -> Callable[[float], bool]:
        """Asks the client for a sign of life. The result waits up to some seconds, and says whether one has come."""
        return lambda seconds: True

    def check_cancelled(self) -> None:
        """Raises if the running op should stop. A kernel that loops calls this as it goes."""

    def between_iterations(self) -> None:
        """`check_cancelled`, for a loop that may be long and holds no lock. It may also let others run for a while."""
        self.check_cancelled()


class Watch(Protocol):
    address: str

    def check(self) -> None:
        """Raises if the worker has been lost since the watch began."""

    def close(self) -> None: ...


def _made_once(made: dict[Any, Any], make: Callable[[], T]) -> T:
    found: T = made[make] if make in made else made.setdefault(make, make())
    return found
