"""Tensors among NumPy's, Python's and pandas' values."""

import collections
import math

import numpy as np
import pandas as pd
import pytest

import eagerly as eg
import everyday
from eagerly._numpy.functions import FUNCTIONS
from eagerly.errors import FailedPreconditionError, UnimplementedError

M = np.array([[2.0, 0.5, -0.25], [0.5, 3.0, 1.0], [-0.25, 1.0, 4.0]])
UFUNCS = sorted({each for each in vars(np).values() if isinstance(each, np.ufunc)} - {np.isnat}, key=str)

# Each is given a matrix. A name alone is a call with only that.
CALLS = """
all any amax amin argmax argmin argsort around atleast_1d atleast_2d column_stack copy count_nonzero cumprod cumsum diag
diagonal diff flip fliplr flipud hstack imag max mean median min matrix_transpose nonzero ones_like prod ptp ravel real
round sort unique squeeze stack std sum trace transpose tril triu unstack var vstack where zeros_like concatenate
linalg.cholesky linalg.det linalg.eigvalsh linalg.inv linalg.matrix_norm linalg.norm linalg.pinv linalg.slogdet
linalg.svdvals linalg.vector_norm fft.fft fft.ifft fft.rfft fft.irfft
sum(m,0,keepdims=True) mean(m,1) std(m,0,ddof=1) cumsum(m,1) argmax(m,0) sort(m,None) round(m,1) round(m*90,-1)
reshape(m,-1) swapaxes(m,0,1) moveaxis(m,0,1) expand_dims(m,1) broadcast_to(m,(2,3,3)) broadcast_arrays(m,m[0])
append(m,m) append(m,M,0) split(m,3) split(m,[1],1) array_split(m,2) roll(m,1) tile(m,2) repeat(m,2) take(m,[1,4])
dot(m,m) dot(m,2) dot(M,m[0]) inner(m,m) outer(m,m) vdot(m,m) tensordot(m,m,1) einsum('ij,jk',m,M) diag(m[0])
where(m>1,m,0) clip(m,0,1) clip(m,max=1) full_like(m,2) empty_like(m)[:0] astype(m,int) isin(m,[1.0])
searchsorted(np.sort(m[0]),m) take_along_axis(m,np.argsort(m),1) bincount(np.argmax(m,0)) cumulative_sum(m,axis=0)
cumulative_prod(m,axis=1) linalg.solve(m,M) linalg.norm(m,1) linalg.norm(m,axis=0) linalg.norm(m,2,(1,0),True)
linalg.matrix_power(m,2) linalg.eigh(m)[0] linalg.svd(m)[1] linalg.qr(m)[1]**2 add.reduce(m) maximum.reduce(m,axis=1)
unique_all fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 linalg.matrix_rank linalg.lstsq(m[:,:2],M[0]) linalg.lstsq(m,m)
hsplit(m,3) vsplit(m,[1]) meshgrid(m[0],m[1]) multiply.accumulate(m) subtract.outer(m[0],m)
""".split()  # noqa: SIM905
QUESTIONS = [np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type]


def assert_same(found, expected, device=None):
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, device)
        return
    if device is not None:
        assert str(found.device) == device
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-12, atol=1e-12, strict=True)


@pytest.mark.parametrize("call", CALLS)
def test_a_numpy_function_stays_on_the_device_and_gives_numpys_answer(call, device):
    code = f"np.{call}" if "(" in call else f"np.{call}(m)"
    found, expected = (eval(code, {"np": np, "M": M, "m": m}) for m in (eg.asarray(M), M))
    assert_same(found, expected, device)


def test_every_function_that_eagerly_stands_in_for_is_tried():
    tried = {eval(f"np.{call.partition('(')[0]}") for call in (*CALLS, *everyday.CALLS, *everyday.WRITES)}
    assert set(FUNCTIONS) <= tried | set(QUESTIONS) | {np.allclose, np.array_equal}
    assert [ask(eg.asarray(M)) for ask in QUESTIONS] == [ask(M) for ask in QUESTIONS]


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float64])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_ufunc_gives_numpys_answer(dtype):
    operands = [np.abs(M).astype(dtype) + dtype(1), (M.T * 2).astype(dtype) ** 2 + dtype(1)]
    for ufunc in UFUNCS:
        given = [each.astype(dtype) for each in operands[: ufunc.nin]]
        try:
            expected = ufunc(*given)
        except TypeError:
            continue
        found = ufunc(*map(eg.asarray, given))
        for pair in zip(*([each] if ufunc.nout == 1 else each for each in (found, expected)), strict=True):
            # NumPy computes with bools in float16.
            np.testing.assert_allclose(*(np.array(each).astype(float) for each in pair), 1e-3, err_msg=str(ufunc))


@pytest.mark.parametrize("compiled", [lambda code: code, eg.function], ids=["eager", "traced"])
def test_numpys_functions_are_differentiated(device, compiled):
    slope = eg.grad(compiled(lambda x: x * np.sin(x)))(1.0)
    assert slope.item() == pytest.approx(math.sin(1) + math.cos(1))
    assert_same(eg.grad(compiled(lambda m: np.mean(M @ np.square(m))))(M), 2 * M * M.sum(0)[:, None] / 9)


LACKING = [
    lambda x: np.ldexp(x, 2),
    lambda x: np.logaddexp2(x, 0),
    np.i0,
    lambda x: np.var(x, where=M > 0),
    lambda x: np.interp(x, [0, 9], [0, 1], period=9),
]


@pytest.mark.parametrize("function", LACKING)
def test_a_function_that_eagerly_lacks_works_unless_it_would_cut_a_gradient_or_be_frozen(function, device):
    x = eg.asarray(M)
    assert_same(function(x), function(M))
    with pytest.raises(UnimplementedError, match="lose its gradient"):
        eg.grad(lambda x: x * function(x))(x)
    with pytest.raises(UnimplementedError, match="frozen"):
        eg.function(function)(x)
    assert_same(eg.grad(lambda x: x * function(eg.stop_gradient(x)))(x), np.broadcast_to(function(M), M.shape))


def test_a_tape_lets_numpy_ask_questions_but_not_take_the_elements(device):
    v, array = eg.Variable(M), np.zeros((3, 3))
    with eg.GradientTape():
        assert np.allclose(v * 1, M)
        for convert in (np.array, np.float64, math.sin, array.fill, lambda x: array.__setitem__((0, 0), x)):
            with pytest.raises((FailedPreconditionError, ValueError)) as caught:
                convert(v[0, 0])
            assert "gradient would be lost" in str(caught.value.__cause__ or caught.value)
        with pytest.raises(UnimplementedError, match="lose its gradient"):
            array += v
    assert not array.any()


def test_numpy_writes_to_arrays_and_to_tensors(device):
    array = alias = np.ones(2)
    array += eg.asarray([1.0, 2.0])
    assert array is alias
    assert array.tolist() == [2, 3]
    mean = np.asarray(source := np.mean(eg.asarray(array)))
    mean *= 2
    assert (mean, source.item()) == (5, 2.5)
    t = eg.zeros((2, 2))
    assert np.add(t, 1, out=t) is t
    np.add.at(t[0], [0, 0], 1)
    np.ldexp(eg.full(2, 1.0), 1, out=t[1])
    np.fill_diagonal(t[:, ::-1], 7)
    assert t.numpy().tolist() == [[3, 7], [7, 2]]


def test_a_singular_matrix_raises_numpys_error(device):
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(eg.zeros((2, 2)))


def test_scalars_are_keys_as_their_numbers_are(device):
    t = eg.asarray([1, 1, 2])
    assert collections.Counter(t) == {1: 2, 2: 1}
    assert {1: "one"}[t[0]] == "one"
    assert (2 in t, 3 in t, 1 in eg.eye(2)) == (True, False, True)
    assert collections.Counter(eg.argmax(row) for row in eg.ones((2, 2))) == {0: 2}


async def test_elements_are_keys_under_an_event_loop_too():
    assert collections.Counter(eg.asarray([1, 1, 2])) == {1: 2, 2: 1}


def test_text_comes_back_as_text_and_other_bytes_survive(device):
    words = eg.asarray(["a", "é"])
    assert (words.numpy() == "é").tolist() == [False, True]
    merged = pd.DataFrame({"key": words.numpy(), "n": [1, 2]}).merge(pd.DataFrame({"key": ["é"]}))
    assert merged["n"].tolist() == [2]
    raw = eg.asarray([b"\xff\x00"])
    assert raw.item().encode(errors="surrogateescape") == b"\xff\x00"
    assert (eg.asarray(raw.numpy()) == raw).item()


def test_pandas_writes_a_scalars_value_and_never_takes_a_mask_for_positions(device):
    loss = eg.asarray(0.1) + 0
    assert f"{loss}" == "0.1"
    assert pd.DataFrame([{"step": 1, "loss": loss}]).to_csv(index=False) == "step,loss\n1,0.1\n"
    table, mask = pd.DataFrame({"n": [5, 6, 7]}), eg.asarray([False, False, True])
    with pytest.raises(TypeError, match="pass its numpy"):
        table.iloc[mask]
    assert table.iloc[mask.numpy()]["n"].tolist() == table.iloc[eg.asarray([2])]["n"].tolist() == [7]
    assert (table["n"] + eg.arange(3)).tolist() == [5, 7, 9]


METHODS = """sum(0) mean() std(ddof=1) var(1) min() max(0) argmin() argmax(1) prod() any() all(0) cumsum()
astype(int) copy() clip(0,1) round(1) dot(M) ravel() flatten() squeeze()
transpose() transpose(1,0) swapaxes(0,1) real imag""".split()  # noqa: SIM905


@pytest.mark.parametrize("hold", [eg.asarray, eg.Variable])
def test_tensors_and_variables_have_numpys_methods(hold, device):
    m = hold(M)
    for call in METHODS:
        assert_same(eval(f"m.{call}"), eval(f"M.{call}"), device)
    assert (m.tolist(), m.nbytes, round(np.mean(m), 2)) == (M.tolist(), M.nbytes, round(M.mean(), 2))


def test_a_write_that_numpy_would_pass_on_and_eagerly_cannot_is_refused():
    t = eg.zeros((2, 2), dtype=eg.complex64)
    for part in (np.einsum("ii->i", t), np.diagonal(t), t.real[0], np.broadcast_to(t, (1, 2, 2))):
        with pytest.raises(eg.errors.InvalidArgumentError, match="read-only"):
            part[...] += 1
