import decimal
import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly import errors
from eagerly_core.formats import packed, parquet

TABLE = np.random.default_rng(0).normal(size=(23, 4))
NAMES = ["a", "b", "c", "d"]

# Each is written by the format's own library.
WRITERS = {
    "plain.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "big-endian.npy": lambda path, x: np.save(path, x.astype(x.dtype.newbyteorder(">"))),
    "stored.npz": lambda path, x: np.savez(path, x=x),
    "compressed.npz": lambda path, x: np.savez_compressed(path, x=np.asfortranarray(x)),
    "model.safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path),
    "groups.parquet": lambda path, x: pq.write_table(pa.table(list(x.T), NAMES), path, row_group_size=len(x) // 4),
    "text.csv": lambda path, x: np.savetxt(path, x, delimiter=","),
    "text.txt.gz": np.savetxt,
}


@pytest.fixture(scope="module", params=WRITERS)
def table(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("data [1]") / request.param
    WRITERS[request.param](path, TABLE)
    return path


def assert_same(tensor, expected):
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(tensor.numpy(), expected)


def test_a_device_loads_its_rows_with_a_known_shape_and_dtype(device, table):
    shard = eg.io.load(table, rows=(5, 17))
    assert str(shard.device) == device
    assert_same(shard, TABLE[5:17])
    assert_same(eg.io.load(table, dtype=eg.float32), TABLE.astype(np.float32))
    assert eg.io.info(table)[:2] == ((23, 4), eg.float64)


bounds = st.none() | st.integers(-30, 30)
slices = st.builds(slice, bounds, bounds, st.none() | st.integers(1, 7))


@given(rows=slices, columns=st.none() | slices | st.integers(-4, 3) | st.lists(st.integers(-4, 3), max_size=5))
def test_rows_and_columns_select_as_in_numpy(table, rows, columns):
    with pytest.MonkeyPatch.context() as patch:
        for module in (packed, parquet):
            patch.setattr(module, "BLOCK", 100)
        assert_same(
            eg.io.load(table, rows=rows, columns=columns), TABLE[rows][:, slice(None) if columns is None else columns]
        )


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.startswith("text")])
def test_a_shard_takes_memory_for_itself_and_not_for_the_file(tmp_path, name):
    whole = np.zeros((1_500_000, 4))
    WRITERS[name](tmp_path / name, whole)
    tracemalloc.start()
    try:
        eg.io.load(tmp_path / name, rows=(100_000, 150_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < whole.nbytes / 3


ARRAYS = {
    "scalar": np.array(3, np.int16),
    "empty": np.zeros((0, 3), np.float32),
    "mask": np.array([True, False]),
    "layer/cube": np.arange(24, dtype=np.uint64).reshape(2, 3, 4).transpose(2, 0, 1),
    "half": np.array([0.5, np.inf, np.nan], np.float16),
}


@pytest.mark.parametrize(("name", "read"), [("a.npz", np.load), ("a.safetensors", safetensors.numpy.load_file)])
def test_a_saved_dict_is_read_by_the_formats_library_and_by_key(device, tmp_path, name, read):
    path = tmp_path / "new directory" / name
    eg.io.save(path, {key: eg.asarray(array) for key, array in ARRAYS.items()})
    theirs, ours = dict(read(path)), eg.io.load(path, key=eg.io.keys(path))
    assert theirs.keys() == ours.keys() == ARRAYS.keys()
    for key, array in ARRAYS.items():
        np.testing.assert_array_equal(theirs[key], array, strict=True)
        assert_same(ours[key], array)
    with pytest.raises(errors.InvalidArgumentError, match=r"5 arrays; pass key=.*'mask'"):
        eg.io.load(path)
    with pytest.raises(errors.NotFoundError, match=r"no key 'x'.*'mask'"):
        eg.io.load(path, "x")
    with pytest.raises(errors.InvalidArgumentError, match="no rows"):
        eg.io.load(path, "scalar", rows=(0, 1))


def test_bfloat16_safetensors(device, tmp_path):
    weights = TABLE.astype(eg.bfloat16)
    safetensors.numpy.save_file({"w": weights}, tmp_path / "theirs.safetensors", metadata={"format": "pt"})
    assert_same(eg.io.load(tmp_path / "theirs.safetensors", "w", rows=range(2, 9)), weights[2:9])
    assert_same(eg.io.load(tmp_path / "theirs.safetensors", "w", dtype="float32"), weights.astype(np.float32))
    eg.io.save(tmp_path / "ours.safetensors", {"w": weights})
    ((_, stored),) = safetensors.deserialize((tmp_path / "ours.safetensors").read_bytes())
    assert (stored["dtype"], bytes(stored["data"])) == ("BF16", weights.tobytes())


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("t.csv", lambda path: np.loadtxt(path, delimiter=",", skiprows=1)),
        ("t.TSV", lambda path: np.loadtxt(path, delimiter="\t", skiprows=1)),
        ("t.parquet", lambda path: np.column_stack(pq.read_table(path).columns)),
    ],
)
def test_a_saved_table_keeps_every_bit_and_its_names(device, tmp_path, name, read):
    eg.io.save(tmp_path / name, eg.asarray(TABLE), columns=NAMES)
    np.testing.assert_array_equal(read(tmp_path / name), TABLE)
    assert eg.io.info(tmp_path / name).columns == tuple(NAMES)
    assert_same(eg.io.load(tmp_path / name, columns=["d", "a"]), TABLE[:, [3, 0]])
    with pytest.raises(errors.NotFoundError, match="no column 'e'; its columns are 'a'"):
        eg.io.load(tmp_path / name, columns="e")


@pytest.mark.parametrize("name", ["s.npy", "s.csv", "s.parquet"])
def test_strings_are_saved_and_loaded(tmp_path, name):
    words = np.array([["naïve", 'say "a,b"'], ["x", "two\nlines"]], object)
    eg.io.save(tmp_path / name, words, columns=None if name == "s.npy" else ["p", "q"])
    assert_same(eg.io.load(tmp_path / name, dtype="string"), words)


def test_parquet_columns_that_are_not_numbers_are_named(tmp_path):
    path = tmp_path / "t.parquet"
    columns = {"id": [2**60 + 1, 2], "age": [30, None], "city": ["Oslo", "Rome"], "__index_level_0__": [7, 9]}
    pq.write_table(pa.table(columns), path)
    assert eg.io.info(path) == ((2, 3), None, ("id", "age", "city"))
    assert_same(eg.io.load(path, columns="id"), np.array([2**60 + 1, 2]))
    assert_same(eg.io.load(path, columns="age", missing=-1), np.array([30, -1]))
    assert_same(eg.io.load(path, columns="age", missing=np.nan), np.array([30, np.nan]))
    with pytest.raises(errors.InvalidArgumentError, match=r"'city' holds text.*columns="):
        eg.io.load(path)
    with pytest.raises(errors.InvalidArgumentError, match=r"row 1, column 'age'.*missing="):
        eg.io.load(path, columns="age").numpy()


@pytest.mark.parametrize(("value", "dtype"), [(1.5, "int32"), (300, "uint8"), (-1, "uint64"), (1e300, "float32")])
def test_a_dtype_that_would_change_a_number_is_refused(tmp_path, value, dtype):
    np.save(tmp_path / "a.npy", [1, value])
    with pytest.raises(errors.InvalidArgumentError, match=f"row 1: .* does not fit in {dtype}"):
        eg.io.load(tmp_path / "a.npy", dtype=dtype)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(device, tmp_path):
    objects = np.array([Marker(tmp_path / "ran")], object)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", objects)
    (tmp_path / "b.npy").write_bytes(pickle.dumps(objects))
    for name, message in [("a.npy", "pickled"), ("a.npz", "pickled"), ("b.npy", "not an npy file")]:
        with pytest.raises(errors.EagerlyError, match=message):
            eg.io.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "text.csv"])
@pytest.mark.parametrize("kept", [0.05, 0.5, 0.99])
def test_a_truncated_file_is_data_loss(tmp_path, name, kept):
    WRITERS[name](path := tmp_path / name, TABLE)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(errors.DataLossError, match=name):
        eg.io.load(path)


def test_false_lengths_are_not_allocated(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (1 << 40,)})
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    (tmp_path / "a.safetensors").write_bytes((1 << 50).to_bytes(8, "little") + b"{}")
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.filelist[0].file_size += 8 << 40
    for path in tmp_path.iterdir():
        with pytest.raises(errors.DataLossError, match=path.name):
            eg.io.load(path)


def test_an_altered_npz_fails_its_checksum(tmp_path):
    values = np.arange(10_000.0)
    np.savez(path := tmp_path / "a.npz", values)
    path.write_bytes(path.read_bytes().replace(values[9000].tobytes(), values[1].tobytes()))
    with pytest.raises(errors.DataLossError, match="CRC"):
        eg.io.load(path)


def test_a_failed_save_leaves_the_old_file(device, tmp_path):
    eg.io.save(tmp_path / "a.npz", TABLE)
    with pytest.raises(errors.InvalidArgumentError, match="bfloat16"):
        eg.io.save(tmp_path / "a.npz", {"fine": TABLE[0], "not": TABLE.astype(eg.bfloat16)})
    assert_same(eg.io.load(tmp_path / "a.npz"), TABLE)
    assert eg.io.glob(tmp_path / "*") == [str(path) for path in tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": [1, 5]}, "rows= must be"),
        ({"rows": slice(None, None, -1)}, "goes forward"),
        ({"columns": [True, False]}, "columns= must be"),
        ({"columns": 4}, "no column 4"),
        ({"sep": ";"}, "no option sep="),
        ({"delimiter": ";"}, "delimiter= does not apply"),
        ({"encoding": "rot13"}, "encoding= must be"),
        ({"format": "xlsx"}, "one of npy"),
        ({"key": 3}, "a key is a string"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    np.save(tmp_path / "a.npy", TABLE)
    with pytest.raises(errors.InvalidArgumentError, match=message):
        eg.io.load(tmp_path / "a.npy", **arguments)


BIG = 1234567890123456789


@pytest.mark.parametrize(
    ("columns", "arguments", "expected"),
    [
        ([pa.array([decimal.Decimal(BIG)])], {"dtype": "int64"}, [[BIG]]),
        ([pa.array([decimal.Decimal(f"{BIG}.00"), None])], {"dtype": "uint64", "missing": 0}, [[BIG], [0]]),
        ([pa.array([decimal.Decimal("0.25")])], {}, [[0.25]]),
        ([pa.array([decimal.Decimal(BIG)])], {}, "would round"),
        ([pa.array([decimal.Decimal(f"{BIG}.5")])], {"dtype": "int64"}, "does not fit"),
        ([pa.array([-BIG]), pa.array([BIG], pa.uint64())], {}, [[-BIG, BIG]]),
        ([pa.array([BIG]), pa.array([2**64 - 1], pa.uint64())], {}, [[BIG, 2**64 - 1]]),
        ([pa.array([-1]), pa.array([2**64 - 1], pa.uint64())], {}, "does not fit"),
        ([pa.array([BIG, None])], {"missing": -1}, [[BIG], [-1]]),
        ([pa.array([BIG, None])], {"missing": np.nan}, "would round"),
        ([pa.array([2**63 - 1]), pa.array([0.5])], {}, "would round"),
        ([pa.array([BIG]), pa.array([0.5])], {"dtype": "float64"}, [[float(BIG), 0.5]]),
    ],
)
def test_a_parquet_integer_is_read_exactly_or_refused(device, tmp_path, columns, arguments, expected):
    pq.write_table(pa.table(columns, NAMES[: len(columns)]), path := tmp_path / "t.parquet")
    if isinstance(expected, str):
        with pytest.raises(errors.InvalidArgumentError, match=f"row 0, column 'a': .*{expected}"):
            eg.io.load(path, **arguments).numpy()
    else:
        assert eg.io.load(path, **arguments).numpy().tolist() == expected


def test_python_numbers_are_saved_exactly(device, tmp_path):
    eg.io.save(tmp_path / "t.csv", {"id": [BIG], "time": [1700000060.0]})
    assert (tmp_path / "t.csv").read_text() == f"id,time\n{BIG},1700000060.0\n"
