"""Text tables. Python's csv module splits them, and NumPy converts their numbers."""

import contextlib
import decimal
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats import numerals
from eagerly_core.formats.casts import cast, rounded
from eagerly_core.formats.csv_layout import Layout, batches, find_layout, plain_blocks
from eagerly_core.formats.csv_text import Record
from eagerly_core.formats.source import Options, Source, Sources
from eagerly_core.fs import Reader, Stat, Writer
from eagerly_core.runtime import Runtime

_SIMPLE = {mark: re.compile(rf"[-+0-9eE {mark}]*") for mark in (".", ",", "")}
_BARE_NAME = re.compile(r'[^",;|\t\r\n]+')
_WRITTEN_CELLS = 30_000
_EXACT_INTEGERS = 2**53  # float64 holds all that are smaller.

# Finding a layout reads the whole file, so those of large files are kept.
_layouts: dict[tuple[str, Stat, Options], Layout] = {}
_LAYOUTS_KEPT = 64
_LARGE = 1 << 20


def open_csv(reader: Reader, options: Options) -> Sources:
    return {"": lambda: _Table(reader, options)}


class _Table(Source):
    def __init__(self, reader: Reader, options: Options) -> None:
        self._reader = reader
        self._missing = options.missing
        self._exact = options.dtype is None
        key = (reader.path, reader.stat, options._replace(missing=0 if options.keeps_gaps else None, dtype=None))
        self._layout = _layouts.get(key) or find_layout(reader, options)
        if reader.size > _LARGE and reader.stat.version:
            if len(_layouts) >= _LAYOUTS_KEPT:
                _layouts.clear()
            _layouts[key] = self._layout
        self.shape = (self._layout.rows, len(self._layout.columns))
        self.names = self._layout.names

    def dtype(self, columns: Sequence[int] | None) -> DType:
        if columns is not None and self.names is None and (margin := self._layout.columns[0]):
            raise InvalidArgumentError(
                f"{self._reader.path}: column {margin} is empty, so it is unclear where positions count from; "
                "pass missing= to count it, or load all the columns"
            )
        return dtypes.float64

    def blocks(
        self, start: int, stop: int, columns: Sequence[int] | None, dtype: DType, runtime: Runtime
    ) -> Iterator[Array]:
        chosen = range(self.shape[1]) if columns is None else columns
        if self._layout.is_plain and dtype in dtypes.FLOAT:
            # A number that the dtype cannot hold is met again below, where its row is known.
            with contextlib.suppress(ValueError):
                for block in plain_blocks(self._reader, self._layout, self._layout.marks[0], start, stop):
                    if self._exact and (abs(block[:, chosen]) >= _EXACT_INTEGERS).any():
                        raise ValueError("an integer may have been rounded")
                    yield cast(block[:, chosen], dtype, str)
                    start += len(block)
                return
        for batch in batches(self._reader, self._layout, start, stop):
            self._check_widths(batch)
            yield np.stack([self._column(batch, column, dtype) for column in chosen], axis=1)

    def _check_widths(self, batch: Sequence[Record]) -> None:
        layout = self._layout
        for row, cells, _ in batch:
            if len(cells) != layout.width and (
                len(cells) <= layout.columns[-1] or any(map(str.strip, cells[layout.width :]))
            ):
                raise InvalidArgumentError(
                    f"{self._reader.path}, row {row}, column {min(len(cells), layout.width) + 1}: the row has "
                    f"{len(cells)} cells, but the table has {layout.width}; mend it, leave it out with rows=, "
                    f"skip_rows= or skip_footer=, or pass delimiter= if that is not {layout.delimiter!r}"
                )

    def _column(self, batch: Sequence[Record], column: int, dtype: DType) -> Array:
        at, mark = self._layout.columns[column], self._layout.marks[column]
        cells = [record.cells[at] for record in batch]
        name = f" ({self.names[column]!r:.80})" if self.names else ""

        def where(index: Sequence[int]) -> str:
            return f"{self._reader.path}, row {batch[index[0]].row}, column {at + 1}{name}"

        if dtype == dtypes.string:
            return dtypes.to_array(cells, dtype)
        wide = dtypes.float64 if dtype in dtypes.INEXACT else dtypes.uint64 if dtype.kind == "u" else dtypes.int64
        values = _simple_numbers(cells, mark, wide)
        if values is None or (self._exact and (abs(values) >= _EXACT_INTEGERS).any()):
            values = np.array([self._number(cell, mark, wide, where, row) for row, cell in enumerate(cells)], wide)
        return cast(values, dtype, where)

    def _number(self, cell: str, mark: str, wide: DType, where: Callable[[Sequence[int]], str], row: int) -> float:
        cell = cell.strip()
        text = numerals.plain(cell, mark)
        if text is None and cell.lower() in numerals.MISSING and self._missing is not None:
            text = str(self._missing)
        if text is None:
            raise InvalidArgumentError(f"{where([row])}: {_why_not_a_number(cell)}")
        if wide == dtypes.float64:
            if math.isinf(value := float(text)) and "inf" not in text.lower():
                raise InvalidArgumentError(f"{where([row])}: {cell:.80} is too large for any dtype")
            if self._exact and text.lstrip("+-").isdigit() and int(text) != value:
                raise rounded(where([row]), text, wide)
            return value
        exact, limits = decimal.Decimal(text), np.iinfo(wide)
        if exact.is_finite() and limits.min <= exact <= limits.max and exact == int(exact):
            return int(exact)
        raise InvalidArgumentError(f"{where([row])}: {text:.80} does not fit an integer dtype; pass a float as dtype=")


def _simple_numbers(cells: list[str], mark: str, wide: DType) -> Array | None:
    """The cells' values at once, if all are digits with at most this decimal mark."""
    if not _SIMPLE[mark[:1]].fullmatch("".join(cells)):
        return None
    try:
        values = np.array([cell.replace(",", ".") for cell in cells] if mark == "," else cells, wide)
    except (ValueError, OverflowError):
        return None
    return values if np.isfinite(values).all() else None


def _why_not_a_number(cell: str) -> str:
    if cell.lower() in numerals.MISSING:
        return f"{cell!r} holds no number; pass missing= with the one that stands for none, such as float('nan')"
    if numerals.is_number(cell):
        return f"the value of {cell!r:.80} depends on the decimal mark; pass the right one: decimal='.' or decimal=','"
    return (
        f"{cell!r:.80} is not a number; choose other columns with columns=, leave the row out with rows= or "
        "skip_rows=, or pass dtype='string'"
    )


def write_csv(writer: Writer, columns: Mapping[str, Array], *, header: bool, delimiter: str) -> None:
    if header:
        names = [name if _BARE_NAME.fullmatch(name) else _quoted(name) for name in columns]
        writer.write(f"{delimiter.join(names)}\n".encode())
    step = max(1, _WRITTEN_CELLS // len(columns))
    for start in range(0, max(1, len(next(iter(columns.values())))), step):
        rows = zip(*(_spelled(column[start : start + step]) for column in columns.values()), strict=True)
        writer.write("".join(f"{delimiter.join(row)}\n" for row in rows).encode())


def _quoted(text: str) -> str:
    """Python's writer leaves text bare that would not read back, such as a lone \\r or a leading space."""
    return '"' + text.replace('"', '""') + '"'


def _spelled(values: Array) -> list[str]:
    """The shortest text that reads back as the same values."""
    if values.dtype in dtypes.COMPLEX:
        raise InvalidArgumentError("a text table cannot hold complex numbers; save them as .npy")
    if values.dtype == dtypes.string:
        return [_quoted(value.decode()) for value in values]
    spelled_as = {dtypes.bool_: dtypes.uint8, dtypes.bfloat16: dtypes.float32}.get(values.dtype, values.dtype)
    return list(values.astype(spelled_as).astype(str).tolist())
