"""A region belongs to its task, as a context variable does."""

import asyncio
import contextvars
import ctypes
import threading
from pathlib import Path

import pytest

import vrampool

# A region, once named, stays in the statistics.
pytestmark = pytest.mark.new_process


@pytest.fixture
def library():
    return ctypes.CDLL(Path(vrampool.__file__).parent / "lib/libvrampool.so.1")


def region_of_a_block(library):
    """ctypes lets go of the GIL, as PyTorch does."""
    assert library.vrampool_allocate(ctypes.byref(block := ctypes.c_void_p()), 512, 0, 0, None, 0, 0) == 0
    names = [name for name, size in vrampool.stats().by_region.items() if size]
    assert library.vrampool_free(block, None, 0) == 0
    return names[0] if names else None


def test_tasks_that_overlap_each_keep_their_own(library):
    async def inside(name, entered, may_leave):
        with vrampool.region(name):
            entered.set()
            await may_leave.wait()
            return region_of_a_block(library), await asyncio.to_thread(region_of_a_block, library)

    async def serve():
        first_is_in, second_is_in, first_may_leave, second_may_leave = (asyncio.Event() for _ in range(4))
        first = asyncio.create_task(inside("first", first_is_in, first_may_leave))
        await first_is_in.wait()
        second = asyncio.create_task(inside("second", second_is_in, second_may_leave))
        await second_is_in.wait()
        assert region_of_a_block(library) is None
        first_may_leave.set()
        assert await first == ("first", "first")
        second_may_leave.set()
        assert await second == ("second", "second")

    asyncio.run(serve())
    assert region_of_a_block(library) is None


def test_it_ends_with_its_block_for_a_task_that_lives_on_and_for_a_generators_consumer(library):
    async def later(may_begin):
        await may_begin.wait()
        return region_of_a_block(library)

    async def tokens(closed):
        try:
            with vrampool.region("cache"):
                yield
        finally:
            closed.set()

    async def serve():
        may_begin, closed = asyncio.Event(), asyncio.Event()
        with vrampool.region("outer"):
            with vrampool.region("cache"):
                task = asyncio.create_task(later(may_begin))
            may_begin.set()
            assert await task == "outer"
        async for _ in tokens(closed):
            break  # another task closes it
        await closed.wait()
        assert region_of_a_block(library) is None

    asyncio.run(serve())


def test_it_is_found_among_any_number_of_variables_and_not_in_an_outer_context(library):
    with vrampool.region("outer"):
        for number in range(2000):
            contextvars.ContextVar(str(number)).set([number])
        assert region_of_a_block(library) == "outer"
        assert contextvars.Context().run(region_of_a_block, library) is None
        seen = []
        (thread := threading.Thread(target=lambda: seen.append(region_of_a_block(library)))).start()
        thread.join()
        assert seen == [None]


def test_the_one_entered_last_counts_in_c_and_python_alike(library):
    with vrampool.region("python"):
        library.vrampool_region(b"c")
        assert region_of_a_block(library) == "c"
        with vrampool.region("inner"):
            assert region_of_a_block(library) == "inner"
        assert region_of_a_block(library) == "c"
        library.vrampool_region(None)
        assert region_of_a_block(library) == "python"
