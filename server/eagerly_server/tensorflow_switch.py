"""The server's only way into `eagerly_tensorflow`, which is loaded only if a cluster uses TensorFlow's protocol."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eagerly_tensorflow.serving.service import TensorFlowService


def service_class() -> "type[TensorFlowService]":
    """For a worker that was started with `--tensorflow`."""
    from eagerly_tensorflow.serving.service import TensorFlowService

    return TensorFlowService


def status_asker() -> Callable[..., dict[str, Any]]:
    """For a coordinator that has met a server which does not speak eagerly's protocol."""
    from eagerly_tensorflow.status import ask_all

    return ask_all
