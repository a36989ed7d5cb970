"""The op registry. An op's signature, shape rule, kernel, gradient and samples stand together:

    @op("Square", "x: T -> y: T", "T: {numeric}", shape=same_shape, samples=lambda: [...])
    def square(x): ...

    @square.gradient
    def _(f, node, dy): ...

A **kernel** takes one positional argument for each input (a list for a list input), then by keyword
the attrs that it names. It may also name `runtime`, and `out`: an uninitialised array for its only
output, passed when that is large and otherwise left at its default. Inputs are arrays or NumPy scalars,
and must not be changed. It returns one such value if the op has one plain output, else a flat
sequence. Views of inputs are fine.

A **shape rule** takes the same inputs as `Spec`s, and the attrs that it names. It returns a shape or a
`Spec` for a plain output, else a flat list of them. Sizes and ranks may be unknown. The inputs named
in `static` have their `value` set when it is known.

A **shortcut** is for a function's node whose sizes and static inputs are all known, and whose one output is small.
It takes the inputs' `Spec`s, the output's, and the attrs. It returns None, or a callable that takes the inputs that
are not static and gives exactly what the kernel would, with less Python on the way.

A **gradient** takes an `OpBuilder`, the forward `Node`, and a gradient for each output (None for one that
nothing used, when there are several). It returns a flat sequence with an entry for each leading input:
a gradient, None, a `Part`, or a function of no arguments that is called only if that gradient is needed.
"""

import difflib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eagerly_core.engines import Engine
from eagerly_core.errors import AlreadyExistsError, EagerlyError, InvalidArgumentError, NotFoundError
from eagerly_core.ops.attrs import Attrs, TensorAttr
from eagerly_core.ops.axes import ELEMENTWISE, Rule
from eagerly_core.ops.signature import Signature
from eagerly_core.runtime import Runtime
from eagerly_core.specs import MAX_RANK, Spec, spec_of
from eagerly_core.timeline import Label
from eagerly_protos.v1.graph_pb2 import OpDef

Kernel: TypeAlias = Callable[..., Any]
Shortcut: TypeAlias = Callable[[Sequence[Spec], Spec, Mapping[str, Any]], Kernel | None]
Binder: TypeAlias = Callable[[Mapping[str, Any], Runtime], Kernel | None]
Scratch: TypeAlias = Callable[[Sequence[Spec], Sequence[Spec]], int]
Gradient: TypeAlias = Callable[..., Sequence[Any]]

_CACHED_CALLS = 512
_OPS: dict[str, "Op"] = {}


class Sample:
    """Inputs and attrs on which the generated tests try an op.

    `expect` gives the answer by other means than the kernel: a value, or a function of the inputs.
    """

    def __init__(self, *inputs: Any, expect: Any = None, **attrs: Any) -> None:
        self.inputs = inputs
        self.expect = expect
        self.attrs = attrs


class Node(NamedTuple):
    """A forward op as its gradient sees it. Inputs and outputs are flat; attrs are complete.

    `needed` says for each input whether anything will use its gradient.
    """

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    attrs: Mapping[str, Any]
    needed: Sequence[bool]


class Call(NamedTuple):
    """An op checked against the specs of its inputs."""

    attrs: dict[str, Any]
    outputs: tuple[Spec, ...]


class Share(NamedTuple):
    """One task's part of an op that spans tasks. `inputs` and `outputs` are positions among the whole op's."""

    task: str
    op: "Op"
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: Attrs
    peers: tuple[str, ...]


class Reuse(NamedTuple):
    """How a gradient op, in a plan, takes from its `forward` op what it would otherwise compute again."""

    forward: "Op"
    shared: slice  # Those of its inputs that are the forward op's.
    pays: Callable[..., bool]  # Takes their specs.
    keeping: "Op"  # Stands for the forward op, and has one more output.
    using: "Op"  # Stands for the gradient op, and gets that output in place of the input `replaced`.
    replaced: int


Split: TypeAlias = Callable[[tuple[str, ...], tuple[Spec, ...], Attrs], Sequence[Share]]


class Op:
    """An op, with everything that executors, passes and devices need to know about it.

    An op whose first input is a resource runs on that resource's device.

    | Option | Means |
    |---|---|
    | `stateful` | Running it twice, or not at all, can be observed |
    | `writes` | It changes the variables among its inputs |
    | `differentiable` | If False, gradients stop here. If True but it has no gradient, they raise. |
    | `fresh` | Its output never shares memory with an input, and it keeps none. True of every ufunc. |
    | `overwrites` | It is elementwise, and its `out` follows the inputs and may be any of them, as in a ufunc |
    | `in_place` | Its kernel's `out` may be its first input, and then it writes only the elements that change |
    | `view` | Its output is its first input's elements, in the same memory where possible |
    | `copies` | Its output equals its first input whenever their dtypes are equal |
    | `keeps_elements` | Its output equals its first input whenever their dtypes and shapes are equal |
    | `neutral` | For each input, the number that makes the output equal the other input, or None |
    | `shape_only` | It reads the dtype and shape of its input, and not the elements |
    | `any_engine` | Its kernel only passes arrays on, so it serves every engine as it is |
    | `scratch` | From the input and output specs, the most bytes that its kernel takes beside outputs of known size |
    | `axes` | Which axes of its inputs and outputs are the same, so that a mesh can run it on pieces: see `axes.py` |
    | `start_attr` | Its first input is a shape, and this attr lets it make only the elements from some position on |
    | `replica_attr` | The attr to which a parallel device adds each member's index |
    | `joins_clients` | It is, or it calls, a collective whose other members are run by other clients |
    | `label` | Gives its kind and name on a timeline, from its attrs |
    | `on_skip` | Is called on a worker in place of the kernel, when an input has failed or the op was cancelled |
    | `split` | It spans tasks. Inputs stay where they are, and output i is made on the device of input i. |

    `split(task of each input, input specs, attrs)` gives the shares that run in the op's stead.
    """

    # For the call of a traced function, as a tape sees it: the function's inputs, its ops and its outputs.
    body: tuple[Sequence[Any], Sequence[Any], Sequence[Any]] | None = None

    def __init__(
        self,
        name: str,
        signature: Signature,
        kernel: Kernel,
        shape: Callable[..., Any] | None,
        *,
        static: Iterable[str] = (),
        samples: Callable[[], Sequence[Sample]] = tuple,
        stateful: bool = False,
        writes: bool = False,
        differentiable: bool = True,
        fresh: bool = False,
        overwrites: bool = False,
        in_place: bool = False,
        view: bool = False,
        copies: bool = False,
        keeps_elements: bool = False,
        neutral: Sequence[int | None] = (),
        shape_only: bool = False,
        any_engine: bool = False,
        scratch: Scratch | None = None,
        axes: Rule | None = None,
        start_attr: str = "",
        replica_attr: str = "",
        joins_clients: bool = False,
        label: Callable[[Mapping[str, Any]], tuple[str, str]] | None = None,
        on_skip: Callable[[EagerlyError, Runtime, Mapping[str, Any]], None] | None = None,
        split: Split | None = None,
    ) -> None:
        self.name = name
        self.signature = signature
        self.kernel = kernel
        self.shape_rule = shape
        self.static = frozenset(static)
        self.stateful = stateful or writes or split is not None
        self.writes = writes
        self.differentiable, self.samples, self.split, self.on_skip = differentiable, samples, split, on_skip
        self.overwrites = overwrites or isinstance(kernel, np.ufunc)
        self.fresh, self.view, self.shape_only = fresh or self.overwrites, view, shape_only
        self.copies, self.keeps_elements, self.neutral, self.in_place = copies, keeps_elements, neutral, in_place
        self.any_engine, self.replica_attr, self.joins_clients = any_engine, replica_attr, joins_clients
        self.scratch, self.axes, self.start_attr, self._label = scratch, axes, start_attr, label
        self.gradient_rule: Gradient | None = None
        # For a fused op, what it is short for: see `formulas.py`. It takes a builder, the inputs and the attrs.
        self.formula: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any] | None = None
        self.reuse: Reuse | None = None
        self.shortcut_rule: Shortcut | None = None
        self.view_rule: Shortcut | None = None
        self._binder: Binder | None = None
        self._calls: dict[tuple[tuple[Spec, ...], Attrs], Call] = {}

    def __repr__(self) -> str:
        return self.name

    def gradient(self, rule: Gradient) -> Gradient:
        if self.gradient_rule is not None:
            raise AlreadyExistsError(f"{self.name} already has a gradient")
        self.gradient_rule = rule
        return rule

    def shortcut(self, rule: Shortcut) -> Shortcut:
        self.shortcut_rule = rule
        return rule

    def binder(self, rule: Binder) -> Binder:
        """`rule` may stand in for `bind`, to do once what the kernel would do with its attrs on every call."""
        self._binder = rule
        return rule

    def as_view(self, rule: Shortcut) -> Shortcut:
        """`rule` is a shortcut that never copies. A plan uses it where the input stays alive and unchanged anyway."""
        self.view_rule = rule
        return rule

    def label(self, attrs: Mapping[str, Any], source: str) -> Label:
        kind, name = ("op", self.name) if self._label is None else self._label(attrs)
        return Label(kind, name, source.partition("\n")[0])

    @property
    def is_elementwise(self) -> bool:
        """Whether it computes each element of its one output from the inputs' elements at that position."""
        passes_on = self.any_engine or self.shape_only
        return self.axes == ELEMENTWISE and self.signature.has_one_output and not (self.stateful or passes_on)

    def definition(self) -> OpDef:
        return self.signature.to_proto(self.name, self.stateful)

    @functools.cached_property
    def kernel_keywords(self) -> frozenset[str]:
        return self._keywords(self.kernel)

    @functools.cached_property
    def _rule_keywords(self) -> frozenset[str]:
        return self._keywords(self.shape_rule)

    def _keywords(self, function: Any) -> frozenset[str]:
        """The keywords that a kernel or shape rule takes. With `**attrs` it takes every attr."""
        if not inspect.isfunction(function):
            # A bare ufunc is the fastest kernel: no Python frame stands in front of it.
            return frozenset({"out"} if hasattr(function, "nout") else ())
        parameters = list(inspect.signature(function).parameters.values())
        named = frozenset(each.name for each in parameters) - {arg.name for arg in self.signature.inputs}
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            named |= self.signature.attrs.keys()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        return named - set(positional[: len(self.signature.inputs)])

    def resolve(self, inputs: tuple[Spec, ...], attrs: Attrs = ()) -> Call:
        """Checks a call and infers its outputs. Repeated calls are answered from a cache."""
        call = self._calls.get((inputs, attrs))
        if call is None:
            try:
                complete = self.signature.complete(attrs, [spec.dtype for spec in inputs])
                call = Call(complete, self.infer(inputs, complete))
            except EagerlyError as error:
                described = f"{self.name}({', '.join(map(str, inputs[:8]))}{', ...' * (len(inputs) > 8)})"
                raise type(error)(f"{described}: {error.message}") from None
            if len(self._calls) >= _CACHED_CALLS:
                self._calls.clear()
            if not any(isinstance(value, TensorAttr) for value in complete.values()):
                self._calls[inputs, attrs] = call
        return call

    def infer(self, inputs: Sequence[Spec], attrs: Mapping[str, Any]) -> tuple[Spec, ...]:
        """The outputs' specs, given complete attrs."""
        signature = self.signature
        output_dtypes = [dtype for arg in signature.outputs for dtype in arg.dtypes_under(attrs)]
        if self.shape_rule is None:
            return tuple(Spec(dtype, None) for dtype in output_dtypes)
        grouped = signature.group(inputs, signature.input_lengths(len(inputs), attrs))
        found = self.shape_rule(*grouped, **_select(attrs, self._rule_keywords))
        shapes = [found] if signature.has_one_output else found or []
        outputs = tuple(
            shape if isinstance(shape, Spec) else Spec(dtype, shape)
            for dtype, shape in zip(output_dtypes, shapes, strict=True)
        )
        if any((spec.rank or 0) > MAX_RANK for spec in outputs):
            raise InvalidArgumentError(f"the result would have more than {MAX_RANK} axes")
        return outputs

    def specs_of(
        self, values: Sequence[Any], attrs: Mapping[str, Any], engine: Engine | None = None
    ) -> tuple[Spec, ...]:
        """The specs of actual inputs, with the values of the static ones."""
        lengths = self.signature.input_lengths(len(values), attrs)
        static = [
            arg.name in self.static for arg, n in zip(self.signature.inputs, lengths, strict=True) for _ in range(n)
        ]
        if engine is not None and self.static:
            values = [engine.to_host(value) if shown else value for value, shown in zip(values, static, strict=True)]
        return tuple(map(spec_of, values, static))

    def bind(self, attrs: Mapping[str, Any], runtime: Runtime) -> Kernel:
        """The NumPy kernel as a function of flat inputs alone (and `out`, if it takes that)."""
        if self._binder is not None and (bound := self._binder(attrs, runtime)) is not None:
            return bound
        keywords = _select(attrs, self.kernel_keywords)
        if "runtime" in self.kernel_keywords:
            keywords["runtime"] = runtime
        kernel = functools.partial(self.kernel, **keywords) if keywords else self.kernel
        if not self.signature.has_list_input:
            return kernel
        lengths = [len(arg.dtypes_under(attrs)) for arg in self.signature.inputs]
        ends = zip(self.signature.inputs, lengths, itertools.accumulate(lengths), strict=True)
        places = [slice(end - length, end) if arg.is_list else end - 1 for arg, length, end in ends]
        return lambda *flat, **out: kernel(*map(list(flat).__getitem__, places), **out)


def _select(attrs: Mapping[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {
        name: value.array if isinstance(value, TensorAttr) else value for name, value in attrs.items() if name in names
    }


def register(new: Op) -> Op:
    if _OPS.setdefault(new.name, new) is not new:
        raise AlreadyExistsError(f"an op named {new.name} is already registered")
    return new


def unregister(old: Op) -> None:
    del _OPS[old.name]


def op(
    name: str, arguments: str, attrs: str = "", *, shape: Callable[..., Any] | None, **options: Any
) -> Callable[[Kernel], Op]:
    """Registers the decorated kernel. `options` are those of `Op`; `shape=None` leaves shapes unknown."""
    return lambda kernel: register(Op(name, Signature(arguments, attrs), kernel, shape, **options))


def find(name: str) -> Op | None:
    return _OPS.get(name)


def lookup(name: str) -> Op:
    try:
        return _OPS[name]
    except KeyError:
        close = difflib.get_close_matches(name[:100], _OPS, n=3)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise NotFoundError(f"no op is named {name[:100]!r}{hint}") from None


def all_ops() -> list[Op]:
    return sorted(_OPS.values(), key=lambda each: each.name)
