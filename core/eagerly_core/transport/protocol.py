"""The numbers that both ends of a link agree on. `worker.proto` explains them."""

from eagerly_core.errors import AbortedError, FailedPreconditionError
from eagerly_protos.v1 import worker_pb2

WORKER_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["Worker"]

# Raise the first when a client needs more of a worker than the last release's can do, and the second when a worker
# can no longer serve that release's clients.
REVISION, OLDEST_REVISION = 1, 0

LARGEST_FRAME = 16 << 20
LARGEST_INLINE = 8 << 10  # Larger tensors travel as attachments.
OUTPUT_STRIDE = 1 << 44  # Between the handles of one op's outputs.

WINDOW = 64 << 20  # Of work that a client may have sent and the worker not finished.
WORD_WORK = 256

ABORT_KEY = "*"

# How a relay's UNAVAILABLE begins when the worker is gone, and when it runs but does not answer.
RELAY_REFUSED = "relay:"
# A refusal that ends so is no proof of death: a coordinator that has restarted knows a worker only once it rejoins.
RELAY_UNKNOWN = "is not a member of this cluster"
RELAY_BUSY = "busy:"


def restarted(task: str) -> AbortedError:
    return AbortedError(f"{task} has restarted, and its old tensors are gone; recover() takes it in", task=task)


def check_revisions(worker: str, oldest: int, newest: int) -> None:
    """Raises unless this client is among those that a worker can serve."""
    if newest < REVISION:
        raise FailedPreconditionError(
            f"{worker} runs an older release of eagerly than this client, or its coordinator does; upgrade them"
        )
    if oldest > REVISION:
        raise FailedPreconditionError(f"{worker} runs a newer release of eagerly; upgrade this client")
