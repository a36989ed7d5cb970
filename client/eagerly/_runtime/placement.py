"""Where an op runs, and the copies that its inputs then need."""

import logging
from collections.abc import Sequence

from eagerly._runtime.backend import Backend, Value
from eagerly._runtime.scope import SCOPE
from eagerly_core import dtypes
from eagerly_core.errors import InvalidArgumentError

_log = logging.getLogger("eagerly")


def strongest(inputs: Sequence[Value]) -> Backend | None:
    """The backend that the inputs pull an op to: a custom one, else the largest remote or local input's."""
    leader, pull, tied = None, 0, False
    for value in inputs:
        backend = value.backend
        if backend is leader or not backend.pull:
            continue
        if backend.pull > pull:
            leader, pull, tied = backend, backend.pull, False
        elif backend.pull == pull:
            tied = True
    if tied and leader is not None:
        return leader.choose([value for value in inputs if value.backend.pull == pull])
    return leader


def localize(value: Value, backend: Backend) -> Value:
    """`value` on `backend`. A copy that the user did not ask for passes the guard, and is kept for reuse."""
    source = value.backend
    if source is backend:
        return value
    if not source.pull:
        return backend.take_literal(value)
    guard = SCOPE.get().guard
    if guard == "disallow" and source.device is not backend.device:
        raise InvalidArgumentError(
            f"the transfer guard disallows copying {value.spec} from {source.device} to {backend.device}; "
            "move it with to_device(), or run the op where it is"
        )
    setbacks = backend.setbacks
    made_after, copy = backend.kept_copy(value) or (0, None)
    if copy is None or made_after != setbacks:
        if guard == "log":
            _log.warning("copying %s from %s to %s", value.spec, source.device, backend.device)
        copy = transfer(value, backend)
        backend.keep_copy(value, (setbacks, copy))
    return copy


def transfer(value: Value, backend: Backend) -> Value:
    """A copy of `value` on `backend`, whatever the guard says."""
    if value.spec.dtype is dtypes.resource and not backend.accepts_resource(value):
        value.backend.check_alive()
        raise InvalidArgumentError(f"a variable on {value.backend.device} cannot be used on {backend.device}")
    return backend.copy_in(value)
