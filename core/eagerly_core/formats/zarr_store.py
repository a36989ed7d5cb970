"""A store for the zarr library over eagerly's own files, so that allowed paths and every scheme apply to it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from eagerly_core import fs
from eagerly_core.errors import NotFoundError

METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class FolderStore(Store):
    """A `draft` keeps its metadata in memory, so the chunks that it writes are not yet part of any array."""

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, files: fs.Files, path: str, draft: bool = False) -> None:
        super().__init__(read_only=not draft)
        self._files, self._path, self._draft = files, path, draft
        # All that was read or written, by key.
        self.metadata: dict[str, bytes] = {}

    def __eq__(self, other: object) -> bool:
        return self is other

    def has_changed(self) -> bool:
        """Whether any metadata is no longer as it was read. A replaced array's old chunks would read as empty."""
        return any(self._read(key, None) != content for key, content in self.metadata.items())

    def _read(self, key: str, part: Any) -> bytes | None:
        with contextlib.suppress(NotFoundError), self._files.open(fs.join(self._path, key)) as reader:
            start, stop = 0, reader.size
            if isinstance(part, RangeByteRequest):
                start, stop = part.start, min(part.end, stop)
            elif isinstance(part, OffsetByteRequest):
                start = part.offset
            elif isinstance(part, SuffixByteRequest):
                start = max(0, stop - part.suffix)
            return reader.read_at(start, stop - start)
        return None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if self._draft:  # Its chunks are written whole and once, so any that are there already are leftovers.
            content = self.metadata.get(key)
        else:
            content = await asyncio.to_thread(self._read, key, byte_range)
            if content is not None and key.rpartition("/")[2] in METADATA:
                self.metadata.setdefault(key, content)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self.metadata if self._draft else self._files.exists(fs.join(self._path, key))

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()
        if key in METADATA:
            self.metadata[key] = value.to_bytes()
        else:
            await asyncio.to_thread(self._write, fs.join(self._path, key), value.as_numpy_array())

    def _write(self, path: str, content: Any) -> None:
        try:
            self._files.write_bytes(path, content)
        except NotFoundError:  # Only now, as an object store needs no directories.
            self._files.make_directories(fs.split(path)[0])
            self._files.write_bytes(path, content)

    async def delete(self, key: str) -> None:
        self._check_writable()
        self._files.delete(fs.join(self._path, key))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = fs.join(self._path, prefix) if prefix else self._path
        for name in self._files.list_directory(folder):
            if self._files.is_directory(fs.join(folder, name)):  # The library looks for arrays in all of them.
                yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for path in self._files.glob(fs.join(self._path, "**")):
            key = path.removeprefix(self._path).lstrip("/")
            if key.startswith(prefix) and not self._files.is_directory(path):
                yield key

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")
