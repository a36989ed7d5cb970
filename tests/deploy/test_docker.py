"""The Dockerfile and deploy/compose.yaml, on whichever engine `docker` talks to."""

import contextlib
import ipaddress
import json
import os
import re
import secrets
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import eagerly as eg
from certificates import issue
from deploy.tools import DEMO, ROOT, assert_demo_trained, attempt, need, run
from support import MM, T0, T1, T2, TASKS, M, eventually, free_port

pytestmark = pytest.mark.timeout(900)
COMPOSE = ("docker", "compose", "--file", ROOT / "deploy" / "compose.yaml")
TOKEN = secrets.token_hex(16)
BASE_IMAGE = os.environ.get("EAGERLY_BASE_IMAGE") or "python:3.11-slim"
BUILD = ("docker", "build", "--force-rm", f"--build-arg=BASE_IMAGE={BASE_IMAGE}")


@pytest.fixture(scope="module", autouse=True)
def engine():
    need("docker", source="Docker")
    for command, missing in (("info", "a running Docker engine"), ("compose version", "Docker's Compose plugin")):
        if attempt("docker", *command.split()).returncode:
            pytest.skip(f"needs {missing}: `docker {command}` fails")


@pytest.fixture(scope="module")
def image():
    run(*BUILD, "--tag", "eagerly-test", ROOT)
    return "eagerly-test"


def inspect(container):
    return json.loads(run("docker", "inspect", container))[0]


def wait_until_healthy(container):
    eventually(lambda: inspect(container)["State"]["Health"]["Status"] == "healthy", timeout=120)


class Project:
    def __init__(self, *flags, **variables):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self._command = (*COMPOSE, *flags, "--project-name", "eagerly-test")
        self._variables = {"EAGERLY_TOKEN": TOKEN, "EAGERLY_PORT": str(port), **variables}

    def __call__(self, *arguments):
        return run(*self._command, *arguments, env=self._variables)

    def containers(self, service):
        return self("ps", "--all", "--quiet", service).split()

    def connect(self):
        return eg.connect(self.address, token=TOKEN, timeout=120)


@contextlib.contextmanager
def running(*flags, workers, **variables):
    project = Project(*flags, **variables)
    try:
        project("up", "--build", "--detach", f"--scale=worker={workers}")
        yield project
    finally:
        project("down", "--volumes")


def assert_all_reduce_spans(tasks):
    totals = eg.collectives.all_reduce([eg.full(100_000, 1.0, device=task) for task in tasks])
    np.testing.assert_array_equal(totals[-1], np.full(100_000, len(tasks)))


class TestThroughTheOnePort:
    @pytest.fixture(scope="class")
    @classmethod
    def compose(cls):
        with running("--file", Path(__file__).with_name("hidden_workers.yaml"), workers=3) as project:
            [network] = inspect(project.containers("worker")[0])["NetworkSettings"]["Networks"].values()
            hidden = ipaddress.ip_network((network["IPAddress"], network["IPPrefixLen"]), strict=False)
            own = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
            assert not own & set(map(str, hidden)), "the host can reach the workers, so nothing would be relayed"
            yield project

    def test_the_demo_trains_on_three_containers(self, compose):
        variables = {"EAGERLY_COORDINATOR": compose.address, "EAGERLY_TOKEN": TOKEN}
        assert_demo_trained(run(sys.executable, DEMO, "--workers=3", env=variables), workers=3)

    def test_recover_carries_on_after_the_workers_restart(self, compose):
        with compose.connect() as ctx:
            ctx.wait_for_workers(3)
            lost = eg.ones(3, device=T0)
            ctx.sync()
            compose("restart", "worker")
            with pytest.raises((eg.errors.UnavailableError, eg.errors.AbortedError), match="task:0"):
                (lost + 1).numpy()
            assert ctx.recover(min_workers=3) == TASKS[:3]
            assert_all_reduce_spans(TASKS[:3])

    def test_a_killed_worker_is_dropped_and_rejoins_from_a_new_address(self, compose):
        with compose.connect() as ctx:
            ctx.wait_for_workers(3)
            victim = compose.containers("worker")[0]
            [network] = inspect(victim)["NetworkSettings"]["Networks"].values()
            old_address = f"{network['IPAddress']}:7470"
            [task] = [task for task, address in ctx.server_def.tasks.items() if address == old_address]
            survivors = [each for each in TASKS[:3] if each != task]
            kept, lost = eg.asarray(M, device=survivors[0]), eg.ones(3, device=task)
            ctx.sync()

            run("docker", "kill", victim)
            with pytest.raises(eg.errors.UnavailableError, match=task):
                (lost + 1).numpy()
            assert ctx.recover() == survivors
            assert_all_reduce_spans(survivors)

            # Another container takes the address that has come free.
            squatter = compose("run", "--detach", "--no-deps", "--entrypoint=tail", "worker", "-f", "/dev/null").strip()
            try:
                run("docker", "start", victim)
                assert ctx.recover(min_workers=3) == TASKS[:3]
            finally:
                run("docker", "rm", "--force", squatter)
            assert ctx.server_def.tasks[task] != old_address
            with eg.device(task):
                np.testing.assert_array_equal(kept @ kept, MM)

    def test_tensors_outlive_a_restart_of_the_coordinator(self, compose):
        with eg.connect(compose.address, token=TOKEN, timeout=120, failure_timeout=60) as ctx:
            ctx.wait_for_workers(3)
            kept = eg.asarray(M, device=T2)
            ctx.sync()
            compose("restart", "coordinator")
            assert ctx.recover(min_workers=3) == TASKS[:3]
            np.testing.assert_array_equal(kept @ kept, MM)


class TestAsShipped:
    @pytest.fixture(scope="class")
    @classmethod
    def compose(cls):
        with running(workers=2) as project:
            yield project

    def test_a_worker_that_is_not_root_multiplies_a_copied_matrix(self, compose):
        with compose.connect() as ctx:
            ctx.wait_for_workers(2)
            m = eg.asarray(M).to_device(T1)
            product = m @ m
            assert str(product.device) == T1
            np.testing.assert_array_equal(product, MM)
        assert compose("exec", "-T", "worker", "stat", "--format=%u", "/proc/1") == "10001\n"

    def test_workers_share_the_data_volume(self, compose):
        with compose.connect() as ctx:
            ctx.wait_for_workers(2)
            eg.io.save("/data/m.npy", eg.asarray(M, device=T0))
            ctx.sync()
            np.testing.assert_array_equal(eg.io.load("/data/m.npy", device=T1), M)

    def test_a_client_without_the_token_is_told_what_to_set(self, compose):
        with pytest.raises(eg.errors.UnauthenticatedError, match="set EAGERLY_TOKEN"):
            eg.connect(compose.address, timeout=120)

    def test_scaling_up_adds_a_task(self, compose):
        with compose.connect() as ctx:
            compose("up", "--detach", "--scale=worker=3")
            assert ctx.wait_for_workers(3) == TASKS[:3]
            assert_all_reduce_spans(TASKS[:3])

    def test_containers_are_healthy_and_stop_cleanly(self, compose):
        containers = compose.containers("coordinator") + compose.containers("worker")
        for container in containers:
            wait_until_healthy(container)
        compose("stop")
        assert {inspect(container)["State"]["ExitCode"] for container in containers} == {0}


def test_the_demo_trains_over_direct_connections_with_tls(tmp_path):
    issue(tmp_path, "server", issue(tmp_path, "ca"))
    tmp_path.chmod(0o755)
    name, overlay = {"EAGERLY_TLS_SERVER_NAME": "cluster.test"}, ROOT / "deploy" / "compose.tls.yaml"
    with running("--file", overlay, workers=2, EAGERLY_TLS_DIR=str(tmp_path), **name) as compose:
        client = {"EAGERLY_COORDINATOR": compose.address, "EAGERLY_TOKEN": TOKEN, "EAGERLY_TLS_CA": tmp_path / "ca.pem"}
        assert_demo_trained(run(sys.executable, DEMO, "--workers=2", env=client | name), workers=2)
        tls = eg.TLS(ca=tmp_path / "ca.pem", server_name="cluster.test")
        with eg.connect(compose.address, token=TOKEN, tls=tls, timeout=120) as ctx:
            assert_all_reduce_spans(TASKS[:2])
            assert [each["grpc_links"] for each in ctx.stats().values()] == [0, 0]
        for container in compose.containers("coordinator") + compose.containers("worker"):
            wait_until_healthy(container)


def test_a_worker_listens_on_the_port_in_tf_config(image):
    config = json.dumps({"cluster": {"worker": ["trainer-0:2222"]}, "task": {"type": "worker", "index": 0}})
    flags = ("--detach", "--network=none", f"--env=EAGERLY_TOKEN={TOKEN}", f"--env=TF_CONFIG={config}")
    container = run("docker", "run", *flags, image).strip()
    try:
        wait_until_healthy(container)
        assert "0.0.0.0:2222" in run("docker", "logs", container)
    finally:
        run("docker", "rm", "--force", container)


def test_only_the_coordinator_is_published_and_only_on_loopback():
    services = json.loads(run(*COMPOSE, "config", "--format=json", env={"EAGERLY_TOKEN": TOKEN}))["services"]
    ports = [
        (name, port["host_ip"], port["published"]) for name in services for port in services[name].get("ports", ())
    ]
    assert ports == [("coordinator", "127.0.0.1", "7470")]


def test_compose_without_a_token_says_what_to_set():
    done = attempt(*COMPOSE, "config")
    [line] = done.stdout.splitlines()
    assert done.returncode and "set EAGERLY_TOKEN" in line


@pytest.mark.parametrize(
    ("flags", "advice"),
    [([], "set EAGERLY_TOKEN"), (["--env=EAGERLY_TOKEN=t", "--env=EAGERLY_MEMORY_LIMIT=lots"], "EAGERLY_MEMORY_LIMIT")],
)
def test_a_container_that_cannot_start_says_what_to_set_in_one_line(image, flags, advice):
    done = attempt("docker", "run", "--rm", "--network=none", *flags, image)
    [line] = done.stdout.splitlines()
    assert done.returncode and advice in line


def test_a_worker_without_a_coordinator_waits_and_says_what_to_set(image):
    flags = ("--detach", "--network=none", f"--env=EAGERLY_TOKEN={TOKEN}")
    container = run(
        "docker", "run", *flags, image, "worker", "--listen=0.0.0.0:2222", "--coordinator=127.0.0.1:1"
    ).strip()
    try:
        wait_until_healthy(container)
        assert attempt("docker", "logs", container).stdout.count("correct --coordinator") == 1
    finally:
        run("docker", "rm", "--force", container)


def test_the_health_check_fails_when_nothing_serves(image):
    check = inspect(image)["Config"]["Healthcheck"]["Test"]
    done = attempt("docker", "run", "--rm", "--network=none", f"--entrypoint={check[1]}", image, *check[2:])
    assert done.returncode == 1 and "Connection refused" in done.stdout


@pytest.mark.parametrize("name", ["requirements.txt", "requirements-build.txt"])
def test_a_wrong_hash_fails_the_build(tmp_path, name):
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    shutil.copy(ROOT / "Dockerfile", tmp_path)
    lock = tmp_path / "deploy" / name
    lock.write_text(re.sub(r"(\s*\\\n\s+--hash=\S+)+", f" --hash=sha256:{'0' * 64}", lock.read_text(), count=1))
    done = attempt(*BUILD, tmp_path)
    assert done.returncode and "DO NOT MATCH THE HASHES" in done.stdout
