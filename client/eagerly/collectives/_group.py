"""A collective's members, when each is a client of its own."""

import itertools
from dataclasses import dataclass, field

from eagerly._cluster.context import Context
from eagerly._runtime.backend import Device
from eagerly._runtime.scope import current_context, open_contexts
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.names import task_name
from eagerly_core.ops.attrs import Attrs

_LONGEST_KEY = 256
_LARGEST_GROUP = 1 << 16
_numbers = itertools.count()


@dataclass(frozen=True)
class Group:
    """This client's place among `size` peers, each with its tensor on a different task of one cluster.

    Calls under one key meet in the order in which each member makes them. Different keys are independent.

    - While a call waits for its peers, the device runs later ops, up to the first that needs the result. Inside
      `eg.function` the function waits.
    - Keep the same object: its first call is announced to every task of the cluster, and later ones only to the
      members. If a key's members change, each must make a new `Group`.
    - A first call meets only once every member's client has answered its worker, so it never meets a call that a
      dead client left behind.
    - Once members have met, a call raises AbortedError if another's client has closed its context, has been dead for
      its `failure_timeout`, or has been silent for its `lease`. Before that, it cannot be told from one that is late.
    - A call that times out or is cancelled is withdrawn, and so are those queued behind it under that key. After a
      timeout, a call with the same tensors counts as that call again, and meets a member that was only late. One with
      other tensors counts as the next, and the late member's call raises DeadlineExceededError, so all stay in step.
    - The members of a group smaller than the cluster are not known until its first call has met. Give that call a
      timeout, since a task that died before arriving cannot be told from one that was never a member.
    """

    key: str | int
    size: int
    rank: int
    _number: int = field(default_factory=lambda: next(_numbers), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.key, str | int) or not 0 < len(str(self.key)) <= _LONGEST_KEY:
            raise InvalidArgumentError(
                f"a group's key is an int or 1 to {_LONGEST_KEY} characters, not {self.key!r:.80}"
            )
        if not isinstance(self.size, int) or not 1 <= self.size <= _LARGEST_GROUP:
            raise InvalidArgumentError(f"a group's size is an int from 1 to {_LARGEST_GROUP}, not {self.size!r:.80}")
        if not isinstance(self.rank, int) or not 0 <= self.rank < self.size:
            raise InvalidArgumentError(f"the ranks of this group are 0 to {self.size - 1}, not {self.rank!r:.80}")

    def _attrs(self, device: Device) -> Attrs:
        # A traced device is known only by name, so the current context is asked first.
        candidates = filter(None, [current_context(), *open_contexts])
        context = next((each for each in candidates if device in each.devices), current_context())
        server_def = context.server_def if isinstance(context, Context) else None
        jobs = {} if server_def is None else server_def.jobs
        addresses = {task_name(job, index): address for job in jobs for index, address in jobs[job].items()}
        if device.task not in addresses:
            raise InvalidArgumentError(
                f"a group's member must be on a task of a cluster, not on {device}; "
                "connect with job= and task=, or place it on a worker"
            )
        own = (("key", str(self.key)), ("rank", self.rank), ("group", str(self._number)))
        return (*own, ("tasks", tuple(addresses)), ("addresses", tuple(addresses.values())))
