"""One file that several devices write together. The first begins it, all write their pieces, and the first commits.

Until then the pieces are in a hidden draft beside the file. On a disk, npy and safetensors pieces go straight to their
places in it. Any other piece is a file of its own, and committing streams those into one.
"""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes, fs
from eagerly_core.dtypes import Array
from eagerly_core.errors import EagerlyError, FailedPreconditionError
from eagerly_core.formats import data_files, npy, safetensors
from eagerly_core.formats.source import later
from eagerly_core.fs.base import as_bytes, copy_bytes
from eagerly_core.fs.failures import coded
from eagerly_core.runtime import Runtime


class JointFile:
    """`request` has the `format`, `keys` and `names` of a save, and after `begin` also what that answered."""

    def __init__(self, runtime: Runtime, path: str, request: dict[str, Any]) -> None:
        self._runtime, self._request = runtime, request
        self._files = fs.Files(runtime.host.allowed_paths)
        self._path = self._files.check(path)
        self._format = data_files.format_name(path, request["format"])
        is_local = fs.scheme_of(self._path) == "file"
        self._target = os.path.realpath(self._path) if is_local else self._path
        self._in_place = is_local and self._format in ("npy", "safetensors")
        # Every writer must see it.
        self._draft: str = request.get("draft", "")

    def begin(self, specs: Sequence[tuple[str, list[int]]], axis: int, writers: int) -> dict[str, Any]:
        """Checks the dtypes and shapes. Gives the draft's name, and where the arrays go."""
        arrays = [np.broadcast_to(np.zeros((), dtypes.as_dtype(dtype)), shape) for dtype, shape in specs]
        content = data_files.content_of(self._path, self._format, arrays, self._request["keys"], self._request["names"])
        folder, name = fs.split(self._target)
        answer: dict[str, Any] = {}
        header, order = b"", list(content)
        if self._format == "zarr":
            folder = self._target
            answer["zarr"] = data_files.zarr_function("plan")(
                self._files, folder, arrays[0].shape, arrays[0].dtype, axis, writers
            )
        elif (found := self._files.peek(self._path)) and found.is_directory:
            raise FailedPreconditionError(f"cannot write {self._path}: it is a directory, not a file")
        elif self._format in ("npy", "safetensors"):
            header, order = (npy if self._format == "npy" else safetensors).header_for(content)
            starts = itertools.accumulate((content[key].nbytes for key in order), initial=len(header))
            answer["starts"] = list(map(dict(zip(order, starts, strict=False)).get, content))
        draft = fs.join(folder, f".{name[:50]}.{secrets.token_hex(6)}.tmp")
        with data_files.create(self._files, draft) as writer:
            writer.write(header)
        return answer | {"draft": draft}

    def write(self, arrays: Sequence[Array], at: Any) -> None:
        """`at` is a piece's corner for Zarr, its first row for a table, and otherwise its first byte in the file."""
        if not self._files.exists(self._draft):
            raise FailedPreconditionError(
                f"{self._runtime.task} does not see the files of the mesh's first member at {self._path}; the members "
                "must share that folder, or else use a bucket such as gs:// or s3://"
            )
        if self._format == "zarr":
            box = [range(start, start + size) for start, size in zip(at, arrays[0].shape, strict=True)]
            data_files.zarr_function("write")(
                self._files, self._target, self._request["zarr"], box, arrays[0], self._runtime
            )
        elif self._in_place:
            with coded("write", self._path), open(self._files.check(self._draft), "r+b") as file:
                file.seek(at)
                file.write(as_bytes(np.ascontiguousarray(arrays[0])))
                file.flush()
                os.fsync(file.fileno())
        else:
            with self._files.create(self._piece(at), atomic=True) as writer:
                if "starts" in self._request:
                    writer.write(np.ascontiguousarray(arrays[0]))
                else:
                    keys, names = self._request["keys"], self._request["names"]
                    content = data_files.content_of(self._path, self._format, arrays, keys, names)
                    data_files.write(self._format, writer, content, header=bool(keys or names) and not at)

    def commit(self, pieces: Sequence[Any]) -> None:
        """`pieces` has the `at` of every write."""
        if self._format == "zarr":
            data_files.zarr_function("commit")(self._files, self._target, self._request["zarr"])
        elif self._in_place:
            with contextlib.suppress(OSError):
                shutil.copymode(self._target, self._files.check(self._draft))
            self._files.replace(self._draft, self._target)
        else:
            with self._files.create(self._path, atomic=True) as writer:
                readers = self._opened(sorted(pieces))
                if self._format == "parquet":
                    later("parquet", "join_parquet")(writer, readers)
                else:
                    writer.write(self._files.read_bytes(self._draft))
                    for reader in readers:
                        copy_bytes(reader, writer)
        self._clear(pieces)

    def abandon(self, pieces: Sequence[Any]) -> None:
        if self._format == "zarr" and self._files.exists(self._draft):
            data_files.zarr_function("abandon")(self._files, self._target, self._request["zarr"])
        self._clear(pieces)

    def _piece(self, at: int) -> str:
        return f"{self._draft}-{at}"

    def _opened(self, pieces: Sequence[int]) -> Iterator[fs.Reader]:
        for at in pieces:
            self._runtime.check_cancelled()
            with self._files.open(self._piece(at)) as reader:
                yield reader

    def _clear(self, pieces: Sequence[Any]) -> None:
        has_pieces = self._format != "zarr" and not self._in_place
        for path in (self._draft, *(map(self._piece, pieces) if has_pieces else ())):
            with contextlib.suppress(EagerlyError):  # It may never have been written, or we may only put and get.
                self._files.delete(path)
