"""Asking for memory back: who is asked, in what order, and on which thread."""

import ctypes
import threading
from pathlib import Path

import pytest
from support import MIB, providing, run_python
from support.building import flags, output_of

import vrampool
from vrampool import _core

LIBRARY = Path(vrampool.__file__).parent / "lib/libvrampool.so.1"
OK, OUT_OF_MEMORY = 0, 1


def status_without_gil(size):
    """ctypes lets go of the GIL, as PyTorch's operators do."""
    library, pointer = ctypes.CDLL(str(LIBRARY)), ctypes.c_void_p()
    status = library.vrampool_allocate(ctypes.byref(pointer), ctypes.c_size_t(size), 0, 0, None, 0, 0)
    assert library.vrampool_free(pointer, None, 0) == OK
    return status


def test_a_cache_that_gives_enough_spares_the_dearer_providers(pool):
    pool.limit = "16MiB"
    cache, collections = [pool.allocate(16 * MIB)], []
    with providing(lambda device: cache.clear()), providing(collections.append, _core.Cost.garbage):
        pool.allocate(16 * MIB).free()
    assert (cache, collections) == ([], [])


def test_what_the_collector_frees_into_a_cache_is_found_too(pool):
    pool.limit = "16MiB"
    garbage, cache = [pool.allocate(16 * MIB)], []
    with (
        providing(lambda device: cache.clear()),
        providing(lambda device: cache.append(garbage.pop()), _core.Cost.garbage),
    ):
        pool.allocate(16 * MIB).free()
    assert (garbage, cache) == ([], [])


def test_every_provider_is_asked_when_what_came_back_lies_in_pieces(pool):
    pool.limit = "16MiB"
    crumbs = [pool.allocate(MIB) for _ in range(16)]
    cache, garbage = [crumb for index, crumb in enumerate(crumbs) if index % 4], crumbs[::4]
    del crumbs
    with providing(lambda device: cache.clear()), providing(lambda _: garbage.clear(), _core.Cost.garbage):
        assert pool.allocate(8 * MIB).nbytes == 8 * MIB


def test_a_shortage_names_its_device_and_leaves_workspaces_alone():
    other, asked, dropped = vrampool.pool(device=1), [], []
    other.free_unused()
    other.limit = "4MiB"
    try:
        with (
            providing(asked.append),
            providing(dropped.append, _core.Cost.workspace),
            other.allocate(4 * MIB),
            pytest.raises(MemoryError),
        ):
            other.allocate(4 * MIB)
    finally:
        other.limit = None
    assert (set(asked), dropped) == ({1}, [])


def test_a_cache_is_emptied_for_a_thread_without_the_gil(pool):
    pool.limit = "16MiB"
    cache = [pool.allocate(16 * MIB)]
    assert status_without_gil(16 * MIB) == OUT_OF_MEMORY
    with providing(lambda device: cache.clear()):
        assert status_without_gil(16 * MIB) == OK


def test_no_finaliser_runs_for_a_thread_without_the_gil(pool):
    pool.limit = "16MiB"
    collections = []
    with pool.allocate(16 * MIB), providing(collections.append, _core.Cost.garbage):
        assert status_without_gil(16 * MIB) == OUT_OF_MEMORY
    assert collections == []


def test_a_cache_that_needs_a_lock_of_the_short_thread_does_not_hang_it(pool):
    pool.limit = "16MiB"
    lock, has_run = threading.Lock(), threading.Event()

    def give(device):
        with lock:
            has_run.set()

    with pool.allocate(16 * MIB), providing(give):
        with lock:
            assert status_without_gil(16 * MIB) == OUT_OF_MEMORY
            assert not has_run.is_set()
        assert has_run.wait(60)


def test_a_caller_that_holds_the_gil_and_waits_for_the_short_thread_does_not_hang(tmp_path):
    source = tmp_path / "joiner.cpp"
    source.write_text("""
        #include <vrampool.h>
        #include <thread>
        extern "C" int allocate_on_a_thread() {
          int status = -1;
          void* block;
          std::thread([&] { status = vrampool_allocate(&block, 16 << 20, 0, 0, nullptr, 0, 0); }).join();
          return status;
        }
    """)
    output_of("c++", "-shared", "-fPIC", source, "-o", tmp_path / "joiner.so", *flags())
    code = f"""
        import ctypes, time, vrampool
        vrampool.pool().limit = "16MiB"
        cache = [vrampool.pool().allocate("16MiB")]
        vrampool._core.add_provider(vrampool._core.Cost.cache, lambda device: cache.clear())
        print(ctypes.PyDLL({str(tmp_path / "joiner.so")!r}).allocate_on_a_thread())
        time.sleep(0.1)
        print(len(cache))
    """
    assert run_python(code).stdout.split() == [str(OUT_OF_MEMORY), "1"]
