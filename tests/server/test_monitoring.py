import base64
import json
import logging
import os
import signal
import socket
import ssl
import subprocess
import sys

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import eagerly as eg
from certificates import issue
from eagerly import errors
from eagerly_protos.v1.coordinator_pb2 import Description, Member, TaskDescription
from eagerly_protos.v1.worker_pb2 import Status, WorkerStatus
from eagerly_server.monitoring.logs import _Formatter
from eagerly_server.monitoring.report import History, report
from monitored import get, monitored
from support import EAGERLY, T0, TASKS, eventually, failing, serving

TOKEN = "a-very-secret-token"
ENV = {"EAGERLY_TOKEN": TOKEN}
BEARER = {"Authorization": f"Bearer {TOKEN}"}
AWKWARD = 'one\n2026-01-01 INFO "two" \x1b[2J\u2028'


@pytest.fixture(scope="module")
def head():
    with monitored("coordinator", "--listen", "127.0.0.1:0", env=ENV) as process:
        yield process


@pytest.fixture(scope="module")
def worker(head):
    arguments = ("worker", "--coordinator", head.address, "--log-level", "debug")
    with monitored(*arguments, http="0.0.0.0:0", env=ENV) as process:
        eventually(lambda: metrics(head).get(("eagerly_task_up", TASKS[0])), 30)
        yield process


@pytest.fixture
def context(head, worker):
    with eg.connect(head.address, token=TOKEN) as context:
        yield context


def metrics(server):
    status, text = get(f"{server.url}/metrics", BEARER)
    assert status == 200
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def fail_saying(text):
    message = eg.asarray(np.array(text.encode(), object), device=T0)
    eg.raw_ops.Assert(eg.asarray(False, device=T0), [message])  # A_LINE_OF_THE_CLIENT


def test_metrics_count_what_a_client_did_and_the_coordinator_repeats_them(head, worker, context):
    before = metrics(worker)
    x = eg.asarray(np.ones(1000, np.float32), device=T0)
    for _ in range(7):
        x = -x
    x.numpy()
    context.sync()
    after = metrics(worker)
    rises = {name[0].removeprefix("eagerly_worker_"): after[name] - before[name] for name in after}
    assert (rises["ops_total"], rises["received_bytes_total"], rises["sent_bytes_total"]) == (7, 4000, 4000)
    assert after["eagerly_worker_contexts", TASKS[0]] == 1 and after["eagerly_worker_memory_bytes", TASKS[0]] > 1 << 20
    with pytest.raises(errors.InvalidArgumentError):
        failing(T0).numpy()
    after = metrics(worker)
    assert after["eagerly_worker_errors_total", TASKS[0]] == before["eagerly_worker_errors_total", TASKS[0]] + 1
    eventually(lambda: metrics(head)["eagerly_task_ops_total", TASKS[0]] == after["eagerly_worker_ops_total", TASKS[0]])
    assert metrics(head)["eagerly_tasks", "alive"] == 1


def test_an_error_is_shown_and_logged_with_its_line_but_not_the_clients_code_or_the_token(head, worker, context):
    fail_saying(AWKWARD + TOKEN)
    with pytest.raises(errors.InvalidArgumentError, match="A_LINE_OF_THE_CLIENT"):
        context.sync()

    def shown():
        return [each for each in json.loads(get(f"{head.url}/status.json")[1])["errors"] if each["op"] == "Assert"]

    [on_page], [logged] = eventually(shown), [record for record in worker.log() if record.get("op") == "Assert"]
    status = subprocess.run([*EAGERLY, "status", "--json"], env=command_env(head), capture_output=True, check=True)
    listed = json.loads(status.stdout)["tasks"][0]["recent_errors"][-1]
    line = fail_saying.__code__.co_firstlineno + 2
    for error in (on_page, logged, listed):
        assert AWKWARD + "[token]" in error["message"] and error["code"] == "INVALID_ARGUMENT"
        assert error["source"] == f'File "{__file__}", line {line}, in fail_saying'
    assert TOKEN not in json.dumps([worker.log(), head.log()])


def command_env(head):
    return os.environ | ENV | {"EAGERLY_COORDINATOR": head.address}


def test_watch_shows_rates_until_ctrl_c(head, context):
    command = [*EAGERLY, "status", "--watch", "--interval", "0.2"]
    with subprocess.Popen(command, env=command_env(head), stdout=subprocess.PIPE, text=True) as watch:
        try:
            column = watch.stdout.readline().split().index("OPS/S")
            for line in watch.stdout:
                eg.ones(2, device=T0).numpy()
                if line.startswith(TASKS[0]) and line.replace(" MiB", "").split()[column] != "0":
                    break
            watch.send_signal(signal.SIGINT)
            assert watch.wait() == 0
        finally:
            watch.kill()


def test_watch_outlasts_its_coordinator():
    with serving("coordinator", "--listen", "127.0.0.1:0", env=ENV) as coordinator:
        command = [*EAGERLY, "status", "--watch", "--json", "--interval", "0.1"]
        with subprocess.Popen(command, env=command_env(coordinator), stdout=subprocess.PIPE) as watch:
            try:
                assert json.loads(watch.stdout.readline())["tasks"] == []
                coordinator.kill()
                failures = (line["error"] for line in map(json.loads, watch.stdout) if "error" in line)
                assert "no coordinator answers" in next(failures) and next(failures)
            finally:
                watch.kill()


def test_beyond_loopback_every_request_needs_the_token(worker):
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}

    url = f"{worker.url}/metrics"
    for wrong in ({}, {"Authorization": "Bearer no"}, {"Authorization": "Basic é"}, basic("no"), basic("")):
        status, text = get(url, wrong)
        assert status == 401 and "token" in text and "eagerly_" not in text
    assert get(url, BEARER)[0] == get(url, basic(TOKEN))[0] == 200
    assert get(f"{url}?token={TOKEN}")[0] == 401 and TOKEN not in json.dumps(worker.log())


def test_on_loopback_the_token_is_needed_only_under_another_name(head):
    assert get(f"{head.url}/")[0] == get(f"{head.url}/", {"Host": "localhost:1"})[0] == 200
    assert get(f"{head.url}/status.json", {"Host": "cluster.test"})[0] == 401
    assert get(f"{head.url}/status.json", {"Host": "cluster.test"} | BEARER)[0] == 200


def test_only_the_listed_paths_are_served_and_only_for_reading(head):
    assert get(f"{head.url}/../web.py")[0] == 404 and get(f"{head.url}/", method="POST")[0] == 501
    assert get(f"{head.url}/", method="HEAD") == (200, "")
    with socket.create_connection(("127.0.0.1", int(head.url.rpartition(":")[2]))):  # A caller that says nothing.
        assert get(f"{head.url}/page.js")[0] == 200


def test_with_tls_the_token_does_not_travel_in_the_clear(tmp_path):
    issue(tmp_path, "member", issue(tmp_path, "ca"))
    flags = ("--tls-ca", tmp_path / "ca.pem", "--tls-cert", tmp_path / "member.pem")
    with monitored("worker", *flags, "--tls-key", tmp_path / "member.key", "--tls-mutual") as server:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(tmp_path / "ca.pem")
        assert server.url.startswith("https://")
        for refused in (None, tls):
            with pytest.raises(OSError):
                get(f"{server.url}/metrics", tls=refused)
        tls.load_cert_chain(tmp_path / "member.pem", tmp_path / "member.key")
        assert get(f"{server.url}/metrics", tls=tls)[0] == 200


@pytest.mark.parametrize(("http", "cause"), [("0.0.0.0:0", "set EAGERLY_TOKEN"), ("{taken}", "already in use")])
def test_a_bad_http_address_is_one_line_and_a_failure(head, http, cause):
    command = [*EAGERLY, "coordinator", "--listen", "127.0.0.1:0", "--http", http.format(taken=head.address)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=50)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and "--http" in line and cause in line


def test_a_worker_without_http_does_not_import_its_libraries(tmp_path):
    with open(tmp_path / "imports", "w") as file, serving("worker", env={"PYTHONPROFILEIMPORTTIME": "1"}, stderr=file):
        imported = {line.split()[-1] for line in (tmp_path / "imports").read_text().splitlines()}
    assert "numpy" in imported and not imported & {"prometheus_client", "http.server", "rich"}


def test_a_text_record_is_one_line_whatever_it_quotes():
    try:
        raise ValueError(AWKWARD + TOKEN)
    except ValueError:
        record = logging.LogRecord("eagerly", logging.ERROR, "", 0, "got %s", (AWKWARD + TOKEN,), sys.exc_info())
    first, *rest = _Formatter(False, TOKEN).format(record).splitlines()
    assert first.endswith(r'ERROR eagerly: got one\n2026-01-01 INFO "two" \x1b[2J\u2028[token]')
    assert rest and all(line.startswith("    ") and line.isprintable() and TOKEN not in line for line in rest)


def described(state="alive", incarnation=1, messages=(), **counters):
    status = WorkerStatus(counters=counters, recent_errors=[Status(code=3, message=each) for each in messages])
    task = TaskDescription(member=Member(task=TASKS[0], incarnation=incarnation), state=state, status=status)
    return report("head:1", Description(tasks=[task]), None)


def test_rates_follow_the_workers_clock_through_silence_and_a_restart():
    history = History()

    def look(now, **facts):
        [task] = history.add(described(**facts), now)["tasks"]
        return task["rates"]["ops"], task["silent_seconds"]

    assert look(0, uptime_ms=5000, ops=10**6) == (0, 0)
    assert look(1, uptime_ms=7000, ops=10**6 + 500) == look(2, uptime_ms=7000, ops=10**6 + 500) == (250, 0)
    assert look(8, uptime_ms=7000, ops=10**6 + 500) == (0, 7)
    assert look(9, incarnation=2, uptime_ms=100, ops=3) == (0, 0)
    assert look(10, incarnation=2, uptime_ms=1100, ops=13) == (10, 0)


def test_each_error_is_counted_once_and_history_is_bounded():
    history = History()
    history.add(described(errors=2, messages="ab"), 0)
    history.add(described(errors=2, messages="ab"), 1)
    history.add(described(errors=3, messages="aba"), 2)
    found = history.add(described("dead", errors=3, messages="aba"), 3)["errors"]
    assert [(each["code"], each["count"], each["time"]) for each in found] == [
        ("UNAVAILABLE", 1, 3),
        ("INVALID_ARGUMENT", 2, 2),
        ("INVALID_ARGUMENT", 1, 0),
    ]
    assert History().add(described(errors=1, messages="a", uptime_ms=60_000), 0)["errors"][0]["time"] is None
    for now in range(4, 1200):
        latest = history.add(described(errors=now, messages=[str(now)]), now)
    assert (len(latest["history"]), len(latest["errors"]), len(latest["tasks"][0]["op_rates"])) == (900, 50, 60)
