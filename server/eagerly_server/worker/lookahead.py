"""Reading on in a frame's code from a large op: which ops can run with it, and which of its inputs die with it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from eagerly_core.engines import chains
from eagerly_core.engines.chains import Chain, Link
from eagerly_core.errors import EagerlyError
from eagerly_core.specs import Spec, spec_of
from eagerly_server.worker.steps import Step


class Run(NamedTuple):
    """Elementwise ops that stand side by side in the code, up to `end`, with the releases between and after them."""

    chain: Chain
    ops: list[tuple[Step, int]]
    inputs: list[int]
    kept: list[int]
    released: list[int]
    end: int


def releases(code: Sequence[int], at: int) -> list[int]:
    """The handles that are released from this position on, before the next op."""
    return [-code[each] for each in takewhile(lambda each: code[each] < 0, range(at, len(code)))]


def find_run(
    code: Sequence[int], at: int, steps: Mapping[int, Step], values: Mapping[int, Any], later: Callable[[], list[int]]
) -> Run | None:
    """`later` gives the releases with which the next frame begins."""
    specs: dict[int, Spec] = {}
    found: list[tuple[Step, int, Sequence[int]]] = []
    released: list[int] = []
    while at < len(code) and len(found) < chains.MOST_LINKS and (step := steps.get(code[at])) and step.is_elementwise:
        op_id, handles = code[at + 1], code[at + 2 : at + 2 + step.inputs]
        given = [specs.get(handle) or _spec_in(values, handle) for handle in handles]
        output = _output(step, given)
        if output is None or not chains.is_worth_it(list(filter(None, given)), output):
            break
        if found and (output.shape != specs[found[0][1]].shape or not chains.cannot_fail(output)):
            break
        specs[op_id] = output
        found.append((step, op_id, handles))
        released += (after := releases(code, at + 2 + step.inputs))
        at += 2 + step.inputs + len(after)
        if not chains.cannot_fail(output):
            break
    if not found:
        return None
    dead = {*released, *(later() if at == len(code) else ())}
    inputs = list(dict.fromkeys(handle for _, _, handles in found for handle in handles if handle not in specs))
    slots = {handle: slot for slot, handle in enumerate([*inputs, *specs])}
    links = [
        Link(step.kernel, step.takes_out, tuple(map(slots.__getitem__, handles)), specs[op_id])
        for step, op_id, handles in found
    ]
    kept = [handle for handle in specs if handle not in dead]
    chain = Chain(links, len(inputs), [slots[each] for each in kept], [slots[each] for each in inputs if each in dead])
    return Run(chain, [(step, op_id) for step, op_id, _ in found], inputs, kept, released, at)


def _spec_in(values: Mapping[int, Any], handle: int) -> Spec | None:
    value = values.get(handle)
    return spec_of(value) if hasattr(value, "shape") else None


def _output(step: Step, inputs: Sequence[Any]) -> Spec | None:
    """None if an input is not at hand, or if the op is to fail on its own."""
    if step.op is None or None in inputs or len(inputs) != step.inputs:
        return None
    try:
        return step.op.resolve(tuple(inputs), tuple(step.attrs.items())).outputs[0]
    except EagerlyError:
        return None
