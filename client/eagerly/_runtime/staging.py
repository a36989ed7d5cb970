"""Keeping back a block's writes to variables, until it is known that the block has succeeded."""

from collections.abc import Collection, Sequence

from eagerly._runtime.backend import Value
from eagerly_core.library.state import staging_ops
from eagerly_core.library.state.variable_ops import assign_variable, read_variable, var_handle, var_is_initialized


class Staging:
    """From a variable's first write on, ops in the scope get a stand-in for it. Dropping this drops the writes."""

    def __init__(self, exempt: Collection[Value]) -> None:
        self._exempt = exempt
        self._stand_ins: dict[Value, Value] = {}

    def inputs_for(self, inputs: Sequence[Value], writes: bool) -> list[Value]:
        for value in inputs if writes else ():
            # A custom device's variable is staged by its parts, when the op reaches those.
            is_variable = value.spec.held is not None and not value.backend.is_composite
            if is_variable and value not in self._exempt and value not in self._stand_ins:
                self._stand_ins[value] = _stand_in_for(value)
        return [self._stand_ins.get(value, value) for value in inputs]

    def commits(self) -> list[tuple[Value, Value]]:
        """The arguments of `commit` for each variable."""
        return list(self._stand_ins.items())


def commit(handle: Value, stand_in: Value) -> Value:
    """Queues a variable's writes, and gives something to wait for. Calling it twice makes them once."""
    backend = handle.backend
    if backend.takes_parts:
        return backend.execute(staging_ops.commit_writes, [stand_in], ())[0]
    _assign(handle, stand_in)
    return backend.execute(var_is_initialized, [handle], ())[0]


def _stand_in_for(handle: Value) -> Value:
    backend, held = handle.backend, handle.spec.held
    if backend.takes_parts:
        return backend.execute(staging_ops.stage_writes, [handle], ())[0]
    # TensorFlow's servers lack that op. No other client can use our variables there, so a plain copy serves.
    assert held is not None
    if not backend.download(backend.execute(var_is_initialized, [handle], ())[0]):
        return handle
    (copy,) = backend.execute(var_handle, [], (("dtype", held.dtype), ("shape", held.shape)))
    _assign(copy, handle)
    return copy


def _assign(target: Value, source: Value) -> None:
    assert source.spec.held is not None
    (value,) = source.backend.execute(read_variable, [source], (("dtype", source.spec.held.dtype),))
    target.backend.execute(assign_variable, [target, value], ())
