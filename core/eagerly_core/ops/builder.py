"""Calling ops by name, `f.MatMul(a, b, transpose_a=True)`, on whatever kind of tensor a subclass has."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError, NotFoundError
from eagerly_core.ops import registry
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Node, Op
from eagerly_core.ops.signature import REQUIRED, Arg


class _NoSuchOp(NotFoundError, AttributeError):
    pass


class OpBuilder(abc.ABC):
    """Each op is a method that takes inputs by position or name, attrs by name, and `device=`.

    Tensors are taken as they are. Other inputs become constants of the dtype that the signature and
    the tensors beside them imply. The result is a tensor if the op has one plain output, else a list.
    Tensors have `dtype`, `shape` (which may be partly or wholly None), `device`, and `+ - * /`.
    """

    @abc.abstractmethod
    def _dtype_of(self, value: Any) -> DType | None:
        """The dtype of a tensor, or None for anything else."""

    @abc.abstractmethod
    def _convert(self, value: Any, dtype: DType | None, static: bool) -> Any:
        """An input for `_apply`. `dtype` is for host data only; a static input's spec should hold its value."""

    @abc.abstractmethod
    def _apply(self, op: Op, inputs: Sequence[Any], attrs: Attrs, device: Any) -> Sequence[Any]:
        """Runs or records the op."""

    def static_value(self, tensor: Any) -> Any:
        """The elements of a small integer tensor, as `Spec.value` holds them, or None if they are not yet known."""
        return self._convert(tensor, None, True).spec.value

    def pull_back(self, function: Callable[[Sequence[Any]], Any], node: Node, dys: Sequence[Any]) -> Sequence[Any]:
        """The gradients of a node's inputs, if its outputs were those of `function`. Only a backward pass has this."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Callable[..., Any]:
        try:
            op = registry.lookup(name)
        except NotFoundError as error:
            raise _NoSuchOp(error.message) from None

        def call(*args: Any, device: Any = None, **keywords: Any) -> Any:
            return self._call(op, args, keywords, device)

        call.__name__ = call.__qualname__ = name
        self.__dict__[name] = call
        return call

    def __dir__(self) -> list[str]:
        return [each.name for each in registry.all_ops() if not each.name.startswith("_")]

    def _call(self, op: Op, args: Sequence[Any], keywords: dict[str, Any], device: Any) -> Any:
        signature = op.signature
        if len(args) != len(signature.inputs):
            args = [
                *args,
                *(keywords.pop(arg.name) for arg in signature.inputs[len(args) :] if arg.name in keywords),
            ]
            if len(args) != len(signature.inputs):
                expected = ", ".join(arg.name for arg in signature.inputs)
                raise InvalidArgumentError(f"{op.name} got {len(args)} inputs, but takes ({expected})")
        inputs: list[Any] = []
        for arg, value in zip(signature.inputs, args, strict=False):
            static = arg.name in op.static
            if not arg.is_list:
                dtype = None if self._dtype_of(value) is not None else self._implied(op, arg, args, keywords)
                inputs.append(self._convert(value, dtype, static))
                continue
            if not isinstance(value, list | tuple):
                raise InvalidArgumentError(f"{op.name} takes a list of tensors for {arg.name}")
            dtype = self._implied(op, arg, args, keywords)
            converted = [self._convert(item, dtype, static) for item in value]
            if arg.number_attr:
                keywords.setdefault(arg.number_attr, len(converted))
            else:
                keywords.setdefault(arg.type_list_attr, tuple(map(self._dtype_of, converted)))
            inputs += converted
        outputs = self._apply(op, inputs, _hashable(op, keywords) if keywords else (), device)
        return outputs[0] if signature.has_one_output else list(outputs)

    def _implied(self, op: Op, arg: Arg, args: Sequence[Any], attrs: Mapping[str, Any]) -> DType | None:
        """The dtype that Python data should take as this input."""
        if not arg.type_attr:
            return arg.dtype
        if arg.type_attr in attrs:
            return dtypes.as_dtype(attrs[arg.type_attr])
        for other, given in zip(op.signature.inputs, args, strict=False):
            if other.type_attr == arg.type_attr:
                for value in given if other.is_list and isinstance(given, list | tuple) else [given]:
                    dtype = self._dtype_of(value)
                    if dtype is None:
                        dtype = getattr(value, "dtype", None)
                    if dtype is not None:
                        return dtypes.string if dtype.kind in "SU" else dtype
        default = op.signature.attrs[arg.type_attr].default
        # TensorFlow's signatures default to int32 indices, which a large tensor's sizes do not fit.
        return None if default is REQUIRED or default == dtypes.int32 else default


def _hashable(op: Op, keywords: Mapping[str, Any]) -> Attrs:
    attrs = tuple(keywords.items())
    try:
        hash(attrs)
    except TypeError:
        declared = op.signature.attrs
        return tuple((name, declared[name].normalize(value) if name in declared else None) for name, value in attrs)
    return attrs
