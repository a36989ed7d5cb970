import numpy as np
import pytest
import zarr

import eagerly as eg
from eagerly import errors

CUBE = np.arange(7 * 5 * 6.0).reshape(7, 5, 6)


@pytest.mark.parametrize(
    "options",
    [{"zarr_format": 2}, {"zarr_format": 2, "order": "F"}, {}, {"shards": (4, 4, 6)}, {"compressors": None}],
    ids=str,
)
def test_the_librarys_arrays_are_read_and_replaced(tmp_path, options):
    path = tmp_path / "x.zarr"
    zarr.create_array(path, data=CUBE.astype(">f8"), chunks=(2, 2, 3), **options)
    assert eg.io.info(path)[:2] == (CUBE.shape, np.float64)
    np.testing.assert_array_equal(eg.io.load(path).numpy(), CUBE, strict=True)
    np.testing.assert_array_equal(eg.io.load(path, rows=slice(1, 6, 2), columns=3).numpy(), CUBE[1:6:2, 3])
    eg.io.save(path, CUBE[0])
    np.testing.assert_array_equal(zarr.open_array(path)[...], CUBE[0])
    assert sum(each.is_file() for each in path.rglob("*")) == 2


@pytest.mark.parametrize(
    "array",
    [np.array(1.5), np.zeros((0, 3)), np.array([True, False]), np.array([1j]), np.array(["2024-01-31"], "M8[D]")],
    ids=str,
)
def test_dtypes_and_shapes(tmp_path, array):
    for _ in range(3):
        eg.io.save(tmp_path / "x.zarr", array)
        np.testing.assert_array_equal(zarr.open_array(tmp_path / "x.zarr")[...], array, strict=True)
        np.testing.assert_array_equal(eg.io.load(tmp_path / "x.zarr").numpy(), array, strict=True)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_a_group_is_read_by_key_and_is_never_replaced(tmp_path, version):
    group = zarr.create_group(path := tmp_path / "x.zarr", zarr_format=version)
    group.create_array("inner/cube", data=CUBE)
    group.create_array("names", shape=(2,), dtype=str)[:] = ["a", "bé"]
    group.create_array("unwritten", shape=(2,), dtype="int8", fill_value=7)
    with pytest.raises(errors.FailedPreconditionError, match="holds a group"):
        eg.io.save(path, CUBE)
    zarr.consolidate_metadata(path)
    with pytest.raises(errors.FailedPreconditionError, match="consolidated metadata"):
        eg.io.save(path / "inner/cube", -CUBE, format="zarr")
    assert eg.io.keys(path) == ["inner/cube", "names", "unwritten"]
    loaded = eg.io.load(path, eg.io.keys(path))
    assert [each.numpy().tolist() for each in loaded.values()] == [CUBE.tolist(), ["a", "bé"], [7, 7]]


def test_errors_name_their_causes(tmp_path):
    path = tmp_path / "x.zarr"
    with pytest.raises(errors.NotFoundError, match="no Zarr array"):
        eg.io.load(path)
    with pytest.raises(errors.InvalidArgumentError, match="one array at a time"):
        eg.io.save(path, {"a": CUBE})
    eg.io.save(path, CUBE + 0.5)
    with pytest.raises(errors.InvalidArgumentError, match="row 0"):
        eg.io.load(path, dtype="int32")
    (path / "c/0/0/0").write_bytes(b"damaged")
    with pytest.raises(errors.DataLossError, match="damaged"):
        eg.io.load(path)
    (path / "notes.txt").write_text("mine")
    with pytest.raises(errors.FailedPreconditionError, match="other files"):
        eg.io.save(path, CUBE)
