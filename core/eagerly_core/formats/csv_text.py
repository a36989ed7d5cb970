"""From the bytes of a text table to its records. Python's libraries decode the text and split it."""

import collections
import contextlib
import gzip
import importlib.util
import io
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats.numerals import is_number
from eagerly_core.fs import Reader

_LONGEST_LINE = 16 << 20
_DELIMITERS = "\t;|,"  # A tie goes to the earlier, as a comma may well be a decimal mark beside the others.
_TABBED_CELL = re.compile(r'\t *(?:"((?:[^"]++|"")*+)" *(?=\t|$)|([^\t]*))')  # Quoted, or else bare.


def _own_csv_module() -> Any:
    """A second copy of the csv module's parser, since its limit on a cell holds for all who use that copy."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(_LONGEST_LINE)
    return module


_csv = _own_csv_module()


class Record(NamedTuple):
    row: int  # The line on which it starts, counted from 1 as editors and spreadsheets do.
    cells: list[str]
    starts_with_quote: bool

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))


def lines(reader: Reader, encoding: str | None) -> Generator[str, None, None]:
    """With their own line ends, which may be part of a quoted cell. With no `encoding`, it is UTF-8, -16 or -32."""
    reader.seek(0)
    buffered = io.BufferedReader(reader, 1 << 20)
    content: Any = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(b"\x1f\x8b") else buffered
    text = io.TextIOWrapper(content, encoding or json.detect_encoding(content.peek(4)), newline="")
    try:
        while line := text.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE or "\0" in line or line.startswith("PK\x03"):
                raise UnicodeError("it holds binary data, or has no line ends")
            yield line
    except UnicodeError as error:
        raise InvalidArgumentError(
            f"{reader.path} is not text in {text.encoding} ({error}); pass its encoding=, such as 'cp1252' for a file "
            "from Windows. A spreadsheet must first be exported as CSV, and any other kind of file needs its format="
        ) from None
    finally:
        if not reader.closed:
            buffered.detach()  # Or it would close the reader.


def records(path: str, text: Iterable[str], delimiter: str, skipped: int) -> Iterator[Record]:
    """The records after `skipped` lines. A blank line has no cells.

    Many programs write tab-separated text without quoting. So there, a quote that encloses no whole cell is text.
    """
    unread = itertools.islice(text, skipped, None)
    taken: list[str] = []  # The lines of the record that is being read.
    put_back = collections.deque[str]()

    def feed() -> Iterator[str]:
        while (line := put_back.popleft() if put_back else next(unread, None)) is not None:
            if not taken:
                line = line.lstrip("\ufeff\x1a")  # A byte-order mark where files were joined, or DOS's end of file.
            taken.append(line.replace("\t", " ").strip() if delimiter == " " else line)
            yield taken[-1]

    row = skipped + 1
    while True:
        try:
            for cells in _csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=delimiter == "\t"):
                if len(taken) > 1:  # Only a strict reader notices a stray quote that has swallowed the rows after it.
                    next(_csv.reader(taken, delimiter=delimiter, skipinitialspace=True, strict=True))
                yield Record(row, cells, taken[0].startswith('"'))
                row += len(taken)
                taken.clear()
            return
        except _csv.Error as error:
            if delimiter != "\t" or (len(taken) > 1 and "\t" not in taken[0]):
                raise InvalidArgumentError(
                    f"{path}, row {row}: a quote is not closed or not followed by {delimiter!r}, or a cell is too long "
                    f"({error}); mend the row, or pass the right delimiter= or skip_rows="
                ) from None
        found = _TABBED_CELL.findall("\t" + taken[0].rstrip("\r\n"))
        yield Record(row, [bare or quoted.replace('""', '"') for quoted, bare in found], bool(found[0][0]))
        row += 1
        put_back.extendleft(reversed(taken[1:]))
        taken.clear()


def likely_delimiter(sample: list[str]) -> str:
    """The delimiter that gives the most rows of one width. Text is full of spaces, so those come last."""

    def rows_alike(delimiter: str) -> int:
        widths = collections.Counter[int]()
        split = _csv.reader(
            map(str.strip if delimiter == " " else str, sample), delimiter=delimiter, skipinitialspace=True
        )
        if delimiter == "\t":
            split = (record.cells for record in records("", sample, delimiter, 0))
        with contextlib.suppress(_csv.Error, InvalidArgumentError):
            widths.update(len(cells) for cells in split if len(cells) > 1)
        return max(widths.values(), default=0)

    best = max(_DELIMITERS, key=rows_alike)
    has_numbers = any(is_number(word) for line in sample[-1:] for word in line.split()[1:])
    return " " if has_numbers and 2 * rows_alike(best) < len(sample) and rows_alike(" ") > rows_alike(best) else best
