"""Values on custom devices, as the ordinary values that they are made of. Graphs hold only those."""

from collections.abc import Iterable, Iterator

from eagerly._distributed.origins import COPIED, PACKED, Parallel
from eagerly._runtime.backend import CUSTOM_PULL, Value
from eagerly_core.errors import UnimplementedError


class OpaqueValue(UnimplementedError):
    """A custom device cannot take one of its values apart."""


def is_custom(value: Value) -> bool:
    return value.backend.pull == CUSTOM_PULL


def is_symbolic(value: Value) -> bool:
    if not is_custom(value):
        return value.backend.symbolic
    return any(map(is_symbolic, value.backend.components(value) or ()))  # type: ignore[attr-defined]


def parts(values: Iterable[Value]) -> list[Value]:
    return [part for value in values for part in (parts(_components(value)) if is_custom(value) else (value,))]


def origin_of(values: Iterable[Value]) -> int:
    """Why the components of these values may differ, if they are parallel. A graph's results must keep that."""
    origin = COPIED
    for value in filter(is_custom, values):
        origin |= origin_of(_components(value)) | (value.data.origin if type(value.data) is Parallel else COPIED)
    return origin


def rebuilt(like: Value, flat: Iterator[Value], origin: int = PACKED) -> Value:
    """A value that is put together as `like` is, from the next parts."""
    if not is_custom(like):
        return next(flat)
    value: Value = like.backend.assemble([rebuilt(each, flat, origin) for each in _components(like)])  # type: ignore[attr-defined]
    if type(value.data) is Parallel:
        value.data.origin = origin
    return value


def _components(value: Value) -> list[Value]:
    components: list[Value] | None = value.backend.components(value)  # type: ignore[attr-defined]
    if components is None:
        raise OpaqueValue(f"a tensor on {value.backend.device} cannot enter or leave a graph: it cannot be unpacked")
    return components
