# ruff: noqa: F811  (fixtures are imported, then named as arguments)
"""Checkpoints in object stores, and behind a plugin's file system."""

import contextlib
import itertools
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import eagerly as eg
from checkpoint_samples import assert_same_bits
from eagerly import errors
from eagerly.checkpoint import Manager, load, save
from object_stores import gcs_bucket, gcs_server, s3_bucket, s3_server  # noqa: F401
from support import T0, T1

W = np.arange(8, dtype=np.float32).reshape(4, 2)
schemes = (f"flat{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def workers_with_stores(gcs_server, s3_server):
    with eg.LocalCluster(workers=2) as cluster:
        yield cluster


@pytest.mark.parametrize(("bucket", "within", "shared"), [("gcs", "", True), ("s3", "", False), ("s3", "/a [1]", True)])
def test_a_manager_works_in_a_bucket(workers_with_stores, request, bucket, within, shared):
    manager = Manager(request.getfixturevalue(f"{bucket}_bucket") + within, keep=1, shared=shared)
    with eg.connect(workers_with_stores):
        source, target = eg.Variable(W, device=T0), eg.Variable(W * 0, device=T1)
        assert manager.restore({"w": target}) is None
        for step in (1, 2, 2):
            manager.save(step, {"w": source.assign_add(W), "step": step})
        assert manager.restore({"w": target}) == 2
        assert_same_bits(target.numpy(), W * 4)
    assert load(manager.directory)["step"] == 2
    shards = [f"ckpt-2.data-0000{number}-of-00003" for number in range(3)]
    assert eg.fs.list_directory(manager.directory) == ["checkpoint", *shards, "ckpt-2.index"]


def test_a_manager_works_where_only_its_own_prefix_may_be_listed(workers_with_stores, s3_server):
    s3_server.request("PUT", "/team-runs")
    manager = Manager("s3://team-runs/home/team", keep=1, shared=True)
    with eg.connect(workers_with_stores):
        source, target = eg.Variable(W, device=T0), eg.Variable(W * 0, device=T1)
        assert manager.restore({"w": target}) is None
        for step in (1, 2):
            manager.save(step, {"w": source.assign_add(W)})
        assert (manager.restore({"w": target}), manager.steps) == (2, [2])
        assert_same_bits(target.numpy(), W * 3)
    assert_same_bits(load(manager.directory)["w"], W * 3)


def test_a_checkpoint_is_read_without_the_right_to_list_but_not_saved(s3_server, tmp_path):
    s3_server.request("PUT", "/unlisted-runs")
    Manager(tmp_path).save(1, {"w": W})
    for path in tmp_path.iterdir():
        eg.fs.copy(path, f"s3://unlisted-runs/run/{path.name}", overwrite=True)
    for name in ("ckpt-1", "ckpt-1.index", "checkpoint"):
        assert_same_bits(load(f"s3://unlisted-runs/run/{name}")["w"], W)
    with pytest.raises(errors.PermissionDeniedError, match="list"):
        save("s3://unlisted-runs/run/m", {"w": W})


class Flat(eg.fs.FileSystem):
    """A store with no rename, which calls `after_change` each time that it has changed."""

    supports = ("read", "list", "write", "delete")

    def __init__(self):
        self.objects, self.after_change, scheme = {}, lambda: None, next(schemes)
        self.root = f"{scheme}://store"
        eg.fs.register(scheme, self)

    def stat(self, path):
        if path == self.root:
            return eg.fs.Stat(0, is_directory=True)
        if path not in self.objects:
            raise FileNotFoundError
        return eg.fs.Stat(len(self.objects[path]))

    def read(self, path, offset, size):
        return self.objects[path][offset : offset + size]

    def list(self, path):
        return [name.rpartition("/")[2] for name in self.objects]

    def upload(self, local_path, path):
        self.objects[path] = Path(local_path).read_bytes()
        self.after_change()

    def delete(self, path):
        self.objects.pop(path, None)
        self.after_change()


def test_a_store_without_rename_holds_a_whole_checkpoint_after_every_change():
    store, seen = Flat(), []
    save(f"{store.root}/m", {"a": 1, "b": 1})
    store.after_change = lambda: seen.append(tuple(map(int, load(f"{store.root}/m").values())))
    save(f"{store.root}/m", {"a": 2, "b": 2})
    assert [values for values, _ in itertools.groupby(seen)] == [(1, 1), (2, 2)]


def test_a_save_that_another_overtakes_gives_up():
    store = Flat()

    def overtake():
        store.after_change = lambda: None
        save(f"{store.root}/m", {"w": 2})

    store.after_change = overtake
    with pytest.raises(errors.AbortedError, match="another process"):
        save(f"{store.root}/m", {"w": 1})
    assert load(f"{store.root}/m")["w"] == 2 and len(store.objects) == 2


class Turns:
    """Runs jobs in threads, one at a time, and lets a seeded choice switch between them at each `pause`."""

    def __init__(self, seed):
        self.random, self.waiting, self.changed = random.Random(seed), [], threading.Condition()

    def pause(self):
        with self.changed:
            if self.waiting[0] is threading.current_thread() and self.random.random() < 0.2:
                self.random.shuffle(self.waiting)
                self.changed.notify_all()
            assert self.changed.wait_for(lambda: self.waiting[0] is threading.current_thread(), 20)

    def run(self, jobs):
        def play(job):
            try:
                self.pause()
                job()
            finally:
                with self.changed:
                    self.waiting.remove(threading.current_thread())
                    self.changed.notify_all()

        self.waiting = [threading.Thread(target=play, args=[job]) for job in jobs]
        threads = list(self.waiting)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


class Contended(Flat):
    """Each change may be held up for as long as other savers like. A store has no lock to keep them apart."""

    before_change = staticmethod(lambda: None)

    def upload(self, local_path, path):
        self.before_change()
        super().upload(local_path, path)

    def delete(self, path):
        self.before_change()
        super().delete(path)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("managed", [False, True], ids=["prefix", "manager"])
def test_savers_on_several_machines_never_damage_a_checkpoint(managed):
    def write(*values):
        for value in values:
            state = {"a": value, "b": value}
            with contextlib.suppress(errors.AbortedError):
                Manager(store.root, keep=1).save(value % 2, state) if managed else save(f"{store.root}/m", state)

    def check_all():
        indexes = [path for path in store.objects if path.endswith(".index")]
        assert {len(set(map(int, load(path).values()))) for path in indexes} == {1}

    for seed in range(20):
        store, turns = Contended(), Turns(seed)
        write(0)
        store.before_change, store.after_change = turns.pause, check_all
        turns.run([lambda: write(1, 2), lambda: write(3, 4), lambda: write(5)])
        assert load(store.root)["a"] > 0


def test_a_claim_from_another_machine_is_respected_until_it_ends(tmp_path):
    save(tmp_path / "m", {"w": 1})
    theirs, claim = tmp_path / "m.data-00000-of-00002", tmp_path / "m.of-2.claim-00000000-1-99999999999-00000000"
    theirs.write_bytes(b"half way")
    claim.touch()
    assert load(save(tmp_path / "m", {"w": 2}))["w"] == 2 and theirs.read_bytes() == b"half way"
    claim.rename(tmp_path / "m.of-2.claim-00000000-1-1-00000000")
    save(tmp_path / "m", {"w": 3})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.data-00000-of-00001", "m.index"]
