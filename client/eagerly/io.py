"""Data files, read and written by the device itself: npy, npz, safetensors, CSV, Parquet and Zarr."""

import codecs
import json
import numbers
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict, Unpack, overload

from eagerly._batches import BatchStream, FileRows
from eagerly._distributed import mesh_files
from eagerly._distributed.mesh.backend import MeshBackend
from eagerly._distributed.parallel import ParallelDevice
from eagerly._distributed.table_shares import load_shares
from eagerly._math.creation import asarray
from eagerly._runtime import dispatch, nests
from eagerly._runtime.backend import Backend
from eagerly._runtime.devices import DeviceLike, as_device
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from eagerly_core.formats.casts import exact_array
from eagerly_core.fs.paths import PathLike, as_text
from eagerly_core.library.system import data_files
from eagerly_core.ops.registry import Op
from eagerly_core.specs import Spec

__all__ = ["Batches", "Info", "glob", "info", "keys", "load", "load_table", "save"]

_Rows: TypeAlias = slice | range | tuple[int | None, int | None] | None
_Columns: TypeAlias = str | int | slice | Sequence[str | int] | None


class _Options(TypedDict, total=False):
    format: str | None
    delimiter: str | None
    decimal: str | None
    header: bool | None
    skip_rows: int | None
    skip_footer: int | None
    encoding: str | None
    missing: float | None


class Info(NamedTuple):
    """An array in a file. `dtype` is None if its columns share none, and `columns` if they have no names."""

    shape: tuple[int, ...]
    dtype: DType | None
    columns: tuple[str, ...] | None


@overload
def load(
    path: PathLike,
    key: str | None = None,
    rows: _Rows = None,
    columns: _Columns = None,
    dtype: Any = None,
    device: DeviceLike | None = None,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def load(
    path: PathLike,
    key: list[str],
    rows: _Rows = None,
    columns: _Columns = None,
    dtype: Any = None,
    device: DeviceLike | None = None,
    **options: Unpack[_Options],
) -> dict[str, Tensor]: ...


def load(
    path: PathLike,
    key: str | list[str] | None = None,
    rows: _Rows = None,
    columns: _Columns = None,
    dtype: Any = None,
    device: DeviceLike | None = None,
    **options: Unpack[_Options],
) -> Tensor | dict[str, Tensor]:
    """An array from a file that the device opens, in about as much memory as the result takes.

    `key` names an array of an npz or safetensors file or a Zarr group; a list of keys gives a dict. `rows` is a
    slice, a range or `(start, stop)`. `columns` are names or positions; a single one gives a vector. The call waits for
    the shape and dtype, but not for the data. On a mesh, each member reads its own piece, and the call waits for that.

    `format` stands in for the extension. `missing` is the number for a table's empty cells. `delimiter`,
    `decimal`, `header`, `skip_rows`, `skip_footer` and `encoding` settle what a CSV file leaves open.

    - `decimal`, "." or ",", is for `1,234` when no other cell shows the decimal mark.
    - `delimiter` ";" reads a single column with decimal commas. With no header, `1,5` is otherwise two columns.
    - `header`, True or False, is for a first row such as `id,2019` or `2019,2020`.
    - `skip_rows` drops lines from the top, such as a title that is as wide as the table.
    - `skip_footer` drops rows from the bottom. For a last row labelled `Total` or the like, pass 1, or 0 to keep it.
    - `encoding` is for any but UTF-8, UTF-16 and UTF-32.

    `missing` also stands for `NA` and the like, and for Parquet's nulls. With it, or with the dtype "string", every row
    and column keeps its place; otherwise a CSV file's empty rows and empty margins are left out. `rows` is clipped as a
    slice is. A column's name that matches none exactly may differ in case.

    The default dtype is float64 for CSV, and for Parquet the one common to its columns; an integer that it would round
    is an error. A float `dtype` may round, but a cast that would change a number in any other way is an error;
    "string" reads text. An unnamed pandas index is left out of a Parquet table. An npz file's checksum is verified when
    a whole array is read.
    """
    wanted = list(key) if isinstance(key, list | tuple) else [key]
    path, request = as_text(path), {**_request(wanted, options), "selection": _selection(rows, columns, dtype)}
    described = _ask(data_files.describe_file, device, path=path, request=json.dumps(request))
    requests = [{**request, "keys": [each]} for each in wanted]
    if isinstance(mesh := _place(device), MeshBackend):
        mesh_files.check_shared(mesh, path)
        tensors = mesh_files.load(mesh, path, requests, described["arrays"])
    else:
        tensors = [
            raw_ops._LoadFile(
                path=path,
                request=json.dumps(each),
                shape=tuple(array["shape"]),
                dtype=dtypes.as_dtype(array["dtype"]),
                device=device,
            )
            for each, array in zip(requests, described["arrays"], strict=True)
        ]
    return dict(zip(key, tensors, strict=True)) if isinstance(key, list | tuple) else tensors[0]


def load_table(
    paths: PathLike | Sequence[PathLike],
    columns: Sequence[str | int] | None = None,
    device: DeviceLike | None = None,
    *,
    dtype: Mapping[str, Any] | None = None,
    **options: Unpack[_Options],
) -> dict[str, Tensor]:
    """The columns of Parquet or CSV files, by name, each with its own dtype. The device reads them, and the call waits.

    `paths` is a file, a folder, a pattern as for `glob`, or a list of those. The rows of all files are joined, in the
    order of the list and then of the files' names, in which `part-2` comes before `part-10`. A folder stands for all
    tables below it, except those whose names start with `_` or `.`. Columns are matched by name. On a mesh, each
    member reads its own share of the rows.

    A CSV column is bools, int64, float64, ISO 8601 times or else strings, whichever holds all its cells. `dtype`
    chooses for some columns, as in `{"zip": "string"}`. A gap is NaN, NaT or "", so integers with gaps become float64,
    unless `missing` gives an integer for them. Times with a zone become UTC. A column with no name gets its position
    as one, such as "0", and is left out if it is empty. The options are those of `load`.
    """
    if SCOPE.get().tracer is not None:
        raise FailedPreconditionError("load_table cannot run inside eg.function; load first, and pass the columns in")
    given: Any = paths if isinstance(paths, list | tuple) else [paths]
    listed = list(map(as_text, given))
    chosen = _columns([columns] if isinstance(columns, str | int) else columns)
    if not listed or chosen == [] or isinstance(chosen, dict):
        raise InvalidArgumentError("load_table needs at least one path, and columns= must list at least one column")
    if not isinstance(dtype, Mapping | None):
        raise InvalidArgumentError(f"dtype= must map names to dtypes, as in {{'zip': 'string'}}, not {dtype!r:.200}")
    named = {name: dtypes.name(dtypes.as_dtype(each)) for name, each in (dtype or {}).items()}
    request = {**_request([], options), "columns": chosen, "dtypes": named}
    backend = _place(device)
    mesh = backend if isinstance(backend, MeshBackend) else None
    if backend.is_composite and mesh is None:
        raise InvalidArgumentError(f"load_table needs a plain device or a mesh, not {backend.device}")
    members = [backend] if mesh is None else [member._backend for member in mesh.members]
    table = _ask(data_files.describe_table, members[0].device, request=json.dumps({**request, "paths": listed}))
    try:
        shares = load_shares(members, table, request)
    except NotFoundError:
        if mesh is not None:
            for path, _ in table["files"]:
                mesh_files.check_shared(mesh, path)
        raise
    return {name: parts[0] if mesh is None else mesh.joined(parts, 0) for name, parts in shares.items()}


class Batches(BatchStream):
    """An endless iterator of shuffled batches, each a dict with the keys of `sources`. On a mesh, they are split.

    A source is a path, a dict of arguments for `load`, or an array or tensor. The device reads about `window_bytes` of
    rows from all over the files and shuffles them, and reads the next such window while those are in use. An epoch is
    `per_epoch` batches, with no row twice. Save `state` in a checkpoint to resume at the same batch, on any device.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        batch_size: int,
        *,
        seed: int = 0,
        device: DeviceLike | None = None,
        window_bytes: int = 128 << 20,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise InvalidArgumentError(f"sources must be a dict such as {{'x': 'images.npy'}}, not {sources!r:.200}")
        backend = _place(device, list(sources.values()))
        if backend.is_composite and not isinstance(backend, MeshBackend):
            raise InvalidArgumentError(f"Batches needs a plain device or a mesh, not {backend.device}")
        opened: dict[str, FileRows | Tensor] = {}
        for name, source in sources.items():
            if isinstance(source, str | os.PathLike | Mapping):
                opened[name] = _file_rows(backend, **source if isinstance(source, Mapping) else {"path": source})
            else:
                opened[name] = asarray(source, device=backend.device)
        super().__init__(opened, batch_size, seed, window_bytes, backend)


def _file_rows(
    backend: Backend, path: Any, key: Any = None, rows: Any = None, columns: Any = None, dtype: Any = None, **rest: Any
) -> FileRows:
    path, request = as_text(path), {**_request([key], rest), "selection": _selection(rows, columns, dtype)}
    (array,) = _ask(data_files.describe_file, backend.device, path=path, request=json.dumps(request))["arrays"]
    if isinstance(backend, MeshBackend):
        mesh_files.check_shared(backend, path)
    return FileRows(path, request, Spec(dtypes.as_dtype(array["dtype"]), tuple(array["shape"])))


def info(path: PathLike, key: str | None = None, device: DeviceLike | None = None, **options: Unpack[_Options]) -> Info:
    """An array's shape, dtype and column names, without loading it. A CSV file is read through, to count its rows."""
    request = json.dumps(_request([key], options))
    (array,) = _ask(data_files.describe_file, device, path=as_text(path), request=request)["arrays"]
    dtype, names = array["dtype"], array["columns"]
    return Info(tuple(array["shape"]), dtype and dtypes.as_dtype(dtype), names and tuple(names))


def keys(path: PathLike, device: DeviceLike | None = None, *, format: str | None = None) -> list[str]:
    """The names of the arrays in an npz or safetensors file, or a Zarr group. Other formats have none."""
    request = json.dumps(_request([], {"format": format}))
    return [key for key in _ask(data_files.describe_file, device, path=as_text(path), request=request)["keys"] if key]


def glob(pattern: PathLike, device: DeviceLike | None = None) -> list[str]:
    """The paths on the device that match, sorted. `*` and `?` match within a name, and `**` any depth."""
    return list(_ask(data_files.glob, device, path=as_text(pattern)))


def save(
    path: PathLike,
    value: Any,
    device: DeviceLike | None = None,
    *,
    columns: Sequence[str] | None = None,
    format: str | None = None,
) -> None:
    """Writes a tensor, or a dict of them, from the device that the op is placed on. It is atomic, and waits.

    In a table, a dict's entries are the columns, and `columns` names those of a matrix. On a mesh, each member writes
    its own piece, so all must see the same folder or bucket.
    """
    named = isinstance(value, Mapping)
    names = list(value) if named else []
    if named and (not value or columns is not None or not all(isinstance(name, str) and name for name in names)):
        raise InvalidArgumentError("a dict to save needs at least one entry, strings for keys, and no columns=")
    if columns is not None and (isinstance(columns, str) or not all(isinstance(name, str) for name in columns)):
        raise InvalidArgumentError(f"columns= must be a list of names, not {columns!r:.200}")
    request = {"format": _request([], {"format": format})["format"], "keys": names, "names": list(columns or ())}
    tensors = [each if _has_tensors(each) else exact_array(each) for each in (value.values() if named else [value])]
    backend = _place(device, tensors)
    if isinstance(backend, MeshBackend) and _saved_in_pieces(backend, as_text(path), tensors, request):
        return
    if _as_parallel(backend):
        raise InvalidArgumentError(f"every member of a parallel device would write {path}; unpack() and save each")
    done = raw_ops._SaveFile(tensors, path=as_text(path), request=json.dumps(request), device=device)
    if SCOPE.get().tracer is None:
        done.numpy()


def _saved_in_pieces(mesh: MeshBackend, path: str, values: Sequence[Any], request: dict[str, Any]) -> bool:
    """False leaves the save to the first member: if nothing is split, or if no piece's place in the file is known."""
    from eagerly_core.formats.data_files import format_name

    if not any(isinstance(x, Operand) and x.size and x.sharding and x.sharding.bounds for x in values):
        return False
    form, tensors = format_name(path, request["format"]), [asarray(x, device=mesh.device) for x in values]
    if form == "npz" or (form == "npy" and tensors[0].dtype == dtypes.string):
        return False
    if SCOPE.get().tracer is not None:
        raise FailedPreconditionError("a split tensor cannot be saved inside eg.function; return it, and save it then")
    mesh_files.save(mesh, path, form, tensors, request)
    return True


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Operand) for leaf in nests.flatten(value))


def _place(device: DeviceLike | None, tensors: Sequence[Any] = ()) -> Backend:
    values = [x._value for x in tensors if isinstance(x, Tensor) or (isinstance(x, Operand) and x.sharding)]
    return dispatch.place(values, None if device is None else as_device(device), SCOPE.get())


def _as_parallel(backend: Backend) -> ParallelDevice | None:
    hooks = getattr(backend, "hooks", None)
    return hooks if isinstance(hooks, ParallelDevice) else None


def _ask(op: Op, device: DeviceLike | None, **attrs: str) -> Any:
    """Runs an op now, even while a function is being traced. Of several members, the first member answers."""
    backend = _place(device)
    while parallel := _as_parallel(backend):
        backend = parallel.members[0]._backend
    if isinstance(backend, MeshBackend):
        backend = backend.members[0]._backend
    (answer,) = backend.execute(op, (), tuple(attrs.items()))
    return json.loads(answer.backend.download(answer).tobytes())


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 0


def _is_encoding(name: Any) -> bool:
    try:
        return bool(codecs.lookup(name)) and isinstance("".encode(name), bytes)
    except (LookupError, TypeError):
        return False


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "format": (lambda value: isinstance(value, str), "a name such as 'csv'"),
    "delimiter": (
        lambda value: isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\r\n\0',
        "one ASCII character",
    ),
    "decimal": (lambda value: value in (".", ","), "'.' or ','"),
    "header": (lambda value: isinstance(value, bool), "True or False"),
    "skip_rows": (_is_count, "a count of lines"),
    "skip_footer": (_is_count, "a count of rows"),
    "encoding": (_is_encoding, "a name such as 'utf-8' or 'cp1252'"),
    "missing": (lambda value: isinstance(value, numbers.Real), "a number"),
}


def _request(wanted: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    if not all(key is None or isinstance(key, str) for key in wanted):
        raise InvalidArgumentError(f"a key is a string, but key= has {list(wanted)!r:.200}")
    given = {}
    for name, value in options.items():
        if name not in _CHECKS:
            raise InvalidArgumentError(f"there is no option {name}=; the options are {', '.join(_CHECKS)}")
        is_valid, valid = _CHECKS[name]
        if value is not None:
            if not is_valid(value):
                raise InvalidArgumentError(f"{name}= must be {valid}, not {value!r:.200}")
            given[name] = value.item() if hasattr(value, "item") else value
    return {"format": given.pop("format", None), "options": given, "keys": wanted}


def _selection(rows: Any, columns: Any, dtype: Any) -> dict[str, Any]:
    named = None if dtype is None else dtypes.name(dtypes.as_dtype(dtype))
    return {"rows": _rows(rows), "columns": _columns(columns), "dtype": named}


def _slice(part: slice | range) -> dict[str, list[int | None]]:
    bounds = [None if bound is None else operator.index(bound) for bound in (part.start, part.stop, part.step)]
    if bounds[2] is not None and bounds[2] < 1:
        raise TypeError
    return {"slice": bounds}


def _rows(rows: Any) -> Any:
    try:
        if isinstance(rows, tuple) and len(rows) == 2:
            rows = slice(*rows)
        return None if rows is None else _slice(rows)
    except (TypeError, AttributeError):
        raise InvalidArgumentError(
            f"rows= must be (start, stop), or a slice or range that goes forward, not {rows!r:.200}"
        ) from None


def _columns(columns: Any) -> Any:
    def one(column: Any) -> str | int:
        if isinstance(column, bool):  # A mask would pass for the positions 0 and 1.
            raise TypeError
        return column if isinstance(column, str) else operator.index(column)

    try:
        if columns is None or isinstance(columns, slice):
            return columns and _slice(columns)
        return one(columns) if isinstance(columns, str | numbers.Integral) else list(map(one, columns))
    except TypeError:
        raise InvalidArgumentError(
            f"columns= must be a name, a position, a list of those, or a slice that goes forward, not {columns!r:.200}"
        ) from None
