import json
import os
import signal
import threading
from collections import Counter, defaultdict

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from eagerly._profiling.clocks import Comparison, to_client_time
from faults import freeze
from support import MM, PLUGINS, T0, T1, T2, TASKS, M, failing

CLIENT, W0, W1, W2 = "/job:localhost/task:0", *(f"/job:worker/task:{index}" for index in range(3))


class Trace:
    """A file, checked against the rules of the Trace Event format as it is read."""

    def __init__(self, path):
        events = json.loads(path.read_text())["traceEvents"]
        tasks = {each["pid"]: "/" + each["args"]["name"] for each in events if each["name"] == "process_name"}
        self.marks = [(tasks[each["pid"]], each["name"], each["args"]) for each in events if each["ph"] == "i"]
        self.slices = [each | {"task": tasks[each["pid"]]} for each in events if each["ph"] == "X"]
        threads = defaultdict(list)
        for each in self.slices:
            each["end"] = round(each["ts"] + each["dur"], 3)
            assert 0 <= each["ts"] <= each["end"]
            threads[each["pid"], each["tid"]].append(each)
        for slices in threads.values():
            slices.sort(key=lambda each: each["ts"])
            stack = []
            for each in slices:
                while stack and stack[-1]["end"] <= each["ts"]:
                    stack.pop()
                assert not stack or stack[-1]["ts"] <= each["ts"] <= each["end"] <= stack[-1]["end"]
                each["inside"] = [outer["name"] for outer in stack]
                each["parent"] = stack[-1] if stack else None
                stack.append(each)

        def around(point):
            return [each for each in threads[point["pid"], point["tid"]] if each["ts"] <= point["ts"] < each["end"]][-1]

        starts, ends = ({each["id"]: each for each in events if each["ph"] == phase} for phase in "sf")
        assert starts.keys() == ends.keys() and all(starts[key]["ts"] < ends[key]["ts"] for key in starts)
        arrows = [(around(starts[key]), around(ends[key])) for key in starts]
        # Perfetto would turn any other arrow round.
        assert all(source["ts"] < target["ts"] and target["name"] == "arrival" for source, target in arrows)
        self.flows = [(source, target["parent"]) for source, target in arrows]

    def on(self, task, name=None):
        return [each for each in self.slices if each["task"] == task and name in (None, each["name"])]

    def names(self, task):
        return [each["name"] for each in self.on(task)]

    def arrows(self):
        return Counter(
            (source["task"], source["name"], target["task"], target["name"]) for source, target in self.flows
        )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_ops_copies_and_waits_are_on_their_tasks_in_causal_order(any_ctx, path):
    eg.ones(2, device=T0) * 2
    with eg.profile(path):
        a = eg.asarray(M, device=T0)
        b = (a @ a).to_device(T1)
        c = eg.exp(eg.asarray((-b).numpy()))
    assert np.allclose(c, np.exp(-np.array(MM)))
    trace = Trace(path)
    assert trace.names(W0) == ["MatMul", "copy out", f"send to {W1}"]
    assert trace.names(W1) == ["copy in", f"wait for {W0}", "Neg", "arrival"]
    assert {f"upload to {W0}", f"fetch from {W1}", "Exp"} <= set(trace.names(CLIENT))
    assert trace.arrows() == {
        (W0, f"send to {W1}", W1, f"wait for {W0}"): 1,
        (W1, "Neg", CLIENT, f"fetch from {W1}"): 1,
    }
    [product], [negation], [exponential] = trace.on(W0, "MatMul"), trace.on(W1, "Neg"), trace.on(CLIENT, "Exp")
    assert product["end"] < negation["ts"] < negation["end"] < exponential["ts"]
    assert product["args"]["inputs"] == "float32[2, 2], float32[2, 2]"
    assert product["args"]["source"].startswith(f'File "{__file__}", line ') and "a @ a" not in path.read_text()


def test_every_message_of_a_collective_has_an_arrow(ctx, path):
    members = [eg.ones(3, device=device) for device in (T0, T1, "/job:localhost")]
    with eg.profile(path, top=0):
        for _ in range(3):
            eg.collectives.all_reduce(members)
    trace = Trace(path)
    assert [[each["cat"] for each in trace.on(task, "all_reduce")] for task in (CLIENT, W0, W1)] == [
        ["collective"] * 3
    ] * 3
    sends = [each for each in trace.slices if each["name"].startswith("send to")]
    assert len({id(source) for source, _ in trace.flows}) == len(sends) >= 12
    for source, target in trace.flows:
        assert (source["name"], target["name"]) == (f"send to {target['task']}", f"wait for {source['task']}")
        assert source["inside"] == target["inside"] == ["all_reduce"]


def test_a_function_that_spans_workers_shows_on_each_with_its_copies(ctx, path):
    @eg.function
    def step(x):
        y = x @ x
        with eg.device(T1):
            return eg.sum(y)

    x = eg.asarray(M, device=T0)
    step(x)
    with eg.profile(path, top=0):
        assert [step(x).item() for _ in range(2)] == [54, 54]
    trace = Trace(path)
    assert [len(trace.on(task, "function call")) for task in (W0, W1, W2)] == [2, 2, 0]
    for task, name in ((W0, "MatMul"), (W1, "Sum")):
        assert [each["inside"] for each in trace.on(task, name)] == [["function call", "step"]] * 2
        assert trace.on(task, name)[0]["args"]["source"].endswith("in step")
    assert trace.arrows()[W0, f"send to {W1}", W1, f"wait for {W0}"] == 2


def test_a_traced_op_is_blamed_on_the_line_that_made_it(ctx, path):
    def layer(x):
        return x @ x

    step = eg.function(lambda x: eg.sum(eg.function(layer)(x)))
    with eg.profile(path, top=0):
        step(eg.asarray(M, device=T0)).item()
    (product,) = Trace(path).on(W0, "MatMul")
    assert f"line {layer.__code__.co_firstlineno + 1}, in layer" in product["args"]["source"]


def test_a_collective_with_another_client_shows_its_wait_beside_the_device(ctx, cluster, path):
    def reduce(rank, device):
        return eg.collectives.all_reduce(eg.ones((), device=device), group=eg.collectives.Group("profiled", 2, rank))

    with eg.profile(path, top=0):
        total = reduce(0, T0)
        with eg.connect(cluster):
            assert reduce(1, T1).item() == total.item() == 2
    trace = Trace(path)
    queued, finished = trace.on(W0, "all_reduce")
    assert queued["tid"] != finished["tid"] and trace.on(W1) == []
    assert any(each["cat"] == "wait" and each["parent"] is finished for each in trace.on(W0))


def test_the_costliest_op_is_printed_first_and_waiting_is_not_a_cost(ctx, gate, path, capsys):
    wait_for_file = ctx.upload_module(PLUGINS).wait_for_file
    (eg.ones((), device=T0).to_device(T1) + 1).item()
    with eg.profile(path, top=2):
        held = wait_for_file(eg.asarray(np.frombuffer(bytes(gate.path), np.uint8), device=T0))
        (opener := threading.Timer(0.5, gate.open)).start()
        (held.to_device(T1) + 1).item()
    opener.join()
    lines, trace = capsys.readouterr().out.splitlines(), Trace(path)
    assert lines[1].split()[:2] == ["WaitForFile", "1"] and lines[3] == "" and str(path) in lines[-1]
    assert trace.on(W1, f"wait for {W0}") and not any("wait for" in line or "fetch" in line for line in lines[:3])


def test_events_past_the_limit_are_counted_but_not_kept(ctx, path, capsys):
    x = eg.ones(2, device=T0)
    with eg.profile(path, max_events=10):
        for _ in range(2000):
            x = -x
    trace, printed = Trace(path), capsys.readouterr().out
    assert trace.names(W0) == ["Neg"] * 10
    assert printed.splitlines()[1].split()[:2] == ["Neg", "2,000"] and "last 1,990 events" in printed


def test_nothing_of_a_profile_stays_once_it_ends(ctx, path):
    def attributes():
        backend = ctx.devices[1]._backend
        return [set(vars(each)) for each in (ctx, ctx._table, ctx._router, backend, backend.link, ctx._home._backend)]

    before = attributes()
    with eg.profile(path, top=0):
        eg.ones(2, device=T0)
    assert attributes() == before and ctx.stats()[TASKS[0]]["tensors"] == 0
    with pytest.raises(errors.FailedPreconditionError, match="no timeline"):
        eg.raw_ops._StopTimeline(device=T0).numpy()
    with eg.profile(path, top=0):
        pass
    assert Trace(path).on(W0) == []


def test_it_works_with_no_cluster_and_with_threads(path):
    with eg.Context(), eg.profile(path, top=0):
        threads = [threading.Thread(target=lambda: [eg.sin(eg.asarray(1.0)) for _ in range(50)]) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert Trace(path).names(CLIENT).count("Sin") == 150


def test_an_exception_still_leaves_a_file_and_an_unseen_error_stays_unseen(ctx, path):
    with pytest.raises(KeyError), eg.profile(path, top=0):
        failing(T0)
        raise KeyError
    assert "GatherV2" in Trace(path).names(W0)
    with pytest.raises(errors.InvalidArgumentError, match="GatherV2"):
        ctx.sync()


def test_ctrl_c_does_not_wait_for_a_busy_worker(ctx, gate, path):
    with pytest.raises(KeyboardInterrupt), eg.profile(path, top=0):
        gate.closed(ctx, T0)
        raise KeyboardInterrupt
    assert (W0, "not collected: the profile was interrupted") in [mark[:2] for mark in Trace(path).marks]
    gate.open()
    with pytest.raises(errors.FailedPreconditionError, match="no timeline"):
        eg.raw_ops._StopTimeline(device=T0).numpy()


def test_a_context_that_closes_inside_the_block_gives_up_its_events(ctx, path):
    with eg.profile(path, top=0):
        -eg.ones(2, device=T2)
        ctx.close()
    assert "Neg" in Trace(path).names(W2)


def test_a_dead_worker_loses_only_its_own_events_and_its_successor_is_recorded(path, capsys):
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx, eg.profile(path):
        doomed = eg.cos(eg.ones(2, device=T1))
        -eg.ones(2, device=T0)
        ctx.sync()
        os.kill(cluster.pids[TASKS[1]], signal.SIGKILL)
        with pytest.raises(errors.UnavailableError):
            doomed.numpy()
        cluster.restart(TASKS[1])
        ctx.recover(2)
        eg.sin(eg.ones(2, device=T1))
    trace = Trace(path)
    assert "Neg" in trace.names(W0) and "Sin" in trace.names(W1) and "Cos" not in trace.names(W1)
    assert [task for task, name, _ in trace.marks if name.startswith("events lost")] == [W1]
    assert "events lost" in capsys.readouterr().out


def test_a_death_that_only_the_profile_has_noticed_is_still_raised_by_sync(path):
    with eg.LocalCluster(workers=1) as cluster, eg.connect(cluster) as ctx:
        with eg.profile(path, top=0):
            freeze(cluster.pids[TASKS[0]])
            eg.ones(2, device=T0)
            os.kill(cluster.pids[TASKS[0]], signal.SIGKILL)
        with pytest.raises(errors.UnavailableError):
            ctx.sync()


def test_workers_with_other_clocks_are_put_on_the_clients(path, tmp_path):
    (plugin := tmp_path / "skewed_clock.py").write_text(
        "import os, time\n"
        f"if os.getpid() != {os.getpid()}:\n"
        "    real, lead = time.perf_counter_ns, os.getpid() * 10**9\n"
        "    time.perf_counter_ns = lambda: real() + lead\n"
    )
    with eg.LocalCluster(workers=2, plugins=[str(plugin)]) as cluster, eg.connect(cluster), eg.profile(path, top=0):
        eg.sin(eg.asarray(1.0))
        assert (-eg.ones((), device=T0)).to_device(T1).item() == -1
        eg.cos(eg.asarray(1.0))
    trace = Trace(path)
    [before], [after] = trace.on(CLIENT, "Sin"), trace.on(CLIENT, "Cos")
    for task, _, facts in trace.marks[1:]:
        error = facts["clock_error_us"]
        assert 0 < error < 500_000 and trace.on(task)
        assert all(before["ts"] - error <= each["ts"] <= after["ts"] + error for each in trace.on(task))


def test_a_drifting_clock_is_followed_and_slow_round_trips_are_ignored():
    def worker(time):
        return 7_000_000_000 + time + time // 10_000

    def compare(at):
        return Comparison.of([(at - out, worker(at), at + back) for out, back in ((9_000, 100), (100, 50_000))])

    first, last = compare(0), compare(10**11)
    assert first.error == 100
    for time in (0, 3 * 10**10, 10**11):
        assert abs(to_client_time(worker(time), first, last) - time) <= 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "missing/trace.json"}, "cannot write the profile to 'missing/trace.json'"),
        ({"path": None}, "needs the path"),
        ({"top": -1}, "top is an int"),
        ({"max_events": 10**9}, "from 0 to 2,000,000"),
    ],
)
def test_a_bad_argument_is_refused_before_the_block_runs(path, arguments, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause), eg.profile(**{"path": path} | arguments):
        pytest.fail("the block ran")


def test_profiles_cannot_overlap(path, tmp_path):
    with eg.profile(path, top=0), pytest.raises(errors.FailedPreconditionError), eg.profile(tmp_path / "inner.json"):
        pass
    assert Trace(path).marks
