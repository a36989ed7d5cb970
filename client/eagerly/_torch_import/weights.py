"""Sending a module's parameters and buffers to a device."""

from collections.abc import Callable
from typing import Any, TypeAlias

from eagerly import _math as xp
from eagerly._distributed.mesh.backend import MeshBackend
from eagerly._distributed.mesh.device import mesh_of
from eagerly._runtime.backend import Device
from eagerly._runtime.devices import DeviceLike
from eagerly._torch_import.conversions import to_array
from eagerly._variable import Variable
from eagerly_core.errors import InvalidArgumentError

Split: TypeAlias = Callable[[str, tuple[int, ...]], int | None] | None
_BYTES_IN_FLIGHT = 1 << 22


def named_tensors(module: Any) -> dict[str, Any]:
    """A tied weight is there under each of its names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def place(module: Any, device: DeviceLike | None, split: Split) -> tuple[Device, dict[str, Variable]]:
    """The device, and a variable there for each name. Tied weights share one."""
    probe = xp.zeros((), device=device)
    mesh = mesh_of(probe) if isinstance(probe._value.backend, MeshBackend) else None
    if split is not None and (mesh is None or not callable(split)):
        raise InvalidArgumentError("split is a function of a weight's name and shape, and needs a mesh as the device")
    members = mesh.members if mesh else () if probe._value.backend.is_composite else (probe.device,)
    tensors, made, in_flight = named_tensors(module), dict[int, Variable](), 0
    for name, tensor in tensors.items():
        if id(tensor) in made:
            continue
        if tensor.is_meta:
            raise InvalidArgumentError(f"{name} is on PyTorch's meta device, so it has no values; load them first")
        value: Any = to_array(tensor)
        if mesh:
            axis = split(name, value.shape) if split else None
            value = mesh.replicate(value) if axis is None else mesh.shard(value, axis)
        made[id(tensor)] = Variable(value, name, device=probe.device)
        in_flight += tensor.nbytes
        if in_flight > _BYTES_IN_FLIGHT:  # A link keeps its copy of a weight until the worker has it.
            for member in members:
                xp.zeros((), device=member).item()
            in_flight = 0
    return probe.device, {name: made[id(tensor)] for name, tensor in tensors.items()}
