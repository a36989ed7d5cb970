"""Ops that make tensors, and that reshape, slice, join and reorder them."""
