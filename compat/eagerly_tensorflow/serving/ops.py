"""Which ops a stock context may run."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from eagerly_core import dtypes
from eagerly_core.built_in import BUILT_IN
from eagerly_core.errors import InvalidArgumentError, NotFoundError
from eagerly_core.library.control.identity import identity
from eagerly_core.ops import attrs as attr_kinds
from eagerly_core.ops.registry import Kernel, Op
from eagerly_core.ops.signature import Signature
from eagerly_core.runtime import Runtime
from eagerly_core.variables import VariableHandle
from eagerly_tensorflow.serving import all_reduce, datasets, tensor_lists, values, variants  # noqa: F401
from eagerly_tensorflow.serving.runtime import StockRuntime

Bind: TypeAlias = Callable[[Mapping[str, Any], Any], Kernel]

# In eagerly these ops count a negative index from the end, but TensorFlow's clients expect an error.
_INDEXED = ("GatherNd", "GatherV2", "ResourceGather", "ResourceScatter", "ScatterNd", "TensorScatter")
# A client that writes a checkpoint sends these to each variable's task. The first has nothing to do here, since
# reading a variable never copies it.
_FOR_CHECKPOINTS = (
    Op("DisableCopyOnRead", Signature("resource: resource ->"), lambda _: (), None),
    Op(
        "ShardedFilename",
        Signature("basename: string, shard: int32, num_shards: int32 -> filename: string"),
        lambda basename, shard, count: b"%s-%05d-of-%05d" % (basename.item(), shard, count),
        None,
    ),
)


class Rebound(Op):
    """An op with another way to make its kernel."""

    def __init__(self, original: Op, bind: Bind) -> None:
        vars(self).update(vars(original))
        self._bind, self.shortcut_rule = bind, None

    def bind(self, attrs: Mapping[str, Any], runtime: Runtime) -> Kernel:
        return self._bind(attrs, runtime)


def run_at(device: str, op: Op, attrs: Mapping[str, Any], runtime: StockRuntime, *inputs: Any) -> Any:
    """What the op's kernel returns, from another task."""
    protos = {name: attr_kinds.to_proto(attrs[name], attr.kind) for name, attr in op.signature.attrs.items()}
    outputs = [values.decode(each, runtime) for each in values.outputs_at(device, op.name, inputs, protos, runtime)]
    return outputs[0] if op.signature.has_one_output else outputs


def _at_its_variable(op: Op) -> Op:
    """A whole function runs on one task, so an op on another task's variable is sent there."""

    def bind(attrs: Mapping[str, Any], runtime: Any) -> Kernel:
        local = op.bind(attrs, runtime)

        def kernel(resource: Any, *others: Any) -> Any:
            if type(resource) is VariableHandle:
                return local(resource, *others)
            if not isinstance(resource, values.Foreign):
                raise InvalidArgumentError(f"the first input of {op.name} must be a variable")
            return run_at(resource.device, op, attrs, runtime, resource, *others)

        return kernel

    return Rebound(op, bind)


def _without_negative_indices(op: Op) -> Op:
    position = [arg.name for arg in op.signature.inputs].index("indices")

    def bind(attrs: Mapping[str, Any], runtime: Runtime) -> Kernel:
        lenient = op.bind(attrs, runtime)

        def kernel(*inputs: Any, **out: Any) -> Any:
            if (lowest := inputs[position].min(initial=0)) < 0:
                raise InvalidArgumentError(f"index {lowest} is out of range: {op.name} takes no negative indices")
            return lenient(*inputs, **out)

        return kernel

    return Rebound(op, bind)


@functools.cache
def served() -> dict[str, Op]:
    """By name. Ops from plugins and uploaded modules are for clients that have the token, and are left out."""
    table = {"_EagerConst": identity, "Snapshot": identity, **variants.OPS}
    table |= {op.name: op for op in (all_reduce.OP, *_FOR_CHECKPOINTS)}
    for op in BUILT_IN:
        if not op.name.startswith("_"):  # The others are internal to eagerly.
            if op.signature.inputs and op.signature.inputs[0].dtype is dtypes.resource:
                op = _at_its_variable(op)
            table[op.name] = _without_negative_indices(op) if op.name.startswith(_INDEXED) else op
    return table


def lookup(name: str) -> Op:
    if name not in served():
        raise NotFoundError(
            f"this eagerly worker has no op or function named {name[:100]!r}; run it on the client or on a "
            "TensorFlow server. eagerly's docs/tensorflow.md lists the ops"
        )
    return served()[name]
