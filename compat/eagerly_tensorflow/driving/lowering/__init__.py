"""Our ops as TensorFlow's. An op is sent as it is, rewritten by a rule, or refused."""

from eagerly_tensorflow.driving.lowering import arithmetic, indexing, sorting, state  # noqa: F401
from eagerly_tensorflow.driving.lowering.builder import Lowering, Term, is_supported

__all__ = ["Lowering", "Term", "is_supported"]
