"""What the functions of the namespace do with their arguments before they reach an op."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from eagerly._operands import blamed_on, promoted, static_ints, value_of
from eagerly._runtime.devices import DeviceLike, as_device
from eagerly._runtime.dispatch import execute
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.registry import Op, lookup

P = ParamSpec("P")
R = TypeVar("R")
_SIMPLE_ATTRS = {bool, int, float, str, *map(type, dtypes.NUMBERS)}

# A tensor, a variable, a NumPy array or Python data.
ArrayLike: TypeAlias = Any
Axes: TypeAlias = int | Sequence[int]


def public(function: Callable[P, R]) -> Callable[P, R]:
    """A function of the namespace: its errors name it."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*args, **keywords)
        except InvalidArgumentError as error:
            raise blamed_on(function.__name__, error) from error.__cause__

    return wrapper


def run(op_name: str, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> Tensor:
    """`raw_ops` for an op with one output. Tensors, and ints for axes and sizes, take a path that is twice as fast."""
    op, takes_ints = _described(op_name)
    values = []
    for each, as_ints in zip(inputs, takes_ints, strict=False):
        if isinstance(each, Tensor):
            values.append(each._value)
        elif as_ints and type(each) in (int, tuple):
            values.append(static_ints(each))
    if len(values) == len(inputs) and _SIMPLE_ATTRS.issuperset(map(type, attrs.values())):
        return Tensor(execute(op, values, tuple(attrs.items()), None if device is None else as_device(device))[0])
    result: Tensor = getattr(raw_ops, op_name)(*inputs, device=device, **attrs)
    return result


@functools.cache
def _described(op_name: str) -> tuple[Op, list[bool]]:
    """The op, and for each input whether it is static and free to be int64."""
    op = lookup(op_name)
    kinds = [arg.type_attr for arg in op.signature.inputs]
    return op, [
        arg.name in op.static and arg.dtype is None and kinds.count(arg.type_attr) == 1 for arg in op.signature.inputs
    ]


def tensor(x: ArrayLike) -> Tensor:
    """An operand as a tensor: a variable is read once, and host data goes wherever the op does."""
    return x if isinstance(x, Tensor) else Tensor(value_of(x))


def operand(x: ArrayLike) -> Operand:
    """As `tensor`, but a variable stays one, so that a view of it can write to it."""
    return x if isinstance(x, Operand) else Tensor(value_of(x))


def tensors(operands: Sequence[ArrayLike], exact: bool = False) -> list[Tensor]:
    """Operands as tensors of one dtype. `exact` is for operands that are compared, and so must keep all digits."""
    if not isinstance(operands, list | tuple) or not operands:
        raise InvalidArgumentError("needs a list or tuple of at least one tensor")
    return [Tensor(value) for value in promoted(operands, exact)]


def cast(x: Tensor, dtype: dtypes.DType) -> Tensor:
    return x if x.dtype == dtype else run("Cast", x, DstT=dtype)


def rank_of(x: Operand) -> int:
    rank: int | None = x.ndim
    if rank is None:
        raise InvalidArgumentError("needs to know the rank of its input; give it one with reshape")
    return rank


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be an int, not {value!r:.80}") from None


def integers(values: Any, name: str) -> tuple[int, ...]:
    """An int or a sequence of ints, as a tuple."""
    if type(values) is int:
        return (values,)
    return tuple([integer(each, name) for each in (values if isinstance(values, list | tuple | range) else (values,))])


def _shown(sizes: Tensor) -> Any:
    known = raw_ops.static_value(sizes)
    return sizes if known is None else integers(known, "a size")


def shape_input(shape: Any) -> Any:
    """A shape as the input of an op. Sizes that are tensors stay on their device."""
    if isinstance(shape, Tensor):
        return _shown(shape if shape.ndim else run("Reshape", shape, (1,)))
    if isinstance(shape, np.ndarray):
        shape = shape.tolist()
    if isinstance(shape, list | tuple) and any(isinstance(size, Tensor) for size in shape):
        sizes = [cast(size, dtypes.int64) if isinstance(size, Tensor) else integer(size, "a size") for size in shape]
        return _shown(run("Pack", sizes))
    return integers(shape, "a size")


def require_dtype(x: Tensor, family: frozenset[dtypes.DType], described: str) -> Tensor:
    if x.dtype not in family:
        raise InvalidArgumentError(f"needs {described}, not {dtypes.name(x.dtype)}; cast with astype")
    return x
