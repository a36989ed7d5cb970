"""`eg.function`: Python code that is traced once for each signature, and then runs as one op on each task."""

import collections
import contextlib
import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from eagerly._runtime import dispatch
from eagerly._runtime.backend import CUSTOM_PULL, Value
from eagerly._runtime.local import LITERALS
from eagerly._runtime.scope import SCOPE, Scope, current_context
from eagerly._tensor import Operand, Tensor, View
from eagerly._tracing import composite, signature
from eagerly._tracing.body import Body
from eagerly._tracing.observer import observing
from eagerly._tracing.signature import TensorSpec
from eagerly._tracing.sites import CALLER, CallersDevices, Placement, Site, Sites, leaked
from eagerly._tracing.trace import Trace
from eagerly._training import nests
from eagerly._training.variable import Variable
from eagerly._views import Family
from eagerly_core.dtypes import resource
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import Spec

if TYPE_CHECKING:
    from eagerly._tracing.stored import Function

_MOST_TRACES = 256
_MOST_VARIANTS = 8
_MOST_PLACEMENTS = 256
# Retracing is repeated when this many traces fall within twice as many calls.
_RETRACES = 5
_TENSOR = object()


class Concrete:
    """One trace of a function.

    `code` takes a symbolic value for each of `values`, which have these flat specs. It gives its result, and the new
    value of each argument that it wrote to, by position.
    """

    def __init__(
        self,
        name: str,
        code: Callable[[list[Value]], tuple[Any, dict[int, Value]]],
        values: Sequence[Value],
        specs: Sequence[Spec],
        guarded: bool = False,
    ) -> None:
        scope = SCOPE.get()
        # A custom device stays in scope while the code is traced, and is gone from the graph.
        self._in_custom_scope = custom_scope(scope) is not None
        self._sites = Sites(self._placing(scope), composite.parts(values))
        trace = Trace(name, self._sites)
        self.guards = trace.guards
        flat = iter([trace.parameter("input", *pair) for pair in zip(specs, self._sites.arguments, strict=True)])
        parameters = [trace.parameter_like(value, flat) for value in values]

        def run() -> list[Value]:
            returned, written = code(parameters)
            self._results = nests.map_leaves(lambda leaf: _TENSOR if isinstance(leaf, Operand) else leaf, returned)
            results = [leaf._value for leaf in nests.flatten(returned) if isinstance(leaf, Operand)]
            # What the code wrote comes after its results. Each call stores that in the arguments and captured tensors.
            self._written_arguments = list(written)
            self._written_captures = [storage for storage, _ in trace.written.values()]
            return trace.results([*results, *written.values(), *(each._value for each in self._written_captures)])

        devices = scope.devices if self._in_custom_scope else CallersDevices(scope.devices)
        with observing(self.guards) if guarded else contextlib.nullcontext():
            try:
                results, segment = trace.run(run, devices=devices, device_name=CALLER)
            finally:
                for storage, value in trace.written.values():
                    storage._assign(value)
        self.writes = len(self._written_arguments) + len(self._written_captures)
        self.body = Body(trace, name, segment, parameters, results)
        self._has_custom = any(map(composite.is_custom, values))
        self._placements: dict[Any, Placement] = {}

    def _placing(self, scope: Scope) -> Scope:
        return Scope() if self._in_custom_scope else scope

    def placement(self, values: Sequence[Value], scope: Scope) -> Placement:
        flat = composite.parts(values) if self._has_custom else values
        key = (current_context(), scope.devices, *[value.backend for value in flat])
        placement = self._placements.get(key)
        if placement is None:
            if any(isinstance(value.backend, Site) for value in flat):
                raise leaked()
            placement = Placement(self._sites, self._placing(scope), flat)
            _keep(self._placements, key, placement, _MOST_PLACEMENTS)
        return placement

    def writes_to_shared(self, arguments: Sequence[Any]) -> bool:
        """Whether a tensor that it writes to also comes in by another way. The graph takes those for two tensors."""
        passed = list(map(_storage_of, arguments))
        captured = {tensor._storage for tensor in self.guards.tensors}
        if any(passed.count(passed[at]) > 1 or passed[at] in captured for at in self._written_arguments):
            return True
        return not {*map(_storage_of, self._written_captures)}.isdisjoint(passed)

    def __call__(self, values: Sequence[Value], scope: Scope, arguments: Sequence[Any] = ()) -> Any:
        """`arguments` are the caller's objects behind `values`. They are needed only if the code writes."""
        dispatch.writes.count += 1
        results = self.body.call(values, (), self.placement(values, scope))
        if self.writes:
            targets = [*(arguments[at] for at in self._written_arguments), *self._written_captures]
            for target, value in zip(targets, results[-self.writes :], strict=True):
                _store(target, value)
        if self._results is _TENSOR:
            return Tensor(results[0])
        tensors = map(Tensor, results)
        return nests.map_leaves(lambda leaf: next(tensors) if leaf is _TENSOR else leaf, self._results)


def _storage_of(target: Any) -> object:
    if isinstance(target, np.ndarray):
        return id(target if target.base is None else target.base)
    return target._storage if isinstance(target, Tensor) else target if isinstance(target, Family) else id(target)


def _store(target: Any, value: Value) -> None:
    if isinstance(target, View | Variable):
        target[...] = Tensor(value)
    elif isinstance(target, Tensor | Family):
        target._assign(value)
    elif isinstance(target, np.ndarray):
        target[...] = Tensor(value).numpy()


def custom_scope(scope: Scope) -> Any:
    return scope.devices if scope.devices and scope.devices[0]._backend.pull == CUSTOM_PULL else None


def _keep(cache: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    if len(cache) >= most and key not in cache:
        cache.pop(next(iter(cache)), None)
    cache[key] = value


class _TracedMethods(dict["TracedFunction", "TracedFunction"]):
    """An instance's own traces. They stay behind when it is pickled or copied deeply."""

    def __reduce__(self) -> Any:
        return dict, ()


class TracedFunction:
    """What `eg.function` makes of a Python function."""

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
            method = TracedFunction(self._code.__get__(instance), self._input_signature)
            bound = vars(instance)["_traced_methods"] = _TracedMethods({**bound, self: method})
        return bound[self]

    def __deepcopy__(self, memo: Any) -> "TracedFunction":
        """A copy of a model gets a function that is bound to the copy, and has no traces yet."""
        if inspect.isfunction(self._code):
            return self
        # The code may lead back to this function, so the copy must exist before its code does.
        other = memo[id(self)] = TracedFunction(self._code, self._input_signature)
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
        rest = nests.flatten((args[len(declared) :], kwargs))
        leading = nests.flatten(args[: len(declared)], declared)
        return [*leading, *(leaf for leaf in rest if signature.is_parameter(leaf, pass_variables))]

    def graph(self, /, *args: Any, **kwargs: Any) -> "Function":
        """The graph for these arguments, which may be `TensorSpec`s. Nothing runs.

        Its parameters are the tensors among the arguments, then `captures`, and its outputs are flat.
        """
        from eagerly._tracing.stored import Function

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
                custom_scope(scope),
                *[(at, signature.layout(value)) for at, value in enumerate(values) if composite.is_custom(value)],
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
        _keep(self._traces, key, new and [new, *kept][:_MOST_VARIANTS], _MOST_TRACES)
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
