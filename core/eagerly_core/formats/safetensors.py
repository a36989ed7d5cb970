"""Safetensors files: the length of a JSON header, the header, and little-endian data.

The format's own library maps a whole local file, so it can read neither from a store nor within a memory limit.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import DataLossError, InvalidArgumentError, UnimplementedError
from eagerly_core.formats.packed import Packed
from eagerly_core.formats.source import Options, Sources
from eagerly_core.fs import Reader, Writer

_DTYPES = {
    "BOOL": dtypes.bool_, "BF16": dtypes.bfloat16, "C64": dtypes.complex64,
    "F16": dtypes.float16, "F32": dtypes.float32, "F64": dtypes.float64,
    "I8": dtypes.int8, "I16": dtypes.int16, "I32": dtypes.int32, "I64": dtypes.int64,
    "U8": dtypes.uint8, "U16": dtypes.uint16, "U32": dtypes.uint32, "U64": dtypes.uint64,
}  # fmt: skip
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_METADATA = "__metadata__"


def open_safetensors(reader: Reader, options: Options) -> Sources:
    length = int.from_bytes(reader.read(8), "little")
    if length > min(reader.size - 8, _LONGEST_HEADER):
        raise ValueError(f"it claims a header of {length} bytes, and has {reader.size} in all")
    entries = json.loads(reader.read(length))
    entries.pop(_METADATA, None)
    end = 0
    for first, last in sorted(entry["data_offsets"] for entry in entries.values()):
        if first != end or last < first:
            raise ValueError(f"its tensors overlap or leave a gap at byte {end} of the data")
        end = last
    if 8 + length + end != reader.size:
        raise DataLossError(f"{reader.path} is truncated or damaged: it has {reader.size} of {8 + length + end} bytes")
    return {key: functools.partial(_tensor, reader, 8 + length, key, entry) for key, entry in entries.items()}


def _tensor(reader: Reader, start: int, key: str, entry: Any) -> Packed:
    label = f"{key!r} in {reader.path}"
    if entry["dtype"] not in _DTYPES:
        raise UnimplementedError(f"{label} has the dtype {entry['dtype']}; those supported are {', '.join(_DTYPES)}")
    first, last = entry["data_offsets"]
    dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
    return Packed(label, dtype, shape, last - first, lambda at, out: reader.read_into(start + first + at, out))


def header_for(arrays: Mapping[str, Array]) -> tuple[bytes, list[str]]:
    """The start of the file, and the order in which the arrays follow."""
    keys = sorted(arrays, key=lambda key: -arrays[key].itemsize)  # Widest first keeps every tensor aligned.
    entries, end = {}, 0
    for key in keys:
        array = arrays[key]
        if array.dtype not in _NAMES or key == _METADATA:
            raise InvalidArgumentError(
                f"a safetensors file cannot hold {key!r}, of dtype {dtypes.name(array.dtype)}; save it as .npz"
            )
        entries[key] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, keys


def write_safetensors(writer: Writer, arrays: Mapping[str, Array]) -> None:
    header, keys = header_for(arrays)
    writer.write(header)
    for key in keys:
        writer.write(np.ascontiguousarray(arrays[key]))
