"""Choosing, from an op's `axes`, the axis along which its members share the work. It issues no op."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from eagerly._distributed.mesh import splits
from eagerly._runtime.composite import Split
from eagerly_core.ops.axes import Axes, Term
from eagerly_core.specs import Spec, total_bytes

Label: TypeAlias = str | int


class Cut(NamedTuple):
    """Each member works on one range of the axes that have this label."""

    label: Label
    bounds: tuple[int, ...]

    def split(self, term: Term) -> Split | None:
        return Split(term.index(self.label), self.bounds) if self.label in term else None


class Operand(NamedTuple):
    spec: Spec
    split: Split | None
    on_mesh: bool


def choose(axes: Axes, inputs: Sequence[Operand], outputs: Sequence[Spec], members: int) -> Cut | None:
    """The cut that moves the fewest bytes. None has every member run the whole op."""
    labelled = list(zip(inputs, axes.inputs, strict=True))
    kept = [Cut(label, x.split.bounds) for x, term in labelled if x.split and (label := term[x.split.axis]) is not None]
    if variables := [x for x in inputs if x.spec.held]:
        return kept[0] if variables[0].split and kept else None
    fresh = [Cut(label, splits.even(0, size, members).bounds) for label, size in axes.sizes.items() if size > 1]
    fresh = [cut for cut in fresh if any(cut.label in term for term in axes.inputs)]
    spread = total_bytes(x.spec for x in inputs if x.split)
    if not any(x.split for x in inputs):
        return _for_new(axes, inputs, outputs, members)
    options: list[Cut | None] = [*kept, *(fresh if spread >= splits.SPLIT_FROM or grows(inputs, outputs) else ())]
    if spread < splits.SPLIT_FROM or not options:
        options.append(None)

    def cost(cut: Cut | None) -> float:
        moved = sum(_moved(x, cut and cut.split(term), members) for x, term in labelled)
        if cut is None:
            return moved + (members - 1) * total_bytes(outputs)
        moved += members * max(
            map(sum, zip(*(_copied(x, cut.split(term), members) for x, term in labelled), strict=True))
        )
        summed = total_bytes(spec for spec, term in zip(outputs, axes.outputs, strict=True) if cut.label not in term)
        if not moved and summed < splits.SCATTERED_FROM:
            summed = 0  # Any other cut would leave this small result split, and it is mostly needed whole.
        # How much more than its share the busiest member would have.
        excess = members * max(map(len, Split(0, cut.bounds).runs)) / (cut.bounds[-1] or 1) - 1
        burden = total_bytes(outputs) if grows(inputs, outputs) else spread * (cut not in kept) + 1
        return moved + (members - 1) * summed + excess * burden

    return min(options, key=cost)


def grows(inputs: Sequence[Operand], outputs: Sequence[Spec]) -> bool:
    """Whether the outputs are large, and far larger than what the mesh holds of the inputs."""
    return total_bytes(outputs) >= max(splits.SPLIT_FROM, 2 * total_bytes(x.spec for x in inputs if x.on_mesh) + 1)


def _for_new(axes: Axes, inputs: Sequence[Operand], outputs: Sequence[Spec], members: int) -> Cut | None:
    """With no split input, the work is shared only if a large tensor would otherwise be made on every member."""
    if not outputs or not grows(inputs, outputs):
        return None
    term = axes.outputs[0]
    sizes = [0 if label is None else axes.sizes[label] for label in term]
    label = term[splits.best_axis(sizes, members)] if any(sizes) else None
    return None if label is None else Cut(label, splits.even(0, axes.sizes[label], members).bounds)


def _moved(x: Operand, wanted: Split | None, members: int) -> float:
    have, nbytes = x.split, x.spec.nbytes or 0
    if have is None or have == wanted:
        return 0
    if wanted is None:
        return nbytes * (members - 1)
    if have.axis != wanted.axis:
        return nbytes * (members - 1) / members
    pairs: Any = zip(have.runs, wanted.runs, strict=True)
    staying = sum(len(range(max(a.start, b.start), min(a.stop, b.stop))) for a, b in pairs)
    return nbytes * (1 - staying / (have.bounds[-1] or 1))


def _copied(x: Operand, wanted: Split | None, members: int) -> list[float]:
    """What it costs each member to copy a piece that gains rows. All then wait for the slowest."""
    if x.split is None or wanted is None or x.split.axis != wanted.axis:
        return [0] * members
    pairs = zip(x.split.runs, wanted.runs, strict=True)
    return [(x.spec.nbytes or 0) / members / 10 * bool(b and (b.start < a.start or b.stop > a.stop)) for a, b in pairs]
