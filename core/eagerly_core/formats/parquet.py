"""Parquet tables, by pyarrow. Only the row groups and columns that were asked for are read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.extras import require
from eagerly_core.formats.casts import cast, cast_decimals
from eagerly_core.formats.source import BLOCK, Options, Source, Sources
from eagerly_core.fs import Reader, Writer
from eagerly_core.runtime import Runtime

_ROW_GROUP_BYTES = 32 << 20
_READ_BUFFER = 64 << 10  # For each column. Without it pyarrow reads a row group's whole column at once.


def _arrow(module: str = "pyarrow") -> Any:
    return require(module, "Parquet files", extra="io")


def open_parquet(reader: Reader, options: Options) -> Sources:
    return {"": lambda: _Table(reader, options)}


class _Table(Source):
    names: tuple[str, ...]

    def __init__(self, reader: Reader, options: Options) -> None:
        self._path = reader.path
        self._missing = options.missing
        self._exact = options.dtype is None
        self._file = _arrow("pyarrow.parquet").ParquetFile(
            reader, buffer_size=_READ_BUFFER, pre_buffer=False, page_checksum_verification=True
        )
        schema = self._file.schema_arrow
        # pandas stores an index that has no name as a column. It is no part of the data.
        self._fields = [field for field in schema if not field.name.startswith("__index_level_")]
        self.names = tuple(field.name for field in self._fields)
        self.shape = (self._file.metadata.num_rows, len(self.names))

    def _dtype_of(self, column: int) -> DType:
        field, types = self._fields[column], _arrow().types
        kind = field.type.value_type if types.is_dictionary(field.type) else field.type
        if "string" in str(kind).split("<")[0] or "binary" in str(kind).split("<")[0]:
            return dtypes.string
        if types.is_decimal(kind) or types.is_null(kind):
            return dtypes.float64
        if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
            raise InvalidArgumentError(
                f"{self._path}, column {field.name!r} holds {kind}, which is not a number; choose others with columns="
            )
        return dtypes.as_dtype(kind.to_pandas_dtype())

    def dtype(self, columns: Sequence[int] | None) -> DType:
        found = {self.names[at]: self._dtype_of(at) for at in (range(len(self.names)) if columns is None else columns)}
        text = [name for name, dtype in found.items() if dtype == dtypes.string]
        if 0 < len(text) < len(found):
            raise InvalidArgumentError(
                f"{self._path}, column {text[0]!r} holds text, which is not a number; choose others with columns="
            )
        # A float such as NaN cannot stand for a missing integer.
        filler = [self._missing] if isinstance(self._missing, float) and not text else []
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
        names = self.names if columns is None else [self.names[column] for column in columns]
        wanted, row = list(dict.fromkeys(names)), 0
        batch_size = max(1, BLOCK // (8 * len(names)))
        for group in range(self._file.num_row_groups):
            first, row = row, row + self._file.metadata.row_group(group).num_rows
            if row <= start:
                continue
            for batch in self._file.iter_batches(batch_size, [group], wanted, use_threads=False):
                if first >= stop:
                    return
                low, high = max(first, start), min(first + len(batch), stop)
                if low < high:
                    part = batch.slice(low - first, high - low)
                    yield np.stack([self._values(part.column(name), name, low, dtype) for name in names], axis=1)
                first += len(batch)
            if row >= stop:
                return

    def _values(self, column: Any, name: str, first: int, dtype: DType) -> Array:
        def where(index: Sequence[int]) -> str:
            return f"{self._path}, row {first + index[0]}, column {name!r}"

        absent = column.is_null().to_numpy(zero_copy_only=False)
        if absent.any() and (self._missing is None or dtype == dtypes.string):
            raise InvalidArgumentError(
                f"{where([int(absent.argmax())])} has no value; pass missing= with the number that stands for none"
            )
        values = column.drop_null().to_numpy(zero_copy_only=False)
        present = np.flatnonzero(~absent)
        convert = cast
        if values.dtype == object and self._dtype_of(self.names.index(name)) == dtypes.string:
            values = dtypes.to_array(values, dtypes.string)
        elif values.dtype == object:
            convert = cast_decimals  # type: ignore[assignment]
        values = convert(values, dtype, lambda index: where(present[list(index)].tolist()), self._exact)
        if not absent.any():
            return values
        filled = np.full(len(column), cast(np.array(self._missing), dtype, lambda _: "missing=", self._exact))
        filled[present] = values
        return filled


def write_parquet(writer: Writer, columns: Mapping[str, Array]) -> None:
    arrow = _arrow()
    for name, column in columns.items():
        if column.dtype in dtypes.COMPLEX or column.dtype == dtypes.bfloat16:
            raise InvalidArgumentError(f"Parquet has no {column.dtype}, which column {name!r} is; cast it, or use .npz")
    types = {
        name: arrow.binary() if c.dtype == object else arrow.from_numpy_dtype(c.dtype) for name, c in columns.items()
    }
    schema = arrow.schema(types)
    step = max(1, _ROW_GROUP_BYTES // sum(column.itemsize for column in columns.values()))
    with _arrow("pyarrow.parquet").ParquetWriter(writer, schema, write_page_checksum=True) as tables:
        for start in range(0, len(next(iter(columns.values()))), step):
            tables.write_table(arrow.table({name: c[start : start + step] for name, c in columns.items()}, schema))
