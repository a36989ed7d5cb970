import contextlib
import itertools
import json
import sys
import time
from collections.abc import Callable

import click

from eagerly_core.errors import UnavailableError
from eagerly_core.text import printable, table
from eagerly_core.transport.security import Security
from eagerly_server.cli import _options as options
from eagerly_server.coordinator import RemoteCoordinator
from eagerly_server.monitoring.report import History, Report, report

_ERRORS_SHOWN = 5
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def _mebibytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB"


_Columns = dict[str, tuple[str, str, Callable[[float], str]]]
_COLUMNS: _Columns = {
    "CONTEXTS": ("counters", "contexts", str),
    "OPS": ("counters", "ops", "{:,}".format),
    "ERRORS": ("counters", "errors", "{:,}".format),
    "MEMORY": ("counters", "memory_bytes", _mebibytes),
}
_RATE_COLUMNS: _Columns = {
    "OPS/S": ("rates", "ops", "{:,.0f}".format),
    "SENT/S": ("rates", "bytes_sent", _mebibytes),
    "RECEIVED/S": ("rates", "bytes_received", _mebibytes),
}


@click.command()
@options.coordinator_option
@options.option("--json", "as_json", is_flag=True, help="Print JSON, with every counter and recent errors.")
@options.option("--watch", is_flag=True, help="Keep showing it, with rates, until Ctrl-C.")
@options.option(
    "--interval", type=options.Seconds(0.1, 86400), default=1.0, metavar="SECONDS", help="The pause of --watch."
)
@options.timeout_option(5)
@options.security_options
def status(coordinator: str, as_json: bool, watch: bool, interval: float, timeout: float, security: Security) -> None:
    """Show the cluster's tasks.

    --json prints `coordinator`, `view` and `tasks`. Each task has `task`, `address`, `state`, `listed`, `incarnation`
    (a random number that changes when its worker restarts), `devices`, `counters` and `recent_errors`.

    --watch keeps running through a restart of the coordinator. With --json it prints an object on each line, which
    also has `time`, `errors` and each task's `rates`, or only `error` while the coordinator is away.
    """
    remote = RemoteCoordinator(coordinator, security)

    def look() -> Report:
        return report(coordinator, remote.describe(timeout), security.token)

    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(look, as_json, interval)
    else:
        click.echo(json.dumps(look(), indent=2) if as_json else _text(look(), _COLUMNS))


def _watch(look: Callable[[], Report], as_json: bool, interval: float) -> None:
    history = History()
    for attempt in itertools.count():
        try:
            latest = history.add(look(), time.time())
            del latest["history"]
            shown = json.dumps(latest) if as_json else _text(latest, _COLUMNS | _RATE_COLUMNS)
        except UnavailableError as error:
            if not attempt:  # Then the address is probably wrong. Later, the coordinator may be restarting.
                raise
            shown = json.dumps({"error": error.message}) if as_json else printable(error.message)
        click.echo(shown if as_json else _CLEAR_SCREEN + shown if sys.stdout.isatty() else shown + "\n")
        time.sleep(interval)


def _text(latest: Report, columns: _Columns) -> str:
    rows = [("TASK", "ADDRESS", "STATE", *columns)]
    for task in latest["tasks"]:
        alive = task["state"] == "alive"
        figures = (show(task[group].get(name, 0)) if alive else "-" for group, name, show in columns.values())
        state = "silent" if alive and task.get("silent_seconds") else task["state"]
        rows.append((task["task"], task["address"], state, *figures))
    lines = table(rows, right=range(3, len(rows[0])))
    living = sum(task["state"] == "alive" for task in latest["tasks"])
    lines.append(f"{living} of {len(rows) - 1} alive at {latest['coordinator']}, view {latest['view']}")
    for error in latest.get("errors", [])[:_ERRORS_SHOWN]:
        when = "earlier" if error["time"] is None else time.strftime("%H:%M:%S", time.localtime(error["time"]))
        lines.append(printable(f"{when} {error['task']} {error['code']}: {error['message'][:200]}"))
    return "\n".join(lines)
