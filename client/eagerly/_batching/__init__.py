"""`eg.vmap`: a function of one example, run on a whole batch at once."""

from eagerly._batching.transform import vmap

__all__ = ["vmap"]
