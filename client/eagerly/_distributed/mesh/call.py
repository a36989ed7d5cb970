"""One op on whole tensors, and the general ways to run it on their pieces."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from eagerly._distributed.mesh import planner, splits
from eagerly._distributed.mesh.pieces import Generated, Pieces
from eagerly._distributed.mesh.planner import Cut, Label
from eagerly._runtime import dispatch
from eagerly._runtime.backend import Value
from eagerly._runtime.composite import Split
from eagerly._runtime.literals import literal
from eagerly._tensor import Tensor, raw_ops
from eagerly_core import dtypes
from eagerly_core.errors import UnimplementedError
from eagerly_core.library.arranging.slicing import along
from eagerly_core.ops import axes as notation
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.axes import Axes
from eagerly_core.ops.floats import WIDER
from eagerly_core.ops.gradient_tools import cast
from eagerly_core.ops.registry import Op, lookup
from eagerly_core.specs import total_bytes


class Call:
    """`inputs` are on the mesh or are host data. `attrs` are complete, and `outputs` are specs."""

    def __init__(self, mesh: Pieces, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> None:
        self.mesh, self.op, self.inputs = mesh, op, inputs
        self.attrs, self.outputs = op.resolve(tuple(x._spec for x in inputs), attrs)
        # Those that the inputs' dtypes imply are left out, so that a rule may widen the inputs.
        implied = {arg.type_attr for arg in op.signature.inputs if not arg.is_list}
        self.given = tuple(pair for pair in attrs if pair[0] not in implied)
        # Set if the op ran on the pieces as they were, so that the next such call can skip all this.
        self.was_direct = False

    @property
    def shape(self) -> Any:
        return self.outputs[0].shape

    def split(self, x: Tensor) -> Split:
        """The split of an input that is known to have one."""
        split = self.mesh.split_of(x)
        assert split is not None
        return split

    def again(self, *inputs: Any, **attrs: Any) -> Any:
        """The same op on other inputs, with some attrs changed, wherever the scope says."""
        return raw_ops._call(self.op, inputs, dict(self.given) | attrs, None)

    def by_axes(self, rule: notation.Rule | None = None) -> list[Tensor]:
        rule = rule or self.op.axes
        if rule is None or not self.is_known:
            return self.on_whole()
        axes = notation.spell_out(rule, [x._spec for x in self.inputs], self.attrs, self.outputs)
        cut = planner.choose(axes, self._operands, self.outputs, self.mesh.size)
        if cut is None:
            return self.on_whole()
        results = self._in_blocks(axes, cut) or self._on_pieces(axes, cut)
        if len(results) == 1 and not self.op.stateful and not any(map(self.mesh.split_of, self.inputs)):
            self.was_direct = False
            return [self._generated(results[0]._value, axes)]
        return results

    @property
    def _operands(self) -> list[planner.Operand]:
        return [planner.Operand(x._spec, self.mesh.split_of(x), bool(x._value.backend.pull)) for x in self.inputs]

    @property
    def is_known(self) -> bool:
        """Whether all sizes and static inputs are. In a trace they may depend on data."""
        pairs = zip(self.inputs, static_flags(self.op, len(self.inputs), self.attrs), strict=True)
        return all(
            (x._spec.held or x).size is not None and (not static or x._spec.value is not None) for x, static in pairs
        )

    def on_whole(self) -> list[Tensor]:
        """Every member runs the op on whole inputs. One with effects or chance runs once."""
        mesh, split_inputs = self.mesh, [x for x in self.inputs if self.mesh.split_of(x)]
        variables = [x for x in self.inputs if x._spec.held]
        if any(map(mesh.split_of, variables)):
            raise UnimplementedError(f"{self.op.name} cannot use a variable that is split over a mesh")
        if not variables:
            self._check_gathered(split_inputs)
        inputs = [mesh.laid_out(x, None) if mesh.split_of(x) else x for x in self.inputs]
        if self.op.stateful and not variables and not any(spec.dtype is dtypes.resource for spec in self.outputs):
            first = [mesh.parts(x._value)[0] if x._value.backend is mesh else x._value for x in inputs]
            made = dispatch.execute(self.op, first, self.given, mesh.members[0])
            results = [mesh.laid_out(Tensor(value), None) for value in made]
        else:
            results = [mesh.joined(parts, None) for parts in self._each(inputs)]
            self.was_direct = not split_inputs
        if split_inputs or planner.grows(self._operands, self.outputs):
            results = [mesh.laid_out(y, splits.automatic(y._spec, mesh.size)) for y in results]
            self.was_direct &= not any(map(mesh.split_of, results))
        return results

    def _check_gathered(self, inputs: Sequence[Tensor]) -> None:
        if (nbytes := total_bytes(x._spec for x in inputs)) > splits.GATHER_LIMIT:
            raise UnimplementedError(
                f"{self.op.name} cannot run on the pieces of {', '.join(str(x._spec) for x in inputs)}, and gathering "
                f"{nbytes / 2**20:,.0f} MiB on every member is over the limit of {splits.GATHER_LIMIT >> 20} MiB. "
                "If it fits, pass mesh.replicate(x) or x.to_device(member); else work on the pieces with mesh.map"
            )

    def _each(self, inputs: Sequence[Tensor], shapes: dict[int, Split] | None = None) -> list[Sequence[Tensor]]:
        """Each output's pieces. `shapes` says how to cut the inputs that are shapes."""

        def run(rank: int, *pieces: Tensor) -> list[Tensor]:
            values = [piece._value for piece in pieces]
            for position, (axis, bounds) in (shapes or {}).items():
                spec = values[position].spec
                values[position] = literal(
                    splits.with_size(spec.value, axis, bounds[rank + 1] - bounds[rank]), spec.dtype, True
                )
            return list(map(Tensor, dispatch.execute(self.op, values, self.given, self.mesh.members[rank], True)))

        return list(zip(*self.mesh.each(run, *inputs), strict=True))

    def _on_pieces(self, axes: Axes, cut: Cut) -> list[Tensor]:
        mesh, wanted, made = self.mesh, list(map(cut.split, axes.inputs)), list(map(cut.split, axes.outputs))
        shapes = {position: split for position in axes.shapes if (split := wanted[position])}
        moving = [at not in shapes and mesh.split_of(x) != wanted[at] for at, x in enumerate(self.inputs)]
        if not any(x._spec.held for x in self.inputs):
            self._check_gathered([x for at, x in enumerate(self.inputs) if moving[at] and not wanted[at]])
        inputs = [mesh.laid_out(x, wanted[at]) if moving[at] else x for at, x in enumerate(self.inputs)]
        self.was_direct = not shapes and not any(moving) and all(made)
        if not all(made) and self.outputs[0].dtype in WIDER:  # A member's partial sum may not fit 16 bits.
            inputs = [cast(raw_ops, x, WIDER.get(x.dtype, x.dtype)) for x in inputs]
        pieces = zip(self._each(inputs, shapes), made, self.outputs, strict=True)
        return [
            mesh.joined(parts, split.axis) if split else cast(raw_ops, summed(mesh, parts), spec.dtype)
            for parts, split, spec in pieces
        ]

    def _in_blocks(self, axes: Axes, cut: Cut) -> list[Tensor] | None:
        """Keeps a large operand that every member needs from being whole anywhere, by a loop over one of its axes."""
        mesh, pairs = self.mesh, list(zip(self.inputs, axes.inputs, strict=True))
        gathered = [(x._spec.nbytes or 0, term) for x, term in pairs if mesh.split_of(x) and not cut.split(term)]
        nbytes, term = max(gathered, key=lambda pair: pair[0], default=(0, ()))
        labels: list[Label] = [label for label in term if label is not None]
        if nbytes <= 2 * splits.BLOCK_BYTES or not labels or len(self.outputs) != 1 or axes.shapes or self.op.stateful:
            return None
        (made,), count = axes.outputs, math.ceil(nbytes / splits.BLOCK_BYTES)
        label = max(labels, key=lambda label: (min(axes.sizes[label], count), label in made))
        total: Any = None
        for run in filter(None, splits.even(0, axes.sizes[label], count).runs):
            item = slice(run.start, run.stop)
            block = [x[along(term.index(label), x.ndim, item)] if label in term else x for x, term in pairs]
            (result,) = Call(mesh, self.op, block, self.given)._on_pieces(axes, cut)
            if label not in made:
                total = (
                    result
                    if total is None
                    else (raw_ops.LogicalOr if result.dtype == dtypes.bool_ else raw_ops.AddV2)(total, result)
                )
                continue
            if total is None:
                total = zeros(mesh, self.shape, result.dtype, cut.split(made))
            total[along(made.index(label), len(made), item)] = result
        return [total]

    def _generated(self, value: Value, axes: Axes) -> Tensor:
        def again(split: Split) -> Value | None:
            label = axes.outputs[0][split.axis]
            return None if label is None else self._on_pieces(axes, Cut(label, split.bounds))[0]._value

        generated = Generated(value.spec, value.backend, value.data)
        generated.again = again
        return Tensor(generated)


def static_flags(op: Op, count: int, attrs: Any) -> list[bool]:
    lengths = op.signature.input_lengths(count, attrs)
    return [
        arg.name in op.static for arg, length in zip(op.signature.inputs, lengths, strict=True) for _ in range(length)
    ]


def summed(mesh: Pieces, parts: Sequence[Tensor]) -> Tensor:
    """The sum of a tensor from each member."""
    values, first = [part._value for part in parts], parts[0]
    if (first._spec.nbytes or 0) < splits.SCATTERED_FROM:
        return Tensor(mesh.whole(mesh.collective("all_reduce", values), None))
    axis = splits.best_axis(first.shape, mesh.size)
    return mesh.joined(list(map(Tensor, mesh.collective("reduce_scatter", values, axis=axis))), axis)


def zeros(mesh: Pieces, shape: Sequence[int], dtype: dtypes.DType, split: Split | None) -> Tensor:
    shapes = [splits.with_size(shape, split.axis, len(run)) for run in split.runs] if split else [shape] * mesh.size
    zero = np.zeros((), dtype)
    return mesh.joined(mesh.each(lambda rank: raw_ops.Fill(tuple(shapes[rank]), zero)), split and split.axis)


# Takes the call, and its inputs as a kernel does, with the static ones as Python values. None leaves it to `axes`.
Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor] | None]
BY_HAND: dict[Op, tuple[Rule, bool]] = {}


def rule(*names: str, always: bool = False) -> Callable[[Rule], Rule]:
    """Registers how ops run where their `axes` do not say. It is asked only if an input is split, or `always`."""

    def register(function: Rule) -> Rule:
        BY_HAND.update(dict.fromkeys(map(lookup, names), (function, always)))
        return function

    return register
