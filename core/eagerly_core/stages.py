"""An exchange with peers as a generator of three stages, so that one thread can interleave several.

The first stage only sends, and so never waits. No peer waits for the last, which only receives.
"""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Stages: TypeAlias = Generator[None, None, T]


def finish(stages: Stages[T]) -> T:
    """Runs the stages that are left."""
    try:
        while True:
            next(stages)
    except StopIteration as end:
        result: T = end.value
        return result
