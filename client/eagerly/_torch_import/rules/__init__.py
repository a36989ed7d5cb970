"""A rule for each ATen op, a file to a family. None of them imports PyTorch."""

from eagerly._torch_import.rules import (
    arranging,
    creation,
    elementwise,
    gradients,
    indexing,
    layers,
    reductions,
    windows,
)
from eagerly._torch_import.rules.table import RULES

__all__ = ["RULES", "arranging", "creation", "elementwise", "gradients", "indexing", "layers", "reductions", "windows"]
