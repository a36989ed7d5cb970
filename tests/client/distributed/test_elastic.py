"""Training that loses and gains workers."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import DataLossError, DeadlineExceededError, InvalidArgumentError, UnavailableError
from faults import freeze
from support import ROOT, TASKS

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((11, 3)), RNG.standard_normal(11)
PHASES = ["start", "forward", "backward", "reducing", "reduced", "half applied", "applied"]


class Model:
    """Two variables with an optimizer each, so that a step can stop between their updates."""

    def __init__(self):
        self.w, self.b, self.steps = eg.Variable(np.ones(3)), eg.Variable(np.float64(0)), eg.Variable(0)
        self.optimizers = eg.optim.Adam([self.w], 0.05), eg.optim.SGD([self.b], 0.05, momentum=0.9)
        self.state = {"w": self.w, "b": self.b, "steps": self.steps, "optimizers": self.optimizers}

    def step(self, x, y, at=lambda phase: None, reduce=eg.collectives.all_reduce):
        at("start")
        with eg.GradientTape() as tape:
            loss = eg.sum((x @ self.w + self.b - y) ** 2) / len(X)
        at("forward")
        gradients = tape.gradient(loss, [self.w, self.b])
        at("backward")
        loss, dw, db = reduce([loss, *gradients])
        at("reducing")
        at("reduced")
        self.optimizers[0].apply([dw])
        at("half applied")
        self.optimizers[1].apply([db])
        self.steps.assign_add(1)
        at("applied")
        return loss


def assert_as_on_one_device(trainer, model, steps):
    alone = Model()
    for _ in range(steps):
        alone.step(eg.asarray(X), eg.asarray(Y), reduce=lambda values: values)
    for name in ("w", "b", "steps"):
        copies = [copy.numpy() for copy in trainer.replicas.unpack(model.state[name])]
        assert len({copy.tobytes() for copy in copies}) == 1
        np.testing.assert_allclose(copies[0], alone.state[name].numpy(), rtol=1e-10)


@pytest.fixture
def own_cluster():
    with eg.LocalCluster(workers=3) as cluster, eg.connect(cluster) as ctx:
        yield cluster, ctx


def test_a_kill_at_each_phase_of_a_step_costs_no_update_and_repeats_none():
    with eg.LocalCluster(workers=len(PHASES) + 1) as cluster, eg.connect(cluster) as ctx:
        model = Model()
        trainer = eg.elastic.Trainer(ctx, model.state)
        for count, fatal in enumerate(PHASES, 1):
            # The first member, from whose copy the others are restored, and the last, in turn.
            victims = [cluster.pids[ctx.tasks()[-(count % 2)]]]

            def at(phase, fatal=fatal, victims=victims):
                if victims and (phase, fatal) == ("backward", "reducing"):
                    freeze(victims[0])
                if victims and phase == fatal:
                    if phase != "reducing":
                        ctx.sync()
                    os.kill(victims.pop(), signal.SIGKILL)

            trainer.step(model.step, X, Y, at=at)
            trainer.step(model.step, X, Y)
            assert len(trainer.replicas) == len(PHASES) + 1 - count
            assert_as_on_one_device(trainer, model, 2 * count)


def test_new_and_restarted_workers_are_taken_in_by_a_traced_step(own_cluster):
    cluster, ctx = own_cluster
    model = Model()
    trainer = eg.elastic.Trainer(ctx, model.state, check_every=0)
    step = eg.function(lambda x, y: model.step(x, y))
    first = trainer.step(step, X, Y)
    assert first == pytest.approx(np.mean((X.sum(1) - Y) ** 2))
    cluster.restart(TASKS[0])
    trainer.step(step, X, Y)
    cluster.add_worker()
    trainer.step(step, X, Y)
    assert [member.task for member in trainer.replicas.members] == TASKS
    assert_as_on_one_device(trainer, model, 3)
    assert trainer.read()["steps"] == 3


def test_too_few_workers_are_waited_for_and_losing_all_is_an_error(own_cluster):
    cluster, ctx = own_cluster
    model = Model()
    trainer = eg.elastic.Trainer(ctx, model.state, min_workers=3, timeout=0.2)
    trainer.step(model.step, X, Y)
    os.kill(cluster.pids[TASKS[1]], signal.SIGKILL)
    with pytest.raises(DeadlineExceededError, match="3 workers in the job 'worker'"):
        trainer.step(model.step, X, Y)
    cluster.restart(TASKS[1])
    trainer.step(model.step, X, Y)
    assert_as_on_one_device(trainer, model, 2)
    for pid in cluster.pids.values():
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(DataLossError, match="checkpoint"):
        trainer.step(model.step, X, Y)


def test_a_checkpoint_is_saved_through_a_loss_and_restored_after_losing_every_worker(own_cluster, tmp_path):
    cluster, ctx = own_cluster
    model, manager = Model(), eg.checkpoint.Manager(tmp_path)
    trainer = eg.elastic.Trainer(ctx, model.state)
    step, batch = eg.function(lambda batch: model.step(**batch)), {"x": X, "y": Y}
    trainer.step(step, batch)
    os.kill(cluster.pids[TASKS[0]], signal.SIGKILL)
    trainer.step(lambda: manager.save(1, model.state))
    trainer.step(step, batch)
    for task in TASKS[1:3]:
        cluster.restart(task)
    for part in ("w", "b"):
        with pytest.raises(DataLossError, match="restore all of it"):
            trainer.step(step, batch)
        manager.restore({part: model.state[part]})
    assert manager.restore(model.state) == 1
    trainer.step(step, batch)
    assert len(trainer.replicas) == 2
    assert_as_on_one_device(trainer, model, 2)


@pytest.mark.parametrize("error", [ZeroDivisionError(), KeyboardInterrupt(), UnavailableError("a server is away")])
def test_a_step_that_raises_is_undone(ctx, error):
    model = Model()
    trainer = eg.elastic.Trainer(ctx, model.state)
    trainer.step(model.step, X, Y)

    def at(phase):
        if phase == "half applied":
            raise error

    with pytest.raises(type(error)):
        trainer.step(model.step, X, Y, at=at)
    assert_as_on_one_device(trainer, model, 1)
    trainer.step(model.step, X, Y)
    assert_as_on_one_device(trainer, model, 2)


def test_a_step_that_fails_on_one_member_is_undone_on_all_and_keeps_what_was_assigned_before(ctx):
    table = eg.Variable([0, 0])
    trainer = eg.elastic.Trainer(ctx, table)
    table.assign([5, 6])
    with pytest.raises(InvalidArgumentError, match="index 2 is out of range"):
        trainer.step(lambda rows: table.scatter_add(rows, 1), np.arange(3))
    assert [copy.numpy().tolist() for copy in trainer.replicas.unpack(table)] == [[5, 6]] * 3


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [({}, {}, "at least one variable"), ([1.0], {}, "not a float"), (None, {"min_workers": 0}, "from 1")],
)
def test_bad_arguments_are_refused(ctx, state, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        eg.elastic.Trainer(ctx, state, **options)


def test_the_example_ends_with_the_weights_of_an_undisturbed_run():
    script = ROOT / "examples" / "elastic_training.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"on (\d) workers", output) == list("333333" + "332233")
    assert float(output.split()[-1]) < 1e-9


def test_a_worker_that_has_just_been_given_the_state_carries_on_alone():
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        model = Model()
        trainer = eg.elastic.Trainer(ctx, model.state, check_every=0)
        trainer.step(model.step, X, Y)
        cluster.restart(TASKS[0])
        victims = [cluster.pids[TASKS[1]]]

        def at(phase):
            if victims and phase == "half applied" and len(trainer.replicas) == 2:
                os.kill(victims.pop(), signal.SIGKILL)

        trainer.step(model.step, X, Y, at=at)
        assert len(trainer.replicas) == 1
        assert_as_on_one_device(trainer, model, 2)


@pytest.mark.parametrize("compiled", [lambda function: function, eg.function], ids=["eager", "traced"])
def test_writes_outside_the_state_are_made_once_however_often_the_step_is_run(compiled):
    with eg.LocalCluster({"ps": 1, "worker": 2}) as cluster, eg.connect(cluster) as other, eg.connect(cluster) as ctx:
        steps, here = eg.Variable(0), eg.Variable(0)
        table = eg.Variable(np.zeros((3, 2)), shared_name="table", device="/job:ps")
        theirs = eg.Variable.open("table", device=next(each for each in other.devices if "ps" in each.task))
        optimizer = eg.optim.SGD([eg.Variable(0.0)], 1.0)
        trainer = eg.elastic.Trainer(ctx, [steps, optimizer])
        victims = [cluster.pids[TASKS[1]]]

        @compiled
        def write():
            steps.assign_add(1)
            with eg.device("/job:ps"):
                table.scatter_add([1], 1.0)
                here.assign_add(1)
                return table[1] + 0

        def step():
            seen = write()
            optimizer.learning_rate /= 2
            ctx.sync()
            if victims:
                with ThreadPoolExecutor(1) as elsewhere:
                    assert elsewhere.submit(lambda: theirs.scatter_add([2], 5.0).numpy()).result().sum() == 10
                os.kill(victims.pop(), signal.SIGKILL)
            return seen

        assert [trainer.step(step).tolist() for _ in range(2)] == [[1, 1], [2, 2]]
        assert (theirs.numpy()[:, 0].tolist(), here.item(), trainer.read()[0]) == ([0, 2, 5], 2, 2)
        assert (len(trainer.replicas), optimizer.learning_rate) == (1, 0.25)


def test_a_step_with_a_bad_write_outside_the_state_makes_none(ctx):
    steps, table = eg.Variable(0), eg.Variable([0, 0], device=TASKS[0])
    trainer = eg.elastic.Trainer(ctx, steps)
    with pytest.raises(InvalidArgumentError, match="index 2 is out of range"):
        trainer.step(lambda: [steps.assign_add(1), table.scatter_add([0], 1), table.scatter_add([2], 1)])
    assert (table.numpy().tolist(), trainer.read()) == ([0, 0], 0)


def test_copies_that_differ_stay_so_through_a_failed_step_and_cannot_start_a_trainer(ctx):
    own = eg.Variable(0)
    trainer = eg.elastic.Trainer(ctx, own)
    assert trainer.step(lambda: trainer.replicas.unpack(own.assign_add(trainer.replicas.device_ids))) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        trainer.step(lambda: [own.assign_add(1), 1 / 0])
    assert [copy.item() for copy in trainer.replicas.unpack(own)] == [0, 1, 2]
    with pytest.raises(InvalidArgumentError, match=r"copies of .* differ"):
        eg.elastic.Trainer(ctx, own)


def test_a_result_that_covers_only_one_members_rows_is_refused(ctx):
    trainer = eg.elastic.Trainer(ctx, eg.Variable(0))
    with pytest.raises(InvalidArgumentError, match=r"differ.*all-reduce"):
        trainer.step(eg.sum, np.arange(6))
    assert trainer.step(lambda rows: eg.collectives.all_reduce(eg.sum(rows)), np.arange(6)) == 15
