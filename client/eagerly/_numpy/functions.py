"""Importing this module fills the table of NumPy's functions."""

from eagerly._numpy import (  # noqa: F401
    arranging,
    calculus,
    elements,
    histograms,
    linear_algebra,
    missing,
    ordering,
    reductions,
    standard,
    statistics,
    transforms,
    windows,
)
from eagerly._numpy.table import FUNCTIONS

__all__ = ["FUNCTIONS"]
