"""Data-parallel training on whichever workers are alive."""

import collections
import contextlib
import logging
import math
import numbers
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly._cluster.context import Context
from eagerly._distributed.parallel import ParallelDevice
from eagerly._extend.custom import custom_device_of
from eagerly._runtime import composite, nests
from eagerly._runtime.backend import Backend
from eagerly._runtime.devices import device as device_scope
from eagerly._runtime.local import local_device
from eagerly._runtime.scope import scoped
from eagerly._runtime.staging import Staging, commit
from eagerly._tensor import Operand, Tensor, raw_ops
from eagerly._variable import Variable
from eagerly.optim import _Optimizer, _State
from eagerly_core import dtypes
from eagerly_core.checkpoint.writer import checksum_of
from eagerly_core.errors import (
    AbortedError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    EagerlyError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)

__all__ = ["Trainer"]

_LOST = (UnavailableError, AbortedError)
# On the same workers. A step that keeps failing there has lost something else, such as a parameter server.
_MOST_RETRIES = 3
_POLL_SECONDS = 0.1
_QUICK_LOOK_SECONDS = 0.1

_log = logging.getLogger("eagerly")


class Trainer:
    """Mirrors `state` on every worker of `job`, and runs steps that take effect once or not at all.

    `state` is nested variables and optimizers. They are moved in place, so references to them stay good. A step's
    writes to other variables, such as a parameter server's, are made when the step has succeeded.

    With fewer than `min_workers` alive, a step waits up to `timeout` seconds for more. New workers are looked for
    every `check_every` seconds.
    """

    def __init__(
        self,
        context: Context,
        state: Any,
        *,
        job: str = "worker",
        min_workers: int = 1,
        timeout: float = 60,
        check_every: float = 1,
    ) -> None:
        if not isinstance(context, Context):
            raise InvalidArgumentError(f"a trainer needs the context from eg.connect(), not {context!r:.80}")
        if not isinstance(min_workers, int) or min_workers < 1:
            raise InvalidArgumentError(f"min_workers is an int from 1, not {min_workers!r:.80}")
        for name, seconds in (("timeout", timeout), ("check_every", check_every)):
            if not isinstance(seconds, numbers.Real) or not seconds >= 0:
                raise InvalidArgumentError(f"{name} is a number of seconds, not {seconds!r:.80}")
        self._context, self._job, self._min_workers = context, job, min_workers
        self._timeout, self._check_every = timeout, check_every
        self._optimizers: list[_Optimizer] = []
        self._state = self._variables_in(state)
        self._variables: list[Variable] = list(dict.fromkeys(nests.flatten(self._state)))
        if not self._variables:
            raise InvalidArgumentError("a trainer needs at least one variable in its state")
        # Each worker's copy of each variable. A task that restarts is a new backend.
        self._handles: dict[Backend, list[Tensor]] = {}
        self._next_check = -math.inf
        # The state as of the last whole step, by the task that holds it, while a step runs or has to be undone.
        advice = "so it has no one value to give each worker; make them equal, or leave it out of the trainer's state"
        self._saved: dict[Backend | None, list[Tensor]] = {None: [_common_value(v, advice) for v in self._variables]}
        for optimizer in self._optimizers:
            optimizer._may_grow = False
        self._surviving(lambda: None)

    def _variables_in(self, nest: Any) -> Any:
        if isinstance(nest, _Optimizer):
            nest = nest.state
        if isinstance(nest, _State):
            self._optimizers.append(nest.optimizer)
            return dict(nest or nest.optimizer.state)
        if isinstance(nest, dict):
            return {key: self._variables_in(item) for key, item in nest.items()}
        if isinstance(nest, list | tuple):
            return getattr(nest, "_make", type(nest))(map(self._variables_in, nest))
        if isinstance(nest, Variable):
            return nest
        if isinstance(getattr(nest, "state", None), dict):
            return self._variables_in(nest.state)
        raise InvalidArgumentError(f"a trainer's state holds variables and optimizers, not a {type(nest).__name__}")

    @property
    def replicas(self) -> ParallelDevice:
        """The device that the state is on now. Each change of workers makes a new one."""
        return self._replicas

    def step(self, function: Callable[..., Any], *batch: Any, **keywords: Any) -> Any:
        """Calls `function` on `replicas`, with each array of `batch` sharded by rows, and waits for its work.

        If a worker is lost, the state goes back to what it was, and the call is made again on those that are
        left. Any other error is raised with the state as it was. Tensors in the result come back as arrays.
        One that differs between members, such as a loss that was not all-reduced, raises InvalidArgumentError.

        UnavailableError or AbortedError is raised once it has come four times on the same workers. Too few workers
        raise DeadlineExceededError, and the step may be called again. If every worker that held the state is gone it
        raises DataLossError; the variables are then on the client with no values, so restore all of them and go on.
        """

        def shard(whole: Any) -> Any:
            if isinstance(whole, dict):
                return {key: shard(item) for key, item in whole.items()}
            return self._replicas.shard(whole)

        def attempt() -> Any:
            shards = list(map(shard, batch))
            with device_scope(self._replicas):
                return function(*shards, **keywords)

        return self._surviving(attempt)

    def read(self) -> Any:
        """The state as nested arrays."""
        return self._surviving(lambda: self._state)

    def _surviving(self, work: Callable[[], Any]) -> Any:
        failures: collections.Counter[tuple[Backend, ...]] = collections.Counter()
        with scoped(context=self._context, recorders=()), device_scope(None):
            while True:
                try:
                    self._prepare()
                    return self._commit(work)
                except _LOST as error:
                    self._next_check = -math.inf
                    failures[tuple(self._handles)] += 1
                    if failures[tuple(self._handles)] > _MOST_RETRIES:
                        self._undo()
                        raise
                    _log.warning("a step failed, and will be run again: %s", error.message)

    def _prepare(self) -> None:
        """Leaves the last whole step's state saved, and on every live worker."""
        if self._saved:
            return self._restore(self._live_workers())
        saved = self._snapshot()
        # A copy that failed is no use to go back to. This also shows the user errors that recovery would forget.
        self._context.sync()
        if not saved:
            raise self._all_lost()
        due = time.monotonic() >= self._next_check
        workers = self._live_workers() if due else self._known_workers()
        self._saved = saved
        if workers != list(self._handles):
            self._restore(workers if due else self._live_workers())

    def _commit(self, work: Callable[[], Any]) -> Any:
        staging = Staging({handle._value for handles in self._handles.values() for handle in handles})
        settings = [optimizer._settings for optimizer in self._optimizers]
        try:
            with scoped(staging=staging):
                result = nests.map_leaves(_on_host, work())
            self._context.sync()
        except BaseException as error:
            for optimizer, before in zip(self._optimizers, settings, strict=True):
                with contextlib.suppress(*_LOST):
                    optimizer._change({name: old for name, old in before.items() if getattr(optimizer, name) != old})
            if not isinstance(error, _LOST):
                self._undo()
            raise
        try:
            self._saved = {}
            _commit_all(staging)
        except (KeyboardInterrupt, CancelledError):
            _commit_all(staging)  # The step counts, so all of its writes must.
            raise
        return result

    def _undo(self) -> None:
        """If this fails too, the saved state stays, and the next step starts by putting it back."""
        with contextlib.suppress(EagerlyError):
            self._context.recover(0)
            if workers := self._known_workers():
                self._restore(workers)
                self._saved = {}

    def _snapshot(self) -> dict[Backend | None, list[Tensor]]:
        """This copies nothing: a variable that has been read gives its next update a new buffer."""
        copies: dict[Backend | None, list[Tensor]] = {}
        for holder, handles in self._handles.items():
            # The client holds only what `_all_lost` left, which has no value until it is restored.
            with contextlib.suppress(*_LOST, *[FailedPreconditionError] * (holder is local_device()._backend)):
                copies[holder] = [Variable._of(handle._value).read() for handle in handles]
        return copies

    def _restore(self, workers: list[Backend]) -> None:
        self._hand_out([worker for worker in workers if worker not in self._saved])
        if workers != list(self._handles):
            handles = {worker: self._handles.get(worker) or self._new_handles(worker) for worker in workers}
            self._replicas = ParallelDevice([worker.device for worker in workers])
            for variable, *copies in zip(self._variables, *handles.values(), strict=True):
                variable._handle = self._replicas.assemble(copies)._value
            self._handles = handles
            _log.info("training on %s", ", ".join(worker.device.task for worker in workers))
        for worker in workers:
            for handle, value in zip(self._handles[worker], self._saved[worker], strict=True):
                Variable._of(handle._value).assign(value)
        self._context.sync()

    def _hand_out(self, newcomers: list[Backend]) -> None:
        """Gives each the saved state. One that has got it all is a holder from then on, even if the source dies."""
        source = next((copy for copy in self._saved.values() if all(map(_survives, copy))), None)
        if source is None:
            raise self._all_lost()
        failure, copies = None, {}
        for worker in newcomers:
            try:
                copies[worker] = [value.to_device(worker.device) for value in source]
            except _LOST as error:
                failure = error
        for worker, copy in copies.items():
            try:
                # The size of a copy that failed is its error.
                raw_ops.AddN([raw_ops.Size(value, out_type=dtypes.int64) for value in copy]).item()
                self._saved[worker] = copy
            except _LOST as error:
                failure = error
        if failure is not None:
            raise failure

    def _all_lost(self) -> DataLossError:
        """Moves the variables to the client, with no values, so that a checkpoint can be restored into them."""
        client = local_device()._backend
        if client not in self._handles:
            self._handles = {client: self._new_handles(client)}
            for variable, handle in zip(self._variables, self._handles[client], strict=True):
                variable._handle = handle._value
        self._saved = {}
        return DataLossError("every worker that held the training state is gone; restore all of it from a checkpoint")

    def _new_handles(self, worker: Backend) -> list[Tensor]:
        return [
            raw_ops.VarHandleOp(dtype=each.dtype, shape=each.shape, debug_name=each.name or "", device=worker.device)
            for each in self._variables
        ]

    def _known_workers(self) -> list[Backend]:
        tasks = set(self._context.tasks(self._job))
        return list(dict.fromkeys(device._backend.host for device in self._context.devices if device.task in tasks))

    def _live_workers(self) -> list[Backend]:
        deadline = time.monotonic() + self._timeout
        while True:
            start = time.monotonic()
            alive = self._context.recover(0)
            now = time.monotonic()
            # Each look waits for a task that is silent, so slow looks are made less often.
            self._next_check = now + self._check_every * max(1, (now - start) / _QUICK_LOOK_SECONDS)
            if len(workers := self._known_workers()) >= self._min_workers:
                return workers
            if self._saved and not any(all(map(_survives, copy)) for copy in self._saved.values()):
                raise self._all_lost()
            if now >= deadline:
                raise DeadlineExceededError(
                    f"waited {self._timeout:g} s for {self._min_workers} workers in the job {self._job!r}; "
                    f"the tasks that are alive are: {', '.join(alive) or 'none'}"
                )
            time.sleep(_POLL_SECONDS)


def _commit_all(staging: Staging) -> None:
    """A task that has died is passed over: its variables are gone, and their next use says so."""
    queued = []
    for handle, stand_in in staging.commits():
        with contextlib.suppress(*_LOST):
            queued.append(commit(handle, stand_in))
    for done in queued:
        with contextlib.suppress(*_LOST):
            done.backend.download(done)


def _common_value(operand: Operand, complaint: str) -> Tensor:
    """The value that every member holds. If they differ, no one of them stands for the whole."""
    tensor = Tensor(operand._value)
    copies, layout = composite.flatten(tensor._value)
    if layout is None or not isinstance(custom_device_of(tensor), ParallelDevice):
        return tensor
    if not layout.is_uniform and len({checksum_of(np.asarray(each.backend.download(each))) for each in copies}) > 1:
        raise InvalidArgumentError(f"the members' copies of {operand!r} differ, {complaint}")
    return Tensor(copies[0])


def _on_host(leaf: Any) -> Any:
    advice = "so it has no one value to return; all-reduce or all-gather it, or return trainer.replicas.unpack() of it"
    return _common_value(leaf, advice).numpy() if isinstance(leaf, Operand) else leaf


def _survives(tensor: Tensor) -> bool:
    """Whether its device still has the backend that made it, as of the last recovery."""
    return tensor.device._backend is tensor._value.backend
