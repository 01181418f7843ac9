"""Sleep, regions and overflow, as they must work on the simulated device and on a real one."""

import random
import warnings

import pytest

import vrampool
from support import MIB
from support.children import held


def filled(pool, size, seed=0):
    buffer = pool.allocate(size)
    buffer.write(pattern(buffer.nbytes, seed))
    return buffer


def pattern(size, seed):
    """Its period is no multiple of a page, so bytes that come back to the wrong page show."""
    period = random.Random(seed).randbytes(100_003)
    return (period * (size // len(period) + 1))[:size]


def is_intact(buffer, seed=0):
    return buffer.read() == pattern(buffer.nbytes, seed)


def take(size):
    """For a child."""
    held["taken"] = vrampool.pool().allocate(size)


@pytest.fixture
def pool(pool):
    yield pool
    vrampool.wake()
    vrampool.free_unused()
    pool.overflow = None


def test_a_sleep_empties_the_card_and_a_wake_restores_every_byte(pool):
    buffers = [filled(pool, size, size) for size in (1, 4000, 3 * MIB, 70 * MIB + 512)]
    addresses, in_use = [buffer.ptr for buffer in buffers], pool.in_use
    asleep = vrampool.sleep()
    assert (asleep.reserved, asleep.in_use, asleep.asleep) == (0, 0, in_use)
    assert vrampool.stats("pinned").by_library["sleep"] >= in_use
    assert "asleep" in repr(asleep)
    awake = vrampool.wake()
    assert (awake.in_use, awake.asleep) == (in_use, 0)
    assert [buffer.ptr for buffer in buffers] == addresses
    assert all(is_intact(buffer, buffer.nbytes) for buffer in buffers)
    assert vrampool.pool("pinned").free_unused().reserved == 0


def test_sleeping_twice_freeing_and_waking_twice_leaves_no_backup(pool):
    buffer = filled(pool, 64 * MIB)
    calls = vrampool.sleep().driver_calls
    assert vrampool.sleep().driver_calls == calls
    buffer.free()
    assert (vrampool.stats().asleep, vrampool.stats("pinned").in_use) == (0, 0)
    assert vrampool.wake().reserved == vrampool.wake().reserved == 0


def test_a_copy_or_an_allocation_wakes_the_process_and_a_look_does_not(pool):
    buffer, dropped = filled(pool, 8 * MIB), filled(pool, 8 * MIB)
    vrampool.sleep()
    dropped.free()
    vrampool.free_unused(), vrampool.device_memory(), repr(pool)
    assert vrampool.stats().asleep == 8 * MIB
    assert is_intact(buffer)
    assert vrampool.sleep().asleep == 8 * MIB
    with pool.allocate(1):
        assert vrampool.stats().asleep == 0


def test_a_region_sleeps_alone_and_stays_asleep_while_others_work(pool):
    with vrampool.region("weights"):
        weights = filled(pool, 16 * MIB, 1)
        with vrampool.region("cache"):
            cache = filled(pool, 1024, 2)
    other = filled(pool, 1024, 3)
    assert vrampool.stats().by_region.items() >= {"weights": 16 * MIB, "cache": 1024}.items()

    stats = vrampool.sleep("weights")
    assert (stats.asleep, stats.in_use, stats.by_region["weights"]) == (16 * MIB, 2048, 0)
    assert is_intact(cache, 2)
    assert stats.asleep_by_region == {"weights": 16 * MIB}
    assert "0 B  in use in this region, and 16.00 MiB asleep" in repr(stats)

    vrampool.sleep()
    assert is_intact(other, 3)
    assert vrampool.stats().asleep == 16 * MIB
    vrampool.wake("weights")
    assert is_intact(weights, 1)


def test_a_regions_blocks_come_back_one_by_one_as_they_are_used(pool):
    with vrampool.region("weights"):
        first, second = filled(pool, 16 * MIB, 1), filled(pool, 16 * MIB, 2)
    before = vrampool.sleep("weights")
    assert is_intact(first, 1)
    stats = vrampool.stats()
    assert (stats.reserved, stats.asleep, stats.paged_in - before.paged_in) == (16 * MIB,) * 3
    with vrampool.region("weights"), filled(pool, 1024, 3) as added:
        assert is_intact(added, 3)
        assert vrampool.stats().asleep == 16 * MIB
    assert is_intact(second, 2)


def test_a_block_with_no_room_to_come_back_is_used_where_it_lies(pool):
    pool.limit = 64 * MIB
    with vrampool.region("weights"):
        weights = filled(pool, 48 * MIB, 1)
    vrampool.sleep("weights")
    with pool.allocate(48 * MIB):
        assert is_intact(weights, 1)
        weights.write(pattern(48 * MIB, 2))
        assert (vrampool.stats().asleep, vrampool.stats().overflow) == (48 * MIB, 0)
    assert is_intact(weights, 2)
    assert vrampool.stats().asleep == 0


def test_what_mere_use_woke_makes_way_again(pool):
    pool.limit = 64 * MIB
    with vrampool.region("weights"):
        weights = filled(pool, 48 * MIB)
    vrampool.sleep("weights")
    assert is_intact(weights)
    with pool.allocate(48 * MIB):
        assert vrampool.stats().asleep == 48 * MIB
    vrampool.wake("weights")
    with pytest.raises(vrampool.OutOfMemoryError):
        pool.allocate(48 * MIB)
    assert is_intact(weights)


def test_regions_that_are_filled_side_by_side_sleep_alone(pool):
    buffers = {"weights": [], "cache": []}
    for index in range(16):
        for name, own in buffers.items():
            with vrampool.region(name):
                own.append(filled(pool, 3 * MIB, index))
    assert vrampool.sleep("weights").reserved == 48 * MIB
    assert all(is_intact(buffer, index) for own in buffers.values() for index, buffer in enumerate(own))


def test_a_discarded_block_comes_back_as_zeros_even_with_no_room(pool):
    pool.limit = 64 * MIB
    with vrampool.region("cache"):
        first, second = filled(pool, 30 * MIB), filled(pool, 30 * MIB)
    assert vrampool.sleep("cache", discard="cache").reserved == 0
    assert (first.read(), vrampool.stats().asleep) == (bytes(30 * MIB), 30 * MIB)
    with pool.allocate(32 * MIB):
        assert second.read() == bytes(30 * MIB)
        assert vrampool.stats().overflow > 0


def test_a_discarded_region_has_no_backup_and_wakes_as_zeros(pool):
    with vrampool.region("cache"):
        cache = filled(pool, 32 * MIB)
    kept = filled(pool, 4 * MIB)
    assert vrampool.sleep(discard=["cache"]).reserved == 0
    assert vrampool.stats("pinned").in_use == 4 * MIB
    vrampool.wake()
    assert cache.read() == bytes(32 * MIB)
    assert is_intact(kept)


def test_a_stitched_block_sleeps_and_wakes(pool):
    pool.limit = 64 * MIB
    buffers = [filled(pool, 8 * MIB, index) for index in range(8)]
    for buffer in buffers[::2]:
        buffer.free()
    stitched = filled(pool, 32 * MIB, 9)
    for _ in range(2):
        assert vrampool.sleep().reserved == 0
        assert is_intact(stitched, 9)
        assert all(is_intact(buffers[index], index) for index in range(1, 8, 2))


def test_a_wake_with_no_room_raises_and_a_later_one_restores_the_bytes(pool):
    pool.limit = 100 * MIB
    with vrampool.region("weights"):
        weights = filled(pool, 60 * MIB)
    vrampool.sleep("weights")
    with pool.allocate(60 * MIB):
        with pytest.raises(vrampool.OutOfMemoryError, match="stays asleep"):
            vrampool.wake()
        assert vrampool.stats().asleep == 60 * MIB
    vrampool.wake()
    assert is_intact(weights)


def test_a_backup_beyond_the_pinned_limit_is_refused_before_anything_moves(pool):
    buffer, pinned = filled(pool, 64 * MIB), vrampool.pool("pinned")
    limit, pinned.limit = pinned.limit, 32 * MIB
    try:
        before = vrampool.stats()
        with pytest.raises(vrampool.OutOfMemoryError, match=r"backup of 64\.00 MiB.*VRAMPOOL_PINNED_LIMIT"):
            vrampool.sleep()
        assert vrampool.stats() == before
    finally:
        pinned.limit = limit
    assert is_intact(buffer)


def test_a_full_pool_overflows_and_later_blocks_lie_on_the_card(pool):
    pool.limit = 256 * MIB
    with pytest.raises(vrampool.OutOfMemoryError, match="With overflow"):
        pool.allocate(400 * MIB)
    pool.overflow = "256MiB"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with filled(pool, 400 * MIB) as large:
            stats = vrampool.stats()
            assert (stats.reserved, stats.overflow) == (400 * MIB, 144 * MIB)
            assert is_intact(large)
            vrampool.sleep()
            assert is_intact(large)
            with pytest.raises(vrampool.OutOfMemoryError, match=r"overflow into host memory is at most 256"):
                pool.allocate(200 * MIB)
            with pytest.raises(vrampool.Error, match="live blocks hold"):
                pool.overflow = None
    with filled(pool, 200 * MIB) as small:
        assert pool.free_unused().overflow == 0
        assert is_intact(small)
