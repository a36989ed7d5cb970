import contextlib
import os
import signal
import subprocess
import sys

import click

from eagerly_core.transport.security import Security
from eagerly_server.cli import _options as options
from eagerly_server.coordinator.service import StandaloneCoordinator
from eagerly_server.launch import MAX_WORKERS, LocalProcess, ManagedCluster, local_arguments


@click.command(context_settings={"allow_interspersed_args": False})
@options.option("--workers", type=click.IntRange(1, MAX_WORKERS), default=2, metavar="N", help="How many to start.")
@options.plugin_option
@options.memory_limit_option
@options.spill_dir_option
@click.argument("script", type=click.Path(exists=True))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    workers: int,
    plugins: tuple[str, ...],
    memory_limit: int | None,
    spill_dir: str | None,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT on a cluster of its own, which `eg.connect()` finds, and exit with its status.

    ARGS and signals go to the script, and the cluster stays up until it has exited. If a signal ended it, the status
    is 128 plus the signal's number.
    """
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))  # Workers find the modules that the script does.
    arguments = local_arguments(plugins, memory_limit, spill_dir)
    with ManagedCluster(LocalProcess, workers, "127.0.0.1:0", arguments) as cluster:
        server = StandaloneCoordinator("127.0.0.1:0", Security(cluster.token), cluster.server_def, settle_seconds=0)
        server.start()
        try:
            others = ("EAGERLY_TLS_", "EAGERLY_TOKEN_FILE")
            environment = {name: value for name, value in os.environ.items() if not name.startswith(others)}
            environment |= {"EAGERLY_COORDINATOR": server.address, "EAGERLY_TOKEN": cluster.token}
            status = _wait(subprocess.Popen([sys.executable, "--", script, *args], env=environment))
        finally:
            server.stop()
    sys.exit(status if status >= 0 else 128 - status)


def _wait(script: "subprocess.Popen[bytes]") -> int:
    """The script decides what a signal means; the cluster stays up until it has exited."""

    def forward(number: int, _: object) -> None:
        if not (number == signal.SIGINT and _is_in_foreground()):
            script.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return script.wait(1)  # With a timeout it polls, so a signal that lands on a gRPC thread is handled.


def _is_in_foreground() -> bool:
    """If so, the terminal has already sent its Ctrl-C to the script."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
