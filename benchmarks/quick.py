"""Times the standard workloads on two local workers, over each transport. It takes under a minute."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import eagerly as eg
from harness import CHAIN, ELEMENTS, LEARNING_RATE, WORKLOADS, Trial, classifier, figure, host_ones, print_table

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from certificates import secured_cluster

TRANSPORTS = ["auto", "tcp", "tls", "grpc"]


class Eagerly:
    def __init__(self, context):
        self.context = context
        self.first, self.second = context.tasks()[0], context.tasks()[-1]

    def filled(self, size, value, task=None):
        tensor = eg.full(size, float(value), device=task or self.first)
        self.context.sync()
        return tensor

    def roundtrip(self):
        one = self.filled(1, 1)
        return Trial(lambda _: (one + one).item())

    def stream(self, length=CHAIN):
        one = self.filled(1, 1)

        def chain(_):
            total = one
            for _ in range(length):
                total = total + one
            return total.item()

        return Trial(chain)

    def put(self):
        return Trial(lambda array: eg.asarray(array, device=self.first)[-1].item(), host_ones)

    def get(self):
        return Trial(lambda tensor: tensor.numpy()[-1], lambda: self.filled(ELEMENTS, 2))

    def get_and_read(self):
        return Trial(lambda tensor: tensor.numpy().max(), lambda: self.filled(ELEMENTS, 2))

    def copy(self):
        return Trial(lambda tensor: tensor.to_device(self.second)[-1].item(), lambda: self.filled(ELEMENTS, 2))

    def allreduce_small(self, size=1):
        def reduce(tensors):
            ends = [total[-1] for total in eg.collectives.all_reduce(tensors)]
            return min(end.item() for end in ends)

        return Trial(reduce, lambda: [self.filled(size, 1, task) for task in (self.first, self.second)])

    def allreduce_big(self):
        return self.allreduce_small(ELEMENTS)

    def step_eager(self, wrap=lambda step: step):
        features, labels, initial = classifier()
        x, y = eg.asarray(features, device=self.first), eg.asarray(labels, device=self.first)
        w1, b1, w2, b2 = weights = [eg.Variable(each, device=self.first) for each in initial]

        @wrap
        def step():
            with eg.GradientTape() as tape:
                loss = eg.mean(eg.nn.cross_entropy(eg.nn.relu(x @ w1 + b1) @ w2 + b2, y))
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(LEARNING_RATE * gradient)
            return loss

        return Trial(lambda _: step().item())

    def step_traced(self):
        return self.step_eager(eg.function)


@contextlib.contextmanager
def connected(transport):
    """`tls` is what workers on several machines get: TCP, encrypted."""
    if transport != "tls":
        with eg.LocalCluster(2) as cluster, eg.connect(cluster, transport=transport) as context:
            yield context
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        secured_cluster(Path(folder), 2) as cluster,
        eg.connect(cluster.server_def, token=cluster.token, transport="tcp") as context,
    ):
        yield context


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--transport", action="append", choices=TRANSPORTS, help="default: each in turn")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each transport")
    args = parser.parse_args()
    columns = {}
    for transport in args.transport or TRANSPORTS:
        with connected(transport) as context:
            columns[transport] = {name: figure(Eagerly(context), name) for name in args.workloads}
    if args.json:
        return print(*map(json.dumps, columns.values()), sep="\n")
    rows = [[name, WORKLOADS[name].unit, *(column[name] for column in columns.values())] for name in args.workloads]
    print_table(["workload", "unit", *columns], rows)


if __name__ == "__main__":
    main()
