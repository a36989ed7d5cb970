"""Paths and URLs as plain text, and the check that keeps a worker under its roots."""

import os
import posixpath
import re
from collections.abc import Sequence
from typing import TypeAlias

from eagerly_core.errors import InvalidArgumentError, PermissionDeniedError

PathLike: TypeAlias = str | os.PathLike[str]

SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*")
_URL = re.compile(f"({SCHEME.pattern})://")
_CHAINED = re.compile(f"::{SCHEME.pattern}://|^{SCHEME.pattern}://.*::")


def as_text(path: PathLike) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidArgumentError(f"{path!r:.200} is not a path; give a file name or a URL such as gs://bucket/name")
    return text


def scheme_of(path: PathLike) -> str:
    """The scheme of a URL, in lower case. That of a plain path is "file"."""
    match = _URL.match(as_text(path))
    return match[1].lower() if match else "file"


def normalize(path: PathLike) -> str:
    """An absolute local path, or a URL with no trailing slash. `..` stays, as what it means depends on links."""
    text = as_text(path)
    if _CHAINED.search(text):
        raise PermissionDeniedError(f"{text} is a chained URL, and those are refused; name the file itself")
    scheme, rest = scheme_of(text), _URL.sub("", text, count=1) if _URL.match(text) else text
    if scheme != "file":
        return f"{scheme}://{rest.rstrip('/') or rest[:1]}"
    rest = os.path.expanduser(rest)
    return (rest if os.path.isabs(rest) else os.path.join(os.getcwd(), rest)).rstrip("/") or "/"


def join(directory: PathLike, *names: str) -> str:
    return posixpath.join(as_text(directory), *names)


def split(path: PathLike) -> tuple[str, str]:
    """The directory and the last name of a path or URL. A bare name is in "."."""
    text = as_text(path)
    match = _URL.match(text)
    start = match.end() if match else 0
    directory, name = posixpath.split(text[start:])
    return text[:start] + directory or ".", name


def check_allowed(path: str, roots: Sequence[str] | None, *, entry: bool = False) -> None:
    """Raises unless a normalized path leads under one of `roots`. None allows everything.

    With `entry` the name itself must lie there too: deleting or renaming a link does not follow it.
    """
    if roots is None:
        return
    places = [_resolved(path)]
    if entry:
        directory, name = split(path)
        places.append(join(_resolved(directory), name))
    # A store, or a proxy before it, may or may not collapse dots, so no URL with them is trusted.
    has_dots = scheme_of(path) != "file" and ".." in path.split("/")
    resolved_roots = [_resolved(normalize(root)) for root in roots]
    if has_dots or not all(any(_is_under(place, root) for root in resolved_roots) for place in places):
        allowed = f"only {', '.join(roots)}" if roots else "no files"
        raise PermissionDeniedError(
            f"{path} leads outside what this worker may use ({allowed}); start it with --allow-path ROOT"
        )


def _resolved(path: str) -> str:
    return os.path.realpath(path) if scheme_of(path) == "file" else path


def _is_under(path: str, root: str) -> bool:
    return path == root or path.startswith(root if root.endswith("/") else root + "/")
