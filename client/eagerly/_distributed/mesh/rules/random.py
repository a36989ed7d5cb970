"""Random ops, and others that can make any range of their flat output. Each member makes only its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly._distributed.mesh import splits
from eagerly._distributed.mesh.call import Call, rule
from eagerly._runtime.composite import Split
from eagerly._tensor import Tensor, raw_ops
from eagerly_core.library.statistics import generator
from eagerly_core.library.statistics.random import STATELESS
from eagerly_core.ops.registry import all_ops


def _whole_on_each(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [call.mesh.laid_out(x, None) if call.mesh.split_of(x) else x for x in inputs]


def _draw(call: Call, shape: Sequence[int], inputs: Sequence[Tensor], start: int) -> Any:
    signature, attr = call.op.signature, call.op.start_attr
    grouped = signature.group([shape, *inputs], signature.input_lengths(len(call.inputs), call.attrs))
    return call.again(*grouped, **{attr: call.attrs[attr] + start})


def _joined(call: Call, pieces: Sequence[Tensor], split: Split) -> Tensor:
    """The output, from ranges of its flat order."""
    return call.mesh.laid_out(raw_ops.Reshape(call.mesh.joined(pieces, 0), call.shape), split)


def _in_ranges(call: Call, shape: tuple[int, ...], *others: Any) -> Tensor:
    mesh, inputs = call.mesh, _whole_on_each(call, call.inputs[1:])

    def each(draw: Callable[[int, Sequence[Tensor]], Tensor]) -> list[Tensor]:
        return mesh.each(lambda rank, *own: draw(rank, own), *inputs)

    split = splits.automatic(call.outputs[0], mesh.size)
    if split is None:
        return mesh.joined(each(lambda _, own: _draw(call, shape, own, 0)), None)
    if math.prod(shape[: split.axis]) > 1:
        flat = splits.even(0, math.prod(shape), mesh.size).runs
        return _joined(call, each(lambda rank, own: _draw(call, (len(flat[rank]),), own, flat[rank].start)), split)
    row, shapes = math.prod(shape[split.axis + 1 :]), [splits.with_size(shape, split.axis, len(x)) for x in split.runs]
    return mesh.joined(each(lambda rank, own: _draw(call, shapes[rank], own, split.bounds[rank] * row)), split.axis)


rule(*(op.name for op in all_ops() if op.start_attr), always=True)(_in_ranges)


@rule("_RandomBlocks", always=True)
def _(call: Call, shape: tuple[int, ...], key: Tensor, parameters: list[Tensor]) -> Tensor:
    """An element depends on the parameters of those before it in its block, so these are dealt out by whole blocks."""
    mesh, count = call.mesh, math.prod(shape)
    split = splits.automatic(call.outputs[0], mesh.size)
    if split is None or call.attrs["method"] not in generator.ELEMENTWISE or not any(x.ndim for x in parameters):
        return _in_ranges(call, shape)
    blocks = splits.even(0, math.ceil(count / generator.BLOCK), mesh.size).bounds
    flat = Split(0, tuple(min(count, bound * generator.BLOCK) for bound in blocks))
    dealt = [
        mesh.laid_out(raw_ops.Reshape(raw_ops.BroadcastTo(x, shape), (-1,)), flat) if x.ndim else x for x in parameters
    ]

    def draw(rank: int, *own: Tensor) -> Any:
        return _draw(call, (len(flat.runs[rank]),), own, blocks[rank] * generator.BLOCK)

    return _joined(call, mesh.each(draw, *_whole_on_each(call, [key]), *dealt), split)


@rule(*STATELESS, always=True)
def _(call: Call, shape: tuple[int, ...], key: Tensor, counter: Tensor, alg: Tensor, *bounds: Tensor) -> Any:
    """These have TensorFlow's attrs and no others, so another op draws their ranges."""
    spec = call.outputs[0]
    if not splits.is_large(spec):
        return None
    return raw_ops._PhiloxRange(
        shape, key, counter, alg, list(bounds), of=call.op.name, total=spec.size, dtype=spec.dtype
    )


@rule("RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt", always=True)
def _(call: Call, shape: tuple[int, ...], *bounds: Tensor) -> Any:
    """With no seed, the pieces need not agree on anything."""
    split = splits.automatic(call.outputs[0], call.mesh.size)
    if split is None or call.attrs["seed"] or call.attrs["seed2"]:
        return None
    shapes = [splits.with_size(shape, split.axis, len(run)) for run in split.runs]
    return call.mesh.joined(call.mesh.each(lambda rank, *own: call.again(shapes[rank], *own), *bounds), split.axis)


@rule("RandomShuffle")
def _(call: Call, x: Tensor) -> Any:
    if call.attrs["seed"] or call.attrs["seed2"]:
        return None
    key, count = raw_ops.RandomUniformInt((3,), np.int64(0), np.int64(2**63 - 1)), np.int64(x.shape[0])
    order = raw_ops._RandomBlocks(x.shape[:1], key, [count, count], method="sample", dtype=count.dtype)
    return raw_ops.GatherV2(x, order, 0)
