"""Code from a script or a notebook, which travels by cloudpickle. Only a worker that allows code ever unpickles it.

As text, it is a line that says which Python made it and where it was defined, and then the pickle in base64.
"""

import base64
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, PermissionDeniedError
from eagerly_core.ops import registry
from eagerly_core.runtime import Runtime

# The attr in which a user's op brings its own definition.
CODE = "eagerly_code"
_PYTHON = "{}.{}".format(*sys.version_info)
_UNSENDABLE = "!"


def origin_of(function: Any) -> str:
    code = function.__code__
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}:{code.co_qualname}"


def dumps(value: Any, origin: str = "") -> str:
    """If the value cannot be pickled, the text says why. That is an error only for a worker that needs it."""
    import cloudpickle

    try:
        body = base64.b64encode(cloudpickle.dumps(value)).decode()
    except Exception as error:
        body = f"{_UNSENDABLE}{type(error).__name__}: {error}"
    return f"{_PYTHON} {origin}\n{body}"


def loads(text: str, runtime: Runtime) -> Any:
    if not runtime.host.allow_code:
        raise PermissionDeniedError(
            f"{runtime.task} does not run functions that a client sends; start it with --allow-code, or put the op in "
            "a module and start it with --plugin"
        )
    head, _, body = text.partition("\n")
    if body.startswith(_UNSENDABLE):
        raise InvalidArgumentError(f"the function uses something that cannot be sent to a worker: {body[1:]}")
    if (theirs := head.partition(" ")[0]) != _PYTHON:
        raise FailedPreconditionError(
            f"a function from Python {theirs:.20} cannot run on {runtime.task}, which has Python {_PYTHON}; "
            "use one version on both, or send its module with ctx.upload_module"
        )
    try:
        return pickle.loads(base64.b64decode(body))
    except ImportError as error:
        raise FailedPreconditionError(f"the function needs a module that {runtime.task} lacks: {error}") from None


def find_op(runtime: Runtime, name: str, attrs: Mapping[str, Any]) -> registry.Op | None:
    """The registered op, unless the call brings a definition that differs from it."""
    known, code = registry.find(name), attrs.get(CODE)
    if not code or code.partition("\n")[0].partition(" ")[2] == getattr(known, "origin", None):
        return known
    made: registry.Op = loads(code, runtime)()
    return made
