"""What holds for every kind of memory, on either back end. No test takes more than 48 MiB."""

import gc
import random
import threading
import time

import numpy
import pytest

import vrampool
from support import KIB, MIB, holds_only, run_together


def held_by(pool):
    return pool.reserved, pool.in_use, pool.unused


def test_three_small_blocks_leave_little_and_then_nothing(any_pool):
    buffers = [any_pool.allocate(16 * KIB) for _ in range(3)]
    assert any_pool.in_use == 48 * KIB
    for buffer in buffers:
        buffer.free()
    assert any_pool.in_use == 0
    assert 0 < any_pool.reserved == any_pool.unused <= 8 * MIB
    stats = any_pool.free_unused()
    assert (stats.reserved, stats.in_use, stats.unused) == held_by(any_pool) == (0, 0, 0)


@pytest.mark.parametrize(("asked", "counted"), [(0, 0), (1, 512), (512, 512), (513, 1024), ("1.5k", 1536)])
def test_a_request_counts_rounded_up_to_512(any_pool, asked, counted):
    with any_pool.allocate(asked) as buffer:
        assert any_pool.in_use == counted
        assert buffer.ptr % 512 == 0
    assert any_pool.in_use == 0


def test_an_empty_buffer_works(any_pool):
    with any_pool.allocate(0) as buffer:
        buffer.write(b"")
        assert (buffer.nbytes, buffer.read(), any_pool.reserved) == (0, b"", 0)


def test_the_last_reference_frees(any_pool):
    buffer = any_pool.allocate(MIB)
    assert any_pool.stats().by_library["python"] == MIB
    del buffer
    assert any_pool.in_use == 0


def test_bytes_come_back_as_written(any_pool):
    buffer = any_pool.allocate(1000)
    buffer.write(bytes(1000))
    buffer.write(b"abc", offset=997)
    buffer.write(numpy.arange(8, dtype=numpy.uint8)[::2], 10)
    assert buffer.read(5, offset=10) == bytes([0, 2, 4, 6, 0])
    assert buffer.read(offset=996) == b"\0abc"


@pytest.mark.parametrize(
    "misuse",
    [
        lambda buffer: buffer.write(b"xx", 9),
        lambda buffer: buffer.write(b"x", -1),
        lambda buffer: buffer.write("text"),
        lambda buffer: buffer.read(11),
        lambda buffer: buffer.read(offset=11),
        lambda buffer: buffer.read(2**62),
        lambda buffer: buffer.free(stream="fast"),
    ],
)
def test_a_bad_access_changes_nothing(any_pool, misuse):
    buffer = any_pool.allocate(10)
    buffer.write(b"0123456789")
    with pytest.raises(vrampool.Error):
        misuse(buffer)
    assert buffer.read() == b"0123456789"


@pytest.mark.parametrize(
    "use",
    [
        lambda buffer: buffer.free(),
        lambda buffer: buffer.ptr,
        lambda buffer: buffer.device_ptr,
        lambda buffer: buffer.read(),
        lambda buffer: buffer.write(b"x"),
        lambda buffer: buffer.__enter__(),
        lambda buffer: vrampool.record_stream(buffer, 0),
    ],
)
def test_a_freed_buffer_refuses_use_and_spares_its_successor(any_pool, use):
    buffer = any_pool.allocate(KIB, stream=0)
    buffer.free()
    successor = any_pool.allocate(KIB, stream=0)
    with pytest.raises(vrampool.Error, match="freed already"):
        use(buffer)
    assert any_pool.in_use == successor.nbytes


def test_running_out_leaves_the_pool_usable(any_pool):
    any_pool.limit = "16MiB"
    kept = any_pool.allocate(8 * MIB)
    kept.write(b"\7" * kept.nbytes)
    before = held_by(any_pool)
    with pytest.raises(vrampool.OutOfMemoryError) as failure:
        any_pool.allocate(9 * MIB)
    assert isinstance(failure.value, MemoryError)
    for fact in ["for 9.00 MiB", "limit of 16.00 MiB", "python 8.00 MiB", "unused 0 B", "waiting"]:
        assert fact in str(failure.value)
    assert held_by(any_pool) == before
    assert any_pool.allocate(8 * MIB).ptr != kept.ptr
    assert holds_only(kept, 7)


def test_garbage_is_collected_before_running_out(any_pool):
    any_pool.limit = "16MiB"
    gc.disable()
    try:
        cycle = [any_pool.allocate(12 * MIB)]
        cycle.append(cycle)
        del cycle
        assert any_pool.allocate(12 * MIB).nbytes == 12 * MIB
    finally:
        gc.enable()


def test_unused_memory_makes_room_for_a_larger_block(any_pool):
    any_pool.limit = "32MiB"
    buffers = [any_pool.allocate(8 * MIB) for _ in range(4)]
    del buffers
    assert any_pool.allocate(30 * MIB).nbytes == 30 * MIB
    assert any_pool.stats().peak_reserved <= 32 * MIB


def test_lowering_the_limit_trims_first(any_pool):
    any_pool.allocate(32 * MIB).free()
    any_pool.limit = "8MiB"
    assert any_pool.reserved <= any_pool.limit == 8 * MIB


def test_a_limit_below_what_is_in_use_is_refused(any_pool):
    any_pool.limit = "48MiB"
    with any_pool.allocate(16 * MIB):
        any_pool.allocate(8 * MIB).free()
        before = held_by(any_pool)
        with pytest.raises(ValueError, match=r"16\.00 MiB is in use"):
            any_pool.limit = "15MiB"
        assert (any_pool.limit, held_by(any_pool)) == (48 * MIB, before)


def test_reserve_serves_small_and_large_blocks_with_no_driver_call(any_pool):
    any_pool.reserve("32MiB")
    calls = any_pool.stats().driver_calls
    buffers = [any_pool.allocate(size) for size in (1, 5 * MIB, 700 * KIB, 12 * MIB)]
    assert (any_pool.reserved, any_pool.stats().driver_calls) == (32 * MIB, calls)
    del buffers
    assert any_pool.free_unused().reserved == 0


def test_reserve_past_the_limit_changes_nothing(any_pool):
    any_pool.limit = "16MiB"
    with pytest.raises(vrampool.OutOfMemoryError, match="can't reserve"):
        any_pool.reserve("20MiB")
    assert any_pool.reserved == 0


def test_release_after_stops_at_the_reserved_floor(any_pool):
    any_pool.reserve("8MiB")
    any_pool.allocate(24 * MIB).free()
    any_pool.release_after = 0.02
    deadline = time.monotonic() + 60
    while any_pool.reserved > 8 * MIB and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    assert any_pool.reserved == 8 * MIB


def test_peaks_can_be_reset(any_pool):
    any_pool.allocate(16 * MIB).free()
    stats = any_pool.free_unused()
    assert (stats.peak_in_use, stats.peak_reserved) == (16 * MIB, 16 * MIB)
    any_pool.reset_peaks()
    assert (any_pool.stats().peak_in_use, any_pool.stats().peak_reserved) == (0, 0)


def test_threads_free_each_others_blocks_and_no_byte_changes(any_pool):
    any_pool.limit = "48MiB"
    mailbox, wrong = [], []

    def work(seed):
        sizes = random.Random(seed)
        try:
            for round_number in range(60):
                buffer = any_pool.allocate(int(2 ** sizes.uniform(0, 21)), stream=sizes.choice([None, 0, 2]))
                value = (seed * 60 + round_number) % 256
                buffer.write(bytes([value]) * buffer.nbytes)
                mailbox.append((buffer, value))
                if not holds_only(*mailbox.pop(0)):
                    wrong.append(seed)
        except Exception as error:
            wrong.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    run_together(threads)
    assert (wrong, any_pool.in_use) == ([], 0)
