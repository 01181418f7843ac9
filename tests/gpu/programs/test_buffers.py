"""Programs on the pool's own buffers, which must not hold much more than they use."""

import pytest
from support import KIB, MIB
from support.endless import endless_stream

import vrampool


@pytest.mark.parametrize("limit", [None, "256MiB"])
def test_a_recorded_block_returns_beside_an_endless_stream(cupy, limit):
    pool, maker, reader = vrampool.pool(), *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    pool.limit = limit

    def hand_over(count):
        for _ in range(count):
            with pool.allocate(64 * MIB, maker) as block:
                cupy.cuda.runtime.memsetAsync(block.ptr, 1, block.nbytes, maker.ptr)
                reader.wait_event(maker.record())
                cupy.cuda.runtime.memsetAsync(block.ptr, 2, block.nbytes, reader.ptr)
                vrampool.record_stream(block, reader)
                reader.synchronize()

    hand_over(1)
    with endless_stream():
        hand_over(100)
    print(f"{pool.stats().peak_reserved // MIB} MiB reserved")
    assert pool.stats().peak_reserved <= 4 * 64 * MIB


@pytest.mark.new_process
@pytest.mark.parametrize(("kind", "step"), [("pinned", MIB), ("managed", 64 * KIB)])
def test_a_growing_buffer_stays_near_its_size(kind, step):
    pool = vrampool.pool(kind)
    pool.limit = 900 * step  # only to bound what a failure takes
    for size in range(step, 201 * step, step):
        buffer = pool.allocate(size)
        memoryview(buffer)[-1] = 1
    print(f"{pool.stats().peak_reserved // MIB} MiB reserved for {size // MIB}")
    assert pool.stats().peak_reserved <= 3 * size
