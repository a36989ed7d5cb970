"""Reverse-mode differentiation of the ops that passed through dispatch, whether they ran or were traced."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from eagerly._indexed_slices import IndexedSlices, concatenate
from eagerly._runtime import dispatch, nests
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.scope import SCOPE, Recorder, Scope, scoped
from eagerly._tensor import RawOps, Tensor, raw_ops, unchanged
from eagerly_core.dtypes import INEXACT, DType, resource
from eagerly_core.errors import NotFoundError
from eagerly_core.library.control.identity import identity
from eagerly_core.library.state.variable_ops import read_variable
from eagerly_core.ops import indexed_slices
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.floats import accumulator
from eagerly_core.ops.gradient_tools import Part
from eagerly_core.ops.registry import Node, Op

Gradient: TypeAlias = Tensor | IndexedSlices | None
# An op, its inputs, attrs and outputs, and those outputs that carry a gradient.
Entry: TypeAlias = tuple[Op, Sequence[Value], Attrs, Sequence[Value], Sequence[Value]]

# Only these carry a gradient. A resource's is that of its variable's value.
_CARRIERS = INEXACT | {resource}
# More terms for one row would lose digits if they were added to a larger sum one by one.
_FEW_ROWS = 32
_spec = operator.attrgetter("spec")


class Recording(Recorder):
    """The ops that depend on watched values or on variables. Values are told apart by identity."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._watched: set[Value] = set()
        self._sources: set[Value] = set()
        self.spans_clients = False

    def watch(self, value: Value) -> None:
        self._watched.add(value)
        self._sources.add(value)

    def is_source(self, value: Value) -> bool:
        return value in self._sources

    def watches(self, value: Value) -> bool:
        return value in self._watched or value.spec.dtype is resource

    def record(self, op: Op, inputs: Sequence[Value], attrs: Attrs, outputs: Sequence[Value]) -> None:
        if not op.differentiable:
            return
        watched = self._watched
        for value in inputs:
            if value in watched or value.spec.dtype is resource:
                break
        else:
            return
        # A lone output is the usual case, and worth sparing a new list.
        if len(outputs) == 1 and outputs[0].spec.dtype in _CARRIERS:
            carriers = outputs
        else:
            carriers = [output for output in outputs if output.spec.dtype in _CARRIERS]
        if op.joins_clients:
            self.spans_clients = True
        if carriers:
            watched.update(carriers)
            self.entries.append((op, inputs, attrs, outputs, carriers))

    def gradients(
        self,
        targets: Sequence[Value],
        output_gradients: Sequence[Value | None],
        sources: Sequence[Value],
        *,
        consume: bool = False,
    ) -> list[Gradient]:
        """For each source, the gradient of the targets' sum, or None if no target depends on it.

        An output gradient of None means ones. With `consume` the recording is emptied, and each forward
        value is released as soon as the backward pass has gone by it.
        """
        wanted = {source for source in sources if self.watches(source)}
        reached, path = self._downstream(wanted)
        if consume:
            self.entries, self._watched, self._sources = [], set(), set()
        backward = _Backward(SCOPE.get(), reached, wanted)
        try:
            for target, given in zip(targets, output_gradients, strict=True):
                if target in reached:
                    backward.seed(target, given)
            while path:
                backward.step(*path.pop()[:4])
            found = {source: backward.result(source) for source in dict.fromkeys(sources)}
        finally:
            SCOPE.set(backward.outer)
        return [found[source] for source in sources]

    def _downstream(self, sources: set[Value]) -> tuple[set[Value], list[Entry]]:
        """The values that depend on the sources, and the ops that made them."""
        reached = set(sources)
        path = []
        for entry in self.entries:
            if not reached.isdisjoint(entry[1]):
                path.append(entry)
                reached.update(entry[4])
        return reached, path


class _Builder(RawOps):
    def pull_back(self, function: Callable[[Sequence[Any]], Any], node: Node, dys: Sequence[Any]) -> Sequence[Any]:
        # Copies, because one tensor may be several of the inputs.
        inner, inputs = Recording(), list(map(unchanged, node.inputs))
        for x in itertools.compress(inputs, node.needed):
            inner.watch(x._value)
        with scoped(recorders=(*SCOPE.get().recorders, inner)):
            made = function(inputs)
        used = [(y._value, dy._value) for y, dy in zip(nests.flatten(made), dys, strict=True) if dy is not None]
        return inner.gradients([y for y, _ in used], [dy for _, dy in used], [x._value for x in inputs], consume=True)


_BUILDER = _Builder()


class _Backward:
    """One backward pass. It changes the scope as it goes, and leaves its caller to put `outer` back."""

    __slots__ = ("_dense", "_device", "_passed", "_reached", "_sources", "_sparse", "_terms", "outer")

    def __init__(self, outer: Scope, reached: set[Value], sources: set[Value]) -> None:
        self.outer = outer
        self._reached = reached
        self._sources = sources
        self._device: Device | None = None
        # The sum so far for each value. Sparse terms wait, so that many of them cost one concatenation.
        self._dense: dict[Value, Tensor] = {}
        self._sparse: dict[Value, list[indexed_slices.IndexedSlices]] = {}
        # For a sum of several terms: how many, and their dtype. The sum so far may have a wider one.
        self._terms: dict[Value, tuple[int, DType]] = {}
        # The gradients of sources that were themselves made by a recorded op.
        self._passed: dict[Value, Gradient] = {}

    def seed(self, target: Value, given: Value | None) -> None:
        self._enter(target.backend.device)
        self._add(target, raw_ops.OnesLike(Tensor(target)) if given is None else Tensor(given))

    def step(self, op: Op, inputs: Sequence[Value], attrs: Attrs, outputs: Sequence[Value]) -> None:
        """Turns the gradients of an op's outputs into terms of its inputs' gradients."""
        reached = self._reached
        given: list[Any] = []
        device = None
        for output in outputs:
            gradient = self._take(output)
            given.append(gradient)
            if output in self._sources:
                self._passed[output] = gradient
            elif output not in inputs:
                reached.discard(output)
            if device is None and gradient is not None:
                device = output.backend.device
        if device is None:
            return
        # These two hand on even a sparse gradient, so a gather from a variable's value costs only its rows.
        if op is read_variable:
            return self._add(inputs[0], given[0])
        if op is identity:
            return self._add(inputs[0], _moved_back(given[0], inputs[0].backend.device))
        if op.gradient_rule is None:
            raise NotFoundError(
                f"{op.name} has no gradient; give it one with eg.register_gradient, "
                "or keep gradients from reaching it with eg.stop_gradient"
            )
        if device is not self._device:
            self._enter(device)
        if IndexedSlices in map(type, given):
            given = [each.to_dense() if type(each) is IndexedSlices else each for each in given]
        needed = list(map(reached.__contains__, inputs))
        complete = op.resolve(tuple(map(_spec, inputs)), attrs).attrs
        node = Node(list(map(Tensor, inputs)), list(map(Tensor, outputs)), complete, needed)
        for value, is_needed, term in zip(inputs, needed, op.gradient_rule(_BUILDER, node, *given), strict=False):
            if is_needed and (term := term() if callable(term) else term) is not None:
                self._add(value, term)

    def result(self, source: Value) -> Gradient:
        gradient = self._take(source)
        return self._passed.get(source) if gradient is None else gradient

    def _enter(self, device: Device) -> None:
        self._device = device
        SCOPE.set(self.outer._replace(devices=(device,), device_name=device._name))

    def _add(self, value: Value, term: Any) -> None:
        earlier = self._dense.get(value)
        if type(term) is not Tensor:
            if type(term) is Part:
                return self._add_part(value, term, earlier)
            if isinstance(term, indexed_slices.IndexedSlices):
                if not term.values._value.backend.is_batch:
                    self._sparse.setdefault(value, []).append(term)
                    return
                term = concatenate([term])
            term = Tensor(term._value)
        if (backend := term._value.backend).is_batch:
            term = Tensor(backend.gradient_for(term._value, value))
        if value.backend.is_composite:
            term = Tensor(dispatch.split_like(term._value, value))
        if earlier is not None:
            if (wide := self._count_term(value, term.dtype)) is not term.dtype:
                earlier, term = _cast(earlier, wide), _cast(term, wide)
            term = raw_ops.AddV2(earlier, term, device=earlier.device)
        self._dense[value] = term

    def _add_part(self, value: Value, part: Part, earlier: Tensor | None) -> None:
        if earlier is None or earlier.device != self._device or part.values._value.backend.is_batch:
            return self._add(value, part.whole())
        total = part.added_to(_cast(earlier, self._count_term(value, part.values.dtype)))
        self._dense[value] = Tensor(dispatch.split_like(total._value, value))

    def _count_term(self, value: Value, dtype: DType) -> DType:
        """Gives the dtype in which to add one more term to a sum."""
        count, dtype = self._terms.get(value) or (1, dtype)
        self._terms[value] = count + 1, dtype
        return accumulator(dtype, count + 1)

    def _take(self, value: Value) -> Gradient:
        dense = self._dense.pop(value, None)
        if value in self._terms:
            dense = _cast(dense, self._terms.pop(value)[1])
        if value not in self._sparse:
            return dense
        sparse = concatenate(self._sparse.pop(value))
        return sparse if dense is None else _with_rows(dense, sparse)


def _with_rows(dense: Tensor, sparse: IndexedSlices) -> Any:
    """The sum. A few rows are added in place, if they are laid out as the rest is."""
    device, values, is_few = dense.device, sparse.values, 0 < (sparse.indices.size or 0) <= _FEW_ROWS
    if not is_few or dense._value.backend.is_batch or dense.sharding != values.sharding:
        return raw_ops.AddV2(dense, sparse, device=device)
    rows = raw_ops.ExpandDims(sparse.indices, 1, device=device)
    return raw_ops.TensorScatterAdd(dense, rows, values, device=device)


def _cast(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else raw_ops.Cast(x, DstT=dtype, device=x.device)


def _moved_back(gradient: Any, device: Device) -> Any:
    """The gradient of a copy is the opposite copy. A custom device may have no way out, so it keeps its own."""
    if isinstance(gradient, IndexedSlices):
        values, indices = _moved_back(gradient.values, device), _moved_back(gradient.indices, device)
        return IndexedSlices(values, indices, gradient.dense_shape)
    source = gradient._value.backend
    if source.device is device or not source.pull or source.is_composite:
        return gradient
    return Tensor(dispatch.move(gradient._value, device))
