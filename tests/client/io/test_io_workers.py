# ruff: noqa: F811  (fixtures are imported, then named as arguments)
"""Data files as workers meet them: under roots, within a memory limit, and in object stores."""

import re
import runpy
import sys

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from object_stores import gcs_bucket, gcs_server, s3_server  # noqa: F401
from support import ROOT, T0, T1, T2, serving

TABLE = np.arange(60.0).reshape(20, 3) / 8
EXAMPLE = ROOT / "examples" / "out_of_core.py"


def test_each_worker_reads_its_own_shard_and_nothing_passes_through_the_client(ctx, tmp_path):
    table = np.random.default_rng(0).normal(size=(30_000, 8))
    np.save(tmp_path / "table.npy", table)
    shards = [
        eg.io.load(tmp_path / "table.npy", rows=(10_000 * index, 10_000 * (index + 1)), device=device)
        for index, device in enumerate([T0, T1, T2])
    ]
    for task in ctx.tasks("worker"):
        stats = ctx.stats()[task]
        assert stats["bytes"] == table.nbytes // 3
        assert stats["bytes_sent"] + stats["bytes_received"] < 10_000
    np.testing.assert_array_equal(np.concatenate([shard.numpy() for shard in shards]), table)


def test_a_tensor_is_saved_by_its_own_worker(ctx):
    eg.io.save("memory://saved/table.npy", eg.asarray(TABLE, device=T1))
    assert [eg.io.glob("memory://saved/*", device) for device in (None, T0, T1)] == [
        [],
        [],
        ["memory://saved/table.npy"],
    ]


def test_every_member_of_a_parallel_device_loads_but_they_may_not_all_save(ctx, tmp_path):
    np.save(tmp_path / "table.npy", TABLE)
    replicas = eg.ParallelDevice([T0, T1])
    table = eg.io.load(tmp_path / "table.npy", device=replicas)
    np.testing.assert_array_equal([part.numpy() for part in replicas.unpack(table)], [TABLE, TABLE])
    with pytest.raises(errors.InvalidArgumentError, match="unpack"):
        eg.io.save(tmp_path / "copy.npy", table)
    assert not (tmp_path / "copy.npy").exists()


def test_a_variable_is_saved_by_its_value(device, tmp_path):
    eg.io.save(tmp_path / "state.npz", {"w": eg.Variable(TABLE)})
    np.testing.assert_array_equal(np.load(tmp_path / "state.npz")["w"], TABLE)


def test_a_traced_load_reads_the_file_at_each_call_and_refuses_a_new_shape(device, tmp_path):
    total = eg.function(lambda: eg.sum(eg.io.load(tmp_path / "table.npy")))
    for scale in (1, 2):
        np.save(tmp_path / "table.npy", scale * TABLE)
        assert total().item() == scale * TABLE.sum()
    np.save(tmp_path / "table.npy", TABLE[1:])
    with pytest.raises(errors.AbortedError, match="has changed"):
        total().item()


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    for name in ("root", "root-sibling", "."):
        eg.io.save(outside / name / "table.npy", TABLE)
    (outside / "root" / "up").symlink_to(outside)
    (outside / "root" / "escape.npy").symlink_to(outside / "table.npy")
    (outside / "root" / "dangling.npy").symlink_to(outside / "new.npy")
    (outside / "root" / "alias.npy").symlink_to("table.npy")
    return outside


@pytest.fixture(scope="module")
def confined_address(outside, gcs_server, s3_server):
    roots = [outside / "root", "gs://shared/data", "s3://shared"]
    with serving("worker", "--listen", "127.0.0.1:0", *(f"--allow-path={root}" for root in roots)) as worker:
        yield worker.address


@pytest.fixture
def confined(confined_address):
    with eg.connect({"worker": [confined_address]}), eg.device(T0):
        yield


@pytest.mark.parametrize(
    "path",
    [
        "{}/table.npy",
        "{}/absent.npy",
        "{}/root-sibling/table.npy",
        "{}/root/../table.npy",
        "{}/root/absent/../../table.npy",
        "{}/root/up/table.npy",
        "{}/root/escape.npy",
        "{}/root/dangling.npy",
        "file://{}/table.npy",
        "memory://{}/root/table.npy",
        "unknown://{}/root/table.npy",
        "gs://shared/table.npy",
        "gs://shared/data-sibling/table.npy",
        "gs://shared/data/../table.npy",
        "s3://shared-sibling/table.npy",
        "simplecache::file://{}/root/table.npy",
        "zip://table.npy::{}/root/table.zip",
        "gs://shared/data/table.npy::file://{}/table.npy",
    ],
)
def test_a_worker_refuses_what_leads_outside_its_roots(confined, outside, path):
    for call in (eg.io.load, eg.io.info, eg.io.glob, lambda path: eg.io.save(path, np.zeros(3))):
        with pytest.raises(errors.PermissionDeniedError):
            call(path.format(outside))
    np.testing.assert_array_equal(np.load(outside / "table.npy"), TABLE)
    assert sorted(path.name for path in outside.iterdir()) == ["root", "root-sibling", "table.npy"]


def test_a_worker_uses_what_is_under_its_roots(confined, outside):
    root = outside / "root"
    eg.io.save(root / "new" / "copy.npy", eg.io.load(root / "alias.npy"))
    np.testing.assert_array_equal(eg.io.load(f"file://{root}/new/../new/copy.npy").numpy(), TABLE)
    assert eg.io.glob(root / "**") == [str(root / name) for name in ("alias.npy", "new", "new/copy.npy", "table.npy")]
    with pytest.raises(errors.PermissionDeniedError, match="--allow-path"):
        eg.io.glob(outside / "*" / "*.npy")


def test_a_worker_with_no_roots_uses_no_files(outside):
    with (
        serving("worker", "--listen", "127.0.0.1:0") as worker,
        eg.connect({"worker": [worker.address]}),
        pytest.raises(errors.PermissionDeniedError, match="no files"),
    ):
        eg.io.load(outside / "table.npy", device=T0)


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_worker_reads_and_writes_every_format_in_a_bucket(confined, gcs_server, s3_server, scheme):
    if scheme == "gs":
        gcs_server.request("POST", "/storage/v1/b", {"name": "shared"})
    else:
        s3_server.request("PUT", "/shared")
    paths = [f"{scheme}://shared/data/t [1].{kind}" for kind in ("csv", "npy", "npz", "parquet", "safetensors")]
    for path in paths:
        eg.io.save(path, TABLE)
        np.testing.assert_array_equal(eg.io.load(path, rows=(3, 9), columns=[2, 0]).numpy(), TABLE[3:9, [2, 0]])
    assert eg.io.glob(f"{scheme}://shared/data/t [1].*") == eg.fs.glob(f"{scheme}://shared/**/t*") == paths


def test_a_shard_in_a_bucket_is_fetched_without_the_rest(gcs_server, gcs_bucket):
    table = np.arange(3_000_000.0)
    eg.io.save(f"{gcs_bucket}/table.npy", table)
    gcs_server.downloads()
    shard = eg.io.load(f"{gcs_bucket}/table.npy", rows=(2_000_000, 2_500_000))
    np.testing.assert_array_equal(shard.numpy(), table[2_000_000:2_500_000])
    ranges = [text.removeprefix("bytes=").split("-") for text in gcs_server.downloads()]
    assert sum(int(last) - int(first) for first, last in ranges) < table.nbytes / 3


def test_the_example_matches_numpy_on_a_file_that_no_worker_can_load(tmp_path):
    example, path, limit = runpy.run_path(str(EXAMPLE)), tmp_path / "points.npy", 140 << 20
    example["write_data"](path, 2_400_000)
    assert path.stat().st_size > limit
    table = np.load(path)
    start = table[:6, :-1].astype(float)
    with eg.LocalCluster(2, memory_limit=limit) as cluster, eg.connect(cluster) as ctx:
        with pytest.raises(errors.ResourceExhaustedError, match="--memory-limit"):
            eg.io.load(path, device=T0).numpy()
        fit = example["least_squares"](path, ctx.tasks("worker"))
        centres = example["k_means"](path, ctx.tasks("worker"), start, 1)
    points = table[:, :-1].astype(float)
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(points)), points]), table[:, -1])[0]
    np.testing.assert_allclose(fit, expected, atol=1e-8)
    nearest = np.argmin([np.square(points - centre).sum(axis=1) for centre in start], axis=0)
    np.testing.assert_allclose(centres, [points[nearest == each].mean(axis=0) for each in range(6)], atol=1e-8)


def test_the_example_runs_and_draws_its_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--rows=60000", "--workers=2", f"--plot={tmp_path}/plot.png"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(re.search(r"within (\S+) of the truth", capsys.readouterr().out)[1]) < 0.1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
