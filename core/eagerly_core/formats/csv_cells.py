"""What the cells of a text table mean: numbers as people write them, bools and ISO 8601 times. pyarrow converts."""

import contextlib
import decimal
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats.casts import cast, rounded
from eagerly_core.formats.source import Cells

MISSING = ("", "na", "n/a", "#n/a", "#nv", "<na>", "nat", "null", "none", "-", "?")
_MINUS = "\N{MINUS SIGN}"
_SPACERS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_TIMES = [pa.date32(), *(pa.timestamp(unit, zone) for unit in ("s", "us", "ns") for zone in (None, "UTC"))]

# Beside "." and ",", a file's decimal mark may be one of these.
UNKNOWN = ""  # Reads only what needs no mark.
BARE_POINT = ".?"  # Reads 1.234 as programs mean it, but does not take 1,234 for a whole number.
_GROUPERS = {".": "," + _SPACERS, ",": "." + _SPACERS, UNKNOWN: _SPACERS, BARE_POINT: _SPACERS}


def _grammar(mark: str, groupers: str) -> str:
    whole = "|".join([r"[0-9]+", *(rf"[1-9][0-9]{{0,2}}(?:[{grouper}][0-9]{{3}})+" for grouper in groupers)])
    bare_point = r"|[0-9]+\." if mark == "." else ""
    plain = rf"(?:(?:{whole})?[{mark}][0-9]+|{whole}{bare_point})" if mark else f"(?:{whole})"
    return rf"^\s*[-+{_MINUS}]?(?:{plain}(?:[eE][-+]?[0-9]+)?|(?i:nan|inf|infinity))\s*$"


_NUMBER = {mark: _grammar(mark[:1], groupers) for mark, groupers in _GROUPERS.items()}
_ANY_NUMBER = f"{_NUMBER['.']}|{_NUMBER[',']}"
is_number = re.compile(_ANY_NUMBER).match


def decimal_mark(cells: Any, delimiter: str) -> str:
    """The mark that some cell leaves no doubt about: 1,5 and 1.234,5 do, and 1,234 does not."""
    with_commas = cells.filter(pc.match_substring(cells, ",")) if b"," in _content(cells) else cells[:0]
    if delimiter != ";" and not pc.match_substring_regex(with_commas, _ANY_NUMBER).true_count:
        return BARE_POINT
    point, comma = (pc.match_substring_regex(cells, _NUMBER[mark]) for mark in ".,")
    proven = "." * pc.any(pc.and_not(point, comma), min_count=0).as_py()
    proven += "," * pc.any(pc.and_not(comma, point), min_count=0).as_py()
    return proven if len(proven) == 1 else UNKNOWN if proven or delimiter == ";" else BARE_POINT


def _content(cells: Any) -> bytes:
    """All the cells' text, with nothing between them."""
    return bytes(cells.buffers()[2] or b"")


def _converted(cells: Any, kind: Any, gap: float | None = None) -> Array | None:
    """None unless every cell has that type. A cast fails slowly, so the first few go ahead."""
    with contextlib.suppress(pa.ArrowInvalid, OverflowError):
        cells[:16].cast(kind)
        values = cells.cast(kind)
        return np.asarray((values if gap is None else values.fill_null(gap)).to_numpy(zero_copy_only=False))
    return None


@dataclass
class TextCells(Cells):
    mark: str

    def read(self, dtype: DType, exact: bool) -> Array:
        if dtype == dtypes.string:
            return np.asarray(self.cells.cast(pa.binary()).to_numpy(zero_copy_only=False))
        if dtype in dtypes.DATETIME or dtype == dtypes.bool_:
            if (present := self._present()).null_count == len(self) and dtype != dtypes.bool_:
                return np.full(len(self), "NaT", dtype)
            if (found := self._words(present)) is not None:
                return cast(found, dtype, self.where)
            if dtype != dtypes.bool_:
                at = next((at for at in range(len(self)) if self._words(present[at : at + 1]) is None), 0)
                raise InvalidArgumentError(
                    f"{self.where([at])}: {present[at].as_py()!r:.80} is not a time such as 2024-01-31 or "
                    "2024-01-31T09:30:00, or only some times have a zone; load the column as 'string'"
                )
        wide = dtypes.float64 if dtype in dtypes.INEXACT else dtypes.uint64 if dtype.kind == "u" else dtypes.int64
        values = self._bare(wide)
        values = self._numbers(self._spelled(wide), wide) if values is None else values
        if wide == dtypes.float64:
            self._check_large(values, exact)
        return cast(values, dtype, self.where)

    def infer(self, so_far: DType | None) -> Array | None:
        if so_far in dtypes.DATETIME:
            found = _converted(self.cells, pa.from_numpy_dtype(so_far))
            if found is not None:
                return found
        integers = [] if so_far in dtypes.FLOAT else [dtypes.int64, dtypes.uint64]
        for wide in (*integers, dtypes.float64):
            if (values := self._bare(wide)) is not None:
                return self._check_large(values, True) if wide == dtypes.float64 else values
        present = self._present()
        if present.null_count == len(self):
            return None
        are_numbers = pc.match_substring_regex(present, _ANY_NUMBER)
        if 0 < are_numbers.false_count < are_numbers.true_count:
            at = pc.index(are_numbers, False).as_py()
            raise InvalidArgumentError(
                f"{self.where([at])}: {present[at].as_py()!r:.80} is not a number, but most cells near it are; "
                "mend it, or read the column as text with dtype={name: 'string'}"
            )
        if are_numbers.false_count:
            found = self._words(present)
            return self.read(dtypes.string, True) if found is None else found
        spelled = self._spelled(dtypes.float64)
        found = _converted(spelled, pa.int64()) if integers else None
        return self._check_large(self._numbers(spelled, dtypes.float64), True) if found is None else found

    def _bare(self, wide: DType) -> Array | None:
        """The values, if all cells are numbers as programs write them, or are gaps that may be filled."""
        content, offsets, cells = _content(self.cells), self.cells.buffers()[1], self.cells
        if not content or (b"." in content and (wide != dtypes.float64 or self.mark[:1] != ".")):
            return None
        if wide != dtypes.float64 and (b"x" in content or b"X" in content):  # pyarrow reads hexadecimal.
            return None
        filled = np.diff(np.frombuffer(offsets, np.int32, len(self) + 1)) > 0
        if self.mark == "," or not filled.all():
            text = pa.py_buffer(content.replace(b",", b".") if self.mark == "," else content)
            bits = pa.py_buffer(np.packbits(filled, bitorder="little"))
            cells = pa.StringArray.from_buffers(len(self), offsets, text, bits)
        if wide != dtypes.float64 and b"+" in content:
            cells = pc.replace_substring_regex(cells, r"^\+([0-9])", r"\1")
        if (values := self._filled(cells, wide)) is None and b"A" in content and self.mark[:1] == ".":
            return self._filled(self._present(), wide)  # R writes NA.
        return values

    def _filled(self, cells: Any, wide: DType) -> Array | None:
        gap = self._gap(wide)
        if not cells.null_count:
            return _converted(cells, pa.from_numpy_dtype(wide))
        holds_gap = gap is not None and not abs(gap) >= 2**53 and (wide == dtypes.float64 or isinstance(gap, int))
        return (
            _converted(cells, pa.from_numpy_dtype(wide), gap) if holds_gap and cells.null_count < len(cells) else None
        )

    def _gap(self, wide: DType) -> float | None:
        return np.nan if self.missing is None and self.fills_gaps and wide == dtypes.float64 else self.missing

    def _present(self) -> Any:
        """The cells without their margins, and with nulls for those that say that a value is missing."""
        cells = pc.utf8_trim_whitespace(self.cells)
        return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)), pa.scalar(None, pa.string()), cells)

    def _spelled(self, wide: DType) -> Any:
        """Every cell as programs write numbers."""
        cells, missing = self._present(), self._gap(wide)
        right = pc.match_substring_regex(cells, _NUMBER[self.mark]).fill_null(missing is not None)
        if right.false_count:
            at = pc.index(right, False).as_py()
            raise InvalidArgumentError(f"{self.where([at])}: {_why_not_a_number(self.cells[at].as_py().strip())}")
        cells = pc.replace_substring_regex(cells, rf"^\+|[{_GROUPERS[self.mark]}]", "")
        return pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-").fill_null(str(missing))

    def _numbers(self, spelled: Any, wide: DType) -> Array:
        if (values := _converted(spelled, pa.from_numpy_dtype(wide))) is not None:
            return values
        exact, limits = list(map(decimal.Decimal, spelled.to_pylist())), np.iinfo(wide)  # Such as 3.0 and 1e6.
        for at, each in enumerate(exact):
            if not (each.is_finite() and limits.min <= each <= limits.max and each == int(each)):
                raise InvalidArgumentError(
                    f"{self.where([at])}: {each!s:.80} does not fit an integer dtype; pass a float as dtype="
                )
        return np.array(list(map(int, exact)), wide)

    def _check_large(self, values: Array, exact: bool) -> Array:
        """Refuses a number that overflowed, and with `exact` an integer that was rounded."""
        for at in np.flatnonzero(abs(values) >= 2**53 if exact else np.isinf(values)).tolist():
            text = re.sub(f"[{_GROUPERS[self.mark]}]", "", self.cells[at].as_py().strip())
            if np.isinf(values[at]) and re.search("[0-9]", text):
                raise InvalidArgumentError(f"{self.where([at])}: {text:.80} is too large for any dtype")
            if (digits := text.lstrip(f"+-{_MINUS}")).isdigit() and int(digits) != abs(float(values[at])):
                raise rounded(self.where([at]), text, dtypes.float64)
        return values

    def _words(self, present: Any) -> Array | None:
        """The values, if all are times or all are `true` or `false`."""
        lower = pc.ascii_lower(present)
        if pc.all(pc.is_in(lower.drop_null(), pa.array(["true", "false"]))).as_py():
            values = pc.equal(lower, "true")
            gap = np.nan if self.missing is None else self.missing
            return _converted(values, pa.float64(), gap) if values.null_count else _converted(values, pa.bool_())
        return next((found for kind in _TIMES if (found := _converted(present, kind)) is not None), None)


def _why_not_a_number(cell: str) -> str:
    if cell.lower() in MISSING:
        return f"{cell!r} holds no number; pass missing= with the one that stands for none, such as float('nan')"
    if is_number(cell):
        return f"the value of {cell!r:.80} depends on the decimal mark; pass the right one: decimal='.' or decimal=','"
    return (
        f"{cell!r:.80} is not a number; choose other columns with columns=, leave the row out with rows= or "
        "skip_rows=, or pass dtype='string'"
    )
