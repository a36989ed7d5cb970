"""Which frames are the user's, and those at the place where a node is made."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType

_MOST_FRAMES = 6
_PACKAGES = ("eagerly", "eagerly_core", "eagerly_server", "eagerly_tensorflow")


class _LibraryFiles(dict[str, bool]):
    """A dict, because every remote op asks it about several frames."""

    def __missing__(self, filename: str) -> bool:
        if len(self) > 4096:
            self.clear()
        # A package that has not been imported has no frames.
        roots = tuple(path + os.sep for name in _PACKAGES for path in getattr(sys.modules.get(name), "__path__", ()))
        inside = self[filename] = filename.startswith(roots) or filename == contextlib.__file__
        return inside


in_library = _LibraryFiles()


def format_frames(frames: Iterable[tuple[str, int, str]]) -> str:
    """Takes the file, line and function of each frame, outermost first."""
    return "\n  ".join(f'File "{file}", line {line}, in {function}' for file, line, function in frames)


def user_frames(boundary: CodeType | None = None) -> str:
    """The innermost of the user's frames, up to any frame that runs `boundary`."""
    found: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(found) < _MOST_FRAMES and not (found and frame.f_code is boundary):
        if not in_library[frame.f_code.co_filename]:
            found.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return _formatted(tuple(found))


@functools.lru_cache(maxsize=1024)
def _formatted(innermost_first: tuple[tuple[str, int, str], ...]) -> str:
    return sys.intern(format_frames(reversed(innermost_first)))
