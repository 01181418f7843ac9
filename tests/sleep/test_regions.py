"""Regions beside graphs, other threads and each other."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import MIB, Stream, holds_only, simulator

import vrampool

pytestmark = pytest.mark.new_process
SIZE = 8 * MIB


def sharing_pages():
    """Two regions that take their pages from one heap."""
    for number in range(16):
        with vrampool.region(str(number)):
            pass
    return "0", "15"


def capture(pool, stream, region, temporary_size, kept_count=0):
    """The blocks that are kept lie where the temporary one lay, and the graph names only the first."""
    with vrampool.region(region):
        simulator.begin_capture(stream.ptr)
        with pool.allocate(temporary_size, stream) as temporary:
            stream.add_one(temporary)
        kept = [pool.allocate(SIZE, stream) for _ in range(kept_count)]
        return simulator.end_capture(stream.ptr), kept


@pytest.mark.parametrize("frees", [False, True])
def test_a_graph_of_a_discarded_region_runs_beside_a_busy_stream(pool, frees):
    stream, busy, other = Stream(), Stream(held=True), pool.allocate(SIZE)
    graph, kept = capture(pool, stream, "model", 2 * SIZE, 2)
    assert vrampool.sleep("model", discard="model").reserved == SIZE
    if frees:
        kept.clear()
    busy.add_one(other)
    simulator.launch_graph(graph, stream.ptr)
    busy.resume()
    assert simulator.report().violations == []
    simulator.destroy_graph(graph)


def test_a_graph_sleeps_and_wakes_with_its_own_region_alone(pool):
    stream, (large, small) = Stream(), sharing_pages()
    graphs = [capture(pool, stream, region, size)[0] for region, size in ((large, 8 * SIZE), (small, SIZE))]
    assert vrampool.sleep(large).reserved == SIZE
    assert vrampool.sleep(small).reserved == 0
    simulator.launch_graph(graphs[1], stream.ptr)
    assert pool.reserved == SIZE
    vrampool.sleep(small)
    assert vrampool.wake(large).reserved == 8 * SIZE
    for graph in graphs:
        simulator.destroy_graph(graph)


def test_a_full_card_serves_a_small_block_from_a_gap_in_a_page_that_sleeps(pool):
    pool.limit, (first, second) = 8 * SIZE, sharing_pages()
    with vrampool.region(first):
        asleep = [pool.allocate(MIB - 1024, 0) for _ in range(4)]
    vrampool.sleep(first)
    with pool.allocate(8 * SIZE), vrampool.region(second), pool.allocate(512, 0) as small:
        Stream().fill(small, 3)
        assert holds_only(small, 3)
        assert vrampool.stats().asleep == sum(buffer.nbytes for buffer in asleep)


@pytest.mark.parametrize("discarded", [[], ["cache"]])
def test_a_process_wakes_with_what_lay_in_host_memory_before_it_slept(pool, discarded):
    pool.limit, stream = 8 * SIZE, Stream()
    with vrampool.region("cache"):
        cache = pool.allocate(6 * SIZE, stream)
    vrampool.sleep("cache", discard="cache")
    other = pool.allocate(6 * SIZE, stream)
    stream.fill(other, 1), stream.add_one(cache)
    assert vrampool.sleep(discard=discarded).reserved == 0
    assert holds_only(other, 1)
    assert holds_only(cache, 0 if discarded else 1)


def test_a_dead_graphs_blocks_are_discarded_with_no_backup(pool):
    graph, kept = capture(pool, Stream(), "model", SIZE, 2)
    simulator.destroy_graph(graph)
    assert vrampool.sleep("model", discard="model").asleep == len(kept) * SIZE
    assert vrampool.stats("pinned").outside == {}


def test_a_region_of_a_process_that_sleeps_takes_host_pages_for_itself_alone(pool):
    buffers = []
    for name, size in zip(sharing_pages(), (SIZE, 8 * SIZE), strict=True):
        with vrampool.region(name):
            buffers.append(pool.allocate(size))
    vrampool.pool("pinned").limit = 9 * SIZE
    vrampool.sleep(), vrampool.sleep("0")
    assert vrampool.stats("pinned").outside == {"host pages": SIZE}


def test_neither_a_discarded_block_nor_a_variable_passes_the_pinned_limit(pool):
    pool.limit, vrampool.pool("pinned").limit, stream = 8 * SIZE, 4 * MIB, Stream()
    with vrampool.region("cache"):
        cache = pool.allocate(6 * SIZE, stream)
    vrampool.sleep("cache", discard="cache")
    with (variable := vrampool.persistent("kept", lambda: numpy.ones(SIZE, "u1"))).on_device():
        pass
    with pytest.raises(vrampool.OutOfMemoryError):
        pool.allocate(8 * SIZE)
    with pool.allocate(7 * SIZE), pytest.raises(vrampool.OutOfMemoryError, match="VRAMPOOL_PINNED_LIMIT"):
        stream.add_one(cache)
    assert holds_only(cache, 0)
    variable.clear()


def test_a_block_may_be_discarded_while_a_launch_waits_for_another(pool):
    stream, buffers, is_over = Stream(), [], threading.Event()
    for name in ("fetched", "discarded"):
        with vrampool.region(name):
            buffers.append(pool.allocate(SIZE, stream))

    def discard():
        while not is_over.is_set():
            vrampool.sleep("discarded", discard="discarded"), vrampool.wake("discarded")

    with ThreadPoolExecutor() as threads:
        discarding, deadline, launches = threads.submit(discard), time.monotonic() + 3, 0
        stream.fill(buffers[0], 0)
        try:
            while time.monotonic() < deadline:
                vrampool.sleep("fetched"), stream.add_one(*buffers, size=1)
                launches += 1
        finally:
            is_over.set()
        discarding.result()
    assert buffers[0].read(1)[0] == launches % 256
