"""Putting a bundle in place, so that its prefix has a whole checkpoint at every moment.

A shard's name holds the number of shards, and the index says which number that is. So a new bundle
takes another number than the one that it replaces, with an empty shard if need be. The two then lie
side by side, and renaming the index is the one step that switches from the old to the new.

Savers on other machines may be at the same prefix. So only whoever holds the claim on a number may write or delete
the shards that have it, or publish an index that names it.
"""

import contextlib
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from eagerly_core import fs
from eagerly_core.checkpoint.bundle import index_path, shard_count, shard_path
from eagerly_core.checkpoint.claims import claim
from eagerly_core.checkpoint.writer import Place, build_index
from eagerly_core.errors import AbortedError, DataLossError, EagerlyError, NotFoundError
from eagerly_protos.v1.checkpoint_pb2 import BundleEntry

# A file that belongs to a prefix, other than its index: a shard, or a part of a draft.
PART = re.compile(r"(?P<prefix>.+)\.(data-\d{5,}-of-(?P<count>\d{5,})|saving-[0-9a-f]{12}(-\d+)?)", re.DOTALL)
# Far longer than a store takes to copy shards. What a saver that died on another machine left stays for this long.
_CLAIM_SECONDS = 24 * 3600


def write_file(files: fs.Files, path: str, chunks: Iterable[Any]) -> None:
    with files.create(path) as file:
        for chunk in chunks:
            file.write(chunk)
        file.sync()


class Draft:
    """A bundle that is being written, under names that no other save uses. A `with` block cleans up after it.

    The `marker` file exists while the draft is wanted. A worker that sees it shares the saver's store.
    """

    def __init__(self, files: fs.Files, prefix: str) -> None:
        self._files = files
        self._prefix = prefix
        self.marker = f"{prefix}.saving-{secrets.token_hex(6)}"

    def __enter__(self) -> "Draft":
        # What a killed save left may be what has filled the disk. Shards with no index to judge by stay for now.
        delete_drafts(self._files, self._prefix)
        if _count_in_use(self._files, self._prefix):
            delete_unused_shards(self._files, self._prefix)
        write_file(self._files, self.marker, [])
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(EagerlyError):
            own = [path for path, _ in _parts(self._files, self._prefix) if path.startswith(self.marker)]
            delete_all(self._files, own)

    def shard(self, number: int) -> str:
        return f"{self.marker}-{number}"

    def commit(self, shards: Sequence[Iterable[tuple[Place, BundleEntry]]]) -> None:
        """Takes what each shard holds, once all of them are written and synced."""
        try:
            for count in itertools.count(max(1, len(shards))):
                with _claim_unused(self._files, self._prefix, count) as is_ours:
                    self._check_wanted()
                    if is_ours:
                        self._publish(shards, count)
                        break
        except (NotFoundError, AbortedError):
            self._check_wanted()
            raise
        # The save has succeeded, whatever happens now. The next one deletes what this one could not.
        with contextlib.suppress(EagerlyError):
            delete_unused_shards(self._files, self._prefix)

    def _publish(self, shards: Sequence[Iterable[tuple[Place, BundleEntry]]], count: int) -> None:
        files, index = self._files, self.shard(count)
        for number in range(len(shards), count):
            write_file(files, self.shard(number), [])
        write_file(files, index, [build_index([*shards, *[()] * (count - len(shards))])])
        self._check_wanted()
        for number in range(count):
            files.replace(self.shard(number), shard_path(self._prefix, number, count))
        files.replace(index, index_path(self._prefix))

    def _check_wanted(self) -> None:
        if not self._files.exists(self.marker):
            raise AbortedError(f"another process began to save to {self._prefix} too, so this save was given up")


def delete_drafts(files: fs.Files, prefix: str) -> None:
    """A save that is still at work on one gives up. Its marker sorts first, and so goes first."""
    delete_all(files, [path for path, count in _parts(files, prefix) if count is None])


def delete_unused_shards(files: fs.Files, prefix: str) -> None:
    """Deletes the shards that the index does not name, unless a save is putting them in place."""
    parts = _parts(files, prefix)
    for count in {count for _, count in parts if count is not None} - {_count_in_use(files, prefix)}:
        with _claim_unused(files, prefix, count) as is_ours:
            if is_ours:
                delete_all(files, [path for path, each in parts if each == count])


@contextlib.contextmanager
def _claim_unused(files: fs.Files, prefix: str, count: int) -> Iterator[bool]:
    with claim(files, f"{prefix}.of-{count}", _CLAIM_SECONDS) as is_ours:
        # The index is read after the claim is made, since until then a rival could publish this number.
        yield is_ours and _count_in_use(files, prefix) != count


def _count_in_use(files: fs.Files, prefix: str) -> int:
    """The number of shards in the index, or 0 if that is missing or damaged."""
    try:
        return shard_count(files, prefix)
    except (NotFoundError, DataLossError):
        return 0


def _parts(files: fs.Files, prefix: str) -> list[tuple[str, int | None]]:
    """The prefix's files but for its index: each shard with its bundle's count, and drafts with None."""
    directory, name = fs.split(prefix)
    matches = filter(None, map(PART.fullmatch, files.list_directory(directory)))
    return [
        (prefix + match[0][len(name) :], int(match["count"]) if match["count"] else None)
        for match in matches
        if match["prefix"] == name
    ]


def delete_all(files: fs.Files, paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(NotFoundError):
            files.delete(path)
