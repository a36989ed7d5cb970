"""What a file system provides, and the open files that it gives."""

import abc
import io
import os
import tempfile
from collections.abc import Callable, Collection, Hashable
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from eagerly_core.errors import (
    AbortedError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
)
from eagerly_core.fs.cache import BlockCache
from eagerly_core.fs.failures import coded

PIECE = 8 << 20  # The most that one request or one step of a copy holds in memory.


class Stat(NamedTuple):
    """`version` is anything that changes whenever the content does, such as a time or an ETag."""

    size: int
    is_directory: bool = False
    version: Hashable = None


class ShortReadError(OutOfRangeError):
    """A read passed the end of its file. `data` holds the bytes before the end."""

    data = b""


def as_bytes(buffer: Any) -> memoryview:
    """A flat view of a contiguous buffer. Arrays go by NumPy, as the buffer protocol lacks bfloat16."""
    if isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous:
        return buffer.reshape(-1).view(np.uint8).data if buffer.nbytes else memoryview(bytearray())
    return memoryview(buffer).cast("B")


class Reader(io.RawIOBase):
    """A file open for reading: by range, from any thread, or as a seekable stream for a library."""

    def __init__(self, path: str, stat: Stat) -> None:
        self.path = path
        self.size = stat.size
        self.stat = stat
        self._before_read: Callable[[], None] = lambda: None  # May raise, to stop a long job that a library is doing.
        self._position = 0

    @abc.abstractmethod
    def _fill(self, offset: int, target: memoryview) -> int:
        """Reads at least one byte, unless the data has ended, and returns the count."""

    @abc.abstractmethod
    def _stat_now(self) -> Stat: ...

    def read_at(self, offset: int, size: int) -> bytes:
        """Exactly these bytes. Past the end it raises OutOfRangeError, whose `data` is what there was."""
        self._check(offset, size)
        data = bytearray(max(0, min(size, self.size - offset)))
        self.read_into(offset, data)
        if len(data) < size:
            error = self._past_end(offset, size)
            error.data = bytes(data)
            raise error
        return bytes(data)

    def read_into(self, offset: int, buffer: Any) -> None:
        """Fills a contiguous array or buffer. If the file is too short it raises OutOfRangeError."""
        target = as_bytes(buffer)
        self._check(offset, len(target))
        if target and offset + len(target) > self.size:
            raise self._past_end(offset, len(target))
        with coded("read", self.path):
            while target:
                self._before_read()
                count = self._fill(offset, target)
                if not count:
                    raise DataLossError(f"{self.path} should have {self.size} bytes, but its data ends at {offset}")
                offset, target = offset + count, target[count:]

    def check_unchanged(self) -> None:
        """Raises if the file was written since it was opened, as earlier reads may then mix two versions."""
        with coded("read", self.path):
            if self._stat_now() != self.stat:
                raise AbortedError(f"{self.path} changed while it was being read; read it again")

    def _check(self, offset: int, size: int) -> None:
        if self.closed:
            raise FailedPreconditionError(f"cannot read {self.path}: it was closed")
        if offset < 0 or size < 0:
            raise InvalidArgumentError(f"cannot read {size} bytes at {offset} of {self.path}: neither may be negative")

    def _past_end(self, offset: int, size: int) -> ShortReadError:
        return ShortReadError(f"cannot read {size} bytes at {offset} of {self.path}: it has {self.size} bytes")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek before the start of {self.path}")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        target = as_bytes(buffer)[: max(0, self.size - self._position)]
        self.read_into(self._position, target)
        self._position += len(target)
        return len(target)

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self.size - self._position)
        data = self.read_at(self._position, left if size is None or size < 0 else min(size, left))
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()


class Writer(abc.ABC):
    """A file open for writing. A `with` block closes it, or discards it if the block raises."""

    def __init__(self, path: str, file: io.BufferedIOBase) -> None:
        self.path = path
        self.closed = False
        self._file = file

    @abc.abstractmethod
    def _publish(self, *, durable: bool, last: bool) -> None:
        """Passes on what `_file` has, which was just flushed."""

    def write(self, data: Any, /) -> int:
        """Appends bytes or a contiguous array."""
        self._check_open()
        with coded("write", self.path):
            return self._file.write(as_bytes(data))

    def tell(self) -> int:
        self._check_open()
        return self._file.tell()

    def flush(self) -> None:
        """Shows readers what was written so far, unless the file is atomic."""
        self._flush(durable=False, last=False)

    def sync(self) -> None:
        """Flushes, and waits until the data would survive a loss of power."""
        self._flush(durable=True, last=False)

    def close(self) -> None:
        """Finishes the file. If that fails it stays open, to be closed again or discarded."""
        if not self.closed:
            self._flush(durable=False, last=True)
            self.discard()

    def discard(self) -> None:
        """Closes the file without finishing it. An atomic one leaves no trace."""
        self.closed = True
        try:
            self._file.close()
        except OSError:
            return  # Closing flushes, which fails again on a full disk. The descriptor is closed all the same.

    def _flush(self, *, durable: bool, last: bool) -> None:
        self._check_open()
        with coded("write", self.path):
            self._file.flush()
            self._publish(durable=durable, last=last)

    def _check_open(self) -> None:
        if self.closed:
            raise FailedPreconditionError(f"cannot write {self.path}: it was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: TracebackType | None) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            self.discard()


class FileSystem:
    """The base of a scheme's file system. A subclass says what it `supports`, and defines those methods:

        "read"         stat, read
        "list"         stat, list
        "write"        upload
        "delete"       delete
        "directories"  stat, list, make_directory, delete_directory

    Each takes whole URLs, and may raise built-in errors such as FileNotFoundError.
    """

    supports: Collection[str] = ()
    cache: BlockCache | None = None

    def stat(self, path: str) -> Stat:
        raise NotImplementedError

    def read(self, path: str, offset: int, size: int) -> bytes:
        """These bytes, or fewer where the file ends."""
        raise NotImplementedError

    def list(self, path: str) -> Collection[str]:
        """The names directly in a directory."""
        raise NotImplementedError

    def upload(self, local_path: str, path: str) -> None:
        """Makes or replaces a file, all at once, with the content of a local one."""
        raise NotImplementedError

    def delete(self, path: str) -> None:
        raise NotImplementedError

    def make_directory(self, path: str) -> None:
        raise NotImplementedError

    def delete_directory(self, path: str) -> None:
        """Removes a directory that is empty."""
        raise NotImplementedError

    def replace(self, source: str, target: str) -> None:
        """Moves a file. This default copies it through the process."""
        with self._open(source) as reader, self._create(target, append=False, atomic=True) as writer:
            copy_bytes(reader, writer)
        self.delete(source)

    def _open(self, path: str) -> Reader:
        stat = self.stat(path)
        if stat.is_directory:
            raise IsADirectoryError
        return RangeReader(self, path, stat)

    def _create(self, path: str, *, append: bool, atomic: bool) -> Writer:
        writer = _UploadWriter(self, path, atomic)
        try:
            with coded("write", path):
                if append:
                    with self._open(path) as existing:
                        copy_bytes(existing, writer)
                elif "read" in self.supports and self.stat(path).is_directory:
                    raise IsADirectoryError
        except BaseException as error:
            # A store may refuse to say that a name is free, and still take the upload.
            if not isinstance(error, NotFoundError if append else (NotFoundError, PermissionDeniedError)):
                writer.discard()
                raise
        return writer

    def _forget(self, path: str) -> None:
        if self.cache is not None:
            self.cache.drop(path)


def copy_bytes(reader: Reader, writer: Writer) -> None:
    while piece := reader.read(PIECE):
        writer.write(piece)
    reader.check_unchanged()


class RangeReader(Reader):
    def __init__(self, system: FileSystem, path: str, stat: Stat) -> None:
        super().__init__(path, stat)
        self._system = system
        self._whole = b""  # What a server that ignores ranges has sent.

    def _fetch(self, offset: int, size: int) -> bytes:
        if self._whole:
            return self._whole[offset : offset + size]
        expected = min(size, self.size - offset)
        data = self._system.read(self.path, offset, expected) if expected > 0 else b""
        self.check_unchanged()  # A read goes by name, so it may have found a later version than the one opened.
        if 0 < expected < len(data) == self.size:
            self._whole, data = data, data[offset : offset + size]
        if len(data) != max(0, expected):
            raise DataLossError(
                f"{self.path} should have {self.size} bytes, but a read of {expected} at {offset} gave {len(data)}"
            )
        return data

    def _fill(self, offset: int, target: memoryview) -> int:
        cache = self._system.cache
        # Bulk data is read once. Through the cache it would only push out the small blocks that are reused.
        if cache is None or len(target) > cache.block_size:
            data = self._fetch(offset, min(len(target), PIECE))
        else:
            data = cache.read(self.path, offset, len(target), self._fetch, version=self.stat)
        target[: len(data)] = data
        return len(data)

    def _stat_now(self) -> Stat:
        return self._system.stat(self.path)


class _UploadWriter(Writer):
    """Gathers the content on local disk, so that memory stays small and a failed upload can be repeated."""

    def __init__(self, system: FileSystem, path: str, atomic: bool) -> None:
        self._spool = tempfile.NamedTemporaryFile(prefix="eagerly-upload-")  # noqa: SIM115
        super().__init__(path, self._spool)  # type: ignore[arg-type]
        self._system = system
        self._atomic = atomic
        self._uploaded: int | None = None

    def _publish(self, *, durable: bool, last: bool) -> None:
        if (last or not self._atomic) and self._uploaded != self.tell():
            try:
                self._system.upload(self._spool.name, self.path)
            finally:
                self._system._forget(self.path)
            self._uploaded = self.tell()
