"""The one way in to every file system: each call checks its path, finds its scheme, and codes its errors."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any

from eagerly_core.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from eagerly_core.fs import paths, schemes
from eagerly_core.fs.base import FileSystem, Reader, Stat, Writer, copy_bytes
from eagerly_core.fs.failures import coded
from eagerly_core.fs.paths import PathLike

_REREADS = 3


class Files:
    """The files under `roots`, or all of them for None. A kernel passes `runtime.host.allowed_paths`."""

    def __init__(self, roots: Sequence[str] | None) -> None:
        self._roots = roots

    def check(self, path: PathLike, *, entry: bool = False) -> str:
        """The path in its normal form. Raises PermissionDeniedError if it leads outside the roots."""
        normal = paths.normalize(path)
        paths.check_allowed(normal, self._roots, entry=entry)
        return normal

    @contextlib.contextmanager
    def _using(self, action: str, path: PathLike, *needs: str) -> Iterator[tuple[FileSystem, str]]:
        normal = self.check(path, entry=action in ("delete", "move"))
        with coded(action, normal):
            system = schemes.find(paths.scheme_of(normal))
            if any(need not in system.supports for need in needs):
                raise UnimplementedError(
                    f"cannot {action} {normal}: its file system supports only {', '.join(sorted(system.supports))}"
                )
            yield system, normal

    def stat(self, path: PathLike) -> Stat:
        with self._using("find", path) as (system, normal):
            return system.stat(normal)

    def _find(self, path: PathLike) -> Stat | None:
        try:
            return self.stat(path)
        except NotFoundError:
            return None

    def peek(self, path: PathLike) -> Stat | None:
        """For a guess at a name: None also if that is refused, as S3 does for missing names that may not be listed."""
        try:
            return self._find(path)
        except PermissionDeniedError:
            return None

    def exists(self, path: PathLike) -> bool:
        return self._find(path) is not None

    def is_directory(self, path: PathLike) -> bool:
        stat = self._find(path)
        return stat is not None and stat.is_directory

    def list_directory(self, path: PathLike) -> list[str]:
        """The names directly in a directory, sorted."""
        with self._using("list", path, "list") as (system, normal):
            if not system.stat(normal).is_directory:
                raise FailedPreconditionError(f"cannot list {normal}: it is a file")
            return sorted(system.list(normal))

    def glob(self, pattern: PathLike) -> list[str]:
        """The paths that match, sorted. `*` and `?` match within a name, `**` any depth; brackets are plain.

        As in a shell, a wildcard does not match a name's leading dot.
        """
        text = paths.as_text(pattern)
        wildcard = re.search(r"[*?]", text)
        if wildcard is None:
            return [text] if self.exists(text) else []
        start = text.rfind("/", 0, wildcard.start()) + 1
        self.check(text[:start] or ".")
        names = [name for name in text[start:].split("/") if name]
        return sorted(set(self._matches(text[:start], [*names, "*"] if names[-1] == "**" else names, ())))

    def _matches(self, directory: str, names: Sequence[str], above: tuple[Any, ...]) -> Iterator[str]:
        """`above` holds the directories that `**` is already inside, so that a link to one ends the walk."""
        stat = self._find(directory or ".")
        if stat is None or not stat.is_directory or (stat.version is not None and stat.version in above):
            return
        first, rest = names[0], names[1:]
        if first == "**":
            yield from self._matches(directory, rest, ())
        found = [first]
        if "*" in first or "?" in first:
            wanted = first.replace("[", "[[]")
            listed = self.list_directory(directory or ".")
            found = [
                name for name in listed if fnmatch.fnmatchcase(name, wanted) and (name[0] != "." or first[0] == ".")
            ]
        for name in found:
            path = directory + name
            # What a wildcard meets outside the roots is left out, and not reported.
            with contextlib.suppress(*([] if name == first else [PermissionDeniedError])):
                self.check(path)
                if first == "**":
                    yield from self._matches(path + "/", names, (*above, stat.version))
                elif rest:
                    yield from self._matches(path + "/", rest, ())
                elif name != first or self.exists(path):
                    yield path

    def open(self, path: PathLike) -> Reader:
        with self._using("read", path, "read") as (system, normal):
            return system._open(normal)

    def create(self, path: PathLike, *, append: bool = False, atomic: bool = False) -> Writer:
        """Opens a file for writing. An `atomic` one appears, whole and synced, only when it is closed."""
        if append and atomic:
            raise InvalidArgumentError("a file cannot be both appended to and atomic")
        with self._using("write", path, "write") as (system, normal):
            return system._create(normal, append=append, atomic=atomic)

    def read_bytes(self, path: PathLike) -> bytes:
        """One whole version of a file. If the file changes meanwhile, it is read again."""
        for _ in range(_REREADS):
            with contextlib.suppress(AbortedError):
                return self._read_whole(path)
        return self._read_whole(path)

    def _read_whole(self, path: PathLike) -> bytes:
        with self.open(path) as reader:
            try:
                return reader.read()
            finally:
                reader.check_unchanged()

    def write_bytes(self, path: PathLike, data: Any) -> None:
        """Makes or replaces a file, atomically."""
        with self.create(path, atomic=True) as writer:
            writer.write(data)

    def copy(self, source: PathLike, target: PathLike, *, overwrite: bool = False) -> None:
        """Copies a file, also between schemes."""
        with self.open(source) as reader:
            if not overwrite and self.exists(target):
                raise AlreadyExistsError(f"cannot copy to {target}: it already exists; pass overwrite=True")
            with self.create(target, atomic=True) as writer:
                copy_bytes(reader, writer)

    def replace(self, source: PathLike, target: PathLike) -> None:
        """Moves a file within its scheme, over any file at `target`, which changes all at once."""
        new = self.check(target, entry=True)
        with self._using("move", source, "read", "write", "delete") as (system, old):
            if paths.scheme_of(old) != paths.scheme_of(new):
                raise UnimplementedError(f"cannot move {old} to {new}, which has another scheme; copy it")
            for path, stat in ((old, system.stat(old)), (new, self.peek(new))):
                if stat is not None and stat.is_directory:
                    raise FailedPreconditionError(f"cannot move {old} to {new}: {path} is a directory")
            if old != new:
                with coded(f"move {old} to", new):
                    system.replace(old, new)
                system._forget(old)
                system._forget(new)

    def delete(self, path: PathLike) -> None:
        """Deletes a file."""
        with self._using("delete", path, "delete") as (system, normal):
            system.delete(normal)
            system._forget(normal)

    def make_directory(self, path: PathLike) -> None:
        """Makes one new directory."""
        with self._using("make", path, "directories") as (system, normal):
            if self.exists(normal):
                raise FileExistsError
            system.make_directory(normal)

    def make_directories(self, path: PathLike) -> None:
        """Makes a directory and those above it, where they are missing and the file system has any."""
        with self._using("make", path) as (system, normal):
            if "directories" not in system.supports or self.is_directory(normal):
                return
            parent, name = paths.split(normal)
            if name and not parent.endswith("://"):
                # Rights in a store may start at this prefix, and it needs no directories above.
                with contextlib.suppress(*([] if paths.scheme_of(normal) == "file" else [PermissionDeniedError])):
                    self.make_directories(parent)
            try:
                self.make_directory(normal)
            except AlreadyExistsError:
                if not self.is_directory(normal):  # Another process may have made it just now.
                    raise FailedPreconditionError(f"cannot make the directory {normal}: it is a file") from None

    def delete_directory(self, path: PathLike) -> None:
        """Deletes a directory that is empty."""
        with self._using("delete", path, "directories") as (system, normal):
            if self.list_directory(normal):
                raise FailedPreconditionError(f"cannot delete {normal}: the directory is not empty")
            system.delete_directory(normal)
