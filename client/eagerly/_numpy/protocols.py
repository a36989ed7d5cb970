"""What happens when a NumPy function is given a tensor.

One that eagerly has runs on the tensor's device, where tapes and traces record it. Any other gets the fetched
elements, unless that would lose a gradient or freeze a value in a trace.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._numpy.functions import FUNCTIONS
from eagerly._numpy.table import Lacking, array, cast, require
from eagerly._numpy.ufuncs import ufunc_method
from eagerly._operands import blamed_on
from eagerly._readable import is_recorded
from eagerly._runtime import nests
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand, Scalar, Tensor, Writable, as_scalar
from eagerly_core import dtypes
from eagerly_core.errors import BadIndexError, InvalidArgumentError, UnimplementedError
from eagerly_core.numpy_errors import BadAxisError, LinAlgError

_WRITE_TO_FIRST = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_MAKE_ARRAYS = {np.zeros_like, np.ones_like, np.empty_like, np.full_like, np.reshape, np.squeeze, np.transpose}
_signature = functools.cache(inspect.signature)


def array_ufunc(self: Operand, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
    outs = keywords.get("out", ())
    if any(_overrides(type(each)) for each in (*inputs, *outs)):
        return NotImplemented
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if len(outs) == 1:
        keywords["out"] = outs[0]
    ours = ufunc_method(ufunc, method)
    if ours is not None and method == "__call__" and ufunc.nout == 1 and keywords.keys() & {"where", "dtype"}:
        ours = functools.partial(_with_options, ours, keywords.get("out"))
    return _call(name, ours, getattr(ufunc, method), inputs, keywords, method == "at")


def _with_options(ours: Callable[..., Any], out: Any, *inputs: Any, dtype: Any = None, where: Any = True) -> Any:
    """A ufunc's `dtype` is the one to compute in, and `where` leaves the rest of `out` as it is."""
    require(dtype is None or all(np.can_cast(array(each).dtype, dtype, "same_kind") for each in inputs))
    result = ours(*(cast(each, dtype) for each in inputs))
    return result if where is True or out is None else np.where(where, result, out)


def array_function(
    self: Operand, function: Any, types: Sequence[type], args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    if not all(issubclass(kind, Operand | np.ndarray) for kind in types):
        return NotImplemented
    keywords = {key: value for key, value in keywords.items() if not _changes_nothing(key, value)}
    return _call(function.__name__, FUNCTIONS.get(function), function, args, keywords, function in _WRITE_TO_FIRST)


def _changes_nothing(keyword: str, value: Any) -> bool:
    return keyword in ("subok", "overwrite_input")


def _overrides(kind: type) -> bool:
    """Whether another library's array, such as a pandas Series, should get its turn instead."""
    return not issubclass(kind, Operand | np.ndarray) and hasattr(kind, "__array_ufunc__")


def _call(
    name: str,
    ours: Callable[..., Any] | None,
    numpys: Callable[..., Any],
    args: Sequence[Any],
    keywords: dict[str, Any],
    writes_to_first: bool,
) -> Any:
    out, rest = keywords.get("out"), {key: value for key, value in keywords.items() if key != "out"}
    leaves = nests.flatten((args, rest))
    is_plain = not any(isinstance(leaf, np.ndarray) and type(leaf) is not np.ndarray for leaf in leaves)
    if ours is not None and is_plain and (out is None or isinstance(out, Writable)) and _takes(ours, args, rest):
        try:
            result = ours(*args, **rest)
        except Lacking:
            pass
        except (BadAxisError, BadIndexError, LinAlgError):
            raise
        except InvalidArgumentError as error:
            # NumPy takes more dtypes than the standard does, as in `np.add` of bools. With floats it is a mistake.
            if all(leaf.dtype in dtypes.INEXACT for leaf in leaves if isinstance(leaf, Operand | np.ndarray)):
                raise blamed_on(name, error) from error.__cause__
        else:
            if out is None:
                return result if _gives_an_array(numpys, leaves, result) else as_scalar(result)
            out[...] = result
            return out
    return _on_host(name, numpys, args, keywords, writes_to_first)


def _gives_an_array(function: Any, given: Sequence[Any], result: Any) -> bool:
    """Whether NumPy's result is an array, and so can be changed in place, even if it has no axes."""
    if function in (np.copy, np.astype):
        return not isinstance(given[0], Scalar)
    return function in _MAKE_ARRAYS or any(result is each for each in given)


def _takes(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    try:
        _signature(function).bind(*args, **keywords)
    except TypeError:
        return False
    return True


def _on_host(
    name: str, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any], writes_to_first: bool
) -> Any:
    if SCOPE.get().tracer is not None:
        raise UnimplementedError(
            f"eagerly cannot trace this call of NumPy's {name}, whose result would be frozen in the graph; "
            "write it with eagerly's functions, call it outside the traced code, or make it an op with eg.register_op"
        )
    for leaf in nests.flatten((args, keywords)):
        if isinstance(leaf, Operand) and any(leaf.sharding or ()) and (leaf._spec.nbytes or 0) > splits.GATHER_LIMIT:
            raise UnimplementedError(
                f"this call of NumPy's {name} cannot run on a mesh, and {leaf._spec} is too large to fetch unasked; "
                "pass its numpy() if it fits the client, or work on its pieces with mesh.map"
            )
    candidates = [*nests.flatten(keywords.get("out")), *(args[:1] if writes_to_first else ())]
    # NumPy writes to a copy of each of these, which is then stored.
    written = {id(each): (each, each.numpy().copy()) for each in candidates if isinstance(each, Writable)}
    recorded = False

    def fetched(leaf: Any) -> Any:
        nonlocal recorded
        if not isinstance(leaf, Operand):
            return leaf
        value = leaf._value
        recorded = recorded or is_recorded(value)
        return written[id(leaf)][1] if id(leaf) in written else Tensor(value).numpy()

    given, named = nests.map_leaves(fetched, (tuple(args), keywords))
    if recorded and any(each is not None for each in candidates):
        raise _lost_gradient(name)
    result = function(*given, **named)
    if recorded and not all(map(_has_no_gradient, nests.flatten(result))):
        raise _lost_gradient(name)
    for tensor, copy in written.values():
        tensor[...] = copy
    return next((tensor for tensor, copy in written.values() if copy is result), result)


def _has_no_gradient(result: Any) -> bool:
    return isinstance(result, int | str | np.dtype) or np.asarray(result).dtype.kind in "biu"


def _lost_gradient(name: str) -> UnimplementedError:
    return UnimplementedError(
        f"this call of NumPy's {name} cannot run on the tensor's device, so the tape would lose its gradient; "
        "write it with eagerly's functions, or pass eg.stop_gradient of the tensor to treat it as a constant"
    )
