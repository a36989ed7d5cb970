"""Optimizers. Their state is made at once, beside each variable, so `apply` also works inside `eg.function`.

Every setting, such as `learning_rate` or `weight_decay`, is an attribute. It may be set between steps, also when the
step is traced, and a checkpoint holds it. Adam keeps float32 moments for 16-bit variables.
"""

import abc
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np

from eagerly._indexed_slices import IndexedSlices
from eagerly._optim_tools import Accumulator, clip_by_global_norm, cosine_schedule, linear_schedule
from eagerly._runtime import composite, nests
from eagerly._runtime.backend import Backend
from eagerly._runtime.literals import literal
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import Operand, Tensor, from_host, raw_ops
from eagerly._variable import Stateful, Variable, check_fits, fitting, separated
from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError

__all__ = ["SGD", "Accumulator", "Adam", "clip_by_global_norm", "cosine_schedule", "linear_schedule"]

_SWITCHES = ("nesterov", "lazy")
_FRACTIONS = ("momentum", "beta1", "beta2")

# Where a step runs, and the dtype in which it takes the settings.
_Place = tuple[Backend, DType]
T = TypeVar("T", float, bool)


class _Setting(Generic[T]):
    """An attribute that is kept in an optimizer's `_settings`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: "_Optimizer | None", owner: type | None = None) -> T:
        return self if optimizer is None else optimizer._settings[self._name]  # type: ignore[return-value]

    def __set__(self, optimizer: "_Optimizer", value: T) -> None:
        if SCOPE.get().tracer is not None:
            raise FailedPreconditionError(
                f"{self._name} cannot be set inside eg.function, where the value would be computed only once; "
                "set it between calls"
            )
        optimizer._change({self._name: value})


class _State(dict[str, Any]):
    """An optimizer's variables. Through `optimizer`, checkpoints and trainers also find its settings."""

    optimizer: "_Optimizer"


class _Optimizer(abc.ABC):
    # With slots, setting a misspelt name such as `lr` raises, and is not silently ignored.
    __slots__ = ("__weakref__", "_copies", "_may_grow", "_nest", "_part_nest", "_settings", "_slots", "_variables")
    learning_rate = _Setting[float]()

    def __init__(self, variables: Any, **settings: Any) -> None:
        self._settings = _checked(settings)
        self._nest = nests.map_leaves(_trainable, variables)
        self._part_nest = separated(self._nest)
        self._variables: list[Variable] = nests.flatten(self._part_nest)
        if not self._variables or len({each._handle for each in self._variables}) != len(self._variables):
            raise InvalidArgumentError("an optimizer needs at least one variable, and each of them only once")
        self._slots = [self._make_slots(variable, self._settings) for variable in self._variables]
        self._may_grow = True  # False once a trainer has listed the variables of `state`.
        # The numeric settings as variables on each device, where traced steps read them.
        self._copies: dict[_Place, dict[str, Variable]] = {}

    @property
    def state(self) -> dict[str, Any]:
        """The optimizer's own variables in nested dicts: by kind, then by each variable's key or position.

        In a checkpoint it stands for the whole optimizer, with its settings.
        """
        owners, state = nests.flatten(self._nest), _State()
        state.optimizer = self
        for kind in self._slots[0]:
            by_owner = nests.flatten(nests.pack(self._part_nest, [slots[kind] for slots in self._slots]), self._nest)
            state[kind] = _as_dicts(nests.pack(self._nest, map(_joined, owners, by_owner)))
        return state

    def _change(self, settings: Mapping[str, Any]) -> None:
        changes = self._prepare_for(settings)
        self._settings = self._settings | changes
        if self._copies:
            # Elastic training moves variables to new devices, and the old ones may be gone.
            places = set(map(self._place, self._variables))
            self._copies = {place: copies for place, copies in self._copies.items() if place in places}
        for copies in self._copies.values():
            for name in changes.keys() & copies.keys():
                with scoped(staging=None):  # The copies always follow `_settings`, which no staging keeps back.
                    copies[name].assign(changes[name])

    def _prepare_for(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Checks new settings, and makes any state that they need."""
        checked = _checked(settings)
        if not self._slots[0] and checked.get("momentum"):
            if not self._may_grow:
                raise FailedPreconditionError(
                    "this optimizer had no momentum when a trainer took its state, so it has nowhere to keep one; "
                    "make it with a momentum, which may then be set to 0 and back"
                )
            self._slots = [self._make_slots(variable, checked) for variable in self._variables]
        return checked

    def apply(self, gradients: Any) -> None:
        """Takes one step. `gradients` are nested as the variables were; None leaves a variable alone."""
        given = nests.flatten(gradients, self._part_nest)
        if self._slots[0] and len(given) > len(owners := nests.flatten(self._nest)):
            given = nests.flatten(list(map(_for_every_part, separated(owners), nests.flatten(gradients, self._nest))))
        # All are checked first, so that a mistake changes nothing.
        flat = list(map(_fitting, given, self._variables))
        if all(gradient is None for gradient in flat):
            raise InvalidArgumentError(
                "every gradient is None: compute the loss from these variables inside the tape's `with` block"
            )
        if (tracer := SCOPE.get().tracer) is not None:
            tracer.assume("an optimizer's kind of step", self._kind_of_step)
        numbers = {place: self._numbers_at(place) for place in dict.fromkeys(map(self._place, self._variables))}
        for variable, slots, gradient in zip(self._variables, self._slots, flat, strict=True):
            if gradient is not None:
                self._step(variable, [slot.handle for slot in slots.values()], numbers[self._place(variable)], gradient)

    def _kind_of_step(self) -> tuple[object, ...]:
        """What decides which ops a step runs."""
        return bool(self._slots[0]), *map(self._settings.get, _SWITCHES)

    def _numbers_at(self, place: _Place) -> list[Tensor]:
        """The numeric settings, in order. A trace would freeze plain numbers, so it reads variables."""
        (backend, dtype), names = place, [name for name in self._settings if name not in _SWITCHES]
        if SCOPE.get().tracer is None:
            return [Tensor(literal(self._settings[name], dtype)) for name in names]
        if place not in self._copies:
            with scoped(tracer=None):
                self._copies[place] = {
                    name: Variable(self._settings[name], dtype=dtype, device=backend.device) for name in names
                }
        return [copy.read() for copy in self._copies[place].values()]

    def _place(self, variable: Variable) -> _Place:
        return variable._handle.backend, variable.dtype

    @abc.abstractmethod
    def _make_slots(self, variable: Variable, settings: Mapping[str, Any]) -> dict[str, Variable]:
        """The state that is kept for one variable."""

    @abc.abstractmethod
    def _step(self, variable: Variable, slots: list[Tensor], numbers: list[Tensor], gradient: Operand) -> None: ...


class SGD(_Optimizer):
    """Gradient descent on variables, which may be nested in lists, tuples and dicts.

    Until it has had a momentum, a sparse gradient costs only its rows.
    """

    __slots__ = ()
    momentum = _Setting[float]()
    nesterov = _Setting[bool]()

    def __init__(
        self, variables: Any, learning_rate: float = 0.01, *, momentum: float = 0.0, nesterov: bool = False
    ) -> None:
        super().__init__(variables, learning_rate=learning_rate, momentum=momentum, nesterov=nesterov)

    def _make_slots(self, variable: Variable, settings: Mapping[str, Any]) -> dict[str, Variable]:
        return {"momentum": _zeros_beside(variable, variable.dtype)} if settings["momentum"] else {}

    def _step(self, variable: Variable, slots: list[Tensor], numbers: list[Tensor], gradient: Operand) -> None:
        rate, momentum = numbers
        if slots:
            raw_ops.ResourceApplyMomentum(
                variable.handle, slots[0], rate, gradient, momentum, use_nesterov=self.nesterov
            )
        elif isinstance(gradient, IndexedSlices):
            scaled = raw_ops.Mul(gradient.values, rate, device=variable.device)
            raw_ops.ResourceScatterSub(variable.handle, gradient.indices, scaled)
        else:
            raw_ops.ResourceApplyGradientDescent(variable.handle, rate, gradient)


class Adam(_Optimizer):
    """Adam on variables, which may be nested in lists, tuples and dicts. `weight_decay` is decoupled, as in AdamW.

    A sparse gradient gives the same result as its dense form. With `lazy` it costs only its rows, because
    the other rows and their moments are left as they are.
    """

    __slots__ = ()
    beta1 = _Setting[float]()
    beta2 = _Setting[float]()
    epsilon = _Setting[float]()
    weight_decay = _Setting[float]()
    lazy = _Setting[bool]()

    def __init__(
        self,
        variables: Any,
        learning_rate: float = 0.001,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            variables,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            lazy=lazy,
        )

    def _place(self, variable: Variable) -> _Place:
        return variable._handle.backend, dtypes.float64

    def _make_slots(self, variable: Variable, settings: Mapping[str, Any]) -> dict[str, Variable]:
        # The square of a small gradient is zero in 16 bits.
        dtype = dtypes.float32 if variable.dtype.itemsize < 4 else variable.dtype
        step = Variable(0, device=variable.device)
        return {"m": _zeros_beside(variable, dtype), "v": _zeros_beside(variable, dtype), "step": step}

    def _step(self, variable: Variable, slots: list[Tensor], numbers: list[Tensor], gradient: Operand) -> None:
        if isinstance(gradient, IndexedSlices) and self.lazy:
            raw_ops._ApplyAdamToRows(variable.handle, *slots, numbers, gradient.values, gradient.indices)
        else:
            raw_ops._ApplyAdam(variable.handle, *slots, numbers, gradient)


def _joined(owner: Stateful, slot: Any) -> Any:
    """One kind of state as one variable, so that a checkpoint of it fits any sharding."""
    if not isinstance(slot, list):
        return slot
    handles = composite.parts([each._handle for each in slot])
    return owner._like(composite.unflatten(composite.layout_of(owner._handle), iter(handles)))


def _for_every_part(parts: Variable | list[Variable], gradient: Any) -> Any:
    """Parts that a gradient misses still take the step, or the result would depend on the sharding."""
    if not isinstance(parts, list) or all(each is None for each in gradient):
        return gradient
    return [_no_rows(part) if each is None else each for part, each in zip(parts, gradient, strict=True)]


def _no_rows(shard: Variable) -> IndexedSlices:
    values, indices = np.empty((0, *shard.shape[1:]), shard.dtype), np.empty(0, np.int64)
    return IndexedSlices(from_host(values, shard.device), from_host(indices, shard.device), shard.shape)


def _trainable(variable: Any) -> Stateful:
    if not isinstance(variable, Stateful):
        raise InvalidArgumentError(
            f"an optimizer takes variables, alone or in lists, tuples and dicts, not a {type(variable).__name__}"
        )
    if variable.dtype not in dtypes.FLOAT:
        raise InvalidArgumentError(f"an optimizer takes floating-point variables, not one of {variable._spec}")
    return variable


def _fitting(gradient: Any, variable: Variable) -> Operand | None:
    if gradient is None:
        return None
    operand = gradient if isinstance(gradient, Operand) else Tensor(literal(gradient, variable.dtype))
    what = f"the gradient of {variable.name or 'a variable'}"
    if isinstance(operand, Tensor):
        return Tensor(fitting(operand, variable._spec, what))
    check_fits(operand, variable._spec, what)
    return operand


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: bool(value) if name in _SWITCHES else _number(name, value) for name, value in settings.items()}


def _number(name: str, value: Any) -> float:
    below = 1 if name in _FRACTIONS else math.inf
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = f" and below {below}" if below < math.inf else ""
        raise InvalidArgumentError(f"{name} must be a number, at least 0{limit}, not {value!r:.80}")
    return float(value)


def _zeros_beside(variable: Variable, dtype: DType) -> Variable:
    return Variable(lambda: raw_ops.ZerosLike(variable), dtype=dtype, device=variable.device)


def _as_dicts(nest: Any) -> Any:
    if isinstance(nest, Operand):
        return nest
    nest = nests.fields(nest) or nest
    items = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return {str(key): _as_dicts(item) for key, item in items}
