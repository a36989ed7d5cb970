"""NumPy's .npy and .npz files. NumPy reads their headers; nothing is ever unpickled."""

import functools
import io
import struct
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from eagerly_core import dtypes
from eagerly_core.dtypes import Array
from eagerly_core.errors import DataLossError, InvalidArgumentError
from eagerly_core.formats.packed import Packed
from eagerly_core.formats.source import BLOCK, Options, Sources
from eagerly_core.fs import Reader, Writer
from eagerly_core.fs.base import as_bytes

_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip member. It ends with the lengths of its name and extra field.
_BEST_DEFLATE_RATIO = 1032


def open_npy(reader: Reader, options: Options) -> Sources:
    return {"": lambda: _array(reader.path, reader, reader.size, reader.read_into)}


def open_npz(reader: Reader, options: Options) -> Sources:
    archive = zipfile.ZipFile(reader)
    return {
        member.filename.removesuffix(".npy"): functools.partial(_member, reader, archive, member)
        for member in archive.infolist()
        if member.filename.endswith(".npy")
    }


def _array(label: str, stream: Any, size: int, read: Callable[[int, Array], None]) -> Packed:
    major, _ = npy_format.read_magic(stream)
    read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, column_major, dtype = read_header(stream)
    start = stream.tell()
    return Packed(
        label, dtype, shape, size - start, lambda at, out: read(start + at, out), column_major and len(shape) > 1
    )


def _member(reader: Reader, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Packed:
    label = f"{member.filename} in {reader.path}"
    is_stored = member.compress_type == zipfile.ZIP_STORED
    if member.file_size > min(member.compress_size, reader.size) * (1 if is_stored else _BEST_DEFLATE_RATIO):
        raise DataLossError(f"{label} is damaged: it claims {member.file_size} bytes, more than the archive can hold")
    stream = archive.open(member)

    def read(offset: int, out: Array) -> None:
        # The stream checks the CRC at the member's end, but can only get anywhere by reading all before it.
        if is_stored and offset != stream.tell():
            lengths = _LOCAL_HEADER.unpack(reader.read_at(member.header_offset, _LOCAL_HEADER.size))
            return reader.read_into(member.header_offset + _LOCAL_HEADER.size + sum(lengths) + offset, out)
        for position in (*range(stream.tell(), offset, BLOCK), offset):
            stream.seek(position)
        target = as_bytes(out)
        for done in range(0, len(target), BLOCK):
            target[done : done + BLOCK] = stream.read(min(BLOCK, len(target) - done))

    return _array(label, stream, member.file_size, read)


def _only(arrays: Mapping[str, Array]) -> Array:
    (array,) = arrays.values()
    if array.dtype == dtypes.bfloat16:
        raise InvalidArgumentError("NumPy's files have no bfloat16; save it as .safetensors, or cast it to float32")
    return array


def header_for(arrays: Mapping[str, Array]) -> tuple[bytes, list[str]]:
    """The start of a file whose numbers follow in row-major order, and its one key."""
    array, header = _only(arrays), io.BytesIO()
    described = {"descr": npy_format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(header, described)
    return header.getvalue(), list(arrays)


def write_npy(writer: Any, arrays: Mapping[str, Array]) -> None:
    array = _only(arrays)
    if array.dtype == dtypes.string:
        if any(text.endswith(b"\0") for text in array.flat):
            raise InvalidArgumentError("NumPy's files drop zero bytes at the end of a string; save it as .parquet")
        array = array.astype(np.bytes_)
    npy_format.write_array(writer, array, allow_pickle=False)


def write_npz(writer: Writer, arrays: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(writer, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                write_npy(member, {key: array})
