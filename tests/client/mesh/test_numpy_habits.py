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
