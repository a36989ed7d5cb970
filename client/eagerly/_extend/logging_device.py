"""A custom device that reports what passes through it."""

import logging
from collections.abc import Callable, Sequence

from eagerly._extend.custom import CustomDevice, Operation
from eagerly._runtime.devices import DeviceLike, as_device
from eagerly._tensor import Tensor
from eagerly_core.errors import InvalidArgumentError


class LoggingDevice(CustomDevice):
    """Runs everything on `underlying`, and gives `log` a line for each op and copy.

    By default the lines go to the logger "eagerly", at level INFO.
    """

    _kind = "LOGGING"

    def __init__(self, underlying: DeviceLike, *, log: Callable[[str], object] | None = None) -> None:
        self.underlying = as_device(underlying)
        self._log = log or logging.getLogger("eagerly").info

    def copy_on(self, tensor: Tensor) -> Tensor:
        self._log(f"copy {tensor._spec} from {tensor.device} to {self}")
        return self.assemble([tensor.to_device(self.underlying)])

    def copy_off(self, tensor: Tensor) -> Tensor:
        self._log(f"copy {tensor._spec} off {self}")
        return self.components(tensor)[0]

    def execute(self, op: Operation, inputs: list[Tensor]) -> list[Tensor]:
        arguments = [str(x._spec) for x in inputs] + [f"{name}={value}" for name, value in op.attrs.items()]
        self._log(f"{op.name}({', '.join(arguments)}) on {self}")
        outputs = op.run([self.unwrap(x) if self.holds(x) else x for x in inputs], self.underlying)
        return [self.assemble([output]) for output in outputs]

    def components(self, tensor: Tensor) -> list[Tensor]:
        return [self.unwrap(tensor)]

    def assemble(self, components: Sequence[Tensor]) -> Tensor:
        if len(components) != 1:
            raise InvalidArgumentError(f"{self} packs one tensor, not {len(components)}")
        return self.wrap(components[0], like=components)
