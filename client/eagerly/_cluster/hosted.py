"""The worker inside a client that is itself a task of the cluster."""

import os
import threading
import time

from eagerly_core.errors import EagerlyError, UnavailableError
from eagerly_core.names import parse_task
from eagerly_core.transport.addresses import join_address, split_address
from eagerly_core.transport.security import Security, is_switched_on
from eagerly_protos.v1.coordinator_pb2 import JoinRequest
from eagerly_server.coordinator import RemoteCoordinator
from eagerly_server.coordinator.joiner import Joiner
from eagerly_server.coordinator.routes import listen_address

_DRAIN_SECONDS = 10.0


class HostedTask:
    def __init__(self, task: str, address: str, security: Security) -> None:
        from eagerly_server.worker import Worker

        self.task = task
        self.address = address
        listen = listen_address(address)
        # Other clients get what the command's variables would grant them.
        roots = [root for root in os.environ.get("EAGERLY_ALLOW_PATH", "").split(",") if root]
        code, paths = is_switched_on("EAGERLY_ALLOW_CODE"), None if "*" in roots else roots
        # It has no memory limit, because most of this process's memory is the program's, which it cannot spill.
        self._worker = Worker(listen, security, task=task, allow_code=code, allowed_paths=paths, memory_limit=0)
        self.own_contexts = self._worker.own_contexts
        self._joiner: Joiner | None = None
        self._stopped = False
        self._pid = os.getpid()
        self._worker.start()
        _hosted.add(self)

    @classmethod
    def joining(cls, task: str, coordinator: RemoteCoordinator, security: Security, timeout: float) -> "HostedTask":
        """Becomes a member of a standalone coordinator's cluster, at its listed address if it has one."""
        coordinator.live(timeout)
        listed = {each.member.task: each.member.address for each in coordinator.describe(timeout).tasks if each.listed}
        hosted = cls(task, listed.get(task, join_address(split_address(coordinator.address)[0], 0)), security)
        failures: list[EagerlyError] = []
        (job, index), worker = parse_task(task), hosted._worker
        request = JoinRequest(address=worker.address, incarnation=worker.incarnation, job=job, index=index, insist=True)
        deadline = time.monotonic() + timeout
        try:
            hosted._joiner = Joiner(coordinator.address, security, request, failures.append)
            while getattr(coordinator.live(timeout).members.get(task), "incarnation", 0) != worker.incarnation:
                if failures or time.monotonic() > deadline:
                    raise failures[0] if failures else UnavailableError(f"could not join as {task} in {timeout:g} s")
                time.sleep(0.05)
        except BaseException:
            hosted.stop()
            raise
        return hosted

    def stop(self) -> None:
        if not self._stopped and os.getpid() == self._pid:
            self._stopped = True
            _hosted.discard(self)
            if self._joiner is not None:
                self._joiner.leave()
            self._worker.stop(_DRAIN_SECONDS)


_hosted: set[HostedTask] = set()


def _stop_all() -> None:
    for hosted in list(_hosted):
        hosted.stop()


# Python joins a server's threads before it runs `atexit`, and they end only with the server.
threading._register_atexit(_stop_all)  # type: ignore[attr-defined]
