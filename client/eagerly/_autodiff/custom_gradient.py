"""Functions that bring their own gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly._autodiff.transforms import as_operand, or_zeros
from eagerly._runtime import nests
from eagerly._runtime.backend import Value
from eagerly._runtime.scope import SCOPE, Recorder, scoped
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._variable import check_fits, fitting
from eagerly_core.dtypes import INEXACT, resource
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.control.identity import identity_n
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, Op

_TENSOR_LIKE = (Operand, np.ndarray, np.generic, float, complex)


def custom_gradient(f: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorates a function that returns its result and a function for its gradient.

    That function takes a gradient for each tensor of the result, and returns a gradient or None for each
    positional argument, nested as the argument is. Arrays and floats among those become tensors; other
    values, and keyword arguments, are passed on as they are.

    Asking for the gradient of a variable or tensor that the function uses, but does not take as a positional
    argument, raises InvalidArgumentError.
    """

    @functools.wraps(f, updated=())
    def call(*args: Any, **keywords: Any) -> Any:
        leaves = nests.flatten(args)
        tensors = {at: as_operand(leaf)._value for at, leaf in enumerate(leaves) if isinstance(leaf, _TENSOR_LIKE)}
        positions, inputs = list(tensors), list(tensors.values())
        passed = [Tensor(tensors[at]) if at in tensors else leaf for at, leaf in enumerate(leaves)]
        seen = _Seen(inputs)
        # Tapes see the ops inside too: a second derivative passes through the values that the gradient uses.
        with scoped(recorders=(*SCOPE.get().recorders, seen)):
            returned = f(*nests.pack(args, passed), **keywords)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise InvalidArgumentError(f"{name} must return its result and a function for its gradient")
        result, gradient = nests.map_leaves(sealed, returned[0]), returned[1]
        structure = nests.map_leaves(lambda _: 0, args)

        def rule(builder: OpBuilder, node: Node, *given: Any) -> Sequence[Any]:
            if any(node.needed[len(positions) :]):
                raise InvalidArgumentError(
                    f"{name} uses a variable or a watched tensor that its own gradient does not cover; "
                    "pass it as a positional argument, or use it through eg.stop_gradient"
                )
            terms = _flat_terms(gradient(*or_zeros(given, node.outputs)), structure, name)
            own = [terms[at] for at in positions]
            return checked_terms(own, node.inputs[: len(own)], f"the gradient of {name}")

        op = Op(identity_n.name, identity_n.signature, identity_n.kernel, identity_n.shape_rule)
        op.gradient(rule)
        outputs = [leaf._value for leaf in nests.flatten(result)]
        for recorder in SCOPE.get().recorders:
            recorder.record(op, [*inputs, *seen.uncovered], (), outputs)
        return result

    def sealed(leaf: Any) -> Tensor:
        """A result that tapes know only by the rule. A graph cannot hold the rule, and says so if it is asked."""
        x = Tensor(as_operand(leaf)._value)
        with scoped(recorders=()):
            hidden: Tensor = raw_ops.PreventGradient(x, message=lost, device=x.device)
        return hidden

    name = getattr(f, "__name__", "the function")
    lost = f"the custom gradient of {name} is Python code, which a graph cannot hold; use Function.set_gradient"
    return call


class _Seen(Recorder):
    """Finds the floating-point values that a function uses, but neither was given nor computed from those."""

    def __init__(self, given: Sequence[Value]) -> None:
        self._known = set(given)
        self.uncovered: list[Value] = []

    def record(self, op: Op, inputs: Sequence[Value], attrs: Attrs, outputs: Sequence[Value]) -> None:
        if op.differentiable:
            # What was read stands for a variable, whose handle cannot leave its device.
            reads = outputs if any(value.spec.dtype is resource for value in inputs) else ()
            for value in (*inputs, *reads):
                if value not in self._known and value.backend.pull and value.spec.dtype in INEXACT:
                    self._known.add(value)
                    self.uncovered.append(value)
        self._known.update(outputs)


def _flat_terms(terms: Any, args: tuple[Any, ...], name: str) -> list[Any]:
    """A gradient for each leaf of the arguments. A lone argument's need not be in a tuple."""
    lone = len(args) == 1 and (isinstance(args[0], list | tuple) or not isinstance(terms, list | tuple))
    try:
        return nests.flatten(terms, args[0] if lone else args)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"the gradient of {name} must return a tensor or None for each argument: {error.message}"
        ) from None


def checked_terms(terms: Sequence[Any], inputs: Sequence[Tensor], what: str) -> Sequence[Any]:
    """What a gradient of the user's own returned, once it is known to fit the inputs."""
    if len(terms) != len(inputs):
        raise InvalidArgumentError(
            f"{what} returned {len(terms)} values for {len(inputs)} inputs; return a tensor or None for each"
        )
    checked = list(terms)
    for position, (term, value) in enumerate(zip(terms, inputs, strict=True)):
        expected = value._spec.held or value._spec
        if isinstance(term, Tensor):
            checked[position] = Tensor(fitting(term, expected, f"{what} for input {position}"))
        elif isinstance(term, Operand):
            check_fits(term, expected, f"{what} for input {position}")
        elif term is not None:
            raise InvalidArgumentError(
                f"{what} returned a {type(term).__name__} for input {position}; compute it with eagerly's ops"
            )
    return checked
