"""Functions that work on each element by itself."""
