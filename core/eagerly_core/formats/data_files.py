"""Opening and saving a data file, in the format that its name says."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from eagerly_core import extras, fs
from eagerly_core.dtypes import Array
from eagerly_core.errors import AbortedError, InvalidArgumentError, NotFoundError
from eagerly_core.formats.npy import open_npy, open_npz, write_npy, write_npz
from eagerly_core.formats.safetensors import open_safetensors, write_safetensors
from eagerly_core.formats.selection import listed
from eagerly_core.formats.source import Options, Source, Sources, Table, later, parsing
from eagerly_core.runtime import Runtime

_MARKED_BYTES = 1 << 16


class _Format(NamedTuple):
    described: str
    open: Callable[[fs.Reader, Options], Sources]
    write: Callable[..., None]
    holds: str  # "one" array, several "keyed" ones, or a "table".
    options: tuple[str, ...] = ()


def zarr_function(name: str) -> Callable[..., Any]:
    extras.require("zarr.abc.store", "Zarr arrays", extra="zarr")
    return later("zarr_arrays", name)


def _only_array(source: Callable[[fs.Reader, Options], Source]) -> Callable[[fs.Reader, Options], Sources]:
    return lambda reader, options: {"": lambda: source(reader, options)}


_open_parquet = _only_array(later("parquet", "ParquetTable"))
_open_csv, _write_csv = _only_array(later("csv_table", "TextMatrix")), later("csv_table", "write_csv")
_FORMATS = {
    "npy": _Format("an npy", open_npy, write_npy, "one"),
    "npz": _Format("an npz", open_npz, write_npz, "keyed"),
    "safetensors": _Format("a safetensors", open_safetensors, write_safetensors, "keyed"),
    "parquet": _Format("a Parquet", _open_parquet, later("parquet", "write_parquet"), "table", ("missing",)),
    "csv": _Format("a CSV", _open_csv, functools.partial(_write_csv, delimiter=","), "table", Options._fields),
    "tsv": _Format("a TSV", _open_csv, functools.partial(_write_csv, delimiter="\t"), "table", Options._fields),
}
_NAMES = (*_FORMATS, "zarr")  # A Zarr array is a folder, so it is opened and written in its own way.
_EXTENSIONS = {"pq": "parquet", "txt": "csv", "tab": "tsv"}


def format_name(path: str, given: str | None) -> str:
    name = (given or fs.split(path.rstrip("/"))[1].lower().rpartition(".")[2]).lower()
    name = _EXTENSIONS.get(name, name)
    if name not in _NAMES:
        problem = f"{given!r} is not a format" if given else f"the extension of {path} does not say its format"
        raise InvalidArgumentError(f"{problem}; pass format= with one of {', '.join(_NAMES)}")
    return name


def _is_zarr(path: str, given: str | None) -> bool:
    return given.lower() == "zarr" if given else path.lower().rstrip("/").endswith(".zarr")


@contextlib.contextmanager
def _opened(runtime: Runtime, path: str, request: Mapping[str, Any]) -> Iterator[tuple[fs.Reader, _Format]]:
    with fs.Files(runtime.host.allowed_paths).open(path) as reader:
        reader._before_read = runtime.check_cancelled
        inner = path[:-3] if path.lower().endswith((".csv.gz", ".tsv.gz", ".tab.gz", ".txt.gz")) else path
        found = _FORMATS[format_name(inner, request["format"])]
        for name in request["options"].keys() - found.options:
            raise InvalidArgumentError(f"{name}= does not apply to {path}, which is {found.described} file")
        try:
            with parsing(reader.path, found.described):
                yield reader, found
        finally:
            reader.check_unchanged()  # If it did change, that is also the reason for any other error.


@contextlib.contextmanager
def open_arrays(runtime: Runtime, path: str, request: Mapping[str, Any]) -> Iterator[Sources]:
    if _is_zarr(path, request["format"]):
        for name in request["options"]:
            raise InvalidArgumentError(f"{name}= does not apply to {path}, which is Zarr")
        with zarr_function("open_zarr")(fs.Files(runtime.host.allowed_paths), path) as sources:
            yield sources
        return
    with _opened(runtime, path, request) as (reader, found):
        yield found.open(reader, Options(**request["options"], dtype=request.get("selection", {}).get("dtype")))


@contextlib.contextmanager
def open_table(runtime: Runtime, path: str, request: Mapping[str, Any], size: int) -> Iterator[Table]:
    """`size` is the one by which the file was shared out."""
    if _is_zarr(path, request["format"]):
        raise InvalidArgumentError(f"{path} is Zarr, not a table; open it with eg.io.load")
    with _opened(runtime, path, request) as (reader, found):
        if found.holds != "table":
            raise InvalidArgumentError(f"{path} is {found.described} file, not a table; open it with eg.io.load")
        if reader.size != size:
            raise AbortedError(f"{path} has changed, or is not the same file on every worker; load it again")
        table = later("parquet", "ParquetTable") if found is _FORMATS["parquet"] else later("csv_table", "TextTable")
        yield table(reader, Options(**request["options"]))


def mark_of(files: fs.Files, path: str) -> int:
    """A number that is the same for copies of a file, and seldom for others. It covers the size and both ends."""
    if files.is_directory(path):  # A Zarr folder is known by its metadata.
        paths = [fs.join(path, name) for name in ("zarr.json", ".zarray", ".zgroup")]
        return sum(mark_of(files, each) for each in paths if files.peek(each))
    with files.open(path) as reader:
        size = min(reader.size, _MARKED_BYTES)
        return zlib.crc32(reader.read_at(0, size) + reader.read_at(reader.size - size, size), reader.size % 2**32)


def find(path: str, sources: Sources, key: str | None) -> Source:
    """With no key, the only array."""
    keys = list(sources)
    if key is None and len(keys) != 1:
        raise InvalidArgumentError(f"{path} holds {len(keys)} arrays; pass key= with one of {listed(keys) or 'them'}")
    if key is not None and key not in sources:
        has = "one array, with no key" if keys == [""] else listed(keys) or "no arrays"
        raise NotFoundError(f"{path} has no key {key!r}; it has {has}")
    return sources[keys[0] if key is None else key]()


def save(
    runtime: Runtime, path: str, format: str | None, arrays: Sequence[Array], keys: Sequence[str], names: Sequence[str]
) -> None:
    """`keys` has one for each array, or none for a single one, whose columns may then have `names`."""
    files = fs.Files(runtime.host.allowed_paths)
    normal, name = files.check(path), format_name(path, format)
    content = content_of(path, name, arrays, keys, names)
    if name == "zarr":
        zarr_function("save")(files, normal, arrays[0], runtime)
        return
    with create(files, path) as writer:
        write(name, writer, content, header=bool(keys or names))


def content_of(
    path: str, format: str, arrays: Sequence[Array], keys: Sequence[str], names: Sequence[str]
) -> dict[str, Array]:
    """The arrays by key, or for a table its columns by name."""
    if format == "zarr":
        if keys or names:
            raise InvalidArgumentError(f"{path} is Zarr, which is saved one array at a time and with no columns=")
        return {"": arrays[0]}
    found = _FORMATS[format]
    if (keys and found.holds == "one") or (names and found.holds != "table"):
        wrong = "a dict of tensors; use .npz or .safetensors" if keys else "names for columns; use .csv or .parquet"
        raise InvalidArgumentError(f"{path} is {found.described} file, which cannot hold {wrong}")
    content = dict(zip(keys or ["arr_0"], arrays, strict=True))
    return _columns(content if keys else arrays[0], names) if found.holds == "table" else content


def write(format: str, writer: fs.Writer, content: Mapping[str, Array], header: bool) -> None:
    """`header` is for a text table."""
    found = _FORMATS[format]
    found.write(writer, content, **({"header": header} if "header" in found.options else {}))


def create(files: fs.Files, path: str) -> fs.Writer:
    try:
        return files.create(path, atomic=True)
    except NotFoundError:  # Only now, as an object store needs no directories.
        files.make_directories(fs.split(path)[0])
        return files.create(path, atomic=True)


def _columns(table: Array | dict[str, Array], names: Sequence[str]) -> dict[str, Array]:
    if isinstance(table, dict):
        shapes = {column.shape for column in table.values()}
        if len(shapes) > 1 or len(min(shapes)) != 1:
            raise InvalidArgumentError(
                f"a table's columns must be vectors of one length, not of shapes {sorted(shapes)}"
            )
        return table
    if table.ndim not in (1, 2) or table.shape[1:] == (0,):
        raise InvalidArgumentError(f"a table is a vector or a matrix with columns, not of shape {list(table.shape)}")
    columns = list(table.T) if table.ndim == 2 else [table]
    if names and not len(names) == len(set(names)) == len(columns):
        raise InvalidArgumentError(f"columns= must be {len(columns)} different names, not {listed(names)}")
    return dict(zip(names or map(str, range(len(columns))), columns, strict=True))
