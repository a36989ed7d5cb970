"""The last part of a restore, which must not stop half way and leave old values beside new ones."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence

from eagerly._runtime.backend import Backend, Value
from eagerly.checkpoint import _tasks
from eagerly_core.errors import CancelledError, EagerlyError
from eagerly_core.library.state.variable_ops import destroy_resource
from eagerly_core.library.system.checkpoint_ops import assign_variables

_MOST_INTERRUPTIONS = 3


def assign_all(
    on_workers: dict[Backend, list[Value]], steps: Iterable[Callable[[], None]], handles: Sequence[Value]
) -> None:
    """Runs _AssignVariables on each worker's inputs, and then `steps`. Doing any of those twice must be harmless.

    If they cannot all be done, the variables behind `handles` lose their values.
    """
    left = collections.deque([lambda: _assign_on_workers(on_workers), *steps])
    backends = {handle.backend.host for handle in handles}
    delayed: list[BaseException] = []
    try:
        while left:
            try:
                while left:
                    left[0]()
                    left.popleft()
            except (KeyboardInterrupt, SystemExit, CancelledError) as interruption:
                delayed.append(interruption)
                if len(delayed) >= _MOST_INTERRUPTIONS:
                    raise
            except EagerlyError as error:
                lost = [each for each in backends if each.device.task == error.task and _is_dead(each)]
                if not lost:
                    raise
                # A dead task's variables are gone, so the others can go on without it.
                delayed.append(error)
                if not [on_workers.pop(each) for each in lost if each in on_workers]:
                    left.popleft()
    except BaseException as error:
        error.add_note("The restore stopped half way, so its variables have no values until they are restored again.")
        for handle in handles:
            with contextlib.suppress(EagerlyError):
                handle.backend.execute(destroy_resource, [handle], ())
        raise
    if delayed:
        raise delayed[0]


def _assign_on_workers(pending: dict[Backend, list[Value]]) -> None:
    """Removes those that are done. It waits for all, as a variable whose error is unseen takes no later write."""
    errors = []
    for backend, done in _tasks.run_on_workers(assign_variables, pending).items():
        try:
            backend.download(done)
            del pending[backend]
        except CancelledError:
            raise
        except EagerlyError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _is_dead(backend: Backend) -> bool:
    try:
        backend.check_alive()
    except EagerlyError:
        return True
    return False
