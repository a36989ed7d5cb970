"""The image's health check: exits with 0 if the container's server says that it is serving."""

import sys
from pathlib import Path

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from eagerly_core.transport.addresses import is_wildcard, join_address, split_address
from eagerly_core.transport.rpc import open_channel
from eagerly_core.transport.security import Security
from eagerly_server.cli._place import place_of_worker
from eagerly_server.cli.coordinator import coordinator
from eagerly_server.cli.worker import worker

# The server's own flags are read from the command line of the container's first process.
words = Path("/proc/1/cmdline").read_text().split("\0")[:-1]
name = next((word for word in words if word in ("worker", "coordinator")), None)
arguments = words[words.index(name) + 1 :] if name else []
flags = (coordinator if name == "coordinator" else worker).make_context(name, arguments).params
if name != "coordinator":
    *_, flags["listen"] = place_of_worker(*map(flags.get, ("server_def", "job", "task", "listen", "coordinator")))
host, port = split_address(flags["listen"])
address = join_address("localhost" if is_wildcard(host) else host, port)

with open_channel(address, Security.from_environment()) as channel:
    try:
        status = HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status
    except grpc.RpcError as error:
        sys.exit(f"{address}: {error.details()}")
if status != HealthCheckResponse.SERVING:
    sys.exit(f"{address} is stopping")
