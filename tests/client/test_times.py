"""Dates and durations, against NumPy."""

import datetime
import operator

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from support import T0, T1

DAYS = np.array(["2024-03-01", "NaT", "1969-07-20", "2024-03-01", "2000-02-29"], "M8[D]")
SECONDS = np.array(["2024-03-01T00:00:01", "2001-01-01", "1969-07-20", "NaT", "1999-12-31T23:59:59"], "M8[s]")
HOURS = np.array([36, -5, "NaT", 0, 7], "m8[h]")
MINUTES = np.array([90, -300, 1, 7, "NaT"], "m8[m]")
MASK = np.array([True, False, True, False, False])


def assert_same(tensor, expected):
    assert tensor.dtype == expected.dtype
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize("kind", ["datetime64", "timedelta64"])
def test_every_unit_crosses_the_wire(connect, kind):
    with connect():
        for unit in ("Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns"):
            for size in (3, 100_000):
                times = np.arange(size).astype(f"{kind}[{unit}]")
                times[1] = "NaT"
                assert_same(eg.flip(eg.asarray(times, device=T0).to_device(T1)), times[::-1])


COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
PAIRS = [
    *((each, *pair) for each in [*COMPARISONS, operator.sub] for pair in [(DAYS, SECONDS), (HOURS, MINUTES)]),
    *((each, DAYS, DAYS[::-1]) for each in (operator.sub, operator.lt)),
    *((each, DAYS, HOURS) for each in (operator.add, operator.sub)),
    *((each, HOURS[:2], MINUTES[:2]) for each in (operator.floordiv, operator.mod, operator.add)),
    (operator.add, MINUTES, SECONDS),
    (operator.truediv, HOURS, MINUTES),
    (operator.mul, HOURS, np.arange(5)),
]


@pytest.mark.parametrize(("function", "x", "y"), PAIRS)
def test_operators_agree_with_numpy(device, function, x, y):
    for left, right in [(eg.asarray(x), eg.asarray(y)), (eg.asarray(x), y), (x, eg.asarray(y))]:
        assert_same(function(left, right), function(x, y))
    assert_same(eg.function(lambda x: function(x, y))(eg.asarray(x)), function(x, y))


FUNCTIONS = {
    "sort": lambda xp, x: xp.sort(x),
    "argsort": lambda xp, x: xp.argsort(x, stable=True),
    "max with NaT": lambda xp, x: xp.max(x),
    "min without": lambda xp, x: xp.min(x[~xp.isnan(x)]),
    "argmax": lambda xp, x: xp.argmax(x[~xp.isnan(x)]),
    "maximum": lambda xp, x: xp.maximum(x, x[0]),
    "clip": lambda xp, x: xp.clip(x, x[4], x[0]),
    "where": lambda xp, x: xp.where(MASK, x, x.dtype.type("NaT")),
    "gather": lambda xp, x: x[[4, 1, 1]],
    "unique": lambda xp, x: xp.unique_counts(x).values,
    "searchsorted": lambda xp, x: xp.searchsorted(xp.sort(x), x),
    "isin": lambda xp, x: xp.isin(x, x[3:]),
    "diff": lambda xp, x: xp.diff(x),
    "concat": lambda xp, x: xp.concat([x, xp.astype(x, f"{x.dtype.kind}8[ms]")]),
    "coarser": lambda xp, x: xp.astype(x, f"{x.dtype.kind}8[W]"),
    "count and back": lambda xp, x: xp.astype(xp.astype(x, "int64"), x.dtype),
    "zeros": lambda xp, x: xp.zeros_like(x),
    "full": lambda xp, x: xp.full(2, x[0]),
    "an int is a duration": lambda xp, x: x + 1,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_agree_with_numpy(device, name):
    for x in (DAYS, SECONDS, HOURS):
        assert_same(FUNCTIONS[name](eg, eg.asarray(x)), FUNCTIONS[name](np, x))


def test_python_data_meets_times(device):
    days, hours = eg.asarray(DAYS), eg.asarray(HOURS)
    assert_same(days == datetime.date(2024, 3, 1), np.datetime64("2024-03-01") == DAYS)
    assert_same(days + datetime.timedelta(hours=1), DAYS + np.timedelta64(3_600_000_000, "us"))
    assert_same(-abs(hours) * 0.1, -abs(HOURS) * 0.1)
    assert_same(hours > 0, HOURS > 0)
    assert days[0].item() == datetime.date(2024, 3, 1)


def test_times_are_written_in_place(device):
    tensor, variable, expected = eg.asarray(SECONDS), eg.Variable(SECONDS), SECONDS.copy()
    for each in (tensor, variable, expected):
        each[0] = np.datetime64("NaT")
        each[1:3] = DAYS[3:]
    variable.assign(variable + np.timedelta64(1, "h"))
    for each in (tensor, expected):
        each += np.timedelta64(1, "h")
    assert_same(tensor, expected)
    assert_same(variable, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + x, r"add: is not defined for datetime64\[D\] and datetime64\[D\]"),
        (lambda x: x * 2, "multiply: is not defined"),
        (lambda x: x < HOURS, "no dtype holds both"),
        (lambda x: x < 5, "no dtype holds both"),
        (lambda x: eg.sum(x), r"datetime64\[D\] is not allowed"),
        (lambda x: eg.astype(x, "datetime64"), r"datetime64\[Y to ns\]"),
        (lambda x: eg.asarray(HOURS) < np.timedelta64(1, "M"), "no dtype holds both"),
    ],
)
def test_what_has_no_meaning_is_refused(call, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        call(eg.asarray(DAYS))


@pytest.mark.parametrize("make", [np.asarray, eg.asarray, eg.Variable])
def test_a_checkpoint_refuses_times_and_keeps_what_it_held(device, tmp_path, make):
    eg.checkpoint.save(tmp_path / "state", {"step": 1})
    with pytest.raises(errors.InvalidArgumentError, match=r"'when' is datetime64\[D\].*int64"):
        eg.checkpoint.save(tmp_path / "state", {"step": 2, "when": make(DAYS)})
    assert eg.checkpoint.load(tmp_path / "state")["step"] == 1


@pytest.mark.parametrize("name", ["t.npy", "t.npz"])
def test_numpys_files_hold_times(device, tmp_path, name):
    eg.io.save(tmp_path / name, eg.asarray(SECONDS))
    assert_same(eg.io.load(tmp_path / name, rows=(1, 4)), SECONDS[1:4])
    assert_same(eg.io.load(tmp_path / name, dtype="datetime64[ms]"), SECONDS.astype("M8[ms]"))
    with pytest.raises(errors.InvalidArgumentError, match="does not fit"):
        eg.io.load(tmp_path / name, dtype="datetime64[D]").numpy()
