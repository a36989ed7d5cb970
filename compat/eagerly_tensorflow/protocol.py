"""What both directions need to know of TensorFlow's protocol."""

from eagerly_protos.tensorflow import eager_pb2, worker_pb2

EAGER_SERVICE = eager_pb2.DESCRIPTOR.services_by_name["EagerService"]
WORKER_SERVICE = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]
LARGEST_MESSAGE = 2**31 - 1  # A tensor is one message, and protobuf allows no more.
UNSTORED = -1  # The id of an op whose outputs come back in its reply.
