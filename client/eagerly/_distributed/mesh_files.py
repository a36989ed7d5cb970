"""Loading and saving a data file on a mesh, whose members each read and write their own piece."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.pieces import Pieces
from eagerly._distributed.parallel import take_run
from eagerly._distributed.waiting import outcomes, raise_first
from eagerly._progress import progress
from eagerly._runtime.backend import Device
from eagerly._runtime.composite import Split
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import EagerlyError, FailedPreconditionError, NotFoundError, ResourceExhaustedError
from eagerly_core.library.system import data_files
from eagerly_core.specs import Spec

# A member writes about this much in one op, which sets the pace of the progress bar.
STEP_BYTES = 64 << 20


def _wait_for_all(answers: Sequence[Tensor], done: Callable[[int], None] = lambda _: None) -> list[Any]:
    return outcomes([answer.numpy for answer in answers], done)


def check_shared(mesh: Pieces, path: str) -> None:
    """Raises unless every member has the first one's file at `path`, or a copy of it."""
    marks = [Tensor(each._backend.execute(data_files.mark_of_file, (), (("path", path),))[0]) for each in mesh.members]
    first, *others = results = _wait_for_all(marks)
    for member, mark in zip(mesh.members[1:], others, strict=True):
        is_missing = isinstance(mark, NotFoundError)
        if not isinstance(first, EagerlyError) and (
            is_missing or (not isinstance(mark, EagerlyError) and mark != first)
        ):
            raise FailedPreconditionError(
                f"{member.task} has {'no' if is_missing else 'another'} file at {path}, unlike {mesh.members[0].task}; "
                "the members of a mesh must share that folder, or else use a bucket such as gs:// or s3://"
            )
    raise_first(results)


def load(mesh: Pieces, path: str, requests: Sequence[dict[str, Any]], arrays: Sequence[dict[str, Any]]) -> list[Tensor]:
    """`arrays` are what `_DescribeFile` said of each request. Outside a trace it waits, so as to show its progress."""
    with mesh.unseen():
        loaded = [_load(mesh, path, *pair) for pair in zip(requests, arrays, strict=True)]
        if SCOPE.get().tracer is not None:
            return loaded
        parts = [Tensor(part) for x in loaded for part in mesh.parts(x._value)]
        sizes = [part._spec.nbytes or 0 for part in parts]
        with progress(f"Loading {path}", sum(sizes)) as advance:
            results = _wait_for_all(
                [raw_ops._Arrived([x], device=x.device) for x in parts], lambda at: advance(sizes[at])
            )
    for part, result in zip(parts, results, strict=True):
        if isinstance(result, ResourceExhaustedError):
            raise ResourceExhaustedError(
                f"cannot load {path} on {mesh.size} members: a member's piece must fit in its memory, and this one is "
                f"{part._spec}. Cut it finer with eg.Mesh(..., pieces=N), or use more members. "
                f"{result.message}",
                task=result.task,
            )
    raise_first(results)
    return loaded


def _load(mesh: Pieces, path: str, request: dict[str, Any], array: dict[str, Any]) -> Tensor:
    shape, dtype = tuple(array["shape"]), dtypes.as_dtype(array["dtype"])
    split = splits.automatic(Spec(dtype, shape), mesh.size)
    if split is not None and not array["any_axis"]:
        split = splits.even(0, shape[0], mesh.size)

    def read(rank: int) -> Any:
        part = split and (split.axis, *split.bounds[rank : rank + 2])
        own = splits.with_size(shape, part[0], part[2] - part[1]) if part else shape
        asked = json.dumps({**request, "selection": {**request["selection"], "part": part}})
        return raw_ops._LoadFile(path=path, request=asked, shape=own, dtype=dtype)

    return mesh.joined(mesh.each(read), split and split.axis)


class _Write(NamedTuple):
    """A range of one member's pieces, and where in the file it goes."""

    member: Device
    pieces: Sequence[Tensor]
    axis: int
    run: range
    at: Any

    @property
    def nbytes(self) -> int:
        return sum((x._spec.nbytes or 0) * len(self.run) // (x.shape[self.axis] or 1) for x in self.pieces)


def save(mesh: Pieces, path: str, form: str, tensors: Sequence[Tensor], request: dict[str, Any]) -> None:
    """`form` is the format's name. At least one of the tensors is split."""
    with mesh.unseen():
        split = next(filter(None, map(mesh.split_of, tensors)))
        specs = [(dtypes.name(x.dtype), x.shape) for x in tensors]

        def step(name: str, member: Device, inputs: Sequence[Tensor] = (), **arguments: Any) -> Any:
            asked = json.dumps({**request, "step": name, "arguments": arguments})
            return raw_ops._SaveTogether(list(inputs), path=path, request=asked, device=member)

        begun = step("begin", mesh.members[0], specs=specs, axis=split.axis, writers=mesh.size)
        request = request | json.loads(begun.numpy().tobytes())
        writes: list[_Write] = []
        try:
            rounds = _rounds(mesh, form, tensors, request)
            with progress(f"Saving {path}", sum(x._spec.nbytes or 0 for x in tensors)) as advance:
                for due in rounds:
                    writes += [each._replace(pieces=()) for each in due]
                    answers = [step("write", each.member, _taken(each), at=each.at) for each in due]
                    raise_first(_wait_for_all(answers))
                    advance(sum(each.nbytes for each in due))
                step("commit", mesh.members[0], pieces=[each.at for each in writes]).numpy()
        except BaseException:
            for member in mesh.members:  # Any of them may be the one that died.
                with contextlib.suppress(EagerlyError):
                    step("abandon", member, pieces=[each.at for each in writes]).numpy()
            raise


def _taken(write: _Write) -> list[Tensor]:
    with scoped(devices=(write.member,), device_name=write.member._name):
        return [take_run(x, write.axis, write.run.start, write.run.stop) for x in write.pieces]


def _rounds(mesh: Pieces, form: str, tensors: Sequence[Tensor], request: dict[str, Any]) -> Iterator[list[_Write]]:
    """The writes, with at most one for each member in a round. Pieces are first moved to lie as the file has them."""
    if form == "zarr":
        (x,), axis = tensors, tensors[0].sharding.axis  # type: ignore[union-attr]
        assert axis is not None
        length, chunk = x.shape[axis], request["zarr"]["chunks"][axis]
        bounds = splits.even(axis, math.ceil(length / chunk), mesh.size).bounds
        split = Split(axis, tuple(min(length, bound * chunk) for bound in bounds))
        yield from _in_steps(mesh, [x], split, lambda start: splits.with_size([0] * x.ndim, axis, start), chunk)
    elif "starts" in request:
        for x, first in zip(tensors, request["starts"], strict=True):
            flat, split = mesh.split_along(raw_ops.Reshape(x, (-1,)), 0)
            yield from _in_steps(mesh, [flat], split, lambda at, first=first, x=x: first + at * x.dtype.itemsize)
    else:
        by_rows = (split for split in map(mesh.split_of, tensors) if split and not split.axis)
        yield from _in_steps(mesh, tensors, next(by_rows, splits.even(0, tensors[0].shape[0], mesh.size)), int)


def _in_steps(
    mesh: Pieces, tensors: Sequence[Tensor], split: Split, place: Callable[..., Any], multiple: int = 1
) -> Iterator[list[_Write]]:
    """`place` says where in the file a position along the split axis goes."""
    pieces = mesh.each(lambda _, *own: own, *(mesh.laid_out(x, split) for x in tensors))
    width = sum(x._spec.nbytes or 0 for x in tensors) // (split.bounds[-1] or 1)
    step = max(1, STEP_BYTES // (width * multiple or 1)) * multiple
    for start in range(0, max(map(len, split.runs)), step):
        yield [
            _Write(member, own, split.axis, range(start, min(start + step, len(run))), place(run.start + start))
            for member, own, run in zip(mesh.members, pieces, split.runs, strict=True)
            if start < len(run)
        ]
