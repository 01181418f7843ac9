"""The pools on the simulated device."""

import ctypes
import dataclasses
import json
import mmap
import pickle
import random
from pathlib import Path

import numpy
import pytest
from support import GIB, MIB, add_in_place_of_others, clean_pool, holds_only, simulator
from support.suites.device import *  # noqa: F403
from support.suites.pool import *  # noqa: F403

import vrampool
from benchmarks.sections import scale
from vrampool import _core


def test_there_is_one_pool_per_kind_and_device():
    assert vrampool.pool() is vrampool.pool("device", 0)
    assert vrampool.pool(device=1) is not vrampool.pool()
    assert vrampool.pool("pinned", 1) is vrampool.pool("pinned", 0)


def test_the_figures_are_read_only(pool):
    with pytest.raises(AttributeError):
        pool.reserved = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        pool.stats().in_use = 0
    with pytest.raises(TypeError):
        pool.stats().by_library["python"] = 1


def test_stats_pickle_and_go_into_json(pool):
    with pool.allocate(MIB):
        stats = vrampool.stats()
    assert pickle.loads(pickle.dumps(stats)) == stats
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["by_library"]["python"] == MIB


def test_device_memory_follows_the_pool(pool):
    with pool.allocate(GIB):
        assert vrampool.device_memory() == (79 * GIB, 80 * GIB)


def test_a_block_of_another_device_is_credited_to_it(pool):
    other = vrampool.pool(device=1)
    buffer = other.allocate(MIB, stream=0)
    assert (pool.in_use, other.in_use) == (0, MIB)
    buffer.free(stream=0)
    assert (other.in_use, _core.current_device()) == (0, 0)
    assert vrampool.free_unused().reserved == other.reserved == 0


def test_devices_in_one_process_reach_each_others_blocks(pool):
    here, there = pool.allocate(MIB), vrampool.pool(device=1).allocate(MIB)
    there.write(b"\3" * MIB)
    _core.copy_and_wait(0, here.ptr, there.ptr, MIB, 0)
    assert holds_only(here, 3)


def test_a_limit_below_the_reserved_floor_is_refused(pool):
    pool.reserve("64MiB")
    with pytest.raises(vrampool.Error, match="free_unused"):
        pool.limit = "32MiB"
    assert (pool.limit, pool.reserved) == (None, 64 * MIB)


def test_a_limit_that_live_blocks_keep_out_of_reach_is_refused(pool):
    survivors = [pool.allocate(2 * MIB) for _ in range(8)][::2]
    with pytest.raises(vrampool.Error, match="stays reserved after trimming"):
        pool.limit = "8MiB"
    assert (pool.limit, pool.in_use) == (None, 2 * MIB * len(survivors))


@pytest.mark.new_process(VRAMPOOL_SIMULATED_MEMORY="1GiB")
def test_a_full_device_is_named_in_the_error():
    pool = vrampool.pool()
    kept = pool.allocate(700 * MIB)
    with pytest.raises(vrampool.OutOfMemoryError, match=r"324\.00 MiB free of 1\.00 GiB; others hold 0 B"):
        pool.allocate(400 * MIB)
    assert pool.stats().peak_reserved == kept.nbytes


@pytest.mark.new_process(VRAMPOOL_MAPPING="slabs")
def test_slabs_go_back_only_when_wholly_free():
    pool = vrampool.pool()
    pool.allocate(64 * MIB).free()
    survivor = pool.allocate(2 * MIB)
    survivor.write(b"\1" * survivor.nbytes)
    pool.allocate(100 * MIB).free()
    assert pool.free_unused().reserved == 64 * MIB
    assert holds_only(survivor, 1)
    survivor.free()
    assert pool.free_unused().reserved == simulator.report().mapped_bytes == 0


@pytest.mark.new_process(VRAMPOOL_MAPPING="slabs", VRAMPOOL_SIMULATED_MEMORY="1025MiB")
def test_a_failed_request_leaves_reserved_slabs_in_place():
    pool = vrampool.pool()
    pool.reserve("512MiB")
    with pytest.raises(vrampool.OutOfMemoryError):
        pool.allocate("1025MiB")
    assert pool.reserved == 512 * MIB


@pytest.mark.parametrize("limit_first", [False, True])
def test_a_limit_that_is_not_whole_pages_can_be_reserved(pool, limit_first):
    steps = [lambda: pool.reserve("1GB"), lambda: setattr(pool, "limit", "1GB")]
    for step in reversed(steps) if limit_first else steps:
        step()
    assert (pool.limit, pool.reserved) == (10**9, 952 * MIB)


def test_a_small_limit_is_reserved_in_full_or_refused(pool):
    with clean_pool("pinned") as pinned:
        pool.limit = pinned.limit = "2MiB"
        pinned.reserve("2MiB")
        assert pinned.reserved == 2 * MIB
    with pytest.raises(vrampool.OutOfMemoryError, match="in steps of"):
        pool.reserve("1MiB")


def test_running_out_explains_whole_pages_and_pieces(pool):
    pool.limit = "2MiB"
    with pytest.raises(vrampool.OutOfMemoryError, match=r"grows in steps of 4\.00 MiB"):
        pool.allocate(1)
    pool.limit = "16MiB"
    blocks = [pool.allocate(2 * MIB) for _ in range(8)]
    del blocks[::2]
    with pytest.raises(vrampool.OutOfMemoryError, match="in pieces between live blocks"):
        pool.allocate(3 * MIB)
    blocks.clear()


def take_system_mappings(count):
    """Linux keeps neighbouring pages apart if their protections differ."""
    pages = mmap.mmap(-1, count * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    start, protect = numpy.frombuffer(pages, "uint8").ctypes.data, ctypes.CDLL(None).mprotect
    for number in range(0, count, 2):
        assert protect(ctypes.c_void_p(start + number * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    return pages


@pytest.mark.new_process
@pytest.mark.parametrize("limit", ["2GiB", None])
def test_cached_aliases_give_way_when_mappings_run_out(limit):
    pool, draws, live = vrampool.pool(), random.Random(0), []
    pool.limit = limit
    with take_system_mappings(56000 - len(Path("/proc/self/maps").read_text().splitlines())):
        most_mapped = 0
        for size in (size for _ in range(500) for size in [draws.randint(MIB, 64 * MIB)] * 3):
            add_in_place_of_others(pool, live, size, 1600 * MIB, draws)
            most_mapped = max(most_mapped, simulator.report().mapped_bytes)
    assert 2 * pool.reserved < most_mapped < 7 * pool.reserved
    assert pool.reserved <= 2200 * MIB


@pytest.mark.parametrize("spread", ["uniform", "log-uniform"])
def test_sizes_that_never_repeat_keep_mappings_and_addresses_bounded(pool, spread):
    result = scale.make_requests(spread, GIB, GIB, 4000)
    assert result["failed"] == 0
    assert 4 * GIB < result["mapped"] <= scale.MAPPINGS_TARGET * GIB
    assert result["addresses"] <= scale.ADDRESSES_TARGET * GIB


@pytest.mark.parametrize("as_out_of_memory", [False, True])
def test_a_driver_that_refuses_once_costs_nothing(pool, as_out_of_memory):
    def ask_for_a_stitched_block():
        with pool.allocate(28 * MIB) as block:
            block.write(b"\2" * block.nbytes)
            assert holds_only(block, 2)

    for skipped in range(1000):
        survivors = [pool.allocate(4 * MIB) for _ in range(9)][::2]
        for survivor in survivors:
            survivor.write(b"kept")
        failures = simulator.report().failures
        simulator.fail_calls(skipped, 1, as_out_of_memory)
        try:
            ask_for_a_stitched_block()
            pool.free_unused()
        except vrampool.Error:
            ask_for_a_stitched_block()
        simulator.fail_calls(0, 0, False)
        assert all(survivor.read(4) == b"kept" for survivor in survivors)
        del survivors, survivor
        assert pool.free_unused().reserved == 0
        assert vrampool.device_memory()[0] == 80 * GIB
        if simulator.report().failures == failures:
            break
    assert 20 < skipped < 999
