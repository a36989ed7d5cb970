"""`with eg.device(...)` blocks that a generator yields inside. They hold for it, and not for whoever reads from it.

The exception is a generator that sets something up, such as a context manager or a test fixture. Its block is meant for
the code that runs until it is resumed.
"""

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import Any

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}

# By the generator's frame, outermost first.
open_blocks: dict[FrameType, list["GeneratorBlock"]] = {}


class GeneratorBlock:
    """`changes` are fields of the scope."""

    def __init__(self, frame: FrameType, changes: dict[str, Any]) -> None:
        self.changes = changes
        self._frame: Any = frame
        self._starter = _outermost(frame).f_back if _yields_once(frame.f_code) else None

    def open(self) -> None:
        open_blocks.setdefault(self._frame, []).append(self)

    def close(self) -> None:
        open_blocks[self._frame].remove(self)
        if not open_blocks[self._frame]:
            del open_blocks[self._frame]
        self._frame = self._starter = None

    @property
    def is_set_up(self) -> bool:
        """Whether the generator has only one yield, and the function that ran it to there has returned."""
        return self._starter is not None and _doing(self._starter).startswith("RETURN")


def generator_block(frame: FrameType, changes: dict[str, Any]) -> GeneratorBlock | None:
    """The block, if the `with` statement that led to `frame` is in a generator."""
    while (driver := _outermost(frame).f_back) is not None:
        is_manager = frame.f_code.co_flags & _GENERATOR and driver.f_code.co_name in _ENTERING
        if not is_manager and frame.f_code.co_name not in _ENTERING:
            break
        frame = driver
    return GeneratorBlock(frame, changes) if frame.f_code.co_flags & _GENERATOR else None


def _outermost(frame: FrameType) -> FrameType:
    """The generator that leads to this frame by `yield from`, or else the frame itself."""
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back and _doing(frame.f_back) == "SEND":
        frame = frame.f_back
    return frame


def _doing(frame: FrameType) -> str:
    """The name of the instruction that a frame is running, or ran last."""
    at = frame.f_lasti
    while at > 0 and dis.opname[frame.f_code.co_code[at]] == "CACHE":
        at -= 2
    return dis.opname[frame.f_code.co_code[at]]


def blocks_that_hold(entered_here: list[GeneratorBlock]) -> list[GeneratorBlock]:
    """Those of this thread's or task's blocks that were set up, then those of the generators that are running in it."""
    running: list[GeneratorBlock] = []
    # A suspended generator's frame has no caller, which spares its reader the walk.
    if any(each.f_back is not None for each in list(open_blocks)):
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            running[:0] = open_blocks.get(frame, ())
            frame = frame.f_back
    return [*(block for block in entered_here if block.is_set_up and block not in running), *running]


@functools.lru_cache(maxsize=256)
def _yields_once(code: CodeType) -> bool:
    listed = list(dis.get_instructions(code))
    yields = [each.offset for each in listed if each.opname == "YIELD_VALUE"]
    loops = [range(each.argval, each.offset) for each in listed if "JUMP_BACKWARD" in each.opname]
    return len(yields) == 1 and not any(yields[0] in loop for loop in loops)
