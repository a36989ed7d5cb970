"""Zarr arrays and groups, by the zarr library.

An array is a folder, which no file system can replace at once. But Zarr has two spellings for a chunk's name, `c/0/1`
and `c.0.1`. A save writes its chunks in the one that the old array does not use, and then replaces `zarr.json`.
"""

import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import zarr

from eagerly_core import dtypes, fs
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import (
    AbortedError,
    EagerlyError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from eagerly_core.formats.casts import cast
from eagerly_core.formats.source import BLOCK, Source, Sources, loaded_as, parsing
from eagerly_core.formats.zarr_store import METADATA, FolderStore
from eagerly_core.runtime import Runtime

_CHUNK_BYTES = 8 << 20
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")


@contextlib.contextmanager
def open_zarr(files: fs.Files, path: str) -> Iterator[Sources]:
    """The keys of a group are the paths to all the arrays below it."""
    store = FolderStore(files, path := files.check(path))
    if not any(files.peek(fs.join(path, name)) for name in METADATA[:3]):
        raise NotFoundError(f"there is no Zarr array or group at {path}: it has no zarr.json, .zarray or .zgroup")
    try:
        with parsing(path, "a Zarr"):
            node: Any = zarr.open(store, mode="r")
            found = {"": node} if isinstance(node, zarr.Array) else dict(sorted(node.members(max_depth=None)))
            yield {
                key: functools.partial(_Chunked, fs.join(path, key) if key else path, each)
                for key, each in found.items()
                if isinstance(each, zarr.Array)
            }
    finally:
        if store.has_changed():
            raise AbortedError(f"{path} changed while it was being read; read it again")


def _tiles(box: Sequence[range], tile: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """The parts of a box in each tile of a grid, as an index into the whole array and as one into the box."""
    cuts = [
        itertools.pairwise([run.start, *range(run.start - run.start % size + size, run.stop, size), run.stop])
        for run, size in zip(box, tile, strict=True)
    ]
    for ends in itertools.product(*cuts) if all(box) else ():
        inside = (slice(low - run.start, high - run.start) for (low, high), run in zip(ends, box, strict=True))
        yield tuple(itertools.starmap(slice, ends)), (*inside, ...)


class _Chunked(Source):
    cuts_any_axis = True

    def __init__(self, label: str, array: Any) -> None:
        self._label, self._array, self.shape = label, array, array.shape
        # Small chunks are read several at a time.
        self._tile = [max(1, size) for size in array.chunks]
        for axis in reversed(range(array.ndim)):
            fitting = BLOCK // (math.prod(self._tile) * array.dtype.itemsize)
            self._tile[axis] *= max(1, min(fitting, math.ceil(array.shape[axis] / self._tile[axis])))

    def dtype(self, columns: Sequence[int] | None) -> DType:
        return dtypes.string if self._array.dtype.kind == "T" else loaded_as(self._label, self._array.dtype)

    def fill_box(self, box: Sequence[range], out: Array, runtime: Runtime) -> None:
        for whole, inside in _tiles(box, self._tile):
            runtime.check_cancelled()
            runtime.host.reserve(3 * math.prod(self._tile) * self._array.dtype.itemsize)
            values = np.asarray(self._array[whole])
            values = np.array(values.tolist(), np.str_) if values.dtype.kind == "T" else values
            out[inside] = cast(values, out.dtype, functools.partial(self._where, whole))

    def _where(self, corner: Sequence[slice], index: Sequence[int]) -> str:
        return f"{self._label}, row {corner[0].start + index[0]}" if corner else self._label

    def blocks(
        self, start: int, stop: int, columns: Sequence[int] | None, dtype: DType, runtime: Runtime
    ) -> Iterator[Array]:
        for (rows,), _ in _tiles([range(start, stop)], self._tile[:1]):
            box = [range(rows.start, rows.stop), *map(range, self.shape[1:])]
            if columns is not None:
                box[1] = range(min(columns), max(columns) + 1)
            runtime.host.reserve(2 * math.prod(map(len, box)) * dtype.itemsize)
            block = np.empty(tuple(map(len, box)), self.dtype(None))
            self.fill_box(box, block, runtime)
            block = block if columns is None else block[:, [column - box[1].start for column in columns]]
            yield cast(block, dtype, functools.partial(self._where, [rows]))


def plan(files: fs.Files, path: str, shape: Sequence[int], dtype: DType, axis: int, writers: int) -> dict[str, Any]:
    """What all the writers of a new array must agree on. Each is to have about as many whole chunks along `axis`."""
    if dtype in (dtypes.string, dtypes.bfloat16):
        raise InvalidArgumentError(f"{dtypes.name(dtype)} cannot be saved as Zarr; cast it, or use another format")
    chunks = [max(1, math.ceil(size / writers) if at == axis else size) for at, size in enumerate(shape)]
    for at in range(len(shape)):
        fitting = max(1, _CHUNK_BYTES // (math.prod(chunks[at + 1 :]) * dtype.itemsize))
        chunks[at] = math.ceil(chunks[at] / math.ceil(chunks[at] / fitting))
    _check_groups_above(files, path)
    separator = _free_separator(files, path)
    if not shape and files.exists(fs.join(path, "c")) and files.is_directory(fs.join(path, "c")):
        raise FailedPreconditionError(f"a scalar cannot replace the array at {path}; delete that first")
    return {"shape": shape, "dtype": dtype.str, "chunks": chunks, "separator": separator}


def _metadata(files: fs.Files, path: str) -> dict[str, Any]:
    if not files.peek(name := fs.join(path, "zarr.json")):
        return {}
    with parsing(name, "a Zarr"):
        return dict(json.loads(files.read_bytes(name)))


def _check_groups_above(files: fs.Files, path: str) -> None:
    """A group's own copy of the array's metadata would go on naming the old chunks."""
    folder, name = fs.split(path)
    if not name or folder.endswith("://"):
        return
    metadata = _metadata(files, folder)
    if metadata.get("consolidated_metadata") or files.peek(fs.join(folder, ".zgroup")):
        raise FailedPreconditionError(
            f"cannot save to {path}: the Zarr group {folder} is of version 2 or has consolidated metadata, so its "
            "readers would not find the new array; save it outside the group"
        )
    if metadata:
        _check_groups_above(files, folder)


def _free_separator(files: fs.Files, path: str) -> str:
    names = files.list_directory(path) if files.exists(path) else []
    metadata = _metadata(files, path)
    strangers = [name for name in names if name[0] != "." and name != "zarr.json" and not _CHUNK_NAME.fullmatch(name)]
    is_unmarked = not metadata and ".zarray" not in names and any(name[0].isdigit() for name in names)
    if strangers or is_unmarked or ".zgroup" in names or metadata.get("node_type") == "group":
        raise FailedPreconditionError(f"cannot save to {path}: it holds a group or other files, not just a Zarr array")
    encoding = metadata.get("chunk_key_encoding", {})
    uses_slash = encoding.get("name") == "default" and encoding.get("configuration", {}).get("separator", "/") == "/"
    is_scalar = "c" in names and not files.is_directory(fs.join(path, "c"))  # Its one chunk has the folder's name.
    return "." if uses_slash or is_scalar else "/"


def _draft(files: fs.Files, path: str, planned: dict[str, Any]) -> tuple[FolderStore, Any]:
    store = FolderStore(files, path, draft=True)
    encoding: Any = {"name": "default", "separator": planned["separator"]}
    config: Any = {"write_empty_chunks": True}  # Or a leftover of a failed save could stand in for one.
    shape, chunks = tuple(planned["shape"]), tuple(planned["chunks"])
    return store, zarr.create_array(
        store, shape=shape, dtype=planned["dtype"], chunks=chunks, chunk_key_encoding=encoding, config=config
    )


def write(
    files: fs.Files, path: str, planned: dict[str, Any], box: Sequence[range], values: Array, runtime: Runtime
) -> None:
    """`box` is made of whole chunks."""
    array = _draft(files, path, planned)[1]
    for whole, inside in _tiles(box, planned["chunks"]):
        runtime.check_cancelled()
        runtime.host.reserve(3 * math.prod(planned["chunks"]) * values.itemsize)
        array[whole] = values[inside]


def commit(files: fs.Files, path: str, planned: dict[str, Any]) -> None:
    files.make_directories(path)
    files.write_bytes(fs.join(path, "zarr.json"), _draft(files, path, planned)[0].metadata["zarr.json"])
    with contextlib.suppress(EagerlyError):  # The save has succeeded, even if old files stay.
        for name in files.list_directory(path):
            is_old = name != "c" if not planned["shape"] else not _is_new(name, planned)
            if name in METADATA[1:] or (_CHUNK_NAME.fullmatch(name) and is_old):
                _delete(files, fs.join(path, name))


def abandon(files: fs.Files, path: str, planned: dict[str, Any]) -> None:
    """Deletes the new chunks, unless the array has come to use them."""
    if planned["shape"] and files.exists(path) and _free_separator(files, path) == planned["separator"]:
        for name in files.list_directory(path):
            if _is_new(name, planned):
                _delete(files, fs.join(path, name))


def _is_new(name: str, planned: dict[str, Any]) -> bool:
    return name == "c" if planned["separator"] == "/" else name.startswith("c.")


def _delete(files: fs.Files, path: str) -> None:
    if not files.is_directory(path):
        return files.delete(path)
    for name in files.list_directory(path):
        _delete(files, fs.join(path, name))
    with contextlib.suppress(NotFoundError):  # In an object store it went with its last file.
        files.delete_directory(path)


def save(files: fs.Files, path: str, values: Array, runtime: Runtime) -> None:
    planned = plan(files, path, values.shape, values.dtype, 0, 1)
    try:
        write(files, path, planned, list(map(range, values.shape)), values, runtime)
        commit(files, path, planned)
    except BaseException:
        with contextlib.suppress(EagerlyError):
            abandon(files, path, planned)
        raise
