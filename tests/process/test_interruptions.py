"""Ctrl-C, at each point where Python can deliver it."""

import ctypes
import signal
import sys
import threading

import numpy
import pytest
from support import KIB, providing, run_python
from support.disturbed_calls import (
    at_step,
    disturb_each_step,
    each_interruption,
    interrupt,
    new_variable,
    on_another_thread,
    quick_rounds,  # noqa: F401
    scenarios_without,
    values_of,
)

import vrampool
from vrampool._transfer import workers

pytestmark = pytest.mark.usefixtures("quick_rounds")


# Those left out take the same steps in Python as others.
@pytest.mark.parametrize("name", scenarios_without("large", "managed", "-up-direct", "new-rw-no stream"))
def test_an_interrupted_call_loses_nothing(name):
    assert disturb_each_step(name, lambda call, step: at_step(step, interrupt, call), KeyboardInterrupt) > 1


# Python can only print an interrupt that lands in one of its own weak reference callbacks.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_recording_stops_and_frees_its_path(pool, tmp_path):
    path = tmp_path / "trace.csv"

    def record():
        with vrampool.record(path, lines=True):
            pool.allocate(1111)

    record()
    for _ in each_interruption(record):
        pool.allocate(2222)
        assert ",2222," not in path.read_text()
        record()
        assert path.read_text().count(",1111,") == 1


def test_an_interrupted_leak_check_leaves_the_next_one_right(pool):
    def check():
        with vrampool.check_leaks():
            pool.allocate(8)

    for _ in each_interruption(check):
        with pytest.raises(vrampool.Error, match="in 1 block"), vrampool.check_leaks():
            leaked = pool.allocate(8)
        leaked.free()


def test_an_interrupted_release_after_leaves_no_thread_behind():
    code = """
        import _thread, signal, time, vrampool
        from support.disturbed_calls import each_interruption
        signal.alarm(120)
        pool = vrampool.pool()
        pool.release_after = 30
        for _ in each_interruption(lambda: setattr(pool, "release_after", 60)):
            print(pool.release_after)
            pool.release_after = 30
        pool.release_after = None
        while _thread._count():
            time.sleep(0.01)
    """
    assert set(run_python(code).stdout.split()) - {"60"} == {"30", "None"}


@pytest.mark.parametrize(
    "exception", [KeyboardInterrupt(), SystemExit(3), TimeoutError("an alarm")], ids=repr
)
def test_a_handlers_exception_while_the_pool_looks_for_garbage_is_not_lost(pool, exception):
    def handle_signal(device):
        raise exception

    pool.limit = "4MiB"
    with providing(handle_signal), pool.allocate("4MiB"), pytest.raises(type(exception)) as caught:
        pool.allocate("4MiB")
    assert (caught.value, caught.value.__context__) == (exception, None)
    assert pool.allocate("4MiB").nbytes == 4 << 20


def test_an_interrupt_while_a_first_use_runs_short_leaves_the_variable_usable(pool):
    variable, pool.limit = vrampool.persistent("short", lambda: [1]), "4MiB"
    with (
        providing(lambda device: interrupt()),
        pool.allocate("4MiB"),
        pytest.raises(KeyboardInterrupt),
        variable.on_host("r"),
    ):
        pass
    assert values_of(variable) == {1}
    variable.clear()


def test_a_cache_that_fails_to_drain_is_reported_and_the_request_fails_as_usual(pool, monkeypatch):
    def fail(device):
        raise RuntimeError

    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    pool.limit = "4MiB"
    with providing(fail), pool.allocate("4MiB"), pytest.raises(MemoryError):
        pool.allocate("4MiB")
    monkeypatch.undo()
    assert reports == [RuntimeError]


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_default_handler")
def test_a_real_signal_ends_the_wait_for_another_threads_block():
    variable, is_open, may_close = new_variable(), threading.Event(), threading.Event()

    def hold_open():
        with variable.on_host("w") as array:
            array[...] = 2
            is_open.set()
            while not variable._waiters:
                may_close.wait(0.001)
            with variable._lock:  # which the waiter lets go of as it begins to wait
                press_ctrl_c()
            may_close.wait()

    (holder := threading.Thread(target=hold_open, daemon=True)).start()
    is_open.wait()
    with pytest.raises(KeyboardInterrupt), variable.on_host("rw") as array:
        array[...] = 3
    may_close.set()
    holder.join()
    assert on_another_thread(lambda: values_of(variable)) == {2}
    variable.clear()


@pytest.mark.usefixtures("_default_handler")
def test_after_a_real_signal_no_thread_of_a_staged_copy_still_writes(pool, monkeypatch):
    events, is_stopping, has_returned = [], threading.Event(), threading.Event()

    def slow_move(*_):
        while not is_stopping.is_set():  # a signal that comes just before a wait does not end it
            press_ctrl_c()
            is_stopping.wait(1)
        has_returned.wait(0.05)
        events.append("written")

    def leave(workers, *exception, stop=workers.Workers.__exit__):
        is_stopping.set()
        stop(workers, *exception)

    monkeypatch.setattr(ctypes, "memmove", slow_move)
    monkeypatch.setattr(workers.Workers, "__exit__", leave)
    with pytest.raises(KeyboardInterrupt):
        vrampool.copy(numpy.zeros(16 * KIB, "uint8"), pool.allocate(16 * KIB))
    events.append("returned")
    has_returned.set()
    assert (events[-2:], vrampool.pool("pinned").in_use) == (["written", "returned"], 0)
