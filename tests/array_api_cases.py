"""Seeded random arguments for every function of the array API standard, and the comparison with array-api-strict."""

import inspect
import math
import operator
import random
import warnings

import array_api_strict as strict
import numpy as np

import eagerly as eg

EXAMPLES = 40
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float64"]
INEXACT = [*FLOATS, "complex64", "complex128"]
NUMBERS = INTEGERS + INEXACT
DTYPES = ["bool", *NUMBERS]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, math.inf, -math.inf, math.nan]

STANDARD = [
    name
    for name in strict.__all__
    if inspect.isfunction(getattr(strict, name)) and "strict" not in name and not name.startswith("_")
]


class Draw(random.Random):
    """Random arguments. Arrays and dtypes are NumPy's, and are translated for each library."""

    def shape(self, least=0, most=3):
        return tuple(self.choice([0, 1, 1, 2, 2, 3, 3, 4]) for _ in range(self.randint(least, most)))

    def dtype(self, names=DTYPES):
        return np.dtype(self.choice(names))

    def kindred(self, dtype, names=DTYPES):
        """A dtype that the standard can promote with this one."""
        kind = next(kind for kind in (["bool"], INTEGERS, INEXACT) if dtype.name in kind)
        return self.dtype([name for name in kind if name in names and np.result_type(name, dtype).name in kind])

    def number(self, dtype, special=True):
        if dtype.kind == "b":
            return self.random() < 0.5
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            extreme = special and self.random() < 0.1
            return self.choice([limits.min, limits.max]) if extreme else self.randint(max(limits.min, -5), 6)
        real, imag = (self.choice(SPECIAL) if special and self.random() < 0.2 else self.uniform(-3, 3) for _ in "ri")
        return complex(real, imag) if dtype.kind == "c" else real

    def array(self, dtype=None, shape=None, least=0, special=True):
        dtype = self.dtype() if dtype is None else self.dtype(dtype) if isinstance(dtype, list) else dtype
        shape = self.shape(least) if shape is None else shape
        return np.array([self.number(dtype, special) for _ in range(math.prod(shape))], dtype).reshape(shape)

    def tame(self, dtype=None, shape=None, least=0):
        """No infinities or extremes, for which the result would depend on the order of the arithmetic."""
        return self.array(dtype, shape, least, special=False)

    def positions(self, size, shape):
        count = math.prod(shape)
        return np.array([self.randrange(-size, size) if size else 0 for _ in range(count)], np.int64).reshape(shape)

    def narrower(self, shape):
        return tuple(self.choice([size, size, 1]) for size in shape[self.randint(0, len(shape)) :])

    def pair(self, names=DTYPES):
        x = self.array(names)
        other = self.kindred(x.dtype, names)
        y = self.number(other, False) if self.random() < 0.2 else self.array(other, self.narrower(x.shape))
        return (x, y) if self.random() < 0.5 else (y, x)

    def axis(self, rank):
        return self.randrange(-rank, rank) if rank else 0

    def axes(self, rank):
        return tuple(axis - rank * self.randint(0, 1) for axis in self.sample(range(rank), self.randint(0, rank)))

    def any_axes(self, rank):
        return self.choice([None, self.axis(rank), self.axes(rank)]) if rank else None

    def flag(self):
        return self.random() < 0.5

    def perhaps(self, value):
        return self.choice([None, value])


def call(*args, **keywords):
    return args, keywords


def given(make, build):
    return lambda d: build(d, make(d))


def on_array(build, dtypes=None, least=0, special=True):
    return lambda d: build(d, d.array(dtypes, least=least, special=special))


def reduction(dtypes=None, special=True, **extras):
    def build(d, x):
        keywords = {name: draw(d, x) for name, draw in extras.items()}
        return call(x, axis=d.any_axes(x.ndim), keepdims=d.flag(), **keywords)

    return on_array(build, dtypes, special=special)


def wider(d, x):
    return d.perhaps(np.result_type(x.dtype, d.kindred(x.dtype)))


def joined(d, x, vary):
    axis = d.axis(x.ndim + (not vary))
    shapes = [[d.randint(0, 3) if vary and a == axis % x.ndim else n for a, n in enumerate(x.shape)] for _ in "ab"]
    others = [d.array(d.kindred(x.dtype) if vary else x.dtype, shape) for shape in shapes[: d.randint(0, 2)]]
    return call([x, *others], axis=d.choice([axis, axis, None]) if vary else axis)


def matrices(d):
    batch, (m, k, n) = d.shape(0, 2), d.shape(3, 3)
    left, right = d.choice([(k,), (m, k), (*batch, m, k)]), d.choice([(k,), (k, n), (*d.narrower(batch), k, n)])
    x = d.tame(NUMBERS, left)
    return call(x, d.tame(d.kindred(x.dtype), right))


def contraction(d):
    left, inner, right = d.shape(0, 2), d.shape(0, 2), d.shape(0, 2)
    x = d.tame(NUMBERS, left + inner)
    if d.flag():
        return call(x, d.tame(x.dtype, inner + right), axes=len(inner))
    pairs = (tuple(range(len(left), x.ndim)), tuple(range(-1, -len(inner) - 1, -1)))
    return call(x, d.tame(x.dtype, right + inner[::-1]), axes=pairs)


def along_axis(d, x):
    axis = d.axis(x.ndim)
    shape = [d.randint(0, 3) if a == axis % x.ndim else d.choice([n, 1]) for a, n in enumerate(x.shape)]
    return call(x, d.positions(x.shape[axis], shape), axis=axis)


def taken(d, x):
    axis = d.axis(x.ndim)
    return call(x, d.positions(x.shape[axis], (d.randint(0, 4),)), axis=axis)


def repeated(d, x):
    axis = d.perhaps(d.axis(x.ndim)) if x.ndim else None
    counts = abs(d.positions(3, (x.size if axis is None else x.shape[axis],))).astype(d.dtype(INTEGERS))
    return call(x, d.choice([d.randint(0, 3), counts]), axis=axis)


def searched(d):
    row = d.array(INTEGERS + FLOATS, d.shape(1, 1))
    values = d.choice([d.array(row.dtype), d.number(row.dtype, False)])
    side = d.choice(["left", "right"])
    return call(np.sort(row), values, side=side) if d.flag() else call(row, values, side=side, sorter=np.argsort(row))


def differenced(d, x):
    axis = d.axis(x.ndim)
    edge = d.array(x.dtype, [2 if a == axis % x.ndim else n for a, n in enumerate(x.shape)])
    return call(x, axis=axis, n=d.randint(1, 3), prepend=d.perhaps(edge), append=d.perhaps(edge))


def clipped(d, x):
    low, high = (d.tame(x.dtype, d.narrower(x.shape)) for _ in "lh")
    return call(
        x, d.choice([None, 1, np.asarray(np.minimum(low, 1))]), d.choice([None, 2, np.asarray(np.maximum(high, 2))])
    )


def rolled(d, x):
    axes = d.any_axes(x.ndim)
    many = isinstance(axes, tuple) and d.flag()
    return call(x, tuple(d.randint(-5, 5) for _ in axes) if many else d.randint(-5, 5), axis=axes)


def counted(d):
    dtype = d.dtype(["int16", "int64", *FLOATS])
    start, stop, step = (d.number(dtype, False) for _ in range(3))
    return d.choice([call(start, dtype=dtype), call(start, stop, step, dtype=dtype)])


def cast(d, x):
    lossy = x.dtype.kind in "fc"
    return call(x, d.dtype(["bool", *INEXACT] if lossy else DTYPES), copy=d.flag())


def created(d):
    return call(d.choice([d.shape(), d.randint(0, 3)]), dtype=d.dtype())


def running(d, x):
    return call(x, axis=d.axis(x.ndim), dtype=wider(d, x), include_initial=d.flag())


def moved(d, x):
    source = d.axes(x.ndim)
    return call(x, source, tuple(d.sample(range(x.ndim), len(source))))


def expanded(d, x):
    return call(x, d.choice([d.axis(x.ndim + 1), tuple(d.sample(range(x.ndim + 2), 2))]))


like = on_array(lambda d, x: call(x, dtype=d.perhaps(d.dtype())))
ordered = on_array(lambda d, x: call(x, axis=d.axis(x.ndim), descending=d.flag()), INTEGERS + FLOATS, least=1)
extreme = on_array(lambda d, x: call(x, axis=d.perhaps(d.axis(x.ndim)) if x.ndim else None, keepdims=d.flag()))
triangle = on_array(lambda d, x: call(x, k=d.randint(-3, 3)), least=2)
spread = reduction(FLOATS, special=False, correction=lambda d, x: d.choice([0, 1, 0.5]))

CASES = {
    **dict.fromkeys(["all", "any", "count_nonzero"], reduction()),
    **dict.fromkeys(["max", "min"], reduction(INTEGERS + FLOATS)),
    **dict.fromkeys(["sum", "prod"], reduction(NUMBERS, special=False, dtype=wider)),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod"], on_array(running, NUMBERS, least=1, special=False)),
    **dict.fromkeys(["zeros", "ones", "empty"], created),
    **dict.fromkeys(["zeros_like", "ones_like", "empty_like"], like),
    **dict.fromkeys(["sort", "argsort"], ordered),
    **dict.fromkeys(["argmax", "argmin"], extreme),
    **dict.fromkeys(["tril", "triu"], triangle),
    **dict.fromkeys(["std", "var"], spread),
    "arange": counted,
    "asarray": on_array(lambda d, x: call(d.choice([x, x.tolist()]), dtype=x.dtype)),
    "astype": on_array(cast),
    "broadcast_arrays": on_array(lambda d, x: call(d.array(None, d.narrower(x.shape)), x)),
    "broadcast_shapes": given(Draw.shape, lambda d, shape: call(*(d.narrower(shape) for _ in range(d.randint(0, 3))))),
    "broadcast_to": given(Draw.shape, lambda d, shape: call(d.array(None, d.narrower(shape)), shape)),
    "can_cast": lambda d: call(d.choice([d.dtype(), d.array()]), d.dtype()),
    "clip": on_array(clipped, INTEGERS + FLOATS),
    "concat": on_array(lambda d, x: joined(d, x, vary=True), least=1),
    "diff": on_array(differenced, NUMBERS, least=1),
    "expand_dims": on_array(expanded),
    "eye": lambda d: call(d.randint(0, 3), d.perhaps(d.randint(0, 3)), k=d.randint(-3, 3), dtype=d.dtype()),
    "finfo": lambda d: call(d.choice([d.dtype(INEXACT), d.array(INEXACT)])),
    "flip": on_array(lambda d, x: call(x, axis=d.any_axes(x.ndim))),
    "full": given(Draw.dtype, lambda d, dtype: call(d.shape(), d.number(dtype), dtype=dtype)),
    "full_like": on_array(lambda d, x: call(x, d.number(x.dtype))),
    "iinfo": lambda d: call(d.choice([d.dtype(INTEGERS), d.array(INTEGERS)])),
    "isdtype": lambda d: call(d.dtype(), d.choice([d.dtype(), "numeric", "integral", ("bool", "real floating")])),
    "isin": given(Draw.pair, lambda d, pair: call(*pair)),
    "linspace": lambda d: call(d.uniform(-3, 3), 2, d.randint(0, 5), dtype=d.dtype(INEXACT), endpoint=d.flag()),
    "matmul": matrices,
    "matrix_transpose": on_array(lambda d, x: call(x), least=2),
    "mean": reduction(INEXACT, special=False),
    "meshgrid": given(
        lambda d: d.dtype(NUMBERS),
        lambda d, dtype: call(*(d.array(dtype, (n,)) for n in d.shape()), indexing=d.choice(["xy", "ij"])),
    ),
    "moveaxis": on_array(moved),
    "permute_dims": on_array(lambda d, x: call(x, tuple(d.sample(range(x.ndim), x.ndim)))),
    "repeat": on_array(repeated),
    "reshape": on_array(lambda d, x: call(x, d.choice([(-1,), x.shape[::-1], (1, *x.shape[1:], -1)]))),
    "result_type": given(Draw.pair, lambda d, pair: call(*pair, d.kindred(np.result_type(*pair)))),
    "roll": on_array(rolled),
    "searchsorted": searched,
    "squeeze": on_array(lambda d, x: call(x, tuple(a for a, n in enumerate(x.shape) if n == 1 and d.flag()))),
    "stack": on_array(lambda d, x: joined(d, x, vary=False)),
    "take": on_array(taken, least=1),
    "take_along_axis": on_array(along_axis, least=1),
    "tensordot": contraction,
    "tile": on_array(lambda d, x: call(x, d.shape())),
    "unstack": on_array(lambda d, x: call(x, axis=d.axis(x.ndim)), least=1),
    "vecdot": on_array(lambda d, x: call(x, d.tame(x.dtype, x.shape), axis=-d.randint(1, x.ndim)), NUMBERS, 1, False),
    "where": given(Draw.pair, lambda d, pair: call(d.array(["bool"], np.broadcast(*pair).shape[1:]), *pair)),
}


def elementwise(name):
    """Draws from the dtypes that the standard gives the function."""
    count = len(inspect.signature(getattr(strict, name)).parameters)
    accepted = [
        dtype for dtype in DTYPES if attempt(strict, name, *call(*[np.ones(1, dtype)] * count)) is not UNDEFINED
    ]
    return lambda d: call(*d.pair(accepted)) if count == 2 else call(d.array(accepted))


UNDEFINED = object()


def translated(xp, value):
    if isinstance(value, np.ndarray):
        return xp.asarray(value)
    if isinstance(value, np.dtype):
        return getattr(xp, value.name)
    return type(value)(translated(xp, each) for each in value) if isinstance(value, list | tuple) else value


def apply(xp, function, args, keywords):
    function = getattr(xp, function) if isinstance(function, str) else function
    return function(*translated(xp, args), **{name: translated(xp, value) for name, value in keywords.items()})


def attempt(xp, function, args, keywords):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return apply(xp, function, args, keywords)
        except (TypeError, ValueError, IndexError, OverflowError):
            return UNDEFINED


def assert_same(found, expected, device, values=True):
    if isinstance(expected, tuple | list):
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)
        assert isinstance(found, tuple)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, device)
    elif hasattr(expected, "__array_namespace__"):
        wanted, promised = np.from_dlpack(expected), found.shape
        array = found.numpy()
        assert (found.dtype, array.dtype, array.shape) == (wanted.dtype, wanted.dtype, wanted.shape)
        assert promised in (wanted.shape, (None,))
        assert str(found.device) == device
        if values and wanted.dtype.kind in "fc":
            tolerance = 100 * np.finfo(wanted.dtype).eps
            for part in (np.real, np.imag):
                np.testing.assert_allclose(part(array), part(wanted), rtol=tolerance, atol=tolerance)
        elif values:
            np.testing.assert_array_equal(array, wanted)
    elif hasattr(expected, "bits"):
        for field, value in vars(expected).items():
            assert_same(getattr(found, field), value, device)
    else:
        assert (translated(strict, found), type(translated(strict, found))) == (expected, type(expected))


def compare(function, draw, device, seed):
    d, compared = Draw(seed), 0
    for _ in range(EXAMPLES):
        args, keywords = draw(d)
        expected = attempt(strict, function, args, keywords)
        if expected is UNDEFINED or divides_integers_by_zero(seed, args):
            continue
        try:
            found = apply(eg, function, args, keywords)
            assert_same(found, expected, device, values=not seed.startswith("empty"))
            if draw.__qualname__.startswith("elementwise") and getattr(found, "dtype", eg.bool).kind == "f":
                zeros = found.numpy() == 0
                assert (np.signbit(found.numpy()) == np.signbit(np.from_dlpack(expected)))[zeros].all()
        except Exception as error:
            error.add_note(f"arguments: {args} {keywords}")
            raise
        compared += 1
    assert compared >= EXAMPLES // 4


def divides_integers_by_zero(name, args):
    divisions = ("floor_divide", "remainder", "floordiv", "mod", "ifloordiv", "imod")
    return name in divisions and np.result_type(*args).kind in "iu" and not np.all(args[1])


OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "matmul": "matmul",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
    "neg": "negative", "pos": "positive", "abs": "abs", "invert": "bitwise_invert",
}  # fmt: skip


COMPARED = [name for name in STANDARD if name != "from_dlpack"]


def compare_function(name, device):
    compare(name, CASES.get(name) or elementwise(name), device, seed=name)


def compare_operator(name, device):
    function = OPERATORS[name]
    compare(getattr(operator, f"__{name}__"), CASES.get(function) or elementwise(function), device, seed=name)
