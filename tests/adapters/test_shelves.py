"""Blocks that move between streams as the driver's own pool moves them, beside one that never finishes."""

import random

import pytest
from support import MIB, Stream, simulator

from vrampool import _core
from vrampool._adapters.shelves import Shelves


@pytest.fixture
def shelves(pool):
    return Shelves(pool._native, _core.owner("like cuda.core"))


@pytest.fixture
def endless(pool):
    stream = Stream(held=True)
    with pool.allocate(8, stream) as block:
        stream.fill(block, 1)
        yield _core.Mark(0, stream.ptr)


def take(shelves, size, stream):
    start = shelves.allocate(size, stream.ptr)
    for address in (start, start + size - 1):
        simulator.fill(address, 1, 1, stream.ptr)
    return start


def give_back(shelves, start, stream):
    if not shelves.free(start, stream.ptr):
        _core.free_on(start, stream.ptr)


def test_a_new_stream_for_each_request_takes_no_new_memory(pool, shelves, endless):
    for number in range(100):
        stream = Stream(held=True)
        for size in (32, 8 + number % 16):
            give_back(shelves, take(shelves, size * MIB, stream), stream)
        stream.resume()
        stream.destroy()
    assert (pool.reserved, endless.has_finished()) == (36 * MIB, False)


def test_streams_that_the_host_runs_ahead_of_each_reuse_their_own(pool, shelves, endless):
    streams = [Stream(held=True) for _ in range(3)]
    blocks = [take(shelves, 8 * MIB, stream) for stream in streams]
    for _ in range(100):
        for index, stream in enumerate(streams):
            give_back(shelves, blocks[index], stream)
            blocks[index] = take(shelves, 8 * MIB, stream)
    assert pool.reserved <= 52 * MIB
    for start, stream in zip(blocks, streams, strict=True):
        give_back(shelves, start, stream)


@pytest.mark.parametrize("limit", [None, "80MiB"])
@pytest.mark.parametrize("seed", range(4))
def test_no_reuse_is_unordered(pool, shelves, seed, limit):
    """The simulated device reports any, and the fixture checks that it has not."""
    pool.limit = limit
    choices, streams, live = random.Random(seed), [Stream() for _ in range(4)], []
    for _ in range(500):
        stream = choices.choice(streams)
        simulator.hold(choices.choice(streams).ptr, choices.random() < 0.7)
        if len(live) < choices.randrange(6):
            live.append((take(shelves, choices.choice([512, 4 * MIB, 12 * MIB]), stream), stream))
        elif live:
            start, maker = live.pop(choices.randrange(len(live)))
            _core.order_streams(0, maker.ptr, stream.ptr)
            simulator.fill(start, 1, 2, stream.ptr)
            give_back(shelves, start, stream)
    assert simulator.report().violations == []
    for start, stream in live:
        give_back(shelves, start, stream)
