"""Sorted tables in LevelDB's format. A bundle's index is one, and so is a v1 file.

Malformed input raises ValueError, to which callers add the file's name.

A table is its data blocks, an empty meta block, an index block and a footer:

    entry        three varints (bytes shared with the previous key, new key bytes, value bytes), new key bytes, value
    block        entries in key order; the uint32 offset of every 16th, which shares nothing; the uint32 count of those
    trailer      after each block: a compression byte, and the checksum of the block and that byte
    index block  for each data block, its last key, with its offset and size as varints
    footer       48 bytes: offset and size of the meta block and of the index block, zeros, and the magic number
"""

import bisect
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping

from eagerly_core.checkpoint import checksum
from eagerly_core.tensor_codec import read_varint, varint

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_TRAILER = struct.Struct("<BI")
_UNCOMPRESSED, _SNAPPY = 0, 1
_BLOCK_BYTES = 256 << 10
_RESTART_INTERVAL = 16
# No true block grows more than this many times, by Snappy or by spelling out the prefixes of its keys.
_LARGEST_GROWTH = 64


class Table:
    """Reads blocks as they are needed, through `read(offset, size)`."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._end = size - _FOOTER_BYTES
        footer = read(self._end, _FOOTER_BYTES) if self._end >= 0 else b""
        if not footer.endswith(_MAGIC):
            raise ValueError("it does not end as a checkpoint does, so it is cut short or another kind of file")
        _, after_meta = _read_handle(footer, 0)
        index = list(self._block(*_read_handle(footer, after_meta)[0]))
        self._last_keys = [key for key, _ in index]
        self._blocks = [_read_handle(handle, 0)[0] for _, handle in index]
        if sum(size for _, size in self._blocks) > self._end:
            raise ValueError("its blocks overlap")

    def get(self, key: bytes) -> bytes | None:
        position = bisect.bisect_left(self._last_keys, key)
        return dict(self._block(*self._blocks[position])).get(key) if position < len(self._blocks) else None

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        for offset, size in self._blocks:
            yield from self._block(offset, size)

    def _block(self, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
        if offset + size + _TRAILER.size > self._end:
            raise ValueError(f"a block of {size} bytes at offset {offset} lies outside the file")
        stored = memoryview(self._read(offset, size + _TRAILER.size))
        compression, expected = _TRAILER.unpack(stored[size:])
        if checksum.mask(checksum.extend(0, stored[: size + 1])) != expected:
            raise ValueError(f"the block at offset {offset} fails its checksum")
        if compression not in (_UNCOMPRESSED, _SNAPPY):
            raise ValueError(f"the block at offset {offset} has the unknown compression {compression}")
        return _entries(_uncompress(stored[:size]) if compression else bytes(stored[:size]))


def _read_handle(data: bytes, position: int) -> tuple[tuple[int, int], int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return (offset, size), position


def _uncompress(block: memoryview) -> bytes:
    size, _ = read_varint(block, 0)
    if size > _LARGEST_GROWTH * len(block):
        raise ValueError(f"a compressed block of {len(block)} bytes cannot hold {size}")
    import pyarrow  # Slow to import, and few checkpoints need it.

    try:
        return bytes(pyarrow.decompress(block, size, codec="snappy", asbytes=True))
    except OSError as error:
        raise ValueError(f"a block cannot be uncompressed: {error}") from None


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    key, position, room = b"", 0, _LARGEST_GROWTH * len(block)
    while position < end:
        shared, position = read_varint(block, position)
        fresh, position = read_varint(block, position)
        size, position = read_varint(block, position)
        room -= shared
        if shared > len(key) or position + fresh + size > end or room < 0:
            raise ValueError("an entry does not fit its block")
        key = key[:shared] + block[position : position + fresh]
        position += fresh + size
        yield key, block[position - size : position]
    if position != end:
        raise ValueError("a block is too short for its restart points")


def build_table(entries: Mapping[bytes, bytes]) -> bytes:
    out = bytearray()

    def append(items: Iterable[tuple[bytes, bytes]]) -> bytes:
        block = _build_block(items)
        handle = varint(len(out)) + varint(len(block))
        crc = checksum.extend(0, block + bytes([_UNCOMPRESSED]))
        out.extend(block + _TRAILER.pack(_UNCOMPRESSED, checksum.mask(crc)))
        return handle

    index = [(items[-1][0], append(items)) for items in _blockfuls(sorted(entries.items()))]
    handles = append([]) + append(index)
    return bytes(out + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC)


def _blockfuls(items: list[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    start = size = 0
    for stop, (key, value) in enumerate(items, 1):
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES or stop == len(items):
            yield items[start:stop]
            start, size = stop, 0


def _build_block(items: Iterable[tuple[bytes, bytes]]) -> bytes:
    block, restarts, previous = bytearray(), [0], b""
    for count, (key, value) in enumerate(items):
        if count and count % _RESTART_INTERVAL == 0:
            restarts.append(len(block))
            previous = b""
        shared = len(os.path.commonprefix([previous, key]))  # noqa: RUF071
        block += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        previous = key
    return bytes(block) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
