"""Tensors and variables that are spread over several devices."""
