"""A bounded store of small values under slash-separated keys."""

import re
from collections.abc import Collection

from eagerly_core.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    ResourceExhaustedError,
)
from eagerly_protos.v1.coordination_pb2 import Entry
from eagerly_server.keys.disk import Disk

MAX_KEY_BYTES = 1024
MAX_VALUE_BYTES = 1 << 20
MAX_KEYS = 100_000
MAX_TOTAL_BYTES = 64 << 20
MAX_LIST_BYTES = 16 << 20

_INTEGER = re.compile(rb"[+-]?[0-9]{1,19}")


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InvalidArgumentError(f"{what} may have at most {limit:,} bytes, and this one has {size:,}")


def _normal(key: str, may_be_empty: bool = False) -> str:
    check_size("a key", len(key.encode()), MAX_KEY_BYTES)
    normal = "/".join(filter(None, key.split("/")))
    if not (normal or may_be_empty):
        raise InvalidArgumentError(f"the key {key!r} is empty; write one like 'run/step'")
    return normal


class Keys:
    """A change reaches the `disk` first, so one that fails there changes nothing."""

    def __init__(self, disk: Disk | None = None) -> None:
        self._disk = disk
        self._entries: dict[str, Entry] = {}
        self._writers: dict[str, frozenset[int]] = {}  # The clients whose work is in each value.
        for entry, writers in disk.entries() if disk else ():
            self._entries[entry.key], self._writers[entry.key] = entry, writers
        self._bytes = sum(entry.ByteSize() for entry in self._entries.values())

    def set(self, key: str, value: bytes, text: bool, overwrite: bool, client: int = 0) -> None:
        self._put(_normal(key), value, text, overwrite, frozenset([client]))

    def _put(self, key: str, value: bytes, text: bool, overwrite: bool, writers: frozenset[int]) -> None:
        check_size("a value", len(value), MAX_VALUE_BYTES)
        old = self._entries.get(key)
        if old is not None and not overwrite:
            raise AlreadyExistsError(f"the key {key!r} has a value; pass overwrite=True to replace it")
        entry = Entry(key=key, value=value, text=text)
        total = self._bytes + entry.ByteSize() - (0 if old is None else old.ByteSize())
        if total > MAX_TOTAL_BYTES or (old is None and len(self._entries) >= MAX_KEYS):
            raise ResourceExhaustedError(
                f"the coordination service holds at most {MAX_KEYS:,} keys and {MAX_TOTAL_BYTES >> 20} MiB; delete some"
            )
        if self._disk:
            self._disk.put(entry, writers)
        self._entries[key], self._writers[key], self._bytes = entry, writers, total

    def get(self, key: str) -> Entry | None:
        return self._entries.get(_normal(key))

    def list(self, prefix: str) -> list[Entry]:
        entries = [self._entries[key] for key in sorted(self._covered(_normal(prefix, may_be_empty=True)))]
        if sum(entry.ByteSize() + 4 for entry in entries) > MAX_LIST_BYTES:
            raise ResourceExhaustedError(
                f"the keys under {prefix!r} hold more than {MAX_LIST_BYTES >> 20} MiB; list a longer prefix"
            )
        return entries

    def delete(self, key: str) -> None:
        self._remove(self._covered(_normal(key)))

    def forget(self, dead: Collection[int]) -> None:
        """Removes the values that these clients wrote or added to. Call it when no client lives."""
        self._remove([key for key, writers in self._writers.items() if any(each in dead for each in writers)])
        self._writers.clear()

    def _remove(self, keys: Collection[str]) -> None:
        if self._disk:
            self._disk.remove(keys)
        for key in keys:
            self._bytes -= self._entries.pop(key).ByteSize()
            self._writers.pop(key, None)

    def increment(self, key: str, amount: int, client: int = 0) -> int:
        old, writers = self.get(key), self._writers.get(_normal(key), frozenset())
        if old is not None and not _INTEGER.fullmatch(old.value):
            raise FailedPreconditionError(f"the key {key!r} holds {old.value[:40]!r}, which is not an integer")
        total = amount + (0 if old is None else int(old.value))
        if not -(2**63) <= total < 2**63:
            raise OutOfRangeError(f"the key {key!r} would hold {total}, which does not fit in 64 bits")
        self._put(_normal(key), str(total).encode(), text=True, overwrite=True, writers=writers | {client})
        return total

    def _covered(self, prefix: str) -> tuple[str, ...]:
        below = f"{prefix}/" if prefix else ""
        return tuple(key for key in self._entries if key == prefix or key.startswith(below))
