"""Batching: what waits to go into a link's next frame. Nothing here does I/O."""

from typing import Any, NamedTuple

from eagerly_core.dtypes import Array
from eagerly_core.transport.protocol import WORD_WORK
from eagerly_protos.v1.worker_pb2 import Template

_MOST_WORDS = 200_000


class Load(NamedTuple):
    """The front of an outbox, as the fields of a frame and the arrays that follow it."""

    fields: dict[str, Any]
    attached: list[Array]
    # How many items of the code, the templates, the values and the returned loans it holds.
    counts: tuple[int, int, int, int]
    nbytes: int
    work: int


class Outbox:
    """Any thread, and any destructor, appends to these lists without a lock. Only a sender takes from their fronts."""

    __slots__ = ("code", "returned", "templates", "values")

    def __init__(self) -> None:
        self.code: list[int] = []
        self.templates: list[Template] = []
        # The fields of a Value, the bytes to attach if they are not among those, and its size.
        self.values: list[tuple[dict[str, Any], Array | None, int]] = []
        self.returned: list[int] = []

    def load(self, fields: dict[str, Any]) -> Load:
        """What the next frame holds, besides these fields. It stays in the outbox until `Ledger.number` takes it."""
        code, words = self.code, len(self.code)
        if words > _MOST_WORDS:
            # Only releases pile up like this, and a frame may end before any of them.
            words = next((at for at in range(_MOST_WORDS, words) if code[at] < 0), words)
        # The code was measured first, so every template and value that it names is here already.
        templates, values, returned = self.templates[:], self.values[:], self.returned[:]
        attached, nbytes = [], 0
        if words:
            fields["code"] = code[:words]
        if templates:
            fields["templates"] = templates
        if returned:
            fields["returned"] = returned
        if values:
            fields["values"] = listed = []
            for value, array, size in values:
                listed.append(value)
                nbytes += size
                if array is not None:
                    attached.append(array)
        counts = words, len(templates), len(values), len(returned)
        return tuple.__new__(Load, (fields, attached, counts, nbytes, words * WORD_WORK + nbytes))

    @property
    def is_overfull(self) -> bool:
        """Whether its code needs more than one frame."""
        return len(self.code) > _MOST_WORDS

    def clear(self) -> None:
        del self.code[:], self.templates[:], self.values[:]
