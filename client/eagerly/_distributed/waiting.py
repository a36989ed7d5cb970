"""Waiting for every member before raising, so that no member's error is left to be reported later."""

from collections.abc import Callable, Iterable
from typing import Any

from eagerly_core.errors import EagerlyError


def outcomes(waits: Iterable[Callable[[], Any]], done: Callable[[int], None] = lambda _: None) -> list[Any]:
    """What each call returns, or its error. `done` gets the number of each as it ends."""
    results: list[Any] = []
    for number, wait in enumerate(waits):
        try:
            results.append(wait())
        except EagerlyError as error:
            results.append(error)
        done(number)
    return results


def raise_first(results: Iterable[Any]) -> None:
    for result in results:
        if isinstance(result, EagerlyError):
            raise result
