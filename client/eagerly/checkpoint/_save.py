"""Saving. Each task's values make one shard, which that task writes itself or streams to the client."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from eagerly._runtime.backend import Backend, Value
from eagerly._runtime.local import local_device
from eagerly._tensor import Operand
from eagerly._variable import Stateful
from eagerly.checkpoint import _state, _tasks
from eagerly_core import dtypes, fs
from eagerly_core.checkpoint.draft import Draft, delete_all, write_file
from eagerly_core.checkpoint.turns import turn_at
from eagerly_core.checkpoint.writer import Place
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats.casts import exact_array
from eagerly_core.library.system import checkpoint_ops as ops
from eagerly_core.ops.registry import Op
from eagerly_protos.v1.checkpoint_pb2 import BundleEntry

_CHUNKS_AHEAD = 2


def save(prefix: fs.PathLike, state: _state.State, *, shared: bool | None = None) -> str:
    """Saves a nested dict of variables, tensors and arrays, and returns the prefix in full.

    It returns once the checkpoint is synced. Until then the prefix keeps what it had, whatever fails.
    A worker that sees the same files as the client writes its own shard, and the others' data goes
    through the client. `shared=True` insists on the first way, and `shared=False` on the second.

    A tensor's name is the keys and positions that lead to it, joined by "/". An optimizer is saved as its `state`
    and its settings. A mirrored variable is saved once if its copies are equal, and otherwise as NAME/.REPLICAS/0 and
    so on. Python floats are float32 if that holds them exactly, and otherwise float64; those restore into a variable
    of any float dtype. At most 524,288 tensors may be on one worker.

    Of a tensor or variable that is split over a mesh, each member writes its own piece.

    All values are taken at one point in the order of the context's ops, so other threads may go on training. Savers
    on one machine wait for each other, until `ctx.cancel()` or until the one at work has been frozen for 10 s. Then,
    and across machines, a save that another overtakes raises AbortedError.
    """
    files = fs.Files(None)
    full = files.check(prefix)
    directory = fs.split(full)[0]
    if str(prefix).endswith("/") or directory.endswith("://") or files.is_directory(full):
        raise InvalidArgumentError(
            f"{full} is a directory; save to a prefix in it, such as {fs.join(full, 'model')}, or use a Manager"
        )
    snapshot = Snapshot(state, shared)
    with turn_at(files, directory, snapshot.check_cancelled):
        snapshot.write(files, full)
    return full


class _Held(NamedTuple):
    """A value at a position in its holder's snapshot."""

    place: Place
    holder: Backend
    position: int


def _by_holder(values: Iterable[_Held]) -> dict[Backend, list[_Held]]:
    grouped = collections.defaultdict(list)
    for each in values:
        grouped[each.holder].append(each)
    return grouped


def _positions(values: Iterable[_Held]) -> Array:
    return np.array([each.position for each in values], np.int64)


class Snapshot:
    """A state's values as of now, held on their own tasks."""

    def __init__(self, state: _state.State, shared: bool | None) -> None:
        _tasks.check_shared(shared)
        self._shared = shared
        copies: list[list[_Held]] = []
        inputs: dict[Backend, list[Value]] = collections.defaultdict(list)
        for name, leaf in _state.flatten(state).items():
            for place, values in _parts(name, leaf):
                copies.append([])
                for value in values:
                    holder = _tasks.holder(value)
                    copies[-1].append(_Held(place, holder, len(inputs[holder])))
                    inputs[holder].append(value)
        _tasks.check_counts(inputs)
        self.check_cancelled = _tasks.cancellation_check(value for values in inputs.values() for value in values)
        self._remote = _tasks.run_on_workers(ops.snapshot, inputs)
        self._local = ops.snapshot.kernel(list(map(_tasks.content, inputs.get(local_device()._backend, ()))))
        # The values may wait for another client, which may need the directory's lock first.
        _tasks.wait_until_arrived({backend: [held] for backend, held in self._remote.items()})
        kept = _by_holder(self._without_equal_copies(copies))
        self._places = {holder: [each.place for each in held] for holder, held in kept.items()}
        if any(len(each) > 1 for each in copies):
            self._local = ops.select_from_snapshot.kernel(self._local, _positions(kept[local_device()._backend]))
            self._remote = self._ask(ops.select_from_snapshot, kept)

    def _without_equal_copies(self, copies: list[list[_Held]]) -> Iterator[_Held]:
        mirrored = _by_holder(each for group in copies if len(group) > 1 for each in group)
        answers = self._ask(ops.snapshot_checksums, mirrored)
        checksums: dict[_Held, int] = {}
        for holder, held in mirrored.items():
            if _tasks.is_local(holder):
                found = ops.snapshot_checksums.kernel(self._local, _positions(held))
            else:
                found = holder.download(answers[holder])
            checksums.update(zip(held, found.tolist(), strict=True))
        for group in copies:
            if len(set(map(checksums.get, group))) == 1:
                yield group[0]
                continue
            if group[0].place.part is not None:
                raise InvalidArgumentError(f"cannot save {group[0].place.name!r}: the copies of a shard differ")
            for member, each in enumerate(group):
                yield each._replace(place=Place(_state.replica_name(each.place.name, member)))

    def _ask(self, op: Op, wanted: Mapping[Backend, list[_Held]]) -> dict[Backend, Value]:
        """Runs an op on each worker's snapshot and the positions of these values in it."""
        return {
            holder: holder.execute(op, [self._remote[holder], holder.upload(_positions(held))], ())[0]
            for holder, held in wanted.items()
            if not _tasks.is_local(holder)
        }

    def write(self, files: fs.Files, prefix: str) -> None:
        with Draft(files, prefix) as draft:
            paths = {backend: draft.shard(number) for number, backend in enumerate(self._places)}
            refusals = {
                backend: backend.execute(ops.write_shard, [held], (("path", paths[backend]), ("marker", draft.marker)))
                for backend, held in self._remote.items()
                if self._shared is not False
            }
            entries = {}
            # The client's own shard is written first, while the workers are busy with theirs.
            for backend in sorted(self._places, key=_tasks.is_local, reverse=True):
                if _tasks.is_local(backend):
                    write_file(files, paths[backend], self._local.encoder.chunks())
                    entries[backend] = self._local.encoder.entries
                    continue
                held = self._remote[backend]
                if backend not in refusals or not _tasks.did_it_itself(refusals[backend][0], self._shared):
                    # A refused attempt may have left a file that the client could delete, but not write.
                    delete_all(files, [paths[backend]])
                    write_file(files, paths[backend], _stream(held))
                (listed,) = backend.execute(ops.shard_entries, [held], ())
                entries[backend] = list(map(BundleEntry.FromString, backend.download(listed)))
            draft.commit([zip(places, entries[backend], strict=True) for backend, places in self._places.items()])


def _parts(name: str, leaf: Any) -> list[tuple[Place, list[Value]]]:
    """Each place in the checkpoint that a leaf fills, and all the copies of what goes there."""
    if isinstance(leaf, Operand):
        _require_no_times(name, leaf.dtype)
        value = leaf._handle if isinstance(leaf, Stateful) else leaf._value
        is_one_value = _state.is_on_mesh(value)
        if not isinstance(leaf, Stateful) and (
            leaf.dtype is dtypes.resource or (len(_state.members(name, value)) > 1 and not is_one_value)
        ):
            raise InvalidArgumentError(f"{name!r} is not one value; save a variable, or unpack a parallel tensor")
        return [
            (Place(name, part, leaf.shape if part else (), value.weak), copies[:1] if is_one_value else copies)
            for part, copies in _state.blocks_of(name, value)
        ]
    if isinstance(leaf, _state.Setting):
        leaf = np.array(getattr(leaf.optimizer, leaf.name))
    try:
        array = exact_array(leaf)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"cannot save {name!r}, as it is no variable, tensor or array: {error.message}"
        ) from None
    _require_no_times(name, array.dtype)
    widened = array.dtype != dtypes.to_array(leaf).dtype
    return [(Place(name, widened=widened), [local_device()._backend.upload(array)])]


def _require_no_times(name: str, dtype: dtypes.DType) -> None:
    if dtype in dtypes.TIME:
        raise InvalidArgumentError(
            f"cannot save {name!r}: a checkpoint holds no times, and {name!r} is {dtype}; cast it to int64 with astype"
        )


def _stream(held: Value) -> Iterator[Array]:
    """A worker's shard. The worker encodes the next chunks while the client writes this one."""
    backend = held.backend
    coming = collections.deque[Value]()
    while True:
        while len(coming) < _CHUNKS_AHEAD:
            coming.extend(backend.execute(ops.next_shard_chunk, [held], ()))
        chunk = backend.download(coming.popleft())
        yield chunk
        if len(chunk) < ops.CHUNK_BYTES:
            return
