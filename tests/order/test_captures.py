"""Graph captures on the simulated device."""

import random
import time

import pytest
from support import MIB, Stream, holds_only, providing, simulator

import vrampool
from vrampool import _core


def test_running_short_in_a_capture_keeps_it_valid(pool):
    pool.limit = "256MiB"
    stream, older = Stream(), pool.allocate(200 * MIB)
    simulator.begin_capture(stream.ptr)
    older.free()
    with pytest.raises(vrampool.OutOfMemoryError, match=r"200\.00 MiB is waiting"):
        pool.allocate(240 * MIB, stream)
    simulator.destroy_graph(simulator.end_capture(stream.ptr))
    assert pool.allocate(240 * MIB, stream).nbytes == 240 * MIB


def test_a_capture_can_use_what_was_freed_before(pool):
    pool.limit = "256MiB"
    stream = Stream()
    pool.allocate(200 * MIB, stream).free()
    simulator.begin_capture(stream.ptr)
    block = pool.allocate(240 * MIB, stream)
    simulator.destroy_graph(simulator.end_capture(stream.ptr))
    assert pool.in_use == block.nbytes


def test_an_abandoned_capture_gives_its_memory_back(pool):
    stream = Stream()
    for _ in range(2):
        simulator.begin_capture(stream.ptr)
        pool.allocate(64 * MIB, stream).free()
        simulator.destroy_graph(simulator.end_capture(stream.ptr))
        assert pool.free_unused().reserved == 0


@pytest.mark.parametrize(
    "watch", ["on", pytest.param("off", marks=pytest.mark.new_process(VRAMPOOL_INTERCEPT="0"))]
)
def test_a_graph_keeps_its_temporaries(pool, watch):
    stream, result = Stream(), pool.allocate(4 * MIB)
    simulator.begin_capture(stream.ptr)
    with pool.allocate(4 * MIB, stream) as temporary:
        stream.fill(temporary, 9)
        stream.copy(result, temporary)
    graph = simulator.end_capture(stream.ptr)
    stream.fill(newcomer := pool.allocate(4 * MIB, stream), 7)
    assert pool.free_unused().pending == 4 * MIB
    for _ in range(3):
        simulator.launch_graph(graph, stream.ptr)
    assert holds_only(result, 9)
    assert holds_only(newcomer, 7)
    simulator.destroy_graph(graph)
    assert pool.free_unused().pending == 0


def test_a_capture_reuses_its_own_temporaries(pool):
    stream = Stream()
    simulator.begin_capture(stream.ptr)
    for _ in range(20):
        pool.allocate(8 * MIB, stream).free()
    simulator.destroy_graph(simulator.end_capture(stream.ptr))
    assert pool.reserved == 8 * MIB


def test_a_block_freed_during_a_capture_stays_for_the_graph(pool):
    stream, result = Stream(), pool.allocate(4 * MIB)
    older = pool.allocate(4 * MIB, stream)
    stream.fill(older, 3)
    simulator.begin_capture(stream.ptr)
    stream.copy(result, older)
    older.free()
    stream.fill(inside := pool.allocate(4 * MIB, stream), 4)
    graph = simulator.end_capture(stream.ptr)
    stream.fill(outside := pool.allocate(4 * MIB, stream), 5)
    pool.free_unused()
    for _ in range(2):
        simulator.launch_graph(graph, stream.ptr)
    assert [holds_only(*pair) for pair in [(result, 3), (inside, 4), (outside, 5)]] == [True] * 3
    simulator.destroy_graph(graph)


def test_nothing_that_the_pool_does_spoils_a_known_capture(pool):
    stream, other = Stream(), Stream()
    pool.allocate(32 * MIB, other).free()
    simulator.begin_capture(stream.ptr)
    block = pool.allocate(MIB, stream)
    pool.release_after = 0
    pool.stats()
    pool.free_unused()
    pool.allocate(64 * MIB).free()
    with pytest.raises(vrampool.Error, match="being captured"):
        block.read()
    time.sleep(0.05)
    graph = simulator.end_capture(stream.ptr)  # raises if the capture was spoilt
    simulator.destroy_graph(graph)


def test_a_capture_that_the_pool_is_never_handed_stays_valid(pool):
    stream = Stream()
    kept = pool.allocate(MIB, stream)
    older = pool.allocate(8 * MIB, Stream())
    simulator.begin_capture(stream.ptr)
    older.free()
    stream.fill(kept, 1)
    assert vrampool.free_unused().pending >= 8 * MIB
    simulator.destroy_graph(simulator.end_capture(stream.ptr))


def test_an_alias_stays_mapped_for_a_graph_whose_outputs_took_its_pages(pool):
    stream, result = Stream(), pool.allocate(512)
    spacers = [pool.allocate(8 * MIB) for _ in range(4)][::2]
    pool.stats()
    simulator.begin_capture(stream.ptr)
    with pool.allocate(16 * MIB, stream) as stitched:
        simulator.fill(stitched.ptr, 512, 9, stream.ptr)
        _core.copy(0, result.ptr, stitched.ptr, 512, stream.ptr)
    outputs = [pool.allocate(8 * MIB, stream) for _ in spacers]
    graph = simulator.end_capture(stream.ptr)
    sizes, live = random.Random(0), []
    pool.limit = pool.reserved + 256 * MIB
    for _ in range(3000):  # enough stitching to turn the cache of aliases over
        live = sizes.sample(live, min(len(live), 4))
        live.append(pool.allocate(sizes.randint(2, 10) * 4 * MIB, stream=0))
    simulator.launch_graph(graph, stream.ptr)
    assert (holds_only(result, 9), len(outputs)) == (True, 2)
    simulator.destroy_graph(graph)


def test_a_capture_holds_nothing_of_another_device(pool):
    stream, other = Stream(), vrampool.pool(device=1)
    block = other.allocate(8 * MIB, stream=0)
    simulator.begin_capture(stream.ptr)
    pool.allocate(MIB, stream).free()
    block.free()
    graph = simulator.end_capture(stream.ptr)
    assert other.free_unused().reserved == 0
    simulator.destroy_graph(graph)


def test_libraries_are_not_drained_during_a_capture(pool):
    stream, drains = Stream(), []
    with providing(drains.append):
        simulator.begin_capture(stream.ptr)
        with pool.allocate(MIB, stream):
            vrampool.free_unused()
        simulator.destroy_graph(simulator.end_capture(stream.ptr))
        vrampool.free_unused()
    assert drains == [None]
