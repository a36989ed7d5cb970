"""Asks TensorFlow's servers for their status, on behalf of a coordinator."""

from collections.abc import Callable, Iterable
from typing import Any

from eagerly_core.errors import EagerlyError, UnimplementedError
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow.worker_pb2 import GetStatusRequest
from eagerly_protos.v1.worker_pb2 import WorkerStatus
from eagerly_server.coordinator.calls import call_all
from eagerly_tensorflow.protocol import WORKER_SERVICE


def ask_all(
    addresses: Iterable[str], security: Security, timeout: float, cancelled: Callable[[], bool], insist: bool
) -> dict[str, WorkerStatus | EagerlyError]:
    """The token is not sent, since these servers have no use for it."""
    requests, no_token = dict.fromkeys(addresses, GetStatusRequest()), Security(tls=security.tls)
    answers = call_all(WORKER_SERVICE, "GetStatus", requests, no_token, timeout, cancelled, insist=insist)
    return {address: _status(answer) for address, answer in answers.items()}


def _status(answer: Any) -> WorkerStatus | EagerlyError:
    if isinstance(answer, EagerlyError):
        return answer
    cpu = next((each for each in answer.device_attributes if each.device_type == "CPU"), None)
    return WorkerStatus(incarnation=cpu.incarnation, devices=[cpu.name]) if cpu else UnimplementedError("it has no CPU")
