"""The shared memory that one link has lent to the other end, until that gives it back."""

import itertools
from collections.abc import Sequence

from eagerly_core.dtypes import Array
from eagerly_core.transport.lanes import MOST_LOANS
from eagerly_core.transport.shared_memory import Pool, Segment
from eagerly_protos.v1.worker_pb2 import Attachment, Frame


class Loans:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lent: dict[int, tuple[Segment, Array]] = {}
        self._numbers = itertools.count(1)

    def attach(self, frame: bytes, arrays: Sequence[Array], may_lend: bool) -> tuple[bytes, list[Array], list[int]]:
        """A frame that says how its arrays travel, those that must follow it, and the descriptors of the lent ones."""
        described, following, fds = [], [], list[int]()
        for array in arrays:
            shared = self._pool.locate(array) if may_lend and len(fds) < MOST_LOANS else None
            if shared is None:
                described.append(Attachment(size=array.size))
                following.append(array)
            else:
                shared[0].lent = True
                loan = next(self._numbers)
                self._lent[loan] = (shared[0], array)
                described.append(Attachment(size=array.size, loan=loan, offset=shared[1]))
                fds.append(shared[0].fd)
        # Fields that are appended to a serialised message become part of it.
        return frame + Frame(attachments=described).SerializeToString() if arrays else frame, following, fds

    def end(self, loan: int) -> None:
        """Takes the number of a loan that has ended, negated if the borrower may still have the memory mapped."""
        if loan < 0 and (lent := self._lent.get(-loan)):
            lent[0].retired = True
        self._lent.pop(abs(loan), None)

    def give_up(self) -> None:
        """After a lane has broken, nobody knows which loans arrived, so their memory is never used again."""
        for loan in list(self._lent):
            self.end(-loan)
