"""Whatever stops a restore, old and new values are never left side by side."""

import contextlib
import itertools
import os
import signal
import sys

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from eagerly.checkpoint import restore, save
from support import LOCAL, T0, T1, TASKS


@contextlib.contextmanager
def at_call(name, number, action):
    """Runs `action` as this thread makes that call of a Python function with this name, counted from 0."""
    calls = itertools.count()

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_name == name and next(calls) == number:
            action()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def variables(*devices, size=1):
    return {str(n): eg.Variable(np.zeros(size), device=device) for n, device in enumerate(devices)}


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_an_interruption_at_any_point_leaves_all_the_old_values_or_all_the_new(ctx, tmp_path, how):
    state = variables(LOCAL, T0, LOCAL, T1)
    save(tmp_path / "m", dict.fromkeys(state, np.ones(1)))
    interrupt = ctx.cancel if how == "cancel" else lambda: signal.raise_signal(signal.SIGINT)
    outcomes = set()
    for name, number in itertools.product(["execute_together", "download", "assign"], range(7)):
        for variable in state.values():
            variable.assign([0.0])
        ctx.sync()
        with contextlib.suppress(KeyboardInterrupt, errors.CancelledError), at_call(name, number, interrupt):
            restore(tmp_path / "m", state)
        outcomes.add(tuple(variable.item() for variable in state.values()))
    assert outcomes - {(0, 0, 0, 0)} == {(1, 1, 1, 1)}


def test_a_worker_that_dies_during_the_assigning_does_not_stop_the_others(tmp_path):
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        state = variables(T0, T1, LOCAL)
        save(tmp_path / "m", dict.fromkeys(state, np.ones(1)))
        with (
            pytest.raises(errors.UnavailableError, match="task:0"),
            at_call("assign_all", 0, lambda: os.kill(cluster.pids[TASKS[0]], signal.SIGKILL)),
        ):
            restore(tmp_path / "m", state)
        ctx.recover()
        assert [state["1"].item(), state["2"].item()] == [1, 1]


def test_a_disk_that_fails_during_the_assigning_leaves_no_value_to_be_misused(device, tmp_path):
    size = 3_000_000  # Too large to be held between the check and the assigning.
    state = variables(device, device, size=size)
    save(tmp_path / "m", dict.fromkeys(state, np.ones(size)))
    with (
        pytest.raises(errors.DataLossError, match="no values until they are restored again"),
        at_call("assign_all", 0, lambda: os.truncate(tmp_path / "m.data-00000-of-00001", 9 * size)),
    ):
        restore(tmp_path / "m", state)
    for variable in state.values():
        with pytest.raises(errors.FailedPreconditionError, match="no value"):
            variable.numpy()
    restore(save(tmp_path / "m", dict.fromkeys(state, np.ones(size))), state)
    assert [variable[-1].item() for variable in state.values()] == [1, 1]
