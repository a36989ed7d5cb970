import json
import os
import signal
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import numpy as np
import pytest

import eagerly as eg
from support import LOCAL, T0, T1, TASKS, eventually, failing

MARKUP = "<script>alert('&')</script>"

# A program of its own, since a shell takes over the process and a sweep concerns every context in it.
PRELUDE = """
import gc, json, os, sys, threading, time
import psutil
import eagerly as eg

gc.disable()

def workers():
    return len(psutil.Process().children())

def settled():
    '''Processes, threads and descriptors, once those that are ending have ended.'''
    counts = []
    while len(counts) < 4 or len(set(counts[-4:])) > 1:
        counts.append((workers(), threading.active_count(), psutil.Process().num_fds()))
        time.sleep(0.1)
    return counts[-1]
"""
SHELL = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()

def cell(code):
    result = shell.run_cell(code, store_history=True)
    result.raise_error()

cell("import eagerly as eg; W = '/job:worker/task:0'")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))

    def run(code, *arguments, shell=SHELL):
        command = [sys.executable, "-c", PRELUDE + shell + textwrap.dedent(code), *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr

    return run


def shown(value):
    """The pieces of text in its HTML, which must be well formed."""
    return list(ElementTree.fromstring(value._repr_html_()).itertext())


def test_html_reprs_never_wait_and_run_no_op(ctx, gate):
    variable = eg.Variable(np.zeros((2, 3)), name="w", device=T1)
    table = eg.ShardedVariable((5, 2), [T0, T1])
    before = ctx.stats()[TASKS[1]]["ops"]
    assert shown(variable) == ["Variable w", "Shape", "Dtype", "Device", "[2, 3]", "float64", T1]
    assert shown(table)[-4:] == ["3:5", "[2, 2]", "float32", T1]
    assert ctx.stats()[TASKS[1]]["ops"] == before

    blocked = gate.closed(ctx, T1)
    assert shown(blocked) == ["Tensor", "Shape", "Dtype", "Device", "[]", "float32", T1]
    assert all(map(shown, (variable, table, variable.handle)))
    assert {*TASKS[:3], *ctx.server_def.tasks.values()} < set(shown(ctx))
    gate.open()


def test_a_tensor_that_is_at_hand_shows_its_elements_in_short():
    assert shown(eg.asarray([1, 2], device=LOCAL))[-1] == "[1, 2]"
    assert len(eg.zeros((1000, 1000), device=LOCAL)._repr_html_()) < 2000


def test_showing_a_failed_tensor_does_not_hide_its_error(ctx):
    assert T1 in shown(failing(T1))
    with pytest.raises(eg.errors.InvalidArgumentError):
        ctx.sync()


def test_users_text_stays_text():
    table = eg.ShardedVariable((1,), [LOCAL], shared_name=MARKUP)
    for value in (eg.Variable(0, name=MARKUP), eg.asarray([MARKUP]), table):
        assert MARKUP in "".join(shown(value))
        assert "<script" not in value._repr_html_()
    table.destroy()


def test_a_context_shows_a_known_failure_and_its_end_but_never_its_token():
    with eg.LocalCluster(1) as cluster:
        context = eg.connect(cluster)
        assert cluster.token not in context._repr_html_()
        eg.ones(1, device=T0).numpy()
        os.kill(cluster.pids[TASKS[0]], signal.SIGKILL)
    eventually(lambda: "unavailable" in "".join(shown(context)))
    context.close()
    assert shown(context)[0] == "Context, closed"


@pytest.mark.timeout(180)
def test_rerunning_a_cell_that_makes_a_cluster_leaks_nothing(run):
    run("""
    cell("data = eg.ones(100_000)")
    counts = []
    for _ in range(4):
        cell('''
    cluster = eg.LocalCluster(2)
    ctx = eg.connect(cluster)
    ctx.coordination.set("key", "value")
    x = eg.ones(100_000, device=W) + data
    y = eg.Variable(x, device="/job:worker/task:1")
    assert y.numpy()[0] == 2
    ''')
        counts.append(settled())
    assert counts[0][0] == 2 and len(set(counts)) == 1, counts

    cell("assert 'text/html' in get_ipython().display_formatter.format(ctx)[0]")
    cell("assert (await x)[0] == 2")
    """)


@pytest.mark.timeout(180)
def test_what_is_still_held_keeps_working_and_goes_when_it_is_dropped(run):
    run("""
    cell("eg.connect(eg.LocalCluster(1));")
    cell("with eg.Context(): pass")
    cell("kept = eg.ones(2, device=W)")
    cell("double = eg.function(lambda x: 2 * x); double(eg.ones(2));")
    cell("double(kept);")

    cell("eg.connect(eg.LocalCluster(1));")
    cell("assert (kept + 1).numpy().tolist() == [2, 2] and eg.ones(1, device=W).device != kept.device")
    assert workers() == 2
    cell("del kept")
    assert workers() == 1

    cell("spare = eg.LocalCluster(1)")
    assert workers() == 2
    cell("ctx = eg.connect(spare.server_def, token=spare.token); del spare")
    cell("assert eg.ones(1, device=W).item() == 1")
    assert workers() == 1
    """)


def test_rerunning_a_cell_that_connects_frees_the_remote_tensors_but_finishes_its_writes(run, cluster):
    code = f"""
    cell("cluster, token = {cluster.server_def.jobs}, '{cluster.token}'")
    cell('''
    ctx = eg.connect(cluster, token=token)
    runs = eg.Variable(0, shared_name="runs", device=W)
    ''')
    worker = psutil.Process(json.loads(sys.argv[1]))
    sizes = []
    for _ in range(4):
        cell('''
    ctx = eg.connect(cluster, token=token)
    runs = eg.Variable.open("runs", device=W)
    x = eg.ones(10_000_000, device=W) + 1
    ctx.sync()
    runs += 1
    ''')
        sizes.append(worker.memory_info().rss)
    deadline = time.monotonic() + 20
    while worker.memory_info().rss - sizes[0] > 30e6:
        assert time.monotonic() < deadline, sizes
        time.sleep(0.05)
    cell("assert runs.item() == 4; runs.destroy()")
    """
    run(code, json.dumps(cluster.pids[TASKS[0]]))


@pytest.mark.timeout(180)
def test_without_ipython_a_new_cluster_closes_the_abandoned_ones(run):
    code = """
    for _ in range(4):
        cluster = eg.LocalCluster(1)
        ctx = eg.connect(cluster)
        assert eg.ones(1, device="/job:worker/task:0").item() == 1
        assert workers() <= 2
    """
    run(code, shell="")


def test_a_connection_is_the_default_again_once_local_contexts_close(run):
    code = """
    eg.connect(eg.LocalCluster(1))
    for local in [eg.Context(), eg.Context()]:
        local.close()
    assert eg.ones(1, device="/job:worker/task:0").item() == 1
    """
    run(code, shell="")


def test_a_cluster_that_is_used_under_another_host_name_stays(run):
    code = """
    cluster = eg.LocalCluster(1)
    address = cluster.server_def.jobs["worker"][0].replace("127.0.0.1", "localhost")
    ctx = eg.connect({"worker": [address]}, token=cluster.token)
    del cluster
    other = eg.LocalCluster(1)
    assert eg.ones(1, device="/job:worker/task:0").item() == 1
    """
    run(code, shell="")


def test_a_script_keeps_a_cluster_of_which_it_holds_only_the_addresses_and_the_token(run):
    code = """
    def start():
        cluster = eg.LocalCluster(1)
        return cluster.server_def, cluster.token

    for server_def, token in [start(), start()]:
        with eg.connect(server_def, token=token, timeout=5):
            assert eg.ones(1, device="/job:worker/task:0").item() == 1
    """
    run(code, shell="")


def test_other_threads_connections_do_not_replace_the_default(run):
    code = """
    cluster = eg.LocalCluster(1)
    eg.connect(cluster)

    def work():
        for context in [eg.connect(cluster), eg.connect(cluster)]:
            context.close()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert eg.ones(1, device="/job:worker/task:0").item() == 1
    """
    run(code, shell="")


def test_a_sweep_does_not_break_a_tuple_that_another_thread_is_building(run):
    code = """
    done, built = threading.Event(), []

    def slowly():
        for number in range(3):
            time.sleep(0.001)
            yield number

    def build():
        while not done.is_set():
            built.append(tuple(slowly()))

    held = [eg.Context(), eg.Context()]
    thread = threading.Thread(target=build)
    thread.start()
    for _ in range(5):
        cell("pass")
    done.set()
    thread.join()
    assert set(built) == {(0, 1, 2)}
    """
    run(code)


@pytest.mark.timeout(180)
def test_a_notebook_keeps_a_cluster_that_it_holds_by_its_token_or_through_a_context(run):
    run("""
    cell("cluster = eg.LocalCluster(1); address, token = cluster.server_def, cluster.token; del cluster")
    cell("ctx = eg.connect(eg.LocalCluster(1)); ctx.update_server_def(ctx.server_def)")
    cell("with eg.connect(address, token=token, timeout=5): assert eg.ones(1, device=W).item() == 1")
    cell("assert eg.ones(1, device=W).item() == 1")
    assert workers() == 2
    cell("ctx.close()")
    assert workers() == 1
    """)
