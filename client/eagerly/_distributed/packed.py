"""Packed handles: one resource that stands for a variable on each of several devices."""

from collections.abc import Sequence

from eagerly._runtime import dispatch
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.composite import Layout, VariableGroup
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tracing.sites import CallersDevices
from eagerly._variable import Variable
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op


class _Packed(VariableGroup):
    def __init__(self, members: Sequence[Device]) -> None:
        super().__init__(Device(members[0]._name._replace(type="COMPOSITE", number=0)))
        self.device._backend = self
        self._members = [member._name for member in members]

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        devices = SCOPE.get().devices
        # One trace serves every caller, so the caller's scope cannot choose.
        allowed = () if isinstance(devices, CallersDevices) else [each._name for each in devices]
        member = next((at for at, name in enumerate(self._members) if name in allowed), None)
        if member is None:
            raise InvalidArgumentError(
                f"a packed variable is used in an eg.device block for one of {', '.join(map(str, self._members))}; "
                "in a traced function, that block goes inside the function"
            )
        with scoped(recorders=()):
            return dispatch.execute(op, [x.data[member] if x.backend is self else x for x in inputs], attrs)

    def assemble(self, layout: Layout | None, parts: Sequence[Value]) -> Value:
        return Value(parts[0].spec, self, tuple(parts))


def pack_variables(variables: Sequence[Variable]) -> Variable:
    """One variable that, in the scope of any of these variables' devices, is the one on that device."""
    if not variables or not all(isinstance(each, Variable) for each in variables):
        raise InvalidArgumentError("pack_variables takes a list of one or more eg.Variables")
    devices = [each.device for each in variables]
    if len(set(devices)) != len(devices):
        raise InvalidArgumentError(f"packed variables must be on different devices, not {', '.join(map(str, devices))}")
    if len({each._spec for each in variables}) > 1:
        found = ", ".join(str(each._spec) for each in variables)
        raise InvalidArgumentError(f"packed variables must have one dtype and shape, not {found}")
    return Variable._of(_Packed(devices).assemble(None, [each._handle for each in variables]))
