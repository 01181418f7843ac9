"""Memory that is used in a context of the program's own, or on a second device, on the simulated device."""

import contextlib

import pytest
from support import MIB, Stream, holds_only, simulator

import vrampool

LEGACY, PER_THREAD = 1, 2


class OwnStream(Stream):
    """Of the current context."""

    def __init__(self, is_blocking=False):
        self.ptr = simulator.create_own_stream(is_blocking)


@contextlib.contextmanager
def inside(context):
    simulator.set_context(context)
    try:
        yield
    finally:
        simulator.set_context(0)


@pytest.fixture
def context(pool):
    number = simulator.create_context()
    yield number
    simulator.destroy_context(number)


@pytest.mark.parametrize("way", ["legacy", "per thread", "own", "unnamed"])
def test_a_block_leaves_a_context_only_after_its_work(pool, context, way):
    with inside(context):
        handle = {"own": OwnStream().ptr, "per thread": PER_THREAD}.get(way, LEGACY)
        simulator.hold(handle, True)
        with pool.allocate(8 * MIB, None if way == "unnamed" else handle) as block:
            simulator.fill(block.ptr, block.nbytes, 1, handle)
    newcomer = pool.allocate(8 * MIB, LEGACY)
    simulator.fill(newcomer.ptr, newcomer.nbytes, 2, LEGACY)
    pool.free_unused()
    simulator.finish_all()
    assert holds_only(newcomer, 2)


def test_a_contexts_stream_is_covered_though_the_context_is_never_current(pool, context):
    with inside(context):
        stream = OwnStream()
    stream.hold()
    with pool.allocate(8 * MIB, stream) as block:
        stream.fill(block, 1)
    assert pool.stats().pending == 8 * MIB
    stream.resume()
    assert pool.stats().pending == 0


def test_a_free_in_another_context_waits_for_the_default_stream_that_was_recorded(pool, context):
    own = Stream()
    block = pool.allocate(8 * MIB, own)
    vrampool._core.record_stream(block.ptr, LEGACY)
    simulator.hold(LEGACY, True)
    simulator.fill(block.ptr, block.nbytes, 1, LEGACY)
    with inside(context):
        block.free()
    own.fill(newcomer := pool.allocate(8 * MIB, own), 2)
    simulator.hold(LEGACY, False)
    assert holds_only(newcomer, 2)


@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_blocks_outlive_their_context_and_its_streams(pool, kind):
    of_kind, context = vrampool.pool(kind), simulator.create_context()
    with inside(context):
        stream = OwnStream()
        kept, result = of_kind.allocate(8 * MIB, stream), bytearray(8 * MIB)
        stream.hold()
        stream.fill(kept, 5)
        of_kind.allocate(8 * MIB, stream).free()
        simulator.destroy_context(context)
    assert of_kind.stats().pending == 0
    vrampool.copy(result, kept)
    kept.free()
    assert (result.count(5), of_kind.free_unused().reserved) == (8 * MIB, 0)


@pytest.mark.parametrize("place", ["another device", "another context"])
def test_a_blocking_capture_elsewhere_stays_valid(pool, context, place):
    pool.allocate(8 * MIB, Stream()).free()
    with inside(context):
        pool.allocate(8).free()
        if place == "another device":
            simulator.set_current_device(1)
        stream = OwnStream(is_blocking=True)
        simulator.set_current_device(0)
    simulator.begin_capture(stream.ptr)
    pool.allocate(64 * MIB, Stream()).free()
    assert pool.free_unused().pending >= 64 * MIB
    simulator.destroy_graph(simulator.end_capture(stream.ptr))
