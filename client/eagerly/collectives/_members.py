"""From the forms in which users give members, to one op."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from eagerly._autodiff.shared_loss import SAME_FOR_ALL
from eagerly._distributed.parallel import ParallelDevice, known_equal
from eagerly._extend.custom import custom_device_of
from eagerly._operands import as_float, cast_value
from eagerly._runtime import dispatch, nests
from eagerly._runtime.backend import Value
from eagerly._runtime.composite import is_composite
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._views import beside
from eagerly.collectives._group import Group
from eagerly_core import dtypes
from eagerly_core.collectives import collective, group_collective
from eagerly_core.collectives.views import REDUCTIONS
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.attrs import Attrs

_FOREVER_SECONDS = 1e9
# A mean of these is taken in a wider dtype. Float16 goes back afterwards: only its sum would have overflowed.
_WIDENED = dtypes.INTEGER | {dtypes.bool_, dtypes.float16}


def checked_request(kind: str, timeout: Any, *options: Any) -> Attrs:
    try:
        return _checked(kind, timeout, *options)
    except TypeError:  # The cache cannot hash something, which the checks themselves will name.
        return _checked.__wrapped__(kind, timeout, *options)


@functools.lru_cache(maxsize=256, typed=True)
def _checked(kind: str, timeout: Any, *options: Any) -> Attrs:
    """`options` are names and values in turn."""
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise InvalidArgumentError(f"{kind}: timeout is a positive number of seconds or None, not {timeout!r}")
    named = dict(zip(options[::2], options[1::2], strict=True))
    for name, value in named.items():
        if name == "reduction" and value not in tuple(REDUCTIONS):
            raise InvalidArgumentError(f"{kind}: op is one of {', '.join(map(repr, REDUCTIONS))}, not {value!r:.80}")
        if name != "reduction" and not isinstance(value, numbers.Integral):
            raise InvalidArgumentError(f"{kind}: {name} is an integer, not {value!r:.80}")
    seconds = 0.0 if timeout is None or float(timeout) > _FOREVER_SECONDS else float(timeout)
    return (("kind", kind), *named.items(), ("timeout", seconds), ("L", ()))


def run(x: Any, request: Attrs, group: Group | None) -> Any:
    kind = request[0][1]
    if group is None and type(x) is list and x and all(isinstance(each, Tensor) for each in x):
        values = [each._value for each in x]
        if not any(map(is_composite, values)):
            return list(map(Tensor, _execute(values, len(values), request)))
    leaves = [leaf for leaf in _leaves(x) if leaf is not None]
    for leaf in leaves:
        if not isinstance(leaf, Operand):
            raise InvalidArgumentError(f"{kind} takes tensors, not a {type(leaf).__name__}; make one with eg.asarray")
    if not leaves:
        raise InvalidArgumentError(f"{kind} needs at least one tensor")
    tensors, device = [Tensor(leaf._value) for leaf in leaves], custom_device_of(leaves[0])
    if group is not None:
        results = _in_group(tensors, (*request, ("structure", "" if isinstance(x, Operand) else _structure(x))), group)
    elif isinstance(device, ParallelDevice) and all(map(device.holds, tensors)):
        members = _among(list(zip(*map(device.unpack, tensors), strict=True)), request)
        results = [device.pack(components) for components in zip(*members, strict=True)]
        if kind in SAME_FOR_ALL:
            results = [known_equal(result, combined=True) for result in results]
    elif isinstance(x, list | tuple):
        if len({_structure(member) for member in x}) > 1:
            views = "".join(f"\n  member {rank}: {_structure(member):.200}" for rank, member in enumerate(x))
            raise InvalidArgumentError(f"the members of {kind} nest their tensors differently:{views}")
        members = _among(_rows(tensors, len(tensors) // len(x)), request)
        results = [tensor for member in members for tensor in member]
    else:
        raise InvalidArgumentError(
            f"{kind} takes a list with a tensor for each member, tensors that are all on one ParallelDevice, or group="
        )
    return _refilled(x, iter(results))


def _in_group(tensors: Sequence[Tensor], request: Attrs, group: Group) -> list[Tensor]:
    if not isinstance(group, Group):
        raise InvalidArgumentError(f"group is an eg.collectives.Group, not a {type(group).__name__}")
    if any(custom_device_of(tensor) is not None for tensor in tensors):
        raise InvalidArgumentError("a group's member is one ordinary device; unpack the tensor first")
    _check_together(tensors)
    return list(map(Tensor, _execute([tensor._value for tensor in tensors], 1, request, group)))


def _check_together(member: Sequence[Tensor]) -> None:
    if len(devices := {tensor.device._name for tensor in member}) > 1:
        raise InvalidArgumentError(f"a member's tensors must be on one device, not {sorted(map(str, devices))}")


def _among(members: Sequence[Sequence[Tensor]], request: Attrs) -> list[Sequence[Tensor]]:
    """Runs a collective on each member's tensors. Members on custom devices meet component by component."""
    flat, count = [tensor for member in members for tensor in member], len(members[0])
    devices = list(map(custom_device_of, flat))
    if not any(device is not None for device in devices):
        for member in members:
            _check_together(member)
        results = list(map(Tensor, _execute([tensor._value for tensor in flat], len(members), request)))
    else:
        parts = list(map(opened, flat))
        if len(set(map(len, parts))) > 1:
            raise InvalidArgumentError(f"{request[0][1]}: members on nested devices must have equally many components")
        columns = [_among(_rows(column, count), request) for column in zip(*parts, strict=True)]
        closed = zip(*([tensor for member in column for tensor in member] for column in columns), strict=True)
        results = [own[0] if d is None else d.pack(own) for d, own in zip(devices, closed, strict=True)]
    return _rows(results, count)


def opened(tensor: Tensor) -> list[Tensor]:
    device = custom_device_of(tensor)
    return [tensor] if device is None else device.unpack(tensor)


def _rows(tensors: Sequence[Tensor], count: int) -> list[Sequence[Tensor]]:
    return [tensors[start : start + count] for start in range(0, len(tensors), count)]


def _execute(values: Sequence[Value], size: int, request: Attrs, group: Group | None = None) -> Sequence[Value]:
    """`values` are those of `size` members, one member after another."""
    kind, averages = request[0][1], ("reduction", "mean") in request
    if not averages:
        return _dispatch(_adapted(values, size, kind) if kind == "all_gather" else values, size, request, group)
    means = map(Tensor, _dispatch(_adapted(values, size, kind), size, request, group))
    return [
        (raw_ops.Cast(mean, DstT=dtypes.float16, device=mean.device) if x.spec.dtype == dtypes.float16 else mean)._value
        for mean, x in zip(means, values, strict=True)
    ]


def _dispatch(values: Sequence[Value], size: int, request: Attrs, group: Group | None) -> Sequence[Value]:
    try:
        if group is None or group.size == 1:
            return dispatch.execute(collective, values, (*request, ("size", size)))
        device = values[0].backend.device
        return dispatch.execute(
            group_collective, values, (*request, ("size", group.size), *group._attrs(device)), device
        )
    except InvalidArgumentError as error:
        if error.op is None and error.message.startswith((collective.name, group_collective.name)):
            # The user did not call the op by its name, and the rest of the message shows the inputs.
            raise InvalidArgumentError(error.message.partition("): ")[2]) from None
        raise


def _adapted(values: Sequence[Value], size: int, kind: str) -> list[Value]:
    """Gathered scalars become rows, and a mean's operands widen. Not if members differ: the error should show that."""
    count, tensors = len(values) // size, list(map(Tensor, values))
    for index in range(count):
        alike = tensors[index::count]
        if kind == "all_gather":
            if all(each.shape == () for each in alike):
                tensors[index::count] = [raw_ops.Reshape(each, (1,), device=each.device) for each in alike]
        elif {each.dtype for each in alike} == {alike[0].dtype} <= _WIDENED:
            tensors[index::count] = map(_widened, alike)
    return [tensor._value for tensor in tensors]


def _widened(x: Tensor) -> Tensor:
    with beside(x._value):
        return Tensor(cast_value(x._value, dtypes.float32) if x.dtype == dtypes.float16 else as_float(x._value))


def _leaves(nest: Any) -> list[Any]:
    return nests.flatten(_sorted(nest))


def _sorted(nest: Any) -> Any:
    """Dicts in the order of their keys, since members may have built theirs differently."""
    nest = nests.fields(nest) or nest
    if isinstance(nest, Mapping):
        return {key: _sorted(nest[key]) for key in sorted(nest, key=repr)}
    return [_sorted(item) for item in nest] if isinstance(nest, list | tuple) else nest


def _structure(nest: Any) -> str:
    return repr(nests.map_leaves(lambda leaf: leaf if leaf is None else "tensor", _sorted(nest)))


def _refilled(nest: Any, results: Any) -> Any:
    filled = nests.map_leaves(lambda leaf: leaf if leaf is None else next(results), _sorted(nest))
    return nests.pack(nest, nests.flatten(filled, _as_given(nest)))


def _as_given(nest: Any) -> Any:
    """As `_sorted`, but in the nest's own order."""
    nest = nests.fields(nest) or nest
    if isinstance(nest, Mapping):
        return {key: _as_given(item) for key, item in nest.items()}
    return list(map(_as_given, nest)) if isinstance(nest, list | tuple) else nest
