"""Freed blocks that stay whole must cost no memory, and reach no other stream early."""

import random

from support import KIB, MIB, PAGE, Stream, holds_only, simulator


def test_each_small_size_gets_its_last_block_again(pool):
    stream = Stream()
    sizes = [512 << shift for shift in range(12)] * 2
    blocks = [pool.allocate(size, stream=stream) for size in sizes]
    addresses = {(block.nbytes, block.ptr) for block in blocks}
    for block in blocks:
        block.free()
    again = [pool.allocate(size, stream=stream) for size in reversed(sizes)]
    assert {(block.nbytes, block.ptr) for block in again} == addresses


def test_they_merge_before_the_pool_grows(pool):
    stream = Stream(held=True)
    for size in (64 * KIB, 128 * KIB, MIB, PAGE):
        blocks = [pool.allocate(size, stream=stream) for _ in range(PAGE // size)]
        for block in blocks:
            block.free()
    assert pool.stats().peak_reserved == PAGE


def test_another_stream_does_not_get_them_early(pool):
    slow, other = Stream(held=True), Stream()
    for block in [pool.allocate(size, stream=slow) for size in (KIB, 2 * KIB, KIB)]:
        slow.fill(block, 1)
        block.free()
    blocks = [pool.allocate(size, stream=other) for size in (KIB, 2 * KIB, KIB)]
    for block in blocks:
        other.fill(block, 2)
    simulator.finish_all()
    assert all(holds_only(block, 2) for block in blocks)


def test_the_end_of_a_phase_does_not_scatter_the_next_ones_blocks(pool):
    stream = Stream()
    blocks = [pool.allocate(64 * KIB, stream=stream) for _ in range(2000)]
    random.Random(1).shuffle(blocks)
    for block in blocks:
        block.free()
    survivors = [pool.allocate(64 * KIB, stream=stream) for _ in range(PAGE // (64 * KIB))]
    assert pool.free_unused().reserved == sum(block.nbytes for block in survivors)
