"""The table of ops on variants, which only a stock client has a use for, and the ops on optionals.

These ops declare only the attrs that they use. The rest are hints, and are dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.registry import Kernel, Op
from eagerly_core.ops.signature import Signature
from eagerly_tensorflow.serving.values import Foreign, Variant

T = TypeVar("T")
Element: TypeAlias = Sequence[Any]

OPS: dict[str, Op] = {}
_LISTS = ("output_types", "Toutput_types", "Targuments")


def variant_op(name: str, arguments: str, attrs: str = "") -> Callable[[Kernel], Kernel]:
    def add(kernel: Kernel) -> Kernel:
        lists = [f"{each}: list(type)" for each in _LISTS if f": {each}" in arguments]
        OPS[name] = Op(name, Signature(arguments, ";".join([attrs, *lists])), kernel, None, stateful=True)
        return kernel

    return add


def checked(kind: type[T], value: Any) -> T:
    if isinstance(value, Foreign):
        raise UnimplementedError(f"an iterator on {value.device} can be used only there; pass its elements instead")
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"an input is a {type(value).__name__}, but must be a {kind.__name__}")
    return value


class Container(Variant):
    """A variant that gradients flow through. An item that is None stands for zeros."""

    def __init__(self, items: Element) -> None:
        self.items = items

    def holding(self, items: Element) -> "Container":
        return type(self)(items)


class Optional(Container):
    """With no items it has no value."""


@variant_op("ZerosLike", "x: resource -> y: resource")
def _zeros_like(value: Any) -> Any:
    if not isinstance(value, Variant):
        return None if value is None else np.zeros_like(value)
    container = checked(Container, value)
    return container.holding(list(map(_zeros_like, container.items)))


@variant_op("AddN", "inputs: N * resource -> sum: resource")
def _add(terms: Sequence[Any]) -> Any:
    given = [term for term in terms if term is not None]
    if not given or not isinstance(given[0], Variant):
        if len({term.shape for term in given}) > 1:
            raise InvalidArgumentError("the elements to add differ in shape")
        return sum(given[1:], given[0]) if given else None
    containers = [checked(Container, term) for term in given]
    return containers[0].holding(list(map(_add, zip(*(each.items for each in containers), strict=True))))


variant_op("OptionalFromValue", "components: Toutput_types -> optional: resource")(Optional)
variant_op("OptionalNone", "-> optional: resource")(lambda: Optional(()))


@variant_op("OptionalHasValue", "optional: resource -> has_value: bool")
def _has_value(optional: Any) -> np.bool_:
    return np.bool_(len(checked(Optional, optional).items))


@variant_op("OptionalGetValue", "optional: resource -> components: output_types")
def _get_value(optional: Any) -> Element:
    if not (items := checked(Optional, optional).items):
        raise InvalidArgumentError("the optional has no value")
    return items
