"""What executors and plans may ask of an engine.

Outside its engine, an array is known only by its `dtype`, which is NumPy's, and its `shape`, which is a tuple.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.parked import Parked
from eagerly_core.specs import Spec

Kernel = Callable[..., Any]


class Engine(abc.ABC):
    """A subclass needs only the two copies. Until it brings kernels of its own, each op runs on the host, in NumPy.

    `op` is always an `Op`, and `runtime` a `Runtime`.
    """

    # Its arrays are NumPy's, so elementwise ops can run in chains, and dead inputs can be written over.
    holds_ndarrays = False
    # Its arrays count towards the worker's memory limit.
    uses_host_memory = True

    @abc.abstractmethod
    def from_host(self, array: Array) -> Any:
        """An array of this engine with the content of a NumPy one, which nobody will change."""

    @abc.abstractmethod
    def to_host(self, array: Any) -> Array:
        """The content of one of this engine's arrays, once it has been computed."""

    def in_host_memory(self, value: Any) -> Array | None:
        """A NumPy array over the very memory of `value`, which lets a worker spill it. Else None."""
        return value if isinstance(value, np.ndarray) and not value.dtype.hasobject else None

    def gpus(self) -> Sequence["Engine"]:
        """The engine of each GPU that comes with this one. Any of them can bring the others' arrays to the host."""
        return ()

    def limit_memory(self, nbytes: int) -> None:  # noqa: B027
        """Keeps a GPU's arrays within so much of its memory. Call it before the GPU is used."""

    def spilled_to_host(self) -> Sequence[Any]:
        """A `Storage` for each array that a full GPU has moved to the host. The worker may move them on to the disk."""
        return ()

    def repeated(self, function: Any, plan: Any) -> Any:
        """The function's plan, or one that does the same faster once it has been called a few times."""
        return plan

    def use_threads(self, count: int) -> None:  # noqa: B027
        """Tells it how many cores the kernels of the calling thread may use."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for every kernel that has been started."""

    def bind(self, op: Any, attrs: Mapping[str, Any], runtime: Any) -> Kernel:
        """The op's kernel, as a function of its flat inputs."""
        kernel: Kernel = op.bind(attrs, runtime)
        if op.any_engine:
            return kernel

        def own(result: Any) -> Any:
            if type(result) is Parked:
                return Parked(lambda: own(result.finish()))
            if op.signature.has_one_output:
                return _converted(self.from_host, result)
            return [_converted(self.from_host, each) for each in result]

        return lambda *inputs: own(kernel(*[_converted(self.to_host, each) for each in inputs]))

    def allocate(self, op: Any, output: Spec, runtime: Any) -> Any:
        """An uninitialised array that is cheap to send, if the op's kernel takes one as `out=`. Else None."""
        return None

    def prefers_numpy(self, op: Any) -> bool:
        """Whether the op may follow its `reuse`, whose kernels are NumPy's, and run in batches on several threads."""
        return self.holds_ndarrays

    def overwrites(self, op: Any) -> bool:
        """Whether the op's kernel takes, after its inputs, an array to write to, which may be one of those inputs."""
        return False

    def may_overwrite(self, inputs: list[Any]) -> bool:
        """Whether an `in_place` op may take its first input as `out=`, if only the list and a plan hold that."""
        return False

    def specialize(self, op: Any, inputs: Sequence[Spec], output: Spec, attrs: Any, may_view: bool) -> Kernel | None:
        """A faster kernel for a node whose sizes are all known, or None. It takes the inputs that are not static.

        With `may_view`, its result may be a view of its first input, where it would otherwise be a copy.
        """
        return None


def _converted(convert: Callable[[Any], Any], value: Any) -> Any:
    """A resource, such as a variable's handle, is the same object everywhere."""
    value = dtypes.boxed(value)
    return value if value.dtype is dtypes.resource else convert(value)
