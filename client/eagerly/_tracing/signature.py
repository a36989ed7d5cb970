"""What a call's arguments are traced for: their nesting, their tensors' specs, and all their other values."""

from collections.abc import Hashable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from eagerly._indexed_slices import IndexedSlices, sparse_shape, tensors_in
from eagerly._operands import fitted
from eagerly._runtime import composite, dispatch, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.literals import literal
from eagerly._tensor import Operand, Tensor
from eagerly._variable import Variable, fitting
from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.elementwise.unary import cast
from eagerly_core.ops import attrs
from eagerly_core.specs import Shape, Spec


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The tensors that a parameter takes. None stands for any size or, in place of the shape, any rank."""

    shape: Shape
    dtype: DType
    _is_leaf = True

    def __init__(self, shape: Any, dtype: Any = dtypes.float32) -> None:
        object.__setattr__(self, "shape", attrs.normalize(shape, "shape"))
        object.__setattr__(self, "dtype", dtypes.as_dtype(dtype))

    @property
    def _spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def _accept(self, given: Any, what: str) -> Tensor:
        tensor = given if isinstance(given, Tensor) else Tensor(as_value(given, self.dtype))
        value = fitting(tensor, self._spec, what)
        if value.weak:  # The declared dtype is a chosen one.
            (value,) = dispatch.execute(cast, (value,), (("DstT", self.dtype),))
        return tensor if value is tensor._value else Tensor(value)


def as_value(given: Any, dtype: DType | None = None) -> Value:
    """Host data becomes a literal, which goes wherever it is needed."""
    value = given._value if isinstance(given, Operand) else literal(given, dtype)
    return value if dtype is None else fitted(value, dtype)


def describe(nest: Any, values: list[Value], pass_variables: bool) -> Any:
    """A hashable key for the arguments. Those that become parameters are added to `values`."""
    kind = type(nest)
    if isinstance(nest, Tensor):
        value = nest._value
    elif isinstance(nest, tuple | list):
        return (kind, *[describe(item, values, pass_variables) for item in nest])
    elif isinstance(nest, dict):
        return (dict, *[(_constant_key(name), describe(item, values, pass_variables)) for name, item in nest.items()])
    elif shape := sparse_shape(nest):
        return kind, shape, describe(tensors_in(nest), values, pass_variables)
    elif (items := nests.fields(nest)) and any(is_parameter(leaf, pass_variables) for leaf in nests.flatten(items)):
        return kind, describe(items, values, pass_variables)
    elif not is_parameter(nest, pass_variables):
        return _constant_key(nest)
    else:
        value = nest._handle if kind is Variable else as_value(nest)
    values.append(value)
    return value.spec if not value.backend.is_composite else layout(value), kind is Variable, value.weak


def layout(value: Value) -> Any:
    parts, how = composite.flatten(value)
    return how, *(part.spec for part in parts)


def is_parameter(leaf: Any, pass_variables: bool) -> bool:
    if type(leaf) is Variable:
        return pass_variables
    return isinstance(leaf, Tensor | IndexedSlices | np.ndarray | np.generic)


def _constant_key(leaf: Any) -> Any:
    """Equal for values that code cannot tell apart. Equality alone would confuse 1, 1.0 and True."""
    if type(leaf) is str:
        return leaf
    if isinstance(leaf, Operand):
        # Its `==` is elementwise, but a bound method compares, and keeps alive, the very object.
        return leaf.to_device
    if isinstance(leaf, float | complex):
        # By its text, since zero equals minus zero and NaN does not equal itself.
        return type(leaf), repr(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise InvalidArgumentError(
            f"a {type(leaf).__name__} cannot be an argument of a traced function, since it is not hashable; "
            "pass tensors, arrays, variables or hashable values, in lists, tuples or dicts"
        ) from None
    if isinstance(leaf, tuple | frozenset):
        return type(leaf), *map(_constant_key, leaf)
    if is_dataclass(leaf) and type(leaf).__eq__ is not object.__eq__:
        compared = [getattr(leaf, field.name, None) for field in fields(leaf) if field.compare]
        return type(leaf), leaf, *[_constant_key(each) for each in compared if isinstance(each, Hashable)]
    return type(leaf), leaf
