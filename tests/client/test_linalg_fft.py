"""eg.linalg and eg.fft against array-api-strict, and eg.einsum and lstsq against NumPy."""

import inspect
import math

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eagerly as eg
from eagerly.errors import InvalidArgumentError
from support import T1

REAL, COMPLEX = [np.float32, np.float64], [np.complex64, np.complex128]
FLOATING = REAL + COMPLEX
NUMERIC = [*FLOATING, np.int8, np.int64]
NORMS = ["backward", "ortho", "forward"]


def array(rng, shape, dtype):
    if np.dtype(dtype).kind == "i":
        return rng.integers(-5, 6, shape).astype(dtype)
    values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    return np.asarray(values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


class Case:
    """Seeded choices for one call. Without `edges`, arrays are small, not empty, and in double precision."""

    def __init__(self, seed, edges=True):
        self.rng, self.edges = np.random.default_rng(seed), edges
        self.stack = self.pick((), (), (2,), *[(2, 1), (0,)] * edges)
        self.rows, self.columns = (self.pick(*[0, 1, 4] * edges, 2, 3) for _ in range(2))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def array(self, *shape, dtypes=FLOATING):
        doubles = [dtype for dtype in dtypes if dtype in (np.float64, np.complex128)]
        return array(self.rng, shape, self.pick(*(dtypes if self.edges else doubles)))

    def matrix(self, dtypes=FLOATING, least=0):
        return self.array(*self.stack, max(self.rows, least), max(self.columns, least), dtypes=dtypes)

    def square(self):
        x = self.array(*self.stack, self.rows, self.rows)
        return x + np.diag(4 * np.arange(1, self.rows + 1)).astype(x.dtype)

    def positive(self):
        x = self.square()
        return x @ x.mT.conj()

    def signal(self, dtypes):
        return self.array(*self.stack[:1], self.pick(2, 3), self.pick(2, 3, 4), dtypes=dtypes)

    def pair(self, first, second):
        dtypes = self.pick(FLOATING, [np.int8, np.int64]) if self.edges else FLOATING
        return [self.array(*first, dtypes=dtypes), self.array(*second, dtypes=dtypes)]


def one_axis(dtypes):
    return lambda c: ([c.signal(dtypes)], {"n": c.pick(None, 2, 5), "axis": c.pick(-1, -2), "norm": c.pick(*NORMS)})


def many_axes(dtypes):
    choices = [{"axes": (-1, -2)}, {"axes": (-2, -1), "s": (4, 3)}, {"axes": (-1, -2), "s": (-1, 2)}]
    return lambda c: (
        [x := c.signal(dtypes)],
        {**c.pick(*choices, *[{}] * bool(x.size)), "norm": c.pick(*NORMS)},
    )


def shifts(c):
    return [c.matrix()], {"axes": c.pick(None, -1, (0, -1))}


def frequencies(c):
    return [c.pick(1, 4, 5)], {"d": c.pick(1.0, 0.25), "dtype": c.pick(*REAL)}


CALLS = {
    "linalg.cholesky": lambda c: ([c.positive()], {"upper": c.pick(False, True)}),
    "linalg.cross": lambda c: (c.pair((*c.stack, 3, 3), (3, 3)), {"axis": c.pick(-1, -2)}),
    "linalg.det": lambda c: ([c.square()], {}),
    "linalg.diagonal": lambda c: ([c.matrix(NUMERIC)], {"offset": c.pick(0, 1, -1, *[9] * c.edges)}),
    "linalg.eig": lambda c: ([c.square()], {}),
    "linalg.eigh": lambda c: ([c.positive()], {}),
    "linalg.eigvals": lambda c: ([c.square()], {}),
    "linalg.eigvalsh": lambda c: ([c.positive()], {}),
    "linalg.inv": lambda c: ([c.square()], {}),
    "linalg.matmul": lambda c: (c.pair((*c.stack, c.rows, 2), (2, c.columns)), {}),
    "linalg.matrix_norm": lambda c: (
        [c.matrix(least=1)],
        {"keepdims": c.pick(False, True), "ord": c.pick("fro", "nuc", 1, 2, math.inf, -1, -2, -math.inf)},
    ),
    "linalg.matrix_power": lambda c: ([c.square() / 8, c.pick(-3, 0, 1, 2, 5)], {}),
    "linalg.matrix_rank": lambda c: ([c.matrix(least=1)], {"rtol": c.pick(None, 0.5, np.full(c.stack, 0.3))}),
    "linalg.matrix_transpose": lambda c: ([c.matrix(NUMERIC)], {}),
    "linalg.outer": lambda c: (c.pair((c.rows,), (c.columns,)), {}),
    "linalg.pinv": lambda c: ([c.matrix()], {"rtol": c.pick(None, *[0.5, np.full(c.stack, 0.3)] * c.edges)}),
    "linalg.qr": lambda c: ([c.matrix()], {"mode": c.pick("reduced", *["complete"] * c.edges)}),
    "linalg.slogdet": lambda c: ([c.square()], {}),
    "linalg.solve": lambda c: ([c.square(), c.array(*c.pick((c.rows,), (c.rows, 2), (2, 1, 1, c.rows, 1)))], {}),
    "linalg.svd": lambda c: ([c.matrix()], {"full_matrices": c.pick(False, True)}),
    "linalg.svdvals": lambda c: ([c.matrix()], {}),
    "linalg.tensordot": lambda c: (c.pair((c.rows, 2), (2, c.columns)), {"axes": c.pick(0, 1)}),
    "linalg.trace": lambda c: ([c.matrix(NUMERIC)], {"offset": c.pick(0, -1), "dtype": c.pick(None, np.complex128)}),
    "linalg.vecdot": lambda c: (c.pair((*c.stack, c.rows), (c.rows,)), {}),
    "linalg.vector_norm": lambda c: (
        [c.matrix(least=1)],
        {"axis": c.pick(-1, (-2, -1)), "keepdims": c.pick(False, True), "ord": c.pick(2, 1, 0, 3, -1.5, math.inf)},
    ),
    **{f"fft.{name}": one_axis(COMPLEX) for name in ("fft", "ifft", "irfft", "hfft")},
    **{f"fft.{name}": one_axis(REAL) for name in ("rfft", "ihfft")},
    **{f"fft.{name}": many_axes(COMPLEX) for name in ("fftn", "ifftn", "irfftn")},
    "fft.rfftn": many_axes(REAL),
    "fft.fftshift": shifts,
    "fft.ifftshift": shifts,
    "fft.fftfreq": frequencies,
    "fft.rfftfreq": frequencies,
}


def find(namespace, name):
    extension, function = name.split(".")
    return getattr(getattr(namespace, extension), function)


def call(namespace, name, args, keywords):
    def convert(value):
        if isinstance(value, np.ndarray):
            return namespace.asarray(value)
        return getattr(namespace, value.__name__) if isinstance(value, type) else value

    return find(namespace, name)(*map(convert, args), **{key: convert(value) for key, value in keywords.items()})


def test_the_extensions_are_whole_and_have_the_standard_signatures():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    for extension in ("linalg", "fft"):
        names = {name for name, _ in inspect.getmembers(getattr(strict, extension), inspect.isfunction)}
        for name in (names & {"eig", "eigvals"}) | set(getattr(strict, extension).__all__):
            full = f"{extension}.{name}"
            assert full in CALLS
            assert parameters(find(eg, full)) == parameters(find(strict, full)), full


@pytest.mark.parametrize("name", CALLS)
def test_results_match_array_api_strict(name, device):
    for seed in range(30):
        args, keywords = CALLS[name](Case(seed))
        found, expected = call(eg, name, args, keywords), call(strict, name, args, keywords)
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
        for ours, theirs in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
            theirs = np.from_dlpack(theirs)
            assert (ours.shape, ours.dtype, str(ours.device)) == (theirs.shape, theirs.dtype, device), seed
            single = any(getattr(x, "dtype", None) in (np.float32, np.complex64) for x in [*args, theirs])
            tolerance = 1e-4 if single else 1e-10
            np.testing.assert_allclose(ours.numpy(), theirs, tolerance, tolerance, err_msg=f"{seed=}", strict=True)


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith("freq")])
def test_work_stays_on_the_inputs_device_and_traces_with_unknown_sizes(name, ctx):
    for seed in range(3):
        args, keywords = CALLS[name](Case(seed, edges=False))
        keywords = {key: value for key, value in keywords.items() if not isinstance(value, np.ndarray)}
        tensors = [eg.asarray(x, device=T1) for x in args if isinstance(x, np.ndarray)]

        def function(*given, args=args, keywords=keywords):
            results = call(eg, name, [*given, *args[len(given) :]], keywords)
            return list(results) if isinstance(results, tuple) else [results]

        with eg.transfer_guard("disallow"):
            expected = function(*tensors)
        traced = eg.function(function, input_signature=[eg.TensorSpec((None,) * x.ndim, x.dtype) for x in tensors])
        for found, wanted in zip(traced(*tensors), expected, strict=True):
            assert str(wanted.device) == T1
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-12, strict=True)


def without_phases(name, results):
    """Singular vectors and eigenvectors have an arbitrary phase, so only some functions of them have a gradient."""
    if name == "linalg.svd":
        u, s, vh = results
        k = s.shape[-1]
        spare = [u[..., k:] @ eg.conj(u[..., k:]).mT, eg.conj(vh[..., k:, :]).mT @ vh[..., k:, :]]
        return [(u[..., :k] * np.arange(1.0, k + 1)) @ vh[..., :k, :], s, *spare]
    if name in ("linalg.eig", "linalg.eigh"):
        return [results[0], results[1][..., :1, :] * eg.conj(results[1])]
    return results if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith(("freq", "rank"))])
def test_gradients_of_real_and_complex_inputs_match_a_difference_along_a_random_direction(name):
    for seed in range(12):
        args, keywords = CALLS[name](Case(seed, edges=False))
        rng = np.random.default_rng(seed + 100)
        arrays = [x for x in args if isinstance(x, np.ndarray)]
        directions = [array(rng, x.shape, x.dtype) for x in arrays]

        def loss(step, args=args, keywords=keywords, arrays=arrays, directions=directions):
            moved = [x + step * direction for x, direction in zip(arrays, directions, strict=True)]
            results = without_phases(name, call(eg, name, moved + args[len(moved) :], keywords))
            weights = np.random.default_rng(0)
            return sum(eg.sum(eg.real(y * array(weights, y.shape, y.dtype))) for y in results)

        step = eg.asarray(np.float64(0))
        with eg.GradientTape() as tape:
            tape.watch(step)
            value = loss(step)
        slope = tape.gradient(value, step)
        difference = (loss(step + 1e-6) - loss(step - 1e-6)).item() / 2e-6
        assert (0 if slope is None else slope.item()) == pytest.approx(difference, rel=1e-5, abs=1e-5), seed


@pytest.mark.parametrize(("shape", "rank"), [((7, 3), 3), ((3, 7), 3), ((6, 4), 2)])
@pytest.mark.parametrize("columns", [(), (2,)])
def test_lstsq_matches_numpy_whatever_the_rank(shape, rank, columns, device):
    rng = np.random.default_rng(0)
    for dtype in (np.float64, np.complex128):
        a = array(rng, (shape[0], rank), dtype) @ array(rng, (rank, shape[1]), dtype)
        b = array(rng, (shape[0], *columns), dtype)
        found, (solution, _, _, singular) = eg.linalg.lstsq(eg.asarray(a), b), np.linalg.lstsq(a, b)
        np.testing.assert_allclose(found.solution.numpy(), solution, strict=True)
        np.testing.assert_allclose(found.residuals.numpy(), (abs(a @ solution - b) ** 2).sum(0), atol=1e-10)
        np.testing.assert_allclose(found.singular_values.numpy(), singular, atol=1e-10, strict=True)
        assert found.rank.item() == rank


def test_norms_and_std_have_a_gradient_of_zero_at_zero(device):
    x = eg.asarray([[0.0, 0.0], [3.0, 4.0]])
    for length, at_other_row in [
        (lambda x: eg.linalg.vector_norm(x, axis=1), [0.6, 0.8]),
        (lambda x: eg.linalg.vector_norm(x, axis=1) ** 2, [6, 8]),
        (lambda x: eg.linalg.vector_norm(x, axis=1, ord=3), np.array([9, 16]) / 91 ** (2 / 3)),
        (lambda x: eg.linalg.matrix_norm(x[:, None]), [0.6, 0.8]),
        (lambda x: eg.std(x, axis=1), [-0.5, 0.5]),
    ]:
        for gradient in (eg.grad(length), eg.function(eg.grad(length))):
            np.testing.assert_allclose(gradient(x).numpy(), [[0, 0], at_other_row], rtol=1e-5)


def test_pinv_and_lstsq_have_gradients_where_singular_values_repeat():
    eg.check_gradients(eg.linalg.pinv, [np.eye(3, 2)])
    eg.check_gradients(lambda a, b: eg.linalg.lstsq(a, b).solution, [np.eye(3, 2), np.arange(3.0)])


@st.composite
def equations(draw):
    terms = draw(st.lists(st.text("ijkl", max_size=3), min_size=1, max_size=4))
    hidden = [draw(st.sampled_from([None, None, (), (1,), (2, 3)])) for _ in terms]
    output = "".join(draw(st.permutations(sorted(set("".join(terms)))))[: draw(st.integers(0, 3))])
    left = ",".join(term + "..." * (axes is not None) for term, axes in zip(terms, hidden, strict=True))
    sizes = {"i": 2, "j": 3, "k": 1, "l": 4}
    shapes = [(*map(sizes.get, term), *(axes or ())) for term, axes in zip(terms, hidden, strict=True)]
    return draw(st.sampled_from([left, f"{left} -> ...{output}"])), shapes


def test_einsum_matches_numpy_and_its_gradient_is_its_adjoint(device):
    @settings(max_examples=60)
    @given(equations(), st.sampled_from([np.float64, np.complex128]))
    def check(drawn, dtype):
        (equation, shapes), rng = drawn, np.random.default_rng(0)
        arrays = [array(rng, shape, dtype) for shape in shapes]
        expected, first = np.einsum(equation, *arrays), eg.asarray(arrays[0])
        weights, direction = array(rng, expected.shape, dtype), array(rng, shapes[0], dtype)
        with eg.GradientTape() as tape:
            tape.watch(first)
            y = eg.einsum(equation, first, *arrays[1:])
            loss = eg.real(eg.sum(y * weights))
        assert y.shape == expected.shape
        np.testing.assert_allclose(y.numpy(), expected, atol=1e-10)
        gradient = tape.gradient(loss, first).numpy()
        assert gradient.shape == shapes[0]
        change = (np.einsum(equation, direction, *arrays[1:]) * weights).sum().real
        assert np.vdot(gradient, direction).real == pytest.approx(change)

    check()


def test_einsum_of_large_mixed_operands_and_of_a_chain_that_must_be_reordered(device):
    rng = np.random.default_rng(0)
    a, b = array(rng, (3, 40, 50), np.float32), array(rng, (3, 50, 20), np.int8)
    np.testing.assert_allclose(eg.einsum("bij,bjk->bki", a, b).numpy(), (a @ b).mT, atol=1e-4, strict=True)
    # Taken from the left, the first product would have 10^12 elements.
    long = eg.ones(10**6, dtype=eg.float64)
    assert eg.einsum("i,j,i,j->", long, long, long, long).item() == 1e12


@pytest.mark.parametrize("name", ["inv", "cholesky"])
def test_a_singular_matrix_is_an_error(name, device):
    with pytest.raises(InvalidArgumentError, match=r"Singular matrix|not positive definite"):
        getattr(eg.linalg, name)(eg.zeros((2, 2))).numpy()


WIDE = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eg.linalg.inv(WIDE), r"inv: takes square matrices, not \[2, 3\]"),
        (lambda: eg.linalg.det([[1]]), "det: takes complex128, complex64, float32, float64, not int64"),
        (lambda: eg.linalg.svd(WIDE[0]), "svd: takes a matrix"),
        (lambda: eg.linalg.solve(np.eye(3), WIDE), "solve: .* has 3 rows, but the right-hand side has 2"),
        (lambda: eg.linalg.qr(WIDE, mode="raw"), "qr: .*use 'reduced' or 'complete'"),
        (lambda: eg.linalg.cross(WIDE.T, WIDE.T), "cross: .*both sizes are 3"),
        (lambda: eg.linalg.matrix_norm(WIDE, ord=3), "matrix_norm: ord cannot be 3"),
        (lambda: eg.linalg.matrix_power(np.eye(2), 0.5), "matrix_power: n must be an int"),
        (lambda: eg.linalg.pinv(WIDE, rtol=np.ones(2)), "pinv: .*one for each matrix"),
        (lambda: eg.fft.rfft(WIDE * 1j), "rfft: the input must be one of float32, float64"),
        (lambda: eg.fft.fft(WIDE, n=0), "fft: n must be positive"),
        (lambda: eg.fft.fft(WIDE, norm="unit"), "fft: .*backward"),
        (lambda: eg.fft.fftn(WIDE, axes=(0, -2)), "fftn: .*all different"),
        (lambda: eg.fft.fftfreq(4, d=0), "fftfreq: .*not zero"),
        (lambda: eg.einsum("ij,jk->ik", WIDE, WIDE), r"einsum: .*axis 'j' has the sizes \[2, 3\]"),
        (lambda: eg.einsum("ij,jk", WIDE), "einsum: .*not an equation for 1 operands"),
        (lambda: eg.einsum("ijk", WIDE), "does not fit an operand with 2 axes"),
        (lambda: eg.einsum("ij->k", WIDE), "add no new label"),
    ],
)
def test_bad_arguments_raise_at_the_call_and_name_the_function(call, message, device):
    with pytest.raises(InvalidArgumentError, match=message):
        call()
