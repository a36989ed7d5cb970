"""The ops that only have a meaning inside a function: calls, conds, loops, and the histories for their gradients."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.attrs import FunctionRef
from eagerly_core.ops.registry import Op, Sample, op
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape

_LISTS = "Tin: list(type); Tout: list(type)"


def _plans(*functions: Any) -> tuple[Any, ...]:
    """A plan binds these ops' function attrs to other plans. Nothing else can."""
    if any(isinstance(function, FunctionRef) for function in functions):
        raise InvalidArgumentError("this op runs only inside a function; use eg.cond, eg.while_loop or eg.graph")
    return functions


def _is_true(value: Any, to_host: Callable[[Any], Array]) -> bool:
    """TensorFlow's rule: a scalar by its value, anything else by whether it has elements."""
    return 0 not in value.shape if value.shape else bool(to_host(value))


def _call(args: list[Any], *, f: Any) -> Any:
    return _plans(f)[0](*args)


def _if(cond: Any, inputs: list[Any], *, then_branch: Any, else_branch: Any, runtime: Runtime) -> Any:
    return _plans(else_branch, then_branch)[_is_true(cond, runtime.engine.to_host)](*inputs)


def _while(variables: Any, *, cond: Any, body: Any, runtime: Runtime) -> Any:
    _plans(cond, body)
    return _loop(cond, body, runtime, [*variables])


def _loop(cond: Any, body: Any, runtime: Runtime, given: list[Any]) -> Any:
    between_iterations, to_host = runtime.between_iterations, runtime.engine.to_host
    test, step, variables = cond.consuming, body.consuming, given[:]
    given.clear()
    while _is_true(test(variables[:])[0], to_host):
        between_iterations()
        variables = [*step(variables)]
    return variables


def consuming(kind: str, plans: Mapping[str, Any], runtime: Runtime) -> Any:
    """A kernel that takes its inputs in a list and empties it, so that the functions can update an array in place."""
    if kind == "Call":
        return plans["f"].consuming
    if kind == "While":
        return functools.partial(_loop, plans["cond"], plans["body"], runtime)
    branches, to_host = (plans["else_branch"].consuming, plans["then_branch"].consuming), runtime.engine.to_host
    return lambda given: branches[_is_true(given.pop(0), to_host)](given)


def _forms(pure: str, stateful: str, arguments: str, attrs: str, kernel: Callable[..., Any]) -> tuple[Op, Op]:
    define = functools.partial(op, arguments=arguments, attrs=attrs, shape=None, any_engine=True)
    return define(pure)(kernel), define(stateful, stateful=True)(kernel)


# Each way to run functions has an op for those without effects, and one for those with.
FORMS = {
    "Call": _forms(
        "PartitionedCall",
        "StatefulPartitionedCall",
        "args: Tin -> output: Tout",
        f"{_LISTS}; f: func; config: string = ''; config_proto: string = ''; executor_type: string = ''",
        _call,
    ),
    "If": _forms(
        "StatelessIf",
        "If",
        "cond: Tcond, input: Tin -> output: Tout",
        f"{_LISTS}; then_branch: func; else_branch: func; output_shapes: list(shape) = []",
        _if,
    ),
    "While": _forms(
        "StatelessWhile",
        "While",
        "input: T -> output: T",
        "T: list(type); cond: func; body: func; output_shapes: list(shape) = []; parallel_iterations: int = 10",
        _while,
    ),
}


@op(
    "Assert",
    "condition: bool, data: T ->",
    "T: list(type); summarize: int = 3",
    shape=None,
    stateful=True,
    differentiable=False,
    samples=lambda: [Sample(np.array(True), [np.arange(3)], expect=[])],
)
def assert_(condition: Array, data: list[Array], *, summarize: int) -> tuple[()]:
    if not condition.all():
        raise InvalidArgumentError(" ".join(["assertion failed:", *(_summary(each, summarize) for each in data)]))
    return ()


def _summary(array: Array, count: int) -> str:
    shown = np.ravel(array)[: None if count < 0 else max(count, 1)].tolist()
    text = " ".join(item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in shown)
    return f"[{text}{' ...' * (len(shown) < array.size)}]" if array.ndim else text


class _History:
    """What a loop keeps for its gradient: an immutable stack, as nested pairs of the rest and the top."""

    dtype = dtypes.resource
    held = None

    def __init__(self, pairs: Any) -> None:
        self.pairs = pairs


@op("_EmptyHistory", "-> history: resource", shape=lambda: (), differentiable=False)
def empty_history() -> _History:
    return _History(None)


@op(
    "_Push",
    "history: resource, value: T -> longer: resource",
    "T: type",
    shape=lambda *_: (),
    differentiable=False,
    any_engine=True,
)
def push(history: _History, value: Any) -> _History:
    return _History((history.pairs, value))


def _pop_shapes(history: Any, *, shape: Shape) -> list[Shape]:
    return [(), shape]


@op(
    "_Pop",
    "history: resource -> rest: resource, value: T",
    "T: type; shape: shape",
    shape=_pop_shapes,
    differentiable=False,
    any_engine=True,
)
def pop(history: _History) -> tuple[_History, Any]:
    rest, value = history.pairs
    return _History(rest), value
