"""Task and device names: `/job:worker/replica:0/task:1/device:CPU:0`, or any part of that."""

import functools
import re
from typing import NamedTuple

from eagerly_core.errors import InvalidArgumentError

JOB_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_PART = re.compile(
    rf"job:(?P<job>{JOB_NAME.pattern})|replica:(?P<replica>[0-9]{{1,9}})|task:(?P<task>[0-9]{{1,9}})"
    r"|(?:device:(?P<type>[A-Za-z][A-Za-z0-9_]*)|(?P<short>(?i:cpu|gpu)))(?::(?:(?P<index>[0-9]{1,9})|\*))?"
)

LOCAL_TASK = "/job:localhost/replica:0/task:0"


class DeviceName(NamedTuple):
    """A parsed name. A field that is None matches anything."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    number: int | None = None

    @property
    def is_full(self) -> bool:
        return None not in self

    @property
    def task_name(self) -> str:
        return _task_name(self.job, self.replica, self.task)

    def matches(self, full: "DeviceName") -> bool:
        return all(mine is None or mine == theirs for mine, theirs in zip(self, full, strict=True))

    def within(self, outer: "DeviceName") -> "DeviceName":
        """This name with its gaps filled from an enclosing scope's, as far as that is about the same place."""
        if self.job not in (None, outer.job) and outer.job is not None:
            return self
        if self.type not in (None, outer.type) and outer.type is not None:
            outer = outer._replace(number=None)
        return outer._replace(**{field: value for field, value in self._asdict().items() if value is not None})

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def __str__(self) -> str:
        labelled = (("job", self.job), ("replica", self.replica), ("task", self.task), ("device", self.type))
        text = "".join(f"/{label}:{value}" for label, value in labelled if value is not None)
        return text if self.number is None else f"{text}:{self.number}"


@functools.lru_cache(maxsize=4096)
def _task_name(job: str | None, replica: int | None, task: int | None) -> str:
    return str(DeviceName(job, replica, task))


@functools.lru_cache(maxsize=4096)
def parse_device(text: str) -> DeviceName:
    fields: dict[str, str] = {}
    for part in filter(None, text.split("/")):
        match = _PART.fullmatch(part)
        found = {key: value for key, value in match.groupdict().items() if value} if match else {}
        if "short" in found:
            found["type"] = found.pop("short")
        if not found or found.keys() & fields.keys():
            raise InvalidArgumentError(
                f"{text!r} is not a device name: {part!r} is malformed or repeated. Write "
                "'/job:worker/replica:0/task:0/device:CPU:0', or some of those parts"
            )
        fields |= found
    replica, task, index = (int(fields[key]) if key in fields else None for key in ("replica", "task", "index"))
    return DeviceName(fields.get("job"), replica, task, fields.get("type", "").upper() or None, index)


def task_name(job: str, index: int) -> str:
    return f"/job:{job}/replica:0/task:{index}"


def parse_task(text: str) -> tuple[str, int]:
    """The job and index in a task's name, or in the name of one of its devices."""
    name = parse_device(text)
    if name.job is None or name.task is None or name.replica:
        raise InvalidArgumentError(f"{text!r} does not name a task; write it as '/job:worker/task:0'")
    return name.job, name.task


def full_task_name(text: str) -> str:
    return task_name(*parse_task(text))
