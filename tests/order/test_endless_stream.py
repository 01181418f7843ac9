"""Beside a stream that never finishes, the pool neither waits for it nor grows without bound."""

import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import KIB, MIB, Stream, clean_pool, holds_only, simulator

import vrampool
from vrampool import _core
from vrampool._sharing import borrower, lender

LIBRARY = ctypes.CDLL(str(Path(vrampool.__file__).parent / "lib/libvrampool.so.1"))
STAYS_ALIVE = 2


class Endless:
    def __init__(self):
        self._stream = Stream(held=True)
        self._block = vrampool.pool().allocate(KIB, self._stream)
        self._stream.fill(self._block, 1)
        self._end = _core.Mark(0, self._stream.ptr)

    def was_waited_for(self, *streams):
        """The simulated device finishes whatever the host waits for."""
        return self._end.has_finished() or not all(_core.Mark(0, one.ptr).has_finished() for one in streams)

    def end(self):
        self._stream.resume()
        self._block.free()


@pytest.fixture
def start_endless(pool):
    started = []
    yield lambda: started.append(Endless()) or started[-1]
    for stream in started:
        stream.end()


@pytest.fixture
def endless(start_endless):
    return start_endless()


def like_pytorch(size, owner="like pytorch"):
    return _core.Allocation(_core.pool(_core.Kind.pinned, 0), size, None, _core.owner(owner), True)


@pytest.mark.parametrize("limit", [None, "200MiB"])
@pytest.mark.parametrize("how", ["record_stream", "free on it"])
def test_a_recorded_block_returns_once_its_streams_have_finished(pool, endless, how, limit):
    pool.limit = limit
    maker, reader = Stream(), Stream()
    for _ in range(500):
        block = pool.allocate(64 * MIB, maker)
        if how == "record_stream":
            vrampool.record_stream(block, reader)
        block.free(reader if how == "free on it" else None)
    assert pool.stats().peak_reserved <= (2 if how == "record_stream" else 1) * 64 * MIB + 4 * MIB
    assert not endless.was_waited_for(maker, reader)


def test_a_stream_that_stays_alive_need_not_be_named_again(pool, endless):
    maker, reader = Stream(), Stream()
    for _ in range(3):
        blocks = [pool.allocate(8 * MIB, maker) for _ in range(10)]
        for block in blocks:
            handles = map(ctypes.c_void_p, (block.ptr, reader.ptr))
            assert LIBRARY.vrampool_record_stream(*handles, STAYS_ALIVE) == 0
        for block in blocks:
            block.free()
    assert pool.reserved <= 84 * MIB


def test_under_a_limit_a_stream_waits_only_for_the_recorded_one(pool, endless):
    pool.limit = "136MiB"
    maker, slow, results = Stream(), Stream(held=True), pool.allocate(20 * 512, 0)
    for number in range(20):
        block = pool.allocate(64 * MIB, maker)
        simulator.fill(block.ptr, 512, number, maker.ptr)
        _core.order_streams(0, maker.ptr, slow.ptr)
        _core.copy(0, results.ptr + 512 * number, block.ptr, 512, slow.ptr)
        block.free(slow)
    slow.resume()
    assert not endless.was_waited_for(maker, slow)
    assert results.read()[::512] == bytes(range(20))


def test_a_recorded_stream_may_die_before_the_free(pool):
    own, reader = Stream(), Stream(held=True)
    block, result = pool.allocate(8 * MIB, own), pool.allocate(8 * MIB)
    own.fill(block, 1)
    reader.copy(result, block)
    vrampool.record_stream(block, reader)
    reader.destroy()
    heir = Stream()
    block.free()
    pool.allocate(KIB, heir).free()
    own.fill(pool.allocate(8 * MIB, own), 2)
    assert holds_only(result, 1)


def test_the_per_thread_stream_of_the_recording_thread_is_waited_for(pool):
    own = Stream()
    block = pool.allocate(8 * MIB, own)
    address = block.ptr
    simulator.hold(2, True)
    simulator.fill(address, block.nbytes, 1, 2)
    vrampool.record_stream(block, 2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(block.free, 2).result()
    with pool.allocate(8 * MIB, own) as successor:
        assert successor.ptr != address
    simulator.hold(2, False)


def test_nobody_waits_for_work_that_was_queued_after_a_free_with_no_stream(pool, start_endless):
    slow = Stream(held=True)
    with pool.allocate(64 * MIB) as block:
        slow.fill(block, 1)
    endless = start_endless()
    with pool.allocate(64 * MIB, Stream()):
        assert (endless.was_waited_for(), pool.reserved) == (False, 68 * MIB)


def test_nobody_waits_for_the_frees_of_a_library_that_waits_by_itself(pool, endless):
    owner = _core.owner("like numba")
    _core.leave_waiting_to(owner)
    for _ in range(12):
        _core.Allocation(pool._native, 8 * MIB, None, owner)
    assert (endless.was_waited_for(), pool.reserved) == (False, 100 * MIB)


def test_emptying_a_cache_of_scraps_waits_for_nothing(pool, endless):
    stream = Stream()
    kept, dropped = pool.allocate(KIB, stream), pool.allocate(KIB, stream)
    dropped.free()
    pool._native.trim(_core.Trim.to_floor)
    assert not endless.was_waited_for()
    kept.free()


def test_emptying_a_cache_does_not_wait_for_ever_and_gives_back_later(pool, start_endless):
    slow, endless = Stream(), start_endless()
    pool.allocate(8 * MIB, slow).free()
    for _ in range(3):
        pool._native.trim(_core.Trim.to_floor)
    assert (endless.was_waited_for(), pool.reserved) == (False, 12 * MIB)
    simulator.finish_all()
    pool._native.trim(_core.Trim.to_floor)
    assert pool.reserved == 4 * MIB


def test_emptying_a_cache_waits_for_work_that_ends(pool):
    slow = Stream(held=True)
    with pool.allocate(8 * MIB, slow) as block:
        slow.fill(block, 1)
    threading.Timer(0.2, slow.resume).start()
    pool._native.trim(_core.Trim.to_floor)
    assert pool.reserved == 0


@pytest.mark.parametrize("how", [_core.Trim.to_floor, _core.Trim.to_floor_no_wait])
@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_a_free_slab_is_kept_until_the_device_is_idle(endless, kind, how):
    with clean_pool(kind) as pool:
        pool.allocate(16 * MIB, Stream()).free()
        pool._native.trim(how)
        assert (endless.was_waited_for(), pool.reserved) == (False, 16 * MIB)
        simulator.finish_all()
        pool._native.trim(how)
        assert pool.reserved == 0


def test_emptying_a_cache_of_slabs_does_not_wait_for_a_stream_that_starts_meanwhile(pool, start_endless):
    slow, started = Stream(held=True), []
    with clean_pool("pinned") as pinned, pool.allocate(8, slow) as block:
        pinned.allocate(16 * MIB, Stream()).free()
        slow.fill(block, 1)
        timer = threading.Timer(0.2, lambda: (started.append(start_endless()), slow.resume()))
        timer.start()
        pinned._native.trim(_core.Trim.to_floor)
        timer.join()
        assert (started[0].was_waited_for(), pinned.reserved) == (False, 16 * MIB)


def test_a_request_that_no_wait_could_serve_fails_without_one(pool, endless):
    pool.limit = "100MiB"
    stream, other = Stream(), Stream()
    with pool.allocate(64 * MIB, stream):
        pool.allocate(8 * MIB, other).free()
        with pytest.raises(vrampool.OutOfMemoryError):
            pool.allocate(64 * MIB, stream)
    assert not endless.was_waited_for(stream)


def test_host_memory_passes_from_one_short_lived_stream_to_the_next(endless):
    with clean_pool("pinned") as pool:
        for _ in range(100):
            stream = Stream()
            pool.allocate(16 * MIB, stream).free()
            stream.destroy()
        assert pool.reserved == 16 * MIB


def test_a_block_that_was_lent_returns_to_its_own_stream(pool, endless):
    stream = Stream()
    for _ in range(20):
        with pool.allocate(64 * MIB, stream) as block:
            ticket = lender.lend(block.ptr, block.nbytes, stream.ptr)
        borrower.waive(ticket)
    assert pool.reserved == 68 * MIB


@pytest.mark.parametrize("kind", ["pinned", "managed"])
@pytest.mark.parametrize("as_handle", [False, True])
def test_host_memory_that_names_its_stream_waits_for_that_alone(endless, kind, as_handle):
    with clean_pool(kind) as pool:
        stream = Stream()
        for _ in range(100):
            with pool.allocate(64 * MIB, stream.ptr if as_handle else stream) as block:
                simulator.fill(block.ptr, 1, 1, stream.ptr)
        assert (pool.reserved, endless.was_waited_for(stream)) == (64 * MIB, False)


def test_uploads_on_a_slow_stream_wait_for_that_alone(endless):
    with clean_pool("pinned") as pool:
        slow = Stream(held=True)
        for _ in range(100):
            with pool.allocate(32 * MIB, slow) as block:
                simulator.fill(block.ptr, 1, 1, slow.ptr)
        assert (pool.reserved <= 320 * MIB, endless.was_waited_for()) == (True, False)


def test_a_library_that_knows_its_uses_gets_its_pinned_blocks_back_but_no_other_does(endless):
    with clean_pool("pinned") as pool:
        address = like_pytorch(64 * MIB).ptr
        assert like_pytorch(64 * MIB).ptr == address

        slow, block = Stream(held=True), like_pytorch(64 * MIB)
        simulator.fill(block.ptr, 1, 1, slow.ptr)
        block._free(slow.ptr)
        other = like_pytorch(64 * MIB)
        assert other.ptr != address
        slow.resume()
        assert like_pytorch(64 * MIB).ptr == address
        assert like_pytorch(64 * MIB, "another").ptr != address
        assert (pool.reserved, endless.was_waited_for()) == (192 * MIB, False)
        del other


@pytest.mark.new_process  # where no other test has left a thread
def test_host_pools_stay_near_what_is_live_when_sizes_grow():
    for case in itertools.product(["pinned", "managed"], [1, 64], [False, True]):
        check_growing_sizes(*case)


def check_growing_sizes(kind, first, overlap):
    with clean_pool(kind) as pool:
        block = pool.allocate(first * MIB)
        assert pool.reserved == max(first, 4) * MIB
        for size in range(first + 1, first + 201):
            if not overlap:
                block.free()
            block = pool.allocate(size * MIB)
            assert pool.stats().peak_reserved <= 3 * size * MIB + 12 * MIB
        assert pool.stats().peak_reserved <= 3 * size * MIB
        block.free()


def test_no_slab_is_freed_while_another_thread_could_start_an_endless_kernel(pool):
    with clean_pool("pinned") as pinned, ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(pool.allocate, MIB).result().free()
        for size in range(1, 201):
            like_pytorch(size * MIB)
        assert (256 + 128) * MIB < pinned.reserved <= 512 * MIB  # every power of two is still there


def test_growing_pinned_blocks_beside_the_endless_stream_take_no_more_than_powers_of_two(endless):
    with clean_pool("pinned") as pool:
        for size in range(1, 201):
            like_pytorch(size * MIB)
        assert (pool.reserved <= 512 * MIB, endless.was_waited_for()) == (True, False)
