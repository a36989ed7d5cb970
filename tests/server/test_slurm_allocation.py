"""Finding the cluster from Slurm's variables. tests/deploy runs the same under a real Slurm."""

import numpy as np
import pytest

import eagerly as eg
from eagerly_server import slurm
from support import MM, T0, TASKS, M, free_port, serving

ALLOCATION = {
    "SLURM_JOB_ID": "4711",
    "SLURM_JOB_NODELIST": "n[09-10],big",
    "SLURM_NTASKS": "5",
    "SLURM_TASKS_PER_NODE": "2(x2),1",
}


@pytest.mark.parametrize(
    ("compressed", "hosts"),
    [
        ("head", "head"),
        ("a,b.example,c-1", "a b.example c-1"),
        ("n[8-11]", "n8 n9 n10 n11"),
        ("n[008-010,7],m[3]", "n008 n009 n010 n7 m3"),
        ("r[1-2]n[01,03]-ib", "r1n01-ib r1n03-ib r2n01-ib r2n03-ib"),
        ("10.0.0.[1-2]", "10.0.0.1 10.0.0.2"),
    ],
)
def test_compressed_host_lists_expand_in_order(compressed, hosts):
    assert slurm.expand_hosts(compressed) == hosts.split()


def test_tasks_are_numbered_node_by_node_on_consecutive_ports():
    cluster = slurm.cluster(ALLOCATION | {"EAGERLY_SLURM_PORT": "9000"})
    assert list(cluster.tasks.values()) == ["n09:9000", "n09:9001", "n10:9000", "n10:9001", "big:9000"]


def test_a_worker_finds_its_task_whatever_rank_srun_gave_it():
    own = slurm.cluster_of_worker(ALLOCATION | {"SLURM_NODEID": "1", "SLURM_LOCALID": "0", "SLURM_PROCID": "1"})
    assert (own.jobs, own.task) == (slurm.cluster(ALLOCATION).jobs, 2)
    with pytest.raises(ValueError, match="no task 1 on node 2"):
        slurm.cluster_of_worker(ALLOCATION | {"SLURM_NODEID": "2", "SLURM_LOCALID": "1"})


def test_an_allocation_that_asked_for_no_tasks_has_one_on_each_node():
    cluster = slurm.cluster({"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "64(x2)"})
    assert [address.split(":")[0] for address in cluster.tasks.values()] == ["n1", "n2"]


def test_a_hundred_consecutive_jobs_with_32_tasks_each_can_share_a_node():
    one_node = {"SLURM_JOB_NODELIST": "n", "SLURM_NTASKS": "32", "SLURM_TASKS_PER_NODE": "32"}
    clusters = [slurm.cluster(one_node | {"SLURM_JOB_ID": str(job)}) for job in range(67_000_000, 67_000_100)]
    assert len({address for cluster in clusters for address in cluster.tasks.values()}) == 3200


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *(("SLURM_JOB_NODELIST", each, "not a list of hosts") for each in ("n[1-", "n[]", "n[a]", "a,,b", "a b")),
        ("SLURM_JOB_NODELIST", "n[3-1]", "backwards"),
        ("SLURM_JOB_NODELIST", "n[0-999999999999]", "more than the 10000"),
        ("SLURM_JOB_NODELIST", "a[1-9999]b[1-9999]c[1-9999]", "more than the 10000"),
        ("SLURM_TASKS_PER_NODE", "2x3", "not a list of counts"),
        ("SLURM_TASKS_PER_NODE", "1", "does not cover the allocation's 3 nodes"),
        ("SLURM_TASKS_PER_NODE", "999999999(x3)", "more than the 10000"),
        ("SLURM_JOB_ID", "", "SLURM_JOB_ID must be a number"),
        ("EAGERLY_SLURM_PORT", "65535", "EAGERLY_SLURM_PORT must be from 1 to 65534"),
    ],
)
def test_a_bad_variable_is_named(name, value, message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=message):
        slurm.cluster(ALLOCATION | {name: value})


@pytest.fixture
def port_of_allocation(monkeypatch):
    port = free_port()
    variables = {"SLURM_JOB_NODELIST": "127.0.0.[1]", "SLURM_NODEID": 0, "SLURM_LOCALID": 0, "EAGERLY_SLURM_PORT": port}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return port


def test_a_worker_and_a_client_meet_through_the_allocation(port_of_allocation):
    with serving("worker") as worker, eg.connect() as ctx:
        assert worker.address == f"127.0.0.1:{port_of_allocation}"
        assert ctx.tasks() == TASKS[:1]
        m = eg.asarray(M, device=T0)
        np.testing.assert_array_equal(m @ m, MM)


def test_a_local_cluster_ignores_the_allocation_around_it(port_of_allocation):
    with eg.LocalCluster(1) as cluster:
        assert cluster.server_def.jobs["worker"][0] != f"127.0.0.1:{port_of_allocation}"
