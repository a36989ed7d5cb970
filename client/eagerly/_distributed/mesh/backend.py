"""Where every op on a mesh arrives. It is planned once for the forms of its inputs, and then costs a lookup."""

import itertools
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from eagerly._cluster.remote import RemoteBackend
from eagerly._distributed.mesh import rules  # noqa: F401
from eagerly._distributed.mesh.call import BY_HAND, Call, static_flags
from eagerly._distributed.mesh.pieces import Form, Generated, Pieces
from eagerly._distributed.mesh.script import Script
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.literals import Constant, literal
from eagerly._runtime.local import LITERALS
from eagerly._runtime.placement import localize, transfer
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor
from eagerly._tracing.concrete import keep
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.specs import spec_of

_MOST_PLANS = 4096
# For up to this many members, a plain loop is quicker than queuing an op on all at once.
_FEW = 3
_backend_of = attrgetter("_backend")


class MeshBackend(Pieces):
    def __init__(self, device: Device, members: tuple[Device, ...]) -> None:
        super().__init__(device, members)
        # The forms of the outputs, for the calls that run on their inputs' pieces as they are.
        self._direct: dict[tuple[Any, ...], list[Form]] = {}
        # For other calls, also what to issue. Here the key has the inputs that are host constants, not only specs.
        self._scripts: dict[tuple[Any, ...], tuple[Script, list[Form]]] = {}
        # The context hears which ops make up each call, so that it reports an error of several members once.
        router = next((each.router for each in map(_backend_of, members) if isinstance(each, RemoteBackend)), None)
        self._ids = itertools.count() if router is None else router.ids
        self._note_call = (deque(maxlen=0) if router is None else router.errors.calls).append

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        scope = SCOPE.get()
        key: tuple[Any, ...] = (op, attrs)
        columns = []
        for value in inputs:
            if value.backend is self:
                parts, form = value.data
            elif not value.backend.pull:
                parts, form = (value,) * self.size if self.size <= _FEW else value, value.spec
            else:
                # A copy made while tracing is symbolic, so it must not be kept with its source.
                bring = localize if scope.tracer is None else transfer
                return self.execute(op, [bring(x, self) if x is value else x for x in inputs], attrs)
            key += (form,)
            columns.append(parts)
        # Tracers, staging and scripts hear of an op through dispatch, which the shortcuts below pass by.
        if scope.tracer or scope.staging or (scope.recorders and type(scope.recorders[0]) is Script):
            with self.unseen():
                return self._plan(op, inputs, attrs)[0]
        forms, before = self._direct.get(key), next(self._ids)
        try:
            if forms is None:
                return self._by_script(key, op, inputs, attrs)
            if self.size > _FEW or len(forms) != 1 or not columns:
                backends = tuple(map(_backend_of, self.members))
                outputs = zip(backends[0].execute_each(backends, op, columns, attrs), forms, strict=True)
                return [Value(pair[1].spec, self, pair) for pair in outputs]
            made: list[Value] = []
            for member, own in zip(self.members, zip(*columns), strict=False):  # noqa: B905
                made += member._backend.execute(op, own, attrs)
            return (Value(forms[0].spec, self, (made, forms[0])),)
        finally:
            self._note_call((before, next(self._ids)))

    def _by_script(self, key: tuple[Any, ...], op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        parts = [part for value in inputs if value.backend is self for part in value.data[0]]
        constants = [value for value in inputs if value.backend is not self]
        if (known := self._scripts.get((key, *constants))) is not None:
            made, size = known[0].replay(parts), self.size
            return [
                Value(form.spec, self, (made[at * size : (at + 1) * size], form)) for at, form in enumerate(known[1])
            ]
        script = Script(parts)
        forms = [value.data[1] for value in inputs if value.backend is self]
        with self.unseen(script):
            outputs, is_direct = self._plan(op, inputs, attrs)
        script.finish([part for output in outputs for part in self.parts(output)])
        made_forms = [output.data[1] for output in outputs]
        if any(type(form) is not Form for form in (*forms, *made_forms)):  # A variable that has no split yet.
            return outputs
        if is_direct:
            keep(self._direct, key, made_forms, _MOST_PLANS)
        elif (
            script.is_repeatable
            and Generated not in map(type, (*inputs, *outputs))
            and {*map(type, constants)} <= {Constant}
        ):
            keep(self._scripts, (key, *constants), (script, made_forms), _MOST_PLANS)
        return outputs

    def _plan(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> tuple[list[Value], bool]:
        """Runs the op. Also says whether any call with inputs of these forms can run directly on the pieces."""
        complete, outputs = op.resolve(tuple([value.spec for value in inputs]), attrs)
        statics = static_flags(op, len(inputs), complete)
        shown = [self._shown(value) if static else value for value, static in zip(inputs, statics, strict=True)]
        # Dtypes are settled by now, so the ops of a rule must not take an input for a weak one.
        call = Call(self, op, [Tensor(self._settled(value) if value.weak else value) for value in shown], attrs)
        results, is_direct = self._by_hand(call, statics), False
        if results is None:
            results = call.by_axes()
            is_direct = (
                call.was_direct and shown == list(inputs) and all((y.held or y).size is not None for y in outputs)
            )
        made = [result._value for result in results]
        return [self.anew(value if value.backend is self else self.copy_in(value)) for value in made], is_direct

    def _by_hand(self, call: Call, statics: Sequence[bool]) -> Sequence[Tensor] | None:
        rule, always = BY_HAND.get(call.op, (None, False))
        if rule is None or not call.is_known or not (always or any(map(self.split_of, call.inputs))):
            return None
        flat = [x._spec.value if static else x for x, static in zip(call.inputs, statics, strict=True)]
        signature = call.op.signature
        results = rule(call, *signature.group(flat, signature.input_lengths(len(flat), call.attrs)))
        return [results] if isinstance(results, Tensor) else results

    def _shown(self, value: Value) -> Value:
        """A static input as host data that shows its elements, unless it is too long or only a trace will know it."""
        if value.spec.value is not None or spec_of(np.empty(value.spec.size or 0, bool), True).value is None:
            return value
        content = value.backend.peek(value) if SCOPE.get().tracer else value.backend.download(value)
        return value if content is None else literal(np.asarray(content), static=True)

    def _settled(self, value: Value) -> Value:
        return self.anew(value) if value.backend is self else Value(value.spec, LITERALS, value.data)
