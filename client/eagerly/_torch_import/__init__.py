"""`eg.from_torch`. PyTorch is imported by its first call, and only in the client."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from eagerly._runtime.devices import DeviceLike
from eagerly_core.errors import FailedPreconditionError

if TYPE_CHECKING:
    from eagerly._torch_import.model import Model


def from_torch(
    module: Any,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    device: DeviceLike | None = None,
    split: Callable[[str, tuple[int, ...]], int | None] | None = None,
) -> "Model":
    """A `torch.nn.Module` as eagerly's own ops and variables, in the mode that it is in now.

    The first four arguments are those of `torch.export.export`. The weights go to `device`, or else to the scope's. On
    a mesh they are replicated, except where `split(name, shape)` gives an axis.
    """
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise FailedPreconditionError("from_torch needs PyTorch in the client: pip install torch") from error
    from eagerly._torch_import.model import Model, Source
    from eagerly._torch_import.weights import place

    source = Source(module, args, kwargs or {}, dynamic_shapes)
    program = source.program()
    return Model(source, program, *place(module, device, split))
