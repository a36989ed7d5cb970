"""`eg.cond` and its gradient."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from eagerly import _math as xp
from eagerly._runtime import composite, dispatch, nests
from eagerly._runtime.backend import Value
from eagerly._tensor import Operand, Tensor
from eagerly._tracing.body import Body, dense, record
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
    run_once,
    zeros_like,
)
from eagerly._tracing.signature import as_value
from eagerly._tracing.trace import Segment, Trace, current_trace
from eagerly_core.dtypes import DType

_SAME_NESTING = "the branches of eg.cond must return the same nesting"


def cond(pred: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of one of two functions of no arguments, chosen on the worker by the scalar bool `pred`.

    Both are traced, and must return the same nesting and dtypes. Only the chosen one's ops run.
    """
    check_callable(if_true=if_true, if_false=if_false)
    if isinstance(pred, bool):
        return if_true() if pred else if_false()
    if isinstance(pred, Operand) and pred._value.backend.is_batch:  # Some examples may need each branch.
        first, second = if_true(), if_false()
        both = zip(nests.flatten(first), matching_leaves(second, first, _SAME_NESTING), strict=True)
        return nests.pack(first, [a if a is None else xp.where(pred, a, b) for a, b in both])
    trace = current_trace()
    if trace is None:
        return run_once("cond", lambda: cond(pred, if_true, if_false))
    predicate, first_site = as_predicate(pred, "the predicate of eg.cond"), len(trace.sites.all)
    nest, bodies = _branches(trace, {"then_branch": if_true, "else_branch": if_false})
    captures = list(dict.fromkeys(value for body in bodies.values() for value in body.captures))
    passed = [value for value in captures if not value.backend.is_composite]
    saved = [value for body in bodies.values() for value in body.segment.effects]

    def with_histories(body: Body) -> list[Value]:
        own = set(body.segment.effects)
        histories = [push(new_history(value), value) if value in own else new_history(value) for value in saved]
        return [*map(body.trace.own, composite.parts(body.results)), *histories]

    functions, outputs = {}, []
    for attr, body in bodies.items():
        results, added = body.trace.run(functools.partial(with_histories, body))
        functions[attr] = body.trace.function(body.name, body.segment.nodes + added.nodes, passed, results)
        outputs.append(results)
    pairs = list(zip(*[body.results for body in bodies.values()], strict=True))
    layouts = [composite.either(*map(composite.layout_of, pair)) for pair in pairs]
    like = [Value(either(a.spec, b.spec), a.backend, None) for a, b in zip(*outputs, strict=True)]
    site = control_site(trace, [predicate, *passed], [*outputs[0], *outputs[1]], first_site)
    flat = iter(trace.call("If", [predicate, *passed], functions, like, site))
    results = [composite.unflatten(layout, flat) for layout in layouts]
    for result, (first, second) in zip(results, pairs, strict=True):
        result.weak = first.weak or second.weak
    histories = dict(zip(saved, flat, strict=True))

    def pull_back(seeds: dict[int, Value], wanted: list[int]) -> dict[int, Value]:
        sources = [captures[position] for position in wanted]
        backward = {
            body: body.backward([body.results[at] for at in seeds], sources, seeds.values()) for body in bodies.values()
        }
        reached = {source for each in backward.values() for source in each.sources}
        connected = {position: captures[position] for position in wanted if captures[position] in reached}

        def gradients(body: Body) -> list[Tensor]:
            inherited = [pop(histories[value], value)[1] for value in body.segment.effects]
            values = backward[body](list(seeds.values()), inherited, None)
            return [
                Tensor(dense(values[source]) if source in values else zeros_like(source))
                for source in connected.values()
            ]

        chosen = cond(Tensor(predicate), *(functools.partial(gradients, body) for body in bodies.values()))
        return {position: tensor._value for position, tensor in zip(connected, chosen, strict=True)}

    record("cond", captures, results, pull_back)
    tensors = map(Tensor, results)
    return nests.map_leaves(lambda leaf: None if leaf is None else next(tensors), nest)


def _branches(outer: Trace, codes: dict[str, Callable[[], Any]]) -> tuple[Any, dict[str, Body]]:
    """What the first branch returns, and each one's body. Python data takes the dtype of the other's tensor."""
    traces = {attr: Trace(f"{outer.name}_{attr}", outer.sites, outer) for attr in codes}
    runs = [traces[attr].run(functools.partial(_run_and_read, code)) for attr, code in codes.items()]
    (nest, _), (other, _) = runs
    others = matching_leaves(other, nest, _SAME_NESTING)
    pairs = zip(nests.flatten(nest), others, strict=True)
    leaves = [pair for pair in pairs if pair[0] is not None]
    wanted = list(map(_result_dtype, leaves))
    # Both branches' results are split as the first of them that is.
    likes = [next((leaf._value for leaf in pair if _is_composite(leaf)), None) for pair in leaves]
    bodies = {}
    for at, ((attr, trace), (_, segment)) in enumerate(zip(traces.items(), runs, strict=True)):
        values, added = trace.run(functools.partial(_results, trace, [pair[at] for pair in leaves], wanted, likes))
        bodies[attr] = Body(trace, trace.name, Segment(*map(operator.add, segment, added)), (), values)
    for first, second in zip(*(body.results for body in bodies.values()), strict=True):
        check_dtypes(first, second, "the results of the branches of eg.cond")
    return nest, bodies


def _result_dtype(pair: tuple[Any, Any]) -> DType | None:
    values = sorted((leaf._value for leaf in pair if isinstance(leaf, Operand)), key=lambda value: value.weak)
    return values[0].spec.dtype if values else None


def _is_composite(leaf: Any) -> bool:
    return isinstance(leaf, Operand) and leaf._value.backend.is_composite


def _results(trace: Trace, leaves: list[Any], wanted: list[DType | None], likes: list[Value | None]) -> list[Value]:
    values = zip(map(as_value, leaves, wanted), likes, strict=True)
    return trace.results([dispatch.split_like(value, like) if like else value for value, like in values])


def _run_and_read(code: Callable[[], Any]) -> Any:
    """A variable is read in the branch that returns it."""
    return nests.map_leaves(lambda leaf: Tensor(leaf._value) if isinstance(leaf, Operand) else leaf, code())
