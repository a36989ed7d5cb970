"""Values that the checkpoint tests store, and their comparison."""

import ml_dtypes
import numpy as np

NUMERIC = [
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(ml_dtypes.bfloat16, np.float16, np.float32, np.float64, np.complex64, np.complex128),
]


def every_kind():
    """Arrays of every dtype, with arbitrary bits, NaN payloads among them, and of awkward shapes."""
    random = np.random.default_rng(0)
    arrays = {
        np.dtype(kind).name: np.frombuffer(random.bytes(600 * np.dtype(kind).itemsize), kind).reshape(20, 3, 10)
        for kind in NUMERIC
    }
    return arrays | {
        "bool": np.array([[True, False, True]]),
        "strings": np.array([[b"", b"a\0"], [b"\xff" * 300, "né".encode()]], object),
        "one string": np.array(b"alone", object),
        "no strings": np.empty((0, 2), object),
        "scalar": np.array(7, np.int64),
        "empty": np.empty((3, 0), np.float32),
        "größe [1]": np.arange(12.0).reshape(3, 4).T,
    }


def blank(array):
    return np.full(array.shape, b"?" if array.dtype == object else 0, array.dtype)


def as_bytes(element):
    return element.encode(errors="surrogateescape") if isinstance(element, str) else element


def assert_same_bits(found, expected):
    found, expected = (np.array(x, object) if isinstance(x, bytes | str) else np.asarray(x) for x in (found, expected))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert list(map(as_bytes, found.flat)) == list(map(as_bytes, expected.flat))
    else:
        assert found.tobytes() == expected.tobytes()


def assert_holds(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert_same_bits(found[name], array)


def names_in(directory):
    return sorted(path.name for path in directory.iterdir())
