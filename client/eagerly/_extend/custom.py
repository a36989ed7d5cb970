"""Custom devices: the user's own code behind a device name."""

import abc
import atexit
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from eagerly._runtime import dispatch
from eagerly._runtime.backend import Backend, Device, Value
from eagerly._runtime.composite import Composite, Layout, OpaqueValue, Origin
from eagerly._runtime.devices import DeviceLike, as_device, home_device, registered_devices
from eagerly._runtime.local import local_device
from eagerly._runtime.placement import localize, transfer
from eagerly._runtime.scope import SCOPE, current_context
from eagerly._tensor import Operand, Tensor
from eagerly_core.dtypes import Array
from eagerly_core.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError, UnimplementedError
from eagerly_core.library.control.identity import identity
from eagerly_core.names import LOCAL_TASK, DeviceName, parse_device
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Node, Op
from eagerly_core.ops.signature import Signature
from eagerly_core.specs import Spec, common_shape

T = TypeVar("T")

_NO_NAME = DeviceName()
_numbers = itertools.count()
_registering = threading.Lock()


class Operation:
    """One call of an op, as a custom device receives it."""

    __slots__ = ("_attrs", "_inputs", "_op")

    def __init__(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> None:
        self._op, self._inputs, self._attrs = op, inputs, attrs

    @property
    def name(self) -> str:
        return self._op.name

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Every attr, with defaults and those that the inputs imply."""
        return dict(self._op.resolve(tuple([value.spec for value in self._inputs]), self._attrs).attrs)

    @property
    def stateful(self) -> bool:
        """Whether running it twice can differ from running it once."""
        return self._op.stateful

    def run(self, inputs: Sequence[Tensor], device: DeviceLike, **attrs: Any) -> list[Tensor]:
        """Runs the op on other inputs and another device, with any attrs replaced."""
        changed = tuple((dict(self._attrs) | attrs).items()) if attrs else self._attrs
        return list(map(Tensor, dispatch.execute(self._op, [x._value for x in inputs], changed, as_device(device))))


class CustomDevice(abc.ABC):
    """A device whose tensors and ops are handled by a subclass's hooks.

    Hooks run outside any `eg.device` scope and unseen by tapes. A `strict` device runs only the ops
    that are placed on it, and refuses those that an input alone would bring.

    An op runs here if it is placed here, uses a variable that is here, or is not placed and has an input here. One
    that is not placed and has inputs on two custom devices raises InvalidArgumentError. One that is placed elsewhere
    gets its inputs by `copy_off`.

    In `eg.function` the hooks run once, while it is traced, and the ops that they issue are what it repeats. Without
    `components` and `assemble`, a function that takes this device's tensors runs op by op instead.
    """

    strict = False
    # The type in the name that the device has until it is registered.
    _kind = "UNNAMED"
    _backend: "_CustomBackend"

    @abc.abstractmethod
    def copy_on(self, tensor: Tensor) -> Tensor:
        """This device's form of a tensor from elsewhere, made with `wrap`."""

    @abc.abstractmethod
    def copy_off(self, tensor: Tensor) -> Tensor:
        """One of this device's tensors as a tensor elsewhere. It may raise to refuse."""

    @abc.abstractmethod
    def execute(self, op: Operation, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Runs an op. Inputs have been copied on, except host constants such as axes and Python scalars."""

    def cleanup(self) -> None:  # noqa: B027
        """Runs once: when the device is closed, when registering it fails, or at exit if it is registered."""

    def components(self, tensor: Tensor) -> Sequence[Tensor]:
        """Optional: the tensors that one of this device's is made of. It must run no op."""
        raise UnimplementedError(f"{self} cannot unpack tensors: it has no `components` hook")

    def assemble(self, components: Sequence[Tensor]) -> Tensor:
        """Optional: the opposite of `components`. With both, tensors can pass through `eg.function`."""
        raise UnimplementedError(f"{self} cannot pack tensors: it has no `assemble` hook")

    def wrap(self, payload: Any, like: Tensor | Sequence[Tensor]) -> Tensor:
        """A tensor on this device that holds any object. It has the dtype and shape that all of `like` share."""
        first, *others = [like._spec] if isinstance(like, Operand) else [each._spec for each in like]
        for other in others:
            if other != first:
                first = _common_spec(first, other)
        return Tensor(Value(first if first.value is None else first._replace(value=None), self._backend, payload))

    def unwrap(self, tensor: Tensor) -> Any:
        """The object that `wrap` was given."""
        if not self.holds(tensor):
            raise InvalidArgumentError(f"expected a tensor on {self}, but got {_describe(tensor)}")
        return tensor._value.data

    def holds(self, tensor: Any) -> bool:
        return isinstance(tensor, Operand) and tensor.device is self._backend.device

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor on this device, made of these. Gradients flow through."""
        for tensor in tensors:
            if not isinstance(tensor, Operand) or self.holds(tensor):
                raise InvalidArgumentError(f"{self} packs tensors from other devices, not {_describe(tensor)}")
        values = [tensor._value for tensor in tensors]
        packed = self._backend.assemble(None, values)
        packed.weak = all(value.weak for value in values)
        for recorder in SCOPE.get().recorders:
            recorder.record(_PACK, values, (), (packed,))
        return Tensor(packed)

    def unpack(self, tensor: Operand) -> list[Tensor]:
        """The components of a tensor on this device, or of a variable's value. Gradients flow through."""
        if not self.holds(tensor):
            raise InvalidArgumentError(f"{self} unpacks its own tensors, not {_describe(tensor)}")
        value, recorders = tensor._value, SCOPE.get().recorders
        components = [each._value for each in _hook(self.components, Tensor(value))]
        if recorders:
            # A tape tells values apart by identity, and these may already stand on it as the inputs of a pack.
            components = [_hook(dispatch.execute, identity, (each,), (), each.backend.device)[0] for each in components]
            for recorder in recorders:
                recorder.record(_UNPACK, (value,), (("N", len(components)),), components)
        for each in components:
            each.weak = value.weak
        return list(map(Tensor, components))

    def close(self) -> None:
        """Frees the device's name and runs `cleanup`. It then takes no more ops or tensors."""
        backend = self._backend
        with _registering:
            was_closed, backend.closed = backend.closed, True
            if registered_devices.get(backend.device._name) is backend.device:
                del registered_devices[backend.device._name]
        if not was_closed:
            atexit.unregister(self.close)
            self.cleanup()

    def __str__(self) -> str:
        return str(self._backend.device)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Here, so that a subclass need not call `__init__`.
        self = super().__new__(cls)
        device = Device(parse_device(LOCAL_TASK)._replace(type=cls._kind, number=next(_numbers)))
        device._backend = self._backend = _CustomBackend(device, self)
        return self

    def _origin_of(self, tensor: Tensor) -> Origin:
        return Origin.COPIED

    def _assemble(self, components: Sequence[Tensor], origin: Origin) -> Tensor:
        return self.assemble(components)

    def _as_device(self) -> Device:
        return self._backend.device


def register_custom_device(name: str, device: CustomDevice) -> Device:
    """Gives a custom device a full name, until it is closed. If that fails, the device is closed."""
    if not isinstance(device, CustomDevice):
        raise InvalidArgumentError(f"a custom device is an eg.CustomDevice, not a {type(device).__name__}")
    own = device._backend.open().device
    if registered_devices.get(own._name) is own:
        raise AlreadyExistsError(f"this device is already registered as {own}")
    try:
        parsed = parse_device(name) if isinstance(name, str) else _NO_NAME
        if not parsed.is_full:
            raise InvalidArgumentError(f"{name!r} is not a full name, such as '{LOCAL_TASK}/device:CUSTOM:0'")
        context = current_context()
        taken = [local_device(), home_device(), *(context.devices if context else ())]
        with _registering:
            if parsed in registered_devices or any(parsed == other._name for other in taken):
                raise AlreadyExistsError(f"a device named {parsed} already exists")
            own._name = parsed
            registered_devices[parsed] = own
    except Exception:
        device.close()
        raise
    atexit.register(device.close)
    return own


def custom_device_of(tensor: Operand) -> CustomDevice | None:
    backend = tensor.device._backend
    return backend.hooks if isinstance(backend, _CustomBackend) else None


def _common_spec(a: Spec, b: Spec) -> Spec:
    if a.dtype != b.dtype:
        raise InvalidArgumentError(f"one tensor cannot be made of {a} and {b}: the dtypes must be equal")
    return Spec(a.dtype, common_shape(a.shape, b.shape), held=a.held and b.held and _common_spec(a.held, b.held))


def _describe(given: Any) -> str:
    return f"a tensor on {given.device}" if isinstance(given, Operand) else f"a {type(given).__name__}"


def _hook(function: Callable[..., T], *arguments: Any) -> T:
    token = SCOPE.set(SCOPE.get()._replace(devices=(), device_name=_NO_NAME, recorders=()))
    try:
        return function(*arguments)
    finally:
        SCOPE.reset(token)


class _CustomBackend(Composite):
    """`Value.data` is the payload that the hooks wrapped."""

    def __init__(self, device: Device, hooks: CustomDevice) -> None:
        super().__init__(device)
        self.hooks = hooks
        self.closed = False

    @property
    def strict(self) -> bool:  # type: ignore[override]
        return self.hooks.strict

    def open(self) -> "_CustomBackend":
        if self.closed:
            raise FailedPreconditionError(f"{self.device} has been closed")
        return self

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        # A copy made while tracing is symbolic, so it must not be kept with its source.
        bring = localize if SCOPE.get().tracer is None else transfer
        inputs = [bring(each, self) if each.backend is not self and each.backend.pull else each for each in inputs]
        outputs = _hook(self.open().hooks.execute, Operation(op, inputs, attrs), list(map(Tensor, inputs)))
        if not isinstance(outputs, list | tuple) or (op.signature.has_one_output and len(outputs) != 1):
            raise InvalidArgumentError(f"`execute` of {self.device} must return a list of the outputs of {op.name}")
        return [self._returned("execute", output) for output in outputs]

    def _returned(self, hook: str, result: Any, here: bool | None = None) -> Value:
        """A hook's result. `here` says whether it must be on this device, or must not."""
        if isinstance(result, Tensor) and here in (None, result._value.backend is self):
            return result._value
        wanted = {None: "tensors", True: "a tensor made by `wrap`", False: "a tensor on another device"}[here]
        raise InvalidArgumentError(f"`{hook}` of {self.device} must return {wanted}, not {_describe(result)}")

    def upload(self, array: Array, borrowed: bool = False) -> Value:
        return self.copy_in(local_device()._backend.upload(array, borrowed))

    def copy_in(self, value: Value) -> Value:
        return self._returned("copy_on", _hook(self.open().hooks.copy_on, Tensor(value)), here=True)

    def _copied_off(self, value: Value) -> Value:
        return self._returned("copy_off", _hook(self.open().hooks.copy_off, Tensor(value)), here=False)

    def copy_out(self, value: Value, target: Backend) -> Value:
        return _hook(dispatch.move, self._copied_off(value), target.device)

    def download(self, value: Value) -> Array:
        outside = self._copied_off(value)
        return outside.backend.download(outside)

    async def download_async(self, value: Value) -> Array:
        outside = self._copied_off(value)
        return await outside.backend.download_async(outside)

    def choose(self, rivals: Sequence[Value]) -> Backend:
        other = next(value.backend for value in rivals if value.backend is not self)
        raise InvalidArgumentError(
            f"an op has inputs on two custom devices, {self.device} and {other.device}; "
            "place it on one of them, or move an input"
        )

    def parts(self, value: Value) -> list[Value]:
        if type(self.hooks).components is CustomDevice.components:
            raise OpaqueValue(f"a tensor on {self.device} cannot be taken apart: its device has no `components` hook")
        return [each._value for each in self.hooks.components(Tensor(value))]

    def describe(self, value: Value) -> tuple[Origin, None]:
        return self.hooks._origin_of(Tensor(value)), None

    def assemble(self, layout: Layout | None, parts: Sequence[Value]) -> Value:
        whole = self.open().hooks._assemble(
            list(map(Tensor, parts)), Origin.PACKED if layout is None else layout.origin
        )
        return self._returned("assemble", whole, here=True)


# Tapes record these two, but nothing runs them, so they stay out of the registry.
_PACK = Op("pack", Signature("components: N * T -> packed: T"), identity.kernel, None)
_UNPACK = Op("unpack", Signature("packed: T -> components: N * T"), identity.kernel, None)


@_PACK.gradient
def _(f: OpBuilder, node: Node, dy: Tensor) -> list[Tensor]:
    device: CustomDevice = node.outputs[0]._value.backend.hooks
    return device.unpack(dy.to_device(device))


@_UNPACK.gradient
def _(f: OpBuilder, node: Node, *dys: Tensor | None) -> list[Tensor]:
    device: CustomDevice = node.inputs[0]._value.backend.hooks
    pairs = zip(dys, node.outputs, strict=True)
    return [device.pack([f.ZerosLike(y, device=y.device) if dy is None else dy for dy, y in pairs])]
