"""Flags that several commands share. Every flag `--some-name` can also be set by EAGERLY_SOME_NAME."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import click

from eagerly_core.transport.addresses import split_address
from eagerly_core.transport.security import TLS, Security, read_token
from eagerly_server.monitoring import logs

Command = Callable[..., Any]


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    variable = "EAGERLY_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **settings)


def _address(text: str) -> str:
    try:
        split_address(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None  # Older releases of click drop a ValueError's message.
    return text


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", str(text).strip().upper())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
    if not size:
        raise click.BadParameter(f"{text!r} is not a size; write a number of bytes, or 500MB, or 4GiB")
    return size


class Seconds(click.FloatRange):
    """A range lets NaN through, and a deadline of NaN never passes."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number of seconds", param, ctx)
        return number


def address_option(flag: str, **settings: Any) -> Callable[[Command], Command]:
    return option(flag, type=_address, metavar="HOST:PORT", **settings)


def list_option(flag: str, name: str, **settings: Any) -> Callable[[Command], Command]:
    """A flag that may be repeated. Its variable separates values by commas, since paths and URLs have colons."""
    text = click.types.StringParamType()
    text.envvar_list_splitter = ","  # type: ignore[misc]
    return option(flag, name, type=text, multiple=True, **settings)


def timeout_option(default: float) -> Callable[[Command], Command]:
    return option("--timeout", type=Seconds(min=0), default=default, metavar="SECONDS", help="How long to wait.")


coordinator_option = address_option("--coordinator", required=True, help="The standalone coordinator.")
plugin_option = list_option(
    "--plugin", "plugins", metavar="MODULE", help="Import this module or file; it may register ops."
)
memory_limit_option = option(
    "--memory-limit",
    type=_size,
    metavar="SIZE",
    help="The most memory for a worker's whole process, such as 4GiB. Default: its share of the memory.",
)
gpu_memory_limit_option = option(
    "--gpu-memory-limit",
    type=_size,
    metavar="SIZE",
    help="The most memory for tensors on each GPU. Default: all of it.",
)
spill_dir_option = option(
    "--spill-dir", metavar="FOLDER", help="Where tensors go near the memory limit. Default: a temporary folder on disk."
)
insecure_option = option("--insecure", is_flag=True, help="Serve beyond loopback without a token.")

_SECURITY_OPTIONS = (
    option("--token-file", metavar="FILE", help="Read the token from here, and not from EAGERLY_TOKEN."),
    option("--tls-ca", metavar="FILE", help="Use TLS, and trust the certificates that this CA has signed."),
    option("--tls-cert", metavar="FILE", help="Use TLS, with this certificate."),
    option("--tls-key", metavar="FILE", help="The certificate's private key."),
    option("--tls-mutual", is_flag=True, help="Demand a certificate from every caller."),
    option("--tls-server-name", metavar="NAME", help="Expect this name in servers' certificates, not their address."),
)


def security_options(command: Command) -> Command:
    """Adds the token and TLS flags, and passes them to the command as `security`."""

    @functools.wraps(command)
    def with_security(token_file: str | None, **flags: Any) -> Any:
        tls = {name: flags.pop(f"tls_{name}") for name in ("ca", "cert", "key", "mutual", "server_name")}
        return command(security=Security(read_token(token_file), TLS(**tls) if any(tls.values()) else None), **flags)

    wrapped: Command = with_security
    for add in reversed(_SECURITY_OPTIONS):
        wrapped = add(wrapped)
    return wrapped


def log_options(command: Command) -> Command:
    """Adds the log's flags, and sets it up. It goes below `security_options`, whose token it keeps out of the log."""

    @option("--log-format", type=click.Choice(["text", "json"]), default="text", help="Of each line on stderr.")
    @option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        help="debug adds each context and each failed op.",
    )
    @functools.wraps(command)
    def with_log(log_format: str, log_level: str, **flags: Any) -> Any:
        logs.configure(log_format, log_level, flags["security"].token)
        return command(**flags)

    return with_log
