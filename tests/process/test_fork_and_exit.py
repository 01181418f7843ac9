"""Forking and exiting in the middle of things."""

import textwrap

import pytest
from support import run_python

BUSY = """
import gc, os, signal, sys, threading, time, warnings
import numpy, vrampool
from support import MIB, Stream, simulator
from vrampool._transfer import copy
from vrampool._transfer import pinning
from vrampool._transfer import staging
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
signal.alarm(60)
copy._WORTH_STAGING, staging._SLOT = 8192, 4096
pool, array = vrampool.pool(), numpy.ones(32768, "uint8")
variable = vrampool.persistent("busy", lambda: numpy.ones(8))
"""


def run_busy(code, **options):
    return run_python(BUSY + textwrap.dedent(code), **options)


def test_a_child_never_waits_for_a_lock_of_its_parents_threads():
    code = """
        pool.release_after = 5
        with vrampool.pin(array):
            view = vrampool.device_view(array)
        is_held = threading.Event()
        def hold_everything():
            with variable.on_host("rw"), variable._lock, pinning._lock, pool._idle_release._lock:
                is_held.set()
                time.sleep(60)
        threading.Thread(target=hold_everything, daemon=True).start()
        is_held.wait()
        if os.fork() == 0:
            signal.alarm(30)
            for use in (
                variable.on_host("r").__enter__,
                variable.on_device("r").__enter__,
                vrampool.pin(array).__enter__,
                lambda: vrampool.device_view(array),
                lambda: setattr(pool, "release_after", 1),
                vrampool.free_unused,
            ):
                try:
                    use()
                except vrampool.Error as error:
                    print("forked" in str(error))
            del view
            vrampool.clear_persistent()
            sys.exit()
        print(os.wait()[1])
    """
    result = run_busy(code)
    assert (result.stdout.split(), result.stderr) == (["True"] * 6 + ["0"], "")


def test_a_child_can_install_while_its_parents_thread_does():
    code = """
        import os, signal, sys, threading, time, types, warnings
        from vrampool._adapters import install
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
        is_hooking, parent = threading.Event(), os.getpid()
        def hook():
            is_hooking.set()
            time.sleep(60 * (os.getpid() == parent))
            return "pooled", ""
        sys.modules["cupy"] = sys.modules["vrampool._adapters.cupy"] = types.ModuleType("cupy")
        sys.modules["cupy"].hook, install._obstacle = hook, lambda library: None
        sys.modules["cupy"].check = lambda: None
        threading.Thread(target=install.install, args=["cupy"], daemon=True).start()
        is_hooking.wait()
        if os.fork() == 0:
            signal.alarm(30)
            sys.exit(install.install("cupy")["cupy"].state != "pooled")
        print(os.wait()[1])
    """
    assert run_python(code).stdout == "0\n"


def test_a_child_leaves_inherited_blocks_quietly_and_the_parent_goes_on(tmp_path):
    code = """
        from support.disturbed_calls import open_on_device
        pool.release_after, slow, trace = 0, Stream(held=True), os.environ["TRACE"]
        with vrampool.record(trace, lines=True), vrampool.check_leaks(), vrampool.pin(array):
            with pool.allocate(32768, slow) as block, open_on_device(variable, "rw", slow, Stream()) as kept:
                vrampool.copy(block, array, stream=slow)
                simulator.fill(kept._layout.ptr, 64, 0, slow.ptr)
                if child := os.fork():
                    print(os.wait()[1], set(block.read()))
        if child:
            with variable.on_host("r") as values:
                print(values.sum(), open(trace).read().count(",32768,"))
    """
    result = run_busy(code, TRACE=str(tmp_path / "trace.csv"))
    assert (result.stdout.split(), result.stderr) == (["0", "{1}", "0.0", "1"], "")
    assert [path.name for path in tmp_path.iterdir()] == ["trace.csv"]


DAEMONS = {
    "allocating": "pool.allocate(8 * MIB, Stream()).write(b'x'); pool.free_unused()",
    "staging": "vrampool.copy(block := pool.allocate(32768), array); vrampool.copy(array.copy(), block)",
    "pinning": "with vrampool.pin(mine := array.copy()): vrampool.device_view(mine)",
    "taking turns": "with variable.on_device('rw'): time.sleep(0)",
    "collecting": "with contextlib.suppress(MemoryError): Slow().tie(); managed.allocate(4 * MIB)",
    "dropping streams": "pool.allocate(8, Slow())",
}


@pytest.mark.parametrize("work", DAEMONS)
def test_exit_is_silent_while_daemon_threads_work(work, tmp_path):
    code = f"""
        import contextlib
        class Slow(Stream):
            def tie(self):
                self.cycle = self
            def __del__(self):
                time.sleep(0.001)
        class Lingering:  # gives each daemon thread the time to ask for the GIL during the exit
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        def suspended():
            trace = os.environ["TRACE"]
            with vrampool.pin(array), vrampool.record(trace, lines=True), vrampool.check_leaks():
                yield vrampool.device_view(array)
        def work(has_begun):
            while True:
                {DAEMONS[work]}
                has_begun.set()

        managed, slow, pool.release_after = vrampool.pool("managed"), Stream(held=True), 0
        managed.limit = "4MiB"
        left = sys.left = [Lingering(), managed.allocate(4 * MIB), generator := suspended(), next(generator)]
        vrampool.copy(pool.allocate(32768, slow), array, stream=slow)
        del left, generator
        for _ in range(3):
            threading.Thread(target=work, args=[has_begun := threading.Event()], daemon=True).start()
            has_begun.wait()
        sys.exit(7)
    """
    result = run_busy(code, check=False, TRACE=str(tmp_path / "trace.csv"))
    assert (result.returncode, result.stdout, result.stderr) == (7, "", "")


def test_staged_copies_work_at_every_stage_of_the_exit():
    code = """
        import atexit
        def round_trip(when):
            back, block = numpy.zeros_like(array), pool.allocate(array.nbytes)
            with vrampool.pin(back[:4096]):  # so that only staging can do it
                vrampool.copy(block, array)
                vrampool.copy(back, block)
            print(when, back.all())
        def after_the_main_thread():
            threading.main_thread().join()
            round_trip("thread")
        atexit.register(round_trip, "handler")
        threading.Thread(target=after_the_main_thread).start()
    """
    result = run_busy(code)
    assert (result.stdout.splitlines(), result.stderr) == (["thread True", "handler True"], "")
