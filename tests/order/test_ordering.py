"""Who may reuse a freed block, and when. The `pool` fixture also fails on any unordered access."""

import gc
import random
import threading
import weakref

import pytest
from support import KIB, MIB, Stream, holds_only, simulator

import vrampool

SIZES = [4 * KIB, 8 * MIB]


def waits():
    report = simulator.report()
    assert report.violations == []
    return report.stream_waits, report.host_waits


@pytest.mark.parametrize("size", SIZES)
def test_the_same_stream_reuses_a_block_at_once(pool, size):
    stream, before = Stream(held=True), waits()
    first = pool.allocate(size, stream)
    address = first.ptr
    stream.fill(first, 1)
    first.free()
    assert (pool.allocate(size, stream).ptr, waits()) == (address, before)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("how", ["record_stream", "free on it"])
def test_a_recorded_stream_reads_the_old_bytes(pool, size, how):
    own, reader = Stream(), Stream(held=True)
    block, result = pool.allocate(size, own), pool.allocate(size)
    own.fill(block, 1)
    reader.copy(result, block)
    if how == "record_stream":
        vrampool.record_stream(block, reader)
    block.free(reader if how == "free on it" else None)
    own.fill(successor := pool.allocate(size, own), 2)
    reader.resume()
    assert holds_only(result, 1)
    assert holds_only(successor, 2)


@pytest.mark.parametrize("size", SIZES)
def test_an_unrecorded_reader_is_safe_from_other_streams_and_from_trimming(pool, size):
    own, reader, third = Stream(), Stream(held=True), Stream()
    block, result = pool.allocate(size, own), pool.allocate(size)
    own.fill(block, 1)
    reader.copy(result, block)
    block.free()
    third.fill(successor := pool.allocate(size, third), 2)
    assert pool.stats().pending >= size
    assert pool.free_unused().pending == 0
    assert holds_only(result, 1)
    assert holds_only(successor, 2)


def test_a_recycled_handle_is_another_stream(pool):
    dying = Stream(held=True)
    block = pool.allocate(8 * MIB, dying.ptr)
    address = block.ptr
    dying.fill(block, 1)
    block.free()
    dying.destroy()
    heir = Stream()
    assert heir.ptr == dying.ptr
    heir.fill(successor := pool.allocate(8 * MIB, heir), 2)
    assert successor.ptr != address
    simulator.finish_all()
    assert holds_only(successor, 2)


def test_a_block_outlives_its_stream_and_is_dropped_on_another_thread(pool):
    stream = Stream()
    blocks = [pool.allocate(8 * MIB, stream.ptr)]
    stream.fill(blocks[0], 1)
    stream.destroy()
    assert holds_only(blocks[0], 1)
    thread = threading.Thread(target=blocks.clear)
    thread.start()
    thread.join()
    assert pool.free_unused().reserved == 0


def test_a_buffer_keeps_its_stream_alive_until_it_is_freed(pool):
    stream = Stream()
    buffer, alive = pool.allocate(KIB, stream), weakref.ref(stream)
    del stream
    assert alive() is not None
    buffer.free()
    assert alive() is None


def test_the_per_thread_stream_differs_between_threads(pool):
    simulator.hold(2, True)
    block = pool.allocate(8 * MIB, stream=2)
    address, theirs = block.ptr, []
    simulator.fill(address, block.nbytes, 1, 2)
    block.free()
    thread = threading.Thread(target=lambda: theirs.append(pool.allocate(8 * MIB, stream=2).ptr))
    thread.start()
    thread.join()
    simulator.hold(2, False)
    assert theirs != [address]


def test_under_a_limit_the_stream_waits_and_the_host_does_not(pool):
    pool.limit = "256MiB"
    maker, slow = Stream(), Stream(held=True)
    results = pool.allocate(50 * 512)
    stream_waits, host_waits = waits()
    for number in range(50):
        block = pool.allocate(64 * MIB, maker)
        simulator.fill(block.ptr, 512, number, maker.ptr)
        vrampool._core.order_streams(0, maker.ptr, slow.ptr)
        vrampool._core.copy(0, results.ptr + 512 * number, block.ptr, 512, slow.ptr)
        vrampool.record_stream(block, slow)
        block.free()
    assert waits()[0] > stream_waits
    assert waits()[1] == host_waits
    assert results.read()[::512] == bytes(range(50))


def test_with_room_to_grow_nobody_waits(pool):
    busy, other = Stream(held=True), Stream()
    before = waits()
    with pool.allocate(8 * MIB, busy) as block:
        busy.fill(block, 1)
    with pool.allocate(8 * MIB, other):
        assert (pool.reserved, waits()) == (16 * MIB, before)


def test_a_caller_with_no_stream_gets_finished_memory_and_does_not_grow_the_pool(pool):
    busy = Stream(held=True)
    with pool.allocate(8 * MIB) as block:
        busy.fill(block, 1)
    successor = pool.allocate(8 * MIB)
    Stream().fill(successor, 2)
    busy.resume()
    assert holds_only(successor, 2)
    assert pool.reserved == 8 * MIB


def test_thousands_of_passing_streams_share_a_little_memory(pool):
    for _ in range(3000):
        stream = Stream()
        pool.allocate(KIB, stream.ptr).free()
        stream.destroy()
    assert pool.reserved <= 8 * MIB


def test_the_simulated_device_reports_an_unordered_access(pool):
    block = pool.allocate(KIB)
    Stream(held=True).fill(block, 1)
    Stream().fill(block, 2)
    assert simulator.report().violations == ["two streams use the same bytes in no order"]


def test_an_alias_is_not_evicted_under_queued_work(pool):
    stream, sizes, live = Stream(held=True), random.Random(0), []
    pool.limit = "1GiB"
    for _ in range(600):
        size = sizes.randint(2, 30) * 4 * MIB
        while pool.in_use + size > pool.limit:
            live.pop(sizes.randrange(len(live)))
        live.append(pool.allocate(size, stream))
        simulator.fill(live[-1].ptr, 1, 7, stream.ptr)
    report = simulator.report()
    assert report.violations == []
    assert report.mapped_bytes > 10 * pool.reserved  # so the cache of aliases was overfull


def test_a_buffer_and_its_stream_may_refer_to_each_other_and_die_in_any_order(any_pool):
    class Owning(Stream):
        __del__ = Stream.destroy

    stream = Owning()
    stream.buffer = any_pool.allocate(MIB, stream)
    del stream
    gc.collect()
    assert any_pool.free_unused().reserved == 0
