import contextlib
import os

import click

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.names import task_name
from eagerly_core.transport.addresses import is_wildcard, join_address, split_address
from eagerly_core.transport.security import Security
from eagerly_protos.v1.coordinator_pb2 import JoinRequest
from eagerly_server import parent
from eagerly_server.cli import _options as options
from eagerly_server.cli._place import place_of_worker
from eagerly_server.cli._serving import Lifetime, exit_within
from eagerly_server.coordinator.joiner import Joiner
from eagerly_server.heap import keep_one_heap

_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_STOP_SECONDS = 3.0  # For all that follows the drain.


@click.command()
@options.address_option("--listen", help="Port 0 picks one. Default: its port in the ServerDef, or 127.0.0.1:0.")
@options.option("--advertise", metavar="HOST[:PORT]", help="Where others reach it, if that is not where it listens.")
@options.address_option("--coordinator", help="Join this standalone coordinator.")
@options.option("--job", help="Its job. Default: worker.")
@options.option("--task", type=click.IntRange(0, 999_999_999), metavar="INDEX", help="Its index in the job.")
@options.option("--server-def", metavar="FILE", help="Take its name and port from here. Default: TF_CONFIG.")
@options.plugin_option
@options.option("--allow-code", is_flag=True, help="Run modules that clients upload.")
@options.list_option("--allow-path", "allowed_paths", metavar="ROOT", help="Let clients use files here; * for all.")
@options.memory_limit_option
@options.gpu_memory_limit_option
@options.spill_dir_option
@options.option(
    "--threads", type=click.IntRange(min=1), metavar="N", help="BLAS threads. Default: its share of the cores."
)
@options.option(
    "--drain-timeout",
    type=options.Seconds(min=0),
    default=10,
    metavar="SECONDS",
    help="Time for queued work on SIGTERM.",
)
@options.option("--engine", default="numpy", metavar="NAME", help="Whose kernels run the ops: numpy or torch.")
@options.address_option("--http", help="Serve Prometheus metrics here, at /metrics.")
@options.option("--tensorflow", is_flag=True, help="Also serve TensorFlow's clients, which carry no token.")
@options.insecure_option
@options.security_options
@options.log_options
def worker(
    listen: str | None,
    advertise: str | None,
    coordinator: str | None,
    job: str | None,
    task: int | None,
    server_def: str | None,
    plugins: tuple[str, ...],
    allow_code: bool,
    allowed_paths: tuple[str, ...],
    memory_limit: int | None,
    gpu_memory_limit: int | None,
    spill_dir: str | None,
    threads: int | None,
    drain_timeout: float,
    engine: str,
    http: str | None,
    tensorflow: bool,
    insecure: bool,
    security: Security,
) -> None:
    """Run one worker."""
    keep_one_heap()
    lifetime = Lifetime()
    job, task, listen = place_of_worker(server_def, job, task, listen, coordinator)
    advertise = _advertised(advertise, listen)
    # Libraries read these as they load, so nothing above may import NumPy.
    # OpenBLAS's and torch's idle threads otherwise spin for milliseconds, on cores that other threads and workers need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "17")
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    if threads:  # BLAS then never starts the threads that it will not use.
        os.environ.update(dict.fromkeys(_BLAS_VARIABLES, str(threads)))
    from eagerly_server.worker import Worker

    if plugins:
        from eagerly_core.plugins import load_plugin

        for plugin in plugins:
            load_plugin(plugin)
    server = Worker(
        listen,
        security,
        task="" if task is None else task_name(job, task),
        advertise=advertise if advertise and split_address(advertise)[1] else None,
        allow_code=allow_code,
        allowed_paths=None if "*" in allowed_paths else allowed_paths,
        memory_limit=memory_limit,
        gpu_memory_limit=gpu_memory_limit,
        spill_dir=spill_dir,
        threads=threads,
        engine=engine,
        insecure=insecure,
        tensorflow=tensorflow,
    )
    parent.last_steps.append(server.host.memory.close)
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop, drain_timeout)
        if tensorflow:
            # Python waits at exit for gRPC's threads, and one may be running a TensorFlow client's long kernel.
            stack.push(lambda failure, *_: exit_within(drain_timeout + _STOP_SECONDS, 1 if failure else 0))
        if http:
            from eagerly_server.monitoring.metrics import worker_metrics
            from eagerly_server.monitoring.web import WebServer

            routes = {"/metrics": worker_metrics(lambda: server.task, server.counters)}
            stack.enter_context(WebServer(http, routes, security, insecure))
        lifetime.announce(server.server.address)
        if coordinator:
            host, port = split_address(advertise or server.server.address)
            address = join_address(host, port or split_address(server.server.address)[1])
            request = JoinRequest(
                address=address, incarnation=server.incarnation, job=job, index=task, insist=task is not None
            )
            stack.callback(Joiner(coordinator, security, request, lifetime.fail).leave)
        lifetime.wait()


def _advertised(advertise: str | None, listen: str) -> str | None:
    """`advertise` as an address. Port 0 stands for the one that the worker will get."""
    if advertise is None:
        return None
    if ":" not in advertise or advertise.endswith("]"):
        advertise = f"{advertise}:{split_address(listen)[1]}"
    if is_wildcard(split_address(advertise)[0]):
        raise InvalidArgumentError(f"--advertise {advertise} names no machine; give the host that others dial")
    return advertise
