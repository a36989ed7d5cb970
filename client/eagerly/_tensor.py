"""Tensors: handles to values on any device, and their operators."""

import asyncio
import datetime
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import index as as_index
from typing import Any, NamedTuple, NoReturn

import numpy as np

from eagerly._html import html_table, split_picture
from eagerly._indexing import get_item, set_item
from eagerly._operands import (
    HasValue,
    Promotion,
    assignable,
    blamed_on,
    cast_value,
    is_bool,
    is_time,
    promoted,
    real_dtype,
    require_storable,
    time_arithmetic,
    value_of,
)
from eagerly._products import matrix_product
from eagerly._readable import Readable
from eagerly._runtime import dispatch
from eagerly._runtime.backend import Value
from eagerly._runtime.composite import Sharding, sharding_of
from eagerly._runtime.devices import DeviceLike, as_device
from eagerly._runtime.dispatch import execute
from eagerly._runtime.literals import literal
from eagerly._runtime.local import LITERALS
from eagerly._runtime.scope import SCOPE
from eagerly._views import (
    CHANGING,
    Family,
    Index,
    Path,
    Reshape,
    Step,
    Transpose,
    index_step,
    paths_to,
    replace,
    stays_a_view,
)
from eagerly_core import built_in, dtypes  # noqa: F401
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.library.control.identity import identity
from eagerly_core.library.elementwise import times
from eagerly_core.library.linalg.matmul import matmul
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.builder import OpBuilder
from eagerly_core.ops.registry import Op, lookup
from eagerly_core.specs import Spec, compatible, format_shape, spec_of

# The dtypes whose range is wide enough to take any everyday Python number.
_ROOMY = dtypes.INEXACT - {dtypes.float16}
_HOST_DATA = (int, float, complex, np.ndarray, np.generic, list, tuple, str, bytes, datetime.date, datetime.timedelta)

Binary = Callable[[Any, Any], "Tensor"]


def binary_function(name: str, op_name: str, *, reflected: bool = False, operator: bool = False) -> Binary:
    """An elementwise op as a function of two operands. An operator declines what it does not know."""
    op = lookup(op_name)
    allowed = op.signature.attrs.get("T")
    inexact = allowed is not None and dtypes.INTEGER.isdisjoint(allowed.allowed or dtypes.INTEGER)
    compares = op.signature.outputs[0].dtype == dtypes.bool_
    # Rounding an integer factor to float32 costs no more than rounding the result does.
    scales = name in ("multiply", "divide")
    takes_ints = _ROOMY if inexact else _ROOMY | dtypes.INTEGER
    takes_alike = _ROOMY if inexact else dtypes.FAMILIES["data"] - dtypes.TIME

    def function(x1: Any, x2: Any, /) -> "Tensor":
        try:
            # The common cases need no promotion, and reach dispatch with no call in between.
            if isinstance(x1, HasValue):
                x, kind = x1._value, type(x2)
                dtype = x.spec.dtype
                if (kind is float and dtype in _ROOMY) or (kind is int and dtype in takes_ints):
                    y = literal(x2, dtype)
                    return Tensor(execute(op, (y, x) if reflected else (x, y), (), None, not x.weak)[0])
                if isinstance(x2, HasValue):
                    y = x2._value
                    if y.spec.dtype is dtype and dtype in takes_alike:
                        return Tensor(execute(op, (y, x) if reflected else (x, y), (), None, not (x.weak or y.weak))[0])
                    x2 = Tensor(y)
                elif operator and not isinstance(x2, _HOST_DATA):
                    return NotImplemented  # type: ignore[no-any-return]
                # A variable is read only once.
                x1 = Tensor(x)
            operands = (x2, x1) if reflected else (x1, x2)
            if op_name in times.ARITHMETIC and (is_time(x1) or is_time(x2)):
                return Tensor(time_arithmetic(op_name, operands))
            promotion = Promotion(operands, inexact)
            dtype = promotion.dtype
            wide = dtype if scales and dtype == dtypes.float32 else promotion.exact_dtype(weak_too=True)
            (result,) = execute(op, promotion.values(wide))
            return Tensor(result if compares else cast_value(result, dtype))
        except InvalidArgumentError as error:
            if compares and (known := _compared_out_of_range(op, (x2, x1) if reflected else (x1, x2))) is not None:
                return known
            if operator and name in ("add", "multiply") and is_bool(x1) and is_bool(x2):  # NumPy code does so to masks.
                return x1 | x2 if name == "add" else x1 & x2  # type: ignore[no-any-return]
            raise blamed_on(name, error) from error.__cause__

    function.__name__ = function.__qualname__ = name
    return function


def _compared_out_of_range(op: Op, operands: tuple[Any, Any]) -> "Tensor | None":
    """An integer tensor against a Python int that its dtype cannot hold. Every element compares as zero does."""
    x, number = operands if isinstance(operands[0], HasValue) else operands[::-1]
    if type(number) is not int or not isinstance(x, HasValue) or x._spec.dtype not in dtypes.INTEGER:
        return None
    limits = np.iinfo(x._spec.dtype)
    if limits.min <= number <= limits.max or "T" not in op.signature.attrs:
        return None
    holds = op.kernel(*[np.int8(0 if each is x else 1 if number > 0 else -1) for each in operands])
    return Tensor(execute(lookup("Equal" if holds else "NotEqual"), (x._value,) * 2)[0])


def unary_function(name: str, op_name: str) -> Callable[[Any], "Tensor"]:
    op = lookup(op_name)

    def function(x: Any, /) -> "Tensor":
        try:
            return Tensor(execute(op, (x._value if type(x) is Tensor else value_of(x),))[0])
        except InvalidArgumentError as error:
            raise blamed_on(name, error) from error.__cause__

    function.__name__ = function.__qualname__ = name
    return function


def _operator(name: str, op_name: str) -> Binary:
    return binary_function(name, op_name, operator=True)


def _operators(name: str, op_name: str) -> tuple[Binary, Binary]:
    return _operator(name, op_name), binary_function(name, op_name, reflected=True, operator=True)


def matrix_multiply(x1: Any, x2: Any, /) -> "Tensor":
    try:
        if isinstance(x1, HasValue) and isinstance(x2, HasValue):
            a, b = x1._value, x2._value
            left, right = a.spec, b.spec
            if left.dtype is right.dtype is not dtypes.bool_ and len(left.shape or ()) == 2 == len(right.shape or ()):
                return Tensor(execute(matmul, (a, b))[0])
            x1, x2 = Tensor(a), Tensor(b)
        product = matrix_product(*promoted((x1, x2)))
        return Scalar(product) if product.spec.shape == () else Tensor(product)
    except InvalidArgumentError as error:
        raise blamed_on("matmul", error) from error.__cause__


_real_abs = unary_function("abs", "Abs")


class Operand(Readable):
    """What tensors and variables have in common: indexing and operators. `_numpy` adds NumPy's methods."""

    __slots__ = ()

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> "Tensor":
        """The same value on another device. Between workers it travels directly, and the call does not wait."""
        if stream is not None:
            raise InvalidArgumentError("to_device: devices have no streams")
        return Tensor(dispatch.move(self._value, as_device(device)))

    def __len__(self) -> int:
        """The size of the first axis. Unlike `shape`, it waits for a size that is not yet known."""
        if self.shape == ():
            raise TypeError("a scalar has no length")
        length = None if self.shape is None else self.shape[0]
        return int(raw_ops.Shape(self, out_type=dtypes.int64)[0]) if length is None else length

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __getitem__(self, key: Any, /) -> "Tensor":
        return self._indexed(get_item(self._value, key), key)

    def _element(self, position: tuple[Any, ...]) -> "Tensor":
        index = tuple(map(as_index, position))
        if len(index) == 1 != self.ndim:
            flat: Tensor = raw_ops.Reshape(self, (-1,))
            return flat[index]
        if len(index) != self.ndim and index:
            raise InvalidArgumentError(f"item() takes one flat position or an index for each axis of {self._spec}")
        return self[index]

    def _indexed(self, part: Value, key: Any) -> "Tensor":
        """The result of `self[key]`, whose value is `part`."""
        step = index_step(key, part)
        if step is not None:
            return self._view(part, step)
        return Picked(part, self, key) if self._writes_to_variable else Element(part)

    @property
    def _writes_to_variable(self) -> bool:
        return False

    @property
    def _is_contiguous(self) -> bool:
        return True

    def _view(self, part: Value, step: Step) -> "Tensor":
        """The tensor that `step` leads to from this one, and whose value is `part`."""
        return Tensor(part)

    def _transposed(self, axes: tuple[int, ...]) -> "Tensor":
        step = Transpose(axes)
        return self._view(step.read(self._value), step)

    def _reshaped(self, op: Op, inputs: Sequence[Value] = (), attrs: Attrs = ()) -> "Tensor":
        (part,) = execute(op, (self._value, *inputs), attrs)
        return self._view(part, Reshape(op, inputs, attrs, part.spec.shape))

    @property
    def sharding(self) -> Sharding | None:
        """How it is split over a mesh, or None if it is not on one."""
        return sharding_of(self._value)

    def _described(self) -> str:
        text = f"shape={format_shape(self.shape)}, dtype={dtypes.name(self.dtype)}, device={str(self.device)!r}"
        return text if (sharding := self.sharding) is None else f"{text}, {sharding.summary()}"

    def _html(self, title: str, content: str = "") -> str:
        row = {"Shape": format_shape(self.shape), "Dtype": dtypes.name(self.dtype), "Device": self.device}
        if (sharding := self.sharding) is None:
            return html_table(title, list(row), [list(row.values())], content)
        table = html_table(title, [*row, "Split"], [[*row.values(), sharding.summary()]], content)
        return table if sharding.bounds is None else table + split_picture(sharding.bounds, sharding.axis == 0)

    @property
    def T(self) -> "Tensor":
        """As in NumPy, it reverses all the axes."""
        return self._transposed(tuple(range(2 if self.ndim is None else self.ndim))[::-1])

    @property
    def mT(self) -> "Tensor":
        rank = self.ndim
        if rank is None or rank < 2:
            raise InvalidArgumentError(f"matrix_transpose: needs at least two axes, not {self._spec}")
        return self._transposed((*range(rank - 2), rank - 1, rank - 2))

    __add__, __radd__ = _operators("add", "AddV2")
    __sub__, __rsub__ = _operators("subtract", "Sub")
    __mul__, __rmul__ = _operators("multiply", "Mul")
    __truediv__, __rtruediv__ = _operators("divide", "RealDiv")
    __floordiv__, __rfloordiv__ = _operators("floor_divide", "FloorDiv")
    __mod__, __rmod__ = _operators("remainder", "FloorMod")
    _power, __rpow__ = _operators("pow", "Pow")
    __and__, __rand__ = _operators("bitwise_and", "BitwiseAnd")
    __or__, __ror__ = _operators("bitwise_or", "BitwiseOr")
    __xor__, __rxor__ = _operators("bitwise_xor", "BitwiseXor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift", "LeftShift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift", "RightShift")
    __lt__ = _operator("less", "Less")
    __le__ = _operator("less_equal", "LessEqual")
    __gt__ = _operator("greater", "Greater")
    __ge__ = _operator("greater_equal", "GreaterEqual")
    __eq__ = _operator("equal", "Equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal", "NotEqual")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__ = unary_function("negative", "Neg")
    __invert__ = unary_function("bitwise_invert", "Invert")
    __matmul__ = matrix_multiply
    _square = unary_function("pow", "Square")

    def __rmatmul__(self, other: Any, /) -> "Tensor":
        return matrix_multiply(other, self)

    def __pow__(self, other: Any, /) -> "Tensor":
        return self._square() if type(other) is int and other == 2 and self.dtype in dtypes.REAL else self._power(other)

    def __pos__(self) -> "Tensor":
        if self.dtype not in dtypes.NUMERIC:
            raise InvalidArgumentError(f"positive: needs numbers, not {self._spec}")
        return unchanged(self)

    def __abs__(self) -> "Tensor":
        if self.dtype not in dtypes.COMPLEX:
            return _real_abs(self)
        magnitude: Tensor = raw_ops.ComplexAbs(self, Tout=real_dtype(self.dtype))
        return magnitude


# Each in-place operator, and the op by which a variable applies it.
IN_PLACE = {
    "add": "AddV2", "sub": "Sub", "mul": "Mul", "truediv": "RealDiv", "floordiv": "FloorDiv", "mod": "FloorMod",
    "pow": "Pow", "matmul": "MatMul", "and": "BitwiseAnd", "or": "BitwiseOr", "xor": "BitwiseXor",
    "lshift": "LeftShift", "rshift": "RightShift",
}  # fmt: skip


class Write(NamedTuple):
    """`x[key] = operand` or, with an operator such as "add", `x[key] += operand`."""

    key: Any
    operator: str | None
    operand: Any

    def apply(self, x: Value) -> Value:
        """The value that `x` has afterwards."""
        if self.operator is None:
            return set_item(x, self.key, self.operand)
        if self.key is not ...:
            return set_item(x, self.key, Tensor(self._replace(key=...).apply(get_item(x, self.key))))
        # A weak tensor keeps its dtype too, and so must not be narrowed on the way.
        operand = Tensor(assignable(self.operand, x.spec.dtype)) if x.weak else self.operand
        result: Value = getattr(Tensor(x), f"__{self.operator}__")(operand)._value
        if x.spec != result.spec:
            require_storable(result.spec.dtype, x.spec.dtype)
            if not compatible(x.spec.shape, result.spec.shape):
                raise InvalidArgumentError(f"an in-place operator cannot turn {x.spec} into {result.spec}")
        return cast_value(result, x.spec.dtype)


class Writable(Operand):
    """What takes item assignments and in-place operators."""

    __slots__ = ()

    def _write(self, write: Write) -> None:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any, /) -> None:
        # Python runs `x[key] += y` as `part = x[key]; part += y; x[key] = part`.
        if isinstance(value, View) and value._is_part_of(self, key):
            return
        if isinstance(value, View) and value._is_row_of(self) and isinstance(key, int | np.integer):
            return value._copy_to_row(self, key)
        pending = value._pending_for(self, key) if isinstance(value, Picked) else None
        self._write(pending or Write(key, None, _snapshot(value)))


def _snapshot(operand: Any) -> Any:
    return Tensor(operand._value) if isinstance(operand, HasValue) else operand


def _in_place(operator: str) -> Callable[[Writable, Any], Any]:
    def method(self: Writable, other: Any, /) -> Any:
        if not isinstance(other, HasValue) and not isinstance(other, _HOST_DATA):
            # NotImplemented would make Python point the name at a new object, and leave this one as it was.
            other = dtypes.to_array(other) if hasattr(other, "__array__") else _refuse(operator, other)
        self._write(Write(..., operator, _snapshot(other)))
        return self

    return method


def _refuse(operator: str, other: Any) -> NoReturn:
    raise TypeError(f"unsupported operand type for in-place {operator}: {type(other).__name__}")


for _name in IN_PLACE:
    setattr(Writable, f"__i{_name}__", _in_place(_name))


class Tensor(Writable):
    """A handle to a value. Make one with `eg.asarray` or any other function of `eg`."""

    __slots__ = ("__weakref__", "_value", "_views")

    def __init__(self, value: Value) -> None:
        self._value = value
        self._views: weakref.ref[Family] | None = None

    def _view(self, part: Value, step: Step) -> "Tensor":
        with CHANGING:
            family = None if self._views is None else self._views()
            if family is None:
                family = Family(self, self._value.spec.shape)
                self._views = weakref.ref(family)
            else:
                family.keep(None, self._value)
        return View(part, family, Path(step, family.base, None))

    def _write(self, write: Write) -> None:
        replace(self, write.apply, partly=write.key is not ...)

    def _assign(self, value: Value) -> None:
        self._value = value
        if self._views is not None and (family := self._views()) is not None:
            family._assign(value)

    @property
    def _storage(self) -> object:
        """Equal for tensors that a write to one may change."""
        return (self._views and self._views()) or id(self)

    def __hash__(self) -> int:
        """A scalar is a key as its number is, and so waits for it. Any other tensor is a key by its identity."""
        # An event loop keeps what it awaits in dicts, and must not be blocked.
        is_number = self._is_readable_scalar and (isinstance(self, Element) or asyncio._get_running_loop() is None)
        return hash(self.item()) if is_number else id(self)

    @property
    def _is_readable_scalar(self) -> bool:
        value = self._value
        has_elements = value.spec.dtype is not dtypes.resource and not value.backend.symbolic
        return value.spec.shape == () and has_elements and value.backend.has_one_value

    def __copy__(self) -> "Tensor":
        return unchanged(self)

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return unchanged(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tensor is a handle and cannot be pickled; take its numpy(), or use eg.checkpoint")

    def _at_hand(self) -> Array | None:
        content = None if self.dtype is dtypes.resource else self._value.backend.peek(self._value)
        return None if content is None else dtypes.for_users(content)

    def __str__(self) -> str:
        """A scalar's value, for which it waits: tables and logs write `str` of what they are given."""
        return str(self.numpy()[()]) if self._is_readable_scalar else repr(self)

    def _repr_html_(self) -> str:
        content = self._at_hand()
        return self._html("Tensor", "" if content is None else np.array2string(content, separator=", "))

    def __repr__(self) -> str:
        content = self._at_hand()
        shown = "" if content is None else np.array2string(content, separator=", ", prefix="Tensor(") + ", "
        return f"Tensor({shown}{self._described()})"


class View(Tensor):
    """A tensor that shares its elements with another, as NumPy's slices, reshapes and transposes do.

    One that was taken from a variable holds the elements as they were then. A write changes both.
    """

    __slots__ = ("_family", "_held", "_path", "_seen", "_written_at")

    def __init__(self, value: Value, family: Family, path: Path) -> None:
        self._held, self._family, self._path = value, family, path
        self._seen = family.last_write
        self._written_at = -1

    @property
    def _value(self) -> Value:  # type: ignore[override]
        family = self._family
        if self._seen is not (last_write := family.last_write):
            self._held, self._seen = family.read(self._path, self._held), last_write
        return self._held

    @property
    def _spec(self) -> Spec:
        return self._held.spec

    @property
    def _storage(self) -> object:
        return self._family

    @property
    def _writes_to_variable(self) -> bool:
        return self._family.variable() is not None

    @property
    def _is_contiguous(self) -> bool:
        return stays_a_view(self._family.shape, self._path, contiguous=True)

    def _view(self, part: Value, step: Step) -> Tensor:
        family, path = self._family, Path(step, weakref.ref(self), self._path)
        if type(step) is Reshape and not stays_a_view(family.shape, path):
            return Tensor(part)
        family.keep(self._path, self._held)
        return View(part, family, path)

    def _write(self, write: Write) -> None:
        self._family.write(self, write.apply)
        if (variable := self._family.variable()) is not None:
            variable._write(write, [each.step for each in paths_to(self._path)])
            self._written_at = dispatch.writes.count

    def _is_row_of(self, whole: Operand) -> bool:
        step = self._path.step
        return self._path.source() is whole and type(step) is Index and isinstance(step.given, int | np.integer)

    def _copy_to_row(self, whole: Writable, row: Any) -> None:
        """`whole[row] = self`. Two of these swap rows, as `x[i], x[j] = x[j], x[i]` means to, and shuffles rely on."""
        family, own = self._family, self._path.step.given  # type: ignore[union-attr]
        after, seen, *rows = family.copied or (None, None)
        is_swap = rows == [own, row] and after is family.last_write and seen is self._seen
        value = self._held if is_swap else self._value
        before = family.last_write
        whole._write(Write(row, None, Tensor(value)))
        family.copied = None if is_swap else (family.last_write, before, row, own)

    def _is_part_of(self, whole: Operand, key: Any) -> bool:
        """Whether `whole[key]` already is this view, so that assigning it there has nothing to do."""
        step = self._path.step
        if self._path.source() is not whole or type(step) is not Index or step.given is not key:
            return False
        return not self._writes_to_variable or self._written_at == dispatch.writes.count


class ReadOnly(Tensor):
    """A copy, in a place where NumPy gives a view. A write to it would be lost, and so is refused."""

    __slots__ = ()

    def _view(self, part: Value, step: Step) -> Tensor:
        return ReadOnly(part)

    def _write(self, write: Write) -> None:
        raise InvalidArgumentError("this tensor is read-only; write to its source by index, or to a copy of it")


class Scalar(Tensor):
    """What stands for one of NumPy's scalars. Those never change, so `t += dt` leaves earlier values of `t` alone.

    Arithmetic on it gives another. With axes, it is like any tensor.
    """

    __slots__ = ()


def as_scalar(result: Any) -> Any:
    return Scalar(result._value) if type(result) is Tensor and result.shape == () else result


def _giving_scalars(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: as_scalar(operator(*operands))


def _rebinding(operator: str) -> Callable[[Scalar, Any], Any]:
    in_place = _in_place(operator)

    def method(self: Scalar, other: Any, /) -> Any:
        if self.shape != () or isinstance(self, Picked):
            return in_place(self, other)
        if self._value.weak and getattr(other, "shape", None) == ():
            return in_place(Scalar(self._value), other)  # It keeps its digits, as `x[i] += y` must.
        return NotImplemented  # Python then applies the plain operator.

    return method


for _name in IN_PLACE:
    setattr(Scalar, f"__i{_name}__", _rebinding(_name))
for _name in (*IN_PLACE, *(f"r{each}" for each in IN_PLACE), "neg", "pos", "abs"):
    setattr(Scalar, f"__{_name}__", _giving_scalars(getattr(Tensor, f"__{_name}__")))


class Element(Scalar):
    """What indexing gives where NumPy gives a scalar or a copy."""

    __slots__ = ()


class Picked(Element):
    """A copy of some of a variable's elements. It remembers an in-place operator, so that `v[key] += x` is one op."""

    __slots__ = ("_key", "_pending", "_picked_at", "_source")

    def __init__(self, value: Value, source: Operand, key: Any) -> None:
        super().__init__(value)
        self._source, self._key, self._picked_at = weakref.ref(source), key, dispatch.writes.count
        self._pending: Write | None = None

    def _write(self, write: Write) -> None:
        picked_at = self._picked_at
        super()._write(write)
        if write.operator is not None and self._pending is None:
            self._pending, self._picked_at = write._replace(key=self._key), picked_at

    def _assign(self, value: Value) -> None:
        super()._assign(value)
        self._picked_at = -1

    def _pending_for(self, whole: Operand, key: Any) -> Write | None:
        """The update that gives `whole[key]` this value, provided that this thread has not changed it meanwhile."""
        current = self._source() is whole and self._key is key and self._picked_at == dispatch.writes.count
        return self._pending if current else None


def unchanged(x: Operand) -> Tensor:
    """A copy, or the result of a function that had nothing to do. No element is copied.

    It takes an op, because tapes tell values apart by identity: watching a copy must not watch its original.
    """
    value = x._value
    return Tensor(execute(identity, (value,), (), value.backend.device if value.backend.pull else None)[0])


def from_host(array: Array, device: DeviceLike | None = None, borrowed: bool = True, weak: bool = False) -> Tensor:
    """A tensor with this content, on `device` or where the scope says. A borrowed array is snapshotted."""
    target = None if device is None else as_device(device)
    scope = SCOPE.get()
    if scope.tracer is not None:
        constant = Value(spec_of(array), LITERALS, array.copy() if borrowed else array)
        (value,) = dispatch.execute(identity, (constant,), (), target)
    else:
        value = dispatch.place((), target, scope).upload(array, borrowed)
    value.weak = weak
    return Tensor(value)


class RawOps(OpBuilder):
    """Every registered op, under TensorFlow's op, input and attr names. They are strict about dtypes."""

    def _dtype_of(self, value: Any) -> DType | None:
        if isinstance(value, HasValue):
            return value._spec.dtype
        return value.spec.dtype if isinstance(value, Value) else None

    def _convert(self, value: Any, dtype: DType | None, static: bool) -> Value:
        if not isinstance(value, Operand):
            return literal(value, dtype, static)
        held = value._value
        unknown = static and held.spec.value is None and held.spec.dtype in dtypes.INTEGER
        if unknown and (content := held.backend.peek(held)) is not None:
            return Value(spec_of(content, static), LITERALS, content)
        return held

    def _apply(self, op: Op, inputs: Sequence[Value], attrs: Attrs, device: Any) -> list[Tensor]:
        target = None if device is None else as_device(device)
        return [Tensor(value) for value in dispatch.execute(op, inputs, attrs, target)]


raw_ops = RawOps()
