"""Ops that pass values on unchanged, within a task or between two."""

from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError, NotFoundError
from eagerly_core.ops import scratch
from eagerly_core.ops.axes import ELEMENTWISE
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, Sample, op
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, Spec, spec_of

_M = np.array([[1.0, 2.0], [3.0, 4.0]])


@op(
    "Identity",
    "input: T -> output: T",
    "T: type",
    axes=ELEMENTWISE,
    shape=lambda x: x._replace(value=None),
    samples=lambda: [Sample(_M, expect=_M)],
    copies=True,
    any_engine=True,
)
def identity(x: Any) -> Any:
    return x


@identity.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    return [dy]


@op(
    "IdentityN",
    "input: T -> output: T",
    "T: list(type)",
    scratch=scratch.views,
    shape=lambda xs: [x._replace(value=None) for x in xs],
    samples=lambda: [Sample([_M, _M[0]], expect=[_M, _M[0]])],
)
def identity_n(xs: list[Any]) -> list[Any]:
    return xs


@identity_n.gradient
def _(f: OpBuilder, node: Node, *dys: Any) -> list[Any]:
    return list(dys)


@op(
    "StopGradient",
    "input: T -> output: T",
    axes=ELEMENTWISE,
    shape=lambda x: x._replace(value=None),
    differentiable=False,
    samples=lambda: [Sample(_M, expect=_M)],
    copies=True,
    any_engine=True,
)
def stop_gradient(x: Any) -> Any:
    return x


@op(
    "PreventGradient",
    "input: T -> output: T",
    "message: string = ''",
    axes=ELEMENTWISE,
    shape=lambda x: x._replace(value=None),
    samples=lambda: [Sample(_M, expect=_M)],
    copies=True,
    any_engine=True,
)
def prevent_gradient(x: Any) -> Any:
    return x


@prevent_gradient.gradient
def _(f: OpBuilder, node: Node, dy: Any) -> list[Any]:
    raise NotFoundError(f"PreventGradient has no gradient: {node.attrs['message']}")


@op(
    "_Unless",
    "input: T, wrong: bool -> output: T",
    "message: string",
    axes="...->...",
    scratch=scratch.views,
    shape=lambda x, wrong: x.shape,
    samples=lambda: [Sample(_M, _M < 0, message="unused", expect=_M)],
)
def unless(x: Any, wrong: Array, *, message: str) -> Any:
    """Fails if any element of `wrong` is true. The error reaches whoever reads a result made from the output."""
    if wrong.any():
        raise InvalidArgumentError(message)
    return x


unless.gradient(lambda f, node, dy: [dy])


def _const_shape(*, value: Array) -> Spec:
    return spec_of(value, static=value.dtype.kind in "iu")


@op(
    "Const",
    "-> output: dtype",
    "value: tensor",
    shape=_const_shape,
    differentiable=False,
    samples=lambda: [Sample(value=_M, dtype=_M.dtype, expect=_M)],
)
def const(*, value: Array) -> Array:
    return value


@op("NoOp", "->", shape=None, differentiable=False, samples=lambda: [Sample(expect=[])])
def no_op() -> tuple[()]:
    return ()


@op(
    "_SendTo",
    "tensor: T ->",
    "to_task: string; key: string",
    shape=None,
    stateful=True,
    differentiable=False,
    label=lambda _: ("copy", "copy out"),
)
def send_to(tensor: Any, *, to_task: str, key: str, runtime: Runtime) -> tuple[()]:
    """The first half of a copy. It never waits."""
    runtime.send(to_task, key, tensor)
    return ()


@op(
    "_ToDevice",
    "input: T -> output: T",
    shape=lambda x: x.shape,
    stateful=True,
    differentiable=False,
    any_engine=True,
    label=lambda _: ("copy", "copy between devices"),
)
def to_device(x: Any, *, runtime: Runtime) -> Any:
    """A copy from another device of the same worker."""
    return runtime.engine.from_host(runtime.engine.to_host(dtypes.boxed(x)))


def _recv_shape(*, shape: Shape) -> Shape:
    return shape


@op(
    "_RecvFrom",
    "-> tensor: T",
    "from_task: string; key: string; shape: shape = None",
    shape=_recv_shape,
    label=lambda _: ("copy", "copy in"),
    stateful=True,
    differentiable=False,
)
def recv_from(*, from_task: str, key: str, runtime: Runtime) -> Any:
    """The second half of a copy."""
    return runtime.receive(from_task, key)
