"""Tracks as a file in the Trace Event format, and as a table of where the time went."""

import json
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from eagerly_core.text import table
from eagerly_core.timeline import Event, Label, Recording, short


class Track(NamedTuple):
    """One lifetime of a task, on the client's clock. `note` says what is missing from it."""

    task: str
    recording: Recording
    clock_error: int = 0
    note: str = ""


class _Place(NamedTuple):
    event: Event
    pid: int
    tid: int


def write(file: TextIO, tracks: Sequence[Track], origin: int) -> None:
    file.write('{"displayTimeUnit": "ns", "traceEvents": [')
    for position, event in enumerate(_trace_events(tracks, origin)):
        file.write(f"{',' * bool(position)}\n{json.dumps(event, separators=(',', ':'))}")
    file.write("\n]}\n")


def _trace_events(tracks: Sequence[Track], origin: int) -> Iterator[dict[str, Any]]:
    def at(pid: int, tid: int, time: int) -> dict[str, Any]:
        return {"pid": pid, "tid": tid, "ts": (time - origin) / 1000}

    places = []
    tids: dict[tuple[int, str], int] = {}
    for pid, (task, recording, clock_error, note) in enumerate(tracks, 1):
        # Perfetto would take a name that starts with a slash for a path, and show only its last part.
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": short(task).removeprefix("/")}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        facts = {"clock_error_us": clock_error / 1000, "dropped_events": recording.dropped}
        yield {"ph": "i", "s": "p", "name": note or "profile starts", **at(pid, pid, origin), "args": facts}
        # An event comes before those inside it.
        for event in sorted(recording.events, key=lambda event: (event.start, -event.end)):
            if (tid := tids.get((pid, event.thread))) is None:
                tid = tids[pid, event.thread] = len(tracks) + 1 + len(tids)
                name = event.thread.rpartition(" ")[0]
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
            kind, name, line = event.label
            args = {key: text for key, text in (("inputs", event.detail), ("source", line)) if text}
            duration = (event.end - event.start) / 1000
            yield {"ph": "X", "cat": kind, "name": name, **at(pid, tid, event.start), "dur": duration, "args": args}
            places.append(_Place(event, pid, tid))
    for number, (source, target) in enumerate(_flows(places), 1):
        # Perfetto points an arrow at whichever of its two events starts later, and a wait often starts before the
        # send. So the arrow goes to an event of its own, at the end of the wait.
        leaves, arrives = source.event.start + 1, target.event.end - 3
        if max(leaves, target.event.start) < arrives:  # Otherwise the clocks' error is larger than the trip.
            flow = {"cat": "flow", "name": "tensor", "id": number}
            yield {"ph": "X", "cat": "copy", "name": "arrival", **at(target.pid, target.tid, arrives), "dur": 0.002}
            yield {"ph": "s", **flow, **at(source.pid, source.tid, leaves)}
            yield {"ph": "f", "bp": "e", **flow, **at(target.pid, target.tid, arrives + 1)}


def _flows(places: Sequence[_Place]) -> Iterator[tuple[_Place, _Place]]:
    """Each send with the wait that took it, and each fetch with the op that made its tensor."""
    sends: dict[tuple[Any, ...], deque[_Place]] = defaultdict(deque)
    ops: dict[tuple[int, str], _Place] = {}
    tied = [(place, place.event.tie[0], tuple(place.event.tie[1:])) for place in places if place.event.tie]
    for place, role, name in tied:
        if role == "send":
            sends[name].append(place)
        elif role == "op":
            ops[name] = place
    for place, role, name in tied:
        if role == "receive" and sends[name]:
            yield sends[name].popleft(), place
        elif role == "fetch" and name in ops:
            yield ops[name], place


def summary(tracks: Sequence[Track], top: int) -> Iterator[str]:
    calls, times = Counter[Label](), Counter[Label]()
    tasks = [("TASK", "WORKING", "WAITING", "")]
    for task, recording, _, note in tracks:
        spent = Counter[bool]()
        for label, (count, time) in recording.totals.items():
            spent[label.kind == "wait"] += time
            if label.kind != "wait":
                calls[label] += count
                times[label] += time
        working, waiting = ("-", "-") if note else (_time(spent[False]), _time(spent[True]))
        if recording.dropped:
            note = f"its last {recording.dropped:,} events are not in the file; raise max_events"
        tasks.append((short(task), working, waiting, note))
    ops = [("OP", "CALLS", "TIME", "EACH", "SHARE", "LINE")]
    for label, time in times.most_common(top):
        figures = f"{calls[label]:,}", _time(time), _time(time / calls[label]), f"{time / (times.total() or 1):.0%}"
        ops.append((label.name, *figures, _line(label.source)))
    yield from table(ops, right=(1, 2, 3, 4))
    yield ""
    yield from table(tasks, right=(1, 2))


def _line(source: str) -> str:
    found = re.match(r'File "(.*)", line (\d+)', source)
    return f"{os.path.basename(found[1])}:{found[2]}" if found else source


def _time(nanoseconds: float) -> str:
    size, unit = (1e9, "s") if nanoseconds >= 1e9 else (1e6, "ms") if nanoseconds >= 1e6 else (1e3, "us")
    return f"{nanoseconds / size:,.1f} {unit}"
