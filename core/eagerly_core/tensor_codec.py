"""Arrays and shapes as bytes and as protobuf messages."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array, DType
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import MAX_RANK, Shape
from eagerly_protos.v1.tensor_pb2 import TensorProto, TensorShapeProto

# For each dtype: the TensorProto list that may hold it, and the dtype whose bytes make its elements.
_TYPED_LISTS: dict[DType, tuple[str, DType]] = {
    **{dtype: ("int_val", dtype) for dtype in dtypes.INTEGER},
    **{dtype: (f"{dtype.name}_val", dtype) for dtype in (dtypes.int64, dtypes.uint32, dtypes.uint64, dtypes.bool_)},
    **dict.fromkeys(dtypes.TIME, ("int64_val", dtypes.int64)),
    dtypes.float32: ("float_val", dtypes.float32),
    dtypes.float64: ("double_val", dtypes.float64),
    dtypes.complex64: ("scomplex_val", dtypes.float32),
    dtypes.complex128: ("dcomplex_val", dtypes.float64),
    dtypes.float16: ("half_val", dtypes.uint16),
    dtypes.bfloat16: ("half_val", dtypes.uint16),
}


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    number = 0
    for shift, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return number, position + shift + 1
    raise InvalidArgumentError("a varint is cut short or too long")


def to_bytes(array: Array) -> Array:
    """The elements as a flat uint8 array, without a copy where the layout allows."""
    if array.dtype == dtypes.string:
        elements = array.ravel().tolist()
        return np.frombuffer(b"".join([*map(varint, map(len, elements)), *elements]), np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_bytes(content: Any, dtype: DType, shape: Sequence[int]) -> Array:
    """The array over `content`, a flat buffer of bytes, after checking that it has the right length."""
    if len(shape) > MAX_RANK or (shape and min(shape) < 0) or dtype is dtypes.resource:
        raise InvalidArgumentError(
            f"no tensor can be {dtypes.name(dtype)}{list(shape)[: MAX_RANK + 1]}: sizes are not negative, "
            f"rank is at most {MAX_RANK}, and resources stay on their task"
        )
    count = math.prod(shape)
    if dtype is dtypes.string:
        return _strings_from_bytes(bytes(content), count).reshape(shape)
    if count * dtype.itemsize != len(content):
        raise InvalidArgumentError(f"{dtype}{list(shape)} takes {count * dtype.itemsize} bytes, not {len(content)}")
    try:
        return np.ndarray(shape, dtype, content)
    except ValueError as error:
        raise InvalidArgumentError(f"no tensor can be {dtype}{list(shape)}: {error}") from None


def _strings_from_bytes(content: bytes, count: int) -> Array:
    lengths, position = [], 0
    for _ in range(count):
        length, position = read_varint(content, position)
        lengths.append(length)
    if position + sum(lengths) != len(content):
        raise InvalidArgumentError("the lengths of the strings do not add up to their bytes")
    strings = np.empty(count, object)
    for index, length in enumerate(lengths):
        strings[index] = content[position : position + length]
        position += length
    return strings


def shape_to_proto(shape: Shape) -> TensorShapeProto:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=-1 if size is None else size) for size in shape])


def shape_from_proto(proto: TensorShapeProto) -> Shape:
    return None if proto.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


def tensor_to_proto(value: Any) -> TensorProto:
    array = np.asarray(value)
    proto = TensorProto(tensor_shape=shape_to_proto(array.shape))
    proto.dtype = dtypes.NUMBERS[array.dtype]  # type: ignore[assignment]
    if array.dtype == dtypes.string:
        proto.string_val.extend(array.flat)
    else:
        proto.tensor_content = array.tobytes()
    return proto


def tensor_from_proto(proto: TensorProto) -> Array:
    dtype = dtypes.from_number(proto.dtype)
    shape = [dim.size for dim in proto.tensor_shape.dim]
    content = proto.tensor_content
    if content or dtype is dtypes.resource or len(shape) > MAX_RANK or min(shape, default=0) < 0:
        return from_bytes(content, dtype, shape)
    if dtype is dtypes.string:
        listed = np.array(list(proto.string_val) or [b""], object)
    else:
        field, stored_as = _TYPED_LISTS[dtype]
        numbers = getattr(proto, field)
        listed = np.array(numbers, stored_as).view(dtype) if numbers else np.zeros(1, dtype)
    count = math.prod(shape)
    if len(listed) == 1:
        # A view, so that a few bytes of message cannot claim a large allocation.
        return np.broadcast_to(listed.reshape(()), shape) if count != 1 else listed.reshape(shape)
    if len(listed) > count:
        raise InvalidArgumentError(f"{len(listed)} elements do not fit shape {shape}")
    return np.pad(listed, (0, count - len(listed)), mode="edge").reshape(shape)
