"""Where the table is in a text file: its title, header, columns, rows and decimal marks.

The whole file decides, so that every range of rows is read alike. What it leaves open is an error.
"""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats import csv_text
from eagerly_core.formats.csv_text import Record
from eagerly_core.formats.numerals import BARE_POINT, MISSING, UNKNOWN, is_number, proven_marks
from eagerly_core.formats.source import Options
from eagerly_core.fs import Reader

_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 100_000
_BATCH_CELLS = 30_000
_SEPARATORS = " \t\r\n,;|"
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt):?", re.IGNORECASE)


class Layout(NamedTuple):
    encoding: str | None
    delimiter: str
    skipped: int  # Lines before the first row of data.
    width: int  # Cells in a record, with those of empty columns.
    keeps_gaps: bool  # As in `Options`.
    rows: int = 0
    columns: tuple[int, ...] = ()  # The cells of a record, without any empty margins.
    names: tuple[str, ...] | None = None
    marks: tuple[str, ...] = ()  # Each column's decimal mark, as `numerals` names them.
    is_plain: bool = False  # Whether `plain_blocks` reads every row.


def batches(reader: Reader, layout: Layout, start: int = 0, stop: int | None = None) -> Iterator[list[Record]]:
    """The rows of data, a few at a time."""
    with contextlib.closing(csv_text.lines(reader, layout.encoding)) as text:
        found = csv_text.records(reader.path, text, layout.delimiter, layout.skipped)
        wanted = itertools.islice(_rows_among(found, layout), start, stop)
        while batch := list(itertools.islice(wanted, max(1, _BATCH_CELLS // layout.width))):
            yield batch


def plain_blocks(reader: Reader, layout: Layout, mark: str, start: int = 0, stop: int | None = None) -> Iterator[Array]:
    """The rows of data by NumPy's far faster parser. Raises ValueError unless all are full of bare numbers."""
    delimiter = None if layout.delimiter == " " else layout.delimiter
    with contextlib.closing(csv_text.lines(reader, layout.encoding)) as text:
        filled = (line for line in itertools.islice(text, layout.skipped, None) if line.strip(" \r\n"))
        wanted = itertools.islice(filled, start, stop)
        while lines := list(itertools.islice(wanted, max(1, _BATCH_CELLS // layout.width))):
            if mark == ",":
                lines = [line.replace(".", "?").replace(",", ".") for line in lines]
            if not all(map(str.strip, lines)):
                raise ValueError("a row is empty")
            block = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
            if block.shape != (len(lines), layout.width) or np.isinf(block).any():
                raise ValueError("the rows have another width, or a number may be too large")
            yield block


def _rows_among(records: Iterator[Record], layout: Layout) -> Iterator[Record]:
    """Leaves out comments, and the empty records that are not rows of missing values."""
    blanks: list[Record] = []
    for record in records:
        if not record.cells:
            # In a single column a blank line is an empty cell, except at the end of the file.
            blanks += [record._replace(cells=[""])] * (layout.keeps_gaps and layout.width == 1)
        elif _is_gap(record, layout) if record.is_empty else not _is_comment(record, layout):
            yield from (*blanks, record)
            blanks.clear()


def _is_gap(record: Record, layout: Layout) -> bool:
    if len(record.cells) == 1:
        return layout.width == 1 and record.starts_with_quote  # pandas writes `""` for a row of one missing value.
    return layout.keeps_gaps and len(record.cells) >= layout.width


def _is_comment(record: Record, layout: Layout) -> bool:
    return len(record.cells) < layout.width and record.cells[0].startswith("# ")


def find_layout(reader: Reader, options: Options) -> Layout:
    layout, names = _find_top(reader, options)
    return _survey_plain(reader, layout, names, options) or _survey(reader, layout, names, options)


def _find_top(reader: Reader, options: Options) -> tuple[Layout, list[str] | None]:
    """All that the first lines show: the delimiter, where the data starts, and the header's names."""
    path, skipped, sample, size, count = reader.path, options.skip_rows, list[str](), 0, 0
    with contextlib.closing(csv_text.lines(reader, options.encoding)) as text:
        for line in itertools.islice(text, skipped, None):
            count += 1
            if line.strip(_SEPARATORS):
                sample.append(line)
                size += len(line)
            if len(sample) == _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and len(sample) > 5):
                break
    delimiter = options.delimiter or csv_text.likely_delimiter(sample)
    with contextlib.closing(csv_text.lines(reader, options.encoding)) as text:
        found = list(itertools.islice(csv_text.records(path, text, delimiter, skipped), count))
    is_wide = any(len(record.cells) > 1 for record in found)
    top = [
        record._replace(cells=[cell.strip() for cell in record.cells])
        for record in found
        if not record.is_empty or (record.starts_with_quote and not is_wide)
    ]
    if not top:
        raise InvalidArgumentError(f"{path} holds no table: it is empty" + " after skip_rows=" * bool(skipped))
    if delimiter == " " and options.header is not False:  # The header that numpy.savetxt writes.
        top = [each._replace(cells=each.cells[1:]) if each.cells[0] == "#" and each.cells[1:] else each for each in top]
    has_header, first = _find_start(path, top, options)
    if not options.delimiter:
        _check_not_one_column(path, top, first, has_header, delimiter)
    if options.header is not False and delimiter != " ":
        _check_not_a_short_header(path, top[: first + 1 - has_header])
    names = top[first - 1].cells if has_header else None
    if names:
        names[0] = names[0].removeprefix("# ")
    # The data starts right after the header or the title, since its first rows may be empty.
    above = top[first - 1].row if first else 0
    start = next((record.row for record in found if record.row > above and (record.cells or has_header)), 1 << 62)
    return Layout(options.encoding, delimiter, start - 1, len(names or top[first].cells), options.keeps_gaps), names


def _span(record: Record) -> int:
    """The number of cells up to the last that is not empty."""
    return max((at for at, cell in enumerate(record.cells) if cell), default=0) + 1


def _is_data(record: Record) -> bool:
    filled = [cell for cell in record.cells if cell]
    return not filled or any(is_number(cell) or cell.lower() in MISSING for cell in filled)


def _find_start(path: str, top: Sequence[Record], options: Options) -> tuple[bool, int]:
    """Whether there is a header, and the position of the first record of data, which follows it."""
    header = options.header
    if header is False:
        return False, 0
    is_text = options.dtype == "string" and not any(is_number(cell) for record in top for cell in record.cells)
    data = [record for record in top if _is_data(record) and not is_text] or top
    spans = collections.Counter(map(_span, reversed(data)))
    span = spans.most_common(1)[0][0]
    if header or data is top:
        at = next(at for at, record in enumerate(top) if _span(record) >= span)
        if not header and top[at].starts_with_quote:  # `save` quotes text, but not the names above it.
            raise _name_or_data(path, top[at], 0)
        return True, at + 1
    body = next(at for at, record in enumerate(top) if _is_data(record) and _span(record) == span)
    # A title is narrower than the table. Text as wide as the table is its header.
    headers = [at for at in range(body) if _span(top[at]) >= span and not _is_data(top[at])]
    headers = [at for at in headers if len(top[at].cells) == len(top[body].cells)] or headers
    if headers:
        last = top[headers[-1]]
        # Of two, the upper is a title only if it is a comment, or an empty row parts it from the table alone.
        above, below = top[headers[-1] - 1], top[headers[-1] + 1]  # A quoted cell may fill the lines between.
        is_set_apart = above.row + 1 < last.row == below.row - 1 and not above.starts_with_quote
        if len(headers) > 1 and not is_set_apart and (upper := top[headers[-2]]).cells[0][:1] != "#":
            raise InvalidArgumentError(
                f"{path}: rows {upper.row} and {last.row} both look like a header (column 1 has {upper.cells[0]!r} and "
                f"{last.cells[0]!r}); pass skip_rows={last.row - 1} if the second is, or header=True if the first is"
            )
        return True, headers[-1] + 1
    first = next(at for at, record in enumerate(top) if _is_data(record) or _is_bare_label(record, top[body]))
    if first + 1 < len(top) and (column := _sign_of_header(top[first].cells, top[first + 1].cells)) is not None:
        raise _name_or_data(path, top[first], column)
    return False, first


def _name_or_data(path: str, record: Record, column: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{path}, row {record.row}, column {column + 1}: {record.cells[column]!r:.80} may be a name or data; "
        "pass header=True if this row names the columns, or header=False"
    )


def _is_bare_label(record: Record, body: Record) -> bool:
    """Whether a record with only text is a row whose numbers are all missing, rather than a title."""
    pairs = zip(record.cells, body.cells, strict=False)
    return len(record.cells) == len(body.cells) and all(
        not cell or (below and not is_number(below)) for cell, below in pairs
    )


def _sign_of_header(cells: Sequence[str], below: Sequence[str]) -> int | None:
    """A column in which a first row with numbers looks like a header: text above a number, years, or 0, 1, 2."""
    pairs = list(zip(cells, below, strict=False))
    for column, (cell, under) in enumerate(pairs):
        if is_number(under) and not is_number(cell) and cell.lower() not in MISSING:
            return column
    numbers = [(column, cell, under) for column, (cell, under) in enumerate(pairs) if is_number(cell)]
    if len(numbers) < 2 or not re.fullmatch(r"0|(19|20)[0-9][0-9]", numbers[0][1]):
        return None
    start = int(numbers[0][1])
    if [cell for _, cell, _ in numbers] != [str(start + step) for step in range(len(numbers))]:
        return None
    like_below = r"(19|20)[0-9][0-9]" if start else r"-?[0-9]+"
    is_alike = any(re.fullmatch(like_below, under) for _, _, under in numbers)
    return None if is_alike else numbers[0][0]


def _check_not_a_short_header(path: str, top: Sequence[Record]) -> None:
    """`top` ends with the table's first record. Numbers right below too few names may have been split wrongly."""
    if len(top) < 2 or not _is_data(top[-1]):
        return
    above, first = top[-2:]
    if above.row + 1 == first.row and 1 < _span(above) < _span(first) and not above.cells[0].startswith("#"):
        raise InvalidArgumentError(
            f"{path}, row {first.row}, column {_span(above) + 1}: the row has {_span(first)} cells, but the one above "
            f"it has {_span(above)} names; mend the file, or pass skip_rows={above.row} if that is a title"
        )


def _check_not_one_column(path: str, top: Sequence[Record], first: int, has_header: bool, delimiter: str) -> None:
    """`1,5` is two columns, unless something speaks for one: a single name above it, or digits such as `1,05`."""
    data = top[first:]
    split = [record for record in data if len(record.cells) > 1]
    if delimiter not in ", " or not split or (has_header and len(top[first - 1].cells) > 1):
        return
    padded = any(re.fullmatch("0[0-9]+", record.cells[-1]) for record in split)
    if all(is_number(delimiter.join(record.cells)) for record in data) and (first or padded or len(split) < len(data)):
        raise InvalidArgumentError(
            f"{path}, row {split[0].row}, column 1: {delimiter.join(split[0].cells)!r} may be one number or several; "
            f"pass delimiter=';' if the table has one column, or delimiter={delimiter!r}"
        )


def _survey_plain(reader: Reader, layout: Layout, names: list[str] | None, options: Options) -> Layout | None:
    """What `_survey` would find, if every cell is a bare number by the decimal mark that the first rows show."""
    first = [cell for record in next(batches(reader, layout), ()) for cell in record.cells]
    mark = options.decimal or _fallback_mark(proven_marks(first, set()), layout.delimiter)
    if not first or mark[:1] in (UNKNOWN, layout.delimiter) or (layout.keeps_gaps and layout.width == 1):
        return None
    try:
        rows = sum(map(len, plain_blocks(reader, layout, mark)))
    except (ValueError, TypeError):  # The second is for a delimiter that NumPy does not take.
        return None
    return layout._replace(
        rows=max(0, rows - (options.skip_footer or 0)),
        columns=tuple(range(layout.width)),
        names=tuple(names) if names else None,
        marks=(mark,) * layout.width,
        is_plain=True,
    )


def _survey(reader: Reader, layout: Layout, names: list[str] | None, options: Options) -> Layout:
    """Reads every row, to count them, and to see which columns have data and which decimal marks."""
    rows, last = 0, None
    used = [bool(name) for name in names or [""] * layout.width]
    proven = [set[str]() for _ in used]
    for batch in batches(reader, layout):
        rows, last = rows + len(batch), batch[-1]
        columns = itertools.zip_longest(*[record.cells for record in batch], fillvalue="")
        for at, cells in enumerate(itertools.islice(columns, layout.width)):
            used[at] = used[at] or any(map(str.strip, cells))
            if options.decimal is None:
                proven[at] = proven_marks(cells, proven[at])
    if options.skip_footer is None and last is not None and rows > 1:
        _check_not_a_total(reader.path, last)
    rows = max(0, rows - (options.skip_footer or 0))
    filled = [at for at, is_used in enumerate(used) if is_used or layout.keeps_gaps] or [0]
    kept = tuple(range(filled[0], filled[-1] + 1))
    fallback = options.decimal or _fallback_mark(set().union(*proven), layout.delimiter)
    marks = tuple(fallback if not proven[at] else UNKNOWN if len(proven[at]) > 1 else min(proven[at]) for at in kept)
    return layout._replace(
        rows=rows, columns=kept, names=tuple(names[at] for at in kept) if names else None, marks=marks
    )


def _check_not_a_total(path: str, last: Record) -> None:
    column, label = next(((at, cell.strip()) for at, cell in enumerate(last.cells) if cell.strip()), (0, ""))
    if _TOTAL.fullmatch(label):
        raise InvalidArgumentError(
            f"{path}, row {last.row}, column {column + 1}: {label!r} may start a row of totals; "
            "pass skip_footer=1 to leave it out, or skip_footer=0 if it is data"
        )


def _fallback_mark(proven: set[str], delimiter: str) -> str:
    """The decimal mark of a column that proves none, from those that the other columns prove."""
    if not proven:
        return UNKNOWN if delimiter == ";" else BARE_POINT
    return min(proven) if len(proven) == 1 and proven != {delimiter} else UNKNOWN
