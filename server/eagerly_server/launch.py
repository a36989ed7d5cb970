"""Starts worker processes and keeps track of them. `Process` is all that another way of starting them needs."""

import atexit
import contextlib
import os
import secrets
import selectors
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self

from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError
from eagerly_core.names import JOB_NAME, full_task_name, parse_task, task_name
from eagerly_core.server_def import ServerDef
from eagerly_server.parent import PARENT_VARIABLE, READY

MAX_WORKERS = 1024
START_SECONDS = 120.0
_STOP_SECONDS = 2.0
# These describe the parent's place in some other cluster.
_NOT_INHERITED = (
    "TF_CONFIG",
    *(f"EAGERLY_{name}" for name in ("ADVERTISE", "COORDINATOR", "HTTP", "SERVER_DEF", "TLS_", "TOKEN_FILE")),
)


class Process(Protocol):
    """One `eagerly worker`, which starts in the background and ends with the process that made it."""

    @property
    def pid(self) -> int: ...

    def address(self, timeout: float) -> str:
        """Waits until it listens. Raises UnavailableError with the cause if it does not."""

    def terminate(self) -> None:
        """Asks it to stop, and does not wait."""

    def reap(self, timeout: float) -> None:
        """Waits for its end, and kills it at the timeout."""


Spawn = Callable[[Sequence[str], str], Process]
"""Takes the arguments of `eagerly worker`, of which the first is `--listen=ADDRESS`, and the token."""


class LocalProcess:
    def __init__(self, arguments: Sequence[str], token: str) -> None:
        reader, writer = os.pipe()
        self._report = open(reader, "rb", buffering=0)  # noqa: SIM115
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        environment |= {
            "EAGERLY_TOKEN": token,
            PARENT_VARIABLE: f"{os.getpid()}:{writer}",
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        try:
            # In a process group of its own it does not get the terminal's Ctrl-C, and the kernel ends it if it
            # is stopped when its parent dies.
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "eagerly_server", "worker", *arguments],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[writer],
                process_group=0,
            )
        finally:
            os.close(writer)

    @property
    def pid(self) -> int:
        return self._popen.pid

    def address(self, timeout: float) -> str:
        with self._report, selectors.DefaultSelector() as selector:
            selector.register(self._report, selectors.EVENT_READ)
            if not selector.select(timeout):
                raise UnavailableError(f"it was not listening after {START_SECONDS:g} s")
            line = self._report.readline().decode(errors="replace").strip()
        if not line.startswith(READY):
            raise UnavailableError(line or "it exited; its standard error says why")
        return line.removeprefix(READY)

    def terminate(self) -> None:
        self._popen.terminate()
        self._popen.send_signal(signal.SIGCONT)

    def reap(self, timeout: float) -> None:
        self._report.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(timeout)
        finally:
            self._popen.kill()
            self._popen.wait()


class ManagedCluster:
    """Workers that this process starts, under a token of their own, and stops when it ends."""

    _closed = True  # Until it has started.

    def __init__(
        self,
        spawn: Spawn,
        workers: int | Mapping[str, int],
        listen: str,
        arguments: Sequence[str],
        start_seconds: float = START_SECONDS,
    ) -> None:
        self._token = secrets.token_urlsafe(32)
        self._spawn = spawn
        self._listen = listen
        self._arguments = list(arguments)
        self._start_seconds = start_seconds
        self._owner = os.getpid()
        self._lock = threading.Lock()
        # Replaced whole, so that readers need no lock.
        self._workers: dict[str, tuple[str, Process]] = {}
        tasks = [task_name(job, index) for job, count in _worker_counts(workers).items() for index in range(count)]
        self._start(dict.fromkeys(tasks, listen))
        self._closed = False
        self._at_exit = at_exit(self.close)

    @property
    def token(self) -> str:
        """What a client needs beside `server_def`, if it is not given this object.

        Whoever has it may connect later, or from another process. So once it is read, the cluster stays up until it is
        closed or this process ends, even if nothing refers to it.
        """
        if not self._closed:
            _shared_clusters.add(self)
        return self._token

    @property
    def server_def(self) -> ServerDef:
        """The cluster as it is now."""
        jobs: dict[str, dict[int, str]] = {}
        for task, (address, _) in self._workers.items():
            job, index = parse_task(task)
            jobs.setdefault(job, {})[index] = address
        return ServerDef(jobs)

    @property
    def pids(self) -> dict[str, int]:
        """`{task name: process id}`."""
        workers = self._workers
        return {task: workers[task][1].pid for task in sorted(workers, key=parse_task)}

    def add_worker(self, job: str = "worker") -> str:
        """Starts one more worker, and returns its task name."""
        _worker_counts({job: 1})
        with self._lock:
            self._check_open()
            task = task_name(job, len(self.server_def.jobs.get(job, ())))
            self._start({task: self._listen})
        return task

    def restart(self, task: str) -> None:
        """Kills the task's worker if it still runs, and starts a new one at the same address."""
        name = full_task_name(task)
        with self._lock:
            self._check_open()
            if name not in self._workers:
                raise InvalidArgumentError(f"{name} is not in the cluster, whose tasks are {', '.join(self.pids)}")
            address, process = self._workers[name]
            process.reap(0)
            self._start({name: address})

    def close(self) -> None:
        """Stops the workers. A second call, or one in a forked child, does nothing."""
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._closed = True
            _stop([process for _, process in self._workers.values()], _STOP_SECONDS)
        _shared_clusters.discard(self)
        atexit.unregister(self._at_exit)

    def __enter__(self) -> Self:
        return self

    def __del__(self) -> None:
        if not self._closed:
            dropped_clusters.append(self)

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.server_def.jobs}{', closed' if self._closed else ''}>"

    def _check_open(self) -> None:
        if self._closed or os.getpid() != self._owner:
            raise FailedPreconditionError("the cluster is closed, or belongs to the process that this one forked from")

    def _start(self, listen: Mapping[str, str]) -> None:
        """Starts all the tasks at once, or none of them."""
        processes: dict[str, Process] = {}
        started = {}
        try:
            for task, address in listen.items():
                job, index = parse_task(task)
                own = [f"--listen={address}", f"--job={job}", f"--task={index}"]
                processes[task] = self._spawn([*own, *self._arguments], self._token)
            deadline = time.monotonic() + self._start_seconds
            for task, process in processes.items():
                try:
                    started[task] = process.address(deadline - time.monotonic()), process
                except UnavailableError as error:
                    raise UnavailableError(f"{task} did not start: {error}", task=task) from None
        except BaseException:
            _stop(list(processes.values()), 0)
            raise
        self._workers = self._workers | started


_shared_clusters: set[ManagedCluster] = set()
# Those that nothing refers to. Their contexts may have work left, so the client closes them, after the contexts.
dropped_clusters: list[ManagedCluster] = []


def at_exit(method: Callable[[], None]) -> Callable[[], None]:
    """Calls a method at exit without keeping its object alive. The result is for `atexit.unregister`."""
    reference = weakref.WeakMethod(method)
    return atexit.register(lambda: None if (alive := reference()) is None else alive())


def _worker_counts(workers: int | Mapping[str, int]) -> dict[str, int]:
    counts = dict(workers) if isinstance(workers, Mapping) else {"worker": workers}
    for job, count in counts.items():
        if not (isinstance(job, str) and JOB_NAME.fullmatch(job)) or job == "localhost":
            raise InvalidArgumentError(
                f"{job!r} is not a job name: a letter and then letters, digits, '_' or '-', and not 'localhost'"
            )
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise InvalidArgumentError(f"workers is a count, or a dict of them like {{'ps': 1}}; got {workers!r}")
    if not 1 <= sum(counts.values()) <= MAX_WORKERS:
        raise InvalidArgumentError(f"a cluster needs from 1 to {MAX_WORKERS} workers; got {workers!r}")
    return counts


def local_arguments(
    plugins: Iterable[str | os.PathLike[str]], memory_limit: int | str | None, spill_dir: str | os.PathLike[str] | None
) -> list[str]:
    """The flags of workers that act for the user who starts them."""
    plugins = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    arguments = ["--allow-code", "--allow-path=*", *(f"--plugin={os.fspath(plugin)}" for plugin in plugins)]
    arguments += [] if spill_dir is None else [f"--spill-dir={os.fspath(spill_dir)}"]
    return arguments if memory_limit is None else [*arguments, f"--memory-limit={memory_limit}"]


def _stop(processes: Sequence[Process], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:  # Each is reaped even if Ctrl-C interrupts the wait for another.
        for process in processes:
            stack.callback(lambda process=process: process.reap(max(0.0, deadline - time.monotonic())))  # type: ignore[misc]
            process.terminate()
