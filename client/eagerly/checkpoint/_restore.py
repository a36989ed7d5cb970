"""Restoring. Every value is read and checked before any variable is assigned."""

import collections
import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly._runtime.backend import Backend, Value
from eagerly._runtime.local import local_device
from eagerly._variable import Stateful
from eagerly.checkpoint import _state, _tasks
from eagerly.checkpoint._assigning import assign_all
from eagerly.optim import _Optimizer
from eagerly_core import dtypes, fs
from eagerly_core.checkpoint import slices
from eagerly_core.checkpoint.directory import open_checkpoint
from eagerly_core.checkpoint.reader import OBJECT_SUFFIX, Reader
from eagerly_core.checkpoint.writer import checksum_of
from eagerly_core.dtypes import Array
from eagerly_core.errors import DataLossError, EagerlyError, InvalidArgumentError, NotFoundError
from eagerly_core.library.system import checkpoint_ops as ops
from eagerly_core.ops.attrs import Attrs
from eagerly_core.specs import LARGE, Spec, compatible

# The most that the client holds besides a tensor that it must read whole.
_HELD_BYTES = 32 << 20
_BUFFERS = 3  # One is being read into, one is on the link, and one is being copied by the worker.
_HINTS = 5  # Each takes a search of all the checkpoint's names.


class _Target(NamedTuple):
    """One variable on one task, and what it takes from the checkpoint."""

    name: str
    part: slices.Part | None
    handle: Value


def restore(prefix: fs.PathLike, state: _state.State, *, shared: bool | None = None) -> None:
    """Assigns each variable of a nested dict its value in a checkpoint, which may hold other names too.

    `prefix` is anything that `load` takes. If a name is missing, or a value is damaged or does not fit, the
    error lists all such names and no variable changes. `shared` is as for `save`.

    Missing names raise NotFoundError, another dtype or shape InvalidArgumentError, and a damaged file DataLossError.
    The ending "/.ATTRIBUTES/VARIABLE_VALUE" of `tf.train.Checkpoint`'s names is added where it is needed.

    An optimizer gets the settings that were saved with it, if any were. Names that lead to one variable must have equal
    values. A mirrored variable whose copies differed needs as many members as it had.

    Once the assigning has begun it goes to its end on every worker that lives, and only then raises for Ctrl-C or a
    worker's death. If it cannot, as when a disk fails or Ctrl-C comes three times, the variables are left with no
    values, so that old and new ones are never used together.

    A task that reads over 32 MiB from a disk verifies it first and reads it again as it assigns, so it needs room for
    only one more tensor. With an object store, or through the client, a worker needs room for a second copy of its
    variables. The client reads all of a v1 checkpoint.
    """
    _tasks.check_shared(shared)
    leaves = _state.flatten(state)
    reader = open_checkpoint(fs.Files(None), prefix)
    settings = _read_settings(reader, leaves)
    if settings:
        leaves = _state.flatten(state)  # The settings may have added to an optimizer's state.
    targets = _match(reader, leaves)
    _tasks.check_counts(targets)
    mine = targets.pop(local_device()._backend, [])
    workers_try = shared is not False and reader.fingerprint
    attempts = {backend: _ask(reader, backend, each) for backend, each in targets.items() if workers_try}

    source = _Source(reader)
    keep = _keeps(reader, mine)
    arrays = [source.read(target, keep) for target in mine]
    assignments: dict[Backend, list[Value]] = {}
    for backend, each in targets.items():
        try:
            done = backend in attempts and _tasks.did_it_itself(attempts[backend][0], shared)
        except DataLossError as error:
            # A worker stops at the first damage. The client looks for the rest.
            source.problems[backend.device.task], done = error, False
        values = attempts[backend][1:] if done else source.send(backend, each)
        assignments[backend] = [*(target.handle for target in each), *values]
    if source.problems:
        raise _failure(reader, source.problems)

    _tasks.wait_until_arrived(assignments)

    def assign_here(target: _Target, array: Array | None) -> None:
        _tasks.assign(target.handle, reader.read(target.name, target.part) if array is None else array)

    steps = [functools.partial(assign_here, *pair) for pair in zip(mine, arrays, strict=True)]
    steps += [functools.partial(optimizer._change, values) for optimizer, values in settings.items()]
    assign_all(assignments, steps, [target.handle for each in (mine, *targets.values()) for target in each])


def _read_settings(reader: Reader, leaves: dict[str, Any]) -> dict[_Optimizer, dict[str, Any]]:
    """Each optimizer's saved settings, for which it is then prepared. Older checkpoints have none."""
    saved: dict[_Optimizer, dict[str, Any]] = collections.defaultdict(dict)
    for name, leaf in leaves.items():
        if isinstance(leaf, _state.Setting) and name in reader.tensors:
            value = reader.read(name).tolist()
            if saved[leaf.optimizer].setdefault(leaf.name, value) != value:
                raise InvalidArgumentError(f"one optimizer has two names, and {reader.path} differs at {name!r}")
    return {optimizer: optimizer._prepare_for(values) for optimizer, values in saved.items()}


def _match(reader: Reader, leaves: dict[str, Any]) -> dict[Backend, list[_Target]]:
    targets: dict[Backend, list[_Target]] = collections.defaultdict(list)
    first_targets: dict[object, _Target] = {}
    problems: dict[str, EagerlyError] = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, _state.Setting):
            continue
        try:
            for target, storage in _targets_of(reader, name, leaf, hint=len(problems) < _HINTS):
                _check_tied(reader, first_targets.setdefault(storage, target), target)
                targets[_tasks.holder(target.handle)].append(target)
        except (DataLossError, InvalidArgumentError, NotFoundError) as error:
            problems[name] = error
    if problems:
        raise _failure(reader, problems)
    return targets


def _targets_of(reader: Reader, name: str, leaf: Any, hint: bool) -> Iterator[tuple[_Target, object]]:
    """Each comes with a key that is equal for targets that are one variable."""
    if not isinstance(leaf, Stateful):
        raise InvalidArgumentError(
            f"{name!r} is a {type(leaf).__name__}, but only variables can be restored; read it with load()"
        )
    blocks = _state.blocks_of(name, leaf._handle)
    replica_names = (_state.replica_name(name, member) for member in itertools.count())
    replicas = list(itertools.takewhile(reader.tensors.__contains__, replica_names))
    keys = replicas or [name if name in reader.tensors else name + OBJECT_SUFFIX]
    if keys[0] not in reader.tensors:
        raise NotFoundError(f"{name!r} is missing{reader.hint(name) if hint else ''}")
    if replicas and (_state.is_on_mesh(leaf._handle) or [len(block.copies) for block in blocks] != [len(replicas)]):
        raise InvalidArgumentError(
            f"{name!r} was saved with a different value on each of {len(replicas)} members, so it fits only a "
            f"variable that is mirrored on as many; load() gives the values, as {replicas[0]!r} and so on"
        )
    for key in keys:
        stored = reader.tensors[key]
        narrows = key in reader.widened and leaf.dtype in dtypes.INEXACT and stored.dtype.kind in ("f", leaf.dtype.kind)
        if not (
            stored.is_readable and (narrows or stored.dtype == leaf.dtype) and compatible(stored.shape, leaf.shape)
        ):
            raise InvalidArgumentError(
                f"{key!r} is {stored} in the checkpoint, but the variable is {Spec(leaf.dtype, leaf.shape)}"
            )
    for part, handles in blocks:
        for key, handle in zip(itertools.cycle(keys), handles):
            yield _Target(key, part, handle), (handle.backend.host, leaf.shared_name) if leaf.shared_name else handle


def _check_tied(reader: Reader, first: _Target, second: _Target) -> None:
    if first[:2] != second[:2] and len({checksum_of(reader.read(*each[:2])) for each in (first, second)}) > 1:
        raise InvalidArgumentError(
            f"{first.name!r} and {second.name!r} are one variable, but have different values in the checkpoint; "
            "leave one of them out of the state"
        )


def _failure(reader: Reader, problems: dict[str, EagerlyError]) -> EagerlyError:
    kinds = set(map(type, problems.values()))
    kind = next(each for each in (DataLossError, InvalidArgumentError, NotFoundError) if each in kinds)
    listed = "".join(f"\n  {problem.message}" for problem in problems.values())
    return kind(f"cannot restore from {reader.path}, so no variable was changed:{listed}")


def _keeps(reader: Reader, targets: Sequence[_Target]) -> bool:
    """Whether a task holds what it has checked. Reading local files twice costs less than doubling its memory."""
    specs = [target.handle.spec.held for target in targets]
    return fs.scheme_of(reader.path) != "file" or sum((spec and spec.nbytes) or 0 for spec in specs) <= _HELD_BYTES


def _ask(reader: Reader, backend: Backend, targets: Sequence[_Target]) -> Sequence[Value]:
    """Has a worker try to read its own values. It gives its refusal, and then what it has verified."""
    wanted = json.dumps([[name, part.start, part.stop, part.axis] if part else [name] for name, part, _ in targets])
    attrs = (
        ("prefix", reader.path),
        ("fingerprint", reader.fingerprint),
        ("keep", _keeps(reader, targets)),
    )
    return backend.execute(ops.read_checkpoint, [backend.upload(np.array(wanted.encode(), object))], attrs)


class _Source:
    """Reads in the client. After it has found damage it only looks for more."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.problems: dict[str, EagerlyError] = {}
        # Fresh memory costs more than the link does, so a few buffers go round. Each has a wait for its last reader.
        self._buffers = collections.deque[tuple[Array, list[Callable[[], Array]]]]()

    @contextlib.contextmanager
    def _noting_problems(self, target: _Target) -> Iterator[None]:
        try:
            yield
        except DataLossError as error:
            self.problems[target.name] = error
        except NotFoundError as error:
            self.problems[target.name] = NotFoundError(f"{target.name!r} is in a missing shard: {error.message}")

    def read(self, target: _Target, keep: bool = True) -> Array | None:
        with self._noting_problems(target):
            if keep and not self.problems:
                return self._reader.read(target.name, target.part)
            self._reader.verify(target.name, target.part)
        return None

    def send(self, backend: Backend, targets: Sequence[_Target]) -> list[Value]:
        values, unconfirmed = list[Value](), 0
        for target in targets:
            stored = self._reader.tensors[target.name]
            shape = slices.sizes(slices.box_for(target.part, stored.shape))
            is_large = math.prod(shape) * stored.dtype.itemsize >= LARGE and stored.dtype != dtypes.string
            if is_large and not self.problems:
                with self._noting_problems(target):
                    values += self._stream(backend, target, (("dtype", stored.dtype), ("shape", shape)))
            elif (array := self.read(target)) is not None:
                values.append(backend.upload(array))
                unconfirmed += array.nbytes
                if unconfirmed > _HELD_BYTES // 2:
                    _tasks.wait_until_arrived({backend: values[-1:]})
                    unconfirmed = 0
        for _, waits in self._buffers:
            while waits:
                waits.pop()()
        return values

    def _stream(self, backend: Backend, target: _Target, attrs: Attrs) -> Sequence[Value]:
        """Reads each piece while those before it are on their way, so the client never holds the whole."""
        tensor: Sequence[Value] = ()
        offset = 0
        for piece in self._reader.stream(target.name, target.part, self._spare):
            tensor = tensor or backend.execute(ops.unfilled, [], attrs)  # By now the reader has checked its size.
            inputs = [*tensor, backend.upload(np.array(offset, np.int64)), backend.upload(piece)]
            self._buffers[-1][1].extend(map(backend.download_soon, backend.execute(ops.fill_bytes, inputs, ())))
            offset += len(piece)
        return tensor

    def _spare(self) -> Array:
        if len(self._buffers) < _BUFFERS:
            buffer = np.empty(ops.CHUNK_BYTES, np.uint8)
        else:
            buffer, waits = self._buffers.popleft()
            for wait in waits:
                wait()
        self._buffers.append((buffer, []))
        return buffer
