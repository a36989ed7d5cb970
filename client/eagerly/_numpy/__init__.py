"""What makes tensors at home in code that was written for NumPy."""

import types
from typing import Any

from eagerly import _math
from eagerly._numpy.namespace import namespace_method
from eagerly._numpy.protocols import array_function, array_ufunc
from eagerly._tensor import Operand, Tensor


def reshape(self: Operand, *shape: Any) -> Tensor:
    """`eg.reshape` as a method. The standard has none, but libraries that are written for it call one."""
    return _math.reshape(self, shape[0] if len(shape) == 1 else shape)


def attach(eagerly: types.ModuleType) -> None:
    """Gives tensors and variables their NumPy methods. These need the whole namespace, which is built on tensors."""
    methods = {"__array_function__": array_function, "__array_ufunc__": array_ufunc, "reshape": reshape}
    for name, method in (methods | {"__array_namespace__": namespace_method(eagerly)}).items():
        setattr(Operand, name, method)
