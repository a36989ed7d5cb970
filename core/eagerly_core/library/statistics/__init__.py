"""Reductions, scans, sorting and random numbers."""
