# ruff: noqa: F811  (fixtures are imported, then named as arguments)
"""Data files on a mesh, against each format's own library."""

import io
import os
import signal
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import zarr

import eagerly as eg
from eagerly import _progress, errors
from eagerly._distributed import mesh_files
from eagerly._distributed.mesh import splits
from meshes import assert_same, scatter
from object_stores import gcs_bucket, gcs_server  # noqa: F401
from support import T0, T1, T2, eventually

TABLE = np.arange(87.0).reshape(29, 3) / 8
CUBE = np.arange(2 * 5 * 13, dtype=np.int16).reshape(2, 5, 13)
READERS = {
    "npy": np.load,
    "safetensors": lambda path: safetensors.numpy.load_file(path)["arr_0"],
    "zarr": lambda path: zarr.open_array(path)[...],
    "parquet": lambda path: pd.read_parquet(path).to_numpy(),
    "csv": lambda path: np.loadtxt(path, delimiter=",", ndmin=2),
}


@pytest.fixture
def mesh(module_ctx, monkeypatch):
    """Small arrays are split too, and are written in several steps."""
    monkeypatch.setattr(splits, "SPLIT_FROM", 24)
    monkeypatch.setattr(mesh_files, "STEP_BYTES", 100)
    yield eg.Mesh([T0, T1, T2])
    module_ctx.sync()


@pytest.mark.parametrize("format", READERS)
def test_any_split_is_saved_and_loaded(mesh, tmp_path, format):
    rng, path = np.random.default_rng(0), tmp_path / "new" / f"x.{format}"
    for array in [TABLE] if format in ("csv", "parquet") else [TABLE, CUBE]:
        for axis in [*range(array.ndim)] * 2:
            array = array + 1
            eg.io.save(path, scatter(mesh, array, rng, axis))
            np.testing.assert_array_equal(READERS[format](path), array, strict=True)
        loaded = eg.io.load(path, device=mesh)
        assert loaded.sharding.axis == (2 if array.ndim == 3 else 0)
        assert_same(mesh, loaded, array, rtol=0)
        assert_same(mesh, eg.io.load(path, rows=(1, 20), dtype="float32", device=mesh), array[1:20].astype("f4"))
        assert_same(mesh, eg.io.load(path, rows=slice(1, None, 3), columns=[2, 0], device=mesh), array[1::3, [2, 0]])
    eg.io.save(path, mesh.replicate(TABLE))
    np.testing.assert_array_equal(READERS[format](path), TABLE)
    assert list(path.parent.iterdir()) == [path]


def test_dicts_of_tensors_that_lie_in_different_ways(mesh, tmp_path):
    rng = np.random.default_rng(0)
    columns = {"a": np.arange(29, dtype=np.int8), "b": TABLE[:, 0], "c": TABLE[:, 1], "d": np.arange(29)}
    given = {"a": scatter(mesh, columns["a"], rng, 0), "b": eg.Variable(scatter(mesh, columns["b"], rng, 0))}
    given |= {"c": mesh.replicate(columns["c"]), "d": columns["d"]}
    readers = {
        "safetensors": safetensors.numpy.load_file,
        "npz": np.load,
        "parquet": pd.read_parquet,
        "csv": pd.read_csv,
    }
    for format, read in readers.items():
        eg.io.save(tmp_path / f"x.{format}", given)
        found = read(tmp_path / f"x.{format}")
        assert {name: found[name].tolist() for name in found} == {name: x.tolist() for name, x in columns.items()}
    for name, loaded in eg.io.load(tmp_path / "x.safetensors", ["a", "c"], device=mesh).items():
        assert_same(mesh, loaded, columns[name])


@pytest.mark.parametrize("format", ["npy", "zarr"])
def test_no_data_passes_between_processes(module_ctx, tmp_path, format):
    def sent():
        return sum(each["bytes_sent"] + each["bytes_received"] for each in module_ctx.stats().values())

    mesh, array, before = eg.Mesh([T0, T1, T2]), np.arange(600_000.0).reshape(-1, 4), sent()
    np.save(tmp_path / "in.npy", np.asfortranarray(array))
    eg.io.save(tmp_path / f"out.{format}", eg.io.load(tmp_path / "in.npy", device=mesh) + 1)
    traced = eg.function(lambda: eg.io.load(tmp_path / f"out.{format}", device=mesh) - 1)()
    module_ctx.sync()
    assert sent() - before < 100_000
    assert_same(mesh, traced, array)


@pytest.mark.parametrize("format", READERS)
def test_a_failed_save_leaves_the_old_data_and_nothing_else(mesh, tmp_path, format):
    path = tmp_path / f"x.{format}"
    eg.io.save(path, mesh.shard(TABLE))
    before = sorted(tmp_path.rglob("*"))
    parts = mesh.parts(mesh.shard(TABLE + 1))
    parts[2] = eg.raw_ops.CheckNumerics(parts[2] * np.nan, message="the last piece")
    with pytest.raises(errors.InvalidArgumentError, match="the last piece"):
        eg.io.save(path, mesh.join(parts))
    np.testing.assert_array_equal(READERS[format](path), TABLE)
    assert sorted(tmp_path.rglob("*")) == before


def test_members_that_do_not_share_their_files_say_so(mesh):
    """Each process has a memory:// of its own."""
    eg.io.save("memory://own/x.csv", TABLE, device=T0)
    for call in (eg.io.load, eg.io.load_table):
        with pytest.raises(errors.FailedPreconditionError, match=r"task:1 has no file.*must share"):
            call("memory://own/x.csv", device=mesh)
    with pytest.raises(errors.FailedPreconditionError, match=r"task:1 does not see.*must share"):
        eg.io.save("memory://own/x.csv", mesh.shard(TABLE + 1))
    np.testing.assert_array_equal(eg.io.load("memory://own/x.csv", device=T0).numpy(), TABLE)
    eg.io.save("memory://own/x.csv", TABLE + 1, device=T1)
    with pytest.raises(errors.FailedPreconditionError, match="task:1 has another file"):
        eg.io.load("memory://own/x.csv", device=mesh)


def test_a_bucket(gcs_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "SPLIT_FROM", 24)
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        mesh = eg.Mesh(ctx.tasks("worker"))
        for format in READERS:
            for array in (TABLE, TABLE[:20] + 1):
                eg.io.save(f"{gcs_bucket}/x.{format}", mesh.shard(array))
            assert_same(mesh, eg.io.load(f"{gcs_bucket}/x.{format}", device=mesh), array)
    assert [path.rpartition(".")[2] for path in eg.io.glob(f"{gcs_bucket}/*")] == sorted(READERS)
    assert eg.io.glob(f"{gcs_bucket}/.*") == []


def test_a_member_that_dies_in_a_save_is_named_and_the_old_data_stays(tmp_path, monkeypatch):
    with eg.LocalCluster(workers=2) as cluster, eg.connect(cluster) as ctx:
        x, wait = eg.Mesh(ctx.tasks("worker")).shard(TABLE), mesh_files._wait_for_all
        eg.io.save(tmp_path / "x.zarr", x)
        before, alive = sorted(tmp_path.rglob("*")), [cluster.pids[ctx.tasks("worker")[0]]]

        def then_kill(answers):
            results = wait(answers)
            os.kill(alive.pop(), signal.SIGKILL)
            return results

        monkeypatch.setattr(mesh_files, "_wait_for_all", then_kill)
        with pytest.raises(errors.UnavailableError, match="task:0"):
            eg.io.save(tmp_path / "x.zarr", x + 1)
        ctx.recover()
    np.testing.assert_array_equal(READERS["zarr"](tmp_path / "x.zarr"), TABLE)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_piece_that_is_over_the_memory_limit(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (1 << 30,))
    with eg.LocalCluster(workers=2, memory_limit=300 << 20) as cluster, eg.connect(cluster) as ctx:
        mesh = eg.Mesh(ctx.tasks("worker"))
        with pytest.raises(errors.ResourceExhaustedError, match=r"on 2 members: a member's piece must fit.*pieces="):
            eg.io.load(tmp_path / "x.npy", device=mesh)
        assert eg.io.load(tmp_path / "x.npy", rows=(0, 1 << 21), device=mesh).max().item() == 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bar_shows_only_on_a_terminal(mesh, tmp_path, monkeypatch, is_terminal):
    screen, wait = io.StringIO(), mesh_files._wait_for_all
    screen.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_progress, "SHOWN_AFTER_SECONDS", 0)

    def slowly(*arguments):
        eventually(lambda: not is_terminal or "Saving" in screen.getvalue())
        return wait(*arguments)

    monkeypatch.setattr(mesh_files, "_wait_for_all", slowly)
    monkeypatch.setenv("COLUMNS", "300")
    eg.io.save(tmp_path / "x.npy", mesh.shard(TABLE))
    assert f"{TABLE.nbytes}/{TABLE.nbytes} bytes" in screen.getvalue() if is_terminal else not screen.getvalue()


def test_an_array_larger_than_the_members_memory_is_loaded_and_saved_in_pieces(tmp_path):
    stored = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (600, 1 << 20))
    stored[:, 5] = np.arange(600) % 7
    stored.flush()
    with eg.LocalCluster(workers=2, memory_limit=250 << 20) as cluster, eg.connect(cluster) as ctx:
        x = eg.io.load(tmp_path / "x.npy", device=eg.Mesh(ctx.tasks("worker"), pieces=10))
        eg.io.save(tmp_path / "y.npy", x)
        eg.checkpoint.save(tmp_path / "saved", {"x": eg.Variable(x, device=x.device)})
        assert eg.max(x, axis=1).tolist() == stored[:, 5].tolist()
    assert np.load(tmp_path / "y.npy", mmap_mode="r")[:, 5].tolist() == stored[:, 5].tolist()
    assert eg.checkpoint.load(tmp_path / "saved")["x"][:, 5].tolist() == stored[:, 5].tolist()
