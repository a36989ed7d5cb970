"""Running an op that spans tasks, as one part on each of them."""

import functools
from collections.abc import Sequence
from operator import attrgetter

from eagerly._runtime.backend import Backend, Part, Value, execute_together
from eagerly._runtime.local import local_device
from eagerly._runtime.placement import transfer
from eagerly_core.names import DeviceName
from eagerly_core.ops.attrs import Attrs
from eagerly_core.ops.registry import Op, Share
from eagerly_core.specs import Spec

_backend_of, _spec_of, _takes_parts, _name_of = map(attrgetter, ("backend", "spec", "takes_parts", "device._name"))


@functools.lru_cache(maxsize=256)
def _shares(op: Op, devices: tuple[DeviceName, ...], specs: tuple[Spec, ...], attrs: Attrs) -> Sequence[Share]:
    assert op.split is not None
    return op.split(tuple(name.task_name for name in devices), specs, attrs)


def execute_split(op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
    homes: list[Backend] = list(map(_backend_of, inputs))
    if not all(map(_takes_parts, homes)):
        return _execute_here(op, inputs, attrs)
    shares, parts = _shares(op, tuple(map(_name_of, homes)), tuple(map(_spec_of, inputs)), attrs), []
    for _, part_op, positions, _, part_attrs, peers in shares:
        # A task may have several devices. Its part runs on one, and the values hop there and back.
        backend = homes[positions[0]]
        own = [inputs[i] if homes[i] is backend else transfer(inputs[i], backend) for i in positions]
        parts.append(Part(backend, part_op, own, part_attrs, peers))
    outputs = {}
    for share, results in zip(shares, execute_together(parts), strict=True):
        for position, result in zip(share.outputs, results, strict=True):
            outputs[position] = result if result.backend is homes[position] else transfer(result, homes[position])
    return list(map(outputs.__getitem__, range(len(outputs))))


def _execute_here(op: Op, inputs: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
    """Fetches the inputs, runs the whole op on the client, and sends each output to its place."""
    op.resolve(tuple([value.spec for value in inputs]), attrs)
    here = local_device()._backend
    results = here.execute(op, [transfer(value, here) for value in inputs], attrs)
    return [transfer(result, value.backend) for result, value in zip(results, inputs, strict=False)]
