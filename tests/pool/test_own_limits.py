"""A library's own cap, such as PyTorch's fraction, bounds what it holds of the card."""

import pytest
from support import MIB, PAGE, Stream, simulator

from vrampool import _core

CAP = 256 * MIB


@pytest.fixture
def take_capped(pool):
    owner = _core.owner("capped")
    pool._native.set_owner_limit(owner, CAP)
    yield lambda size, stream: _core.Allocation(pool._native, size, stream.ptr, owner)
    pool._native.set_owner_limit(owner, None)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_is_on_its_way_back_counts(pool, take_capped, is_recorded):
    pool.allocate(4 * CAP).free()
    pool.free_unused()
    pool.reset_peaks()
    slow = Stream(held=True)
    for _ in range(30):
        stream = Stream() if is_recorded else Stream(held=True)
        block = take_capped(64 * MIB, stream)
        user = slow if is_recorded else stream
        _core.record_stream(block.ptr, user.ptr)
        simulator.fill(block.ptr, 1, 1, user.ptr)
        del block
    assert pool.stats().peak_reserved <= CAP + PAGE


def test_what_another_library_has_left_is_not_waited_for(pool, take_capped):
    endless, own = Stream(held=True), Stream()
    block = pool.allocate(2 * CAP, endless)
    endless.fill(block, 1)
    block.free()
    block = take_capped(CAP, own)
    assert _core.Mark(0, own.ptr).has_finished()
    assert pool.stats().pending >= 2 * CAP
