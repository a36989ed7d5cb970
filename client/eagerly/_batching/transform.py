"""The device on which a tensor stands for one example of a batch, and the way onto it and off it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from eagerly import _math as xp
from eagerly._autodiff.transforms import as_operand
from eagerly._batching.rules import run_batched, stretched
from eagerly._runtime import dispatch, nests
from eagerly._runtime.backend import COMPOSITE_PULL, Backend, Device, Value
from eagerly._runtime.composite import Composite, Layout
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Operand, Tensor, from_host, raw_ops
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.control.identity import identity
from eagerly_core.names import LOCAL_TASK, DeviceName, parse_device
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, Op
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import Spec


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: int = 0) -> Callable[..., Any]:
    """`f` over a batch axis, as if it ran on each example and its results were stacked.

    `in_axes` is the batch axis of every tensor among the positional arguments, or a tuple with one for each argument.
    None passes an argument as it is, and so are keyword arguments.
    """

    @functools.wraps(f, updated=())
    def batched(*args: Any, **keywords: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        if len(axes) != len(args):
            raise InvalidArgumentError(f"in_axes has {len(axes)} entries, but there are {len(args)} arguments")
        pairs = list(zip(args, axes, strict=True))
        given = [arg if axis is None else nests.map_leaves(functools.partial(_first, axis), arg) for arg, axis in pairs]
        sizes = {
            x.shape[0] for arg, axis in zip(given, axes, strict=True) if axis is not None for x in nests.flatten(arg)
        }
        if len(sizes) != 1 or None in sizes:
            raise InvalidArgumentError(f"vmap needs batch axes of one known size, but they have {list(sizes)}")
        scope = SCOPE.get()
        level = _level(len(scope.batching), sizes.pop())
        inputs = [
            arg if axis is None else nests.map_leaves(level.enter, arg) for arg, axis in zip(given, axes, strict=True)
        ]
        with scoped(batching=(*scope.batching, (level, scope.devices, scope.device_name)), devices=(level.device,)):
            result = f(*inputs, **keywords)
        return nests.map_leaves(
            lambda y: y if y is None else xp.moveaxis(level.leave(as_operand(y)), 0, out_axes), result
        )

    return batched


def _first(axis: int, leaf: Any) -> Tensor:
    return xp.moveaxis(as_operand(leaf), axis, 0)


@functools.lru_cache(maxsize=256)
def _level(depth: int, size: int) -> "_Level":
    """Calls share it, so that a traced function inside them is traced once."""
    return _Level(depth, size)


class _Level(Composite):
    """`Value.data` is the whole batch, along its first axis. What is the same for all examples stays where it is."""

    is_batch = True

    def __init__(self, depth: int, size: int) -> None:
        super().__init__(Device(parse_device(LOCAL_TASK)._replace(type="BATCH", number=depth)))
        self.device._backend, self.size, self.pull = self, size, COMPOSITE_PULL + 1 + depth

    def parts(self, value: Value) -> Sequence[Value]:
        return (value.data,)

    def assemble(self, layout: Layout | None, parts: Sequence[Value]) -> Value:
        (whole,) = parts
        return Value(Spec(whole.spec.dtype, whole.spec.shape and whole.spec.shape[1:]), self, whole)

    def _outside(self) -> Any:
        """The scope around the call of `vmap`, in which the batch's own ops run, unseen by tapes."""
        batching = SCOPE.get().batching
        at = next((at for at, entry in enumerate(batching) if entry[0] is self), None)
        if at is None:  # The call has returned, and this is its backward pass.
            return scoped(recorders=(), devices=(), device_name=DeviceName())
        return scoped(recorders=(), batching=batching[:at], devices=batching[at][1], device_name=batching[at][2])

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        flags = [value.backend is self for value in inputs]
        op.resolve(tuple([value.spec for value in inputs]), attrs)
        with self._outside():
            # Each example gets its own random numbers.
            if not any(flags) and not (op.stateful and not any(x.spec.held for x in inputs) and op.signature.outputs):
                return dispatch.execute(op, inputs, attrs, None, True)
            return [self.assemble(None, [y._value]) for y in run_batched(op, inputs, flags, attrs, self.size)]

    def enter(self, x: Operand) -> Tensor:
        value = x._value
        with self._outside():
            whole = raw_ops.Identity(Tensor(value), device=value.backend.device if value.backend.pull else None)._value
        return Tensor(dispatch.recorded_copy(value, self.assemble(None, [whole]), _ENTER))

    def leave(self, x: Operand) -> Tensor:
        value = x._value
        if value.backend is not self:
            value = dispatch.recorded_copy(value, self._for_all(value))
        with self._outside():
            whole = raw_ops.Identity(Tensor(value.data), device=value.data.backend.device)._value
        return Tensor(dispatch.recorded_copy(value, whole, _LEAVE))

    def _for_all(self, value: Value) -> Value:
        with self._outside():
            return self.assemble(None, [stretched(Tensor(value), self.size)._value])

    def split_like(self, value: Value, like: Value) -> Value:
        if value.backend.pull > self.pull:
            return value
        batch = value if value.backend is self else self._for_all(value)
        with self._outside():
            whole = like.data.backend.split_like(batch.data, like.data)
        return batch if whole is batch.data else self.assemble(None, [whole])

    def gradient_for(self, term: Value, source: Value) -> Value:
        """Inside `vmap`, each example has its own gradient of what they share. Outside, it is their sum."""
        if source.backend.pull >= self.pull or any(entry[0] is self for entry in SCOPE.get().batching):
            return term
        whole = self.leave(Tensor(term))
        total: Value = raw_ops.Sum(whole, 0, device=whole.device)._value
        return total.backend.gradient_for(total, source)

    def upload(self, array: Array, borrowed: bool = False) -> Value:
        with self._outside():
            return from_host(array, None, borrowed)._value

    def copy_in(self, value: Value) -> Value:
        return self.execute(identity, [value], ())[0]

    def copy_out(self, value: Value, target: Backend) -> Value:
        with self._outside():
            return self.assemble(None, [dispatch.move(value.data, target.device)])

    def download(self, value: Value) -> Array:
        raise InvalidArgumentError(
            "inside eg.vmap a tensor has a value for each example, so Python cannot read it or branch on it; "
            "write eg.where or eg.cond, or return it"
        )


# Tapes record these two, but nothing runs them, so they stay out of the registry.
_ENTER = Op("enter", Signature("batch: T -> example: T"), identity.kernel, None)
_LEAVE = Op("leave", Signature("example: T -> batch: T"), identity.kernel, None)


@_ENTER.gradient
def _(f: OpBuilder, node: Node, dy: Tensor) -> list[Tensor]:
    return [node.outputs[0]._value.backend.leave(dy)]


@_LEAVE.gradient
def _(f: OpBuilder, node: Node, dy: Tensor) -> list[Tensor]:
    return [node.inputs[0]._value.backend.enter(dy)]
