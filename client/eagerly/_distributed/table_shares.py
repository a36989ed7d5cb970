"""Sharing out the files of a table among devices, and agreeing on the dtypes of its columns."""

import contextlib
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

from eagerly._distributed.waiting import outcomes, raise_first
from eagerly._runtime.backend import Backend, Value
from eagerly._tensor import Tensor
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.formats import tables
from eagerly_core.library.system import data_files


def load_shares(members: Sequence[Backend], table: dict[str, Any], request: dict[str, Any]) -> dict[str, list[Tensor]]:
    """Each column as a part on each member, which reads the rows in an equal share of the files' bytes.

    `table` is the answer of `_DescribeTable`.
    """
    request = {**request, "kinds": table["kinds"]}
    parts = None
    if len(members) > 1:
        # A cut in a CSV file may fall inside a quoted cell, which the member before it then finds unclosed.
        # Whole files are read rightly, and their errors have the right row.
        with contextlib.suppress(InvalidArgumentError):
            parts = _agreed(members, _spans(table["files"], len(members), cut=True), request)
    parts = parts or _agreed(members, _spans(table["files"], len(members), cut=False), request)
    empty = [name for name in table["unnamed"] if request["kinds"][name] == [tables.GAP] and not request["columns"]]
    return {name: each for name, each in parts.items() if name not in empty}


def _spans(files: Sequence[tuple[str, int]], count: int, cut: bool) -> list[list[tuple[str, int, int, int]]]:
    """For each of `count` members, its files with the bounds of its bytes in each, and their sizes."""
    starts = [0, *itertools.accumulate(size for _, size in files)]
    bounds = [starts[-1] * member // count for member in range(count + 1)]
    if not cut:
        bounds = [min(starts, key=lambda start: abs(start - bound)) for bound in bounds]
    return [
        [
            (path, max(low - start, 0), min(high - start, size), size)
            for (path, size), start in zip(files, starts, strict=False)
            if max(low, start) < min(high, start + size) or not size
        ]
        for low, high in itertools.pairwise(bounds)
    ]


def _agreed(members: Sequence[Backend], spans: Sequence[Any], request: dict[str, Any]) -> dict[str, list[Tensor]]:
    """Reads the shares, and again if any member meets cells that need another dtype. It updates the request's kinds."""
    kinds = request["kinds"]
    while True:
        found = tables.dtypes_for(request)
        shares = [
            member.execute(
                data_files.load_table, (), (("T", found), ("request", json.dumps({**request, "spans": own})))
            )
            for member, own in zip(members, spans, strict=True)
        ]
        answers = _answers([share[0] for share in shares])
        for at, name in enumerate(kinds):
            kinds[name] = sorted({kind for answer in answers for kind in answer["kinds"][at]})
        if tables.dtypes_for(request) == found and all(answer["fits"] for answer in answers):
            break
        del shares
    for share, answer in zip(shares, answers, strict=True):
        for value in share[1:]:
            value.spec = value.spec._replace(shape=(answer["rows"],))
    return {name: [Tensor(share[at]) for share in shares] for at, name in enumerate(kinds, 1)}


def _answers(values: Sequence[Value]) -> list[Any]:
    answers = outcomes(functools.partial(value.backend.download, value) for value in values)
    raise_first(answers)
    return [json.loads(answer.tobytes()) for answer in answers]
