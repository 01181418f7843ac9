"""Sleep and wake on the simulated device."""

import csv
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import GIB, MIB, Stream, holds_only, run_python, simulator, table_of
from support.children import Child, drop, held
from support.neighbours import command
from support.suites.sleep import *  # noqa: F403
from support.suites.sleep import filled, is_intact, pattern

import vrampool
from vrampool import _core
from vrampool._sharing import borrower, lender

# A region, once named, stays in the statistics.
pytestmark = pytest.mark.new_process


def test_a_sleep_waits_for_running_work_or_gives_up_with_nothing_changed(pool):
    stream = Stream(held=True)
    buffer = pool.allocate(8 * MIB, stream)
    stream.fill(buffer, 7)
    with pytest.raises(vrampool.Error, match=r"still running.*Nothing has moved"):
        vrampool.sleep(timeout=0.05)
    assert (pool.in_use, vrampool.stats().asleep) == (8 * MIB, 0)
    with ThreadPoolExecutor() as threads:
        sleeping = threads.submit(vrampool.sleep)
        stream.fill(buffer, 8)  # other threads work on meanwhile
        stream.resume()
        assert sleeping.result().reserved == 0
    assert holds_only(buffer, 8)


def test_a_sleep_in_a_capture_is_refused_and_a_graph_outlasts_a_later_one(pool):
    stream = Stream()
    result = pool.allocate(8 * MIB, stream)
    simulator.begin_capture(stream.ptr)
    with pool.allocate(8 * MIB, stream) as temporary:
        stream.fill(temporary, 3)
        stream.copy(result, temporary)
        with pytest.raises(vrampool.Error, match="being captured"):
            vrampool.sleep(timeout=0)
    graph = simulator.end_capture(stream.ptr)
    assert vrampool.sleep().reserved == 0
    simulator.launch_graph(graph, stream.ptr)
    assert holds_only(result, 3)
    simulator.destroy_graph(graph)


def test_eight_threads_work_while_a_ninth_sleeps_the_process(pool):
    is_over = threading.Event()

    def work(value):
        stream, rounds = Stream(), 0
        kept = pool.allocate(MIB, stream)
        stream.fill(kept, value)
        while not is_over.is_set() or rounds == 0:
            with pool.allocate((1 + rounds % 5) * MIB, stream) as buffer:
                stream.fill(buffer, rounds % 256)
                assert holds_only(buffer, rounds % 256)
            assert holds_only(kept, value)
            rounds += 1

    with ThreadPoolExecutor(8) as threads:
        workers = [threads.submit(work, value) for value in range(8)]
        try:
            for _ in range(20):
                vrampool.sleep()
                is_over.wait(0.01)
        finally:
            is_over.set()
        for worker in workers:
            worker.result()


def borrow(ticket):
    held["lent"] = borrower.borrow(ticket, 0)


def read_borrowed():
    result = numpy.empty(4, "uint8")
    _core.copy_and_wait(0, result.ctypes.data, held["lent"].ptr, 4, 0)
    return result.tobytes()


def test_a_block_that_is_lent_stays_on_the_card(pool):
    lent, own = pool.allocate(8 * MIB, stream=0), filled(pool, 16 * MIB)
    lent.write(b"lent")
    with Child() as child:
        child(borrow, lender.lend(lent.ptr, lent.nbytes, 0, None))
        with pytest.warns(RuntimeWarning, match="8.00 MiB for another process"):
            stats = vrampool.sleep()
        assert (stats.reserved, stats.asleep) == (8 * MIB, 16 * MIB)
        assert child(read_borrowed) == b"lent"
        assert is_intact(own)
        assert child(read_borrowed) == lent.read(4) == b"lent"


def test_a_region_says_what_stayed_and_a_later_sleep_moves_it(pool):
    with vrampool.region("weights"):
        lent, own = filled(pool, 8 * MIB), filled(pool, 16 * MIB)
    vrampool.sleep("weights")
    with Child() as child:
        child(borrow, lender.lend(lent.ptr, lent.nbytes, 0, None))
        with pytest.warns(RuntimeWarning, match="8.00 MiB for another process"):
            assert vrampool.sleep("weights").reserved == 8 * MIB
        assert child(read_borrowed) == pattern(4, 0)
        child(drop, "lent")
        assert vrampool.sleep("weights").reserved == 0
    assert is_intact(lent)
    assert is_intact(own)


def test_the_whole_process_wakes_once_a_neighbour_has_left_the_card(tmp_path):
    code = """
        import pytest, vrampool
        from support.children import Child, drop
        from support.suites.sleep import filled, is_intact, take

        buffer = filled(vrampool.pool(), "60MiB")
        vrampool.sleep()
        with Child() as other:
            other(take, "60MiB")
            with pytest.raises(vrampool.OutOfMemoryError, match="stays asleep"):
                vrampool.wake()
            assert vrampool.stats().asleep == buffer.nbytes
        vrampool.wake()
        assert is_intact(buffer)
    """
    run_python(code, VRAMPOOL_SIMULATED_CARDS=str(tmp_path / "card"), VRAMPOOL_SIMULATED_MEMORY="100MiB")


def test_every_device_sleeps(pool):
    buffers = [filled(vrampool.pool(device=device), 8 * MIB, device) for device in (0, 1)]
    vrampool.sleep()
    assert [vrampool.stats(device=device).asleep for device in (0, 1)] == [8 * MIB] * 2
    assert all(is_intact(buffer, device) for device, buffer in enumerate(buffers))


def test_what_was_reserved_comes_back_with_the_wake(pool):
    pool.reserve(64 * MIB)
    assert vrampool.sleep().reserved == 0
    assert vrampool.wake().reserved == 64 * MIB


def test_a_region_holds_only_its_own_threads_blocks(pool):
    with vrampool.region("weights"), ThreadPoolExecutor() as threads:
        own, other = pool.allocate(MIB), threads.submit(pool.allocate, 2 * MIB).result()
    assert vrampool.stats().by_region["weights"] == own.nbytes == pool.in_use - other.nbytes


def test_a_trace_has_regions_sleeps_and_wakes(pool, tmp_path):
    name = 'a "wide", <b>region'
    with vrampool.record(tmp_path / "trace.csv"), vrampool.region(name), pool.allocate(8 * MIB + 1):
        vrampool.sleep(name)
        vrampool.wake(name)
    with open(tmp_path / "trace.csv", newline="") as file:
        actions = [row["Action"] for row in csv.DictReader(file) if row["Region"] == name]
    assert actions == ["allocate", "sleep", "wake", "free"]
    assert command("report", tmp_path / "trace.csv", "-o", tmp_path / "page.html").returncode == 0
    assert "<b>region" not in (tmp_path / "page.html").read_text()


def test_a_wake_that_finds_no_room_is_a_failure_in_the_trace(pool, tmp_path):
    pool.limit = 16 * MIB
    with vrampool.region("weights"):
        weights = pool.allocate(12 * MIB)
    vrampool.sleep("weights")
    with vrampool.record(tmp_path / "trace.csv"), pool.allocate(8 * MIB), pytest.raises(MemoryError):
        vrampool.wake(timeout=0.05)
    with open(tmp_path / "trace.csv", newline="") as file:
        failures = [row for row in csv.DictReader(file) if row["Action"] == "allocate failure"]
    assert [(row["Size"], row["Region"]) for row in failures] == [(str(weights.nbytes), "weights")]
    assert command("report", tmp_path / "trace.csv", "-o", tmp_path / "page.html").returncode == 0
    weights.free()


def test_a_variable_and_a_backup_belong_to_no_region_and_no_leak_check(pool):
    variable = vrampool.persistent("first used in a region", lambda: numpy.full(MIB, 7))
    with vrampool.check_leaks():
        with vrampool.region("cache"), variable.on_device():
            pass
        vrampool.sleep(discard="cache")
    with variable.on_device("r", library="numpy") as array:
        assert (array == 7).all()
    variable.clear()


def test_two_thousand_regions_cost_a_few_pages(pool):
    buffers = []
    for index in range(2000):
        with vrampool.region(f"adapter {index}"):
            buffers.append(filled(pool, 512, index))
    assert pool.reserved <= 64 * MIB
    assert "1,980 more regions" in repr(vrampool.stats())
    stats = vrampool.sleep(*(f"adapter {index}" for index in range(1, 2000)), discard="adapter 16")
    assert (stats.reserved, stats.in_use, len(stats.asleep_by_region)) == (4 * MIB, 512, 1999)
    assert [index for index, buffer in enumerate(buffers) if not is_intact(buffer, index)] == [16]
    with pytest.raises(vrampool.Error, match="and 1990 more"):
        vrampool.sleep("adapter")


def test_a_region_that_sleeps_is_mapped_by_the_time_that_the_process_wakes(pool):
    with vrampool.region("weights"):
        weights = filled(pool, 8 * MIB)
    table = table_of(pool, [weights])
    vrampool.sleep(), vrampool.sleep("weights")
    Stream().add_one(table=table, size=1)
    assert vrampool.stats().asleep == 8 * MIB
    assert weights.read(1)[0] == (pattern(1, 0)[0] + 1) % 256


def test_host_pages_are_kept_for_the_next_sleep_until_the_pinned_pool_is_trimmed(pool):
    with vrampool.region("weights"):
        weights = filled(pool, 16 * MIB)
    for _ in range(2):
        vrampool.sleep("weights"), vrampool.wake()
        assert vrampool.stats("pinned").outside == {"host pages": 16 * MIB}
    assert vrampool.pool("pinned").free_unused().outside == {}
    vrampool.pool("pinned").limit = 8 * MIB
    with pytest.raises(vrampool.OutOfMemoryError, match="VRAMPOOL_PINNED_LIMIT"):
        vrampool.sleep("weights")
    assert is_intact(weights)


@pytest.mark.parametrize("is_shortage", [False, True])
def test_a_move_that_fails_says_why_and_loses_nothing(pool, is_shortage):
    with vrampool.region("weights"):
        weights = filled(pool, 8 * MIB)
    failures = 0
    for move in [vrampool.sleep, vrampool.wake]:
        for skipped in range(40):
            vrampool.wake() if move is vrampool.sleep else vrampool.sleep("weights")
            vrampool.free_unused()
            simulator.fail_calls(skipped, 1 << 30, is_shortage)
            try:
                move("weights")
            except vrampool.Error as error:
                failures += 1
                assert "told to fail" in str(error)  # noqa: PT017
            simulator.fail_calls(0, 0, False)
            assert is_intact(weights)
    assert failures > 20


def test_overflow_warns_once():
    code = """
        import vrampool, warnings
        warnings.simplefilter("always")
        vrampool.install(limit="8MiB", overflow="64MiB")
        buffers = [vrampool.pool().allocate("8MiB") for _ in range(4)]
        assert vrampool.stats().overflow == 24 << 20
    """
    assert run_python(code).stderr.count("is full at 8.00 MiB, and has begun to overflow") == 1


def test_stats_travel_as_a_pickle(pool):
    with vrampool.region("kept"), pool.allocate(8):
        assert pickle.loads(pickle.dumps(stats := vrampool.stats())) == stats


@pytest.mark.new_process(VRAMPOOL_INTERCEPT="0")
def test_with_no_watch_nothing_sleeps_and_the_pool_works_on(pool):
    buffer = filled(pool, MIB, 3)
    for call in (vrampool.sleep, lambda: vrampool.install(sleep_when_idle=1, limit="1GiB")):
        with pytest.raises(vrampool.Error, match=r"only the watch could wake it.*VRAMPOOL_INTERCEPT=0"):
            call()
    assert (is_intact(buffer, 3), pool.stats().asleep, pool.limit) == (True, 0, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vrampool.sleep("wieghts"), "there is no region 'wieghts'"),
        (lambda: vrampool.sleep(discard="wieghts"), "there is no region 'wieghts'"),
        (lambda: vrampool.wake("wieghts"), "there is no region 'wieghts'"),
        (lambda: vrampool.sleep(["weights"]), "must be text"),
        (lambda: vrampool.sleep(discard=3), "must be text"),
        (lambda: vrampool.sleep(timeout=-1), "not negative"),
        (lambda: vrampool.sleep(timeout=float("nan")), "not negative"),
        (lambda: vrampool.wake(timeout="1"), "number of seconds"),
        (lambda: vrampool.region("").__enter__(), "1 to 100 bytes"),
        (lambda: vrampool.region("a\nb").__enter__(), "control characters"),
        (lambda: setattr(vrampool.pool(), "overflow", 1000 * 1024 * GIB), "the host can lock"),
        (lambda: vrampool.install(limit=GIB, overflow=1000 * 1024 * GIB), "the host can lock"),
        (lambda: setattr(vrampool.pool("pinned"), "overflow", MIB), "only device memory"),
    ],
)
def test_bad_input_is_refused_and_nothing_moves(pool, call, message):
    with pool.allocate(MIB):
        before = vrampool.stats(), pool.limit, pool.overflow
        with pytest.raises(vrampool.Error, match=message):
            call()
        assert (vrampool.stats(), pool.limit, pool.overflow) == before


@pytest.mark.new_process(VRAMPOOL_MAPPING="slabs")
def test_slabs_say_that_they_cannot_keep_addresses():
    pool = vrampool.pool()
    with pool.allocate(MIB):
        with pytest.raises(vrampool.Error, match="slabs"):
            vrampool.sleep()
        with pytest.raises(vrampool.Error, match="slabs"):
            pool.overflow = "8MiB"
        assert pool.in_use == MIB
