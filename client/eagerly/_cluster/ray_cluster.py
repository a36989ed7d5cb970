"""A cluster on Ray's machines. Ray places and owns the processes; no tensor passes through it."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError
from eagerly_core.transport.addresses import join_address, split_address
from eagerly_server.coordinator.calls import seconds
from eagerly_server.launch import START_SECONDS, LocalProcess, ManagedCluster, local_arguments

_CALL_SECONDS = 5.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class RayCluster(ManagedCluster):
    """Workers on a running Ray cluster, under a token of their own, with the interface of `LocalCluster`.

    It uses this process's connection to Ray, or else opens one to RAY_ADDRESS or to the Ray on this machine.
    `actor_options` are Ray's, for each worker, and reserve one CPU unless they say otherwise. `timeout` bounds
    the wait for Ray to find room and for the workers to start. Every node needs eagerly, and the `plugins`.
    """

    def __init__(
        self,
        workers: int | Mapping[str, int] = 2,
        plugins: Iterable[str | os.PathLike[str]] = (),
        *,
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float | None = 60,
    ) -> None:
        spawn = functools.partial(_RayProcess, {"num_cpus": 1, **(actor_options or {})}, seconds(timeout))
        super().__init__(
            spawn, workers, "0.0.0.0:0", local_arguments(plugins, memory_limit, spill_dir), seconds(timeout)
        )


def _connected_ray(timeout: float) -> Any:
    try:
        import ray
    except ImportError:
        raise FailedPreconditionError("RayCluster needs Ray: install eagerly with its 'ray' extra") from None
    if not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS") or "auto"
        try:
            # "auto" may mean the file that a dead Ray has left. No public call says where it leads.
            address = ray._private.services.get_ray_address_from_environment(address, None)
            # Ray would keep trying a dead address for many minutes. Other forms than host:port are its to judge.
            with contextlib.suppress(InvalidArgumentError):
                _check_answers(split_address(address), min(max(timeout, 1), _CALL_SECONDS))
            ray.init(address=address)
        except OSError:
            raise UnavailableError(
                f"found no Ray cluster at {address!r}: set RAY_ADDRESS, run `ray start --head`, or call ray.init()"
            ) from None
    return ray


def _check_answers(address: tuple[str, int], timeout: float) -> None:
    """A frozen server's port still connects. A live one answers a greeting, or hangs up if it wants TLS."""
    with socket.create_connection(address, timeout) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(_HTTP2_GREETING)
        connection.recv(1)


class _Keeper:
    """The actor. Its worker is its child, and so ends when Ray ends the actor or this program's job."""

    def start(self, arguments: Sequence[str], token: str) -> tuple[str, int] | str:
        """The worker's address and process id, or why it did not start."""
        import ray

        host, port = split_address(arguments[0].removeprefix("--listen="))
        node = ray.util.get_node_ip_address()
        # A restarted worker keeps its address only if Ray has put it on the same node.
        listen = join_address(node, port if host == node else 0)
        self._process = LocalProcess([f"--listen={listen}", *arguments[1:]], token)
        try:
            return self._process.address(START_SECONDS), self._process.pid
        except UnavailableError as error:
            return error.message

    def terminate(self) -> None:
        self._process.terminate()

    def reap(self, timeout: float) -> None:
        self._process.reap(timeout)


class _RayProcess:
    def __init__(self, options: Mapping[str, Any], timeout: float, arguments: Sequence[str], token: str) -> None:
        self._ray = _connected_ray(timeout)
        self._options = options
        try:
            self._actor = self._ray.remote(_Keeper).options(**options).remote()
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"Ray refuses these actor_options: {error}") from None
        self._job = self._ray.get_runtime_context().get_job_id()
        self._started = self._actor.start.remote(list(arguments), token)
        self.pid = 0

    def address(self, timeout: float) -> str:
        try:
            outcome: tuple[str, int] | str = self._ray.get(self._started, timeout=max(timeout, 0))
        except self._ray.exceptions.GetTimeoutError:
            free, total = self._ray.available_resources(), self._ray.cluster_resources()
            raise UnavailableError(
                f"Ray did not run it in time. It needs {self._options}, and {free.get('CPU', 0):g} of Ray's "
                f"{total.get('CPU', 0):g} CPUs are free; lower workers or actor_options, or raise timeout"
            ) from None
        except self._ray.exceptions.RayError as error:
            raise UnavailableError(f"Ray could not run it; is eagerly installed on every node? {error}") from None
        if isinstance(outcome, str):
            raise UnavailableError(outcome)
        address, self.pid = outcome
        return address

    def terminate(self) -> None:
        if self.pid and self._is_held():
            self._actor.terminate.remote()

    def reap(self, timeout: float) -> None:
        if not self._is_held():
            return
        try:
            if self.pid:
                with contextlib.suppress(self._ray.exceptions.RayError):  # Its node may be gone.
                    self._ray.get(self._actor.reap.remote(timeout), timeout=timeout + _CALL_SECONDS)
        finally:
            self._ray.kill(self._actor)
            self._actor = None

    def _is_held(self) -> bool:
        """After `ray.shutdown()` the actor is gone, and a call to it would start a new Ray."""
        ray = self._ray
        return self._actor is not None and ray.is_initialized() and ray.get_runtime_context().get_job_id() == self._job
