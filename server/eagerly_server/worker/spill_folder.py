"""A worker's private folder on disk, whose files last as long as the objects that stand for them."""

import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
from pathlib import Path

from eagerly_core.dtypes import Array
from eagerly_core.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError

_PREFIX = "eagerly-spill-"
_SYNCED_BYTES = 64 << 20


class SpillFolder:
    """It is made at the first write, and locked while its worker lives. So one that is not locked may be removed."""

    def __init__(self, parent: str | None) -> None:
        self.sizes: dict[str, int] = {}  # Of the files, by path.
        self.owner = os.getpid()
        self._parent = _default_parent() if parent is None else _checked(parent)
        self._path: Path | None = None
        self._closed = False
        self._locks = contextlib.ExitStack()
        self._numbers = itertools.count()
        for folder in self._parent.glob(f"{_PREFIX}*") if self._parent else ():
            with contextlib.suppress(OSError):
                _remove_if_abandoned(folder)

    @property
    def nbytes(self) -> int:
        return sum(list(self.sizes.values()))

    def write(self, data: Array) -> "SpillFile":
        """Takes contiguous bytes. Only one thread may write at a time."""
        if self._parent is None or self._closed:
            raise ResourceExhaustedError("it has no folder on disk to spill to; give it a --spill-dir")
        try:
            self._path = self._path or self._make(self._parent)
            return SpillFile(self, str(self._path / str(next(self._numbers))), data)
        except OSError as error:
            raise ResourceExhaustedError(f"it cannot spill to {self._parent}: {error.strerror}") from None

    def close(self) -> None:
        self._closed = True
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)
        self._locks.close()

    def _make(self, parent: Path) -> Path:
        while True:
            path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            # A worker that starts just now may remove the folder before it is locked.
            with contextlib.suppress(FileNotFoundError):
                # NFS locks only files, and systemd's cleaner of temporary files spares only a locked folder.
                for locked, flags in (path / "lock", os.O_RDWR | os.O_CREAT), (path, os.O_RDONLY):
                    self._locks.callback(os.close, fd := os.open(locked, flags, 0o600))
                    with contextlib.suppress(OSError):
                        fcntl.flock(fd, fcntl.LOCK_EX)
                return path


class SpillFile:
    def __init__(self, folder: SpillFolder, path: str, data: Array) -> None:
        self.nbytes = data.nbytes
        self._folder, self._path = folder, path
        try:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                for start in range(0, self.nbytes, _SYNCED_BYTES):
                    if start:
                        # Pages that await the disk count against a cgroup, so they must not pile up.
                        os.fsync(file.fileno())
                    file.write(data[start : start + _SYNCED_BYTES].data)
        except OSError:
            self.__del__()
            raise
        folder.sizes[path] = self.nbytes

    def read_into(self, data: Array, offset: int) -> None:
        try:
            with open(self._path, "rb") as file:
                file.seek(offset)
                if file.readinto(data.data) != data.nbytes:
                    raise DataLossError(f"a spilled tensor is lost, because {self._path} was cut short")
        except OSError as error:
            raise DataLossError(f"cannot read a spilled tensor from {self._path}: {error.strerror}") from None

    def __del__(self) -> None:
        if os.getpid() == self._folder.owner:  # A kernel may have forked.
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            self._folder.sizes.pop(self._path, None)


def _remove_if_abandoned(folder: Path) -> None:
    if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
        with open(folder / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def _checked(parent: str) -> Path:
    with contextlib.suppress(OSError):
        os.makedirs(parent, 0o700, exist_ok=True)
    if not _is_writable(parent):
        raise InvalidArgumentError(f"--spill-dir {parent} is not a folder that this user can write to")
    return Path(parent).absolute()


def _default_parent() -> Path | None:
    """/tmp is often in memory, where spilling would free nothing."""
    choices = (os.environ.get("TMPDIR", ""), "/var/tmp", "/tmp", os.path.expanduser("~/.cache"))
    return next((Path(each).absolute() for each in choices if _is_writable(each) and not _is_in_memory(each)), None)


def _is_writable(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)


def _is_in_memory(path: str) -> bool:
    device = os.stat(path).st_dev
    with contextlib.suppress(OSError):
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return mount.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs")
    return False
