"""Ops that pass values on, and that call, branch and loop."""
