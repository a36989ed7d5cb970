"""From the bytes of a text table to its cells, a block of rows at a time.

pyarrow splits a block. It cannot skip or place odd rows, so Python's csv module splits a block that has any.
"""

import contextlib
import gzip
import importlib.util
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.fs import Reader

BLOCK = 1 << 20  # Characters.
_LONGEST = 16 << 20  # Of a line or a cell.
# Many programs write tab-separated text without quoting. So there, a quote that encloses no whole cell is text.
_STRAY_QUOTE = re.compile(r'(?<![^\t\r\n]) *(?:"(?:[^"]++|"")*+" *(?=[\t\r\n])|("[^\t\r\n]*))')

# A second copy of the csv module's parser, since its limit on a cell holds for all who use that copy.
_spec: Any = importlib.util.find_spec("_csv")
_spec.loader.exec_module(_csv := importlib.util.module_from_spec(_spec))
_csv.field_size_limit(_LONGEST)


class Block(NamedTuple):
    row: int  # The number of its first line, counted from 1 as editors and spreadsheets do.
    text: str
    is_oddly_quoted: bool = False  # Whether a cell starts with a space or a quote, and is not just a quoted one.


class Record(NamedTuple):
    row: int  # The line on which it starts.
    cells: list[str]
    starts_with_quote: bool

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))


class _Window(io.RawIOBase):
    """Some of a file's bytes, as a stream."""

    def __init__(self, reader: Reader, span: range) -> None:
        self._reader, self._left = reader, span

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        target = memoryview(buffer)[: len(self._left)]
        self._reader.read_into(self._left.start, target)
        self._left = self._left[len(target) :]
        return len(target)


@contextlib.contextmanager
def decoded(reader: Reader, encoding: str | None, span: range | None = None) -> Iterator[io.TextIOWrapper]:
    """The text, with its own line ends. With no `encoding`, it is UTF-8, -16 or -32."""
    content: Any = io.BufferedReader(_Window(reader, range(reader.size) if span is None else span), BLOCK)
    if content.peek(2).startswith(b"\x1f\x8b"):
        content = gzip.GzipFile(fileobj=content)
    with io.TextIOWrapper(content, encoding or json.detect_encoding(content.peek(4)), newline="") as text:
        try:
            yield text
        except UnicodeError as error:
            raise InvalidArgumentError(
                f"{reader.path} is not text in {text.encoding} ({error}); pass its encoding=, such as 'cp1252' for a "
                "file from Windows. A spreadsheet must first be exported as CSV, and any other file needs its format="
            ) from None


def read_lines(text: io.TextIOWrapper, size: int) -> str:
    """About `size` characters, up to the end of a line that is not blank."""
    parts = [text.read(size), text.readline(_LONGEST)]
    while parts[-1].isspace():
        parts.append(text.readline(_LONGEST))
    lines = "".join(parts)
    if len(parts[-1]) == _LONGEST or "\0" in lines or lines.startswith("PK\x03"):
        raise UnicodeError("it holds binary data, or has no line ends")
    return lines if not lines or lines.endswith(("\n", "\r")) else lines + "\n"


def _matches(text: str, pattern: str) -> bool:
    """By pyarrow's regular expressions, which scan many times faster than Python's."""
    return bool(pc.match_substring_regex(pa.array([text]), pattern)[0].as_py())


def blocks(text: io.TextIOWrapper, delimiter: str, skipped: int, size: int, is_cut: bool = False) -> Iterator[Block]:
    """The text after `skipped` lines, cut between rows about every `size` characters.

    `is_cut` says that the file goes on after the text, which must then not end inside quotes.
    """
    row = 1 + sum(1 for _ in itertools.islice(iter(lambda: text.readline(_LONGEST), ""), skipped))
    ends = rf"\x{ord(delimiter):02x}\r\n"
    well_quoted = rf'^(?:(?:"(?:[^"]|"")*"|[^" {ends}][^{ends}]*|)[{ends}])*$'
    ends_in_quotes = rf'(?:^|[{ends}]) *"(?:[^"]|"")*$'
    while lines := read_lines(text, size):
        while (is_odd := '"' in lines and not _matches(lines, well_quoted)) and _matches(lines, ends_in_quotes):
            if len(lines) > _LONGEST + size or not (more := read_lines(text, BLOCK)):
                if is_cut:
                    raise InvalidArgumentError("this share of the file may end inside a quoted cell")
                break
            lines += more
        yield Block(row, lines, is_odd)
        row += lines.count("\n") + (lines.count("\r") - lines.count("\r\n") if "\r" in lines else 0)


def records(path: str, block: Block, delimiter: str) -> Iterator[Record]:
    """A blank line is a record with no cells."""
    row, text, _ = block
    if delimiter == "\t":
        text = _STRAY_QUOTE.sub(lambda cell: quoted(cell[1]) if cell[1] else cell[0].strip(" "), text)
    # A byte-order mark is left where files were joined, and DOS ends a file with Ctrl-Z.
    lines = [line.lstrip("\ufeff\x1a") for line in io.StringIO(text, newline="")]
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    lines.append("\n")  # So that a quote left open takes more than one line.
    split, done = _csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in split:
            if split.line_num > done + 1:  # Only a strict reader notices a stray quote that has swallowed rows.
                next(_csv.reader(lines[done : split.line_num], split.dialect, strict=True))
            yield Record(row + done, cells, lines[done].startswith('"'))
            done = split.line_num
    except _csv.Error as error:
        raise InvalidArgumentError(
            f"{path}, row {row + done}: a quote is not closed or not followed by {delimiter!r}, or a cell is too long "
            f"({error}); mend the row, or pass the right delimiter= or skip_rows="
        ) from None


def full_columns(block: Block, delimiter: str, width: int, typed: Collection[int], mark: str) -> list[Any] | None:
    """The cells as pyarrow arrays, unless some row is empty, oddly quoted or of another width.

    They are text, except those of the `typed` columns in which all are plain numbers, ISO 8601 times or gaps.
    """
    text, has_quotes = block.text, '"' in block.text
    if block.is_oddly_quoted or "\x1a" in text or (has_quotes and delimiter == " "):
        return None
    if delimiter == " ":
        text = "\n".join(map(" ".join, map(str.split, io.StringIO(text, newline="")))) + "\n"
    if any(letter in text and f"0{letter}" in text for letter in "xX"):  # pyarrow would read 0x10 as 16.
        typed = ()
    content, names = text.encode(), list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=width > 1),
            pyarrow.csv.ConvertOptions(
                column_types={name: pa.string() for at, name in enumerate(names) if at not in typed},
                check_utf8=False,
                null_values=["", "NA"],
                true_values=[],
                false_values=[],
                decimal_point=mark[:1] or "\x1a",  # With an unknown mark, only integers are plain.
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    if not has_quotes and " " in text:
        columns = [pc.ascii_ltrim(column, " ") if is_text(column) else column for column in columns]
    blank = True
    for column in sorted(columns, key=is_text):
        blank = pc.and_(pc.equal(pc.utf8_trim_whitespace(column), "") if is_text(column) else column.is_null(), blank)
        if not blank.true_count:
            return columns
    return None


def is_text(cells: Any) -> bool:
    return bool(pa.types.is_string(cells.type))


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
