"""Attrs: their kinds, their hashable Python form, and their form on the wire."""

import ctypes
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eagerly_core import dtypes, tensor_codec
from eagerly_core.dtypes import Array
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import MAX_RANK, Shape
from eagerly_protos.v1.graph_pb2 import AttrValue, NameAttrList

# Attrs as dispatch carries them: name and value pairs, hashable so that they can key a cache.
Attrs: TypeAlias = tuple[tuple[str, Any], ...]


class TensorAttr:
    """A constant array as an attr. It hashes by identity; kernels receive the array itself."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array.view()
        self.array.flags.writeable = False

    def __repr__(self) -> str:
        return f"TensorAttr({dtypes.name(self.array.dtype)}{list(self.array.shape)})"


class FunctionRef(NamedTuple):
    """A function as an attr."""

    name: str
    attrs: Attrs = ()


def _exactly(*types: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, types):
            raise TypeError
        return types[0](value)

    return check


def _string(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(_exactly(str)(value))


def _int(value: Any) -> int:
    return int(np.int64(operator.index(value)))


def _rounded(value: float) -> float:
    return ctypes.c_float(value).value


def _shape(value: Any) -> Shape:
    if value is None:
        return None
    shape = tuple(None if size is None or size == -1 else _int(size) for size in value)
    if len(shape) > MAX_RANK or any(size is not None and size < 0 for size in shape):
        raise ValueError
    return shape


def _tensor(value: Any) -> TensorAttr:
    return value if isinstance(value, TensorAttr) else TensorAttr(dtypes.to_array(value).copy())


def _function(value: Any) -> FunctionRef:
    return value if isinstance(value, FunctionRef) else FunctionRef(_string(value))


def _function_to_proto(function: FunctionRef) -> NameAttrList:
    return NameAttrList(name=function.name, attr={name: to_proto(value) for name, value in function.attrs})


def _function_from_proto(proto: NameAttrList) -> FunctionRef:
    return FunctionRef(proto.name, tuple((name, from_proto(proto.attr[name])) for name in sorted(proto.attr)))


class _Kind(NamedTuple):
    field: str
    normalize: Callable[[Any], Any]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_KINDS = {
    "string": _Kind("s", _string, lambda text: text.encode(errors="surrogateescape"), _string),
    "int": _Kind("i", _int, int, int),
    "float": _Kind("f", _exactly(float, int, np.floating, np.integer), _rounded, float),
    "bool": _Kind("b", _exactly(bool, np.bool_), bool, bool),
    "type": _Kind("type", dtypes.as_dtype, dtypes.NUMBERS.__getitem__, dtypes.from_number),
    "shape": _Kind("shape", _shape, tensor_codec.shape_to_proto, tensor_codec.shape_from_proto),
    "tensor": _Kind(
        "tensor",
        _tensor,
        lambda attr: tensor_codec.tensor_to_proto(attr.array),
        lambda proto: TensorAttr(tensor_codec.tensor_from_proto(proto)),
    ),
    "func": _Kind("func", _function, _function_to_proto, _function_from_proto),
}
_BY_FIELD = {kind.field: kind for kind in _KINDS.values()}
KINDS = frozenset(_KINDS) | {f"list({name})" for name in _KINDS}


def normalize(value: Any, kind: str) -> Any:
    """The hashable Python form of an attr of this kind. A list becomes a tuple."""
    try:
        if not kind.startswith("list("):
            return _KINDS[kind].normalize(value)
        if not isinstance(value, str | bytes):
            return tuple(map(_KINDS[kind[5:-1]].normalize, value))
    except InvalidArgumentError:
        raise
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgumentError(f"{value!r:.200} is not a valid {kind}")


def kind_of(value: Any) -> str:
    """The kind of an attr that no signature declares. A tuple is taken as a list, not a shape."""
    if isinstance(value, list | tuple) and not isinstance(value, FunctionRef):
        inner = kind_of(value[0]) if value else "int"
        return "list(shape)" if inner.startswith("list(") else f"list({inner})"
    for kind, types in (
        ("bool", bool | np.bool_),
        ("int", int | np.integer),
        ("float", float | np.floating),
        ("string", str | bytes),
        ("type", np.dtype),
        ("tensor", TensorAttr | np.ndarray),
        ("func", FunctionRef),
        ("shape", type(None)),
    ):
        if isinstance(value, types):
            return kind
    raise InvalidArgumentError(f"a {type(value).__name__} cannot be an attr")


def to_proto(value: Any, kind: str | None = None) -> AttrValue:
    kind = kind or kind_of(value)
    value = normalize(value, kind)
    if kind.startswith("list("):
        inner = _KINDS[kind[5:-1]]
        proto = AttrValue(list=AttrValue.ListValue(**{inner.field: list(map(inner.encode, value))}))
    else:
        proto = AttrValue(**{_KINDS[kind].field: _KINDS[kind].encode(value)})
    floats = [value] if kind == "float" else value if kind == "list(float)" else ()
    if any(_rounded(each) != each for each in floats):
        proto.precise.extend(floats)
    return proto


def from_proto(proto: AttrValue) -> Any:
    field = proto.WhichOneof("value")
    if field is None or field == "placeholder":
        raise InvalidArgumentError("an attr has no value")
    if field == "list":
        items = [_BY_FIELD[each.name].decode(item) for each, items in proto.list.ListFields() for item in items]
    else:
        items = [_BY_FIELD[field].decode(getattr(proto, field))]
    # A program that knows only TensorFlow's fields may have changed `f`, and left `precise` as it was.
    if len(proto.precise) == len(items):
        items = [exact if _rounded(exact) == item else item for exact, item in zip(proto.precise, items, strict=True)]
    return tuple(items) if field == "list" else items[0]


def merge(attrs: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """`attrs`, and those of `other` that it lacks."""
    return {**other, **attrs}
