"""The op by which a client sends its own code to a worker."""

import numpy as np

from eagerly_core import plugins
from eagerly_core.dtypes import Array
from eagerly_core.errors import PermissionDeniedError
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
