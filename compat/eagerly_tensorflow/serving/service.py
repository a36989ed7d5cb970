"""TensorFlow's two gRPC services, on a worker's own port. They need no token, and lead only to stock contexts."""

import functools
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.errors import (
    AbortedError,
    CancelledError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    as_error,
    to_status,
)
from eagerly_core.names import task_name
from eagerly_core.transport.addresses import is_loopback, split_address
from eagerly_core.transport.rpc import Server
from eagerly_core.transport.security import Security
from eagerly_protos.tensorflow import eager_pb2 as pb
from eagerly_protos.tensorflow import worker_pb2
from eagerly_server.worker.host import WorkerHost
from eagerly_tensorflow.protocol import EAGER_SERVICE, WORKER_SERVICE
from eagerly_tensorflow.serving.all_reduce import Collectives
from eagerly_tensorflow.serving.calls import MOST_CALLS, Call, Calls, server_options
from eagerly_tensorflow.serving.context import StockContext
from eagerly_tensorflow.serving.runtime import StockHost, StockRuntime, device_attributes
from eagerly_tensorflow.serving.transfers import Rendezvous

MOST_CONTEXTS = 256
_SWEEP_SECONDS = 0.5


def _check_allowed(listen: str, security: Security, insecure: bool) -> None:
    if security.tls is not None:
        raise InvalidArgumentError("--tensorflow cannot be used with TLS, which TensorFlow's clients do not speak")
    if not (insecure or is_loopback(split_address(listen)[0])):
        raise InvalidArgumentError(
            f"TensorFlow's clients carry no token, so with --tensorflow anyone who can reach {listen} could run ops "
            "here; pass --insecure to allow that, or listen on loopback"
        )


class TensorFlowService:
    """Makes the worker's gRPC server, because TensorFlow's messages need other limits than eagerly's own."""

    def __init__(
        self, listen: str, security: Security, insecure: bool, host: WorkerHost, task: str, incarnation: int
    ) -> None:
        _check_allowed(listen, security, insecure)
        self.server = Server(listen, security, insecure, server_options(host.memory_limit), spare_calls=MOST_CALLS)
        self._calls = Calls(host)
        self._host, self._incarnation = StockHost(host), incarnation
        # A client renames the device after its own ServerDef, so any name does for a worker that has none.
        self._device = device_attributes(task or task_name("worker", 0), incarnation)
        self._rendezvous = Rendezvous(incarnation)
        self._contexts: dict[int, StockContext] = {}  # Oldest first.
        self._lock = threading.Lock()
        self._errors = host.recent_errors
        self._ops = 0
        self._draining = False
        self._stopped = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, name="eagerly-tensorflow-leases", daemon=True)
        eager: dict[str, Any] = {
            "CreateContext": self._create,
            "UpdateContext": self._update,
            "KeepAlive": lambda request, _: pb.KeepAliveResponse(context_view_id=self._find(request.context_id).view),
            "CloseContext": self._close,
            "Enqueue": self._enqueue,
            "StreamingEnqueue": self._enqueue,
            "RunComponentFunction": self._run_component,
        }
        worker: dict[str, Any] = {
            "GetStatus": lambda *_: worker_pb2.GetStatusResponse(device_attributes=[self._device]),
            "RecvTensor": self._recv_tensor,
            "CompleteGroup": functools.partial(self._collective, Collectives.complete_group),
            "CompleteInstance": functools.partial(self._collective, Collectives.complete_instance),
            "RecvBuf": functools.partial(self._collective, Collectives.take_chunk),
        }
        for service, handlers in ((EAGER_SERVICE, eager), (WORKER_SERVICE, worker)):
            table = {name: self._calls.handler(service.methods_by_name[name], each) for name, each in handlers.items()}
            self.server.add_without_token(service, table)

    def start(self) -> None:
        self._sweeper.start()

    def drain(self, deadline: float) -> None:
        """Takes no new contexts, and waits for the requests that have arrived."""
        self._draining = True
        self._calls.drain(deadline)

    def stop(self) -> None:
        self._stopped.set()
        self._sweeper.join()
        self._calls.stop()
        self._drop(lambda _: True)

    def counters(self) -> dict[str, int]:
        contexts = list(self._contexts.values())
        return {
            "ops": self._ops,
            "bytes_sent": self._calls.bytes_sent,
            "bytes_received": self._calls.bytes_received,
            "tensorflow_calls": self._calls.running,
            "tensorflow_contexts": len(contexts),
            "tensorflow_tensors": sum(len(each.tensors) for each in contexts),
        }

    def _sweep(self) -> None:
        """Frees the contexts whose leases have ended, since a stock client does not close its own when it exits."""
        while not self._stopped.wait(_SWEEP_SECONDS):
            self._drop(lambda context: context.has_expired(time.monotonic()))

    def _drop(self, condition: Callable[[StockContext], bool]) -> None:
        with self._lock:
            for context in list(filter(condition, self._contexts.values())):
                self._contexts.pop(context.runtime.context_id).close()

    def _find(self, context_id: int) -> StockContext:
        context = self._contexts.get(context_id)
        if context is None:
            # ClusterCoordinator tells a restarted worker from a failed op by the first words.
            raise AbortedError(
                f"Unable to find a context_id matching the specified one ({context_id}): it has expired or was "
                "closed, or this worker has restarted"
            )
        context.last_heard = time.monotonic()
        return context

    def _create(self, request: pb.CreateContextRequest, call: Call) -> pb.CreateContextResponse:
        number, view = request.context_id, request.context_view_id
        runtime = StockRuntime(self._host, number, request.server_def, self._incarnation)
        runtime.set_cluster(request.server_def, _peer_host(call))
        # A task that left the cluster and comes back may still have its old context.
        self._drop(lambda old: old.runtime.context_id == number and old.view < view)
        with self._lock:
            if self._draining:
                raise UnavailableError("the worker is stopping")
            if number in self._contexts:
                raise InvalidArgumentError(f"the context {number} exists here; is this worker listed as two tasks?")
            if len(self._contexts) >= MOST_CONTEXTS:
                raise ResourceExhaustedError(
                    f"this worker has the {MOST_CONTEXTS} TensorFlow contexts that it allows; one whose client has "
                    "gone ends with its keep_alive_secs"
                )
            lease = request.keep_alive_secs
            self._contexts[number] = StockContext(runtime, self._rendezvous, view, lease, time.monotonic())
        return pb.CreateContextResponse(device_attributes=[runtime.device])

    def _update(self, request: pb.UpdateContextRequest, call: Call) -> pb.UpdateContextResponse:
        context = self._find(request.context_id)
        with self._lock:
            if request.context_view_id != context.view + 1:
                raise InvalidArgumentError(f"the view after {context.view} cannot be {request.context_view_id}")
            if request.server_def.cluster.job:
                context.runtime.set_cluster(request.server_def, _peer_host(call))
            context.view += 1
        return pb.UpdateContextResponse(device_attributes=[context.runtime.device])

    def _close(self, request: pb.CloseContextRequest, call: Call) -> pb.CloseContextResponse:
        self._drop(lambda each: each.runtime.context_id == request.context_id and each.view <= request.context_view_id)
        return pb.CloseContextResponse()

    def _enqueue(self, request: pb.EnqueueRequest, call: Call) -> pb.EnqueueResponse:
        context, reply = self._find(request.context_id), pb.EnqueueResponse()
        for item in request.queue:
            is_op = item.HasField("operation")
            self._work(
                call, context, item.operation.name if is_op else "", context.apply, item, reply.queue_response.add()
            )
        return reply

    def _run_component(self, request: pb.RunComponentFunctionRequest, call: Call) -> pb.RunComponentFunctionResponse:
        context, reply = self._find(request.context_id), pb.RunComponentFunctionResponse()
        request.operation.is_component_function = True
        self._work(call, context, request.operation.name, context.execute, request.operation, request.output_num, reply)
        return reply

    def _work(self, call: Call, context: StockContext, op: str, work: Callable[..., None], *arguments: Any) -> None:
        runtime = context.runtime
        runtime.caller.is_active = call.grpc.is_active
        # No function is called inside this `+=`, so a switch of threads cannot lose an update.
        self._ops += op != ""
        try:
            with np.errstate(all="ignore"):
                work(*arguments)
        except Exception as exception:
            error = as_error(exception)
            if call.grpc.is_active():
                error.op, error.task = error.op or op[:200], runtime.task
                self._errors.append(to_status(error))
            raise error from None
        finally:
            del runtime.caller.is_active

    def _recv_tensor(self, request: worker_pb2.RecvTensorRequest, call: Call) -> bytes:
        call.busy = False  # The tensor may never be sent.
        reply = self._rendezvous.take(request, functools.partial(_check_active, call))
        call.busy = True
        return reply

    def _collective(self, method: Callable[..., Any], request: Any, call: Call) -> Any:
        """A request from TensorFlow's server names no context. It goes to the newest, as it would on such a server."""
        runtime = self._find(request.context_id or [0, *self._contexts][-1]).runtime

        def check() -> None:
            _check_active(call)
            if runtime.closed:
                raise AbortedError(f"the context on {runtime.task} was closed")

        return method(runtime.state(Collectives), request, check)


def _check_active(call: Call) -> None:
    if not call.grpc.is_active():
        raise CancelledError("the call was cancelled, or its deadline has passed")


def _peer_host(call: Call) -> str:
    """grpcio gives the peer as a URI, such as `ipv6:%5B::1%5D:50000`."""
    return split_address(urllib.parse.unquote(call.grpc.peer().partition(":")[2]))[0]
