"""Where every op on a mesh arrives. One that needs no move is planned once, and then costs a lookup."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from eagerly._distributed.mesh import rules  # noqa: F401
from eagerly._distributed.mesh.call import BY_HAND, Call, static_flags
from eagerly._distributed.mesh.pieces import Form, Pieces
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.literals import literal
from eagerly._runtime.local import LITERALS
from eagerly._runtime.placement import localize, transfer
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.specs import spec_of

_MOST_PLANS = 4096
_backend_of = attrgetter("_backend")


class MeshBackend(Pieces):
    def __init__(self, device: Device, members: tuple[Device, ...]) -> None:
        super().__init__(device, members)
        # The forms of the outputs, for the calls that run on their inputs' pieces as they are.
        self._plans: dict[tuple[Any, ...], list[Form]] = {}

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        scope = SCOPE.get()
        key: list[Any] = [op, attrs]
        columns = []
        for value in inputs:
            if value.backend is self:
                parts, form = value.data
            elif not value.backend.pull:
                parts, form = value, value.spec
            else:
                # A copy made while tracing is symbolic, so it must not be kept with its source.
                bring = localize if scope.tracer is None else transfer
                return self.execute(op, [bring(x, self) if x is value else x for x in inputs], attrs)
            key.append(form)
            columns.append(parts)
        forms = self._plans.get(found := tuple(key))
        if forms is None or scope.tracer is not None or scope.staging is not None:
            with self.unseen():
                return self._plan(found, op, inputs, attrs)
        backends = tuple(map(_backend_of, self.members))
        outputs = backends[0].execute_each(backends, op, columns, attrs)
        if len(forms) == 1:
            return (Value(forms[0].spec, self, (outputs[0], forms[0])),)
        return [Value(form.spec, self, (parts, form)) for parts, form in zip(outputs, forms, strict=True)]

    def _plan(self, key: tuple[Any, ...], op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[Value]:
        complete, outputs = op.resolve(tuple([value.spec for value in inputs]), attrs)
        statics = static_flags(op, len(inputs), complete)
        shown = [self._shown(value) if static else value for value, static in zip(inputs, statics, strict=True)]
        # Dtypes are settled by now, so the ops of a rule must not take an input for a weak one.
        tensors = [Tensor(self._settled(value) if value.weak else value) for value in shown]
        call = Call(self, op, tensors, attrs)
        results = self._by_hand(call, statics)
        if results is None:
            results = call.by_axes()
            is_repeatable = shown == list(inputs) and all((spec.held or spec).size is not None for spec in outputs)
            if call.was_direct and is_repeatable:
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                self._plans[key] = [result._value.data[1] for result in results]
        made = [result._value for result in results]
        return [self.anew(value if value.backend is self else self.copy_in(value)) for value in made]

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
