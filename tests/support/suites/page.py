"""What holds for large pages, on either back end."""

import contextlib
import random
import types

import pytest

from support import GIB, KIB, MIB, PAGE


@contextlib.contextmanager
def calls_for(pool):
    calls = types.SimpleNamespace(count=-pool._native.driver_calls)
    yield calls
    calls.count += pool._native.driver_calls


def marks_of(block):
    """One in each smallest page, and one at the end."""
    places = [*range(0, block.nbytes - 16, PAGE), block.nbytes - 8]
    return [((block.ptr + at).to_bytes(8, "little"), at) for at in places]


def marked(block):
    for mark, at in marks_of(block):
        block.write(mark, at)
    return block


def is_intact(block):
    return all(block.read(len(mark), at) == mark for mark, at in marks_of(block))


@pytest.mark.parametrize("size", [KIB, MIB, 2 * MIB, 4 * MIB])
def test_a_full_pool_remakes_a_large_page_for_a_survivor(pool, size):
    pool.allocate(5 * GIB, stream=0).free()
    pool.limit = 5 * GIB
    survivor = marked(pool.allocate(size, stream=0))
    assert pool.reserved == 5 * GIB
    assert pool.free_unused().reserved == PAGE
    assert is_intact(survivor)


def test_blocks_stitched_from_parts_of_pages_keep_their_bytes(pool):
    pool.allocate(2 * GIB, stream=0).free()
    pool.limit = 2 * GIB
    draws, live = random.Random(3), []
    with calls_for(pool) as calls:
        for _ in range(150):
            size = draws.randint(KIB, draws.choice([MIB, 8 * MIB, 300 * MIB, 300 * MIB]))
            while pool.in_use + size > 1800 * MIB:
                with live.pop(draws.randrange(len(live))) as block:
                    assert is_intact(block)
            live.append(marked(pool.allocate(size, stream=0)))
    assert calls.count > 100
    pool.free_unused()
    assert all(map(is_intact, live))
