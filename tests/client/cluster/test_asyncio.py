import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import eagerly as eg
from support import T0, T1, T2, TASKS


async def test_many_large_awaits_at_once_leave_the_loop_free(connect, gate):
    with connect() as context:
        one = gate.closed(context, T1)
        reads = asyncio.gather(*[eg.full(300_000, float(k), device=(T0, T1)[k % 2]) * one for k in range(40)])
        assert (await eg.ones(300_000, device=T2)).sum() == 300_000
        assert not reads.done()
        gate.open()
        for k, array in enumerate(await reads):
            assert array.shape == (300_000,) and (array == k).all()


async def test_a_cancelled_await_leaves_the_tensor_and_other_awaits_alone(connect, gate):
    with connect() as context:
        blocked = gate.closed(context, T1) + eg.zeros(300_000, device=T1)
        other = asyncio.ensure_future(blocked)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(blocked, 0.05)
        gate.open()
        assert (await other).sum() == (await blocked).sum() == 300_000
        del blocked, other
        await asyncio.sleep(0)
        context.sync()
        assert context.stats()[TASKS[1]]["bytes"] < 1000


async def test_cancelling_the_context_ends_an_await(ctx, gate):
    read = asyncio.ensure_future(gate.closed(ctx, T1))
    await asyncio.to_thread(gate.wait_until_reached)
    ctx.cancel()
    with pytest.raises(eg.errors.CancelledError):
        await read
    gate.open()


def test_loops_in_several_threads_await_one_context(ctx, gate):
    blocked, waiting = gate.closed(ctx, T1), threading.Barrier(4, action=gate.open)

    async def read(start):
        reads = asyncio.gather(*[blocked * k for k in range(start, start + 50)])
        await asyncio.to_thread(waiting.wait)
        return [value.item() for value in await reads]

    with ThreadPoolExecutor(4) as pool:
        lists = pool.map(lambda start: asyncio.run(read(start)), range(0, 200, 50))
        assert [value for each in lists for value in each] == list(range(200))


def test_a_tensor_outlives_a_loop_that_closed_while_it_was_awaited(ctx, gate):
    blocked = gate.closed(ctx, T1)

    async def read(timeout):
        return await asyncio.wait_for(blocked, timeout)

    with pytest.raises(TimeoutError):
        asyncio.run(read(0.05))
    gate.open()
    assert asyncio.run(read(30)) == 1
