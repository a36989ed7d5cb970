"""The default engine. Its arrays are NumPy's, and its kernels are those that stand in the ops' definitions."""

from collections.abc import Mapping, Sequence
from typing import Any

from eagerly_core.dtypes import Array
from eagerly_core.engines.base import Engine, Kernel
from eagerly_core.engines.chains import is_sole
from eagerly_core.specs import LARGE, Spec


class NumPyEngine(Engine):
    holds_ndarrays = True

    def from_host(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def bind(self, op: Any, attrs: Mapping[str, Any], runtime: Any) -> Kernel:
        kernel: Kernel = op.bind(attrs, runtime)
        return kernel

    def allocate(self, op: Any, output: Spec, runtime: Any) -> Array | None:
        takes_out = "out" in op.kernel_keywords and not output.dtype.hasobject
        return runtime.allocate(output.shape, output.dtype) if takes_out else None

    def overwrites(self, op: Any) -> bool:
        return bool(op.overwrites)

    def may_overwrite(self, inputs: list[Any]) -> bool:
        return is_sole(inputs, 0)

    def specialize(self, op: Any, inputs: Sequence[Spec], output: Spec, attrs: Any, may_view: bool) -> Kernel | None:
        kernel: Kernel | None = op.view_rule(inputs, output, attrs) if may_view and op.view_rule else None
        # The size is unknown if folding fixed the inputs' sizes after the output's were inferred.
        if kernel is None and op.shortcut_rule and output.nbytes is not None and output.nbytes < LARGE:
            kernel = op.shortcut_rule(inputs, output, attrs)
        return kernel
