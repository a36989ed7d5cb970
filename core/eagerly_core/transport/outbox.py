"""Batching: what waits to go into a link's next frame. Nothing here does I/O."""

from typing import Any

from eagerly_core.dtypes import Array
from eagerly_protos.v1.worker_pb2 import Template

MOST_WORDS = 200_000  # Of code in one frame.


class Outbox:
    """Any thread, and any destructor, appends to these lists without a lock. Only a sender takes from their fronts."""

    __slots__ = ("code", "returned", "templates", "values")

    def __init__(self) -> None:
        self.code: list[int] = []
        self.templates: list[Template] = []
        # The fields of a Value, the bytes to attach if they are not among those, and its size.
        self.values: list[tuple[dict[str, Any], Array | None, int]] = []
        self.returned: list[int] = []

    def load(self, fields: dict[str, Any]) -> tuple[list[Array], int, int, int, int, int]:
        """Adds what the next frame holds to its fields. That stays in the outbox until `Ledger.number` takes it.

        Gives the arrays that follow the frame, the size of its tensors, and how many items it has of each list.
        """
        code, words = self.code, len(self.code)
        if words > MOST_WORDS:
            # Only releases pile up like this, and a frame may end before any of them.
            words = next((at for at in range(MOST_WORDS, words) if code[at] < 0), words)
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
        return attached, nbytes, words, len(templates), len(values), len(returned)

    def clear(self) -> None:
        del self.code[:], self.templates[:], self.values[:]
