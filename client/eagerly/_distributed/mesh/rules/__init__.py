"""The ops that need more than their `axes` to run on pieces. Importing this package registers their rules."""

from eagerly._distributed.mesh.rules import (
    arranging,
    creation,
    indexing,
    linalg,
    random,
    reductions,
    sorting,
    variables,
)

__all__ = ["arranging", "creation", "indexing", "linalg", "random", "reductions", "sorting", "variables"]
