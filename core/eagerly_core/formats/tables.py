"""Several Parquet or CSV files as one table, of which each device reads a share.

A share is a range of the files' bytes. A column's dtype is known only when all its cells have been seen, so a reader
notes the kinds that it meets, and gives up its values if they need another dtype than the one that was assumed.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes, fs
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError, NotFoundError
from eagerly_core.formats import data_files
from eagerly_core.formats.casts import cast
from eagerly_core.formats.selection import listed, position
from eagerly_core.formats.source import Cells, Table
from eagerly_core.runtime import Runtime

GAP = "gap"  # The kind of cells that have no value. Every other kind is the name of a dtype.
_TABLE_NAME = re.compile(r".*\.(parquet|pq|(csv|tsv|tab)(\.gz)?)", re.IGNORECASE)


def _common_dtype(kinds: Collection[str], missing: float | None) -> DType:
    """The dtype for a column with cells of these kinds. What has nothing else in common is text."""
    found = {dtypes.as_dtype(kind) for kind in kinds if kind != GAP} or {dtypes.float64}
    bools_with_gaps = {dtypes.bool_, dtypes.float64}
    if not any(found <= family for family in (dtypes.REAL, dtypes.DATETIME, dtypes.TIMEDELTA, bools_with_gaps)):
        return dtypes.string
    common = dtypes.as_dtype(np.result_type(*found))
    if found <= dtypes.INTEGER and common == dtypes.float64:
        common = dtypes.uint64
    holds_gaps = common.kind in "fMm" or (common.kind != "b" and isinstance(missing, int))
    return common if holds_gaps or GAP not in kinds else dtypes.float64


def dtypes_for(request: Mapping[str, Any]) -> tuple[DType, ...]:
    return tuple(_Column(name, kinds, request).dtype for name, kinds in request["kinds"].items())


def _in_order(path: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split("([0-9]+)", path))]


def _expand(files: fs.Files, path: str, format: str | None) -> list[str]:
    if files.is_directory(path):
        # Spark and others keep their notes beside the data, in names such as _SUCCESS.
        inside = files.glob(fs.join(path, "**"))
        found = [each for each in inside if "/_" not in each[len(path.rstrip("/")) :]]
        found = [each for each in found if format or _TABLE_NAME.fullmatch(each)]
    else:
        found = files.glob(path) if re.search("[*?]", path) else [path]
    if not (found := [each for each in found if not files.is_directory(each)]):
        raise NotFoundError(f"no Parquet or CSV file is at {path}; for other extensions, pass format=")
    return sorted(found, key=_in_order)


def _names(table: Table) -> list[str]:
    return [name or str(at) for at, name in enumerate(table.names)]


def describe(runtime: Runtime, request: Mapping[str, Any]) -> dict[str, Any]:
    """The files with their sizes, and from the top of the first the columns with the kinds of their cells."""
    files = fs.Files(runtime.host.allowed_paths)
    found = [each for path in request["paths"] for each in _expand(files, path, request["format"])]
    sizes = [files.stat(path).size for path in found]
    with data_files.open_table(runtime, found[0], request, sizes[0]) as table:
        names = _names(table)
        wanted = names if request["columns"] is None else request["columns"]
        places = [position(found[0], names, len(names), each) for each in wanted]
        keys = [each if isinstance(each, str) else names[at] for each, at in zip(wanted, places, strict=True)]
        for name in request["dtypes"].keys() - keys:
            raise NotFoundError(f"dtype= names {name!r}, which is not among the columns {listed(keys)}")
        stated = zip(keys, table.stated_kinds(places), strict=True)
        columns = [_Column(key, kinds, request) for key, kinds in stated]
        for batch in table.share(range(sizes[0]), places):
            for column, cells in zip(columns, batch, strict=True):
                column.add(cells)
            break
    return {
        "files": list(zip(found, sizes, strict=True)),
        "kinds": {column.name: sorted(column.kinds) for column in columns},
        "unnamed": [key for key, at in zip(keys, places, strict=True) if not table.names[at]],
    }


class _Column:
    def __init__(self, name: str, kinds: Sequence[str], request: Mapping[str, Any]) -> None:
        self.name, self.kinds = name, set(kinds)
        self._chosen, self._missing = request["dtypes"].get(name), request["options"].get("missing")
        self.dtype = self._needed = dtypes.as_dtype(self._chosen or _common_dtype(kinds, self._missing))
        self.values = np.empty(0, self.dtype)
        self.fits = True  # Whether `dtype` holds all the cells so far.

    def add(self, cells: Cells) -> None:
        if self._chosen or self._needed == dtypes.string:
            self._append(cells.read(self._needed, exact=False))
            return
        values = cells.infer()
        if (kind := GAP if values is None else dtypes.name(values.dtype)) not in self.kinds:
            self.kinds.add(kind)
            self._needed = _common_dtype(self.kinds, self._missing)
            self.fits = self.fits and self._needed == self.dtype
        if self.fits:
            self._append(
                cells.read(self.dtype, exact=True)
                if values is None
                else cast(values, self.dtype, cells.where, exact=True)
            )

    def _append(self, values: Array) -> None:
        """Grows the column in place. Joining pieces at the end would take twice the memory."""
        if self.fits:
            self.values.resize(len(self.values) + len(values), refcheck=False)
            self.values[len(self.values) - len(values) :] = values


def read_share(runtime: Runtime, request: Mapping[str, Any]) -> tuple[dict[str, Any], list[Array]]:
    """What was found, and the columns. They are of use only if every one fits the dtype that was assumed."""
    columns = [_Column(name, kinds, request) for name, kinds in request["kinds"].items()]
    row_bytes = sum(column.dtype.itemsize + 48 * column.dtype.hasobject for column in columns)
    for path, start, stop, size in request["spans"]:
        with data_files.open_table(runtime, path, request, size) as table:
            names = _names(table)
            places = [position(path, names, len(names), column.name) for column in columns]
            extra = [name for at, name in enumerate(table.names) if name and at not in places]
            if extra and request["columns"] is None:
                raise InvalidArgumentError(f"{path} has {listed(extra)}, unlike the first file; choose with columns=")
            for batch in table.share(range(start, stop), places):
                runtime.host.reserve(len(batch[0]) * row_bytes)
                for column, cells in zip(columns, batch, strict=True):
                    column.add(cells)
    found = {"kinds": [sorted(column.kinds) for column in columns], "fits": all(column.fits for column in columns)}
    return {**found, "rows": len(columns[0].values)}, [column.values for column in columns]
