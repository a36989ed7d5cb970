import itertools

import numpy as np
import pytest

import eagerly as eg
from eagerly.errors import AbortedError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from support import T0, T1

ROWS = 1003
X = np.arange(ROWS * 6.0).reshape(ROWS, 2, 3)


@pytest.fixture
def sources(tmp_path):
    np.save(tmp_path / "x.npy", X)
    eg.io.save(tmp_path / "y.parquet", {"row": np.arange(ROWS), "other": -np.arange(ROWS)})
    return {"x": tmp_path / "x.npy", "y": {"path": tmp_path / "y.parquet", "columns": "row"}, "z": np.arange(ROWS) * 2}


def rows_of(batches, count):
    taken = list(itertools.islice(batches, count))
    for batch in taken:
        rows = batch["y"].numpy()
        np.testing.assert_array_equal(batch["x"].numpy(), X[rows])
        np.testing.assert_array_equal(batch["z"].numpy(), rows * 2)
    return [batch["y"].tolist() for batch in taken]


@pytest.mark.parametrize("window_bytes", [1, 3000, 40_000, 1 << 20])
@pytest.mark.parametrize("size", [2, 100])
def test_an_epoch_has_no_row_twice_and_the_next_has_another_order(sources, size, window_bytes):
    batches = eg.io.Batches(sources, size, window_bytes=window_bytes)
    assert batches.per_epoch == ROWS // size
    first, second = (np.array(rows_of(batches, batches.per_epoch)) for _ in range(2))
    assert len(np.unique(first)) == len(np.unique(second)) == first.size == ROWS // size * size
    assert set(first.flat) != set(second.flat)
    assert (np.diff(first.ravel()) != 1).mean() > 0.5


@pytest.mark.parametrize("window_bytes", [20_000, 1 << 20])
def test_a_run_resumes_at_the_same_batch_on_any_device(ctx, sources, tmp_path, window_bytes):
    def opened(device, seed=3):
        return eg.io.Batches(sources, 51, seed=seed, device=device, window_bytes=window_bytes)

    expected = rows_of(opened(None), 45)
    assert rows_of(opened(None, seed=4), 45) != expected
    for done, device in enumerate([T0, eg.Mesh([T0, T1]), eg.Mesh([T0, T1], pieces=2)]):
        batches = opened(device)
        if done:
            eg.checkpoint.restore(tmp_path / "input", batches.state)
        assert rows_of(batches, 15) == expected[15 * done : 15 * done + 15]
        eg.checkpoint.save(tmp_path / "input", batches.state)


def test_a_batch_is_split_by_rows_and_may_be_written_to(ctx, sources):
    batches = eg.io.Batches(sources, 9, device=eg.Mesh([T0, T1]))
    batch = next(batches)
    assert {each.sharding.bounds for each in batch.values()} == {(0, 5, 9)}
    batch["x"][:] = 0
    batches.state["position"].assign(0)
    assert len(rows_of(batches, 1)) == 1


def test_a_file_that_changes_is_an_error(sources):
    batches = eg.io.Batches(sources, 10, window_bytes=3000)
    np.save(sources["x"], X[:500])
    with pytest.raises(AbortedError, match=r"x\.npy has changed"):
        next(batches)


def test_bad_sources_are_named(sources, tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"same number of rows.*'w': \(5,\)"):
        eg.io.Batches({**sources, "w": np.ones(5)}, 2)
    with pytest.raises(InvalidArgumentError, match="from 1 to the 1003 rows"):
        eg.io.Batches(sources, 2000)
    with pytest.raises(InvalidArgumentError, match="must be a dict"):
        eg.io.Batches(sources["x"], 2)
    with pytest.raises(NotFoundError, match=r"none\.npy"):
        eg.io.Batches({"x": tmp_path / "none.npy"}, 2)
    batches = eg.io.Batches(sources, 2)
    with pytest.raises(FailedPreconditionError, match="pass it in"):
        eg.function(lambda: next(batches))()
