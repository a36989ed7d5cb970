"""Ops by which a task reads and writes data files itself. `request` is JSON, as `eagerly.io` writes it.

The formats are imported on first use, so that an idle worker does not pay for them.
"""

import contextlib
import functools
import json
import math
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import AbortedError, InvalidArgumentError, UnimplementedError
from eagerly_core.ops.registry import op
from eagerly_core.parked import Parked
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, Spec

_ON_FILES: dict[str, Any] = {"stateful": True, "differentiable": False}


def _answer(value: Any) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


@op("_Glob", "-> answer: uint8", "path: string", shape=lambda: (None,), **_ON_FILES)
def glob(*, path: str, runtime: Runtime) -> Array:
    from eagerly_core.fs import Files

    return _answer(Files(runtime.host.allowed_paths).glob(path))


@op("_DescribeFile", "-> answer: uint8", "path: string; request: string", shape=lambda: (None,), **_ON_FILES)
def describe_file(*, path: str, request: str, runtime: Runtime) -> Array:
    """The file's keys, and for each of the `keys` asked for what loading it would give."""
    from eagerly_core.formats import data_files, selection

    asked, arrays = json.loads(request), []
    with data_files.open_arrays(runtime, path, asked) as sources:
        for key in asked["keys"]:
            source = data_files.find(path, sources, key)
            found: dict[str, Any] = {"shape": source.shape, "dtype": None, "columns": source.names}
            if "selection" in asked:
                chosen = selection.select(path, source, **asked["selection"])
                found.update(shape=chosen.shape, dtype=dtypes.name(chosen.dtype), any_axis=chosen.box is not None)
            else:
                with contextlib.suppress(InvalidArgumentError, UnimplementedError):
                    found.update(dtype=dtypes.name(source.dtype(None)))
            arrays.append(found)
        return _answer({"keys": list(sources), "arrays": arrays})


@op("_MarkOfFile", "-> mark: int64", "path: string", shape=lambda: (), **_ON_FILES)
def mark_of_file(*, path: str, runtime: Runtime) -> Array:
    from eagerly_core.formats import data_files
    from eagerly_core.fs import Files

    return np.array(data_files.mark_of(Files(runtime.host.allowed_paths), path), np.int64)


def _stated_shape(*, shape: Shape) -> Shape:
    return shape


@op("_LoadFile", "-> tensor: dtype", "path: string; request: string; shape: shape", shape=_stated_shape, **_ON_FILES)
def load_file(*, path: str, request: str, shape: Shape, dtype: DType, runtime: Runtime) -> Array:
    from eagerly_core.formats import data_files, selection

    asked = json.loads(request)
    with data_files.open_arrays(runtime, path, asked) as sources:
        source = data_files.find(path, sources, *asked["keys"])
        chosen = selection.select(path, source, **asked["selection"])
        _check_unchanged(path, Spec(dtype, shape), Spec(chosen.dtype, chosen.shape))
        return selection.read(path, source, chosen, runtime)


def _check_unchanged(path: str, before: Spec, now: Spec) -> None:
    if before != now:
        raise AbortedError(f"{path} has changed: it gave {before}, and now {now}; load it again")


@op("_LoadBlocks", "-> tensor: dtype", "path: string; request: string; shape: shape", shape=_stated_shape, **_ON_FILES)
def load_blocks(*, path: str, request: str, shape: tuple[int, ...], dtype: DType, runtime: Runtime) -> Array | Parked:
    """Several runs of rows, end to end. With `ahead`, later ops go on while they are read."""
    from eagerly_core.formats import data_files, selection

    asked = json.loads(request)

    def read() -> Array:
        runtime.host.reserve(math.prod(shape) * dtype.itemsize)
        out, done = np.empty(shape, dtype), 0
        with data_files.open_arrays(runtime, path, asked) as sources:
            source = data_files.find(path, sources, *asked["keys"])
            whole = selection.select(path, source, **asked["selection"])
            _check_unchanged(path, Spec(dtype, tuple(asked["whole"])), Spec(whole.dtype, whole.shape))
            for start, stop in asked["blocks"]:
                block = selection.select(path, source, **asked["selection"], part=(0, start, stop))
                out[done : done + stop - start] = selection.read(path, source, block, runtime)
                done += stop - start
        return out

    return Parked(read) if asked["ahead"] else read()


@op("_DescribeTable", "-> answer: uint8", "request: string", shape=lambda: (None,), **_ON_FILES)
def describe_table(*, request: str, runtime: Runtime) -> Array:
    from eagerly_core.formats import tables

    return _answer(tables.describe(runtime, json.loads(request)))


def _share_shapes(*, T: tuple[DType, ...]) -> list[Shape]:
    return [(None,)] * (1 + len(T))


@op("_LoadTable", "-> answer: uint8, columns: T", "T: list(type); request: string", shape=_share_shapes, **_ON_FILES)
def load_table(*, T: tuple[DType, ...], request: str, runtime: Runtime) -> list[Array]:
    """One device's share of a table. The answer says what it found."""
    from eagerly_core.formats import tables

    answer, columns = tables.read_share(runtime, json.loads(request))
    if tuple(column.dtype for column in columns) != tuple(T):
        raise InvalidArgumentError("T must have the dtypes that the request implies")
    return [_answer(answer), *columns]


@op(
    "_SaveFile",
    "tensors: T -> done: bool",
    "T: list(type); path: string; request: string",
    shape=lambda tensors: (),
    **_ON_FILES,
)
def save_file(tensors: list[Any], *, path: str, request: str, runtime: Runtime) -> Array:
    from eagerly_core.formats import data_files

    data_files.save(runtime, path, arrays=list(map(np.asarray, tensors)), **json.loads(request))
    return np.array(True)


@op(
    "_SaveTogether",
    "tensors: T -> answer: uint8",
    "T: list(type); path: string; request: string",
    shape=lambda tensors: (None,),
    **_ON_FILES,
)
def save_together(tensors: list[Any], *, path: str, request: str, runtime: Runtime) -> Array:
    """One `step` of a save that several devices make."""
    from eagerly_core.formats.joint import JointFile

    asked = json.loads(request)
    file = JointFile(runtime, path, asked)
    write = functools.partial(file.write, list(map(np.asarray, tensors)))
    steps: dict[str, Any] = {"begin": file.begin, "write": write, "commit": file.commit, "abandon": file.abandon}
    return _answer(steps[asked["step"]](**asked["arguments"]))
