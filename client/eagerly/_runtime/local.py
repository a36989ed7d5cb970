"""The client's own CPUs, where ops run at once in the calling thread."""

import functools
from collections.abc import Sequence

import numpy as np

from eagerly._runtime.backend import Backend, Device, Value
from eagerly._runtime.placement import localize
from eagerly_core.dtypes import Array, boxed
from eagerly_core.engines.chains import is_sole
from eagerly_core.errors import as_error
from eagerly_core.names import LOCAL_TASK, parse_device
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op
from eagerly_core.runtime import Host, Runtime
from eagerly_core.specs import spec_of
from eagerly_core.variables import VariableTable, use_table

LOCAL_RUNTIME = Runtime(Host(), LOCAL_TASK)


class LocalBackend(Backend):
    """`Value.data` is what kernels take: an array, a NumPy scalar or a resource."""

    # A value that is being replaced by the result of a write to it, and that nothing else holds.
    dying: Value | None = None

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.runtime = LOCAL_RUNTIME
        if device._name.number:
            # A shared name means one variable on each device.
            self.runtime = Runtime(LOCAL_RUNTIME.host, LOCAL_TASK)
            use_table(self.runtime, VariableTable())

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        return self.run(op, [localize(value, self) for value in inputs], attrs, self.runtime)

    def run(self, op: Op, inputs: Sequence[Value], attrs: Attrs, runtime: Runtime) -> list[Value]:
        call = op.resolve(tuple([value.spec for value in inputs]), attrs)
        try:
            with np.errstate(all="ignore"):
                kernel, arrays = runtime.engine.bind(op, call.attrs, runtime), [value.data for value in inputs]
                overwrites = op.in_place and inputs[0] is self.dying and is_sole(arrays, 0)
                results = kernel(*arrays, out=arrays[0]) if overwrites else kernel(*arrays)
        except Exception as exception:
            error = as_error(exception)
            if error.op is None:
                error.op, error.device, error.task = op.name, str(self.device), error.task or LOCAL_TASK
            if error is exception:
                raise
            raise error from exception
        outputs = (boxed(results),) if op.signature.has_one_output else map(boxed, results)
        return [Value(spec_of(output), self, output) for output in outputs]

    def upload(self, array: Array, borrowed: bool = False) -> Value:
        return Value(spec_of(array), self, array.copy() if borrowed else array)

    def take_literal(self, value: Value) -> Value:
        return value

    def download(self, value: Value) -> Array:
        return np.asarray(value.data)

    def peek(self, value: Value) -> Array | None:
        return np.asarray(value.data)


@functools.cache
def local_device(index: int = 0) -> Device:
    """Local devices belong to the process, so their tensors work with every context."""
    device = Device(parse_device(f"{LOCAL_TASK}/device:CPU:{index}"))
    device._backend = LocalBackend(device)
    return device


class _Literals(LocalBackend):
    """Host data used as an operand. It has no say in placement, and no transfer guard stops it."""

    pull = 0


LITERALS = _Literals(local_device())
