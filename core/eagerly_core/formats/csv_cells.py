"""What the cells of a text table mean: numbers as people write them, bools and ISO 8601 times. pyarrow converts."""

import contextlib
import decimal
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats.casts import cast, rounded
from eagerly_core.formats.csv_text import is_text
from eagerly_core.formats.source import Cells

MISSING = ("", "na", "n/a", "#n/a", "#nv", "<na>", "nat", "null", "none", "-", "?")
_MINUS = "\N{MINUS SIGN}"
_SPACERS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_TIMES = [pa.date32(), *(pa.timestamp(unit, zone) for unit in ("s", "ns", "us") for zone in (None, "UTC"))]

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
    with_commas = cells.filter(pc.match_substring(cells, ","))
    if delimiter != ";" and not pc.match_substring_regex(with_commas, _ANY_NUMBER).true_count:
        return BARE_POINT
    point, comma = (pc.match_substring_regex(cells, _NUMBER[mark]) for mark in ".,")
    proven = "." * pc.any(pc.and_not(point, comma), min_count=0).as_py()
    proven += "," * pc.any(pc.and_not(comma, point), min_count=0).as_py()
    return proven if len(proven) == 1 else UNKNOWN if proven or delimiter == ";" else BARE_POINT


def _converted(cells: Any, kind: Any, gap: float | None = None) -> Array | None:
    """None unless every cell has that type."""
    with contextlib.suppress(pa.ArrowInvalid, OverflowError):
        if is_text(cells):
            cells[:16].cast(kind)  # A cast fails slowly, so the first few go ahead.
        values = cells if cells.type == kind else cells.cast(kind)
        return np.asarray((values if gap is None else values.fill_null(gap)).to_numpy(zero_copy_only=False))
    return None


def _first_converted(cells: Any, kinds: list[Any]) -> Array | None:
    return next((found for kind in kinds if (found := _converted(cells, kind)) is not None), None)


@dataclass
class TextCells(Cells):
    """`cells` are numbers or times if pyarrow has read them all as such. Otherwise their text decides."""

    mark: str
    as_text: Callable[[], Any]

    @functools.cached_property
    def _text(self) -> Any:
        return self.cells if is_text(self.cells) else self.as_text()

    def read(self, dtype: DType, exact: bool) -> Array:
        if dtype == dtypes.string:
            return np.asarray(self._text.cast(pa.binary()).to_numpy(zero_copy_only=False))
        is_time = dtype in dtypes.DATETIME
        wide = dtypes.float64 if dtype in dtypes.INEXACT else dtypes.uint64 if dtype.kind == "u" else dtypes.int64
        values = self._plain(self._gap(wide))
        if values is not None and (values.dtype in dtypes.DATETIME) == is_time:
            return cast(values, dtype, self.where, exact)
        present = self._present()
        if is_time and present.null_count == len(self):
            return np.full(len(self), "NaT", dtype)
        if (is_time or dtype == dtypes.bool_) and (values := self._words(present)) is not None:
            return cast(values, dtype, self.where)
        if is_time:
            at = next((at for at in range(len(self)) if self._words(present[at : at + 1]) is None), 0)
            raise InvalidArgumentError(
                f"{self.where([at])}: {present[at].as_py()!r:.80} is not a time such as 2024-01-31 or "
                "2024-01-31T09:30:00, or only some times have a zone; load the column as 'string'"
            )
        return cast(self._numbers(self._spelled(present, wide), wide, exact), dtype, self.where)

    def infer(self) -> Array | None:
        if (values := self._plain(self._gap(dtypes.float64))) is not None:
            return values
        if (present := self._present()).null_count == len(self):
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
        spelled = self._spelled(present, dtypes.float64)
        found = _first_converted(spelled, [pa.int64(), pa.uint64()])
        return self._numbers(spelled, dtypes.float64, exact=True) if found is None else found

    def _plain(self, gap: float | None) -> Array | None:
        """What pyarrow has read, unless a gap cannot be filled or a number may have been rounded."""
        kind, has_gaps = self.cells.type, self.cells.null_count > 0
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return _converted(self.cells, kind)
        if kind not in (pa.int64(), pa.float64()) or (has_gaps and gap is None):
            return None
        if has_gaps and not isinstance(gap, int):
            kind = pa.float64()
        values = _converted(self.cells, kind, gap if has_gaps else None)
        return None if values is None or (kind == pa.float64() and (abs(values) >= 2**53).any()) else values

    def _gap(self, wide: DType) -> float | None:
        return np.nan if self.missing is None and self.fills_gaps and wide == dtypes.float64 else self.missing

    def _present(self) -> Any:
        """The cells without their margins, and with nulls for those that say that a value is missing."""
        cells = pc.utf8_trim_whitespace(self._text)
        return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)), pa.scalar(None, pa.string()), cells)

    def _spelled(self, cells: Any, wide: DType) -> Any:
        """Every cell as programs write numbers."""
        missing = self._gap(wide)
        right = pc.match_substring_regex(cells, _NUMBER[self.mark]).fill_null(missing is not None)
        if right.false_count:
            at = pc.index(right, False).as_py()
            raise InvalidArgumentError(f"{self.where([at])}: {_why_not_a_number(self._text[at].as_py().strip())}")
        cells = pc.replace_substring_regex(cells, rf"^\+|[{_GROUPERS[self.mark]}]", "")
        return pc.replace_substring(pc.replace_substring(cells, ",", "."), _MINUS, "-").fill_null(str(missing))

    def _numbers(self, spelled: Any, wide: DType, exact: bool) -> Array:
        if (values := _converted(spelled, pa.from_numpy_dtype(wide))) is not None:
            for at in np.flatnonzero(abs(values) >= 2**53).tolist() if wide == dtypes.float64 else ():
                text, value = spelled[at].as_py(), float(values[at])
                if np.isinf(value) and "inf" not in text.lower():
                    raise InvalidArgumentError(f"{self.where([at])}: {text:.80} is too large for any dtype")
                if exact and text.lstrip("-").isdigit() and int(text) != value:
                    raise rounded(self.where([at]), text, wide)
            return values
        numbers, limits = list(map(decimal.Decimal, spelled.to_pylist())), np.iinfo(wide)  # Such as 3.0 and 1e6.
        for at, each in enumerate(numbers):
            if not (each.is_finite() and limits.min <= each <= limits.max and each == int(each)):
                raise InvalidArgumentError(
                    f"{self.where([at])}: {each!s:.80} does not fit an integer dtype; pass a float as dtype="
                )
        return np.array(list(map(int, numbers)), wide)

    def _words(self, present: Any) -> Array | None:
        """The values, if all are times or all are `true` or `false`."""
        lower = pc.ascii_lower(present)
        if pc.all(pc.is_in(lower.drop_null(), pa.array(["true", "false"]))).as_py():
            values = pc.equal(lower, "true")
            gap = np.nan if self.missing is None else self.missing
            return _converted(values, pa.float64(), gap) if values.null_count else _converted(values, pa.bool_())
        return _first_converted(present, _TIMES)


def _why_not_a_number(cell: str) -> str:
    if cell.lower() in MISSING:
        return f"{cell!r} holds no number; pass missing= with the one that stands for none, such as float('nan')"
    if is_number(cell):
        return f"the value of {cell!r:.80} depends on the decimal mark; pass the right one: decimal='.' or decimal=','"
    return (
        f"{cell!r:.80} is not a number; choose other columns with columns=, leave the row out with rows= or "
        "skip_rows=, or pass dtype='string'"
    )
