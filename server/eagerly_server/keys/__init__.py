"""The coordination service. `store`, `agents` and `barriers` are its logic, and do no I/O."""

from eagerly_server.keys.service import add_to

__all__ = ["add_to"]
