"""Tiny results that a program keeps reading are asked for early. Only the waiting may change."""

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors
from support import PLUGINS, T0, T1


def sent_home(ctx, task):
    stats = ctx.stats()[task]
    return stats["bytes_sent"] - stats["peer_bytes_sent"]


def task_of(device):
    return device.rpartition("/")[0]


def test_results_of_several_workers_are_right_in_every_round(any_ctx):
    for step in range(8):
        totals = eg.collectives.all_reduce([eg.full(2, step + rank, device=each) for rank, each in enumerate((T0, T1))])
        scaled = [total[0] * (rank + 1) for rank, total in enumerate(totals)]
        assert [each.item() for each in scaled] == [2 * step + 1, 4 * step + 2]


def as_tensor(path, device):
    return eg.asarray(np.frombuffer(bytes(path), np.uint8), device=device)


def read_second(ctx, make):
    """Yields results on T1 that are read after one on T0, so that the later ones have been asked for already."""
    first_device, second_device = ctx.devices[1:3]
    for step in range(4):
        first, second = eg.full((), step, device=first_device), make(step, second_device)
        first.item()
        yield step, second


def numbered(step, device):
    return eg.full((), step, device=device)


def test_a_read_waits_for_earlier_writes_to_a_shared_variable(ctx, cluster):
    slowly = ctx.upload_module(PLUGINS).slowly
    total = eg.Variable(0, shared_name="prefetch-total", device=T1)
    with eg.connect(cluster) as other:
        theirs = eg.Variable.open("prefetch-total", device=other.devices[2])
        for step, loss in read_second(ctx, numbered):
            total.assign(slowly(loss + 1))
            assert loss.item() == step
            assert theirs.numpy() == step + 1
    total.destroy()


@pytest.mark.parametrize("wrap", [lambda call: call, eg.function], ids=["eager", "traced"])
def test_a_read_waits_for_earlier_stateful_ops_of_the_user(ctx, tmp_path, wrap):
    plugins = ctx.upload_module(PLUGINS)
    touch = wrap(lambda path: plugins.touch(plugins.slowly(path)))
    for step, loss in read_second(ctx, numbered):
        touch(as_tensor(tmp_path / str(step), T1))
        assert loss.item() == step
        assert (tmp_path / str(step)).exists()


def test_a_read_in_the_middle_of_a_send_is_refused_as_it_is_in_a_signal_handler(ctx):
    link = ctx.devices[2]._backend.link
    for step, loss in read_second(ctx, numbered):
        if step == 3:
            with link._sending, pytest.raises(errors.FailedPreconditionError, match="signal handler"):
                loss.item()
        assert loss.item() == step


@pytest.mark.parametrize(("size", "reads"), [(1, 0), (1, 4), (1000, 4)])
def test_at_most_one_tiny_result_comes_home_unread(ctx, size, reads):
    before = sent_home(ctx, task_of(T1))
    for step in range(12):
        first, second = (eg.full(size, step, dtype=eg.int64, device=each) for each in (T0, T1))
        first.numpy()
        if step < reads:
            assert second.numpy()[0] == step
    unread = 1 if reads and size == 1 else 0
    assert sent_home(ctx, task_of(T1)) - before == 8 * size * (reads + unread)


def test_a_result_that_failed_raises_when_it_is_read_and_not_before(ctx):
    rows = [eg.arange(3, device=each) for each in (T0, T1)]
    for index in (0, 1, 2, 7, 1):
        first, second = (
            eg.take(row, eg.asarray([at], device=row.device)) for row, at in zip(rows, (0, index), strict=True)
        )
        assert first.item() == 0
        if index == 7:
            with pytest.raises(errors.InvalidArgumentError, match="7"):
                second.item()
        else:
            assert second.item() == index


def test_a_result_that_had_arrived_outlasts_a_cancel_and_can_be_read_twice(ctx):
    for step in range(4):
        first, second = (eg.full((), step, device=each) for each in (T0, T1))
        first.item()
        ctx.sync()
        ctx.cancel()
        np.testing.assert_array_equal([second.item(), second.item()], step)
