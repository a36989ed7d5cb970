"""Reading v2 checkpoints: an index of tensors, and shards that hold their bytes."""

import collections
import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from eagerly_core import dtypes, fs
from eagerly_core.checkpoint import checksum, slices
from eagerly_core.checkpoint.reader import Fill, Reader, Stored, blaming, copy_box
from eagerly_core.checkpoint.slices import Box, Part
from eagerly_core.checkpoint.table import Table
from eagerly_core.checkpoint.writer import VERSION, lengths_crc
from eagerly_core.dtypes import Array
from eagerly_core.errors import NotFoundError, UnimplementedError
from eagerly_core.tensor_codec import read_varint
from eagerly_protos.v1.checkpoint_pb2 import BundleEntry, BundleHeader

_OPEN_SHARDS = 64
_LOCAL_STEP = 1 << 20  # Still in the CPU's cache when it is summed.
_STORE_STEP = 8 << 20  # Worth a request.


def index_path(prefix: str) -> str:
    return f"{prefix}.index"


def shard_path(prefix: str, number: int, count: int) -> str:
    return f"{prefix}.data-{number:05}-of-{count:05}"


def shard_count(files: fs.Files, prefix: str) -> int:
    with files.open(index_path(prefix)) as index, blaming(index.path):
        return _header(Table(index.read_at, index.size).items()).num_shards


def _header(items: Iterator[tuple[bytes, bytes]]) -> BundleHeader:
    key, value = next(items, (None, b""))
    if key != b"":
        raise ValueError("it has no header")
    return BundleHeader.FromString(value)


class BundleReader(Reader):
    def __init__(self, files: fs.Files, prefix: str) -> None:
        super().__init__(prefix, index_path(prefix))
        self._entries: dict[bytes, BundleEntry] = {}
        self._open = functools.lru_cache(_OPEN_SHARDS)(files.open)
        with files.open(index_path(prefix)) as index, blaming(index.path):
            self._load(Table(index.read_at, index.size).items())

    def _load(self, items: Iterator[tuple[bytes, bytes]]) -> None:
        header = _header(items)
        if header.big_endian or header.version.min_consumer > VERSION:
            raise UnimplementedError(f"{self.path} is big-endian or of a later format; save it again with TensorFlow")
        self._count = header.num_shards
        if fs.scheme_of(self.path) == "file" and self._count <= _OPEN_SHARDS:
            # An open file can still be read after a later save has deleted it.
            for number in range(self._count):
                with contextlib.suppress(NotFoundError):
                    self._shard(number)
        digest = hashlib.sha256()
        for key, value in items:
            digest.update(key + value)
            entry = self._entries[key] = BundleEntry.FromString(value)
            if not key.startswith(b"\0"):
                name = key.decode(errors="surrogateescape")
                self.tensors[name] = Stored.of(entry.dtype, entry.shape)
                if entry.widened:
                    self.widened.add(name)
        self.fingerprint = digest.hexdigest()

    def _shard(self, number: int) -> fs.Reader:
        if not 0 <= number < self._count:
            raise ValueError(f"it names shard {number} of {self._count}")
        return self._open(shard_path(self.path, number, self._count))

    def _slices(self, name: str) -> list[tuple[Box, BundleEntry | None]]:
        key, shape = name.encode(errors="surrogateescape"), self.tensors[name].shape
        entry = self._entries[key]
        if not entry.slices:
            return [(slices.whole(shape), entry)]
        return [(slices.box_of(each, shape), self._entries.get(slices.slice_key(key, each))) for each in entry.slices]

    def _prepare(self, name: str, wanted: Sequence[tuple[Box, BundleEntry | None]]) -> list[Fill]:
        tensor = self.tensors[name]
        fills: list[Fill] = []
        claimed = collections.Counter[int]()
        for box, entry in wanted:
            stored = tensor._replace(shape=tuple(map(len, box)))
            if entry is None or Stored.of(entry.dtype, entry.shape) != stored:
                raise ValueError(f"it lacks a slice of {stored}")
            count, is_string = math.prod(stored.shape), stored.dtype == dtypes.string
            if entry.offset < 0 or (entry.size < count if is_string else entry.size != count * stored.dtype.itemsize):
                raise ValueError(f"{entry.size} bytes at offset {entry.offset} cannot hold {stored}")
            claimed[entry.shard] += entry.size
            shard = self._shard(entry.shard)
            needed = max(entry.offset + entry.size, claimed[entry.shard])
            with blaming(shard.path, name):
                if needed > shard.size:
                    raise ValueError(f"it has {shard.size} bytes, but its index needs at least {needed}")
            fills.append(functools.partial(self._fill, name, entry, stored))
        return fills

    def stream(self, name: str, part: Part | None, spare: Callable[[], Array]) -> Iterator[Array]:
        wanted, found = self._find(name, part)
        if not wanted or any(box[1:] != wanted[1:] for box, _, _ in found):  # Only whole rows lie in order.
            yield from super().stream(name, part, spare)
            return
        row_bytes = math.prod(map(len, wanted[1:])) * self.tensors[name].dtype.itemsize
        for box, entry, _ in sorted(found, key=lambda each: each[0][0].start):
            common, shard = slices.intersect(box, wanted)[0], self._shard(entry.shard)
            start = (common.start - box[0].start) * row_bytes
            with blaming(shard.path, name):
                yield from _read_numbers(shard, entry, range(start, start + len(common) * row_bytes), spare)

    def _fill(self, name: str, entry: BundleEntry, stored: Stored, target: Array, box: Box) -> None:
        shard = self._shard(entry.shard)
        with blaming(shard.path, name):
            if stored.dtype == dtypes.string:
                copy_box(_read_strings(shard, entry, stored.shape), target, box)
            elif target.flags.c_contiguous and target.shape[1:] == stored.shape[1:]:
                start = box[0].start * math.prod(stored.shape[1:]) * stored.dtype.itemsize if box else 0
                content = target.reshape(-1).view(np.uint8)
                list(_read_numbers(shard, entry, range(start, start + len(content)), lambda: content))
            else:
                _sift(shard, entry, stored, target, box)


def _step(shard: fs.Reader) -> int:
    return _LOCAL_STEP if fs.scheme_of(shard.path) == "file" else _STORE_STEP


def _sift(shard: fs.Reader, entry: BundleEntry, stored: Stored, target: Array, box: Box) -> None:
    """Reads an entry through a small buffer, and keeps the elements that lie in `box`."""
    buffer = np.empty(min(_step(shard), entry.size), np.uint8)
    position, crc = entry.offset, 0
    for block in slices.in_stored_order(stored.shape, len(buffer) // stored.dtype.itemsize):
        content = buffer[: math.prod(slices.sizes(block)) * stored.dtype.itemsize]
        shard.read_into(position, content)
        position, crc = position + len(content), checksum.extend(crc, content)
        if all(common := slices.intersect(block, box)):
            place = target[slices.as_index(slices.within(common, box))]
            copy_box(content.view(stored.dtype).reshape(slices.sizes(block)), place, slices.within(common, block))
    _check(crc, entry)


def _read_numbers(shard: fs.Reader, entry: BundleEntry, kept: range, spare: Callable[[], Array]) -> Iterator[Array]:
    """Sums all of an entry's bytes, and gives those that are `kept`, each piece in the start of a `spare` buffer."""
    step = _step(shard)
    scratch = np.empty(min(step, entry.size - len(kept)), np.uint8)
    position, crc = 0, 0
    while position < entry.size:
        if is_kept := position in kept:
            piece = spare()[: kept.stop - position]
        else:
            piece = scratch[: (kept.start if position < kept.start else entry.size) - position]
        for start in range(0, len(piece), step):
            shard.read_into(entry.offset + position + start, part := piece[start : start + step])
            crc = checksum.extend(crc, part)
        position += len(piece)
        if is_kept:
            yield piece
    _check(crc, entry)


def _read_strings(shard: fs.Reader, entry: BundleEntry, shape: tuple[int, ...]) -> Array:
    content = shard.read_at(entry.offset, entry.size)
    lengths, position = [], 0
    for _ in range(math.prod(shape)):
        length, position = read_varint(content, position)
        lengths.append(length)
    if position + 4 + sum(lengths) != len(content):
        raise ValueError("the lengths of its strings do not add up")
    _check(checksum.extend(lengths_crc(lengths), memoryview(content)[position:]), entry)
    position += 4
    strings = np.empty(len(lengths), object)
    for number, length in enumerate(lengths):
        strings[number] = content[position : position + length]
        position += length
    return strings.reshape(shape)


def _check(crc: int, entry: BundleEntry) -> None:
    if checksum.mask(crc) != entry.checksum:
        raise ValueError("the data does not match the checksum in the index")
