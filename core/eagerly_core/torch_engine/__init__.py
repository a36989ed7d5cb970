"""The torch engine: PyTorch as a library of kernels, for a worker's CPU and its GPUs.

Only a worker that asks for it imports the modules below, and with them torch.
"""

from eagerly_core.engines import Engine
from eagerly_core.errors import UnimplementedError


def load() -> Engine:
    try:
        from eagerly_core.torch_engine.cpu import TorchEngine
    except ImportError as error:
        raise UnimplementedError(
            f"the torch engine needs PyTorch on the worker ({error}); install eagerly with its [torch] extra"
        ) from None
    return TorchEngine()
