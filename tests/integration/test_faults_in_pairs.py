"""Faults over TLS and near the memory limit: each alone, and then two at a time."""

import contextlib
import itertools
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import eagerly as eg
from certificates import secured_cluster
from faults import cutting, frozen
from integration.test_faults import (  # noqa: F401 (they run again, with the fixtures here)
    client,
    test_a_frozen_worker_is_declared_dead_and_can_come_back,
    test_a_killed_worker_fails_its_ops_spares_the_others_and_is_recovered_after_a_restart,
    test_a_worker_inside_a_long_kernel_is_not_declared_dead,
    test_ctrl_c_ends_any_wait_and_the_context_still_works,
    test_every_write_happens_exactly_once_while_connections_are_cut,
    test_nor_is_one_whose_kernel_holds_the_interpreter,
)
from support import T0, T1, TASKS, eventually, free_port, serving, worker_counters

SIZE = 1 << 18
BYSTANDER = """
    eg.connect(JOBS, transport="tcp", lease=2)
    print("working", flush=True)
    while True:
        eg.collectives.all_reduce([eg.ones(1 << 18, device=f"/job:worker/task:{task}") for task in (0, 1)])[0].numpy()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secured")
    with secured_cluster(folder, 3, "--memory-limit=192MiB", f"--spill-dir={folder}") as cluster:
        yield cluster


@pytest.fixture
def connect(cluster):
    return lambda **options: eg.connect(cluster.server_def, token=cluster.token, transport="tcp", **options)


class Faults:
    """Each method is a block, inside which the work goes on."""

    def __init__(self, cluster, folder, stack):
        self.cluster, self.address, self._stack = cluster, f"127.0.0.1:{free_port()}", stack
        self._listed = folder / "cluster.pb"
        self._listed.write_bytes(cluster.server_def.to_proto().SerializeToString())
        self._start_coordinator()

    def _start_coordinator(self):
        arguments = ("coordinator", "--listen", self.address, "--server-def", self._listed)
        env = {"EAGERLY_TOKEN": self.cluster.token}
        self._coordinator = self._stack.enter_context(serving(*arguments, *self.cluster.tls_flags, env=env))

    def cut_connections(self):
        rng = random.Random(0)
        return cutting([self.cluster.pids[task] for task in TASKS[:2]], lambda: rng.uniform(0.1, 0.4))

    @contextlib.contextmanager
    def pause_a_worker(self):
        pid = self.cluster.pids[TASKS[1]]
        with frozen(pid):
            timer = threading.Timer(1, os.kill, (pid, signal.SIGCONT))
            timer.start()
            yield
            timer.join()

    @contextlib.contextmanager
    def kill_another_worker(self):
        os.kill(self.cluster.pids[TASKS[2]], signal.SIGKILL)
        yield
        self.cluster.restart(TASKS[2])

    @contextlib.contextmanager
    def kill_the_coordinator(self):
        self._coordinator.kill()
        self._coordinator.wait()
        yield
        self._start_coordinator()

    @contextlib.contextmanager
    def kill_another_client(self):
        with client(self.cluster, BYSTANDER) as process:
            assert process.stdout.readline() == "working\n"
            threading.Timer(0.2, process.kill).start()
            yield
            process.wait()

    @contextlib.contextmanager
    def freeze_another_client(self):
        with client(self.cluster, BYSTANDER) as process:
            assert process.stdout.readline() == "working\n"
            with frozen(process.pid):
                yield


# Clients come first, since they cannot connect while a worker is away.
FAULTS = (
    Faults.kill_another_client,
    Faults.freeze_another_client,
    Faults.cut_connections,
    Faults.pause_a_worker,
    Faults.kill_another_worker,
    Faults.kill_the_coordinator,
)


def holdings(cluster):
    """What the two workers that never restart hold."""
    held = {}
    for task in TASKS[:2]:
        process, counters = psutil.Process(cluster.pids[task]), worker_counters(cluster, task)
        held[task, "contexts"], held[task, "tensors"] = counters["contexts"], counters["tensors"]
        held[task, "descriptors"], held[task, "threads"] = process.num_fds(), process.num_threads()
        held[task, "segments"] = Path(f"/proc/{process.pid}/maps").read_text().count("/memfd:")
        held[task, "files"] = sum(path.is_file() for path in cluster.folder.glob("*/**/*"))
    return held


@pytest.mark.timeout(300)
def test_work_stays_exact_under_any_two_faults_and_the_workers_end_as_they_began(cluster, tmp_path):
    def run(*chosen):
        with eg.connect(faults.address, token=cluster.token, transport="tcp") as context:
            context.wait_for_workers(3)
            totals = [eg.Variable(eg.zeros(SIZE, dtype=eg.int64, device=T0)) for _ in range(4)]
            ballast = [eg.arange(4 * SIZE, device=T0) + index for index in range(24)]
            assert context.stats()[TASKS[0]]["spilled_bytes"]
            with contextlib.ExitStack() as harm:
                for fault in chosen:
                    harm.enter_context(fault(faults))
                for step, total in itertools.product(range(2), totals):
                    parts = [total + 1, eg.arange(SIZE, device=T1) * step]
                    total.assign(eg.collectives.all_reduce(parts)[1])
                for total in totals:
                    np.testing.assert_array_equal(total, np.arange(SIZE) + 2, err_msg=str(chosen))
                assert [each[-1].item() for each in ballast] == list(range(4 * SIZE - 1, 4 * SIZE + 23))
            assert context.recover(min_workers=3) == TASKS[:3]
            assert totals[0][-1].item() == SIZE + 1

    with contextlib.ExitStack() as stack:
        faults = Faults(cluster, tmp_path, stack)
        run()
        eventually(lambda: not any(worker_counters(cluster, task)["contexts"] for task in TASKS[:2]))
        before = holdings(cluster)
        for pair in itertools.combinations(FAULTS, 2):
            run(*pair)
        # gRPC keeps a few idle threads and connections.
        slack = {"descriptors": 4, "threads": 6}

        def grown():
            now = holdings(cluster)
            return {key: (was, now[key]) for key, was in before.items() if now[key] > was + slack.get(key[1], 0)}

        with contextlib.suppress(AssertionError):
            eventually(lambda: not grown(), timeout=30)
        assert grown() == {}
