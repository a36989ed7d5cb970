"""Reading v1 checkpoints: tables whose values are slices of tensors, as protobuf messages."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from eagerly_core import dtypes, fs, tensor_codec
from eagerly_core.checkpoint import slices
from eagerly_core.checkpoint.reader import Fill, Reader, Stored, blaming, copy_box
from eagerly_core.checkpoint.slices import Box
from eagerly_core.checkpoint.table import Table
from eagerly_core.dtypes import Array, DType
from eagerly_protos.v1.checkpoint_pb2 import SliceRecord


class _Place(NamedTuple):
    path: str
    table: Table
    key: bytes


class SliceFilesReader(Reader):
    def __init__(self, files: fs.Files, path: str, shards: Sequence[str]) -> None:
        super().__init__(path, path)
        self._places: dict[str, list[tuple[Box, _Place]]] = {}
        for shard in shards:
            file = files.open(shard)
            with blaming(shard):
                self._add(shard, Table(file.read_at, file.size))

    def _add(self, path: str, table: Table) -> None:
        record = SliceRecord.FromString(table.get(b"") or b"")
        if not record.HasField("contents"):
            raise ValueError("it has no list of its tensors")
        for tensor in record.contents.tensors:
            name, stored = tensor.name.decode(errors="surrogateescape"), Stored.of(tensor.dtype, tensor.shape)
            if self.tensors.setdefault(name, stored) != stored:
                raise ValueError(f"{name!r} is {stored} here, but {self.tensors[name]} in another shard")
            self._places.setdefault(name, []).extend(
                (slices.box_of(each, stored.shape), _Place(path, table, slices.slice_key(tensor.name, each)))
                for each in tensor.slices
            )

    def _slices(self, name: str) -> list[tuple[Box, _Place]]:
        return self._places[name]

    def _prepare(self, name: str, wanted: Sequence[tuple[Box, _Place]]) -> list[Fill]:
        # Integers are stored as varints, so only decoding a slice shows how many elements it has.
        dtype = self.tensors[name].dtype
        return [functools.partial(copy_box, _decode(name, place, dtype, box)) for box, place in wanted]


def _decode(name: str, place: _Place, dtype: DType, box: Box) -> Array:
    shape = tuple(map(len, box))
    with blaming(place.path, name):
        values = SliceRecord.FromString(place.table.get(place.key) or b"").slice.values
        found = [len(items) for field, items in values.ListFields() if field.name.endswith("_val")]
        if found != [math.prod(shape) * (2 if dtype in dtypes.COMPLEX else 1)]:
            raise ValueError(f"a slice of shape {list(shape)} has {sum(found)} numbers")
        values.dtype = dtypes.NUMBERS[dtype]  # type: ignore[assignment]
        values.tensor_shape.CopyFrom(tensor_codec.shape_to_proto(shape))
        return tensor_codec.tensor_from_proto(values)
