import contextlib
from pathlib import Path

import click

from eagerly_core.server_def import ServerDef
from eagerly_core.transport.security import Security
from eagerly_server.cli import _options as options
from eagerly_server.cli._place import default_listen
from eagerly_server.cli._serving import Lifetime
from eagerly_server.coordinator.membership import FAILURE_SECONDS
from eagerly_server.coordinator.service import StandaloneCoordinator


@click.command()
@options.address_option("--listen", default=default_listen("127.0.0.1:7470"), help="Port 0 picks one.")
@options.option("--server-def", metavar="FILE", help="The tasks to expect. Other workers may join as well.")
@options.option(
    "--failure-timeout",
    type=options.Seconds(min=0, min_open=True),
    default=FAILURE_SECONDS,
    metavar="SECONDS",
    help="A task that is silent for this long is dead, and its name is free.",
)
@options.option("--state-dir", metavar="DIR", help="Keep the shared keys here, so that they outlive a restart.")
@options.address_option("--http", help="Serve the status page here, and Prometheus metrics at /metrics.")
@options.insecure_option
@options.security_options
@options.log_options
def coordinator(
    listen: str,
    server_def: str | None,
    failure_timeout: float,
    state_dir: str | None,
    http: str | None,
    insecure: bool,
    security: Security,
) -> None:
    """Run a standalone coordinator, which workers join and clients share."""
    lifetime = Lifetime()
    listed = None if server_def is None else ServerDef.parse(Path(server_def))
    server = StandaloneCoordinator(
        listen, security, listed, insecure=insecure, failure_seconds=failure_timeout, state_dir=state_dir
    )
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        if http:
            from eagerly_server.monitoring.metrics import coordinator_metrics
            from eagerly_server.monitoring.report import report
            from eagerly_server.monitoring.status_page import StatusPage
            from eagerly_server.monitoring.web import WebServer

            page = stack.enter_context(StatusPage(lambda: report(server.address, server.describe(), security.token)))
            routes = page.routes | {"/metrics": coordinator_metrics(server.describe)}
            stack.enter_context(WebServer(http, routes, security, insecure))
        lifetime.announce(server.address)
        lifetime.wait()
