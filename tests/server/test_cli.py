import json
import os
import signal
import socket
import subprocess

import click
import psutil
import pytest
from click.testing import CliRunner

import eagerly as eg
from eagerly_core.transport.protocol import WORKER_SERVICE
from eagerly_core.transport.rpc import Stub
from eagerly_core.transport.security import Security
from eagerly_protos.v1.worker_pb2 import GetStatusRequest
from eagerly_server.cli import main
from support import EAGERLY, T0, TASKS, eventually, free_port, serving


def eagerly(*arguments, env=None):
    command = [*EAGERLY, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=50)


def invoke(*arguments, **options):
    """For the commands that serve nothing, and so need no process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def test_every_flag_has_a_variable_and_none_takes_the_token():
    context = click.Context(main)
    for name in ("worker", "coordinator", "apply", "status", "run"):
        for flag in [each for each in main.get_command(context, name).params if isinstance(each, click.Option)]:
            assert flag.envvar == "EAGERLY_" + flag.opts[0][2:].upper().replace("-", "_") != "EAGERLY_TOKEN"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("worker --listen {taken}", "Address already in use"),
        ("coordinator --listen {taken}", "Address already in use"),
        ("worker --listen 0.0.0.0:0", "needs a token"),
        ("coordinator --listen 0.0.0.0:0", "needs a token"),
        ("worker --listen 2222", "'2222' is not an address"),
        ("worker --token-file missing", "cannot read the token file 'missing'"),
        ("worker --server-def {file}", "pass --job and --task"),
        ("worker --server-def {file} --task 5", "task:5 is not in the cluster"),
        ("worker --coordinator {coordinator}", "needs a token"),
        ("coordinator --listen {free} --failure-timeout nan", "'nan' is not a number of seconds"),
        ("status", "--coordinator"),
        ("status --coordinator {free}", "no coordinator answers"),
        ("run missing.py", "does not exist"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(tmp_path, coordinator, arguments, cause):
    (file := tmp_path / "cluster.yaml").write_text("worker: [127.0.0.1:1, 127.0.0.1:2]")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        places = {"taken": f"127.0.0.1:{listener.getsockname()[1]}", "free": f"127.0.0.1:{free_port()}"}
        result = eagerly(*(word.format(file=file, coordinator=coordinator, **places) for word in arguments.split()))
    [line] = result.stderr.splitlines()
    assert result.returncode != 0 and line.startswith("eagerly: ") and cause in line


def test_a_worker_takes_its_place_from_tf_config_and_its_flags_from_variables(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (token_file := tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    config = {"cluster": {"ps": {"3": address}}, "task": {"type": "ps", "index": 3}}
    env = {"TF_CONFIG": json.dumps(config), "EAGERLY_TOKEN_FILE": str(token_file), "EAGERLY_MEMORY_LIMIT": "1.5GiB"}
    env["EAGERLY_DEFAULT_LISTEN"] = "127.0.0.1:0"
    with serving("worker", env=env) as worker, Stub(WORKER_SERVICE, address, Security("secret")) as stub:
        status = stub.call("GetStatus", GetStatusRequest(), timeout=10)
        assert (status.task, status.counters["memory_limit_bytes"]) == ("/job:ps/replica:0/task:3", 3 << 29)
        worker.terminate()
        assert worker.wait() == 0
    socket.create_server(("127.0.0.1", int(address.split(":")[1]))).close()


def test_apply_changes_the_cluster_for_all_and_status_shows_it(cluster, tmp_path):
    first, second, _ = cluster.server_def.tasks.values()
    env = {"EAGERLY_TOKEN": cluster.token}
    with serving("coordinator", "--listen", "127.0.0.1:0", env=env) as coordinator:
        env["EAGERLY_COORDINATOR"] = coordinator.address
        assert json.loads(invoke("status", "--json", env=env).stdout)["tasks"] == []
        (file := tmp_path / "cluster.yaml").write_text(f"worker:\n- {first}\n")
        assert invoke("apply", file, env=env).exit_code == 0
        with eg.connect(coordinator.address, token=cluster.token) as ctx:
            kept = eg.asarray(1, device=T0)
            assert second in invoke("apply", "-", input=json.dumps({"worker": [first, second]}), env=env).stdout
            absent = f"127.0.0.1:{free_port()}"
            failed = invoke("apply", "-", "--timeout", 0.2, input=json.dumps({"worker": [absent]}), env=env)
            assert failed.exit_code == 1 and absent in failed.output
            assert ctx.recover() == TASKS[:2] and kept.item() == 1
            tasks = json.loads(invoke("status", "--json", env=env).stdout)["tasks"]
        assert [(task["task"], task["address"], task["state"]) for task in tasks] == [
            (TASKS[0], first, "alive"),
            (TASKS[1], second, "alive"),
        ]
        assert tasks[0]["counters"]["contexts"] >= 1
        assert invoke("status", env=env).stdout.splitlines()[2].split()[:3] == [TASKS[1], second, "alive"]


JOB = """
import json, sys, psutil, eagerly as eg
with eg.connect() as ctx:
    total = sum(eg.asarray(3, device=task).item() for task in ctx.tasks("worker"))
    family = [child.pid for child in psutil.Process().parent().children()]
    print(json.dumps([ctx.tasks("worker"), total, sys.argv[1:], family]), flush=True)
    if sys.argv[1] == "wait":
        input()
sys.exit(7)
"""


def test_run_gives_a_script_a_cluster_and_exits_with_its_status(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    result = eagerly("run", "--workers", 2, script, "--workers", "9", "--help")
    *seen, family = json.loads(result.stdout)
    assert (result.returncode, result.stderr, seen) == (7, "", [TASKS[:2], 6, ["--workers", "9", "--help"]])
    assert len(family) == 3 and not any(map(psutil.pid_exists, family))


def test_run_passes_a_signal_on_to_the_script(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*EAGERLY, "run", "--workers", "1", script, "wait"], **pipes) as run:
        family = json.loads(run.stdout.readline())[-1]
        run.terminate()
        eventually(lambda: run.poll() is not None)
    assert run.returncode == 128 + signal.SIGTERM and not any(map(psutil.pid_exists, family))


def test_a_stopping_worker_lets_an_ended_context_free_its_tensors(tmp_path):
    (tmp_path / "slow_to_free.py").write_text(
        "import time\n"
        "from eagerly_server.worker.executor import Executor\n"
        "Executor.clear = lambda self: time.sleep(0.7) or print('freed', flush=True)\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with serving("worker", "--plugin", "slow_to_free", env={"PYTHONPATH": path}) as worker:
        with eg.connect({"worker": [worker.address]}):
            eg.ones(1, device=T0).numpy()
        worker.terminate()
        assert (worker.communicate(timeout=30)[0], worker.returncode) == ("freed\n", 0)
