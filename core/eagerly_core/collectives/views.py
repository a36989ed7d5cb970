"""What each member takes a collective to be, whether they agree, and the shapes that result."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core import dtypes
from eagerly_core.collectives.schedules import even_split
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.specs import Shape, Spec, merge_shapes, normalize_axis

REDUCTIONS = {
    "sum": (np.add, dtypes.NUMERIC | {dtypes.bool_}),
    "mean": (np.add, dtypes.INEXACT),
    "prod": (np.multiply, dtypes.NUMERIC | {dtypes.bool_}),
    "min": (np.minimum, dtypes.REAL | {dtypes.bool_}),
    "max": (np.maximum, dtypes.REAL | {dtypes.bool_}),
}
KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier")
_REDUCING = ("all_reduce", "reduce_scatter")
# These join rows that members hold, so the members may hold different numbers of them.
_UNEVEN = ("all_gather", "all_to_all")
_ALONG_AN_AXIS = (*_UNEVEN, "reduce_scatter")
_VIEWS_SHOWN = 16


class Request(NamedTuple):
    """A collective, apart from its tensors. The fields are attrs of the ops.

    A `transposed` one sends rows back the way that they came, as a gradient must. Its views are those
    of the collective that it undoes. `structure` describes how a member's tensors are nested.
    """

    kind: str
    size: int
    reduction: str = "sum"
    axis: int = 0
    root: int = 0
    transposed: bool = False
    structure: str = ""

    @property
    def has_axis(self) -> bool:
        return self.kind in _ALONG_AN_AXIS

    def __str__(self) -> str:
        arguments = [f"op={self.reduction!r}"] * (self.kind in _REDUCING) + [f"axis={self.axis}"] * self.has_axis
        arguments += [f"root={self.root}"] * (self.kind == "broadcast") + [f"size={self.size}"]
        return f"{'the gradient of ' * self.transposed}{self.kind}({', '.join(arguments)})"


class View(NamedTuple):
    """One member's request, and the specs of its tensors."""

    request: Request
    specs: tuple[Spec, ...]

    def __str__(self) -> str:
        nested = f" in {self.request.structure}" if self.request.structure else ""
        return f"{self.request} of {', '.join(map(str, self.specs)) or 'nothing'}{nested}"


def views_of(request: Request, specs: Sequence[Spec], members: int) -> tuple[View, ...]:
    """The views of members whose tensors are listed one member after another."""
    if members < 1 or len(specs) % members:
        raise InvalidArgumentError(f"{len(specs)} tensors cannot be shared among {members} members")
    count = len(specs) // members
    bare = [Spec(spec.dtype, spec.shape) for spec in specs]
    return tuple(View(request, tuple(bare[member * count : (member + 1) * count])) for member in range(members))


def as_json(view: View) -> list[Any]:
    return [view.request, [[dtypes.NUMBERS[spec.dtype], spec.shape] for spec in view.specs]]


def from_json(listed: list[Any]) -> View:
    request, specs = listed
    return View(Request(*request), tuple(Spec(dtypes.from_number(dtype), tuple(shape)) for dtype, shape in specs))


def seen_by_others(view: View) -> View:
    """What one member's view implies of the others'."""
    request, specs = view
    return View(request, tuple(Spec(spec.dtype, _shared_part(request, spec.shape)) for spec in specs))


def agree(views: Sequence[View], tasks: Sequence[str] = ()) -> list[Shape]:
    """For each tensor, what is known of the shape that all members have. Raises if they cannot go on together."""
    request, specs = views[0]
    allowed = REDUCTIONS[request.reduction][1] if request.kind in _REDUCING else dtypes.FAMILIES["data"]
    if len({(view.request, tuple(spec.dtype for spec in view.specs)) for view in views}) > 1:
        raise _disagreement(views, tasks)
    if not 0 <= request.root < request.size:
        raise InvalidArgumentError(f"root is {request.root}, but the ranks are 0 to {request.size - 1}")
    shapes = []
    for index, spec in enumerate(specs):
        if spec.dtype not in allowed:
            raise InvalidArgumentError(f"{request} cannot take {spec}; its dtypes are {dtypes.names(allowed)}")
        try:
            each = {_shared_part(request, view.specs[index].shape) for view in views}
            shapes.append(functools.reduce(merge_shapes, each))
        except InvalidArgumentError:
            if len({view.specs[index] for view in views}) == 1:
                raise
            raise _disagreement(views, tasks) from None
    return shapes


def _shared_part(request: Request, shape: Shape) -> Shape:
    if shape is not None and request.has_axis:
        normalize_axis(request.axis, len(shape))
    return _with_rows(shape, request.axis, None) if request.kind in _UNEVEN else shape


def _with_rows(shape: Shape, axis: int, rows: int | None) -> Shape:
    if shape is None:
        return None
    sizes = list(shape)
    sizes[axis] = rows
    return tuple(sizes)


def _disagreement(views: Sequence[View], tasks: Sequence[str]) -> InvalidArgumentError:
    holders: dict[View, list[int]] = {}
    for rank, view in enumerate(views):
        holders.setdefault(view, []).append(rank)
    lines = [f"  {name_members(ranks, tasks)}: {view}" for view, ranks in holders.items()]
    more = [f"  and {len(lines) - _VIEWS_SHOWN} more views"] * (len(lines) > _VIEWS_SHOWN)
    return InvalidArgumentError("\n".join(["the members of a collective disagree:", *lines[:_VIEWS_SHOWN], *more]))


def name_members(ranks: Sequence[int], tasks: Sequence[str]) -> str:
    shown = [f"member {rank}" + (f" ({tasks[rank]})" if tasks else "") for rank in ranks]
    more = f" and {len(shown) - _VIEWS_SHOWN} more" if len(shown) > _VIEWS_SHOWN else ""
    return ", ".join(shown[:_VIEWS_SHOWN]) + more


def row_blocks(request: Request, rows: Sequence[int], rank: int) -> tuple[list[int], list[int]]:
    """The rows in each block of a member's input and of its output, given how many each member has."""
    if request.kind == "all_gather":
        given, taken = [rows[rank]], list(rows)
    elif request.kind == "reduce_scatter":
        given = even_split(rows[rank], len(rows))
        taken = [given[rank]]
    else:
        size = len(rows)
        given, taken = even_split(rows[rank], size), [held // size + (rank < held % size) for held in rows]
    return (taken, given) if request.transposed else (given, taken)


def output_shapes(views: Sequence[View], ranks: Sequence[int], tasks: Sequence[str] = ()) -> list[Shape]:
    """The shapes that these members end with, one member after another."""
    request, shapes = views[0].request, agree(views, tasks)
    if request.transposed:
        return [spec.shape for rank in ranks for spec in views[rank].specs]
    if not request.has_axis:
        return shapes * len(ranks)
    results = []
    for rank in ranks:
        for index, shape in enumerate(shapes):
            held = [view.specs[index].shape if request.kind in _UNEVEN else shape for view in views]
            rows = [size for each in held if each is not None and (size := each[request.axis]) is not None]
            total = sum(row_blocks(request, rows, rank)[1]) if len(rows) == len(views) else None
            results.append(_with_rows(shape, request.axis, total))
    return results
