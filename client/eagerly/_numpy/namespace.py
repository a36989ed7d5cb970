"""The namespace that `tensor.__array_namespace__()` gives: `eagerly`'s functions, with NumPy's habits.

Libraries that take array API input, such as scikit-learn and xarray, are written against NumPy. They name no dtype
where they mean float64, learn from an error that a namespace cannot compute with text, catch a failed Cholesky
factorization, and look for functions and parameters that the standard lacks.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import _math, linalg
from eagerly._math.arguments import tensor
from eagerly._math.data_types import API_VERSIONS, _Inspection
from eagerly._numpy.table import FUNCTIONS
from eagerly._operands import HasValue, holds_tensors
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Tensor
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.numpy_errors import LinAlgError

_CREATING = ("arange", "empty", "eye", "full", "linspace", "ones", "zeros")
_DOUBLE = {"real floating": dtypes.float64, "complex floating": dtypes.complex128}


def _in_double(create: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(create)
    def created(*args: Any, dtype: Any = None, **keywords: Any) -> Tensor:
        numbers = (*args, *keywords.values())
        if dtype is None and any(isinstance(each, complex) for each in numbers):
            dtype = dtypes.complex128
        elif dtype is None and (create not in (_math.full, _math.arange) or float in map(type, numbers)):
            dtype = dtypes.float64
        return create(*args, dtype=dtype, **keywords)

    return created


@functools.wraps(_math.asarray)
def _asarray(obj: Any, /, *, dtype: Any = None, **options: Any) -> Tensor:
    if dtype is None and not isinstance(obj, HasValue) and not holds_tensors(obj):
        found = np.asarray(obj).dtype
        if found.kind in "SUT":
            raise InvalidArgumentError("the array API has no strings; keep them in NumPy, or use eg.asarray")
        dtype = found if found in dtypes.DOUBLE else None
    return _math.asarray(obj, dtype=dtype, **options)


def awaited(factorize: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A function that waits for its result to exist, and raises NumPy's `LinAlgError` if the matrix has none."""

    @functools.wraps(factorize)
    def checked(*args: Any, **keywords: Any) -> Tensor:
        try:
            result = factorize(*args, **keywords)
            if SCOPE.get().tracer is None and result._value.backend.has_one_value:
                result[..., :0].numpy()
        except InvalidArgumentError as error:
            if error.op is None or isinstance(error, LinAlgError):
                raise
            # TensorFlow's servers do not say what kind of mistake it was.
            raise LinAlgError(error.message) from error
        return result

    return checked


class _DoubleInspection(_Inspection):
    def default_dtypes(self, *, device: Any = None) -> dict[str, dtypes.DType]:
        return super().default_dtypes(device=device) | _DOUBLE


def _as_in_numpy(name: str) -> Callable[..., Any]:
    """A reduction that also takes NumPy's parameters, such as `ddof` and `out`."""

    @functools.wraps(getattr(_math, name))
    def reduce(x: Any, /, **options: Any) -> Any:
        return getattr(np, name)(tensor(x), **options)

    return reduce


def _variant(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    variant = types.ModuleType(module.__name__, module.__doc__)
    vars(variant).update(changes, __getattr__=functools.partial(getattr, module), __dir__=lambda: dir(module))
    return variant


def namespace_method(eagerly: types.ModuleType) -> Callable[..., types.ModuleType]:
    numpys = {name: each for name, each in vars(np).items() if isinstance(each, type(np.sum)) and each in FUNCTIONS}
    namespace = _variant(
        eagerly,
        **{name: each for name, each in numpys.items() if not hasattr(eagerly, name)},
        lib=np.lib,
        einsum=np.einsum,
        **{name: _as_in_numpy(name) for name in ("all", "any", "mean", "std", "var")},
        asarray=_asarray,
        linalg=_variant(linalg, cholesky=awaited(linalg.cholesky)),
        __array_namespace_info__=_DoubleInspection,
        **{name: _in_double(getattr(_math, name)) for name in _CREATING},
    )

    def __array_namespace__(self: Any, /, *, api_version: str | None = None) -> types.ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise InvalidArgumentError(f"array API version {api_version!r} is unknown; use one of {API_VERSIONS}")
        return namespace

    return __array_namespace__
