"""What the two formats share: named tensors, each put together from one or more stored slices."""

import abc
import contextlib
import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from google.protobuf.message import DecodeError

from eagerly_core import dtypes, tensor_codec
from eagerly_core.checkpoint import slices
from eagerly_core.checkpoint.slices import Box, Part
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import DataLossError, NotFoundError, OutOfRangeError, UnimplementedError
from eagerly_core.specs import MAX_RANK
from eagerly_protos.v1.tensor_pb2 import TensorShapeProto

# What tf.train.Checkpoint appends to the path of attributes that leads to a variable.
OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"

# TensorFlow's quantized types are read as the integers that they are stored as.
_QUANTIZED = {11: dtypes.int8, 12: dtypes.uint8, 13: dtypes.int32, 15: dtypes.int16, 16: dtypes.uint16}
_DTYPES = {dtypes.NUMBERS[dtype]: dtype for dtype in dtypes.FAMILIES["data"] - dtypes.TIME} | _QUANTIZED
_VARIANT = 21


class MissingTensorError(NotFoundError, KeyError):
    """The checkpoint has no tensor of that name."""


class Stored(NamedTuple):
    """A tensor as its checkpoint describes it."""

    dtype_number: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, dtype_number: int, shape: TensorShapeProto) -> "Stored":
        sizes = tuple([dim.size for dim in shape.dim])
        if len(sizes) > MAX_RANK or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >> 58:
            raise ValueError(f"no tensor has the shape {list(sizes)!r:.200}")
        return cls(dtype_number, sizes)

    @property
    def is_readable(self) -> bool:
        return self.dtype_number in _DTYPES

    @property
    def dtype(self) -> DType:
        return _DTYPES[self.dtype_number]

    @property
    def dtype_name(self) -> str:
        if self.is_readable:
            return dtypes.name(self.dtype)
        return "variant" if self.dtype_number == _VARIANT else f"dtype {self.dtype_number}"

    def __str__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


class Fill(Protocol):
    def __call__(self, target: Array, box: Box, /) -> None:
        """Checks the whole of a stored slice, and copies this box of it, which may be empty."""


@contextlib.contextmanager
def blaming(path: str, name: str | None = None) -> Iterator[None]:
    """Reports whatever the block finds malformed as damage to this file."""
    try:
        yield
    except (ValueError, OverflowError, DecodeError, OutOfRangeError) as error:
        where = "" if name is None else f" at {name!r}"
        raise DataLossError(f"{path} is damaged{where}: {error}") from None


class Reader(abc.ABC):
    """An open checkpoint. Tensor data is read only when it is asked for, from any thread."""

    # Equal for two readers only if their tensors are. Empty if the format cannot tell without reading them.
    fingerprint = ""

    def __init__(self, path: str, described_in: str) -> None:
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self.widened: set[str] = set()  # The names whose BundleEntry says so.
        self._described_in = described_in

    @abc.abstractmethod
    def _slices(self, name: str) -> list[tuple[Box, Any]]:
        """Each stored slice of a tensor, with whatever `_prepare` needs to find it."""

    @abc.abstractmethod
    def _prepare(self, name: str, wanted: Sequence[tuple[Box, Any]]) -> list[Fill]:
        """Raises unless the files have room for these slices, so that no false length is ever allocated."""

    def describe(self, name: str) -> Stored:
        stored = self.tensors.get(name)
        if stored is None:
            raise MissingTensorError(f"{self.path} has no tensor {name!r}{self.hint(name)}")
        if not stored.is_readable:
            raise UnimplementedError(f"{name!r} in {self.path} is {stored}, which only TensorFlow can read")
        return stored

    def hint(self, name: str) -> str:
        """Suggests another name for one that is missing."""
        if not isinstance(name, str):
            return ""
        exact = name + OBJECT_SUFFIX
        close = [exact] if exact in self.tensors else difflib.get_close_matches(name[:200], self.tensors, n=1)
        return f"; did you mean {close[0]!r}?" if close else ""

    def read(self, name: str, part: Part | None = None) -> Array:
        """The tensor, or a part of it, in a new array."""
        wanted, found = self._find(name, part)
        array = np.empty(tuple(map(len, wanted)), self.tensors[name].dtype)
        for box, _, fill in found:
            common = slices.intersect(box, wanted)
            fill(array[slices.as_index(slices.within(common, wanted))], slices.within(common, box))
        return array

    def stream(self, name: str, part: Part | None, spare: Callable[[], Array]) -> Iterator[Array]:
        """The bytes of what `read` gives for numbers, each piece in the start of a `spare` buffer.

        Damage may be raised only at the end.
        """
        content = tensor_codec.to_bytes(self.read(name, part))
        while len(content):
            piece = spare()[: len(content)]
            piece[:], content = content[: len(piece)], content[len(piece) :]
            yield piece

    def verify(self, name: str, part: Part | None = None) -> None:
        """Raises what `read` would, without keeping the data."""
        for box, _, fill in self._find(name, part)[1]:
            nothing = (0, *slices.sizes(box[1:])) if box else ()
            fill(np.empty(nothing, self.tensors[name].dtype), slices.whole(nothing))

    def _find(self, name: str, part: Part | None) -> tuple[Box, list[tuple[Box, Any, Fill]]]:
        """The box that is wanted, and each stored slice that has some of it."""
        shape = self.describe(name).shape
        wanted = slices.box_for(part, shape)
        with blaming(self._described_in, name):
            stored = self._slices(name)
            slices.check_tiling([box for box, _ in stored], shape)
            needed = [(box, place) for box, place in stored if all(slices.intersect(box, wanted))]
            return wanted, [(*each, fill) for each, fill in zip(needed, self._prepare(name, needed), strict=True)]


def copy_box(source: Array, target: Array, box: Box) -> None:
    """The `Fill` of a slice that is in memory."""
    target[...] = source[slices.as_index(box)]
