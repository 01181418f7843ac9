"""Blocks follow the work that names them, and all others stay reachable."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, Stream, holds_only, simulator, table_of

import vrampool

pytestmark = [pytest.mark.new_process, pytest.mark.filterwarnings("ignore:vrampool")]
SIZE = 8 * MIB


@pytest.fixture
def pool(pool):
    pool.limit, pool.overflow = 8 * SIZE, 32 * SIZE
    return pool


def zeros(pool, stream, count):
    buffers = []
    for _ in range(count):
        buffers.append(pool.allocate(SIZE, stream))
        stream.fill(buffers[-1], 0)
    return buffers


def bus_bytes_of(work):
    before = simulator.report().bus_bytes
    work()
    return simulator.report().bus_bytes - before


def test_a_new_block_lies_on_the_card_and_an_older_one_makes_way(pool):
    stream = Stream()
    buffers = zeros(pool, stream, 12)
    assert vrampool.stats().overflow == vrampool.stats().paged_out == 4 * SIZE
    assert bus_bytes_of(lambda: stream.add_one(buffers[-1])) == 0


def test_a_block_crosses_the_bus_once_however_often_a_kernel_reads_it(pool):
    stream = Stream()
    weights, *crowd = zeros(pool, stream, 12)
    seconds = simulator.report().seconds
    assert bus_bytes_of(lambda: stream.add_one(weights, passes=100)) == 2 * SIZE  # and another goes out
    assert simulator.report().seconds - seconds == pytest.approx((2 / 50e9 + 102 / 4000e9) * SIZE)
    assert bus_bytes_of(lambda: stream.add_one(weights, passes=100)) == 0
    del crowd[:6]
    for buffer in crowd:
        stream.add_one(buffer)
    assert vrampool.free_unused().overflow == 0
    assert holds_only(weights, 2)


def test_a_loop_moves_little_more_than_does_not_fit(pool):
    stream = Stream()
    buffers = zeros(pool, stream, 12)

    def one_round():
        before = vrampool.stats().paged_in
        for buffer in buffers:
            stream.add_one(buffer, stride=MIB)
        return vrampool.stats().paged_in - before

    assert max([one_round() for _ in range(6)][3:]) <= 5 * SIZE
    assert all(buffer.read(1) == b"\6" for buffer in buffers)


def test_hidden_pointers_reach_blocks_wherever_they_lie(pool):
    stream = Stream()
    buffers = zeros(pool, stream, 12)
    table, moved = table_of(pool, buffers), vrampool.stats().paged_in
    assert bus_bytes_of(lambda: stream.add_one(table=table, size=SIZE)) >= 4 * SIZE
    assert vrampool.stats().paged_in == moved
    assert all(holds_only(buffer, 1) for buffer in buffers)


def test_a_kernel_that_needs_more_than_the_card_runs(pool):
    stream = Stream()
    buffers = zeros(pool, stream, 12)
    stream.add_one(*buffers)
    assert all(holds_only(buffer, 1) for buffer in buffers)


def test_nothing_moves_beside_an_endless_stream_and_nothing_waits_for_it(pool):
    stream, endless = Stream(), Stream(held=True)
    buffers = zeros(pool, stream, 12)
    endless.add_one(kept := buffers.pop())
    before, waits = vrampool.stats(), simulator.report().host_waits
    buffers += zeros(pool, stream, 4)
    for buffer in buffers:
        stream.add_one(buffer)
    assert (vrampool.stats().paged_out, simulator.report().host_waits) == (before.paged_out, waits)
    endless.resume()
    stream.add_one(buffers[0])
    assert vrampool.stats().paged_in > before.paged_in
    assert all(holds_only(buffer, 1) for buffer in [kept, *buffers[1:]])


def test_nothing_moves_in_a_capture_and_a_graph_brings_its_blocks(pool):
    stream = Stream()
    first, *crowd = zeros(pool, stream, 12)
    moved = vrampool.stats().paged_in
    simulator.begin_capture(stream.ptr)
    stream.add_one(first, passes=10)
    with pool.allocate(SIZE, stream) as temporary:
        stream.add_one(temporary, passes=10)
    graph = simulator.end_capture(stream.ptr)
    assert vrampool.stats().paged_in == moved
    simulator.launch_graph(graph, stream.ptr)
    assert bus_bytes_of(lambda: simulator.launch_graph(graph, stream.ptr)) == 0
    assert holds_only(first, 2)
    assert all(holds_only(buffer, 0) for buffer in crowd)
    simulator.destroy_graph(graph)


def test_a_stale_argument_wakes_only_its_own_block(pool):
    stream = Stream()
    with vrampool.region("weights"):
        weights = zeros(pool, stream, 4)
    (other,) = zeros(pool, stream, 1)
    vrampool.sleep("weights")
    stream.add_one(other, stale=weights[:1])
    assert vrampool.stats().asleep == 3 * SIZE


def test_nothing_makes_way_for_a_block_that_could_not_come_anyway(pool):
    stream, pool.overflow = Stream(), 4 * SIZE
    with vrampool.region("weights"):
        weights = pool.allocate(7 * SIZE, stream)
    vrampool.sleep("weights")
    others, moved = zeros(pool, stream, 8), vrampool.stats().paged_out
    stream.add_one(weights, size=1)
    assert (vrampool.stats().paged_out, pool.in_use) == (moved, len(others) * SIZE)


def test_a_wake_does_not_pass_the_overflow(pool):
    pool.overflow = 4 * SIZE
    buffers = zeros(pool, Stream(), 12)
    vrampool.sleep()
    pool.limit = 4 * SIZE
    with pytest.raises(vrampool.OutOfMemoryError):
        vrampool.wake()
    pool.limit = 8 * SIZE
    assert vrampool.wake().overflow == 4 * SIZE
    assert all(holds_only(buffer, 0) for buffer in buffers)


def test_with_host_memory_used_up_too_a_request_fails_and_the_program_goes_on(pool):
    stream, pool.overflow = Stream(), 2 * SIZE
    buffers = zeros(pool, stream, 10)
    with pytest.raises(vrampool.OutOfMemoryError, match=r"limit of 64\.00 MiB.*at most 16\.00 MiB"):
        pool.allocate(SIZE, stream)
    for buffer in buffers:
        stream.add_one(buffer)
    assert all(holds_only(buffer, 1) for buffer in buffers)
    assert vrampool.stats("pinned").outside == {"host pages": 2 * SIZE}


@pytest.mark.new_process(VRAMPOOL_SIMULATED_MEMORY="64MiB")
def test_overflow_may_be_many_times_the_card(pool):
    stream, pool.limit, pool.overflow = Stream(), None, 128 * SIZE
    buffers = [pool.allocate(SIZE, stream) for _ in range(100)]
    for buffer in buffers:
        stream.add_one(buffer, size=1)
    assert vrampool.stats().overflow >= 92 * SIZE


@pytest.mark.new_process(VRAMPOOL_INTERCEPT="0")
def test_with_no_watch_blocks_stay_where_they_are_made(pool):
    stream = Stream()
    buffers = zeros(pool, stream, 12)
    del buffers[:8]
    assert all(holds_only(buffer, 0) for buffer in buffers)
    stats = vrampool.stats()
    assert (stats.overflow, stats.paged_in, stats.paged_out) == (4 * SIZE, 0, 0)


def test_threads_page_and_sleep_side_by_side(pool):
    is_over = threading.Event()

    def work(number):
        stream, rounds = Stream(), 0
        with vrampool.region(f"thread {number}"):
            buffers = zeros(pool, stream, 4)
        started.release()
        while not is_over.is_set():
            for buffer in buffers:
                stream.add_one(buffer, stride=MIB)
            rounds += 1
        return {buffer.read(1)[0] - rounds % 256 for buffer in buffers}

    started = threading.Semaphore(0)
    with ThreadPoolExecutor(4) as threads:
        workers = [threads.submit(work, number) for number in range(4)]
        try:
            assert all(started.acquire(timeout=60) for _ in workers)
            for number in range(12):
                vrampool.sleep(*[f"thread {number % 4}"][: number % 3])
                is_over.wait(0.02)
        finally:
            is_over.set()
        assert [worker.result() for worker in workers] == [{0}] * 4
