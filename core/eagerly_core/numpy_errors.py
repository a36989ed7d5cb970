"""The errors that are also NumPy's. They stand apart because a worker sets up its threads before it loads NumPy."""

import numpy as np

from eagerly_core.errors import InvalidArgumentError, stands_for_base


@stands_for_base
class BadAxisError(InvalidArgumentError, np.exceptions.AxisError):
    """An axis that the tensor does not have."""


@stands_for_base
class LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """A matrix that has no inverse, or no such factorization."""
