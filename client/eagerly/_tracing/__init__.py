"""Traced functions and control flow."""

from eagerly._tracing.branches import cond
from eagerly._tracing.function import function
from eagerly._tracing.loops import while_loop
from eagerly._tracing.scan import remat, scan
from eagerly._tracing.signature import TensorSpec

__all__ = ["TensorSpec", "cond", "function", "remat", "scan", "while_loop"]
