"""Gradients: the tape, transforms of functions, custom gradients and the checker."""
