"""Generated from the op registry: no kernel takes much more memory than a worker makes room for.

Each op's samples are stretched along each of their axes, and run behind the same guard as on a worker.
"""

import itertools
import tracemalloc

import numpy as np
import pytest

import eagerly as eg
from eagerly._runtime import nests
from eagerly._runtime.local import LOCAL_RUNTIME, LocalBackend
from eagerly_core import dtypes
from eagerly_core.built_in import BUILT_IN
from eagerly_core.large_outputs import within_limit
from eagerly_core.ops.room import this_thread
from eagerly_core.specs import spec_of, total_bytes

ELEMENTS = 1 << 18
BUFFERS = 300_000  # NumPy's own, and the blocks in which some kernels work, do not grow with the inputs.
SHARE = 0.08  # Of the inputs and outputs. A worker may pass its limit by a tenth.


class Meter:
    """Notes the last op that ran: its inputs and outputs, its peak of memory, and the room that it asked for."""

    def __init__(self, monkeypatch):
        plain = LocalBackend.execute

        def execute(backend, op, inputs, attrs):
            specs = tuple(value.spec for value in inputs)
            outputs, self.asked, results = op.resolve(specs, attrs).outputs, 0, []

            def kernel(*_):
                results.extend(plain(backend, op, inputs, attrs))

            tracemalloc.start()
            try:
                within_limit(op, kernel, LOCAL_RUNTIME, specs, outputs, leaves=False)(*(x.data for x in inputs))
                self.peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            self.specs = [*specs, *(spec_of(value.data) for value in results)]
            return results

        monkeypatch.setattr(LocalBackend, "execute", execute)
        monkeypatch.setattr(LOCAL_RUNTIME.host, "reserve", self.reserve)
        monkeypatch.setattr(this_thread, "host", LOCAL_RUNTIME.host)

    def reserve(self, nbytes):
        self.asked += nbytes

    def excess(self, buffers):
        """As a share of the inputs and outputs."""
        return (self.peak - self.asked - buffers) / total_bytes(self.specs)


def is_array(x):
    return isinstance(x, np.ndarray | np.generic)


def scale(op):
    """Convolutions work in blocks of megabytes, which only larger inputs make negligible."""
    return 16 if "Conv" in op.name else 1


def ways_to_stretch(op, sample):
    """All the axes of each size, and the first axis of the inputs of each shape and of each rank."""
    shapes = [x.shape for x in nests.flatten(sample.inputs) if is_array(x)]
    if "Conv" in op.name:  # Only the batch, since a kernel loops in Python over a filter.
        yield lambda shape, axis: shape != shapes[1] and not axis
        return
    for size in set(itertools.chain(*shapes)):
        yield lambda shape, axis, size=size: shape[axis] == size
    for rank in set(map(len, shapes)):
        yield lambda shape, axis, rank=rank: len(shape) == rank and not axis
    for chosen in set(shapes):
        yield lambda shape, axis, chosen=chosen: shape == chosen and not axis


def stretch(meter, op, sample, dtype, is_long):
    """Runs a sample with some axes made long. False if the op refuses, or grows faster than they do."""

    def elements(times):
        def long(x):
            x = x.astype(dtype) if x.dtype in dtypes.FLOAT else x
            return np.tile(x, [times if is_long(x.shape, axis) else 1 for axis in range(x.ndim)]) if x.ndim else x

        inputs = nests.map_leaves(lambda x: long(x) if is_array(x) else x, list(sample.inputs))
        getattr(eg.raw_ops, op.name)(*inputs, **sample.attrs)
        return sum(spec.size for spec in meter.specs)

    try:
        first, second, third = map(elements, (2, 3, 4))
        return 0 < third - second == second - first and elements(ELEMENTS * scale(op) // (third - second))
    except eg.errors.EagerlyError:
        return False


@pytest.mark.parametrize("op", [op for op in BUILT_IN if op.samples()], ids=str)
def test_a_kernel_takes_no_more_than_it_asks_for(op, monkeypatch):
    meter, found = Meter(monkeypatch), []
    for sample, dtype in itertools.product(
        op.samples()[: 2 if scale(op) > 1 else 6], (np.float16, np.float32, np.float64)
    ):
        for is_long in ways_to_stretch(op, sample):
            if stretch(meter, op, sample, dtype, is_long):
                found.append((round(meter.excess(BUFFERS * scale(op)), 2), " ".join(map(str, meter.specs))))
    assert max(found, default=(0,))[0] <= SHARE, max(found)
