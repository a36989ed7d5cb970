"""What the kernels of a stock context can reach: its own variables, and the tasks of its cluster."""

import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import AbortedError, CancelledError, DeadlineExceededError, InvalidArgumentError
from eagerly_core.names import full_task_name, task_name
from eagerly_core.runtime import Host, Runtime
from eagerly_core.transport.addresses import is_loopback, join_address, split_address
from eagerly_core.transport.rpc import Stub, rpc_error
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow import eager_pb2, worker_pb2
from eagerly_tensorflow.protocol import LARGEST_MESSAGE

CHECK_SECONDS = 0.25  # How often a wait looks whether its caller is still there.


class StockHost(Host):
    """Stock clients have no token, so they share only the worker's memory limit: no files, code or variables."""

    def __init__(self, worker: Host) -> None:
        super().__init__(allow_code=False, allowed_paths=())
        self._worker = worker

    def reserve(self, nbytes: int) -> None:
        self._worker.reserve(nbytes)


class _Caller(threading.local):
    """Whether anyone still waits for the work of this thread."""

    is_active: Callable[[], bool] = staticmethod(lambda: True)


class StockRuntime(Runtime):
    def __init__(self, host: StockHost, context_id: int, server_def: eager_pb2.ServerDef, incarnation: int) -> None:
        super().__init__(host, full_task_name(task_name(server_def.job_name, server_def.task_index)))
        self.context_id = context_id
        self.device = device_attributes(self.task, incarnation)
        self.caller = _Caller()
        self.closed = False
        self.leader = self.task
        # The resources whose handles have left for other tasks, by the names in those handles.
        self.exported: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._export_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._addresses: dict[str, str] = {}
        self._stubs: dict[tuple[ServiceDescriptor, str], Stub] = {}
        self._lock = threading.Lock()

    def set_cluster(self, server_def: eager_pb2.ServerDef, client_host: str) -> None:
        addresses = {
            task_name(job.name, index): _as_seen_from_here(address, client_host)
            for job in server_def.cluster.job
            for index, address in job.tasks.items()
        }
        leader = server_def.default_session_config.experimental.collective_group_leader
        self.leader = full_task_name(leader) if leader else min(addresses, default=self.task)
        self._addresses = addresses

    def export(self, resource: Any) -> str:
        name = self._export_names.setdefault(resource, secrets.token_hex(8))
        self.exported[name] = resource
        return name

    def allocate(self, shape: tuple[int, ...], dtype: DType, to_send: bool = False) -> Array:
        self.host.reserve(math.prod(shape) * dtype.itemsize)
        return super().allocate(shape, dtype, to_send)

    def check_cancelled(self) -> None:
        if self.closed:
            raise AbortedError(f"the context on {self.task} was closed")
        if not self.caller.is_active():
            raise CancelledError("the call was cancelled")

    def check_waiting(self, deadline: float | None) -> None:
        self.check_cancelled()
        if deadline is not None and time.monotonic() > deadline:
            raise DeadlineExceededError(f"{self.task} reached the op's timeout while it waited for other tasks")

    def ask(
        self, task: str, service: ServiceDescriptor, method: str, request: Any, deadline: float | None = None
    ) -> Any:
        """Calls another task of the cluster, for as long as this thread's caller waits."""
        stub = self._stub(task, service)
        reply = stub.future(method, request, None)
        try:
            while True:
                try:
                    return reply.result(CHECK_SECONDS)
                except grpc.FutureTimeoutError:
                    self.check_waiting(deadline)
        except grpc.RpcError as failure:
            self.check_cancelled()  # Closing the context cancels its calls.
            raise rpc_error(failure, f"{task} at {stub.address}") from None
        finally:
            reply.cancel()

    def _stub(self, task: str, service: ServiceDescriptor) -> Stub:
        if task not in self._addresses:
            raise InvalidArgumentError(f"{task} is not in the cluster of {self.task}")
        key = (service, self._addresses[task])
        with self._lock:
            self.check_cancelled()
            if key not in self._stubs:
                # The client chose this address, so the worker's token must never go there.
                self._stubs[key] = Stub(*key, Security(), options={"grpc.max_receive_message_length": LARGEST_MESSAGE})
            return self._stubs[key]

    def close(self) -> None:
        with self._lock:
            self.closed = True
            while self._stubs:
                self._stubs.popitem()[1].close()


def device_attributes(task: str, incarnation: int) -> worker_pb2.DeviceAttributes:
    return worker_pb2.DeviceAttributes(name=f"{task}/device:CPU:0", device_type="CPU", incarnation=incarnation)


def _as_seen_from_here(address: str, client_host: str) -> str:
    """A stock client lists itself at `localhost`, which on another machine means the client's host."""
    host, port = split_address(address)
    return join_address(client_host, port) if is_loopback(host) and not is_loopback(client_host) else address
