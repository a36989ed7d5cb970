"""Keeps a worker's process within its memory limit: by giving back what is idle, then by spilling, then by refusing."""

import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from eagerly_core.errors import InvalidArgumentError, ResourceExhaustedError
from eagerly_core.runtime import Host
from eagerly_core.transport import shared_memory
from eagerly_core.variables import VariableTable
from eagerly_server.heap import trim_heap
from eagerly_server.worker import spilling
from eagerly_server.worker.capacity import resident_bytes, resident_shared_bytes
from eagerly_server.worker.spill_folder import SpillFolder

_MARGIN = 64 << 20  # What the small ops of one frame can allocate.
_TO_SERVE = 8 << 20  # For the server's threads and buffers.
_HEADROOM = 32 << 20
_MOST_UNMEASURED = 256 << 20
_TURN_SECONDS = 30.0  # How long an op waits for sends and other contexts' ops to end and leave it room.
_READER_SECONDS = 1.0


class Claim:
    """Memory that a running kernel is about to fill. Others count it as used until the block ends."""

    __slots__ = ("_claims", "nbytes", "thread")

    def __init__(self, claims: set["Claim"], nbytes: int) -> None:
        self._claims, self.nbytes, self.thread = claims, nbytes, threading.get_ident()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._claims.discard(self)


class Memory:
    """A `limit` of 0 stands for none."""

    def __init__(self, host: Host, limit: int, spill_dir: str | None) -> None:
        self.limit = limit
        least = resident_bytes() + _TO_SERVE  # This opens its file, while there is sure to be a descriptor for it.
        if 0 < limit < least:
            raise InvalidArgumentError(
                f"--memory-limit is {limit:,} bytes, but the worker needs {least:,} before it holds any tensor"
            )
        self.folder = SpillFolder(spill_dir)
        self.contexts: set[spilling.Holdings] = set()
        self._host = host
        self._claims: set[Claim] = set()
        self._waiting: set[int] = set()  # The threads that wait for room.
        self._credit = 0.0  # What may be handed out before the process is measured again.
        self._lock = threading.Lock()
        self._helper = ThreadPoolExecutor(1, "eagerly-spill")
        self._helping: Future[None] | None = None

    def close(self) -> None:
        self.folder.close()
        self._helper.shutdown(wait=False)

    def is_nearly_full(self) -> bool:
        return not self._has_room(max(_MARGIN, self.limit // 16))

    def claim(self, nbytes: int, perhaps: int = 0) -> Claim:
        claim = Claim(self._claims, nbytes)
        if self.is_granted(nbytes + perhaps):
            self._claims.add(claim)
        else:
            try:
                self._take_turn(claim, perhaps)
            finally:
                self._waiting.discard(claim.thread)
        return claim

    def reserve(self, nbytes: int) -> None:
        # A kernel's claim covers what it allocates.
        if not 0 < nbytes <= self._own_claims() and not self._has_room(nbytes):
            with self.claim(nbytes):
                pass

    def reserve_to_receive(self, nbytes: int) -> None:
        """One thread reads all links and answers their pings, so it cannot wait long for the disk.

        After that, the frame is turned away with ConnectionAbortedError, and its sender sends it again.
        """
        if self.is_granted(nbytes):
            return
        earlier = self._helping
        if earlier is None or earlier.done() or wait([earlier], _READER_SECONDS).done:
            self._helping = helping = self._helper.submit(self.reserve, nbytes)
            if wait([helping], _READER_SECONDS).done:
                if (error := helping.exception()) is None:
                    return
                # A new error, because the old one would keep the reader's frames, and the tensors in them.
                raise ResourceExhaustedError(str(error))
        raise ConnectionAbortedError

    def can_spare(self, nbytes: int) -> bool:
        """Whether there is room without spilling."""
        if not self.is_granted(nbytes):
            with self._lock:
                self._give_back()
                return self._used() + nbytes <= self.limit
        return True

    def is_granted(self, nbytes: int) -> bool:
        """True if there is plainly room. Far from the limit, it seldom measures."""
        self._credit -= nbytes
        return self._credit > 0 or self._has_room(nbytes)

    def _has_room(self, nbytes: int) -> bool:
        """A quick test, which may count shared memory twice and so say no although there is room."""
        if not self.limit:
            self._credit = math.inf
            return True
        left = self.limit - resident_bytes() - shared_memory.IN_USE.nbytes - self._claimed() - nbytes
        self._credit = min((left - _MARGIN) / 2, _MOST_UNMEASURED)
        return left >= self._headroom(nbytes)

    def _headroom(self, nbytes: int) -> int:
        """Spilling starts this far below the limit, because gRPC buffers what arrives while the disk is written."""
        return min(_HEADROOM, self.limit // 8) if nbytes else 0

    def _used(self) -> int:
        """Shared arrays count in full, since their pages become resident as soon as a kernel reads them."""
        unread = max(0, shared_memory.IN_USE.nbytes - resident_shared_bytes())
        return resident_bytes() + unread + self._claimed()

    def _claimed(self) -> int:
        return sum(claim.nbytes for claim in list(self._claims))

    def _own_claims(self) -> int:
        thread = threading.get_ident()
        return sum([claim.nbytes for claim in list(self._claims) if claim.thread == thread])

    def _passing(self) -> tuple[set[Claim], set[tuple[int, int]], int]:
        """What holds memory only for a while: claims, ops that keep their inputs from spilling, and sends."""
        contexts = list(self.contexts)
        running = {each for holdings in contexts if (each := holdings.pinning()) and each[0] not in self._waiting}
        claims = {claim for claim in list(self._claims) if claim.thread not in self._waiting}
        return claims, running, sum(holdings.sending() for holdings in contexts)

    def _take_turn(self, claim: Claim, perhaps: int) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        while True:
            with self._lock:
                self._waiting.add(claim.thread)
                passing = self._passing()
                refusal = self._make_room(claim.nbytes, perhaps + self._headroom(claim.nbytes))
                if refusal is None:
                    self._claims.add(claim)
                    self._waiting.discard(claim.thread)
                    return
                may_ease = any(passing) or any(self._passing())
            # A thread that has a claim does not wait, because others may be waiting for it.
            if not may_ease or self._own_claims() or claim.nbytes > self.limit or time.monotonic() > deadline:
                raise ResourceExhaustedError(refusal)
            while passing == self._passing() and time.monotonic() < deadline:
                time.sleep(0.002)

    def _make_room(self, nbytes: int, perhaps: int) -> str | None:
        """Returns None, or why there is no room for `nbytes`. Room for `perhaps` is made as far as it can be."""
        limit, trouble = self.limit, "drop tensors, work on smaller parts, or raise the limit"
        if (used := self._used()) + nbytes + perhaps <= limit:
            return None
        idle = [buffer for buffer in self._give_back() if buffer.is_idle()]
        if (used := self._used()) + nbytes + perhaps <= limit:
            return None
        fixed = used - sum(buffer.owner.nbytes for buffer in idle)
        if fixed + nbytes <= limit:
            # A little more than is needed, so that the next small op does not have to search again.
            goal = limit - nbytes - perhaps - limit // 32
            try:
                while idle and used > goal:
                    while idle and used > goal:
                        used -= idle[-1].owner.nbytes
                        idle.pop().spill(self.folder, self._host)
                    self._give_back()
                    used = self._used()
            except ResourceExhaustedError as error:
                trouble = error.message
            self._give_back()
            if (fixed := self._used()) + nbytes <= limit:
                return None
        if nbytes:
            problem = f"{nbytes:,} bytes are needed beside the {fixed:,} that must stay in memory, which would pass"
        else:
            problem = f"with this op's inputs and results, {fixed:,} bytes must stay in memory, which passes"
        return f"{problem} the worker's --memory-limit of {limit:,}; {trouble}"

    def _give_back(self) -> list[spilling.Buffer]:
        """Returns unused memory to the system, and lists the buffers that are held."""
        shared = list(self._host.state(VariableTable).initialized)
        shared += [storage for gpu in self._host.engine.gpus() for storage in gpu.spilled_to_host()]
        held = spilling.buffers(list(self.contexts), shared, self._host)
        shared_memory.give_back(buffer.owner for buffer in held)
        trim_heap()
        return held
