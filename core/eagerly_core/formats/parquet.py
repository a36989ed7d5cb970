"""Parquet tables, by pyarrow. Only the row groups and columns that were asked for are read."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats.casts import cast, cast_decimals
from eagerly_core.formats.source import BLOCK, Cells, Options, Source, Table
from eagerly_core.fs import Reader, Writer
from eagerly_core.runtime import Runtime

_ROW_GROUP_BYTES = 32 << 20
_READ_BUFFER = 64 << 10  # For each column. Without it pyarrow reads a row group's whole column at once.
_WRITTEN_AS: dict[DType, Any] = {
    **{np.dtype(f"M8[{unit}]"): "M8[D]" for unit in "YMW"},
    **{np.dtype(f"M8[{unit}]"): "M8[s]" for unit in "hm"},
    **{np.dtype(f"m8[{unit}]"): "m8[s]" for unit in "WDhm"},
}


class ParquetTable(Source, Table):
    names: tuple[str, ...]

    def __init__(self, reader: Reader, options: Options) -> None:
        self._path, self._size = reader.path, reader.size
        self._missing = options.missing
        self._exact = options.dtype is None
        self._file = pq.ParquetFile(reader, buffer_size=_READ_BUFFER, pre_buffer=False, page_checksum_verification=True)
        schema = self._file.schema_arrow
        # pandas stores an index that has no name as a column. It is no part of the data.
        self._fields = [field for field in schema if not field.name.startswith("__index_level_")]
        self.names = tuple(field.name for field in self._fields)
        self.shape = (self._file.metadata.num_rows, len(self.names))

    def _dtype_of(self, column: int) -> DType:
        field = self._fields[column]
        if (dtype := _dtype_for(field.type)) is None:
            raise InvalidArgumentError(
                f"{self._path}, column {field.name!r} holds {field.type}, which is not a number; "
                "choose others with columns="
            )
        return dtype

    def dtype(self, columns: Sequence[int] | None) -> DType:
        found = {self.names[at]: self._dtype_of(at) for at in (range(len(self.names)) if columns is None else columns)}
        text = [name for name, dtype in found.items() if dtype == dtypes.string]
        if 0 < len(text) < len(found):
            raise InvalidArgumentError(
                f"{self._path}, column {text[0]!r} holds text, which is not a number; choose others with columns="
            )
        times = [name for name, dtype in found.items() if dtype in dtypes.TIME]
        if times and len({dtype.kind for dtype in found.values()}) > 1:
            raise InvalidArgumentError(
                f"{self._path}, column {times[0]!r} holds times, which are not numbers; choose others with columns="
            )
        # A float such as NaN cannot stand for a missing integer.
        filler = [self._missing] if isinstance(self._missing, float) and not text + times else []
        common = np.result_type(*found.values(), *filler) if found else dtypes.float64
        if common == dtypes.float64 and found and not filler and dtypes.FLOAT.isdisjoint(found.values()):
            # NumPy takes float64 for uint64 beside a signed dtype, though that holds neither.
            return dtypes.uint64 if any(self._exceeds_int64(name) for name in found) else dtypes.int64
        return dtypes.as_dtype(common)

    def _exceeds_int64(self, name: str) -> bool:
        """As far as the file's statistics say."""
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        chunks = (group.column(at) for group in groups for at in range(group.num_columns))
        found = (chunk.statistics for chunk in chunks if chunk.path_in_schema == name)
        return any(each is not None and each.has_min_max and each.max >= 2**63 for each in found)

    def blocks(
        self, start: int, stop: int, columns: Sequence[int] | None, dtype: DType, runtime: Runtime
    ) -> Iterator[Array]:
        for batch in self._batches(start, stop, range(len(self.names)) if columns is None else columns):
            yield np.stack([cells.read(dtype, self._exact) for cells in batch], axis=1)

    def share(self, span: range, columns: Sequence[int]) -> Iterator[Sequence[Cells]]:
        start, stop = (self.shape[0] * at // self._size for at in (span.start, span.stop))
        for batch in self._batches(start, stop, columns):
            yield [replace(cells, fills_gaps=True) for cells in batch]

    def stated_kinds(self, columns: Sequence[int]) -> list[list[str]]:
        return [[] if pa.types.is_null(self._fields[at].type) else [dtypes.name(self._dtype_of(at))] for at in columns]

    def _batches(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[Sequence[Cells]]:
        wanted, row = list(dict.fromkeys(self.names[at] for at in columns)), 0
        batch_size = max(1, BLOCK // (8 * len(columns)))
        for group in range(self._file.num_row_groups):
            first, row = row, row + self._file.metadata.row_group(group).num_rows
            if row <= start or first >= stop:
                continue
            for batch in self._file.iter_batches(batch_size, [group], wanted, use_threads=False):
                low, high = max(first, start), min(first + len(batch), stop)
                if low < high:
                    yield [self._cells(batch.slice(low - first, high - low), at, low) for at in columns]
                if (first := first + len(batch)) >= stop:
                    return

    def _cells(self, batch: Any, column: int, first: int) -> Cells:
        def where(index: Sequence[int]) -> str:
            return f"{self._path}, row {first + index[0]}, column {name!r}"

        name = self.names[column]
        return _TypedCells(batch.column(name), where, self._missing, False, self._dtype_of(column))


@dataclass
class _TypedCells(Cells):
    stored: DType

    def infer(self) -> Array | None:
        if pa.types.is_null(self.cells.type):
            return None
        if not self.cells.null_count or self.stored.kind in "OMm":
            return self.read(self.stored, exact=True)
        return self.read(np.result_type(self.stored, np.nan if self.missing is None else self.missing), exact=True)

    def read(self, dtype: DType, exact: bool) -> Array:
        cells = self.cells.dictionary_decode() if pa.types.is_dictionary(self.cells.type) else self.cells
        absent = cells.is_null().to_numpy(zero_copy_only=False)
        filler: Any = "NaT" if dtype in dtypes.TIME else self.missing
        if dtype == dtypes.string:
            filler = b"" if self.fills_gaps else None
        elif filler is None and self.fills_gaps and dtype in dtypes.INEXACT:
            filler = np.nan
        if cells.null_count and filler is None:
            raise InvalidArgumentError(
                f"{self.where([int(absent.argmax())])} has no value; pass missing= with the number that stands for none"
            )
        if cells.null_count == len(cells):
            values = np.empty(0, dtype)
        else:
            cells = cells.cast(pa.large_binary()) if self.stored == dtypes.string else cells
            values = cells.drop_null().to_numpy(zero_copy_only=False)
        convert = cast_decimals if pa.types.is_decimal(cells.type) else cast
        values = convert(values, dtype, lambda index: self.where(np.flatnonzero(~absent)[list(index)].tolist()), exact)
        if not absent.any():
            return values
        is_number = dtype.kind not in "OMm"
        filled = np.full(
            len(cells), cast(np.array(filler), dtype, lambda _: "missing=", exact) if is_number else filler, dtype
        )
        filled[~absent] = values
        return filled


def _dtype_for(kind: Any) -> DType | None:
    kind, types = kind.value_type if pa.types.is_dictionary(kind) else kind, pa.types
    if "string" in str(kind).split("<")[0] or "binary" in str(kind).split("<")[0]:
        return dtypes.string
    if types.is_decimal(kind) or types.is_null(kind):
        return dtypes.float64
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_temporal(kind):
        stored = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        return None if stored.hasobject else dtypes.as_dtype(stored)  # A time of day has no dtype.
    return None


def write_parquet(writer: Writer, columns: Mapping[str, Array]) -> None:
    for name, column in columns.items():
        if column.dtype in dtypes.COMPLEX or column.dtype in (dtypes.bfloat16, "m8[Y]", "m8[M]"):
            raise InvalidArgumentError(f"Parquet has no {column.dtype}, which column {name!r} is; cast it, or use .npz")
    # Parquet counts time in days, or in seconds and less.
    columns = {
        name: column.astype(_WRITTEN_AS.get(column.dtype, column.dtype), copy=False) for name, column in columns.items()
    }
    types = {name: pa.binary() if c.dtype == object else pa.from_numpy_dtype(c.dtype) for name, c in columns.items()}
    schema = pa.schema(types)
    step = max(1, _ROW_GROUP_BYTES // sum(column.itemsize for column in columns.values()))
    with pq.ParquetWriter(writer, schema, write_page_checksum=True) as tables:
        for start in range(0, len(next(iter(columns.values()))), step):
            tables.write_table(pa.table({name: c[start : start + step] for name, c in columns.items()}, schema))


def join_parquet(writer: Writer, readers: Iterable[Reader]) -> None:
    """Files of one schema as one, a row group at a time."""
    with contextlib.ExitStack() as stack:
        tables = None
        for file in map(pq.ParquetFile, readers):
            tables = tables or stack.enter_context(
                pq.ParquetWriter(writer, file.schema_arrow, write_page_checksum=True)
            )
            for group in range(file.num_row_groups):
                tables.write_table(file.read_row_group(group, use_threads=False))
