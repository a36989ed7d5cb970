"""gRPC clients and servers with our options, authentication and errors, driven by service descriptors."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor

from eagerly_core.errors import (
    EagerlyError,
    InvalidArgumentError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    error_class,
)
from eagerly_core.transport.addresses import is_loopback, join_address, split_address
from eagerly_core.transport.security import Security

RELAY_HEADER = "eagerly-relay-to"
WINDOW = 8 << 20
LARGEST_MESSAGE = 17 << 20
MOST_CALLS = 4096
_LONGEST_DETAILS = 2000  # Longer status details are dropped at random, and the code changes with them.
_HEALTH = "grpc.health.v1.Health"

_COMMON_OPTIONS: dict[str, Any] = {
    "grpc.max_receive_message_length": LARGEST_MESSAGE,
    # A fixed window bounds what a stream buffers, and with large frames and reads it moves tensors faster.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": WINDOW,
    "grpc.http2.max_frame_size": 4 << 20,
    "grpc.experimental.tcp_min_read_chunk_size": 256 << 10,
    "grpc.experimental.tcp_read_chunk_size": 1 << 20,
    "grpc.experimental.tcp_max_read_chunk_size": 4 << 20,
}
_SERVER_OPTIONS = _COMMON_OPTIONS | {
    "grpc.so_reuseport": 0,
    # A machine that dies closes no connection, so only pings end its calls.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 40_000,
    "grpc.http2.max_pings_without_data": 0,
}
_CHANNEL_OPTIONS = _COMMON_OPTIONS | {
    "grpc.enable_http_proxy": 0,
    # With the shared pool, a new channel inherits the back-off of an old one to the same address.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 500,
    "grpc.service_config_disable_resolution": 1,
    "grpc.enable_retries": 0,
}


def wire_name(service: ServiceDescriptor) -> str:
    """What calls name a service by. TensorFlow's are declared under our package, so that both libraries load."""
    name: str = service.full_name
    return name.removeprefix("eagerly.") if name.startswith("eagerly.tensorflow.") else name


@functools.cache
def _keep_freed_messages() -> None:
    """glibc keeps freed memory in proportion to the largest block that it has seen freed.

    Without this it returns each large message's pages to the system, and faulting them in again takes a third
    of a transfer's time.
    """
    bytes(8 << 20)


def open_channel(address: str, security: Security, options: Mapping[str, Any] | None = None) -> grpc.Channel:
    split_address(address)
    merged = _CHANNEL_OPTIONS | dict(options or {})
    if security.tls is not None and security.tls.server_name:
        merged["grpc.ssl_target_name_override"] = security.tls.server_name
    credentials = security.channel_credentials()
    # The scheme keeps a host named like one of gRPC's own schemes ("unix", "xds") a host.
    if credentials is None:
        return grpc.insecure_channel(f"dns:///{address}", list(merged.items()))
    return grpc.secure_channel(f"dns:///{address}", credentials, list(merged.items()))


def rpc_error(failure: Any, address: str) -> EagerlyError:
    """Our error for a `grpc.RpcError`."""
    code, details = failure.code(), failure.details() or ""
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED):
        details = f"{address}: {details.removeprefix('failed to connect to all addresses; last error: ')}"
    return error_class(code.value[0])(details)


def until_ended(messages: Iterator[bytes]) -> Iterator[bytes]:
    """A stream's messages, up to its end or failure."""
    with contextlib.suppress(grpc.RpcError):
        yield from messages


class Stub:
    """Calls one service at one address, directly or through the coordinator at `relay`."""

    def __init__(
        self,
        service: ServiceDescriptor,
        address: str,
        security: Security,
        relay: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.address = address
        self.channel = open_channel(relay or address, security, options)
        self._service = service
        self._metadata = security.metadata + (((RELAY_HEADER, address),) if relay else ())

    def _unary(self, method: str) -> Any:
        response = message_factory.GetMessageClass(self._service.methods_by_name[method].output_type)
        return self.channel.unary_unary(f"/{wire_name(self._service)}/{method}", None, response.FromString)

    def call(self, method: str, request: Any, timeout: float | None, wait_for_ready: bool = False) -> Any:
        try:
            return self._unary(method)(request.SerializeToString(), timeout, self._metadata, None, wait_for_ready)
        except grpc.RpcError as failure:
            raise rpc_error(failure, self.address) from None

    def future(self, method: str, request: Any, timeout: float | None, wait_for_ready: bool = False) -> Any:
        """A `grpc.Future`; pass what it raises to `rpc_error`."""
        return self._unary(method).future(request.SerializeToString(), timeout, self._metadata, None, wait_for_ready)

    def stream(self, method: str, requests: Iterator[bytes], timeout: float | None = None) -> Any:
        """A two-way call whose messages are raw bytes."""
        _keep_freed_messages()
        call: Any = self.channel.stream_stream(f"/{wire_name(self._service)}/{method}")
        return call(requests, timeout, metadata=self._metadata)

    def close(self) -> None:
        self.channel.close()

    def __enter__(self) -> "Stub":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def abort(call: grpc.ServicerContext, error: EagerlyError) -> None:
    """Ends the call with the error as its status. It raises."""
    call.abort(error.code, error.message.encode("ascii", "backslashreplace")[:_LONGEST_DETAILS].decode())


def _reporting(handler: Callable[..., Any], streams: bool) -> Callable[..., Any]:
    def unary(request: Any, call: grpc.ServicerContext) -> Any:
        try:
            return handler(request, call)
        except EagerlyError as error:
            abort(call, error)

    def streaming(request: Any, call: grpc.ServicerContext) -> Iterator[Any]:
        _keep_freed_messages()
        try:
            yield from handler(request, call)
        except EagerlyError as error:
            abort(call, error)

    return streaming if streams else unary


class _Authenticator(grpc.ServerInterceptor):
    def __init__(self, security: Security) -> None:
        self._security = security
        self.open_services = {_HEALTH}

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        method = handler_call_details.method
        service = method.rpartition("/")[0][1:]
        if service in self.open_services and (handler := continuation(handler_call_details)):
            return handler
        if service.startswith("tensorflow."):
            hint = "TensorFlow's clients need a worker that was started with --tensorflow"
            return _refusal(UnimplementedError(f"this eagerly server does not serve {method[:200]}; {hint}"))
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if self._security.admits(given):
            return continuation(handler_call_details)
        problem = "the token is wrong" if given else "this server needs a token: set EAGERLY_TOKEN, or pass token="
        return _refusal(UnauthenticatedError(problem))


def _refusal(error: EagerlyError) -> Any:
    def refuse(_: object, call: grpc.ServicerContext) -> Any:
        abort(call, error)

    return grpc.stream_stream_rpc_method_handler(refuse)


class Server:
    """A gRPC server with health checking and reflection. It holds its port from construction."""

    def __init__(
        self,
        listen: str,
        security: Security,
        insecure: bool = False,
        options: Mapping[str, Any] | None = None,
        spare_calls: int = 0,
    ) -> None:
        """`spare_calls` are added to the limit on calls, for a service that limits its own to that many."""
        from grpc_health.v1 import health, health_pb2_grpc

        self.host, port = split_address(listen)
        if not (is_loopback(self.host) or security.token or insecure or (security.tls and security.tls.mutual)):
            raise InvalidArgumentError(
                f"{listen} can be reached from other machines, so it needs a token: set EAGERLY_TOKEN or "
                "--token-file, or pass --insecure"
            )
        credentials = security.server_credentials()
        _check_free(self.host, port)
        self._services = [_HEALTH]
        # Every open stream holds a thread, so calls past the pool's size are refused and not left to starve.
        self._threads = ThreadPoolExecutor(MOST_CALLS + spare_calls, "eagerly-rpc")
        merged = _SERVER_OPTIONS | dict(options or {})
        self._authenticator = _Authenticator(security)
        self._server = grpc.server(
            self._threads,
            interceptors=[self._authenticator],
            options=list(merged.items()),
            maximum_concurrent_rpcs=MOST_CALLS + spare_calls,
        )
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        try:
            if credentials is None:
                self.port = self._server.add_insecure_port(listen)
            else:
                self.port = self._server.add_secure_port(listen, credentials)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {listen}") from None
        self.address = join_address(self.host, self.port)

    def add(
        self,
        service: ServiceDescriptor,
        handlers: Mapping[str, Callable[[Any, grpc.ServicerContext], Any]],
        raw: Collection[str] = (),
    ) -> None:
        """Serves methods by name; an EagerlyError from one becomes its status. Those in `raw` take and give bytes."""
        table = {}
        for name, handler in handlers.items():
            method = service.methods_by_name[name]
            sides = ["stream" if each else "unary" for each in (method.client_streaming, method.server_streaming)]
            make = getattr(grpc, "{}_{}_rpc_method_handler".format(*sides))
            if name not in raw:
                make = functools.partial(
                    make,
                    request_deserializer=message_factory.GetMessageClass(method.input_type).FromString,
                    response_serializer=message_factory.GetMessageClass(method.output_type).SerializeToString,
                )
            table[name] = make(_reporting(handler, method.server_streaming))
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, table)])
        self._services.append(service.full_name)

    def add_without_token(self, service: ServiceDescriptor, handlers: dict[str, Any]) -> None:
        """Serves grpcio's method handlers, by name, to whoever reaches the port."""
        self._authenticator.open_services.add(wire_name(service))
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire_name(service), handlers)])

    def start(self) -> None:
        from grpc_health.v1.health_pb2 import HealthCheckResponse
        from grpc_reflection.v1alpha import reflection

        reflection.enable_server_reflection([*self._services, reflection.SERVICE_NAME], self._server)
        for name in ["", *self._services]:
            self._health.set(name, HealthCheckResponse.SERVING)
        self._server.start()

    def stop_serving(self) -> None:
        """Makes health checks fail while calls still work."""
        self._health.enter_graceful_shutdown()

    def stop(self, grace: float = 0) -> None:
        """Frees the port and the threads. Handlers must end when their call does."""
        self.stop_serving()
        self._server.stop(grace).wait()
        self._threads.shutdown()


def _check_free(host: str, port: int) -> None:
    """gRPC logs a failed bind and hides its cause, so try first with a socket of our own."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise UnavailableError(f"cannot listen on {join_address(host, port)}: {cause}") from None
