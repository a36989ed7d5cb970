"""Remote tensors, gradients and collectives on a cluster of Python processes."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from eagerly import _math, _numpy
from eagerly import errors as errors
from eagerly._autodiff.checker import check_gradients as check_gradients
from eagerly._autodiff.custom_gradient import custom_gradient as custom_gradient
from eagerly._autodiff.tape import GradientTape as GradientTape
from eagerly._autodiff.transforms import grad as grad
from eagerly._autodiff.transforms import stop_gradient as stop_gradient
from eagerly._autodiff.transforms import value_and_grad as value_and_grad
from eagerly._batching import vmap as vmap
from eagerly._cluster import *  # noqa: F403
from eagerly._distributed.mesh import Mesh as Mesh
from eagerly._distributed.parallel import ParallelDevice as ParallelDevice
from eagerly._distributed.sharded import ShardedVariable as ShardedVariable
from eagerly._extend.custom import CustomDevice as CustomDevice
from eagerly._extend.custom import Operation as Operation
from eagerly._extend.custom import register_custom_device as register_custom_device
from eagerly._extend.logging_device import LoggingDevice as LoggingDevice
from eagerly._extend.user_ops import register_gradient as register_gradient
from eagerly._extend.user_ops import register_op as register_op
from eagerly._indexed_slices import IndexedSlices as IndexedSlices
from eagerly._math import *  # noqa: F403
from eagerly._math.einsum import einsum as einsum
from eagerly._profiling import profile as profile
from eagerly._runtime.backend import Device as Device
from eagerly._runtime.devices import device as device
from eagerly._runtime.devices import transfer_guard as transfer_guard
from eagerly._tensor import Tensor as Tensor
from eagerly._tensor import raw_ops as raw_ops
from eagerly._torch_import import from_torch as from_torch
from eagerly._tracing import *  # noqa: F403
from eagerly._variable import Variable as Variable
from eagerly.graph import op_def as op_def

_numpy.attach(_sys.modules[__name__])

# Imported on first use, so that a program pays only for the libraries that it needs.
_MODULES = ("checkpoint", "collectives", "elastic", "fft", "fs", "graph", "io", "linalg", "nn", "optim", "random")

if not _typing.TYPE_CHECKING:
    __all__ = sorted(
        {name for name in globals() if not name.startswith("_") and name not in _MODULES}.union(_math.__all__)
    )

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'eagerly' has no attribute {name!r}")
        return _importlib.import_module(f"eagerly.{name}")

    def __dir__():
        return [*__all__, *_MODULES]
