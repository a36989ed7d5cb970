"""A checkpoint as a mapping from names to arrays."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from eagerly_core import dtypes, fs
from eagerly_core.checkpoint.directory import open_checkpoint
from eagerly_core.checkpoint.reader import Reader
from eagerly_core.dtypes import Array, DType


class Checkpoint(Mapping[str, Array]):
    """What `load` gives. Each look-up reads one tensor into a new array, and verifies its checksum.

    `shapes` and `dtypes` have the same keys, and read no tensor data. `path` is the prefix that was found.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        readable = sorted((name, stored) for name, stored in reader.tensors.items() if stored.is_readable)
        self.path = reader.path
        self.shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({name: each.shape for name, each in readable})
        self.dtypes: Mapping[str, DType] = MappingProxyType({name: each.dtype for name, each in readable})

    def __getitem__(self, name: str) -> Array:
        return dtypes.for_users(self._reader.read(name))

    def get(self, name: str, default: Any = None, /) -> Any:
        # A failed look-up searches all the names for a hint, which would be wasted here.
        return self[name] if name in self.shapes else default

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r} with {len(self)} tensors>"


def load(path: fs.PathLike) -> Checkpoint:
    """Opens a checkpoint of ours or of TensorFlow's, v1 or v2, as a read-only mapping.

    `path` is a prefix, an `.index` or `.data-*` file, a directory (for the latest in it), or a SavedModel.

    For v1 it may also be a file, one of its shards, or a pattern with `*` or `?`. In a directory, the latest is what
    its `checkpoint` file names, or without that file the highest step.

    Partitioned variables are read whole, strings as arrays of `str`, and quantized types as their integers. Tensors
    of a dtype that eagerly lacks, such as an iterator's state, are left out. Big-endian checkpoints are refused.
    """
    return Checkpoint(open_checkpoint(fs.Files(None), path))
