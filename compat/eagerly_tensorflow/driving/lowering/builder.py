"""What a rule is, and the builder that applies rules until only TensorFlow's ops are left.

A **rule** takes the builder, a `Term` for each input (a list for a list input), and by keyword the attrs that it
names. It returns what the op would, or None to have the op sent as it is.
"""

import abc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Call, Op, find
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import Spec, spec_of
from eagerly_tensorflow.driving.lowering.shared import SHARED

Rule = TypeVar("Rule", bound=Callable[..., Any])


class _Entry(NamedTuple):
    rule: Callable[..., Any]
    attrs: list[str]


_RULES: dict[str, _Entry] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, _Entry(rule, inspect.getfullargspec(rule).kwonlyargs)))
        return rule

    return add


def is_supported(name: str) -> bool:
    return name in SHARED or name in _RULES or getattr(find(name), "formula", None) is not None


def _refusal(what: str) -> UnimplementedError:
    return UnimplementedError(f"a TensorFlow worker cannot run {what}; run it on an eagerly worker or on the client")


def theirs(name: str, arguments: str, attrs: str, shape: Callable[..., Any]) -> Op:
    """An op that only TensorFlow has, for `Lowering.send`."""
    return Op(name, Signature(arguments, attrs), tuple, shape)


class Term:
    """A tensor in a rule. `data` is an array for a constant, else whatever the builder's `_emit` gave."""

    __slots__ = ("_f", "data", "dtype", "shape", "spec")

    def __init__(self, f: "Lowering", spec: Spec, data: Any) -> None:
        self._f, self.spec, self.data = f, spec, data
        self.dtype = spec.dtype
        self.shape: Any = spec.shape

    @property
    def is_constant(self) -> bool:
        return isinstance(self.data, np.ndarray)

    def __add__(self, other: Any) -> Any:
        return self._f.AddV2(self, other)

    def __sub__(self, other: Any) -> Any:
        return self._f.Sub(self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._f.Sub(other, self)

    def __mul__(self, other: Any) -> Any:
        return self._f.Mul(self, other)

    def __truediv__(self, other: Any) -> Any:
        return self._f.RealDiv(self, other)


class Lowering(OpBuilder):
    """Lowers one op of the user's."""

    def __init__(self) -> None:
        self._open: list[tuple[Op, Mapping[str, Any]]] = []  # The ops whose rules are running, outermost first.

    @abc.abstractmethod
    def _emit(self, op: Op, inputs: Sequence[Term], call: Call) -> Sequence[Any]:
        """Sends one of TensorFlow's ops, and gives the `data` of each output."""

    @abc.abstractmethod
    def _fetch(self, term: Term) -> Array:
        """Waits for a term that is not a constant."""

    def lower(self, op: Op, inputs: Sequence[Term], attrs: Attrs) -> Sequence[Term]:
        call = op.resolve(tuple(term.spec for term in inputs), attrs)
        if not is_supported(op.name):
            raise _refusal(op.name)
        results = op.formula and op.formula(self, inputs, call.attrs)
        if op.name in _RULES:
            rule, named = _RULES[op.name]
            grouped = op.signature.group(inputs, op.signature.input_lengths(len(inputs), call.attrs))
            self._open.append((op, call.attrs))
            results = rule(self, *grouped, **{name: call.attrs[name] for name in named})
            self._open.pop()
        if results is None:
            return self._unlowered(op, inputs, call)
        return [results] if op.signature.has_one_output else results

    def _unlowered(self, op: Op, inputs: Sequence[Term], call: Call) -> list[Term]:
        return [Term(self, *pair) for pair in zip(call.outputs, self._emit(op, inputs, call), strict=True)]

    # For rules

    def send(self, op: Op, *inputs: Term, **attrs: Any) -> Any:
        """Sends an op with no rule applied to it."""
        call = op.resolve(tuple(term.spec for term in inputs), tuple(attrs.items()))
        outputs = self._unlowered(op, inputs, call)
        return outputs[0] if op.signature.has_one_output else outputs

    def same(self, *inputs: Term, **changed: Any) -> Any:
        """Sends the op that is being lowered, with other inputs or attrs."""
        op, attrs = self._open[-1]
        implied = {arg.type_attr for arg in op.signature.inputs}
        return self.send(op, *inputs, **{name: attrs[name] for name in attrs if name not in implied} | changed)

    def refusal(self, case: str) -> UnimplementedError:
        """The error for a case of the user's op that no rule covers."""
        return _refusal(f"{self._open[0][0].name} {case}")

    def constant(self, value: Any, dtype: DType | None = None, static: bool = False) -> Term:
        array = dtypes.to_array(value, dtype)
        return Term(self, spec_of(array, static), array)

    def read(self, term: Term) -> Array:
        """The elements, which takes a wait unless it is a constant."""
        return term.data if term.is_constant else self._fetch(term)

    def sized(self, term: Term) -> Term:
        """The term with its whole shape, which takes a wait if a size is unknown."""
        if term.spec.size is not None:
            return term
        shape = tuple(self.read(self.Shape(term, out_type=dtypes.int64)).tolist())
        return Term(self, Spec(term.dtype, shape), term.data)

    # OpBuilder

    def _dtype_of(self, value: Any) -> DType | None:
        return value.dtype if isinstance(value, Term) else None

    def _convert(self, value: Any, dtype: DType | None, static: bool) -> Term:
        if isinstance(value, Term):
            return self.constant(value.data, static=True) if static and value.is_constant else value
        if isinstance(value, np.ndarray | np.generic):
            dtype = None
        elif dtype is None and value == ():
            dtype = dtypes.int64
        return self.constant(value, dtype, static)

    def _apply(self, op: Op, inputs: Sequence[Term], attrs: Attrs, device: Any) -> Sequence[Term]:
        return self.lower(op, inputs, attrs)
