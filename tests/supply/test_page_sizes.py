"""Pages of several sizes: large ones where they save driver calls, and none that a small block pins."""

import random

import pytest
from support import GIB, KIB, MIB, PAGE, Stream, add_in_place_of_others, holds_only, simulator
from support.suites.page import *  # noqa: F403
from support.suites.page import calls_for

import vrampool
from benchmarks.sections.changing_sizes import share_usable


@pytest.mark.parametrize(("size", "least_page"), [(GIB, 15 * MIB), (40 * GIB, 48 * MIB)])
def test_a_large_block_takes_and_gives_back_large_pages(pool, size, least_page):
    with calls_for(pool) as calls:
        with pool.allocate(size):
            assert pool.reserved == size
        assert pool.free_unused().reserved == 0
    assert calls.count < 3 * size // least_page


def test_weights_that_are_made_one_after_another_take_large_pages(pool):
    with calls_for(pool) as calls:
        weights = [pool.allocate(size * MIB, stream=0) for size in ([32] * 4 + [86] * 3) * 32]
    assert pool.reserved - pool.in_use <= PAGE
    pages = (calls.count - len(weights)) // 2
    assert pool.reserved / pages > 15 * MIB


@pytest.mark.parametrize("size", [16 * MIB, 50 * MIB])
def test_a_program_that_keeps_giving_back_gets_large_pages_until_it_stops(pool, size):
    def step():
        with calls_for(pool) as calls:
            blocks = [pool.allocate(size, stream=0) for _ in range(3 * GIB // size)]
            blocks.append(pool.allocate(2 * MIB, stream=0))
            assert pool.reserved < 1.02 * pool.in_use
            del blocks[:-1]
            assert pool.free_unused().reserved == PAGE
        return calls.count

    first, *_, habitual = (step() for _ in range(5))
    assert habitual < 4 * 3 * GIB // (24 * MIB) < first
    for long_work in [GIB, GIB - PAGE] * 100:
        pool.allocate(long_work, stream=0).free()
    pool.free_unused()
    assert step() == first


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("large", [GIB, 8 * GIB])
def test_survivors_between_large_blocks_pin_only_their_own_pages(pool, large, limited):
    pool.allocate(large, stream=0).free()
    pool.limit = large + 16 * MIB if limited else None
    survivors = []
    for number, size in enumerate([1, 2 * MIB, KIB, MIB + 1, 6 * MIB]):
        with pool.allocate(large - number * 9 * MIB, stream=0):
            survivors.append(pool.allocate(size, stream=0))
    assert pool.free_unused().reserved <= 4 * PAGE


def test_medium_blocks_fill_the_scraps_between_large_ones(pool):
    def medium_blocks():
        return [pool.allocate(10 * MIB, stream=0) for _ in range(32)]

    medium_blocks()
    pool.allocate(4 * GIB, stream=0).free()
    pairs = [[pool.allocate(size * MIB, stream=0) for size in (88, 28)] for _ in range(32)]
    scraps = set()
    for pair in pairs:
        pair.pop().free()
        pair.append(pool.allocate(18 * MIB, stream=0))
        scraps.add(pair[-1].ptr + 18 * MIB)
    assert len(scraps & {block.ptr for block in medium_blocks()}) >= 31


@pytest.mark.parametrize("had_as_many", [False, True])
def test_medium_blocks_that_pile_up_pin_few_large_pages(pool, had_as_many):
    draws, live, kept = random.Random(0), [], []
    [pool.allocate(4 * MIB, stream=0) for _ in range(200 * had_as_many)]
    pool.allocate(16 * GIB, stream=0).free()
    for number in range(6000):
        size = draws.randint(32, 200) * MIB
        add_in_place_of_others(pool, live, size, 14 * GIB, draws)
        if number % 30 == 0:
            kept.append(pool.allocate(4 * MIB, stream=0))
    live.clear()
    assert pool.free_unused().unused <= (48 * 64 * MIB if had_as_many else 0)


def test_a_trim_ends_the_borrowing_that_an_earlier_peak_allowed(pool):
    with pool.allocate(4 * GIB, stream=0):
        [pool.allocate(8 * MIB, stream=0) for _ in range(384)]
        pool.free_unused()
        pool.allocate(8 * GIB, stream=0).free()
        survivors = [pool.allocate(8 * MIB, stream=0) for _ in range(384)][::16]
        assert pool.free_unused().reserved == 4 * GIB + 8 * MIB * len(survivors)


def test_a_program_that_keeps_giving_back_can_fill_the_card(pool):
    for _ in range(4):
        [pool.allocate(GIB, stream=0) for _ in range(8)]
        pool.free_unused()
    with vrampool.region("other"):
        other = pool.allocate(79 * GIB + 24 * MIB, stream=0)
    with other, pool.allocate(980 * MIB, stream=0):
        assert pool.in_use == 80 * GIB - 20 * MIB


@pytest.mark.parametrize("earlier", [0, GIB, 16 * GIB])
@pytest.mark.parametrize(
    ("size", "share"), [(2 * MIB, 0.8), (6 * MIB, 0.925), (12 * MIB, 0.98), (16 * MIB, 0.66)]
)
def test_scattered_survivors_leave_most_of_a_limit_usable(pool, size, share, earlier):
    assert share_usable(size, earlier) >= share


def test_survivors_pin_no_more_in_a_program_that_keeps_giving_back(pool):
    for _ in range(5):
        blocks = [pool.allocate(2 * MIB, stream=0) for _ in range(1000)]
        blocks.clear()
        pool.free_unused()
    survivors = [pool.allocate(2 * MIB, stream=0) for _ in range(1000)][::16]
    assert pool.free_unused().reserved == PAGE * len(survivors)


def test_under_a_small_limit_every_other_block_frees_half_of_it(pool):
    pool.limit = GIB
    pool.allocate(GIB, stream=0).free()
    survivors = [pool.allocate(12 * MIB, stream=0) for _ in range(84)][::2]
    with pool.allocate(GIB - sum(block.nbytes for block in survivors), stream=0):
        assert pool.in_use == GIB


def test_pages_that_work_may_touch_are_neither_remade_nor_waited_for(pool):
    busy = Stream(held=True)
    with pool.allocate(GIB, busy) as large:
        pool.limit = GIB
        simulator.fill(large.ptr + GIB - MIB, MIB, 1, busy.ptr)
    before = simulator.report()
    with calls_for(pool) as calls:
        blocks = [pool.allocate(size, busy) for size in [KIB, 2 * MIB, 6 * MIB] * 100]
    after = simulator.report()
    assert (calls.count, after.host_waits, after.stream_waits) == (0, before.host_waits, before.stream_waits)
    busy.fill(blocks[-1], 2)
    busy.resume()
    assert holds_only(blocks[-1], 2)


def test_a_tiny_block_gets_a_page_of_its_own_beside_unfinished_work(pool):
    busy = Stream(held=True)
    with pool.allocate(GIB, busy) as large:
        simulator.fill(large.ptr, 1, 1, busy.ptr)
    survivors = [pool.allocate(MIB, busy) for _ in range(400)][:1]
    busy.resume()
    assert pool.free_unused().reserved == PAGE * len(survivors)


def test_a_few_medium_survivors_get_pages_of_their_own_beside_unfinished_work(pool):
    busy = Stream(held=True)
    with pool.allocate(8 * GIB, busy) as large:
        simulator.fill(large.ptr, 1, 1, busy.ptr)
    survivors = [pool.allocate(2 * MIB, busy) for _ in range(30)][::2]
    busy.resume()
    assert pool.free_unused().reserved == PAGE * len(survivors)


def test_large_pages_that_reserve_keeps_serve_any_size_with_no_driver_call(pool):
    pool.allocate(8 * GIB, stream=0).free()
    pool.reserve(8 * GIB)
    with calls_for(pool) as calls:
        blocks = [pool.allocate(size, stream=0) for size in [KIB, MIB, 2 * MIB, 40 * MIB] * 100]
    assert calls.count == 0
    blocks.clear()


def test_a_floor_and_a_limit_are_met_exactly_on_large_pages(pool):
    pool.allocate(8 * GIB).free()
    pool.reserve(GIB + PAGE)
    pool.limit = GIB + PAGE
    assert pool.reserved == GIB + PAGE
    with pool.allocate(GIB + PAGE) as block:
        block.write(b"end", block.nbytes - 3)


@pytest.mark.new_process(VRAMPOOL_SIMULATED_MEMORY="6GiB")
def test_every_size_can_fill_a_card_that_another_size_has_filled():
    pool = vrampool.pool()
    for size in (6 * GIB, 2 * MIB, GIB, MIB, 6 * GIB, 24 * MIB):
        blocks = [pool.allocate(size, stream=0) for _ in range(6 * GIB // size)]
        assert pool.in_use == 6 * GIB
        blocks.clear()
