"""Truncated and altered files, and files whose checksums are right but whose claims are false."""

import struct
import tracemalloc

import google_crc32c
import numpy as np
import pyarrow
import pytest

from checkpoint_samples import assert_holds
from eagerly import errors
from eagerly.checkpoint import load, save
from eagerly_core.checkpoint.slices import Part, part_slice, slice_key
from eagerly_core.checkpoint.table import build_table
from eagerly_core.tensor_codec import shape_to_proto, varint
from eagerly_protos.v1.checkpoint_pb2 import BundleEntry, BundleHeader, SliceRecord

ARRAYS = {"b": np.int64(7), "s": np.array([b"ab", b"", b"c"], object), "w": np.arange(1, 9, dtype="f").reshape(4, 2)}
SHARD = "m.data-00000-of-00001"
HEADER = BundleHeader(num_shards=1).SerializeToString()
HUGE = 1 << 31


def masked(data):
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32


def table_of(block, compression=0):
    """A table with this one data block, laid out without the product's help."""

    def sealed(content, kind=0):
        content += bytes([kind])
        return content + struct.pack("<I", masked(content))

    data = sealed(block, compression)
    index = block_of((b"\xff", varint(0) + varint(len(block))))
    handles = b"\0\0" + varint(len(data)) + varint(len(index))
    return data + sealed(index) + handles.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def block_of(*items):
    entries = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in items)
    return entries + struct.pack("<II", 0, 1)


def entry(shape, size, dtype=4, **fields):
    fields.setdefault("checksum", masked(bytes(min(size, 8))) if size >= 0 else 0)
    return BundleEntry(dtype=dtype, shape=shape_to_proto(shape), size=size, **fields).SerializeToString()


def sliced(shape, *ranges, stored=True):
    extents = [part_slice(Part(0, rows.start, rows.stop), 1) for rows in ranges]
    parts = {slice_key(b"w", each): entry((len(rows),), len(rows)) for each, rows in zip(extents, ranges, strict=True)}
    return {b"w": entry(shape, 0, slices=extents)} | (parts if stored else {})


@pytest.fixture
def allocates_little():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


def test_slice_keys_are_spelt_as_the_format_says():
    assert slice_key(b"w", part_slice(Part(0, 2, 4), 2)).hex(" ") == "00 77 00 01 01 02 82 82 80 7f"
    assert slice_key(b"w", part_slice(Part(0, 64, 64 + 8192), 1)).hex(" ") == "00 77 00 01 01 01 c0 40 e0 20 00"


@pytest.mark.parametrize("name", ["m.index", SHARD])
def test_no_flipped_byte_or_cut_is_misread(tmp_path, name):
    save(tmp_path / "m", ARRAYS)
    path, whole = tmp_path / name, (tmp_path / name).read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at in range(len(whole)) for bit in (1, 128)]
    harmless = 0
    for content in [*flipped, *(whole[:size] for size in range(len(whole)))]:
        path.write_bytes(content)
        try:
            assert_holds(load(tmp_path / "m"), ARRAYS)
            harmless += 1
        except errors.DataLossError as error:
            assert str(path) in str(error)
    # Nothing reads the index's padding or its empty meta block.
    assert harmless <= (0 if name == SHARD else 2 * (40 + 13))


@pytest.mark.parametrize("name", ["m", "m.index"])
@pytest.mark.parametrize("content", [b"", b"junk" * 100])
def test_a_junk_file_is_data_loss(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(errors.DataLossError, match=f"{name} is damaged"):
        load(tmp_path / "m")


def test_other_tensors_can_be_read_beside_a_damaged_one(tmp_path):
    save(tmp_path / "m", ARRAYS)
    (tmp_path / SHARD).write_bytes((tmp_path / SHARD).read_bytes()[:-1])
    assert load(tmp_path / "m")["b"] == 7


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({b"w": entry((HUGE,), HUGE)}, "has 8 bytes, but its index needs"),
        ({b"w": entry((HUGE,), 8)}, "cannot hold"),
        ({b"w": entry((HUGE,), 8, dtype=7)}, "cannot hold"),
        ({b"w": entry((1,), HUGE, dtype=7)}, "has 8 bytes"),
        ({b"w": entry((2,), 8, dtype=7)}, "do not add up"),
        ({b"w": entry((8,), 8, offset=-1)}, "cannot hold"),
        ({b"w": entry((8,), 8, shard=1)}, "names shard 1 of 1"),
        ({b"w": entry((None,), 8)}, "no tensor has the shape"),
        ({b"w": entry((0, 1 << 62, 1 << 62), 0)}, "no tensor has the shape"),
        ({b"w": b"\xff"}, "m.index is damaged"),
        (sliced((HUGE,), range(8)), "hold 8 elements"),
        (sliced((HUGE,), range(HUGE)), "has 8 bytes"),
        (sliced((4,), range(8)), "outside its tensor"),
        (sliced((4,), range(2), range(1, 3)), "overlap"),
        (sliced((16,), range(8), range(8, 16)), "needs at least 16"),
        (sliced((4,), range(4), stored=False), "lacks a slice"),
    ],
)
def test_a_false_entry_is_never_allocated(tmp_path, allocates_little, entries, complaint):
    (tmp_path / "m.index").write_bytes(build_table({b"": HEADER} | entries))
    (tmp_path / SHARD).write_bytes(bytes(8))
    with pytest.raises(errors.DataLossError, match=complaint):
        load(tmp_path / "m")["w"]


@pytest.mark.parametrize(
    "table",
    [
        (b"\0\0\0" + varint(HUGE)).ljust(40, b"\0") + table_of(b"")[-8:],
        table_of(b"\0\0" + varint(HUGE) + bytes(4)),
        table_of(struct.pack("<I", HUGE)),
        table_of(b""),
        table_of(block_of((b"w", entry((8,), 8)))),
        table_of(varint(HUGE) + b"\0a", compression=1),
        table_of(varint(20) + b"\xff\xff", compression=1),
        table_of(block_of((b"", HEADER)), compression=9),
        table_of(block_of((b"", HEADER), (b"k" * 50_000, b""))[:-8] + (varint(50_000) + b"\0\0") * 20_000 + bytes(4)),
    ],
    ids=lambda _: "",
)
def test_a_false_table_is_never_allocated(tmp_path, allocates_little, table):
    (tmp_path / "m.index").write_bytes(table)
    with pytest.raises(errors.DataLossError, match=r"m\.index is damaged"):
        load(tmp_path / "m")


@pytest.mark.parametrize("values", [[], [1.0], [1.0, 2.0]])
def test_a_v1_slice_with_too_few_values_is_not_padded(tmp_path, allocates_little, values):
    contents, data, rows = SliceRecord(), SliceRecord(), part_slice(Part(0, 0, HUGE), 1)
    contents.contents.tensors.add(name=b"w", shape=shape_to_proto((HUGE,)), dtype=1, slices=[rows])
    data.slice.values.float_val.extend(values)
    records = {b"": contents.SerializeToString(), slice_key(b"w", rows): data.SerializeToString()}
    (tmp_path / "m").write_bytes(build_table(records))
    with pytest.raises(errors.DataLossError, match=f"has {len(values)} numbers"):
        load(tmp_path / "m")["w"]


def test_an_index_compressed_with_snappy_is_read(tmp_path):
    block = block_of((b"", HEADER), (b"w" * 100, entry((8,), 8)))
    (tmp_path / "m.index").write_bytes(table_of(pyarrow.compress(block, "snappy", asbytes=True), compression=1))
    (tmp_path / SHARD).write_bytes(bytes(8))
    assert_holds(load(tmp_path / "m"), {"w" * 100: np.zeros(8, np.uint8)})


@pytest.mark.parametrize("header", [{"big_endian": True}, {"version": {"min_consumer": 2}}])
def test_a_bundle_of_another_kind_is_refused(tmp_path, header):
    (tmp_path / "m.index").write_bytes(build_table({b"": BundleHeader(num_shards=1, **header).SerializeToString()}))
    with pytest.raises(errors.UnimplementedError, match="big-endian or of a later format"):
        load(tmp_path / "m")
