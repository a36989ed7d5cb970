"""One trace of a function, and a call of it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from eagerly._indexed_slices import IndexedSlices, sparse_shape, tensors_in
from eagerly._runtime import composite, dispatch, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.composite import is_composite
from eagerly._runtime.scope import SCOPE, Scope, current_context, open_contexts
from eagerly._tensor import Operand, Tensor, View
from eagerly._tracing.body import Body
from eagerly._tracing.observer import observing
from eagerly._tracing.sites import CALLER, CallersDevices, Placement, Site, Sites, leaked
from eagerly._tracing.trace import Trace
from eagerly._variable import Variable
from eagerly._views import Family
from eagerly_core.specs import Spec

_MOST_PLACEMENTS = 256


class _Place:
    """Where a result goes: a tensor or, given its dense shape, a sparse one."""

    def __init__(self, shape: tuple[int, ...] | None = None) -> None:
        self._shape = shape

    def filled(self, tensors: Iterator[Tensor]) -> Operand:
        return next(tensors) if self._shape is None else IndexedSlices(next(tensors), next(tensors), self._shape)


_TENSOR = _Place()


class Concrete:
    """One trace of a function.

    `code` takes a symbolic value for each of `values`, which have these flat specs. It gives its result, and the new
    value of each argument that it wrote to, by position.
    """

    def __init__(
        self,
        name: str,
        code: Callable[[list[Value]], tuple[Any, dict[int, Value]]],
        values: Sequence[Value],
        specs: Sequence[Spec],
        guarded: bool = False,
    ) -> None:
        scope = SCOPE.get()
        # A custom device stays in scope while the code is traced, and is gone from the graph.
        self._in_composite_scope = composite_scope(scope) is not None
        self._sites = Sites(self._placing(scope), composite.parts(values))
        trace = Trace(name, self._sites)
        self.guards = trace.guards
        flat = iter([trace.parameter("input", *pair) for pair in zip(specs, self._sites.arguments, strict=True)])
        parameters = [trace.parameter_like(value, flat) for value in values]

        def run() -> list[Value]:
            returned, written = code(parameters)
            self._results = nests.map_leaves(_place_for, returned)
            results = [
                x._value for leaf in nests.flatten(returned) if isinstance(leaf, Operand) for x in tensors_in(leaf)
            ]
            # What the code wrote comes after its results. Each call stores that in the arguments and captured tensors.
            self._written_arguments = list(written)
            self._written_captures = [storage for storage, _ in trace.written.values()]
            return trace.results([*results, *written.values(), *(each._value for each in self._written_captures)])

        devices = scope.devices if self._in_composite_scope else CallersDevices(scope.devices)
        with observing(self.guards) if guarded else contextlib.nullcontext():
            try:
                results, segment = trace.run(run, devices=devices, device_name=CALLER)
            finally:
                for storage, value in trace.written.values():
                    storage._assign(value)
        self.writes = len(self._written_arguments) + len(self._written_captures)
        self.body = Body(trace, name, segment, parameters, results)
        self._has_composites = any(map(is_composite, values))
        self._placements: dict[Any, Placement] = {}
        open_contexts.caches[id(self)] = self

    def forget(self, contexts: Collection[object]) -> None:
        for key in list(self._placements):
            if any(getattr(part, "context", part) in contexts for part in key):
                self._placements.pop(key, None)

    def _placing(self, scope: Scope) -> Scope:
        return Scope() if self._in_composite_scope else scope

    def placement(self, values: Sequence[Value], scope: Scope) -> Placement:
        flat = composite.parts(values) if self._has_composites else values
        key = (current_context(), scope.devices, *[value.backend for value in flat])
        placement = self._placements.get(key)
        if placement is None:
            if any(isinstance(value.backend, Site) for value in flat):
                raise leaked()
            placement = Placement(self._sites, self._placing(scope), flat)
            keep(self._placements, key, placement, _MOST_PLACEMENTS)
        return placement

    def writes_to_shared(self, arguments: Sequence[Any]) -> bool:
        """Whether a tensor that it writes to also comes in by another way. The graph takes those for two tensors."""
        passed = list(map(_storage_of, arguments))
        captured = {tensor._storage for tensor in self.guards.tensors}
        if any(passed.count(passed[at]) > 1 or passed[at] in captured for at in self._written_arguments):
            return True
        return not {*map(_storage_of, self._written_captures)}.isdisjoint(passed)

    def __call__(self, values: Sequence[Value], scope: Scope, arguments: Sequence[Any] = ()) -> Any:
        """`arguments` are the caller's objects behind `values`. They are needed only if the code writes."""
        dispatch.writes.count += 1
        results = self.body.call(values, (), self.placement(values, scope))
        if self.writes:
            targets = [*(arguments[at] for at in self._written_arguments), *self._written_captures]
            for target, value in zip(targets, results[-self.writes :], strict=True):
                _store(target, value)
        if self._results is _TENSOR:
            return Tensor(results[0])
        tensors = map(Tensor, results)
        return nests.map_leaves(lambda leaf: leaf.filled(tensors) if type(leaf) is _Place else leaf, self._results)


def _place_for(leaf: Any) -> Any:
    return leaf if not isinstance(leaf, Operand) else _Place(shape) if (shape := sparse_shape(leaf)) else _TENSOR


def _storage_of(target: Any) -> object:
    if isinstance(target, np.ndarray):
        return id(target if target.base is None else target.base)
    return target._storage if isinstance(target, Tensor) else target if isinstance(target, Family) else id(target)


def _store(target: Any, value: Value) -> None:
    if isinstance(target, View | Variable):
        target[...] = Tensor(value)
    elif isinstance(target, Tensor | Family):
        target._assign(value)
    elif isinstance(target, np.ndarray):
        target[...] = Tensor(value).numpy()


def composite_scope(scope: Scope) -> Any:
    return scope.devices if scope.devices and scope.devices[0]._backend.is_composite else None


def keep(cache: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    if len(cache) >= most and key not in cache:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
