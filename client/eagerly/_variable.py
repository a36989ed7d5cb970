"""Variables: mutable tensors that stay on their device."""

import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from eagerly import _indexing
from eagerly._indexed_slices import IndexedSlices
from eagerly._math.creation import asarray
from eagerly._operands import Promotion, assignable, fitted, require_storable, storable, value_of
from eagerly._runtime import composite, dispatch, nests
from eagerly._runtime.backend import Device, Value
from eagerly._runtime.devices import DeviceLike, as_device
from eagerly._runtime.devices import device as device_scope
from eagerly._runtime.literals import literal
from eagerly._runtime.scope import SCOPE, scoped
from eagerly._tensor import IN_PLACE, Operand, Tensor, View, Writable, Write, raw_ops
from eagerly._views import Family, Fixed, Index, Path, Step, Transpose, beside
from eagerly_core import dtypes
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from eagerly_core.library.indexing.advanced_indexing import TENSOR, format_key
from eagerly_core.library.state import variable_ops
from eagerly_core.ops.gradient_tools import broadcast_like
from eagerly_core.ops.registry import Op
from eagerly_core.specs import Spec, compatible


class Stateful(Operand):
    """Any kind of variable. Its handle is a composite if its value is kept on several devices."""

    __slots__ = ()
    _handle: Value
    shared_name: str | None

    @property
    def sharding(self) -> composite.Sharding | None:
        return composite.sharding_of(self._handle)

    def _like(self, handle: Value) -> "Stateful":
        """The variable behind another handle that was put together as this one's is."""
        return Variable._of(handle)


class Variable(Stateful, Writable):
    """A mutable tensor, usable wherever a tensor is. Its dtype, shape and device never change.

    Each read and update is atomic, and runs on the variable's device whatever the scope says. `value` may be
    a function of no arguments, which is called in that device's scope. With `shared_name` the storage belongs
    to the worker until `destroy()`, and if it already holds a value, that one stays; such a call waits.

    The device is `device`, else the scope's, else that of the tensor given, else the client's own. If the shared
    variable already exists, a `value` that is a function is not called, and any other must have its dtype and shape.
    An update with a wrong dtype, shape or index raises InvalidArgumentError and leaves the value as it was.
    """

    __slots__ = ("__weakref__", "_handle", "name", "shared_name")
    _handle: Value
    name: str | None
    shared_name: str | None

    def __init__(
        self,
        value: Any,
        name: str | None = None,
        shared_name: str | None = None,
        *,
        dtype: Any = None,
        device: DeviceLike | None = None,
    ) -> None:
        _refuse_while_tracing()
        if shared_name is not None:
            _check_shared_name(shared_name)
        target = None if device is None else as_device(device)
        with scoped(recorders=()):
            if callable(value):
                target = dispatch.place((), target, SCOPE.get()).device
                if shared_name and _answers(target) and (found := _find(shared_name, target)):
                    self._attach(found, name, shared_name, target)
                    return
                with device_scope(target):
                    value = value()
            initial = _initial(value, dtype, target)
            self._attach(initial.spec, name, shared_name, initial.backend.device)
            self._update(variable_ops.initialize_variable if shared_name else variable_ops.assign_variable, initial)
            if shared_name and _answers(self.device):
                # Whoever is told of the variable after this call must find it.
                raw_ops.VarIsInitializedOp(self.handle).item()

    def _attach(self, spec: Spec, name: str | None, shared_name: str | None, device: Device) -> None:
        self.name, self.shared_name = name or shared_name, shared_name
        self._handle = raw_ops.VarHandleOp(
            dtype=spec.dtype, shape=spec.shape, shared_name=shared_name or "", debug_name=name or "", device=device
        )._value

    @classmethod
    def _of(cls, handle: Value, name: str | None = None) -> Self:
        """The variable behind a handle whose spec says what it holds."""
        variable = cls.__new__(cls)
        variable._handle, variable.name, variable.shared_name = handle, name, None
        return variable

    @classmethod
    def open(cls, shared_name: str, *, device: DeviceLike | None = None) -> Self:
        """The variable that any client made under this name, on `device` or the scope's. It waits for the answer."""
        _refuse_while_tracing()
        _check_shared_name(shared_name)
        target = dispatch.place((), None if device is None else as_device(device), SCOPE.get()).device
        found = _find(shared_name, target)
        if found is None:
            raise NotFoundError(f"{target} has no variable with the shared name {shared_name!r}")
        variable = cls.__new__(cls)
        variable._attach(found, None, shared_name, target)
        return variable

    @property
    def _value(self) -> Value:  # type: ignore[override]
        return dispatch.execute(variable_ops.read_variable, (self._handle,), (("dtype", self._spec.dtype),))[0]

    @property
    def _spec(self) -> Spec:
        return self._handle.spec.held  # type: ignore[return-value]

    @property
    def device(self) -> Device:
        return self._handle.backend.device

    @property
    def handle(self) -> Tensor:
        """The resource, for `raw_ops`."""
        return Tensor(self._handle)

    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)(self, self.name, device=self.device)

    def __repr__(self) -> str:
        named = f"name={self.name!r}, " if self.name else ""
        return f"Variable({named}{self._described()})"

    def _repr_html_(self) -> str:
        return self._html(f"Variable {self.name}" if self.name else "Variable")

    def read(self) -> Tensor:
        """The value as of now. Later updates do not change it."""
        return Tensor(self._value)

    def assign(self, value: Any) -> Self:
        return self._update(variable_ops.assign_variable, self._operand(value))

    def assign_add(self, delta: Any) -> Self:
        if isinstance(delta, IndexedSlices):
            return self._apply_slices(raw_ops.ResourceScatterAdd, delta)
        return self._update(variable_ops.assign_add_variable, self._operand(delta))

    def assign_sub(self, delta: Any) -> Self:
        if isinstance(delta, IndexedSlices):
            return self._apply_slices(raw_ops.ResourceScatterSub, delta)
        return self._update(variable_ops.assign_sub_variable, self._operand(delta))

    def gather(self, indices: Any) -> Tensor:
        """The rows that `indices` name. The gradient is an `IndexedSlices`."""
        rows: Tensor = raw_ops.ResourceGather(self.handle, _indices(indices), dtype=self.dtype)
        return rows

    def scatter_add(self, indices: Any, updates: Any) -> Self:
        """Adds a row of `updates` to each row that `indices` names, as often as it is named."""
        raw_ops.ResourceScatterAdd(self.handle, _indices(indices), Tensor(self._operand(updates)))
        return self

    def __getitem__(self, key: Any, /) -> Tensor:
        rows = Tensor(value_of(key)) if isinstance(key, np.ndarray) or (isinstance(key, list) and key) else key
        length = (self.shape and self.shape[0]) or 0
        is_row = type(key) is int and -length <= key < length
        if is_row or (isinstance(rows, Operand) and rows.dtype in dtypes.INTEGER):
            return self._indexed(self.gather(rows)._value, key)
        with device_scope(self.device):
            return super().__getitem__(key)

    @property
    def _writes_to_variable(self) -> bool:
        return True

    def _view(self, part: Value, step: Step) -> Tensor:
        family = Family(None, self.shape)
        family.variable = weakref.ref(self)
        return View(part, family, Path(step, family.variable, None))

    def _write(self, write: Write, steps: Sequence[Step] = ()) -> None:
        """Applies a write, as one op, to the part that `steps` lead to."""
        indices: list[Value] = []
        path = tuple(_encoded_step(step, indices) for step in steps)
        key = _encoded_key(write.key, indices)
        with beside(self._handle):
            if write.operator is None:
                operand = _indexing.without_leading_ones(storable(write.operand, self.dtype))
            else:
                like = Fixed(Value(self._spec, self._handle.backend, None))
                promotion = Promotion((like, write.operand), inexact=write.operator == "truediv")
                require_storable(promotion.dtype, self.dtype)
                operand = assignable(write.operand, promotion.exact_dtype())
        attrs = (("key", key), ("path", path), ("combine", IN_PLACE.get(write.operator or "", "")))
        dispatch.execute(variable_ops.resource_index_update, (self._handle, operand, *indices), attrs)

    def __iadd__(self, delta: Any, /) -> Any:
        return self.assign_add(self._broadcast(delta))

    def __isub__(self, delta: Any, /) -> Any:
        return self.assign_sub(self._broadcast(delta))

    def _broadcast(self, delta: Any) -> Operand:
        if isinstance(delta, IndexedSlices):
            return delta
        with device_scope(self.device):
            stretched: Operand = broadcast_like(raw_ops, Tensor(assignable(delta, self.dtype)), self)
        return stretched

    def destroy(self) -> None:
        """Frees the value now, for every client that shares it. Using the variable afterwards is an error."""
        raw_ops.DestroyResourceOp(self.handle)

    def _operand(self, value: Any) -> Value:
        return fitted(value_of(value, self._spec.dtype), self._spec.dtype)

    def _update(self, op: Op, value: Value) -> Self:
        dispatch.execute(op, (self._handle, value))
        return self

    def _apply_slices(self, scatter: Any, slices: IndexedSlices) -> Self:
        slices = slices._with(Tensor(self._operand(slices.values)))
        check_fits(slices, self._spec, "the update")
        scatter(self.handle, slices.indices, slices.values)
        return self


def _encoded_key(key: Any, indices: list[Value]) -> str:
    """A key as an op's attr. Its ints and arrays are added to `indices`, so that one op serves all positions."""
    items, found = _indexing.parse_key(key)
    indices += found or [literal(item) for item in items if type(item) is int]
    return format_key([TENSOR if type(item) is int else item for item in items])


def _encoded_step(step: Step, indices: list[Value]) -> str:
    if isinstance(step, Index):
        return f"index {_encoded_key(step.key, indices)}"
    if isinstance(step, Transpose):
        return f"transpose {' '.join(map(str, step.axes))}"
    if step.shape is None or step.shape.count(None) > 1:
        raise InvalidArgumentError("a variable cannot be written through a reshape whose sizes are not known")
    return f"reshape {' '.join(str(-1 if size is None else size) for size in step.shape)}"


def separated(nest: Any) -> Any:
    """The nest with a list of its parts in place of each variable whose parts are used one by one."""

    def parts(leaf: Any) -> Any:
        if isinstance(leaf, Stateful) and getattr(leaf._handle.backend, "is_separate", False):
            return list(map(Variable._of, composite.direct_parts(leaf._handle)))
        return leaf

    return nests.map_leaves(parts, nest)


def check_fits(operand: Operand, expected: Spec, what: str) -> None:
    found = operand._spec
    if found.dtype != expected.dtype or not compatible(found.shape, expected.shape):
        raise InvalidArgumentError(f"{what} is {found}, but must be {expected}")


def fitting(operand: Operand, expected: Spec, what: str) -> Value:
    """The operand's value, which must fit `expected`. A weak one takes that dtype."""
    value = fitted(operand._value, expected.dtype)
    check_fits(Tensor(value), expected, what)
    return value


def _refuse_while_tracing() -> None:
    if SCOPE.get().tracer is not None:
        raise FailedPreconditionError(
            "a variable cannot be made inside eg.function, whose body runs only while it is traced; "
            "make it outside, and let the function use it or take it as an argument"
        )


def _check_shared_name(shared_name: Any) -> None:
    if not isinstance(shared_name, str) or not shared_name:
        raise InvalidArgumentError(f"a shared name is a string that is not empty, not {shared_name!r:.80}")


def _answers(device: Device) -> bool:
    """Whether a result there can be fetched. A custom device may refuse."""
    return not device._backend.is_composite


def _find(shared_name: str, device: Device) -> Spec | None:
    description = raw_ops._DescribeVariable(shared_name=shared_name, device=device).numpy().tolist()
    return Spec(dtypes.from_number(description[0]), tuple(description[1:])) if description else None


def _initial(value: Any, dtype: Any, device: Device | None) -> Value:
    """A variable's first value, on the device where the variable belongs."""
    if isinstance(value, Operand):
        value = Tensor(value._value)
        device = dispatch.place((value._value,), device, SCOPE.get()).device
    return asarray(value, dtype=dtype, device=device)._value


def _indices(indices: Any) -> Tensor:
    """An empty list has no dtype of its own."""
    return Tensor(value_of(indices, dtypes.int64 if isinstance(indices, list | tuple) and not indices else None))
