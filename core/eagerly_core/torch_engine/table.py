"""The table of torch's kernels, by the name of their op.

A kernel takes the op's attrs and then its flat inputs: tensors, or Python ints and lists for the static ones. It
changes none of them, and makes new tensors on their device. It may return None, to leave a case to NumPy's kernel.

An array kernel is only for GPUs. It takes the GPU's memory first, and gets variables and `GpuArray`s in place of
tensors, so that it can see what the host knows of them.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch.cuda import jiterator

from eagerly_core.ops.registry import Kernel, Op

Attrs: TypeAlias = Mapping[str, Any]
KERNELS: dict[str, Kernel] = {}
ARRAY_KERNELS: dict[str, Kernel] = {}
# An attr that only kernels see. An `in_place` op may then write to its first input, once it needs no more memory.
IN_PLACE = "_in_place"
_NARROW = (torch.float16, torch.bfloat16)


def kernel(*names: str, table: dict[str, Kernel] = KERNELS) -> Callable[[Kernel], Kernel]:
    def register(function: Kernel) -> Kernel:
        table.update(dict.fromkeys(names, function))
        return function

    return register


array_kernel = functools.partial(kernel, table=ARRAY_KERNELS)


def elementwise(source: str) -> Kernel:
    """One GPU kernel from a C++ function of one element of each tensor. Torch compiles it when it is first used.

    `T` is the tensors' dtype, or float for 16-bit floats.
    """
    build = functools.cache(lambda: jiterator._create_jit_fn(source))
    return lambda *tensors: build()(*tensors)


def writable(attrs: Attrs, x: Any) -> Any:
    return x if IN_PLACE in attrs else x.clone(memory_format=torch.contiguous_format)


def static_inputs(op: Op, attrs: Attrs) -> list[bool]:
    """For each flat input, whether it is static."""
    return [arg.name in op.static for arg in op.signature.inputs for _ in arg.dtypes_under(attrs)]


def widened(function: Kernel) -> Kernel:
    """Makes a kernel of several steps compute 16-bit floats in float32, and round once. It leaves other than floats."""

    @functools.wraps(function)
    def run(attrs: Attrs, *inputs: Any) -> Any:
        dtype = next(x.dtype for x in inputs if torch.is_tensor(x))
        if dtype not in _NARROW:
            return function(attrs, *inputs) if dtype.is_floating_point else None
        result = function(attrs, *(x.float() if getattr(x, "dtype", None) == dtype else x for x in inputs))
        if isinstance(result, list):
            return [y.to(dtype) for y in result]
        return None if result is None else result.to(dtype)

    return run
