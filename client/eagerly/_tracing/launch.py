"""Running a placed function: one op for each task that has a part of it."""

import hashlib
import logging
import weakref
from collections.abc import Sequence

import numpy as np

from eagerly._cluster.remote import RemoteBackend
from eagerly._runtime.backend import LOCAL_PULL, Backend, Device, Part, Value, execute_together
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tracing import all_reduces, buckets, overlap
from eagerly._tracing.sites import Placement
from eagerly._tracing.stepwise import Stepwise
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.graph import calls as call_ops
from eagerly_core.graph import function_def, partition
from eagerly_core.graph.ir import Function, Node
from eagerly_core.ops.attrs import Attrs, FunctionRef
from eagerly_core.ops.registry import Call, Op
from eagerly_core.specs import Spec
from eagerly_protos.v1.worker_pb2 import FETCH, Status


class _Registered(Op):
    """One task's part of a function, and the op that calls it there. That op's outputs are known beforehand."""

    def __init__(self, function: Function, library: bytes, device: Device) -> None:
        wire = call_ops.call_writing_function if function.writes else call_ops.call_function
        super().__init__(wire.name, wire.signature, wire.kernel, None, stateful=True, writes=wire.writes)
        self._label = wire._label
        inputs, outputs = [node.specs[0] for node in function.parameters], [edge.spec for edge in function.outputs]
        attrs = {"Tin": tuple(spec.dtype for spec in inputs), "Tout": tuple(spec.dtype for spec in outputs)}
        awaited = tuple(
            FunctionRef(node.op.name, tuple(node.attrs.items())) for node in function.nodes if node.op.on_skip
        )
        self._call = Call(attrs | {"awaited": awaited}, tuple(outputs))
        self._library = np.frombuffer(library, np.uint8)
        self._handle: Value | None = None
        self.device = device

    def resolve(self, inputs: tuple[Spec, ...], attrs: Attrs = ()) -> Call:
        return self._call

    def handle(self, backend: Backend) -> Value:
        """The function on the task, which a worker that is new or has restarted gets now."""
        handle = self._handle
        if handle is None or handle.backend is not backend:
            handle, done = backend.execute(call_ops.define_function, [backend.upload(self._library)], ())
            self._handle = handle
            if isinstance(backend, RemoteBackend):
                backend.link.ask((FETCH, done.data), self._answered)
        return handle

    def _answered(self, answer: object) -> None:
        """A definition that was cancelled or refused is sent again by the next call."""
        if isinstance(answer, Status):
            self._handle = None


# Placements that give a task the same part share it, for as long as any of them lives. The key has only the
# device's id, since the device itself would keep its context open.
_REGISTERED: weakref.WeakValueDictionary[tuple[bytes, int], _Registered] = weakref.WeakValueDictionary()


class Launcher:
    def __init__(self, function: Function, placement: Placement) -> None:
        devices: dict[str, Device] = {}

        def device_of(node: Node) -> str:
            device = placement.settle(node.site)
            name = str(device)
            devices[name] = device
            return name

        function = buckets.cut(all_reduces.combine(function, device_of))
        parts, outputs, copies = partition.partition(function, device_of)
        by_task = {device.task: device for _, device in sorted(devices.items(), reverse=True)}
        self._writes = function.writes
        self._stepwise = None
        # A worker runs its part on one device, so the client steps through a function that needs more there.
        on_workers = [device.task for device in devices.values() if device._backend.pull != LOCAL_PULL]
        if len(set(on_workers)) < len(on_workers) or not all(each._backend.takes_parts for each in devices.values()):
            self._stepwise, parts = Stepwise(function, placement), {}
        self._parts: list[tuple[_Registered, list[int], list[int]]] = []
        for task, part in parts.items():
            library = function_def.serialize(overlap.overlap(part.function))
            key = (hashlib.sha256(library).digest(), id(by_task[task]))
            registered = _REGISTERED.setdefault(key, _Registered(part.function, library, by_task[task]))
            self._parts.append((registered, part.inputs, part.outputs))
        self._outputs = [devices[name] for name in outputs]
        # Only the client's own task has several devices. One of them runs the part, and they share all memory.
        self._several_cpus = len(devices) > len(by_task)
        literals = {node for node in function.parameters if placement.is_literal(node.site)}
        # Each copy once, with the guard that the traced code set around an op that needs it.
        guarded = [(*copy[:3], copy.user.guard) for copy in copies if copy.edge.node not in literals]
        self._copies = list(dict.fromkeys(guarded))
        self._has_guards = any(guard for *_, guard in self._copies)

    def __call__(self, values: Sequence[Value]) -> Sequence[Value]:
        callers = SCOPE.get().guard
        if callers == "allow" and not self._has_guards:
            return self._launch(values)
        for edge, source, target, own in self._copies:
            if (own or callers) == "disallow":
                raise InvalidArgumentError(
                    f"the transfer guard disallows the copy of {edge.spec} from {source} to {target} that this "
                    "function needs; move it there with to_device()"
                )
            if (own or callers) == "log":
                logging.getLogger("eagerly").warning("copying %s from %s to %s", edge.spec, source, target)
        with scoped(guard="allow"):
            return self._launch(values)

    def _launch(self, values: Sequence[Value]) -> Sequence[Value]:
        if (staging := SCOPE.get().staging) is not None:
            values = staging.inputs_for(values, self._writes)
        if self._stepwise is not None:
            return self._stepwise(values, self._outputs)
        calls = []
        for op, positions, _ in self._parts:
            backend = op.device._backend
            inputs = [op.handle(backend), *[values[position] for position in positions]]
            if self._several_cpus and backend.pull == LOCAL_PULL:
                inputs = [_relabelled(each, backend) if each.backend.pull == LOCAL_PULL else each for each in inputs]
            if len(self._parts) == 1 and not self._several_cpus:
                return backend.execute(op, inputs, ())
            calls.append(Part(backend, op, inputs, ()))
        outputs: dict[int, Value] = {}
        for (_, _, positions), results in zip(self._parts, execute_together(calls) if calls else (), strict=True):
            outputs.update(zip(positions, results, strict=True))
        return [_on(outputs[position], device._backend) for position, device in enumerate(self._outputs)]


def _relabelled(value: Value, backend: Backend) -> Value:
    return Value(value.spec, backend, value.data)


def _on(value: Value, backend: Backend) -> Value:
    return _relabelled(value, backend) if value.backend is not backend and backend.pull == LOCAL_PULL else value
