"""What every format gives: arrays that can be read a block of rows at a time."""

import abc
import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import DataLossError, EagerlyError, UnimplementedError
from eagerly_core.runtime import Runtime

BLOCK = 4 << 20  # Bytes of a file that are worked on at a time.


class Options(NamedTuple):
    """How to read a table. None leaves a choice to what the file shows."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    skip_footer: int | None = None
    encoding: str | None = None
    missing: float | None = None
    dtype: str | None = None  # The one that was asked for.

    @property
    def keeps_gaps(self) -> bool:
        """Whether an empty cell has a value, so that rows and columns of such cells are part of the table."""
        return self.missing is not None or self.dtype == "string"


class Source(abc.ABC):
    """One array in an open file. `columns` are positions on the second axis, or None for all."""

    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None
    cuts_any_axis = False  # Whether it has `fill_box`.

    @abc.abstractmethod
    def dtype(self, columns: Sequence[int] | None) -> DType:
        """The dtype that these columns have together."""

    @abc.abstractmethod
    def blocks(
        self, start: int, stop: int, columns: Sequence[int] | None, dtype: DType, runtime: Runtime
    ) -> Iterator[Array]:
        """These rows, in order, as `dtype`. A scalar has one row."""

    def fill_box(self, box: Sequence[range], out: Array, runtime: Runtime) -> None:
        """Reads a range of each axis, and casts it to the dtype of `out`."""
        raise NotImplementedError


def loaded_as(label: str, stored: DType) -> DType:
    if stored.kind in "SU":
        return dtypes.string
    native = stored if stored.isnative else stored.newbyteorder("=")
    if native not in dtypes.FAMILIES["data"]:
        raise UnimplementedError(f"{label} holds {stored}, which no tensor can; save it as plain numbers")
    return dtypes.as_dtype(native)


def later(module: str, name: str) -> Callable[..., Any]:
    """A function of a module whose imports, such as pyarrow, take time and memory that other formats do without."""
    return lambda *args, **named: getattr(importlib.import_module(f"{__package__}.{module}"), name)(*args, **named)


Where: TypeAlias = Callable[[Sequence[int]], str]  # Describes the element at an index, for an error.


@dataclass
class Cells(abc.ABC):
    """Some rows of one column of a table, not yet converted."""

    cells: Any  # A pyarrow array.
    where: Where
    missing: float | None
    fills_gaps: bool  # Whether a gap is NaN among floats and "" among text, even without `missing`.

    def __len__(self) -> int:
        return len(self.cells)

    @abc.abstractmethod
    def read(self, dtype: DType, exact: bool) -> Array:
        """The values as `dtype`. `exact` is as for `casts.cast`."""

    @abc.abstractmethod
    def infer(self) -> Array | None:
        """The values in a dtype that suits them, with their gaps filled. None if all are gaps and show no dtype."""


class Table(abc.ABC):
    """An open file whose columns each have a dtype of their own. A column with no name has ""."""

    names: tuple[str, ...]

    def stated_kinds(self, columns: Sequence[int]) -> list[list[str]]:
        """For each column, the name of the dtype that the file states, if it does."""
        return [[] for _ in columns]

    @abc.abstractmethod
    def share(self, span: range, columns: Sequence[int]) -> Iterator[Sequence[Cells]]:
        """Batches of about the rows that lie in these bytes. Spans that tile the file give each row once."""


# The arrays of a file by key, each opened when it is called. The only array of a plain file has the key "".
Sources: TypeAlias = Mapping[str, Callable[[], Source]]


@contextlib.contextmanager
def parsing(path: str, kind: str) -> Iterator[None]:
    """Libraries report a damaged file by many kinds of exception."""
    try:
        yield
    except (EagerlyError, MemoryError):
        raise
    except Exception as error:
        raise DataLossError(f"{path} is damaged, or is not {kind} file: {error}") from error
