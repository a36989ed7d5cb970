"""The numbers that both ends of a link agree on. `worker.proto` explains them."""

from eagerly_core.errors import AbortedError
from eagerly_protos.v1 import worker_pb2

WORKER_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["Worker"]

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
