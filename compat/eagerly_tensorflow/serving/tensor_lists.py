"""TensorList ops, of which TensorFlow makes `tf.TensorArray`, recurrent layers and the gradients of loops."""

import functools
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.runtime import Runtime
from eagerly_core.specs import Shape, format_shape, merge_shapes
from eagerly_tensorflow.serving.variants import Container, Element, checked, variant_op

_TYPED = "element_dtype: type"
_POINTER_BYTES = 8


class TensorList(Container):
    """It never changes: each op gives a new list, which shares the items."""

    def __init__(self, items: Element, element_shape: Shape) -> None:
        super().__init__(items)
        self.element_shape = element_shape

    def holding(self, items: Element) -> "TensorList":
        return TensorList(items, self.element_shape)

    def checked_item(self, item: Any) -> Any:
        if item.dtype is not dtypes.resource:
            merge_shapes(self.element_shape, item.shape)
        return item

    def checked_index(self, index: Array) -> int:
        if not 0 <= index < len(self.items):
            raise InvalidArgumentError(f"index {index} is out of range for a list of {len(self.items)}")
        return int(index)

    def read(self, item: Any, element_shape: Array, dtype: DType) -> Any:
        if item is None:
            return self.zeros(element_shape, dtype)
        if item.dtype != dtype:
            raise InvalidArgumentError(f"the list holds {dtypes.name(item.dtype)}, not {dtypes.name(dtype)}")
        return item

    def zeros(self, element_shape: Array, dtype: DType) -> Array:
        """What an item that was never set reads as."""
        shape = merge_shapes(self.element_shape, _shape(element_shape))
        if shape is None or None in shape:
            shape = functools.reduce(merge_shapes, (each.shape for each in self.items if each is not None), shape)
        if shape is None or None in shape or dtype.hasobject:
            raise InvalidArgumentError(f"an item was never set, and {format_shape(shape)} is too little to go by")
        return np.broadcast_to(np.zeros((), dtype), [size or 0 for size in shape])


def _shape(sizes: Array) -> Shape:
    return tuple(None if size < 0 else size for size in sizes.tolist()) if sizes.ndim else None


def _unset(count: Any, runtime: Runtime) -> list[None]:
    if count < 0:
        raise InvalidArgumentError(f"a list cannot have {count} items")
    runtime.host.reserve(int(count) * _POINTER_BYTES)
    return [None] * int(count)


@variant_op("EmptyTensorList", "element_shape: shape_type, max_num_elements: int32 -> handle: resource")
def _empty(element_shape: Array, _: Array) -> TensorList:
    return TensorList((), _shape(element_shape))


@variant_op("TensorListReserve", "element_shape: shape_type, num_elements: int32 -> handle: resource")
def _reserve(element_shape: Array, count: Array, *, runtime: Runtime) -> TensorList:
    return TensorList(_unset(count, runtime), _shape(element_shape))


@variant_op("TensorListResize", "input_handle: resource, size: int32 -> output_handle: resource")
def _resize(handle: Any, size: Array, *, runtime: Runtime) -> TensorList:
    old = checked(TensorList, handle)
    return old.holding([*old.items, *_unset(size, runtime)][: int(size)])


@variant_op("TensorListFromTensor", "tensor: element_dtype, element_shape: shape_type -> output_handle: resource")
def _from_tensor(tensor: Array, element_shape: Array, *, runtime: Runtime) -> TensorList:
    merge_shapes(_shape(element_shape), tensor.shape[1:])
    rows = range(len(_unset(len(tensor), runtime)))
    return TensorList([tensor[row, ...] for row in rows], _shape(element_shape))


@variant_op("TensorListStack", "input_handle: resource, element_shape: int32 -> tensor: element_dtype")
def _stack(handle: Any, element_shape: Array, *, element_dtype: DType, runtime: Runtime) -> Array:
    whole = checked(TensorList, handle)
    items = [whole.read(each, element_shape, element_dtype) for each in whole.items]
    runtime.host.reserve(sum(each.nbytes for each in items))
    return np.stack(items) if items else whole.zeros(element_shape, element_dtype)[None][:0]


@variant_op(
    "TensorListGetItem", "input_handle: resource, index: int32, element_shape: int32 -> item: element_dtype", _TYPED
)
def _get_item(handle: Any, index: Array, element_shape: Array, *, element_dtype: DType) -> Any:
    whole = checked(TensorList, handle)
    return whole.read(whole.items[whole.checked_index(index)], element_shape, element_dtype)


@variant_op(
    "TensorListSetItem",
    "input_handle: resource, index: int32, item: element_dtype -> output_handle: resource",
    f"{_TYPED}; resize_if_index_out_of_bounds: bool = False",
)
def _set_item(
    handle: Any, index: Array, item: Any, *, resize_if_index_out_of_bounds: bool, runtime: Runtime
) -> TensorList:
    old = checked(TensorList, handle)
    items = [*old.items, *_unset(max(int(index) + 1 - len(old.items), 0) * resize_if_index_out_of_bounds, runtime)]
    new = old.holding(items)
    items[new.checked_index(index)] = old.checked_item(item)
    return new


@variant_op("TensorListPushBack", "input_handle: resource, tensor: element_dtype -> output_handle: resource", _TYPED)
def _push(handle: Any, item: Any) -> TensorList:
    old = checked(TensorList, handle)
    return old.holding([*old.items, old.checked_item(item)])


@variant_op(
    "TensorListPopBack",
    "input_handle: resource, element_shape: int32 -> output_handle: resource, tensor: element_dtype",
    _TYPED,
)
def _pop(handle: Any, element_shape: Array, *, element_dtype: DType) -> tuple[TensorList, Any]:
    old = checked(TensorList, handle)
    if not old.items:
        raise InvalidArgumentError("cannot pop from an empty list")
    return old.holding(old.items[:-1]), old.read(old.items[-1], element_shape, element_dtype)


@variant_op("TensorListLength", "input_handle: resource -> length: int32")
def _length(handle: Any) -> np.int32:
    return np.int32(len(checked(TensorList, handle).items))


@variant_op("TensorListElementShape", "input_handle: resource -> element_shape: shape_type")
def _element_shape(handle: Any, *, shape_type: DType) -> Array:
    shape = checked(TensorList, handle).element_shape
    return np.array(-1 if shape is None else [-1 if size is None else size for size in shape], shape_type)
