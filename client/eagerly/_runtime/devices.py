"""Finding devices by name, and the scopes that steer placement."""

import contextlib
from collections.abc import Iterator
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from eagerly._runtime.backend import Device
from eagerly._runtime.local import local_device
from eagerly._runtime.scope import SCOPE, current_context, users_block
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.names import DeviceName, parse_device

_NAMES_SHOWN = 12
_ANYWHERE = DeviceName()


@runtime_checkable
class HasDevice(Protocol):
    """An object that stands for a device, as a custom device does."""

    def _as_device(self) -> Device: ...


DeviceLike: TypeAlias = str | Device | HasDevice

# Custom devices by name. They belong to the process, not to a context.
registered_devices: dict[DeviceName, Device] = {}


def home_device() -> Device:
    context = current_context()
    return local_device() if context is None else context._home


def matching_devices(name: DeviceName) -> tuple[Device, ...]:
    """The devices that a name allows, the preferred one first. Raises if there are none."""
    context = current_context()
    if context is not None:
        found = context._matching(name)
    else:
        found = (local_device(),) if name.matches(local_device()._name) else ()
    found = found or tuple(device for full, device in registered_devices.items() if name.matches(full))
    if found:
        return found
    known = [*([local_device()] if context is None else context.devices), *registered_devices.values()]
    more = f" and {len(known) - _NAMES_SHOWN} more" if len(known) > _NAMES_SHOWN else ""
    hint = "; open a cluster with eg.connect() first" if context is None and name.job else ""
    if name.type == "GPU":
        hint += "; a GPU is listed by a worker that can see it and has the torch engine"
    listed = ", ".join(map(str, known[:_NAMES_SHOWN]))
    raise InvalidArgumentError(f"unknown device {str(name)!r}; the devices are {listed}{more}{hint}")


def as_device(given: DeviceLike) -> Device:
    """The device that a `device=` argument means. A partial name is completed from the scope."""
    if isinstance(given, Device):
        return given
    if isinstance(given, str):
        return matching_devices(_in_scope(given))[0]
    if isinstance(given, HasDevice):
        return given._as_device()
    raise InvalidArgumentError(f"a device is a name, a Device or a custom device, not {given!r}")


def _in_scope(text: str) -> DeviceName:
    name, outer = parse_device(text), SCOPE.get().device_name
    # A custom device's name says nothing about where the ordinary ones are.
    return name if outer == _ANYWHERE or outer in registered_devices else name.within(outer)


@contextlib.contextmanager
def device(name: DeviceLike | None) -> Iterator[None]:
    """Runs the block's ops on a device, in this thread or asyncio task.

    A partial name is completed from the enclosing scope. If it still allows several devices, an op
    stays with its inputs when they are on one of them. None lifts the enclosing scope.

    The result serves one `with` block, or decorates a plain function. A generator's block holds only while the
    generator runs, and not for whoever reads from it, unless it is a context manager or a test fixture.
    """
    if name is None:
        parsed, allowed = _ANYWHERE, tuple[Device, ...]()
    elif isinstance(name, str):
        parsed = _in_scope(name)
        allowed = matching_devices(parsed)
    else:
        allowed = (as_device(name),)
        parsed = allowed[0]._name if allowed[0]._name.type in ("CPU", "GPU") else _ANYWHERE
    yield from users_block(devices=allowed, device_name=parsed)


def transfer_guard(level: Literal["allow", "log", "disallow"]) -> contextlib.AbstractContextManager[None]:
    """Says what happens when an op needs a tensor that is on another device. `to_device` always works.

    A traced function follows the guards inside it and, for its other ops, the guard around its call.
    """
    if level not in ("allow", "log", "disallow"):
        raise InvalidArgumentError(f"a transfer guard is 'allow', 'log' or 'disallow', not {level!r}")
    return _guarded(level)


@contextlib.contextmanager
def _guarded(level: str) -> Iterator[None]:
    yield from users_block(guard=level)
