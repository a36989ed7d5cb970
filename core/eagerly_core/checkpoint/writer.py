"""The bytes of a bundle: its shards and its index.

This is TensorFlow's v2 format, in little-endian order. Every later release must read what this one writes, and
tests/client/checkpoint/written_by_0.1 is kept to prove it. The messages are in checkpoint.proto.

    PREFIX.index                a sorted table (see `table`) from names to their places in the shards
    PREFIX.data-00000-of-0000N  the shards: tensors back to back, with no padding
    checkpoint                  a Manager's CheckpointState as text, with prefixes relative to the directory
    *.saving, *.saving-*        a save in progress (see `draft`), or what a killed one left; never read
    *.claim-*                   who is changing which files (see `claims`)

In the index, the empty key holds a BundleHeader, and a tensor's name in UTF-8 holds a BundleEntry. A sharded
variable's entry has its dtype, its whole shape and a list of slices, each of which has an entry of its own under
`slices.slice_key`.

Numbers are raw and row-major, with one byte for a bool, and an entry's checksum (see `checksum`) covers those bytes.
A string tensor is each length as a varint, the checksum of the lengths as uint32s, and then the strings. Its entry's
checksum covers the lengths as uint32s, and everything after the varints.
"""

import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eagerly_core import dtypes, tensor_codec
from eagerly_core.checkpoint import checksum, slices
from eagerly_core.checkpoint.table import build_table
from eagerly_core.dtypes import Array
from eagerly_protos.v1.checkpoint_pb2 import BundleEntry, BundleHeader

VERSION = 1
_STEP_BYTES = 1 << 20  # Small enough to stay in the CPU's cache while it is copied, summed and written.


class Place(NamedTuple):
    """What an array is in a checkpoint: a whole tensor, or a `part` of one of this `shape`."""

    name: str
    part: slices.Part | None = None
    shape: tuple[int, ...] = ()
    widened: bool = False  # As in BundleEntry.


class ShardEncoder:
    """A shard as a stream. Once that has ended, `entries` says where each array is in it."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self.entries: list[BundleEntry] = []
        # A cycle through the generator would keep a whole old copy of the state until a garbage collection.
        self._contents = ShardEncoder._encode(weakref.proxy(self), arrays)
        self._rest: Array = np.empty(0, np.uint8)
        self._crc = 0

    def readinto(self, buffer: Array) -> int:
        """Fills `buffer` with the next bytes, and returns their number. It falls short only at the end."""
        filled = 0
        while filled < len(buffer):
            if not len(self._rest):
                if (following := next(self._contents, None)) is None:
                    break
                self._rest = following
            part = buffer[filled : filled + len(self._rest)]
            part[:], self._rest = self._rest[: len(part)], self._rest[len(part) :]
            # Summing the copy keeps the checksum true even if a user's array changes meanwhile.
            self._crc = checksum.extend(self._crc, part)
            filled += len(part)
        return filled

    def chunks(self) -> Iterator[Array]:
        """The rest of the stream. Each chunk is overwritten by the next."""
        buffer = np.empty(_STEP_BYTES, np.uint8)
        while size := self.readinto(buffer):
            yield buffer[:size]

    def _encode(self, arrays: Iterable[Array]) -> Iterator[Array]:
        offset = 0
        for array in arrays:
            self._crc = 0
            content, crc = (
                _encode_strings(array) if array.dtype == dtypes.string else (tensor_codec.to_bytes(array), None)
            )
            yield content
            self.entries.append(
                BundleEntry(
                    dtype=dtypes.NUMBERS[array.dtype],
                    shape=tensor_codec.shape_to_proto(array.shape),
                    offset=offset,
                    size=len(content),
                    checksum=checksum.mask(self._crc if crc is None else crc),
                )
            )
            offset += len(content)


def checksum_of(array: Array) -> int:
    """Covers the shape too, unlike the checksum in an index."""
    content = _encode_strings(array)[0] if array.dtype == dtypes.string else tensor_codec.to_bytes(array)
    return checksum.extend(checksum.extend(0, str(array.shape).encode()), content)


def lengths_crc(lengths: Iterable[int]) -> int:
    """A string tensor's checksum starts with its lengths as integers, not as the varints that are stored."""
    return checksum.extend(0, b"".join(length.to_bytes(8 if length >> 32 else 4, "little") for length in lengths))


def _encode_strings(array: Array) -> tuple[Array, int]:
    strings = array.ravel().tolist()
    lengths = list(map(len, strings))
    crc = lengths_crc(lengths)
    head = b"".join(map(tensor_codec.varint, lengths))
    content = np.frombuffer(b"".join([head, struct.pack("<I", checksum.mask(crc)), *strings]), np.uint8)
    return content, checksum.extend(crc, content[len(head) :])


def build_index(shards: Sequence[Iterable[tuple[Place, BundleEntry]]]) -> bytes:
    entries: dict[bytes, BundleEntry] = {}
    for number, shard in enumerate(shards):
        for place, entry in shard:
            entry.shard, entry.widened = number, place.widened
            key = place.name.encode(errors="surrogateescape")
            if place.part is not None:
                stored = slices.part_slice(place.part, len(place.shape))
                whole = BundleEntry(dtype=entry.dtype, shape=tensor_codec.shape_to_proto(place.shape))
                whole.widened = place.widened
                entries.setdefault(key, whole).slices.append(stored)
                key = slices.slice_key(key, stored)
            entries[key] = entry
    header = BundleHeader(num_shards=len(shards), version=BundleHeader.Version(producer=VERSION))
    return build_table({b"": header.SerializeToString()} | {k: v.SerializeToString() for k, v in entries.items()})
