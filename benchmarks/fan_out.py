"""The client's cost for an eager op on every worker: up to 32 real workers, and up to 1,000 simulated ones.

A simulated worker has the real link and a socket of its own, and acknowledges each frame without running it.
A figure is the processor time of the client's process, its background thread included.
"""

import contextlib
import multiprocessing
import resource
import selectors
import socket
import statistics
import time

import eagerly as eg
from eagerly._cluster.remote import RemoteBackend
from eagerly._cluster.router import Router
from eagerly._cluster.worker_link import WorkerLink
from eagerly._runtime.backend import Device
from eagerly_core.errors import CancelledError, to_status
from eagerly_core.names import parse_device
from eagerly_core.transport.framing import LENGTH, FrameReader
from eagerly_core.transport.lanes import SocketLane
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import ContextOptions, Endpoint, Frame
from harness import print_table


def acknowledge(pipe):
    """Stands in for the workers behind the sockets that it is sent."""

    def reader_for(connection):
        last = Frame(done=1 << 60)

        def deliver(frame, _):
            if frame.ping or frame.seq % 64 == 1:
                last.seq, last.ack = last.seq + 1, max(last.ack, frame.seq)
                connection.sendall(LENGTH.pack(last.ByteSize()) + last.SerializeToString())

        return FrameReader(deliver, int)

    selector = selectors.DefaultSelector()
    while connection := pipe.recv():
        selector.register(connection, selectors.EVENT_READ, reader_for(connection))
    pipe.send(None)
    while True:
        for key, _ in selector.select():
            with contextlib.suppress(ConnectionError):
                key.data.feed(key.fileobj.recv(1 << 16))


@contextlib.contextmanager
def simulated(count):
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    process = spawn.Process(target=acknowledge, args=(theirs,), daemon=True)
    process.start()
    router, devices = Router(ContextOptions(failure_seconds=60), Security(), False), []
    for index in range(count):
        device = Device(parse_device(f"/job:worker/replica:0/task:{index}/device:CPU:0"))
        link = WorkerLink(router, Endpoint(task=device.task, address="127.0.0.1:1", context=index + 1), None)
        link.dialing = True  # It has its lane, and must never look for another.
        near, far = socket.socketpair()
        with far:
            pipe.send(far)
        link.attach(SocketLane(near), 0)
        device._backend = RemoteBackend(device, link)
        devices.append(device)
    pipe.send(None)
    pipe.recv()
    yield devices, router.flush
    for device in devices:
        device._backend.close(to_status(CancelledError("the benchmark is over")))
    process.kill()
    process.join()


@contextlib.contextmanager
def real(count):
    with eg.LocalCluster(count) as cluster, eg.connect(cluster) as context:
        yield context.tasks(), context.sync


def microseconds(step, value, finish, ops):
    """For each op of a chain."""
    times = []
    for _ in range(4):
        began = time.process_time()
        for _ in range(ops):
            value = step(value)
        finish()
        times.append((time.process_time() - began) / ops * 1e6)
    return statistics.median(times[1:])


def measure(workers, count):
    with workers(count) as (devices, finish):
        replicas = eg.ParallelDevice(devices)
        ones = [eg.ones(1, device=device) for device in replicas.members]
        looped = microseconds(lambda xs: [x + one for x, one in zip(xs, ones, strict=True)], ones, finish, 128)
        with eg.device(replicas):
            one = eg.ones(1)
            together, alone = (microseconds(lambda x: x + one, one, finish, ops) for ops in (1024, 1))
    return f"{count:,} {workers.__name__}", together, alone, looped


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cases = [(real, 2), (real, 8), (real, 32), (simulated, 32), (simulated, 256), (simulated, 1000)]
    header = ["workers", "µs per op in a chain", "µs for one op alone", "µs per op, by a loop over the workers"]
    print_table(header, [measure(*case) for case in cases])
