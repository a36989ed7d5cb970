"""Opening and saving a data file, in the format that its name says."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from eagerly_core import fs
from eagerly_core.dtypes import Array
from eagerly_core.errors import AbortedError, InvalidArgumentError, NotFoundError
from eagerly_core.formats.npy import open_npy, open_npz, write_npy, write_npz
from eagerly_core.formats.safetensors import open_safetensors, write_safetensors
from eagerly_core.formats.selection import listed
from eagerly_core.formats.source import Options, Source, Sources, Table, parsing
from eagerly_core.runtime import Runtime


class _Format(NamedTuple):
    described: str
    open: Callable[[fs.Reader, Options], Sources]
    write: Callable[..., None]
    holds: str  # "one" array, several "keyed" ones, or a "table".
    options: tuple[str, ...] = ()


def _later(module: str, name: str) -> Callable[..., Any]:
    """A function of a module that needs pyarrow, whose import takes time and memory that other formats do without."""
    return lambda *args, **named: getattr(importlib.import_module(f"{__package__}.{module}"), name)(*args, **named)


def _only_array(source: Callable[[fs.Reader, Options], Source]) -> Callable[[fs.Reader, Options], Sources]:
    return lambda reader, options: {"": lambda: source(reader, options)}


_open_parquet = _only_array(_later("parquet", "ParquetTable"))
_open_csv, _write_csv = _only_array(_later("csv_table", "TextMatrix")), _later("csv_table", "write_csv")
_FORMATS = {
    "npy": _Format("an npy", open_npy, write_npy, "one"),
    "npz": _Format("an npz", open_npz, write_npz, "keyed"),
    "safetensors": _Format("a safetensors", open_safetensors, write_safetensors, "keyed"),
    "parquet": _Format("a Parquet", _open_parquet, _later("parquet", "write_parquet"), "table", ("missing",)),
    "csv": _Format("a CSV", _open_csv, functools.partial(_write_csv, delimiter=","), "table", Options._fields),
    "tsv": _Format("a TSV", _open_csv, functools.partial(_write_csv, delimiter="\t"), "table", Options._fields),
}
_EXTENSIONS = {"pq": "parquet", "txt": "csv", "tab": "tsv"}


def _format_of(path: str, given: str | None) -> _Format:
    name = (given or fs.split(path)[1].lower().rpartition(".")[2]).lower()
    found = _FORMATS.get(_EXTENSIONS.get(name, name))
    if found is None:
        problem = f"{given!r} is not a format" if given else f"the extension of {path} does not say its format"
        raise InvalidArgumentError(f"{problem}; pass format= with one of {', '.join(_FORMATS)}")
    return found


@contextlib.contextmanager
def _opened(runtime: Runtime, path: str, request: Mapping[str, Any]) -> Iterator[tuple[fs.Reader, _Format]]:
    with fs.Files(runtime.host.allowed_paths).open(path) as reader:
        reader._before_read = runtime.check_cancelled
        inner = path[:-3] if path.lower().endswith((".csv.gz", ".tsv.gz", ".tab.gz", ".txt.gz")) else path
        found = _format_of(inner, request["format"])
        for name in request["options"].keys() - found.options:
            raise InvalidArgumentError(f"{name}= does not apply to {path}, which is {found.described} file")
        try:
            with parsing(reader.path, found.described):
                yield reader, found
        finally:
            reader.check_unchanged()  # If it did change, that is also the reason for any other error.


@contextlib.contextmanager
def open_arrays(runtime: Runtime, path: str, request: Mapping[str, Any]) -> Iterator[Sources]:
    with _opened(runtime, path, request) as (reader, found):
        yield found.open(reader, Options(**request["options"], dtype=request.get("selection", {}).get("dtype")))


@contextlib.contextmanager
def open_table(runtime: Runtime, path: str, request: Mapping[str, Any], size: int) -> Iterator[Table]:
    """`size` is the one by which the file was shared out."""
    with _opened(runtime, path, request) as (reader, found):
        if found.holds != "table":
            raise InvalidArgumentError(f"{path} is {found.described} file, not a table; open it with eg.io.load")
        if reader.size != size:
            raise AbortedError(f"{path} has changed, or is not the same file on every worker; load it again")
        table = _later("parquet", "ParquetTable") if found is _FORMATS["parquet"] else _later("csv_table", "TextTable")
        yield table(reader, Options(**request["options"]))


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
    files.check(path)
    found = _format_of(path, format)
    if (keys and found.holds == "one") or (names and found.holds != "table"):
        wrong = "a dict of tensors; use .npz or .safetensors" if keys else "names for columns; use .csv or .parquet"
        raise InvalidArgumentError(f"{path} is {found.described} file, which cannot hold {wrong}")
    content = dict(zip(keys or ["arr_0"], arrays, strict=True))
    write = found.write
    if found.holds == "table":
        content = _columns(content if keys else arrays[0], names)
        if "header" in found.options:
            write = functools.partial(write, header=bool(keys or names))
    try:
        writer = files.create(path, atomic=True)
    except NotFoundError:  # Only now, as an object store needs no directories.
        files.make_directories(fs.split(path)[0])
        writer = files.create(path, atomic=True)
    with writer:
        write(writer, content)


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
