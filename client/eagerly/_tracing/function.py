"""`eg.function`: Python code that is traced once for each signature, and then runs as one op on each task."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from eagerly._runtime import composite, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.local import LITERALS
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor
from eagerly._tracing.signature import TensorSpec
from eagerly._tracing.stored import Function
from eagerly._tracing.traced import Traced


class TracedFunction(Traced):
    """What `eg.function` makes of a Python function."""

    def graph(self, /, *args: Any, **kwargs: Any) -> Function:
        """The graph for these arguments, which may be `TensorSpec`s. Nothing runs.

        Its parameters are the tensors among the arguments, then `captures`, and its outputs are flat.
        """

        def stand_in(leaf: Any) -> Any:
            return Tensor(Value(leaf._spec, LITERALS, None)) if isinstance(leaf, TensorSpec) else leaf

        if not args and not kwargs and self._input_signature is not None:
            args = tuple(self._input_signature)
        args, kwargs = nests.map_leaves(stand_in, self._by_position(args, kwargs) if kwargs else (args, kwargs))
        concrete, values, _ = self._concrete(self._as_declared(args), kwargs, SCOPE.get())
        if concrete is None:
            raise composite.OpaqueValue(f"{self._name} has no graph: a custom device cannot unpack its tensors")
        body, placement = concrete.body, concrete.placement(values, SCOPE.get())
        captures = list(map(Tensor, body.flat_captures))
        return Function(body.function(body.results), captures, lambda node: str(placement.settle(node.site)))


@overload
def function(code: Callable[..., Any], /, *, input_signature: Sequence[Any] | None = None) -> TracedFunction: ...
@overload
def function(*, input_signature: Sequence[Any] | None = None) -> Callable[[Callable[..., Any]], TracedFunction]: ...
def function(code: Callable[..., Any] | None = None, /, *, input_signature: Sequence[Any] | None = None) -> Any:
    """Turns Python code into a graph, which is sent to each worker once and then called with one message.

    The code runs only while it is traced: once for each combination of the arguments' dtypes, shapes and
    Python values, and again when a global, closure variable, attribute or item that it read has changed.
    `input_signature` fixes the leading arguments' dtypes and shapes, with None for any size.

    - A function keeps its newest 256 traces, and a method has its own for each instance. One trace serves every
      device. Its graphs on the workers are freed when it is dropped.
    - When one traced function calls another, the inner code runs again and becomes part of the outer graph.
    - A write to an argument or a captured tensor reaches the caller. Results are never views of the arguments.
    - A tape treats a tensor that is passed twice as two sources. A subclass of dict arrives as a plain one.
    - A returned variable comes back as a tensor. A Python result keeps the value that it had while tracing.
    - If ops land on the client's own device, the call runs them before it returns. Inside a cond or loop, an input on
      the client does not place an op there.
    - The backward pass of a call computes the forward values again, except variable reads, random numbers and
      collectives, which the forward call saves. A loop stores its iterations only when its gradient is taken.
    """
    if code is None:
        return functools.partial(TracedFunction, input_signature=input_signature)
    return TracedFunction(code, input_signature)
