"""Streams that come and go beside one that never finishes."""

import pytest
from support import MIB, Stream, holds_only

from vrampool import _core


@pytest.fixture(autouse=True)
def _endless(pool):
    stream = Stream(held=True)
    with pool.allocate(8, stream) as block:
        stream.fill(block, 1)
        yield


def test_a_new_stream_for_each_request_takes_no_new_memory(pool):
    for number in range(200):
        stream = Stream()
        with pool.allocate(32 * MIB, stream.ptr):
            result = pool.allocate(32 * MIB, stream.ptr)  # it outlives its stream
        stream.fill(result, number)
        stream.destroy()
    assert pool.reserved <= 100 * MIB


def test_a_stream_that_was_destroyed_with_work_left_keeps_its_blocks(pool):
    first = Stream(held=True)
    with pool.allocate(8 * MIB, first.ptr) as block:
        address = block.ptr
        first.fill(block, 1)
    first.destroy()
    heir = Stream()
    with pool.allocate(8 * MIB, heir.ptr) as block:
        heir.fill(block, 2)
        assert (heir.ptr, block.ptr != address, holds_only(block, 2)) == (first.ptr, True, True)


def test_a_stream_with_another_handle_inherits_nothing(pool):
    first, other = Stream(), Stream()
    address = pool.allocate(8 * MIB, first.ptr).ptr
    first.destroy()
    assert pool.allocate(8 * MIB, other.ptr).ptr != address
    assert pool.allocate(8 * MIB, Stream().ptr).ptr == address


def test_a_stream_whose_work_ended_after_its_destruction_passes_its_blocks_on(pool):
    gate, first = Stream(held=True), Stream()
    gate.fill(pool.allocate(8, gate), 1)
    _core.order_streams(0, gate.ptr, first.ptr)
    address = pool.allocate(8 * MIB, first.ptr).ptr
    assert not _core.Mark(0, first.ptr).has_finished()
    first.destroy()
    gate.resume()
    assert pool.allocate(8 * MIB, Stream().ptr).ptr == address
