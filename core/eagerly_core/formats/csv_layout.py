"""Where the table is in a text file: its delimiter, title and header.

The top of the file decides. What it leaves open is an error that names the argument to settle it.
"""

import collections
import gzip
import io
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats import csv_text
from eagerly_core.formats.csv_cells import MISSING, is_number
from eagerly_core.formats.csv_text import Block, Record
from eagerly_core.formats.source import Options
from eagerly_core.fs import Reader

_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 15  # And five more lines, however long those are.
_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
_DELIMITERS = "\t;|,"  # A tie goes to the earlier, as a comma may well be a decimal mark beside the others.


class Layout(NamedTuple):
    delimiter: str
    skipped: int  # Lines before the first row of data.
    width: int  # Cells in a row, with those of empty columns.
    names: tuple[str, ...] | None
    top_bytes: int | None  # At least the size of those lines. None unless the file is uncompressed UTF-8.


def find_layout(reader: Reader, options: Options) -> Layout:
    path, encoding = reader.path, options.encoding
    with csv_text.decoded(reader, encoding) as text:
        above = sum(len(line.encode()) for line in itertools.islice(text, options.skip_rows))
        head = "".join(csv_text.read_lines(text, size) for size in (_SAMPLE_CHARACTERS, 0, 0, 0, 0, 0))
        is_plain = text.encoding.lower() in ("utf-8", "utf-8-sig") and not isinstance(text.buffer, gzip.GzipFile)
    delimiter = options.delimiter or _likely_delimiter(head)
    with csv_text.decoded(reader, encoding) as text:
        block = next(csv_text.blocks(text, delimiter, options.skip_rows, len(head)), Block(1, ""))
    found = list(itertools.islice(csv_text.records(path, block, delimiter), 5 * _SAMPLE_ROWS))
    is_wide = any(len(record.cells) > 1 for record in found)
    filled = [each for each in found if not each.is_empty or (each.starts_with_quote and not is_wide)]
    top = [each._replace(cells=[cell.strip() for cell in each.cells]) for each in filled[:_SAMPLE_ROWS]]
    if not top:
        raise InvalidArgumentError(f"{path} holds no table: it starts with empty rows only; check skip_rows=")
    if delimiter == " " and options.header is not False:  # The header that numpy.savetxt writes.
        top = [each._replace(cells=each.cells[1:]) if each.cells[0] == "#" and each.cells[1:] else each for each in top]
    has_header, first = _find_start(path, top, options)
    if not options.delimiter:
        _check_not_one_column(path, top, first, has_header, delimiter)
    if options.header is not False and delimiter != " ":
        _check_not_a_short_header(path, top[: first + 1 - has_header])
    cells = top[first - has_header].cells
    names = (cells[0].removeprefix("# "), *cells[1:]) if has_header else None
    # The data starts right after the header or the title, since its first rows may be empty.
    last = top[first - 1].row if first else 0
    start = next(record.row for record in found if record.row > last and (record.cells or has_header))
    lines = itertools.islice(io.StringIO(block.text, newline=""), start - block.row)
    above += len(("\ufeff" + "".join(lines)).encode())
    return Layout(delimiter, start - 1, len(cells), names, above if is_plain else None)


def _likely_delimiter(head: str) -> str:
    """The delimiter that gives the most rows of one width. Text is full of spaces, so those come last."""
    lines = (line for line in io.StringIO(head, newline="") if line.strip(" \r\n" + _DELIMITERS))
    sample = list(itertools.islice(lines, _SAMPLE_ROWS))

    def rows_alike(delimiter: str) -> int:
        widths = collections.Counter[int]()
        try:
            split = csv_text.records("", Block(1, "".join(sample)), delimiter)
            widths.update(len(record.cells) for record in split if len(record.cells) > 1)
        except InvalidArgumentError:  # An open quote hides the rest, and is reported if this delimiter wins.
            widths[0] = any(delimiter in line for line in sample)
        return max(widths.values(), default=0)

    best = max(_DELIMITERS, key=rows_alike)
    has_numbers = any(is_number(word) for line in sample[-1:] for word in line.split()[1:])
    return " " if has_numbers and 2 * rows_alike(best) < len(sample) and rows_alike(" ") > rows_alike(best) else best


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
    has_numbers = any(is_number(cell) for record in top for cell in record.cells)
    is_text = not has_numbers and (options.dtype == "string" or not _is_data(top[0]))
    data = [record for record in top if _is_data(record) and not is_text] or top
    spans = collections.Counter(map(_span, reversed(data)))
    span = spans.most_common(1)[0][0]
    if header or data is top:
        at = next(at for at, record in enumerate(top) if _span(record) >= span)
        # `save` quotes text, but not the names above it.
        if not header and (top[at].starts_with_quote or any(map(_DATE.match, top[at].cells))):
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
