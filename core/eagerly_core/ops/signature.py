"""An op's inputs, outputs and attrs, parsed from a line of text, and checked against a call.

    "values: N * T, axis: Tidx -> output: T"       arguments; a dtype is an attr's name or a fixed one
    "T: {numeric, bool}; keep_dims: bool = False"  attrs; braces list allowed dtypes, or 'strings'

A type attr that is not declared allows any dtype but resource, and a length attr is an int.
An argument whose attr is a `list(type)` is a list of tensors of those dtypes.
"""

import ast
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from eagerly_core import dtypes
from eagerly_core.dtypes import DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import attrs as attr_kinds
from eagerly_protos.v1.graph_pb2 import OpDef

T = TypeVar("T")
REQUIRED: Any = object()
LONGEST_LIST = 1 << 16
MOST_INPUTS = 1 << 20  # Of an op that lists the dtype of each. A save takes all of a task's variables in one op.


class NotAllowedError(InvalidArgumentError):
    """An attr's value is well formed, but the op has no kernel for it."""


@dataclass(frozen=True)
class Attr:
    name: str
    kind: str
    default: Any = REQUIRED
    allowed: frozenset[Any] | None = None

    def normalize(self, value: Any) -> Any:
        try:
            value = attr_kinds.normalize(value, self.kind)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"attr {self.name}: {error.message}") from None
        if self.allowed is None or value in self.allowed:
            return value
        if self.kind == "type":
            raise NotAllowedError(
                f"dtype {dtypes.name(value)} is not allowed for {self.name}; use one of {dtypes.names(self.allowed)}"
            )
        raise NotAllowedError(f"{self.name} cannot be {value!r}; use one of {sorted(self.allowed)}")


@dataclass(frozen=True)
class Arg:
    name: str
    dtype: DType | None = None
    type_attr: str = ""
    number_attr: str = ""
    type_list_attr: str = ""

    @functools.cached_property
    def is_list(self) -> bool:
        return bool(self.number_attr or self.type_list_attr)

    def dtypes_under(self, attrs: Mapping[str, Any]) -> list[DType]:
        """The dtype of each tensor that this argument stands for."""
        if self.type_list_attr:
            return list(attrs[self.type_list_attr])
        count: int = attrs[self.number_attr] if self.number_attr else 1
        if not 0 <= count <= LONGEST_LIST:
            raise InvalidArgumentError(f"{self.number_attr} is {count}, but must be from 0 to {LONGEST_LIST}")
        return [attrs[self.type_attr] if self.dtype is None else self.dtype] * count


class Signature:
    def __init__(self, arguments: str, attrs: str = "") -> None:
        self.attrs = {attr.name: attr for attr in map(_parse_attr, _split(attrs, ";"))}
        inputs, _, outputs = arguments.partition("->")
        self.inputs = tuple(map(self._parse_arg, _split(inputs, ",")))
        self.outputs = tuple(map(self._parse_arg, _split(outputs, ",")))
        self.has_list_input = any(arg.is_list for arg in self.inputs)
        self.has_one_output = len(self.outputs) == 1 and not self.outputs[0].is_list

    def _parse_arg(self, text: str) -> Arg:
        name, described = _split(text, ":")
        number, _, kind = (part.strip() for part in described.rpartition("*"))
        if number:
            self.attrs.setdefault(number, Attr(number, "int"))
        if kind in dtypes.BY_NAME:
            return Arg(name, dtypes.BY_NAME[kind], number_attr=number)
        if self.attrs.setdefault(kind, Attr(kind, "type", allowed=dtypes.FAMILIES["data"])).kind == "type":
            return Arg(name, type_attr=kind, number_attr=number)
        return Arg(name, type_list_attr=kind)

    def input_lengths(self, count: int, attrs: Mapping[str, Any]) -> list[int]:
        """How many of `count` flat inputs each argument takes. At most one list may be of unstated length."""
        lengths: list[int | None] = []
        for arg in self.inputs:
            stated = attrs.get(arg.number_attr or arg.type_list_attr) if arg.is_list else 1
            lengths.append(len(stated) if isinstance(stated, tuple) else stated)
        spare = count - sum(filter(None, lengths))
        if spare < 0 or lengths.count(None) > 1 or (spare and None not in lengths):
            expected = ", ".join(arg.name + "..." * arg.is_list for arg in self.inputs)
            raise InvalidArgumentError(f"got {count} inputs, but takes ({expected})")
        return [spare if length is None else length for length in lengths]

    def group(self, flat: Sequence[T], lengths: Iterable[int]) -> list[T | list[T]]:
        """Flat inputs as one item for each argument: a tensor, or a list of them."""
        grouped: list[T | list[T]] = []
        start = 0
        for arg, length in zip(self.inputs, lengths, strict=True):
            grouped.append(list(flat[start : start + length]) if arg.is_list else flat[start])
            start += length
        return grouped

    def complete(self, given: Iterable[tuple[str, Any]], inputs: Sequence[DType] | None) -> dict[str, Any]:
        """Every attr: those given, those that the inputs' dtypes imply, and defaults for the rest."""
        attrs = {}
        for name, value in given:
            if name not in self.attrs:
                raise InvalidArgumentError(f"has no attr {name!r}; its attrs are {', '.join(self.attrs) or 'none'}")
            attrs[name] = self.attrs[name].normalize(value)
        if inputs is not None:
            self._infer(attrs, inputs)
        for name, attr in self.attrs.items():
            if attrs.setdefault(name, attr.default) is REQUIRED:
                raise InvalidArgumentError(f"needs the attr {name} ({attr.kind})")
        return attrs

    def _infer(self, attrs: dict[str, Any], inputs: Sequence[DType]) -> None:
        start = 0
        for arg, length in zip(self.inputs, self.input_lengths(len(inputs), attrs), strict=True):
            found = tuple(inputs[start : start + length])
            start += length
            if arg.number_attr:
                attrs[arg.number_attr] = length
            if arg.type_list_attr:
                attrs.setdefault(arg.type_list_attr, found)
            elif not found:
                continue
            elif arg.type_attr and arg.type_attr not in attrs:
                attrs[arg.type_attr] = self.attrs[arg.type_attr].normalize(found[0])
            for have, need in zip(found, arg.dtypes_under(attrs), strict=True):
                if have != need:
                    raise InvalidArgumentError(
                        f"input {arg.name} is {dtypes.name(have)}, but must be {dtypes.name(need)}; cast it first"
                    )

    def to_proto(self, name: str, stateful: bool) -> OpDef:
        proto = OpDef(name=name, is_stateful=stateful)
        for args, protos in ((self.inputs, proto.input_arg), (self.outputs, proto.output_arg)):
            for arg in args:
                protos.add(
                    name=arg.name,
                    type=0 if arg.dtype is None else dtypes.NUMBERS[arg.dtype],
                    type_attr=arg.type_attr,
                    number_attr=arg.number_attr,
                    type_list_attr=arg.type_list_attr,
                )
        for attr in self.attrs.values():
            added = proto.attr.add(name=attr.name, type=attr.kind)
            if attr.default is not REQUIRED:
                added.default_value.CopyFrom(attr_kinds.to_proto(attr.default, attr.kind))
                # A default must equal TensorFlow's, which has only the rounded float.
                added.default_value.ClearField("precise")
            if attr.allowed is not None:
                added.allowed_values.CopyFrom(attr_kinds.to_proto(sorted(attr.allowed, key=str), f"list({attr.kind})"))
        return proto


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _parse_attr(text: str) -> Attr:
    name, _, rest = (part.strip() for part in text.partition(":"))
    kind, _, default = (part.strip() for part in rest.partition("="))
    allowed: frozenset[Any] | None = None
    if kind.startswith("{'"):
        kind, allowed = "string", frozenset(ast.literal_eval(kind))
    elif kind.startswith("{"):
        families = (dtypes.FAMILIES.get(word) or {dtypes.BY_NAME[word]} for word in _split(kind[1:-1], ","))
        kind, allowed = "type", frozenset().union(*families)
    if kind not in attr_kinds.KINDS:
        raise InvalidArgumentError(f"attr {name} has the unknown kind {kind!r}")
    if not default:
        return Attr(name, kind, allowed=allowed)
    value = dtypes.BY_NAME[default] if kind == "type" else ast.literal_eval(default)
    return Attr(name, kind, attr_kinds.normalize(value, kind), allowed)
