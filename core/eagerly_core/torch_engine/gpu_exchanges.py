"""A collective that a function begins and ends later. Its inputs leave the GPU then, so the function need not wait."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from eagerly_core.torch_engine.gpu_array import GpuArray
from eagerly_core.torch_engine.table import Attrs

BEGIN = "_BeginCollective"


def begin(op: Any, attrs: Attrs, runtime: Any, *inputs: Any) -> Any:
    """The op's kernel looks into its lists only in the work that it leaves for later."""
    lists = list(inputs[: len(attrs["T"])]), list(inputs[len(attrs["T"]) :])
    for each in inputs:
        if type(each) is GpuArray and each.ready is None:
            each.ready = each.memory.streams.compute.record_event()

    def in_background(work: Callable[[Any], Any]) -> Any:
        def on_host(own: Any) -> Any:
            for values in lists:
                values[:] = [each.load() if type(each) is GpuArray else each for each in values]
            return (yield from work(own))

        return runtime.in_background(on_host)

    return op.kernel(*lists, runtime=SimpleNamespace(in_background=in_background), **attrs)
