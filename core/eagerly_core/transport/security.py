"""Who may call a server, and how the bytes are protected."""

import functools
import hmac
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from eagerly_core.errors import InvalidArgumentError


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Paths of PEM files.

    `ca` signs the servers' certificates; without it the system's roots are trusted. `cert` and `key` are
    this process's own. A server with `mutual` also demands a certificate signed by `ca` from its callers.
    `server_name` is the name to expect in servers' certificates, where that is not their address.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    mutual: bool = False
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("a TLS certificate and its key must be given together")
        if self.mutual and (self.ca is None or self.cert is None):
            raise InvalidArgumentError("mutual TLS needs a CA, a certificate and a key")
        # gRPC reports a bad file only as a failed handshake, much later.
        checker = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca is not None:
                named = f"the CA file {os.fspath(self.ca)!r}"
                checker.load_verify_locations(cadata=_pem(self.ca).decode("ascii", "ignore"))
            if self.cert is not None and self.key is not None:
                named = f"the certificate {os.fspath(self.cert)!r} with the key {os.fspath(self.key)!r}"
                checker.load_cert_chain(self.cert, self.key, password=lambda: "")
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot use {named} for TLS, which needs unencrypted PEM: {error}") from None


def _pem(path: str | os.PathLike[str] | None) -> bytes:
    return b"" if path is None else Path(path).read_bytes()


def _roots(tls: TLS) -> bytes:
    return _system_roots(ssl.get_default_verify_paths()) if tls.ca is None else _pem(tls.ca)


@functools.cache
def _system_roots(paths: ssl.DefaultVerifyPaths) -> bytes:
    """Those that OpenSSL trusts here. Left to itself, gRPC would use a list that comes with it."""
    hashed = sorted(map(str, Path(paths.capath).glob("*.[0-9]"))) if paths.capath else []
    roots = b"\n".join(_pem(each) for each in (paths.cafile, *hashed) if each and os.access(each, os.R_OK))
    if not roots:
        raise InvalidArgumentError("this system has no trusted roots for TLS; name a CA file")
    return roots


@functools.lru_cache(maxsize=8)
def _lane_context(tls: TLS, server: bool, roots: bytes, certificate: bytes) -> ssl.SSLContext:
    """The certificate is an argument so that one which is renewed gives a new context."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if server:
        context.num_tickets = 0
    if roots:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=roots.decode("ascii", "ignore"))
    if tls.cert is not None:
        context.load_cert_chain(tls.cert, tls.key)
    return context


def is_switched_on(variable: str) -> bool:
    """Reads an environment variable as the command line reads a flag's."""
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")


def read_token(path: str | None) -> str | None:
    """From the file if there is one, else from EAGERLY_TOKEN."""
    if path is None:
        return os.environ.get("EAGERLY_TOKEN", "").strip() or None
    try:
        return Path(path).read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the token file {path!r}: {error.strerror}") from None


@dataclass(frozen=True)
class Security:
    token: str | None = field(default=None, repr=False)
    tls: TLS | None = None

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (
            isinstance(token, str) and token.isascii() and token.isprintable() and token.strip()
        ):
            raise InvalidArgumentError("the token must be a str of printable ASCII on one line, and not empty")

    @classmethod
    def from_environment(cls, token: str | None = None, tls: TLS | None = None) -> "Security":
        """Takes what is not given from the variables that the command line reads."""
        if token is None:
            token = read_token(os.environ.get("EAGERLY_TOKEN_FILE") or None)
        files = {name: os.environ.get(f"EAGERLY_TLS_{name.upper()}") or None for name in ("ca", "cert", "key")}
        if tls is None and any(files.values()):
            name = os.environ.get("EAGERLY_TLS_SERVER_NAME") or None
            mutual = is_switched_on("EAGERLY_TLS_MUTUAL")
            tls = TLS(ca=files["ca"], cert=files["cert"], key=files["key"], mutual=mutual, server_name=name)
        return cls(token, tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return () if self.token is None else (("authorization", f"Bearer {self.token.strip()}"),)

    def admits(self, authorization: str | bytes) -> bool:
        given = authorization.encode() if isinstance(authorization, str) else authorization
        return self.token is None or hmac.compare_digest(given, self.metadata[0][1].encode())

    def channel_credentials(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        return grpc.ssl_channel_credentials(_roots(self.tls), _pem(self.tls.key) or None, _pem(self.tls.cert) or None)

    def lane_context(self, *, server: bool) -> ssl.SSLContext | None:
        """For the direct lanes, the certificates and checks that gRPC's credentials have. None without TLS."""
        tls = self.tls
        if tls is None:
            return None
        return _lane_context(tls, server, _roots(tls) if tls.mutual or not server else b"", _pem(tls.cert))

    def server_credentials(self) -> grpc.ServerCredentials | None:
        if self.tls is None:
            return None
        if self.tls.cert is None:
            raise InvalidArgumentError("a server with TLS needs a certificate and a key")
        roots = _pem(self.tls.ca) if self.tls.mutual else None
        return grpc.ssl_server_credentials([(_pem(self.tls.key), _pem(self.tls.cert))], roots, self.tls.mutual)
