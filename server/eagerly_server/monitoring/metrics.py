"""Workers' counters in Prometheus's format. They are read at each scrape, so ops pay nothing for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from eagerly_protos.v1.coordinator_pb2 import Description
from eagerly_server.monitoring.web import Route

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATES = ("alive", "absent", "dead", "left")
# For each of a worker's counters: its metric's name, what to divide it by, and what it means.
_METRICS = {
    "ops": ("ops_total", 1, "Ops run. A function call counts as one."),
    "errors": ("errors_total", 1, "Failures that started here."),
    "bytes_sent": ("sent_bytes_total", 1, "Tensor bytes sent, to clients and to peers."),
    "bytes_received": ("received_bytes_total", 1, "Tensor bytes received, from clients and from peers."),
    "peer_bytes_sent": ("peer_sent_bytes_total", 1, "Tensor bytes sent to other workers."),
    "peer_bytes_received": ("peer_received_bytes_total", 1, "Tensor bytes received from other workers."),
    "contexts": ("contexts", 1, "Open contexts."),
    "grpc_links": ("grpc_links", 1, "Links that run over gRPC, and not over a faster direct connection."),
    "tensors": ("tensors", 1, "Handles held, cached constants included."),
    "memory_bytes": ("memory_bytes", 1, "Resident memory."),
    "memory_limit_bytes": ("memory_limit_bytes", 1, "The memory limit, or 0."),
    "spilled_bytes": ("spilled_bytes", 1, "Tensors and variables on disk."),
    "uptime_ms": ("uptime_seconds", 1000, "Time since the worker started."),
}


def worker_metrics(task: Callable[[], str], counters: Callable[[], Mapping[str, int]]) -> Route:
    return _route(lambda: _families("eagerly_worker", {task(): counters()}))


def coordinator_metrics(describe: Callable[[], Description]) -> Route:
    """Its names differ from a worker's own, so whoever scrapes both counts nothing twice."""

    def collect() -> Iterator[Metric]:
        description = describe()
        yield GaugeMetricFamily("eagerly_view", "Rises with each change of the members.", description.view)
        tasks = GaugeMetricFamily("eagerly_tasks", "Tasks in each state.", labels=["state"])
        for state in _STATES:
            tasks.add_metric([state], sum(each.state == state for each in description.tasks))
        up = GaugeMetricFamily("eagerly_task_up", "1 if the task is alive, else 0.", labels=["task"])
        for each in description.tasks:
            up.add_metric([each.member.task], each.state == "alive")
        yield from (tasks, up)
        alive = {each.member.task: each.status.counters for each in description.tasks if each.state == "alive"}
        yield from _families("eagerly_task", alive)

    return _route(collect)


def _families(prefix: str, tasks: Mapping[str, Mapping[str, int]]) -> Iterator[Metric]:
    for counter, (name, divisor, meaning) in _METRICS.items():
        kind: Any = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"{prefix}_{name}", meaning, labels=["task"])
        for task, counters in tasks.items():
            family.add_metric([task], counters.get(counter, 0) / divisor)
        yield family


def _route(families: Callable[[], Iterable[Metric]]) -> Route:
    class Families(Collector):
        def collect(self) -> Iterable[Metric]:
            return families()

    registry = CollectorRegistry()
    registry.register(Families())
    ProcessCollector(registry=registry)
    return Route(_CONTENT_TYPE, lambda: generate_latest(registry))
