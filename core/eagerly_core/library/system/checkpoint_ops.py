"""A task's part in a save or a restore.

An op that finds the checkpoint's files out of its reach does not fail: it gives the reason as its
`refusal`, a serialized Status that is otherwise empty, and the client moves the data instead.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from eagerly_core import dtypes, fs
from eagerly_core.checkpoint import slices
from eagerly_core.checkpoint.bundle import BundleReader
from eagerly_core.checkpoint.draft import delete_all, write_file
from eagerly_core.checkpoint.writer import ShardEncoder, checksum_of
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import AbortedError, EagerlyError, NotFoundError, to_status
from eagerly_core.ops.registry import op
from eagerly_core.runtime import Runtime
from eagerly_core.variables import Storage, VariableHandle

T = TypeVar("T")

CHUNK_BYTES = 8 << 20

_PLUMBING: dict[str, Any] = {"stateful": True, "differentiable": False}
_POSITIONS = "snapshot: resource, positions: int64"


class _Snapshot:
    """The values that make one shard. Holding them keeps later updates of their variables away from them."""

    dtype = dtypes.resource
    held = None

    def __init__(self, storages: list[Storage]) -> None:
        self.storages = storages  # A worker can spill these, so they are read one at a time.
        self.encoder = ShardEncoder(map(Storage.look, storages))


class _Verified:
    """Values that were found whole. Those that were not kept are read again as they are taken."""

    dtype = dtypes.resource
    held = None

    def __init__(self, values: Callable[[], Iterable[Array]]) -> None:
        self.values = values


def _refusal(error: EagerlyError | None = None) -> Array:
    return np.array(b"" if error is None else to_status(error).SerializeToString(), object)


def _part(start: int, stop: int, axis: int = 0) -> slices.Part:
    """Clients of the last release give no axis."""
    return slices.Part(axis, start, stop)


def _until_cancelled(items: Iterable[T], runtime: Runtime) -> Iterator[T]:
    for item in items:
        runtime.check_cancelled()
        yield item


@op("_Snapshot", "inputs: T -> snapshot: resource", "T: list(type)", shape=lambda inputs: (), **_PLUMBING)
def snapshot(inputs: list[Any]) -> _Snapshot:
    return _Snapshot([x.snapshot() if isinstance(x, VariableHandle) else Storage(np.asarray(x)) for x in inputs])


@op("_SelectFromSnapshot", f"{_POSITIONS} -> selected: resource", shape=lambda *inputs: (), **_PLUMBING)
def select_from_snapshot(snapshot: _Snapshot, positions: Array) -> _Snapshot:
    return _Snapshot([snapshot.storages[at] for at in positions])


@op("_SnapshotChecksums", f"{_POSITIONS} -> checksums: int64", shape=lambda *inputs: (None,), **_PLUMBING)
def snapshot_checksums(snapshot: _Snapshot, positions: Array) -> Array:
    """A checksum of the shape and content of each of these values, by which their copies are compared."""
    return np.array([checksum_of(snapshot.storages[at].look()) for at in positions], np.int64)


@op(
    "_WriteShard",
    "snapshot: resource -> refusal: string",
    "path: string; marker: string",
    shape=lambda snapshot: (),
    **_PLUMBING,
)
def write_shard(snapshot: _Snapshot, *, path: str, marker: str, runtime: Runtime) -> Array:
    files, encoder = fs.Files(runtime.host.allowed_paths), ShardEncoder(map(Storage.look, snapshot.storages))
    try:
        if not files.exists(marker):
            raise NotFoundError(f"{runtime.task} does not see the client's files in {fs.split(marker)[0]}")
        write_file(files, path, _until_cancelled(encoder.chunks(), runtime))
        if not files.exists(marker):
            delete_all(files, [path])
            raise AbortedError(f"the save was given up while {runtime.task} wrote {path}")
    except EagerlyError as error:
        runtime.check_cancelled()
        return _refusal(error)
    snapshot.encoder = encoder
    return _refusal()


@op("_NextShardChunk", "snapshot: resource -> chunk: uint8", shape=lambda snapshot: (None,), **_PLUMBING)
def next_shard_chunk(snapshot: _Snapshot, *, runtime: Runtime) -> Array:
    """The shard's next CHUNK_BYTES, or fewer at its end."""
    chunk = runtime.allocate((CHUNK_BYTES,), dtypes.uint8, to_send=True)
    size = snapshot.encoder.readinto(chunk)
    return chunk if size == len(chunk) else chunk[:size].copy()


@op("_ShardEntries", "snapshot: resource -> entries: string", shape=lambda snapshot: (None,), **_PLUMBING)
def shard_entries(snapshot: _Snapshot) -> Array:
    """A serialized BundleEntry for each value of a shard that has been written or streamed."""
    return np.array([entry.SerializeToString() for entry in snapshot.encoder.entries], object)


@op(
    "_ReadCheckpoint",
    "wanted: string -> refusal: string, verified: resource",
    "prefix: string; fingerprint: string; keep: bool",
    shape=lambda wanted: [(), ()],
    **_PLUMBING,
)
def read_checkpoint(wanted: Array, *, prefix: str, fingerprint: str, keep: bool, runtime: Runtime) -> list[Any]:
    """`wanted` is JSON: for each value a name, followed by a start, a stop and an axis if it is only a part."""
    kept = []

    def make_room(name: str, part: slices.Part | None) -> None:
        stored = reader.describe(name)
        shape = slices.sizes(slices.box_for(part, stored.shape))
        runtime.host.reserve(math.prod(shape) * stored.dtype.itemsize)

    def read_again() -> Iterator[Array]:
        for name, part in parts:
            make_room(name, part)
            yield reader.read(name, part)

    try:
        reader = BundleReader(fs.Files(runtime.host.allowed_paths), prefix)
        if reader.fingerprint != fingerprint:
            raise AbortedError(f"{runtime.task} has another checkpoint at {prefix} than the client opened")
        parts = [(name, _part(*bounds) if bounds else None) for name, *bounds in json.loads(wanted.item())]
        for name, part in _until_cancelled(parts, runtime):
            make_room(name, part)
            if keep:
                kept.append(reader.read(name, part))
            else:
                reader.verify(name, part)
    except EagerlyError as error:
        runtime.check_cancelled()
        return [_refusal(error), _Verified(tuple)]
    return [_refusal(), _Verified(lambda: kept if keep else read_again())]


@op("_Unfilled", "-> tensor: dtype", "shape: shape", shape=lambda shape: shape, **_PLUMBING)
def unfilled(*, dtype: DType, shape: tuple[int, ...], runtime: Runtime) -> Array:
    runtime.host.reserve(math.prod(shape) * dtype.itemsize)
    tensor = np.zeros(shape, dtype)
    runtime.host.unfinished[id(tensor)] = tensor
    return tensor


@op("_FillBytes", "tensor: T, offset: int64, chunk: uint8 -> filled: bool", shape=lambda *inputs: (), **_PLUMBING)
def fill_bytes(tensor: Array, offset: Any, chunk: Array, *, runtime: Runtime) -> np.bool_:
    """Writes in place, so `tensor` must come from _Unfilled and have no other use until it is full."""
    tensor.reshape(-1).view(np.uint8)[int(offset) :][: len(chunk)] = chunk
    if int(offset) + len(chunk) >= tensor.nbytes:
        runtime.host.unfinished.pop(id(tensor), None)
    return np.True_


@op("_Arrived", "inputs: T -> arrived: bool", "T: list(type)", shape=lambda inputs: (), **_PLUMBING)
def arrived(inputs: list[Any]) -> np.bool_:
    """Something small to wait for, which fails if any input has."""
    return np.True_


@op(
    "_AssignVariables",
    "inputs: T -> assigned: bool",
    "T: list(type)",
    shape=lambda inputs: (),
    writes=True,
    differentiable=False,
)
def assign_variables(inputs: list[Any]) -> np.bool_:
    """The inputs are variables, and then their new values or what _ReadCheckpoint has verified for them."""
    variables = [each for each in inputs if isinstance(each, VariableHandle)]
    values = inputs[-1].values() if isinstance(inputs[-1], _Verified) else inputs[len(variables) :]
    for variable, value in zip(variables, values, strict=True):
        variable.assign(np.asarray(value, variable.held.dtype))  # Only widened floats have another dtype.
    return np.True_
