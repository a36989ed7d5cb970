"""Asks workers for their status, and so finds out which of them are TensorFlow's own ("stock") servers."""

from collections.abc import Callable, Iterable
from typing import Any

from eagerly_core.errors import DeadlineExceededError, UnavailableError, UnimplementedError
from eagerly_core.transport.protocol import WORKER_SERVICE
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import GetStatusRequest, WorkerStatus
from eagerly_server import tensorflow_switch
from eagerly_server.coordinator.calls import call_all


class Prober:
    """Our protocol is tried first, so a worker that speaks both is driven natively.

    The token goes only to a server that demands it, which a stock one never does.
    """

    def __init__(self, security: Security) -> None:
        self._security = security
        self._stock: dict[str, int] = {}  # The incarnation at each address.
        self._demanding: set[str] = set()

    def probe(
        self, addresses: Iterable[str], timeout: float, cancelled: Callable[[], bool], **options: Any
    ) -> dict[str, Any]:
        """The WorkerStatus or the EagerlyError of each address. `options` are those of `call_all`."""
        addresses = list(addresses)
        known = self._stock.copy()
        insist = options.get("insist", False)
        answers = self._ask_stock([each for each in addresses if each in known], timeout, cancelled, insist)
        for address, answer in list(answers.items()):
            is_absent = isinstance(answer, UnavailableError | DeadlineExceededError)
            if not is_absent and getattr(answer, "incarnation", None) != known[address]:
                del answers[address]
                self._stock.pop(address, None)
        requests = {address: GetStatusRequest() for address in addresses if address not in answers}
        options["demanding"] = self._demanding
        answers |= call_all(WORKER_SERVICE, "GetStatus", requests, self._security, timeout, cancelled, **options)
        others = [address for address in requests if isinstance(answers.get(address), UnimplementedError)]
        for address, answer in self._ask_stock(others, timeout, cancelled, insist).items():
            if isinstance(answer, WorkerStatus):
                self._stock[address] = answer.incarnation
            if isinstance(answer, WorkerStatus | UnavailableError | DeadlineExceededError):
                answers[address] = answer
        return answers

    def _ask_stock(
        self, addresses: list[str], timeout: float, cancelled: Callable[[], bool], insist: bool
    ) -> dict[str, Any]:
        if not addresses:
            return {}
        return tensorflow_switch.status_asker()(addresses, self._security, timeout, cancelled, insist)
