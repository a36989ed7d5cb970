"""What makes tensors at home in code that was written for NumPy."""

import types

from eagerly._numpy.methods import METHODS
from eagerly._numpy.namespace import namespace_method
from eagerly._numpy.protocols import array_function, array_ufunc
from eagerly._tensor import Operand


def attach(eagerly: types.ModuleType) -> None:
    """Gives tensors and variables their NumPy methods. These need the whole namespace, which is built on tensors."""
    methods = {"__array_function__": array_function, "__array_ufunc__": array_ufunc} | METHODS
    for name, method in (methods | {"__array_namespace__": namespace_method(eagerly)}).items():
        setattr(Operand, name, method)
