"""Text tables, read through once to count their rows, or in shares that need no count."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats import csv_text
from eagerly_core.formats.csv_cells import TextCells, decimal_mark
from eagerly_core.formats.csv_layout import find_layout
from eagerly_core.formats.csv_text import Block, Record, quoted
from eagerly_core.formats.source import Cells, Options, Source, Table
from eagerly_core.fs import Reader, Stat, Writer
from eagerly_core.runtime import Runtime

_TOTAL = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt):?", re.IGNORECASE)
_BARE_NAME = re.compile(r'[^",;|\t\r\n]+')
_WRITTEN_CELLS = 30_000
_AHEAD = 2

# Counting rows reads the whole file, so the results for large files are kept.
_surveys: dict[tuple[str, Stat, Options], tuple[int, range]] = {}
_SURVEYS_KEPT = 64


class _Batch(NamedTuple):
    """Some of the rows of a block of text. A row of another width than the table's ends in nulls."""

    block: Block
    columns: list[Any]
    rows: range

    def column(self, at: int) -> Any:
        return self.columns[at][self.rows.start : self.rows.stop]


class TextTable(Table):
    def __init__(self, reader: Reader, options: Options) -> None:
        self._reader, self._options = reader, options
        self._layout = layout = find_layout(reader, options)
        self.names = layout.names or ("",) * layout.width

    def share(self, span: range, columns: Sequence[int]) -> Iterator[Sequence[Cells]]:
        reader, layout = self._reader, self._layout
        # Only where a byte of 10 always ends a line, and a row means the same wherever it stands.
        can_cut = layout.top_bytes is not None and layout.width > 1 and not self._options.skip_footer
        start, stop = (self._cut(at) if can_cut else at and reader.size for at in (span.start, span.stop))
        last = max((at for at, name in enumerate(self.names) if name), default=layout.width - 1)
        for batch in self.batches(columns, range(start, stop)) if start < stop else ():
            self.check_widths(batch, max(last, *columns))
            yield self.cells(batch, columns, fills_gaps=True)

    def _cut(self, offset: int) -> int:
        """Where the next line starts. The title and the header stay with the start of the file."""
        reader, offset = self._reader, offset and max(offset, self._layout.top_bytes or 0)
        while 0 < offset < reader.size:
            piece = reader.read_at(offset, min(1 << 16, reader.size - offset))
            if b"\n" in piece:
                return offset + piece.index(b"\n") + 1
            offset += len(piece)
        return min(offset, reader.size)

    def batches(self, typed: Sequence[int] = (), span: range | None = None) -> Iterator[_Batch]:
        """The rows of data, without the footer. `typed` is as for `full_columns`."""
        footer, held = self._options.skip_footer, list[_Batch]()
        for batch in self._split_ahead(frozenset(typed), span):
            held += [batch] * bool(batch.rows)
            while sum(len(batch.rows) for batch in held[1:]) > (footer or 0):
                yield held.pop(0)
        left = sum(len(batch.rows) for batch in held) - (footer or 0)
        if footer is None and held:
            self._check_not_a_total(held[-1])
        for batch in held:
            if left > 0:
                yield batch._replace(rows=batch.rows[:left])
            left -= len(batch.rows)

    def _blocks(self, span: range | None = None) -> Iterator[Block]:
        layout, span = self._layout, span or range(self._reader.size)
        skipped = 0 if span.start else layout.skipped
        size = csv_text.BLOCK * min(1 + layout.width // 128, 8)  # Each column of a block has a fixed cost.
        with csv_text.decoded(self._reader, self._options.encoding, span) as text:
            yield from csv_text.blocks(text, layout.delimiter, skipped, size, is_cut=span.stop < self._reader.size)

    def _split_ahead(self, typed: Collection[int], span: range | None) -> Iterator[_Batch]:
        """Other threads split the next blocks while the caller converts one."""
        with ThreadPoolExecutor(_AHEAD, "eagerly-csv") as pool:
            coming = []
            for block in self._blocks(span):
                coming.append(pool.submit(self._split, block, typed, self._mark if typed else ""))
                if len(coming) > _AHEAD:
                    yield coming.pop(0).result()
            yield from (each.result() for each in coming)

    def _split(self, block: Block, typed: Collection[int] = (), mark: str = "") -> _Batch:
        width = self._layout.width
        if (columns := csv_text.full_columns(block, self._layout.delimiter, width, typed, mark)) is None:
            rows = [self._fitted(record.cells) for record in self._records(block)]
            columns = [pa.array([row[at] for row in rows], pa.string()) for at in range(width)]
        return _Batch(block, columns, range(len(columns[0])))

    def _records(self, block: Block) -> Iterator[Record]:
        """Leaves out comments, and the empty records that are not rows of missing values."""
        width, keeps_gaps, blanks = self._layout.width, self._options.keeps_gaps, list[Record]()
        for record in csv_text.records(self._reader.path, block, self._layout.delimiter):
            count = len(record.cells)
            if not record.is_empty:
                is_row = count >= width or not record.cells[0].startswith("# ")
            elif width == 1 == count:
                is_row = record.starts_with_quote  # pandas writes `""` for a row of one missing value.
            else:
                is_row = keeps_gaps and count >= width
            if is_row:
                yield from (*blanks, record)
                blanks.clear()
            elif keeps_gaps and width == 1 and not count:  # An empty cell, unless the file ends here.
                blanks.append(record._replace(cells=[""]))

    def _fitted(self, cells: list[str]) -> list[str | None]:
        width = self._layout.width
        return [*([] if any(map(str.strip, cells[width:])) else cells), *[None] * width][:width]

    def _record(self, batch: _Batch, row: int) -> Record:
        return next(itertools.islice(self._records(batch.block), batch.rows[row], None))

    def _check_not_a_total(self, batch: _Batch) -> None:
        cells = [
            (column[-1].as_py() or "").strip() if csv_text.is_text(column) else "0" * column[-1].is_valid
            for column in batch.columns
        ]
        column, label = next(((at, cell) for at, cell in enumerate(cells) if cell), (0, ""))
        if _TOTAL.fullmatch(label):
            raise InvalidArgumentError(
                f"{self._reader.path}, row {self._record(batch, -1).row}, column {column + 1}: {label!r} may start a "
                "row of totals; pass skip_footer=1 to leave it out, or skip_footer=0 if it is data"
            )

    def check_widths(self, batch: _Batch, last: int) -> None:
        if csv_text.is_text(cells := batch.column(last)) and cells.null_count:
            row, found, _ = self._record(batch, pc.index(cells.is_null(), True).as_py())
            raise InvalidArgumentError(
                f"{self._reader.path}, row {row}, column {min(len(found), self._layout.width) + 1}: the row has "
                f"{len(found)} cells, but the table has {self._layout.width}; mend it, leave it out with rows=, "
                f"skip_rows= or skip_footer=, or pass delimiter= if that is not {self._layout.delimiter!r}"
            )

    @functools.cached_property
    def _mark(self) -> str:
        """The file's first block decides, so that every range of rows is read alike."""
        if self._options.decimal:
            return self._options.decimal
        return decimal_mark(pa.concat_arrays(self._split(next(self._blocks())).columns), self._layout.delimiter)

    def cells(self, batch: _Batch, columns: Sequence[int], fills_gaps: bool) -> list[TextCells]:
        as_text = functools.cache(lambda: self._split(batch.block)._replace(rows=batch.rows))

        def one(at: int) -> TextCells:
            def where(index: Sequence[int]) -> str:
                name = f" ({self.names[at]!r:.80})" if self.names[at] else ""
                return f"{self._reader.path}, row {self._record(batch, index[0]).row}, column {at + 1}{name}"

            missing = self._options.missing
            return TextCells(batch.column(at), where, missing, fills_gaps, self._mark, lambda: as_text().column(at))

        return list(map(one, columns))

    def survey(self) -> tuple[int, range]:
        """The number of rows, and the columns without any empty margins."""
        reader, options = self._reader, self._options
        key = (reader.path, reader.stat, options._replace(missing=0 if options.keeps_gaps else None, dtype=None))
        if found := _surveys.get(key):
            return found
        rows, used = 0, [bool(name) or options.keeps_gaps for name in self.names]
        for batch in self.batches():
            rows += len(batch.rows)
            for at, is_used in enumerate(used):
                used[at] = is_used or bool(pc.match_substring_regex(batch.column(at), r"\S").true_count)
        filled = [at for at, is_used in enumerate(used) if is_used] or [0]
        found = rows, range(filled[0], filled[-1] + 1)
        if reader.size > csv_text.BLOCK and reader.stat.version:
            if len(_surveys) >= _SURVEYS_KEPT:
                _surveys.clear()
            _surveys[key] = found
        return found


class TextMatrix(Source):
    """A text table as one array."""

    def __init__(self, reader: Reader, options: Options) -> None:
        self._path, self._exact = reader.path, options.dtype is None
        self._table = table = TextTable(reader, options)
        rows, self._kept = table.survey()
        self.shape = (rows, len(self._kept))
        self.names = tuple(table.names[at] for at in self._kept) if any(table.names) else None

    def dtype(self, columns: Sequence[int] | None) -> DType:
        if columns is not None and self.names is None and (margin := self._kept[0]):
            raise InvalidArgumentError(
                f"{self._path}: column {margin} is empty, so it is unclear where positions count from; "
                "pass missing= to count it, or load all the columns"
            )
        return dtypes.float64

    def blocks(
        self, start: int, stop: int, columns: Sequence[int] | None, dtype: DType, runtime: Runtime
    ) -> Iterator[Array]:
        chosen, done = self._kept if columns is None else [self._kept[at] for at in columns], 0
        for batch in self._table.batches(chosen):
            part = batch._replace(rows=batch.rows[max(0, start - done) : stop - done])
            if part.rows:
                self._table.check_widths(part, self._kept[-1])
                cells = self._table.cells(part, chosen, fills_gaps=False)
                yield np.stack([column.read(dtype, self._exact) for column in cells]).T
            if (done := done + len(batch.rows)) >= stop:
                return


def write_csv(writer: Writer, columns: Mapping[str, Array], *, header: bool, delimiter: str) -> None:
    if header:
        names = [name if _BARE_NAME.fullmatch(name) else quoted(name) for name in columns]
        writer.write(f"{delimiter.join(names)}\n".encode())
    step = max(1, _WRITTEN_CELLS // len(columns))
    for start in range(0, max(1, len(next(iter(columns.values())))), step):
        rows = zip(*(_spelled(column[start : start + step]) for column in columns.values()), strict=True)
        writer.write("".join(f"{delimiter.join(row)}\n" for row in rows).encode())


def _spelled(values: Array) -> list[str]:
    """The shortest text that reads back as the same values."""
    if values.dtype in dtypes.COMPLEX | dtypes.TIMEDELTA:
        raise InvalidArgumentError("a text table cannot hold complex numbers or durations; save them as .npy")
    if values.dtype in dtypes.DATETIME and np.datetime_data(values.dtype)[0] in "YM":
        values = values.astype("M8[D]")
    if values.dtype == dtypes.string:
        # Python's writer leaves text bare that would not read back, such as a lone \r or a leading space.
        return [quoted(value.decode()) for value in values]
    spelled_as = {dtypes.bool_: dtypes.uint8, dtypes.bfloat16: dtypes.float32}.get(values.dtype, values.dtype)
    return list(values.astype(spelled_as).astype(str).tolist())
