"""Collectives: ops in which several devices take part, and whose data goes straight between them.

Each function takes its members' tensors in one of three forms, and returns the same form:

- a list with a tensor for each member, who is wherever that tensor is;
- a tensor on a `ParallelDevice`;
- with `group=`, the one tensor of this client's member.

In place of a tensor there may be a dict, list or tuple of them, which travel as one collective.
`timeout` is how many seconds a member waits for the others to arrive.
"""

from typing import Any, Literal, TypeAlias

from eagerly._distributed.parallel import resolve_devices
from eagerly._extend.custom import custom_device_of
from eagerly._runtime import dispatch
from eagerly._runtime.scope import SCOPE
from eagerly._tensor import Operand, raw_ops
from eagerly.collectives import _members
from eagerly.collectives._group import Group
from eagerly_core.errors import InvalidArgumentError

__all__ = ["Group", "all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "reduce_scatter"]

# Tensors, alone or in lists, tuples and dicts. A variable stands for its value.
Nest: TypeAlias = Any
Reduction: TypeAlias = Literal["sum", "mean", "prod", "min", "max"]


def all_reduce(x: Nest, op: Reduction = "sum", *, group: Group | None = None, timeout: float | None = None) -> Nest:
    """Every member gets the members' tensors combined element by element, with identical bits."""
    return _members.run(x, _members.checked_request("all_reduce", timeout, "reduction", op), group)


def reduce_scatter(
    x: Nest, op: Reduction = "sum", axis: int = 0, *, group: Group | None = None, timeout: float | None = None
) -> Nest:
    """Member i gets piece i of the combined tensor, split along `axis` as `numpy.array_split` would."""
    return _members.run(x, _members.checked_request("reduce_scatter", timeout, "reduction", op, "axis", axis), group)


def all_gather(x: Nest, axis: int = 0, *, group: Group | None = None, timeout: float | None = None) -> Nest:
    """Every member gets the members' tensors joined along `axis`, where their sizes may differ. Scalars are stacked."""
    return _members.run(x, _members.checked_request("all_gather", timeout, "axis", axis), group)


def all_to_all(x: Nest, axis: int = 0, *, group: Group | None = None, timeout: float | None = None) -> Nest:
    """Each tensor is split along `axis` as `numpy.array_split` would. Member i gets piece i of each, joined."""
    return _members.run(x, _members.checked_request("all_to_all", timeout, "axis", axis), group)


def broadcast(x: Nest, root: int = 0, *, group: Group | None = None, timeout: float | None = None) -> Nest:
    """Every member gets the tensor of member `root`. The others' give only their place, shape and dtype."""
    return _members.run(x, _members.checked_request("broadcast", timeout, "root", root), group)


def barrier(members: Any = None, *, group: Group | None = None, timeout: float | None = None) -> None:
    """Returns when every member has done all that was queued on it. Inside `eg.function` only the members wait.

    `members` is a list of devices or tensors, or a parallel device or tensor. By default it is the scope's device.
    """
    if members is None:
        places = [dispatch.place((), None, SCOPE.get()).device]
    else:
        listed = members if isinstance(members, list | tuple) else [members]
        places = list(
            resolve_devices([each.device if isinstance(each, Operand) else each for each in listed], "barrier")
        )
    tokens = [raw_ops.Fill((), False, device=place) for place in places]
    while any(custom_device_of(token) is not None for token in tokens):
        tokens = [part for each in tokens for part in _members.opened(each)]
    if len(tokens) == 1 and members is None and group is None:
        raise InvalidArgumentError("barrier needs its members: a list of devices, a parallel device, or group=")
    passed = _members.run(tokens, _members.checked_request("barrier", timeout), group)
    if SCOPE.get().tracer is None:
        for token in passed:
            token.numpy()
