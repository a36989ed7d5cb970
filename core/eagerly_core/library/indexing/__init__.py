"""Ops that read or write the elements that other tensors pick."""
