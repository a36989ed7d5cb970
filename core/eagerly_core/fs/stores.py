"""File systems that fsspec provides: memory, Google Cloud Storage, S3, and a user's own."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from eagerly_core.errors import InvalidArgumentError, PermissionDeniedError, UnavailableError, UnimplementedError
from eagerly_core.extras import require
from eagerly_core.fs.base import PIECE, FileSystem, RangeReader, Reader, Stat
from eagerly_core.fs.cache import BlockCache
from eagerly_core.fs.local import LocalFileSystem
from eagerly_core.fs.paths import join, scheme_of, split

_VERSION_KEYS = (
    "generation", "ETag", "etag", "md5Hash", "ino", "mtime", "created",
    "LastModified", "Last-Modified", "last_modified",
)  # fmt: skip
_SILENCE = 60.0  # Seconds after which a request to Google's store is tried again.
_PATIENCE = 15  # Seconds, retries included, for the look-up with which every use of an object starts.


class FsspecFileSystem(FileSystem):
    """Only fsspec's calls on single files are used: the others take brackets for wildcards."""

    supports = ("read", "list", "write", "delete", "directories")

    def __init__(self, client: Any) -> None:
        self._first_client = client
        # By process. A parent's stays here, since its finalizer would close connections that the parent still uses.
        self._clients = {os.getpid(): client}

    @property
    def _client(self) -> Any:
        """An asynchronous client needs its event loop's thread, so a forked child makes its own."""
        first, pid = self._first_client, os.getpid()
        if not first.async_impl:
            return first
        if pid not in self._clients:
            from fsspec import asyn

            if asyn.iothread[0] is not None and not asyn.iothread[0].is_alive():
                asyn.reset_lock()  # Newer releases of fsspec do this themselves.
            self._clients[pid] = type(first)(*first.storage_args, **first.storage_options, skip_instance_cache=True)
        return self._clients[pid]

    def _name(self, path: str) -> str:
        """The client reads URLs of its own schemes, as it would for `fsspec.open`. Of others it gets the rest."""
        client = self._client
        protocols = [client.protocol] if isinstance(client.protocol, str) else client.protocol
        takes_urls = "://" in client._strip_protocol(client.unstrip_protocol("host/name"))
        if takes_urls or scheme_of(path) in protocols:
            return str(client._strip_protocol(path))
        return path.partition("://")[2]

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        self._client.invalidate_cache()  # Other processes write here too.
        return getattr(self._client, method)(*arguments, **options)

    def _info(self, path: str) -> Any:
        return self._call("info", self._name(path))

    def stat(self, path: str) -> Stat:
        return _as_stat(self._info(path))

    def _open(self, path: str) -> Reader:
        info = self._info(path)
        if info["type"] == "directory":
            raise IsADirectoryError
        # Google's store gives an object that is stored compressed only whole, and knows only its compressed size.
        is_compressed = info.get("contentEncoding") == "gzip"
        if info["size"] is not None and not is_compressed:
            return RangeReader(self, path, _as_stat(info))
        with tempfile.TemporaryDirectory(prefix="eagerly-download-") as directory:
            options: dict[str, Any] = {"headers": {}} if is_compressed else {}  # Keeps gcsfs to one request.
            self._call("get_file", self._name(path), copy := join(directory, "copy"), **options)
            reader = LocalFileSystem()._open(copy)
        reader.path = path
        return reader

    def read(self, path: str, offset: int, size: int) -> bytes:
        return bytes(self._call("cat_file", self._name(path), start=offset, end=offset + size))

    def list(self, path: str) -> Collection[str]:
        own = self._client._strip_protocol(self._name(path)).strip("/")
        entries = {entry.strip("/") for entry in self._call("ls", self._name(path), detail=False)}
        return {entry.rpartition("/")[2] for entry in entries - {own}}

    def upload(self, local_path: str, path: str) -> None:
        """`put_file` may write in place, so it is given another name, which is then renamed."""
        if not self._defines("mv", "cp_file") and not self._exists(path):
            with self._deleting_on_error(path):
                self._call("put_file", local_path, self._name(path))
            return
        with self._deleting_on_error(draft := _beside(path)):
            self._call("put_file", local_path, self._name(draft))
            self.replace(draft, path)

    def replace(self, source: str, target: str) -> None:
        if self._defines("mv"):
            self._rename_over(source, target)
        elif self._defines("cp_file"):  # A store without a rename shows a copy only when it is whole.
            self._call("cp_file", self._name(source), self._name(target))
            self._remove(self._name(source))
        elif self._exists(target):
            raise UnimplementedError(
                f"cannot replace {target}: {type(self._client).__name__} has neither mv nor cp_file, so a failure "
                "would destroy the file; delete it first, or write to another name"
            )
        else:
            super().replace(source, target)

    def _rename_over(self, source: str, target: str) -> None:
        try:
            self._rename(source, target)
        except OSError:
            # SMB and HDFS do not rename over a file, so the old one is moved away first.
            if not (self._exists(source) and self._exists(target)):
                raise
            self._rename(target, old := _beside(target))
            try:
                self._rename(source, target)
            except BaseException:
                self._rename(old, target)
                raise
            self._remove(self._name(old))

    def _rename(self, source: str, target: str) -> None:
        self._call("mv", self._name(source), self._name(target))
        if self._exists(source):  # WebHDFS refuses without raising.
            raise FileExistsError

    def _defines(self, *methods: str) -> bool:
        """Whether the client has its own form of any of these. fsspec's default `mv` copies, and expands wildcards."""
        from fsspec import AbstractFileSystem

        found = {name: getattr(self._client, name) for name in methods}
        return any(
            getattr(own, "__func__", own) is not getattr(AbstractFileSystem, name) for name, own in found.items()
        )

    def _remove(self, name: str) -> None:
        """For a file that was just found. A client that repeats its request may hear that the file is missing."""
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", name)

    def _exists(self, path: str) -> bool:
        return bool(self._call("exists", self._name(path)))

    @contextlib.contextmanager
    def _deleting_on_error(self, path: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                self._remove(self._name(path))
            raise

    def delete(self, path: str) -> None:
        if self.stat(path).is_directory:
            raise IsADirectoryError
        self._remove(self._name(path))

    def make_directory(self, path: str) -> None:
        self._call("mkdir", self._name(path))

    def delete_directory(self, path: str) -> None:
        self._call("rmdir", self._name(path))


def _as_stat(info: Any) -> Stat:
    if info["type"] == "directory":
        return Stat(0, is_directory=True)
    return Stat(int(info["size"] or 0), version=tuple(str(info[key]) for key in _VERSION_KEYS if key in info))


def _beside(path: str) -> str:
    """An unused name in the same directory. The dot hides it from `glob`."""
    return join(split(path)[0], f".{secrets.token_hex(8)}.tmp")


class ObjectStore(FsspecFileSystem):
    """Buckets of objects. A directory is a prefix of names, or an empty object called `name/`."""

    def __init__(self, client: Any, hint: str, **upload_options: Any) -> None:
        super().__init__(client)
        self.cache = BlockCache()
        self._hint = hint
        self._upload_options = upload_options

    def _name(self, path: str) -> str:
        name = path.partition("://")[2].lstrip("/")
        if not name:
            raise InvalidArgumentError(f"{path} names no bucket; write {path}BUCKET/NAME")
        return name

    def _object(self, path: str) -> str:
        if "/" not in self._name(path):
            raise InvalidArgumentError(f"{path} names a bucket, but no object in it; write {path}/NAME")
        return self._name(path)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return super()._call(method, *arguments, **options)
        except Exception as error:
            status = _http_status(error)
            name = options.get("Bucket") or arguments[0 if method == "get_file" else -1]
            if status == 416:  # The range starts past the end.
                return b""
            if status in (401, 403):
                raise PermissionDeniedError(f"the store refuses access to {name} ({status}); {self._hint}") from error
            if status in (408, 429) or status >= 500:
                raise UnavailableError(f"the store could not serve {name}, even after retries: {error}") from error
            raise

    def _info(self, path: str) -> Any:
        # A bucket's own metadata needs a right that readers of a public bucket lack.
        if "/" not in self._name(path):
            self._call("ls", self._name(path))
            return {"type": "directory"}
        return self._call("info", self._name(path), timeout=getattr(self._client, "timeout", None) or _PATIENCE)

    def _open(self, path: str) -> Any:
        self._object(path)
        return super()._open(path)

    def _create(self, path: str, *, append: bool, atomic: bool) -> Any:
        self._object(path)
        return super()._create(path, append=append, atomic=atomic)

    def upload(self, local_path: str, path: str) -> None:
        self._call("put_file", local_path, self._object(path), **self._upload_options)

    def replace(self, source: str, target: str) -> None:
        self._call("cp_file", self._object(source), self._object(target))
        self._remove(self._object(source))

    def delete(self, path: str) -> None:
        self._object(path)
        super().delete(path)

    def make_directory(self, path: str) -> None:
        if "/" not in self._name(path):
            raise FileNotFoundError  # Buckets are not ours to make.
        self._call("pipe_file", self._name(path) + "/", b"")

    def delete_directory(self, path: str) -> None:
        self._remove(self._object(path) + "/")


class _S3Store(ObjectStore):
    """S3 answers 403 for a missing key unless the whole bucket may be listed, so a listing decides what it means."""

    def _info(self, path: str) -> Any:
        bucket, _, key = self._name(path).partition("/")
        try:
            return super()._info(path)
        except FileNotFoundError:
            # s3fs looks at only one page of the listing, and S3 may send empty pages before the first name.
            if not key or self._first_name(bucket, f"{key}/") is None:
                raise
        except PermissionDeniedError as refusal:
            if not key:
                raise
            try:
                is_directory = self._first_name(bucket, f"{key}/") is not None
            except PermissionDeniedError:
                why = "S3 also answers so for a missing name, to those who may not list it"
                raise PermissionDeniedError(f"{refusal.message}. {why}") from refusal
            if not is_directory:
                if self._is_listed(bucket, key):
                    raise
                raise FileNotFoundError from None
        return {"type": "directory"}

    def _is_listed(self, bucket: str, key: str) -> bool:
        try:
            return self._first_name(bucket, key) == key
        except PermissionDeniedError:
            return False  # The rights start just below it, so it is meant as a directory.

    def _first_name(self, bucket: str, prefix: str) -> str | None:
        request = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self._client.req_kw}
        while True:
            page = self._call("call_s3", "list_objects_v2", **request)
            for entry in (*page.get("Contents", ()), *page.get("CommonPrefixes", ())):
                return str(entry.get("Key") or entry["Prefix"])
            if not page.get("IsTruncated"):
                return None
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            return super()._call(method, *arguments, **options)
        except PermissionDeniedError:
            if method in ("cat_file", "cp_file"):
                self._info(f"s3://{arguments[0]}")  # It may have been deleted since it was found.
            raise


def _http_status(error: BaseException) -> int:
    """What the server answered, however gcsfs or s3fs wrapped it. A broken connection counts as 503."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return 403
    if any(
        kind.__name__ in ("ClientError", "HTTPClientError", "ConnectionError", "ProxyError")
        for kind in type(error).__mro__
    ):
        return 503
    code = str(getattr(error, "code", None))
    return int(code) if code.isdigit() else 0


def adapt(client: Any) -> FileSystem:
    import fsspec

    if not isinstance(client, fsspec.AbstractFileSystem):
        raise InvalidArgumentError(
            f"{client!r:.100} is not a file system; give an instance of eg.fs.FileSystem or of one of fsspec's"
        )
    if hasattr(client, "call_s3"):
        return _S3Store(client, "check the credentials of the file system that was registered")
    return FsspecFileSystem(client)


def memory() -> FileSystem:
    from fsspec.implementations.memory import MemoryFileSystem

    return FsspecFileSystem(MemoryFileSystem())


def gcs(**options: Any) -> FileSystem:
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # Its telemetry probes the cloud's metadata server.
    client = require("gcsfs.core", "gs:// paths", extra="gcs").GCSFileSystem
    options = _with_user_settings(client, options)
    options.setdefault("token", _google_credentials())
    if options.get("requests_timeout") is None:
        import aiohttp

        # Older releases of gcsfs wait for ever, even if the session has a timeout.
        limits = aiohttp.ClientTimeout(sock_connect=_SILENCE / 2, sock_read=_SILENCE)
        options["requests_timeout"] = (options.get("session_kwargs") or {}).get("timeout", limits)
    hint = "for a private bucket set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
    return ObjectStore(client(**options), hint, chunksize=2 * PIECE)


def s3(**options: Any) -> FileSystem:
    client = require("s3fs", "s3:// paths", extra="s3").S3FileSystem
    options = _with_user_settings(client, options)
    if not options.keys() & {"anon", "key", "username", "profile", "session"}:
        options["anon"] = "aws_access_key_id" not in options.get("client_kwargs", {}) and not _has_aws_credentials()
    hint = "for a private bucket set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    return _S3Store(client(**options), hint, chunksize=2 * PIECE, max_concurrency=2)


def _with_user_settings(client: type, options: dict[str, Any]) -> dict[str, Any]:
    """Adds what fsspec's files and FSSPEC_* variables say, which our defaults must not override."""
    from fsspec.config import apply_config

    return {"skip_instance_cache": True, "use_listings_cache": False, **apply_config(client, options)}


# Left to themselves, both libraries ask a cloud's metadata server for credentials, and off that cloud
# they wait long for it. So it is asked only where the machine's firmware says that there is one.


def _machine_is(maker: str) -> bool:
    for name in ("sys_vendor", "product_name", "bios_version"):
        path = Path("/sys/class/dmi/id", name)
        if os.access(path, os.R_OK) and maker in path.read_text().lower():
            return True
    return False


def _google_credentials() -> str:
    if os.environ.get("STORAGE_EMULATOR_HOST", "default") not in ("", "default"):
        return "anon"
    login = Path(os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud"), "application_default_credentials.json")
    if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or login.expanduser().exists():
        return "google_default"
    serverless = os.environ.keys() & {"K_SERVICE", "CLOUD_RUN_JOB", "GCE_METADATA_HOST"}
    on_google = os.environ.get("NO_GCE_CHECK", "").lower() != "true" and (serverless or _machine_is("google"))
    return "cloud" if on_google else "anon"


def _has_aws_credentials() -> bool:
    session = require("botocore.session", "s3:// paths", extra="s3").get_session()
    if not _machine_is("amazon"):
        session.get_component("credential_provider").remove("iam-role")
    return session.get_credentials() is not None
