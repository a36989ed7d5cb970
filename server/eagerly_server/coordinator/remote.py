"""The client of a standalone coordinator."""

from typing import Any

from eagerly_core.errors import (
    DeadlineExceededError,
    EagerlyError,
    InvalidArgumentError,
    UnavailableError,
    UnimplementedError,
    from_status,
)
from eagerly_core.names import full_task_name
from eagerly_core.server_def import ServerDef
from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.security import Security
from eagerly_protos.v1 import coordinator_pb2 as pb
from eagerly_server.coordinator.calls import call_all, cause, seconds
from eagerly_server.coordinator.coordinator import PROBE_SECONDS
from eagerly_server.coordinator.membership import Member, View

COORDINATOR = pb.DESCRIPTOR.services_by_name["Coordinator"]
# The coordinator stops waiting this long before a call's deadline, so that its answer still arrives.
REPLY_SECONDS = 1.0


class RemoteCoordinator:
    def __init__(self, address: str, security: Security) -> None:
        split_address(address)
        self.address = address
        self._security = security
        self._closed = False

    def view(self, timeout: float | None) -> View:
        """The current members. Waits for the coordinator, and for every task of its ServerDef."""
        return _view(self._call("GetView", pb.GetViewRequest(complete=True), timeout))

    def live(self, timeout: float | None) -> View:
        """The tasks that answer now."""
        return _view(self._call("GetView", pb.GetViewRequest(), timeout))

    def apply(self, server_def: ServerDef, timeout: float | None) -> View:
        """Changes the cluster for all its clients."""
        return _view(self._call("Apply", pb.ApplyRequest(server_def=server_def.to_proto()), timeout))

    def check_alive(self, task: str, timeout: float = PROBE_SECONDS) -> bool:
        return bool(self._call("CheckAlive", pb.CheckAliveRequest(task=full_task_name(task)), timeout).alive)

    def describe(self, timeout: float | None) -> pb.Description:
        """Every task as last seen. Fails at once if nothing listens."""
        description: pb.Description = self._call("Describe", pb.DescribeRequest(), timeout, insist=False)
        return description

    def close(self) -> None:
        self._closed = True

    def _call(self, method: str, request: Any, timeout: float | None, insist: bool = True) -> Any:
        outcome = call_all(
            COORDINATOR,
            method,
            {self.address: request},
            self._security,
            seconds(timeout),
            lambda: self._closed,
            insist=insist,
            grace=REPLY_SECONDS,
        )[self.address]
        if isinstance(outcome, UnavailableError | DeadlineExceededError):
            raise UnavailableError(
                f"no coordinator answers at {self.address} ({cause(outcome)}); start one there, or correct the "
                "address in EAGERLY_COORDINATOR, --coordinator or connect()"
            )
        if isinstance(outcome, UnimplementedError):
            raise InvalidArgumentError(
                f'{self.address} is not a coordinator; if it is a worker, name it as {{"worker": ["{self.address}"]}}'
            )
        if isinstance(outcome, EagerlyError):
            raise outcome
        return outcome


def _view(response: pb.ViewResponse) -> View:
    if response.HasField("error"):
        raise from_status(response.error)
    members = (
        Member(each.task, each.address, each.incarnation, tuple(each.devices), each.oldest_revision, each.revision)
        for each in response.members
    )
    return View(response.number, {member.task: member for member in members})
