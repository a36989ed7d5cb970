"""Choosing the trace for a call: by the signature of its arguments, and then by its guards."""

import collections
import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from eagerly._indexed_slices import IndexedSlices, sparse_shape, tensors_in
from eagerly._runtime import composite, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.scope import SCOPE, Scope
from eagerly._tensor import Tensor
from eagerly._tracing import signature
from eagerly._tracing.concrete import Concrete, composite_scope, keep
from eagerly._tracing.signature import TensorSpec
from eagerly._variable import Variable
from eagerly_core.dtypes import resource
from eagerly_core.errors import InvalidArgumentError

_MOST_TRACES = 256
_MOST_VARIANTS = 8
# Retracing is repeated when this many traces fall within twice as many calls.
_RETRACES = 5


class _TracedMethods(dict["Traced", "Traced"]):
    """An instance's own traces. They stay behind when it is pickled or copied deeply."""

    def __reduce__(self) -> Any:
        return dict, ()


class Traced:
    """Python code with its traces. A call finds the trace that fits, or makes one."""

    def __init__(self, code: Callable[..., Any], input_signature: Sequence[Any] | None = None) -> None:
        if not callable(code):
            raise InvalidArgumentError(f"eg.function takes a function, not a {type(code).__name__}")
        if input_signature is not None and not (
            isinstance(input_signature, list | tuple)
            and all(isinstance(leaf, TensorSpec) for leaf in nests.flatten(input_signature))
        ):
            raise InvalidArgumentError(
                "input_signature is a list with an eg.TensorSpec, or a nest of them, per argument"
            )
        functools.update_wrapper(self, code, updated=())
        self._code, self._input_signature = code, input_signature
        self._name: str = getattr(code, "__name__", type(code).__name__)
        # A signature's traces, newest first, which differ in what their guards expect. None stands for a signature
        # that cannot be traced, because a custom device's tensors are opaque.
        self._traces: dict[Any, list[Concrete] | None] = {}
        self._lock = threading.RLock()
        self._calls = 0
        self._traced_at: collections.deque[int] = collections.deque(maxlen=_RETRACES)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it keeps its traces with each instance."""
        if instance is None:
            return self
        if not isinstance(getattr(instance, "__dict__", None), dict):
            # A class, or an instance with slots, has no place for them, so it is part of the signature.
            if self._input_signature is not None:
                raise InvalidArgumentError(
                    f"{self._name} has an input_signature, so it must be a method of an instance with a __dict__"
                )
            return functools.partial(self, instance)
        bound = vars(instance).get("_traced_methods", {})
        # A copy of an instance starts with its original's entries.
        if self not in bound or bound[self]._code.__self__ is not instance:
            method = type(self)(self._code.__get__(instance), self._input_signature)
            bound = vars(instance)["_traced_methods"] = _TracedMethods({**bound, self: method})
        return bound[self]

    def __deepcopy__(self, memo: Any) -> "Traced":
        """A copy of a model gets a function that is bound to the copy, and has no traces yet."""
        if inspect.isfunction(self._code):
            return self
        # The code may lead back to this function, so the copy must exist before its code does.
        other = memo[id(self)] = type(self)(self._code, self._input_signature)
        other.__wrapped__ = other._code = copy.deepcopy(self._code, memo)  # type: ignore[attr-defined]
        return other

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = SCOPE.get()
        if kwargs:
            args, kwargs = self._by_position(args, kwargs)
        given = args
        if self._input_signature is not None:
            args = self._as_declared(args)
        if scope.tracer is None:
            self._calls += 1
            concrete, values, pass_variables = self._concrete(args, kwargs, scope)
            if concrete is not None:
                if not concrete.writes:
                    return concrete(values, scope)
                arguments = self._parameters(given, kwargs, pass_variables)
                if not concrete.writes_to_shared(arguments):
                    return concrete(values, scope, arguments)
        # Inside another function, its ops join that graph. Otherwise they run one by one.
        return self._code(*args, **kwargs)

    def _parameters(self, args: Any, kwargs: Any, pass_variables: bool) -> list[Any]:
        """The caller's objects that become the graph's parameters, in order."""
        declared = self._input_signature or ()
        rest = [each for leaf in nests.flatten((args[len(declared) :], kwargs)) for each in tensors_in(leaf)]
        leading = nests.flatten(args[: len(declared)], declared)
        return [*leading, *(leaf for leaf in rest if signature.is_parameter(leaf, pass_variables))]

    @functools.cached_property
    def _python_signature(self) -> inspect.Signature:
        return inspect.signature(self._code)

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = self._python_signature.bind(*args, **kwargs)
        return bound.args, bound.kwargs

    def _as_declared(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments, as tensors where the input signature says so."""
        declared = self._input_signature or ()
        if len(args) < len(declared):
            raise InvalidArgumentError(f"{self._name} got {len(args)} arguments, but its signature has {len(declared)}")
        pairs = enumerate(zip(nests.flatten(declared), nests.flatten(args[: len(declared)], declared), strict=True))
        tensors = [spec._accept(leaf, f"tensor {at} of the arguments of {self._name}") for at, (spec, leaf) in pairs]
        return (*nests.pack(declared, tensors), *args[len(declared) :])

    def _concrete(
        self, args: Any, kwargs: Any, scope: Scope, pass_variables: bool = True
    ) -> tuple[Concrete | None, list[Value], bool]:
        declared = len(self._input_signature or ())
        try:
            values = [leaf._value for leaf in nests.flatten(args[:declared])] if declared else []
            key = (
                composite_scope(scope),
                *[(at, signature.layout(value)) for at, value in enumerate(values) if value.backend.is_composite],
                signature.describe(args[declared:], values, pass_variables),
                signature.describe(kwargs, values, pass_variables) if kwargs else None,
            )
        except composite.OpaqueValue:
            return None, [], pass_variables
        traces = self._traces.get(key)
        if traces and traces[0].guards.broken() is None:
            concrete: Concrete | None = traces[0]
        else:
            with self._lock:
                concrete = self._find_or_trace(
                    key, functools.partial(self._trace, args, kwargs, values, pass_variables)
                )
        handles = [value for value in values if value.spec.dtype is resource]
        if (
            handles
            and pass_variables
            and concrete
            and len({*handles} - concrete.body.trace.captures.keys()) < len(handles)
        ):
            # A variable that comes in by two ways must be one variable in the graph, so this call captures them all.
            return self._concrete(args, kwargs, scope, pass_variables=False)
        return concrete, values, pass_variables

    def _find_or_trace(self, key: Any, trace: Callable[[], Concrete | None]) -> Concrete | None:
        traces = self._traces.get(key, [])
        if traces is None:
            return None
        kept, changed = [], None
        for concrete in traces:
            guard = concrete.guards.broken()
            if guard is None:
                self._traces[key] = [concrete, *(other for other in traces if other is not concrete)]
                return concrete
            changed = changed or guard.name
            # A trace keeps what it captured alive, so it stays only if it has a chance of being used again.
            if guard.may_return:
                kept.append(concrete)
        self._warn_if_retracing(changed)
        new = trace()
        keep(self._traces, key, new and [new, *kept][:_MOST_VARIANTS], _MOST_TRACES)
        return new

    def _trace(self, args: Any, kwargs: Any, values: list[Value], pass_variables: bool) -> Concrete | None:
        declared = nests.flatten(self._input_signature or ())
        specs = [
            declared[at]._spec if at < len(declared) and part is value else part.spec
            for at, value in enumerate(values)
            for part in composite.parts([value])
        ]

        def code(parameters: list[Value]) -> tuple[Any, dict[int, Value]]:
            handles: list[Tensor | Variable] = []

            def symbolic(leaf: Any) -> Any:
                if not signature.is_parameter(leaf, pass_variables):
                    return leaf
                if len(handles) >= len(declared) and (shape := sparse_shape(leaf)):
                    return IndexedSlices(symbolic(leaf.values), symbolic(leaf.indices), shape)
                value = parameters[len(handles)]
                handles.append(Variable._of(value, leaf.name) if type(leaf) is Variable else Tensor(value))
                return handles[-1]

            positional, keywords = nests.map_leaves(symbolic, (args, kwargs))
            returned = self._code(*positional, **keywords)
            now = {at: handle._value for at, handle in enumerate(handles) if isinstance(handle, Tensor)}
            return returned, {at: value for at, value in now.items() if value is not parameters[at]}

        try:
            return Concrete(self._name, code, values, specs, guarded=True)
        except composite.OpaqueValue:
            return None
        except RecursionError as error:
            raise InvalidArgumentError(
                f"tracing {self._name} passed Python's recursion limit: its calls nest too deeply, or call themselves "
                "without end, as they do if only an eg.cond stops them; use eg.while_loop"
            ) from error

    def _warn_if_retracing(self, changed: str | None) -> None:
        self._traced_at.append(self._calls)
        if len(self._traced_at) < _RETRACES or self._calls - self._traced_at[0] >= 2 * _RETRACES:
            return
        if changed is None:
            cause = "each new shape, dtype or Python value among the arguments needs a trace"
            remedy = "Pass numbers as tensors, or give an input_signature"
        else:
            cause = f"it reads {changed}, which keeps changing"
            remedy = "Pass that in as a tensor, or keep it in an eg.Variable"
        message = f"{self._name} is being retraced for most calls, which is slow: {cause}. {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
