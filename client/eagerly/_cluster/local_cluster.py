"""A cluster on this machine."""

import numbers
import os
from collections.abc import Iterable, Mapping

from eagerly._cluster.abandoned import close_abandoned
from eagerly_core.errors import InvalidArgumentError
from eagerly_server.launch import LocalProcess, ManagedCluster, local_arguments


class LocalCluster(ManagedCluster):
    """Worker processes on loopback, under a token of their own.

    `workers` is a count, or counts by job such as `{"ps": 1, "worker": 2}`. Each worker imports `plugins`, and
    keeps its whole process within `memory_limit`: a number of bytes, or a size such as "4GiB", and by default its
    share of the memory. Near that, it moves tensors to a folder of its own in `spill_dir`. The workers may
    use the user's files and take uploaded modules. They divide the cores unless `threads` says how many
    BLAS threads each has, and never outlive this process. `engine` is "numpy" or "torch", which also brings GPUs;
    by default it is `EAGERLY_ENGINE`, or else "numpy".
    """

    def __init__(
        self,
        workers: int | Mapping[str, int] = 2,
        plugins: Iterable[str | os.PathLike[str]] = (),
        *,
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        engine: str | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, numbers.Integral) and threads >= 1):
            raise InvalidArgumentError(f"threads is a whole number from 1, or None, not {threads!r:.80}")
        close_abandoned()
        arguments = local_arguments(plugins, memory_limit, spill_dir) + [f"--threads={threads}"] * (threads is not None)
        arguments += [] if engine is None else [f"--engine={engine}"]
        super().__init__(LocalProcess, workers, "127.0.0.1:0", arguments)
