"""What holds for device memory on mapped pages, on either back end."""

import random

from support import GIB, KIB, MIB, holds_only
from vrampool import _core


def test_two_libraries_taking_turns_share_their_memory(pool):
    owners = [_core.owner("first"), _core.owner("second")]
    for turn in range(40):
        _core.free(pool._native.allocate(600 * MIB, 0, True, owners[turn % 2]))
    assert pool.stats().peak_reserved < 620 * MIB


def test_a_large_block_is_stitched_around_survivors(pool):
    pool.limit = "1GiB"
    pool.allocate(700 * MIB).free()
    survivors = [pool.allocate(10 * MIB) for _ in range(40)][::10]
    addresses = [buffer.ptr for buffer in survivors]
    for value, buffer in enumerate(survivors):
        buffer.write(bytes([value]) * buffer.nbytes)
    large = pool.allocate(700 * MIB)
    for offset in range(0, large.nbytes, MIB):
        large.write(b"\xff" * 4 + offset.to_bytes(4, "little"), offset)
    assert pool.reserved < 780 * MIB
    assert [buffer.ptr for buffer in survivors] == addresses
    assert all(holds_only(buffer, value) for value, buffer in enumerate(survivors))
    assert all(large.read(4, at + 4) == at.to_bytes(4, "little") for at in range(0, large.nbytes, MIB))


def test_trimming_spares_a_stitched_block(pool):
    spacers = [pool.allocate(8 * MIB) for _ in range(16)][::2]
    stitched = pool.allocate(40 * MIB)
    assert pool.reserved == 128 * MIB
    stitched.write(b"\5" * stitched.nbytes)
    del spacers
    assert pool.free_unused().reserved == 40 * MIB
    assert holds_only(stitched, 5)


def test_a_finished_stream_passes_its_memory_on(pool):
    first, second = _core.create_stream(0), _core.create_stream(0)
    pool.allocate(600 * MIB, first).free()
    reserved = pool.reserved
    with pool.allocate(600 * MIB, second):
        assert pool.reserved == reserved


def test_pages_of_small_blocks_serve_large_ones_later(pool):
    pool.limit = GIB
    sizes = random.Random(1)
    for share, least, most in [(0.80, 1, MIB), (0.95, MIB, 32 * MIB)]:
        buffers = []
        while pool.in_use + (size := sizes.randint(least, most)) <= share * GIB:
            buffers.append(pool.allocate(size, stream=0))
        assert pool.in_use > share * GIB - most
        del buffers


def test_after_reserve_random_sizes_make_no_driver_call(pool):
    pool.reserve("1GiB")
    calls = pool.stats().driver_calls
    choices, live = random.Random(2), []
    for _ in range(20_000):
        size = choices.choice([choices.randint(1, 16 * MIB), int(2 ** choices.uniform(0, 24))])
        while pool.in_use + size > 256 * MIB:
            live.pop(choices.randrange(len(live))).free()
        live.append(pool.allocate(size, stream=choices.choice([None, 0])))
    assert pool.stats().driver_calls == calls


def test_a_nearly_full_pool_uses_its_last_scraps(pool):
    pool.limit = "8MiB"
    buffers = [pool.allocate(size) for size in (5 * MIB, 100 * KIB, 2 * MIB)]
    assert pool.in_use == sum(buffer.nbytes for buffer in buffers)
