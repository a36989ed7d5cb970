"""Where traced ops run. A trace keeps what each op asked for, so that each call can place it anew."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

from eagerly._runtime import dispatch
from eagerly._runtime.backend import LOCAL_PULL, REMOTE_PULL, Backend, Device, Value
from eagerly._runtime.devices import home_device, matching_devices
from eagerly._runtime.placement import strongest
from eagerly._runtime.scope import Scope
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.names import DeviceName
from eagerly_core.specs import Spec

# An empty name asks for the caller's scope, any other is completed from it, and None leaves it to the inputs.
# A device is that of a captured value.
Request: TypeAlias = DeviceName | Device | None
CALLER = DeviceName()
# The transfer guard of traced code that sets none of its own.
CALLERS_GUARD = ""


class CallersDevices(tuple[Device, ...]):
    """The scope's devices, for as long as traced code has not asked for others. The next caller's may differ."""


class Site(Backend):
    """The backend of symbolic values, whose `data` is their trace's token and their edge.

    An op that asks for a symbolic value's device shares that value's site.
    """

    pull = REMOTE_PULL
    symbolic = True

    def __init__(self, sites: "Sites", request: Request, inputs: Sequence[tuple["Site", Spec]], remote_only: bool):
        self.sites, self.request, self.inputs, self.remote_only = sites, request, inputs, remote_only
        # If nothing decides where this site is, it is with the first one that uses it.
        self.consumer: Site | None = None

    @functools.cached_property
    def device(self) -> Device:  # type: ignore[override]
        device = _SiteDevice(self.sites.provisional.peek(self)._name)
        device._backend = self
        return device

    def peek(self, value: Value) -> Array | None:
        content: Array | None = value.data[1].constant
        return content

    def download(self, value: Value) -> NoReturn:
        if not value.data[0].active:
            raise leaked()
        raise InvalidArgumentError(
            "a traced tensor has no value yet, so Python cannot read it or branch on it; write eg.cond, "
            "eg.where or eg.while_loop, or return the tensor and read it outside the function"
        )

    def execute(self, *args: Any, **keywords: Any) -> NoReturn:
        raise leaked()

    upload = execute


class _SiteDevice(Device):
    """It has the name of the site's device in the call that is being traced."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)


def leaked() -> InvalidArgumentError:
    return InvalidArgumentError(
        "this tensor belongs to the trace of a function, cond or loop, and cannot be used outside it; "
        "return it from there, alone or in lists, tuples and dicts, or assign it to an eg.Variable"
    )


class Sites:
    """The sites of a function and of the conds and loops in it. Each comes after those of its inputs."""

    def __init__(self, scope: Scope, arguments: Sequence[Value]) -> None:
        self.all: list[Site] = []
        # One for each flat argument, and those of captured values.
        self.arguments: list[Site] = []
        self.captured: list[tuple[Site, Spec]] = []
        self.lock = threading.RLock()
        self.arguments += [self.add(None) for _ in arguments]
        self.provisional = Placement(self, scope, arguments)

    def add(self, request: Request, inputs: Sequence[Value] = (), remote_only: bool = False) -> Site:
        """`remote_only` keeps inputs on the client from drawing the site there."""
        pulls = [(value.backend, value.spec) for value in inputs if isinstance(value.backend, Site)]
        site = Site(self, request, pulls, remote_only)
        self.all.append(site)
        return site


class Placement:
    """The device of each site, for one scope and one set of argument devices. The rules are those of eager ops,
    except that an op which nothing places goes to its first consumer, or else to the largest argument."""

    def __init__(self, sites: Sites, scope: Scope, arguments: Sequence[Value]) -> None:
        self._sites = sites
        self._scope = Scope(scope.devices, scope.device_name)
        self._devices: dict[Site, Device | None] = {
            site: value.backend.device if value.backend.pull else None
            for site, value in zip(sites.arguments, arguments, strict=True)
        }
        self._arguments = [(site, value.spec) for site, value in zip(sites.arguments, arguments, strict=True)]
        self._literals = {site for site, device in self._devices.items() if device is None}
        self._home = home_device()
        # Executables, by what they run.
        self.launchers: dict[Any, Any] = {}

    def is_literal(self, site: Site) -> bool:
        """Whether the site is that of an argument which is host data."""
        return site in self._literals

    def peek(self, site: Site) -> Device:
        """The site's device as far as it can be told before the trace is complete."""
        self._catch_up()
        return self._devices[site] or self._default()

    def settle(self, site: Site) -> Device:
        """The site's device, which from now on does not change."""
        self._catch_up()
        undecided: set[Site] = set()
        end: Site | None = site
        while end is not None and self._devices[end] is None and end not in undecided:
            undecided.add(end)
            end = end.consumer
        device = (end and self._devices[end]) or self._default()
        self._devices.update(dict.fromkeys(undecided, device))
        return device

    def _catch_up(self) -> None:
        for site in self._sites.all[len(self._devices) :]:
            self._devices[site] = self._decide(site)

    def _decide(self, site: Site) -> Device | None:
        request, scope = site.request, self._scope
        if isinstance(request, Device):
            return request
        if request is None:
            scope = Scope()
        elif request != CALLER:
            scope = Scope(matching_devices(request.within(scope.device_name)))
        if len(scope.devices) == 1:
            return scope.devices[0]
        inputs = [each for each in self._stand_ins(site.inputs) if each.backend.pull > LOCAL_PULL * site.remote_only]
        return dispatch.place(inputs, None, scope).device if inputs or scope.devices else None

    def _default(self) -> Device:
        if self._scope.devices:
            return self._scope.devices[0]
        backend = strongest(self._stand_ins([*self._arguments, *self._sites.captured]))
        return self._home if backend is None else backend.device

    def _stand_ins(self, inputs: Sequence[tuple[Site, Spec]]) -> list[Value]:
        return [Value(spec, device._backend, None) for site, spec in inputs if (device := self._devices[site])]
