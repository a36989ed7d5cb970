"""Claims, by which savers on different machines keep off each other's files, on stores that have no locks.

A saver writes an empty file that names what it claims, and then lists the directory. Of two that claim the same
thing, at least one sees the other's file. Nobody waits: whoever sees a rival does without.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from eagerly_core import fs
from eagerly_core.errors import EagerlyError

_CLAIM = re.compile(
    r"(?P<subject>.+)\.claim-(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-(?P<expires>\d+)-[0-9a-f]{8}", re.DOTALL
)


@contextlib.contextmanager
def claim(files: fs.Files, subject: str, seconds: int) -> Iterator[bool]:
    """Gives whether the block has the path `subject` to itself. A claim ends after `seconds`, or with its process."""
    directory, name = fs.split(subject)
    own = f"{name}.claim-{_machine()}-{os.getpid()}-{int(time.time()) + seconds}-{secrets.token_hex(4)}"
    try:
        files.create(fs.join(directory, own)).close()
        yield not any(each["subject"] == name and each[0] != own for each in _live_claims(files, directory))
    finally:
        with contextlib.suppress(EagerlyError):
            files.delete(fs.join(directory, own))


def _live_claims(files: fs.Files, directory: str) -> list[re.Match[str]]:
    """It also deletes the claims that have ended."""
    live = []
    for found in filter(None, map(_CLAIM.fullmatch, files.list_directory(directory))):
        if time.time() < int(found["expires"]) and (found["machine"] != _machine() or _runs(int(found["pid"]))):
            live.append(found)
        else:
            with contextlib.suppress(EagerlyError):
                files.delete(fs.join(directory, found[0]))
    return live


def _machine() -> str:
    """Equal for processes that can see each other's process ids, which containers on one host cannot."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:8]


def _runs(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
