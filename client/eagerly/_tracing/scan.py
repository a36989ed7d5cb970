"""`eg.scan` and `eg.remat`, which are made of loops and traced calls."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly._autodiff.transforms import as_operand
from eagerly._runtime import composite, nests
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._tracing.body import Body
from eagerly._tracing.control_flow import check_callable, rows_like, run_once
from eagerly._tracing.function import function
from eagerly._tracing.loops import while_loop
from eagerly._tracing.signature import as_value
from eagerly._tracing.trace import Trace, current_trace
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.gradient_tools import size_along


def scan(f: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row `x` of `xs`, on the worker. Gives the last carry and the stacked `y`.

    All of these may be nests, and `y` may be None. With `reverse` it starts at the last row.
    """
    check_callable(f=f)
    outer = current_trace()
    if outer is None:
        return run_once("scan", lambda: scan(f, carry, xs, reverse=reverse))  # type: ignore[no-any-return]
    inputs = [Tensor(as_operand(leaf)._value) for leaf in nests.flatten(xs)]
    if not inputs or not all(x.ndim for x in inputs) or len({x.shape[0] for x in inputs} - {None}) > 1:
        found = ", ".join(str(x._spec) for x in inputs) or "nothing"
        raise InvalidArgumentError(f"scan needs tensors whose first axes have one length, but got {found}")
    length = size_along(raw_ops, inputs[0], 0)

    def step(carry: Any, at: Any) -> tuple[Any, Any]:
        result = f(carry, nests.pack(xs, [raw_ops.GatherV2(x, at, 0) for x in inputs]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InvalidArgumentError(
                "the function of eg.scan must return a pair: the next carry, and a result or None"
            )
        return result[0], nests.map_leaves(lambda y: y if y is None else Tensor(as_operand(y)._value), result[1])

    # It is traced and thrown away, to learn what the results are like.
    trace = Trace(f"{outer.name}_scan", outer.sites, outer)

    def as_variable(leaf: Any) -> Any:
        """As in the loop, the step may write to it, and the caller's value stays as it is."""
        if not isinstance(leaf, Operand | np.ndarray):
            return leaf
        value = as_value(leaf)
        return Tensor(trace.parameter_like(value, map(trace.own, composite.parts([value]))))

    def sample_step(carry: Any) -> tuple[Any, Any]:
        return step(nests.map_leaves(as_variable, carry), 0)

    # A Python number in the carry takes its dtype from the first step.
    is_settled = all(isinstance(leaf, Operand) for leaf in nests.flatten(carry))
    sample, _ = trace.run(lambda: sample_step(carry if is_settled else sample_step(carry)[0])[1])
    present = [y for y in nests.flatten(sample) if y is not None]

    def body(count: Tensor, carry: Any, stacks: list[Tensor]) -> Any:
        at = length - 1 - count if reverse else count
        carry, ys = step(carry, at)
        for stack, y in zip(stacks, (y for y in nests.flatten(ys, sample) if y is not None), strict=True):
            stack[at] = y
        return count + 1, carry, stacks

    start = (0, carry, [rows_like(y._value, length) for y in present])
    _, carry, stacks = while_loop(lambda count, *_: count < length, body, start)
    remaining = iter(stacks)
    return carry, nests.map_leaves(lambda y: None if y is None else next(remaining), sample)


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose inner values are computed again in the backward pass instead of kept.

    It is traced, as by `eg.function`. Its random numbers and reads of variables are kept, and its writes are made once.
    """
    traced = function(f)

    @functools.wraps(f, updated=())
    def call(*args: Any, **keywords: Any) -> Any:
        outer = current_trace()
        if outer is None:
            return traced(*args, **keywords)
        trace = Trace(f"{outer.name}_remat", outer.sites, outer)

        def run() -> Any:
            nest = f(*args, **keywords)
            return nest, trace.results([as_value(leaf) for leaf in nests.flatten(nest) if isinstance(leaf, Operand)])

        (nest, results), segment = trace.run(run)
        tensors = map(Tensor, Body(trace, trace.name, segment, (), results).call((), (), None))
        return nests.map_leaves(lambda leaf: next(tensors) if isinstance(leaf, Operand) else leaf, nest)

    return call
