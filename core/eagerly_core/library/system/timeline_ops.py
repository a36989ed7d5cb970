"""The ops by which `eg.profile` runs a timeline on a worker."""

import time

import numpy as np

from eagerly_core.dtypes import Array
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.ops.registry import op
from eagerly_core.runtime import Runtime
from eagerly_core.timeline import Timeline

MOST_EVENTS = 2_000_000


@op("_StartTimeline", "-> started: bool", "most_events: int", shape=lambda: (), stateful=True, differentiable=False)
def start_timeline(*, most_events: int, runtime: Runtime) -> np.bool_:
    """It takes full effect from the next frame, so the client waits for `started`."""
    if not 0 <= most_events <= MOST_EVENTS:
        raise InvalidArgumentError(f"a timeline keeps from 0 to {MOST_EVENTS:,} events, not {most_events:,}")
    if runtime.timeline is not None:
        runtime.timeline.stop()
    timeline = Timeline(most_events)
    for name, value in {"timeline": timeline, **timeline.transfers(runtime)}.items():
        timeline.shadow(runtime, name, value)
    return np.True_


@op("_StopTimeline", "-> recording: uint8", shape=lambda: (None,), stateful=True, differentiable=False)
def stop_timeline(*, runtime: Runtime) -> Array:
    if runtime.timeline is None:
        raise FailedPreconditionError("no timeline is being recorded")
    return np.frombuffer(runtime.timeline.stop().serialize(), np.uint8)


@op("_ReadClock", "-> nanoseconds: int64", shape=lambda: (), stateful=True, differentiable=False)
def read_clock() -> np.int64:
    return np.int64(time.perf_counter_ns())
