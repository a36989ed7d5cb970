"""A template, checked and bound once, ready to be run many times."""

from collections.abc import Sequence
from typing import Any

from eagerly_core import built_in, pickled  # noqa: F401
from eagerly_core.engines import Engine
from eagerly_core.errors import EagerlyError, InvalidArgumentError, NotFoundError, as_error, from_status, to_status
from eagerly_core.large_outputs import is_large, within_limit
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops.batches import in_batches
from eagerly_core.ops.registry import Kernel, Op
from eagerly_core.ops.signature import LONGEST_LIST, MOST_INPUTS
from eagerly_core.runtime import Runtime
from eagerly_protos.v1.worker_pb2 import Endpoint, Status, Template


class Step:
    """A template that is not valid still makes a step, which fails when it runs."""

    __slots__ = (
        "alone",
        "attrs",
        "device",
        "in_place",
        "inputs",
        "is_elementwise",
        "kernel",
        "name",
        "op",
        "outputs",
        "peers",
        "plain",
        "runtime",
        "small",
        "source",
        "takes_out",
    )

    def __init__(self, template: Template, runtime: Runtime) -> None:
        if template.inputs > MOST_INPUTS or template.outputs > LONGEST_LIST:
            raise InvalidArgumentError(f"an op may have at most {MOST_INPUTS} inputs and {LONGEST_LIST} outputs")
        self.name, self.device, self.source = template.op[:200], template.device[:200], template.source[:2000]
        self.inputs, self.outputs, self.small = template.inputs, template.outputs, template.small
        self.peers = {peer.task: Endpoint.FromString(peer.SerializeToString()) for peer in template.peers}
        self.op: Op | None = None
        self.attrs: dict[str, Any] = {}
        # The number of inputs, if the executor need only call the kernel and store its one result; else -1.
        self.plain = -1
        # Only for an op that may be large, on an engine that allows either.
        self.is_elementwise = self.in_place = self.takes_out = False
        self.alone = False  # It waits for no other task, and runs no function that might loop for ever.
        self.runtime = runtime
        try:
            self.runtime = _on_device(runtime, self.device)
            self.kernel = self._bind(template, self.runtime)
        except Exception as exception:
            self.kernel = _failing(to_status(as_error(exception)))

    def _bind(self, template: Template, runtime: Runtime) -> Kernel:
        given = {name: attr_kinds.from_proto(value) for name, value in template.attrs.items()}
        op = pickled.find_op(runtime, template.op, given)
        if op is None:
            raise NotFoundError(
                f"this worker has no op named {self.name!r}; start it with --plugin, or send the op's module with "
                "ctx.upload_module"
            )
        signature = op.signature
        attrs = signature.complete(given.items(), None)
        counts = [sum(len(arg.dtypes_under(attrs)) for arg in args) for args in (signature.inputs, signature.outputs)]
        if counts != [self.inputs, self.outputs]:
            raise InvalidArgumentError(f"{op.name} takes {counts[0]} inputs and gives {counts[1]} outputs")
        kernel = runtime.engine.bind(op, attrs, runtime)
        self.op, self.attrs = op, attrs
        if not self.small and runtime.engine.holds_ndarrays:
            self.is_elementwise, self.in_place = op.is_elementwise, op.in_place
            self.takes_out = runtime.engine.overwrites(op)
        self.alone = not self.peers and "runtime" not in op.kernel_keywords
        if self.small and signature.has_one_output and self.alone:
            self.plain = self.inputs
        return kernel

    def call(self, inputs: Sequence[Any]) -> Any:
        """Runs the kernel. A large output is checked against the memory limit, and born where it is cheap to send."""
        op, runtime = self.op, self.runtime
        if self.small or op is None or ("runtime" in op.kernel_keywords and "out" not in op.kernel_keywords):
            return self.kernel(*inputs)
        specs = op.specs_of(inputs, self.attrs, runtime.engine)
        try:
            outputs = op.infer(specs, self.attrs)
        except EagerlyError as error:
            raise type(error)(f"{op.name}({', '.join(map(str, specs[:8]))}): {error.message}") from None
        if not is_large(op, specs, outputs):
            return self.kernel(*inputs)
        kernel = self.kernel
        if runtime.host.threads > 1:
            kernel = in_batches(op, self.attrs, kernel, runtime, specs, outputs)
        return within_limit(op, kernel, runtime, specs, outputs, leaves=True)(*inputs)


class _OnGpu:
    """A context's runtime, with the engine of one of its GPUs."""

    def __init__(self, runtime: Runtime, engine: Engine) -> None:
        self._runtime, self.engine = runtime, engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)


def _on_device(runtime: Runtime, device: str) -> Any:
    _, is_gpu, index = device.partition("/device:GPU:")
    if not is_gpu:
        return runtime
    gpus = runtime.engine.gpus()
    if not index.isdecimal() or int(index) >= len(gpus):
        raise InvalidArgumentError(f"this worker has no device {device}; it has {len(gpus)} GPUs")
    return _OnGpu(runtime, gpus[int(index)])


def _failing(status: Status) -> Kernel:
    def fail(*_: Any) -> None:
        raise from_status(status)

    return fail
