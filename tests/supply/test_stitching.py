"""When the pool stitches and when it grows, and how many aliases it keeps."""

import random

import pytest
from support import GIB, KIB, MIB, PAGE, Stream, add_in_place_of_others, simulator
from support.suites.page import calls_for

from benchmarks.sections.changing_sizes import serve


@pytest.mark.parametrize(
    ("live", "largest", "requests", "most_held", "most_calls"),
    [
        (2 * GIB, 128 * MIB, 8000, 1.39, 1300),
        (8 * GIB, 64 * MIB, 50_000, 1.2, 6000),
        (40 * GIB, 2 * GIB, 9000, 1.4, 60_000),
    ],
)
def test_sizes_that_never_repeat_soon_stop_being_stitched(
    pool, live, largest, requests, most_held, most_calls
):
    held, calls = serve(live, largest, requests)
    assert held <= most_held
    assert calls <= most_calls


def test_a_few_large_arrays_of_new_sizes_are_stitched_all_the_same(pool):
    draws, live = random.Random(2), []
    for _ in range(150):
        size = draws.randint(GIB // 2, 6 * GIB)
        add_in_place_of_others(pool, live, size, 20 * GIB, draws)
    assert pool.reserved < 1.015 * 20 * GIB


def test_the_pool_grows_by_degrees(pool):
    draws, live, sizes = random.Random(0), [], []
    for _ in range(8000):
        size = draws.randint(MIB, 64 * MIB)
        add_in_place_of_others(pool, live, size, 4 * GIB, draws)
        sizes.append(pool.reserved)
    # Over a hundred requests, it never grows by a tenth.
    assert max(later / now for now, later in zip(sizes[200:], sizes[300:], strict=False)) < 1.1
    assert sizes[-1] > 1.1 * sizes[200]


@pytest.mark.parametrize("hole", [5 * MIB, 8 * MIB])
@pytest.mark.parametrize("sizes", [[64, 128], range(40, 200, 4)])
def test_a_loop_finds_its_aliases_again_among_many_holes(pool, hole, sizes):
    blocks = [pool.allocate(hole, stream=0) for _ in range(4000)]
    del blocks[::2]
    for _ in range(4):
        with calls_for(pool) as calls:
            blocks += [pool.allocate(size * MIB, stream=0) for size in sizes]
            del blocks[2000:]
    assert calls.count == 0
    assert pool.reserved < 1.05 * 4000 * hole


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_a_job_with_changing_shapes_settles_when_it_is_run_again(pool, seed, streams):
    turns = [Stream() for _ in range(streams)]

    def job():
        draws, kept = random.Random(seed), []
        for number in range(21):
            stream, size = turns[number % streams], draws.randint(40 * MIB, 200 * MIB)
            step = [pool.allocate(each, stream) for each in [KIB, size, size, 4 * size, size, 4 * size, KIB]]
            kept = [*kept[-3:], step[4], step[6]]
            del step

    for _ in range(4):
        with calls_for(pool) as calls:
            job()
    assert calls.count == 0
    stats = pool.stats()
    assert stats.peak_reserved < 1.03 * stats.peak_in_use


def churn(pool, requests):
    """Yields the pages that are mapped, as if all were the smallest, every few requests."""
    draws, live = random.Random(0), []
    for number in range(requests):
        size = draws.randint(MIB, 200 * MIB)
        add_in_place_of_others(pool, live, size, 900 * MIB, draws)
        if number % 10 == 0:
            yield simulator.report().mapped_bytes // PAGE


def churn_beside_endless_stream(pool, requests):
    endless = Stream(held=True)
    with pool.allocate(1, endless) as waited_for:
        endless.fill(waited_for, 0)
        yield from churn(pool, requests)


def test_at_its_limit_the_pool_keeps_only_so_many_aliases(pool):
    pool.limit = GIB
    assert 16_000 < max(churn(pool, 6000)) < 18_000


def test_beside_an_endless_stream_the_pool_grows_rather_than_keep_more_aliases(pool):
    waits = simulator.report().host_waits
    assert max(churn_beside_endless_stream(pool, 20_000)) < 10_000
    assert pool.reserved < 2 * GIB
    assert simulator.report().host_waits == waits


def test_at_its_limit_the_pool_waits_only_once_aliases_have_piled_up(pool):
    pool.limit = GIB
    waits = simulator.report().host_waits
    most = most_before_a_wait = 0
    for mapped in churn_beside_endless_stream(pool, 9000):
        most = max(most, mapped)
        if simulator.report().host_waits == waits:
            most_before_a_wait = most
    assert simulator.report().host_waits > waits
    assert 40_000 < most_before_a_wait <= most < 42_000
