import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagerly import errors
from eagerly.fs import BlockCache
from support import eventually


class File:
    def __init__(self, size=64):
        self.content = bytes(range(size))
        self.fetches = []

    def __call__(self, offset, size):
        self.fetches.append((offset, size))
        return self.content[offset : offset + size]


def test_a_read_fetches_its_blocks_once():
    cache, file = BlockCache(8, 64, 0), File()
    assert cache.read("f", 6, 4, file) == cache.read("f", 6, 4, file) == bytes([6, 7, 8, 9])
    assert cache.read("f", 40, 0, file) == b""
    assert file.fetches == [(0, 8), (8, 8)]


@pytest.mark.parametrize(("block_size", "capacity"), [(0, 64), (8, 0), (8, 16)])
def test_what_the_cache_cannot_hold_is_fetched_directly(block_size, capacity):
    cache, file = BlockCache(block_size, capacity, 0), File()
    assert cache.read("f", 3, 20, file) == file.content[3:23]
    assert (file.fetches, cache.nbytes) == ([(3, 20)], 0)


def test_the_least_recently_used_block_is_evicted():
    cache, file = BlockCache(8, 16, 0), File()
    for offset in (0, 8, 0, 16, 0, 8):
        cache.read("f", offset, 1, file)
    assert [offset for offset, _ in file.fetches] == [0, 8, 16, 8]


@pytest.mark.parametrize(("staleness", "age", "fetches"), [(2, 2, 2), (2, 3, 4), (0, 1000, 2)])
def test_a_stale_file_loses_all_its_blocks(staleness, age, fetches):
    now = 0
    cache, file = BlockCache(8, 64, staleness, clock=lambda: now), File()
    cache.read("f", 0, 1, file)
    now = 2
    cache.read("f", 8, 1, file)
    now = age
    cache.read("f", 0, 16, file)
    cache.flush()
    assert len(file.fetches) == fetches


def test_stale_blocks_go_in_the_background_and_then_so_does_the_thread():
    now, before = 0, set(threading.enumerate())
    cache = BlockCache(8, 64, 0.01, clock=lambda: now)
    cache.read("f", 0, 16, File())
    assert cache.nbytes == 16
    now = 1
    eventually(lambda: not cache.nbytes and set(threading.enumerate()) <= before)


def test_a_new_version_or_a_drop_forgets_one_file_and_a_flush_all():
    cache, a, b = BlockCache(8, 64, 0), File(), File()

    def fetches_after_reading(version):
        cache.read("a", 0, 1, a, version)
        cache.read("b", 0, 1, b)
        return len(a.fetches), len(b.fetches)

    assert fetches_after_reading(1) == fetches_after_reading(1) == (1, 1)
    assert fetches_after_reading(2) == (2, 1)
    cache.drop("a")
    assert fetches_after_reading(2) == (3, 1)
    cache.flush()
    assert fetches_after_reading(2) == (4, 2)


def test_readers_share_a_fetch_while_other_blocks_load_in_parallel():
    cache, file, both = BlockCache(8, 64, 0), File(), threading.Barrier(2, timeout=20)

    def fetch(offset, size):
        both.wait()
        return file(offset, size)

    offsets = [0, 1, 2, 3, 8]
    with ThreadPoolExecutor(len(offsets)) as pool:
        assert b"".join(pool.map(lambda offset: cache.read("f", offset, 1, fetch), offsets)) == bytes(offsets)
    assert sorted(file.fetches) == [(0, 8), (8, 8)]


def test_a_failed_fetch_is_raised_and_not_kept():
    def broken(offset, size):
        raise errors.UnavailableError("down")

    cache = BlockCache(8, 64, 0)
    with pytest.raises(errors.UnavailableError):
        cache.read("f", 0, 1, broken)
    assert cache.read("f", 0, 1, File()) == b"\0"


def test_a_short_block_ends_the_file():
    cache, file = BlockCache(8, 64, 0), File(12)
    assert cache.read("f", 10, 20, file) == bytes([10, 11])
    for offset in (13, 40):
        with pytest.raises(errors.OutOfRangeError):
            cache.read("f", offset, 1, file)


def test_a_short_block_before_a_later_one_is_an_internal_error():
    cache = BlockCache(8, 64, 0)
    cache.read("f", 16, 1, File())
    with pytest.raises(errors.InternalError):
        cache.read("f", 0, 1, File(3))


@given(st.lists(st.tuples(st.integers(0, 49), st.integers(0, 30))), st.integers(0, 9), st.integers(0, 40))
def test_any_reads_give_the_files_bytes_within_the_capacity(reads, block_size, capacity):
    cache, file = BlockCache(block_size, capacity, 0), File(50)
    for offset, size in reads:
        assert cache.read("f", offset, size, file) == file.content[offset : offset + size]
        assert cache.nbytes <= capacity
