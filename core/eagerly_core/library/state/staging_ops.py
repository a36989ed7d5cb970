"""Staged writes: a stand-in for a variable that keeps its writes back, so that they can be made later or dropped."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.ops.registry import op
from eagerly_core.variables import VariableHandle

_Write = Callable[[VariableHandle], object]


class _StandIn(VariableHandle):
    """Reads see its writes. Each write is checked when it is given, so that none fails half way through a commit."""

    __slots__ = ("_copy", "_variable", "_writes")

    def __init__(self, variable: VariableHandle) -> None:
        super().__init__(variable.held, variable.name, host=variable._host)
        self._variable = variable
        self._writes: list[_Write] = []
        self._copy: VariableHandle | None = None

    def commit(self) -> None:
        """Repeats the writes on the variable as it is now, so that other clients' updates are kept."""
        writes, self._writes, self._copy = self._writes, [], None
        for write in writes:
            write(self._variable)

    def is_initialized(self) -> bool:
        return (self._copy or self._variable).is_initialized()

    def assign(self, value: Any, *, overwrite: bool = True) -> None:
        if not self._variable.is_initialized():  # Making a variable is no update, and must outlast a dropped stand-in.
            return self._variable.assign(value, overwrite=overwrite)
        return self._keep(lambda variable: variable.assign(value, overwrite=overwrite))

    def combine(self, ufunc: np.ufunc, operand: Any) -> None:
        self._keep(lambda variable: variable.combine(ufunc, operand))

    def update(self, change: Callable[[Array], object]) -> None:
        def write(variable: VariableHandle) -> None:
            variable.update(change)

        if self._copy is None and self._passes_on_no_data(change):
            self._writes.append(write)
        else:
            self._keep(write)

    def destroy(self) -> bool:
        existed = self.is_initialized()
        if existed:
            self._keep(VariableHandle.destroy)
        return existed

    def _passes_on_no_data(self, change: Callable[[Array], object]) -> bool:
        """Tries it on an array whose elements share one place, so that a few rows cost no copy of a large table."""
        hollow = np.broadcast_to(np.ones(1, self.held.dtype).reshape(()), self._variable.extract(np.shape))
        with contextlib.suppress(Exception):
            hollow.flags.writeable = True
            change(hollow)
            return True
        return False

    def _keep(self, write: _Write) -> None:
        write(self._own_copy())
        self._writes.append(write)

    def _own_copy(self) -> VariableHandle:
        if self._copy is None:
            copy = VariableHandle(self.held, self.name, host=self._host)
            copy.assign(self._variable.read())
            for write in self._writes:
                write(copy)
            self._copy = copy
        return self._copy

    def _current(self) -> Array:
        return (self._own_copy() if self._writes else self._variable).read()


@op(
    "_StageWrites",
    "resource: resource -> stand_in: resource",
    shape=lambda resource: resource,
    stateful=True,
    differentiable=False,
)
def stage_writes(resource: VariableHandle) -> _StandIn:
    return _StandIn(resource)


@op("_CommitWrites", "stand_in: resource -> done: bool", shape=lambda stand_in: (), writes=True, differentiable=False)
def commit_writes(stand_in: _StandIn) -> np.bool_:
    """Running it again does nothing."""
    stand_in.commit()
    return np.True_
