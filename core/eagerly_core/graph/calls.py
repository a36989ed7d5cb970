"""The ops by which a client defines a function on a task, and calls it there."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes, pickled
from eagerly_core.dtypes import Array
from eagerly_core.errors import EagerlyError, InvalidArgumentError
from eagerly_core.graph import function_def, optimizers, plan
from eagerly_core.graph.collector import collecting_seldom
from eagerly_core.graph.plan import Caller
from eagerly_core.ops.registry import lookup, op
from eagerly_core.runtime import Runtime


class _Defined:
    """A function on one task. Its first call compiles it, so a failure to do that is not for good."""

    dtype = dtypes.resource
    held = None

    def __init__(self, library: bytes) -> None:
        self._library = library
        self._caller: Any = Caller()
        self._plans: dict[bool, Any] = {}  # By whether they are timed.

    def call(self, args: Sequence[Any], runtime: Runtime) -> Any:
        caller, timed = self._caller, runtime.timeline is not None
        caller.runtime = runtime
        try:
            return (self._plans.get(timed) or self._compile(timed)).consuming([*args])
        finally:
            caller.runtime = None

    @collecting_seldom()
    def _compile(self, timed: bool) -> Any:
        function = optimizers.optimize(
            function_def.deserialize(self._library, functools.partial(pickled.find_op, self._caller))
        )
        return self._plans.setdefault(timed, plan.compile_plan(function, self._caller, timed))


@op("_DefineFunction", "library: uint8 -> function: resource, done: bool", shape=lambda _: [(), ()], stateful=True)
def define_function(library: Array) -> tuple[_Defined, np.bool_]:
    """`library` is a serialised FunctionDefLibrary, whose first function is the one to call.

    A resource cannot be fetched, so `done` is there to tell the client that this op ran.
    """
    return _Defined(library.tobytes()), np.True_


def _call_function(function: Any, args: list[Any], *, runtime: Runtime) -> Any:
    if not isinstance(function, _Defined):
        raise InvalidArgumentError("the first input must be a handle from _DefineFunction")
    return function.call(args, runtime)


def _skip_call(error: EagerlyError, runtime: Runtime, attrs: Mapping[str, Any]) -> None:
    """`awaited` lists the function's ops that other clients wait for, which must hear that they will not run."""
    for name, given in attrs["awaited"]:
        awaited = lookup(name)
        if awaited.on_skip is not None:
            awaited.on_skip(error, runtime, awaited.signature.complete(given, None))


_CALL = ("function: resource, args: Tin -> output: Tout", "Tin: list(type); Tout: list(type); awaited: list(func) = []")
_FACTS: dict[str, Any] = {
    "shape": None, "on_skip": _skip_call, "any_engine": True, "label": lambda _: ("function", "function call")
}  # fmt: skip
call_function = op("_CallFunction", *_CALL, stateful=True, **_FACTS)(_call_function)
call_writing_function = op("_CallWritingFunction", *_CALL, writes=True, **_FACTS)(_call_function)
