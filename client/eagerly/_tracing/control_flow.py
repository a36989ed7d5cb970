"""What conds and loops have in common.

What a gradient needs from their forward pass is pushed on histories, one for each value and at its site.
Pruning removes all of that unless a gradient is taken.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly._runtime import composite, dispatch, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.literals import literal
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor, raw_ops
from eagerly._tracing.concrete import Concrete
from eagerly._tracing.signature import as_value
from eagerly._tracing.sites import Site
from eagerly._tracing.trace import Trace
from eagerly._variable import Variable
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.library.control import function_ops
from eagerly_core.ops.gradient_tools import vector_of, with_shape
from eagerly_core.specs import Spec, common_shape, compatible


def run_once(name: str, code: Callable[[], Any]) -> Any:
    return Concrete(name, lambda _: (code(), {}), (), ())((), SCOPE.get())


def check_callable(**given: Any) -> None:
    for name, value in given.items():
        if not callable(value):
            raise InvalidArgumentError(f"{name} must be a function, not a {type(value).__name__}; wrap it in a lambda")


def as_predicate(given: Any, what: str) -> Value:
    value = as_value(given)
    if value.spec.dtype != dtypes.bool_ or not compatible(value.spec.shape, ()):
        raise InvalidArgumentError(f"{what} must be a scalar bool, not {value.spec}")
    if value.backend.is_batch:
        raise InvalidArgumentError(f"inside eg.vmap, {what} must be the same for all examples; use eg.where or eg.scan")
    first, *others = composite.parts([value])
    if others:
        complaint = literal(f"{what} differs among the members of {value.backend.device}; use eg.where to let it")
        for other in others:
            same = raw_ops.Equal(Tensor(first), Tensor(other), device=other.backend.device)
            run_beside(function_ops.assert_, [same._value, complaint], other)
    if first.spec.shape == ():
        return first
    return raw_ops.Reshape(Tensor(first), (), device=first.backend.device)._value  # type: ignore[no-any-return]


def matching_leaves(nest: Any, like: Any, rule: str) -> list[Any]:
    try:
        leaves = [nest] if like is None else nests.flatten(nest, like)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{rule}: {error.message}") from None
    for leaf, other in zip(leaves, nests.flatten(like), strict=True):
        if (leaf is None) != (other is None) or isinstance(leaf, list | tuple | dict):
            raise InvalidArgumentError(f"{rule}, with tensors and None in the same places")
    return leaves


def check_dtypes(a: Value, b: Value, what: str) -> None:
    if a.spec.dtype != b.spec.dtype:
        found = f"{dtypes.name(a.spec.dtype)} and {dtypes.name(b.spec.dtype)}"
        raise InvalidArgumentError(f"{what} must have the same dtype, but have {found}; cast one")


def either(a: Spec, b: Spec) -> Spec:
    return a._replace(shape=common_shape(a.shape, b.shape))


def control_site(trace: Trace, inputs: Sequence[Value], results: Sequence[Value], first_inner: int) -> Site:
    """The site of a cond or loop. What nothing places inside it goes there too."""
    inner = trace.sites.all[first_inner:]
    pulls = [
        value
        for value in (*map(trace.own, inputs), *results)
        if value.spec.dtype is not dtypes.resource or value.spec.held
    ]
    site = trace.site(SCOPE.get(), pulls, remote_only=True)
    for each in inner:
        each.consumer = each.consumer or site
    return site


def run_beside(op: Any, inputs: Sequence[Value], place: Value, **attrs: Any) -> Sequence[Value]:
    return dispatch.execute(op, inputs, tuple(attrs.items()), place.backend.device)


def new_history(value: Value) -> Value:
    return run_beside(function_ops.empty_history, [], value)[0]


def push(history: Value, value: Value) -> Value:
    return run_beside(function_ops.push, [history, value], history)[0]


def pop(history: Value, like: Value) -> Sequence[Value]:
    return run_beside(function_ops.pop, [history], history, T=like.spec.dtype, shape=like.spec.shape)


def zeros_like(value: Value) -> Value:
    operand = Variable._of(value) if value.spec.held else Tensor(value)
    return raw_ops.ZerosLike(operand, device=value.backend.device)._value  # type: ignore[no-any-return]


def rows_like(value: Value, count: Any) -> Tensor:
    """Zeros for `count` such values, one after another. It reads only the spec, so `value` may be of any trace."""
    shape = value.spec.shape
    if shape is None or None in shape:
        raise UnimplementedError(
            f"scan and a loop's second derivative need values whose sizes are known and fixed, not {value.spec}"
        )
    # A symbolic value's own device belongs to its trace. The loop will move the zeros to where they are written.
    device = value.backend.device if value.backend.is_composite else None
    zeros = raw_ops.Fill(vector_of(raw_ops, [count, *shape]), np.zeros((), value.spec.dtype), device=device)
    rows: Tensor = with_shape(raw_ops, zeros, (None, *shape))
    rows._value.weak = value.weak
    return rows
