"""The ops by which a client sends its own code to a worker."""

from typing import Any

import numpy as np

from eagerly_core import dtypes, pickled, plugins
from eagerly_core.dtypes import Array
from eagerly_core.errors import PermissionDeniedError, as_error
from eagerly_core.ops.registry import op
from eagerly_core.runtime import Runtime


@op(
    "_LoadModule",
    "source: uint8 -> loaded: bool",
    "path: string",
    shape=lambda source: (),
    stateful=True,
    differentiable=False,
)
def load_module(source: Array, *, path: str, runtime: Runtime) -> np.bool_:
    if not runtime.host.allow_code:
        raise PermissionDeniedError(
            f"{runtime.task} does not run uploaded code; start it with --allow-code, or with --plugin and this module"
        )
    plugins.load_source(path, source.tobytes())
    return np.True_


class _Results:
    """What a function gave, until the client has learnt the dtypes and taken it."""

    dtype = dtypes.resource
    held = None

    def __init__(self, arrays: list[Array]) -> None:
        self.arrays = arrays


@op(
    "_RunPickled",
    "code: uint8, inputs: T -> results: resource, description: uint8",
    "T: list(type)",
    shape=lambda code, inputs: [(), (None,)],
    stateful=True,
    differentiable=False,
)
def run_pickled(code: Array, inputs: list[Array], *, runtime: Runtime) -> list[Any]:
    function = pickled.loads(code.tobytes().decode(), runtime)
    try:
        arrays, description = function(*inputs)
    except (Exception, SystemExit) as exception:
        raise type(as_error(exception))(f"the function raised {type(exception).__name__}: {exception}") from exception
    return [_Results(arrays), np.frombuffer(description.encode(), np.uint8)]


@op(
    "_TakeResult",
    "results: resource -> output: dtype",
    "at: int; shape: shape",
    shape=lambda results, *, shape: shape,
    stateful=True,
    differentiable=False,
)
def take_result(results: _Results, *, at: int) -> Array:
    return results.arrays[at]
