"""`eg.while_loop` and its gradient."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly._autodiff.recording import Recording
from eagerly._indexed_slices import IndexedSlices
from eagerly._runtime import composite, dispatch, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.composite import Origin
from eagerly._runtime.literals import literal
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Tensor, raw_ops, unchanged
from eagerly._tracing.body import Body, dense, in_form_of, record
from eagerly._tracing.control_flow import (
    as_predicate,
    check_callable,
    check_dtypes,
    control_site,
    either,
    matching_leaves,
    new_history,
    pop,
    push,
    rows_like,
    run_beside,
    run_once,
    zeros_like,
)
from eagerly._tracing.signature import as_value
from eagerly._tracing.trace import Trace, current_trace, running_trace
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.graph.ir import Edge
from eagerly_core.library.arranging.slicing import strided_slice
from eagerly_core.library.control.identity import identity
from eagerly_core.library.elementwise.unary import cast
from eagerly_core.library.indexing.advanced_indexing import index
from eagerly_core.library.indexing.gather import gather
from eagerly_core.ops.floats import WIDER
from eagerly_core.specs import Spec

# The variables of one iteration, what its effects gave, and the state from which the one before it is recalled.
_Iteration: TypeAlias = tuple[list[Value], list[Value], list[Value]]
_PICKS = (gather, index, strided_slice)


def while_loop(cond: Callable[..., Any], body: Callable[..., Any], variables: Any) -> Any:
    """Runs `variables = body(*variables)` on the worker while `cond(*variables)`, and returns the last ones.

    `variables` is a list or tuple of tensors or nests of them, or else the one argument of both functions.
    The body may change shapes. It must keep dtypes, except that a Python number starts in the one that it is given.
    """
    check_callable(cond=cond, body=body)
    if current_trace() is None:
        return run_once("while_loop", lambda: while_loop(cond, body, variables))
    if not isinstance(variables, list | tuple):
        return while_loop(cond, lambda only: [body(only)], [variables])[0]
    if any(leaf is None for leaf in nests.flatten(variables)):
        raise InvalidArgumentError("a loop variable cannot be None; give it a first value")

    def test(values: Sequence[Value]) -> Any:
        return cond(*nests.pack(variables, map(Tensor, values)))

    def step(values: Sequence[Value]) -> list[Value]:
        result = body(*nests.pack(variables, map(Tensor, values)))
        if len(variables) == 1 and not (isinstance(result, list | tuple) and len(result) == 1):
            result = [result]
        leaves = matching_leaves(
            result, variables, "the body of eg.while_loop must return its variables, nested as they are"
        )
        return [as_value(leaf, value.spec.dtype) for leaf, value in zip(leaves, values, strict=True)]

    return nests.pack(variables, map(Tensor, _Loop(test, step, nests.flatten(variables)).run()))


class _Loop:
    """A While node's variables are the user's, a count of the iterations, histories, and then the captures."""

    _layouts: list[composite.Layout | None]

    def __init__(
        self,
        test: Callable[[Sequence[Value]], Any],
        step: Callable[[Sequence[Value]], list[Value]],
        initial: list[Any],
    ) -> None:
        outer = self._outer = running_trace()
        self._first_site = len(outer.sites.all)
        self._start_from(list(map(as_value, initial)))
        weak = {at: leaf for at, leaf in enumerate(initial) if type(leaf) in (int, float)}
        specs = [value.spec for value in self._flat]
        # The body is traced again until it returns variables like those that it was given.
        for attempt in itertools.count():
            # The first attempt shows how the body splits each variable. From then on it must keep to that.
            self._body = self._trace("body", functools.partial(_keeping_splits, step) if attempt else step, specs)
            pairs = enumerate(zip(self._initial, self._body.results, strict=True))
            fitted = [_fitted(first, result, weak, at) for at, (first, result) in pairs]
            if fitted != self._initial or (not attempt and any(map(_differ, fitted, self._body.results))):
                self._start_from(fitted)
                specs = [value.spec for value in self._flat]
                continue
            results = composite.parts(self._body.results)
            relaxed = [either(spec, value.spec) for spec, value in zip(specs, results, strict=True)]
            layouts = list(map(composite.either, self._layouts, map(composite.layout_of, self._body.results)))
            if relaxed == specs and layouts == self._layouts:
                break
            specs, self._layouts = relaxed, layouts
        self._test = self._trace(
            "cond", lambda values: [as_predicate(test(values), "the result of a loop's cond")], specs
        )

    def _start_from(self, initial: list[Value]) -> None:
        self._initial, self._flat = initial, list(map(self._outer.own, composite.parts(initial)))
        self._layouts = list(map(composite.layout_of, initial))

    def _trace(self, name: str, code: Callable[[Sequence[Value]], list[Value]], specs: Sequence[Spec]) -> Body:
        trace = Trace(f"{self._outer.name}_while_{name}", self._outer.sites, self._outer)
        pairs = zip(specs, self._flat, strict=True)
        flat = iter([trace.parameter("variable", spec, trace.entry_site(value)) for spec, value in pairs])
        parameters = [
            trace.parameter_like(value, flat, how) for value, how in zip(self._initial, self._layouts, strict=True)
        ]
        results, segment = trace.run(lambda: trace.results(code(parameters)))
        return Body(trace, trace.name, segment, parameters, results)

    def run(self) -> list[Value]:
        """Adds the loop to the graph."""
        outer, body, test = self._outer, self._body, self._test
        variables = composite.parts(body.parameters)
        body.segment.effects.extend(_reads_of_overwritten(body))
        saved = [*variables, *body.segment.effects]
        extra = [outer.own(literal(0, dtypes.int64)), *map(new_history, saved)]
        count, *histories = inner = [body.trace.parameter("saved", x.spec, body.trace.entry_site(x)) for x in extra]
        passed = list(dict.fromkeys([*body.flat_captures, *test.flat_captures]))

        def finish() -> list[Value]:
            results = [_located(body.trace.own(value)) for value in composite.parts(body.results)]
            return [*results, raw_ops.AddV2(Tensor(count), 1)._value, *map(push, histories, saved)]

        results, added = body.trace.run(finish, devices=())
        ignored = [test.trace.parameter("saved", value.spec, value.backend) for value in inner]  # type: ignore[arg-type]
        test_inputs, nodes = [*composite.parts(test.parameters), *ignored, *passed], body.segment.nodes + added.nodes
        functions = {
            "cond": test.trace.function(test.name, test.segment.nodes, test_inputs, test.results),
            "body": body.trace.function(body.name, nodes, [*variables, *inner, *passed], [*results, *passed]),
        }
        inputs = [*self._flat, *extra, *passed]
        like = [Value(a.spec, b.backend, None) for a, b in zip([*variables, *inner], results, strict=True)]
        site = control_site(outer, inputs, results, self._first_site)
        flat = iter(outer.call("While", inputs, functions, [*like, *map(outer.own, passed)], site))
        outputs = [composite.unflatten(layout, flat) for layout in self._layouts]
        for output, parameter in zip(outputs, body.parameters, strict=True):
            output.weak = parameter.weak
        self._count, self._histories = next(flat), [next(flat) for _ in saved]
        # The outer trace logs the pullback, and a cycle between them would keep its captures alive.
        del self._outer
        record("while_loop", [*self._initial, *body.captures], outputs, functools.partial(self._pull_back, outputs))
        return outputs

    def _pull_back(self, outputs: Sequence[Value], seeds: dict[int, Value], wanted: list[int]) -> dict[int, Value]:
        """A loop back through the iterations, which takes the values of each from the histories."""
        body = self._body
        saved = [*composite.parts(body.parameters), *body.segment.effects]
        gradients = {
            at: seeds.get(at) or zeros_like(outputs[at])
            for at, x in enumerate(outputs)
            if x.spec.dtype in dtypes.INEXACT
        }

        def recall(_: Value, histories: Sequence[Value]) -> _Iteration:
            popped = list(map(pop, histories, saved))
            flat = (value for _, value in popped)
            return (
                [composite.unflatten(layout, flat) for layout in self._layouts],
                list(flat),
                [rest for rest, _ in popped],
            )

        with scoped(recorders=()):
            found = self._backwards(gradients, wanted, self._histories, recall)
        inputs, second = [*self._initial, *body.captures, *gradients.values()], self._pull_back_again
        record("while_loop", inputs, list(found.values()), functools.partial(second, gradients, wanted))
        return found

    def _backwards(
        self,
        gradients: dict[int, Value],
        wanted: list[int],
        state: Sequence[Value],
        recall: Callable[[Value, Sequence[Value]], _Iteration],
    ) -> dict[int, Value]:
        """Carries the variables' gradients from the last iteration to the first, and sums those of the captures."""
        body, count, carried = self._body, len(self._initial), list(gradients)
        sources = [body.inputs[at] for at in (*carried, *(at for at in wanted if at >= count))]
        targets = [body.results[at] for at in carried]
        connected = body.backward(targets, sources, map(in_form_of, gradients.values(), targets)).sources
        summed = [at for at in wanted if at >= count and body.inputs[at] in connected]

        def step(values: Sequence[Value]) -> list[Value]:
            left, given = (
                raw_ops.Sub(Tensor(values[0]), 1, device=values[0].backend.device)._value,
                values[1 + len(state) :],
            )
            arguments, inherited, rest = recall(left, values[1 : 1 + len(state)])
            seeds = list(map(in_form_of, given, targets))
            terms = body.backward(targets, sources, seeds)([*arguments, *seeds], inherited, None)
            passed = [
                dense(terms[x]) if (x := body.parameters[at]) in terms else zeros_like(arguments[at]) for at in carried
            ]
            sums = zip(summed, given[len(carried) :], strict=True)
            return [left, *rest, *passed, *(_add_to(total, terms[body.inputs[at]]) for at, total in sums)]

        zeros = [zeros_like(body.inputs[at]) for at in summed]
        # Sixteen bits would lose whole terms after a few hundred iterations.
        totals = [_cast(each, WIDER.get(each.spec.dtype, each.spec.dtype)) for each in zeros]
        results = _count_down(step, [self._count, *state, *gradients.values(), *totals])[1 + len(state) :]
        found_dtypes = [each.spec.dtype for each in (*gradients.values(), *zeros)]
        return dict(zip([*carried, *summed], map(_cast, results, found_dtypes), strict=True))

    def _pull_back_again(
        self, gradients: dict[int, Value], first_wanted: list[int], seeds: dict[int, Value], wanted: list[int]
    ) -> dict[int, Any]:
        """Histories have no gradient. So this makes the first gradient again, by loops that keep values in tensors."""
        initial, copies = ([unchanged(Tensor(x))._value for x in each] for each in (self._initial, gradients.values()))
        inputs, recording = [*initial, *self._body.captures, *copies], Recording()
        for at in wanted:
            recording.watch(inputs[at])
        effects = self._body.segment.effects
        histories = self._histories[len(self._histories) - len(effects) :]
        with scoped(recorders=(*SCOPE.get().recorders, recording)):
            stacks = self._stacked(initial, histories)

            def recall(at: Value, histories: Sequence[Value]) -> _Iteration:
                popped, rows = list(map(pop, histories, effects)), [Tensor(x)[Tensor(at)]._value for x in stacks]
                arguments = list(map(in_form_of, rows, self._body.parameters))
                return arguments, [value for _, value in popped], [rest for rest, _ in popped]

            made = list(
                self._backwards(dict(zip(gradients, copies, strict=True)), first_wanted, histories, recall).values()
            )
        found = recording.gradients([made[at] for at in seeds], list(seeds.values()), [inputs[at] for at in wanted])
        return {at: gradient._value for at, gradient in zip(wanted, found, strict=True) if gradient is not None}

    def _stacked(self, initial: Sequence[Value], histories: Sequence[Value]) -> list[Value]:
        """Runs the loop again on what its effects gave, and gives each variable's values before every iteration."""
        effects, replay, count = self._body.segment.effects, self._body.replay(), len(initial)

        def turn_over(values: Sequence[Value]) -> list[Value]:
            popped = list(map(pop, values[1:], effects))
            turned = map(push, values[1 + len(effects) :], (value for _, value in popped))
            return [(Tensor(values[0]) - 1)._value, *(rest for rest, _ in popped), *turned]

        def step(values: Sequence[Value]) -> list[Value]:
            variables, stacks = values[1 : 1 + count], list(map(Tensor, values[1 + count : 1 + 2 * count]))
            for stack, variable in zip(stacks, variables, strict=True):
                stack[Tensor(self._count) - Tensor(values[0])] = Tensor(variable)
            popped = list(map(pop, values[1 + 2 * count :], effects))
            results = replay.call(
                list(map(in_form_of, variables, replay.parameters)), [value for _, value in popped], None
            )
            return [
                (Tensor(values[0]) - 1)._value,
                *results,
                *(x._value for x in stacks),
                *(rest for rest, _ in popped),
            ]

        oldest_first = _count_down(turn_over, [self._count, *histories, *map(new_history, histories)])[
            1 + len(effects) :
        ]
        stacks = [rows_like(x, Tensor(self._count))._value for x in self._body.parameters]
        return _count_down(step, [self._count, *initial, *stacks, *oldest_first])[1 + count : 1 + 2 * count]


def _reads_of_overwritten(body: Body) -> list[Value]:
    """What the body takes from the variables that it writes in place.

    A gradient saves these as it does effects. To read them again, it would need a copy of the whole for each turn.
    """
    versions, written = {x.data[1]: x for x in composite.parts(body.parameters)}, set()
    reads: list[tuple[Value, Edge]] = []
    for node in body.segment.nodes:
        writes = node.op.in_place or bool(node.functions)
        for source in filter(versions.__contains__, node.inputs if node.functions else node.inputs[:1]):
            for edge in node.outputs:
                if edge.spec == source.spec and (writes or node.op.copies):
                    versions[edge] = versions[source]
                    written |= {versions[source]} if writes else set()
                elif not (node.stateful or node.functions) and _is_smaller(edge, source):
                    reads.append((versions[source], edge))
    return [Value(edge.spec, edge.node.site, (x.data[0], edge)) for x, edge in reads if x in written]


def _is_smaller(read: Edge, source: Edge) -> bool:
    """Where sizes are unknown, it goes by the op and the ranks. A wrong answer costs only memory."""
    if source.spec.size is not None:
        return (read.spec.size or 0) < source.spec.size
    return read.spec.size is not None or read.node.op in _PICKS or (read.spec.rank or 0) < (source.spec.rank or 0)


def _count_down(step: Callable[[Sequence[Value]], list[Value]], initial: Sequence[Value]) -> list[Value]:
    """A loop that runs while its first variable is above zero."""

    def test(values: Sequence[Value]) -> Any:
        return raw_ops.Greater(Tensor(values[0]), 0, device=values[0].backend.device)

    return _Loop(test, step, list(map(Tensor, initial))).run()


def _fitted(first: Value, result: Value, weak: dict[int, Any], at: int) -> Value:
    """A loop variable's first value, in the dtype and on the custom device that the body gives the variable."""
    if first.spec.dtype != result.spec.dtype and at in weak:
        return literal(np.float64(weak.pop(at))) if result.weak else literal(weak.pop(at), result.spec.dtype)
    if first.weak and not result.weak and result.spec.dtype in dtypes.INEXACT:
        return dispatch.execute(cast, (first,), (("DstT", result.spec.dtype),))[0]
    check_dtypes(first, result, "a loop variable and what the body returns for it")
    can_return = first.backend.has_one_value or first.backend.is_batch or result.backend.is_batch
    if first.backend is not result.backend and not can_return:
        raise InvalidArgumentError(f"a loop variable starts on {first.backend.device}, so the body must leave it there")
    if result.backend.is_composite > first.backend.is_composite and not result.backend.is_batch:
        first = dispatch.move(first, result.backend.device)
    return dispatch.split_like(first, result)


def _differ(a: Value, b: Value) -> bool:
    """Whether they are made of parts in different ways."""
    first, second = (layout and layout.changed(remove=~Origin.COPIED) for layout in map(composite.layout_of, (a, b)))
    return first != second


def _keeping_splits(step: Callable[[Sequence[Value]], list[Value]], variables: Sequence[Value]) -> list[Value]:
    return list(map(dispatch.split_like, step(variables), variables))


def _located(value: Value) -> Value:
    """The value, from a node that is at the value's own site. A loop's variable lives there."""
    return value if value.data[1].node.site is value.backend else run_beside(identity, [value], value)[0]


def _cast(value: Value, dtype: dtypes.DType) -> Value:
    if value.spec.dtype == dtype:
        return value
    return raw_ops.Cast(Tensor(value), DstT=dtype, device=value.backend.device)._value  # type: ignore[no-any-return]


def _add_to(total: Value, term: Value | IndexedSlices) -> Any:
    if isinstance(term, Value):
        return raw_ops.AddV2(Tensor(total), Tensor(_cast(term, total.spec.dtype)), device=term.backend.device)._value
    rows, values = raw_ops.ExpandDims(term.indices, 1, device=term.device), _cast(term.values._value, total.spec.dtype)
    return raw_ops.TensorScatterAdd(Tensor(total), rows, Tensor(values), device=term.device)._value
