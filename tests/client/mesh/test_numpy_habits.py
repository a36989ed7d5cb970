"""Statements that NumPy programs take for granted give NumPy's values, on uneven and empty pieces."""

import numpy as np
import pytest

import eagerly as eg
from everyday import ARRAYS


def check(mesh, program):
    """Runs statements, and compares the expression on their last line."""
    *statements, last = program.split("; ")
    found = []
    for place in (np.copy, lambda x: mesh.join([x[:2], x[:0], x[2:]])):
        names = {"np": np} | {name: place(ARRAYS[name]) for name in "vwka"}
        exec("\n".join(statements), names)
        found.append(eval(last, names))
    expected, result = found
    assert isinstance(result, eg.Tensor)
    np.testing.assert_allclose(result.numpy(), expected, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize(
    "program",
    [
        "t, times = 0, []; for _ in range(3): t += 0.5 / abs(v).max();times.append(t); np.stack(times)",
        "best = v.min(); old = best; best -= 1; old - best",
        "t = start = v[3]; t *= 2; start",
        "t = start = v @ w; t += 1; start",
        "t = start = (-np.sqrt(w.sum())).copy(); t += 1; start",
        "t = start = k.mean(); t += w[0]; t - start",
        "mean = k.sum(); mean /= len(k); mean",
        "total = v.sum(); total += w; total",
        "v[3] += v[4]; v",
        "t = same = np.zeros_like(v[0]); t += 1; same",
        "t = same = v[v > 0]; t += 1; same",
    ],
)
def test_an_in_place_operator_changes_arrays_but_not_scalars(program, mesh):
    check(mesh, program)


@pytest.mark.parametrize(
    "program",
    [
        "np.fft.rfft((v * 999).astype(np.int16))",
        "np.fft.fft2(a > 0)",
        "np.linalg.svd(abs(a * 50).astype(np.uint8))[1]",
        "np.linalg.norm((a * 30).astype(np.int8), axis=0)",
        "np.where(v > 0, 0.1, 0.7) * w",
        "np.where(v > 0, 0.1, 0)",
    ],
)
def test_narrow_integers_and_python_floats_keep_numpys_digits(program, mesh):
    check(mesh, program)


def test_those_digits_leave_a_float32_program_float32(mesh):
    x = mesh.shard(np.arange(6, dtype=np.float32))
    narrow = x.astype(np.int16)
    found = [np.where(x > 2, 0.1, 0.7), np.linalg.norm(narrow), abs(np.fft.fft(narrow))]
    assert [(x * each).dtype for each in found] == [np.float32] * 3


@pytest.mark.parametrize(
    "program",
    [
        "(v > 0) + (w > 0.5)",
        "True + (v > 0)",
        "m = v > 0; m += w > 0.5; m",
        "m = a > 1; m @ m.T",
        "m = a > 1; np.dot(m.T, m[:, 0])",
        "np.abs(v > 0)",
    ],
)
def test_masks_add_and_multiply(program, mesh):
    check(mesh, program)


@pytest.mark.parametrize(
    "program",
    [
        "m = a > 0; m[0] = 1; m[1:3, 2] = 0; m",
        "m = a > 0; m[1:3, :3] = [[0, 1, 0], [1, 1, 0]]; m",
        "k[v > 0] = 1e6; k",
        "k[:4] = np.ones(4); k",
    ],
)
def test_a_write_takes_numbers_that_fit_exactly(program, mesh):
    check(mesh, program)


@pytest.mark.parametrize("make", [eg.asarray, eg.Variable])
@pytest.mark.parametrize(("dtype", "wrong"), [(bool, 2), (bool, 0.5), (int, np.nan), (int, 1e30), (np.uint8, -1.0)])
def test_a_write_refuses_numbers_that_do_not(make, dtype, wrong):
    x = make(np.zeros(2, dtype))
    x[0] = 1.0
    with pytest.raises(ValueError, match="cannot store"):
        x[1] = wrong
    assert x.tolist() == [1, 0]


@pytest.mark.parametrize(
    "program",
    [
        "a.flat[::7] += 1; a",
        "a.T.flat[[1, 20]] = 5; a",
        "a.flat[3:30]",
        "part = a.flat[:4]; part += 1; a",
        "v.compress(w > 0.5)",
        "v.partition(3); v[3]",
        "v.put([0, 9], [1, 2]); v",
        "k.astype(float, order='C', casting='safe')",
        "np.zeros_like(a, order='F')",
        "np.cbrt(v * 1e200)",
        "np.floor(np.cbrt((k - 2) ** 3 * 1000))",
        "np.stack(np.modf(v * 3))",
    ],
)
def test_methods_and_ufuncs_stay_on_the_mesh(program, mesh):
    check(mesh, program)


@pytest.mark.parametrize(
    "program",
    [
        *(f"k.astype(np.uint8) {how} {number}" for how in ("<", "<=", ">", ">=", "==", "!=") for number in (300, -1)),
        "300 > k.astype(np.int8)",
        "np.less(-(2**70), k)",
        "v.view(np.int64)",
        "a.view(np.uint16)",
        "a.view(np.uint8).view(np.float64)",
        "v[3].view(np.int64)",
        "(v > 0).view(np.int8)",
        "(v > 0).view(np.int8).view(bool)",
        "k.view('m8[s]').view(np.int32)",
        "v.view()[1] = 7; v",
    ],
)
def test_comparisons_beyond_a_dtype_and_views_of_bytes(program, mesh):
    check(mesh, program)


def test_items_and_bytes_are_numpys(mesh):
    array = np.arange(24.0).reshape(2, 3, 4)
    x = mesh.shard(array)
    for position in [(7,), (-1,), (1, 2, 3), ((0, -1, 2),), (np.int64(13),)]:
        assert x.item(*position) == array.item(*position) and type(x.item(*position)) is float
    assert x[0, 0].item(2) == 2 and x[0, 0, 1].item(0) == x[0, 0, 1].item(()) == 1
    assert [x.T.tobytes(), x.tobytes("F")] == [array.T.tobytes(), array.tobytes("F")]
    for mistake, kind in [
        (lambda: x.item(24), IndexError),
        (lambda: x.item(0, 1), ValueError),
        (lambda: x.item(1.0), TypeError),
        (lambda: x[..., :3].view(np.complex128), ValueError),
        (lambda: x[0, 0, 0].view(np.uint8), ValueError),
        (lambda: x.view(np.int64).fill(0), ValueError),
    ]:
        with pytest.raises(kind):
            mistake()
