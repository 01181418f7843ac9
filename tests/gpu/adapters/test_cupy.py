"""CuPy on the pool."""

import gc
import io
import json
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import MIB, run_python
from support.endless import endless_stream

import vrampool

SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long end = clock64() + cycles; clock64() < end;);
}"""


def test_its_default_pool_answers_from_ours(cupy):
    default = cupy.get_default_memory_pool()
    array, other = cupy.empty(32 * MIB, "uint8"), vrampool.pool().allocate(8 * MIB)
    cupy.empty(16 * MIB, "uint8")
    assert (default.used_bytes(), default.free_bytes(), default.total_bytes()) == (
        32 * MIB,
        16 * MIB,
        48 * MIB,
    )
    default.free_all_blocks()
    assert (default.total_bytes(), vrampool.pool().reserved) == (array.nbytes, array.nbytes + other.nbytes)
    assert isinstance(default, cupy.cuda.MemoryPool)


@pytest.mark.new_process(CUPY_GPU_MEMORY_LIMIT=str(64 * MIB))
def test_its_own_limit_caps_its_own_bytes_and_raises_its_own_class(cupy):
    other = vrampool.pool().allocate(200 * MIB)
    with pytest.raises(
        cupy.cuda.memory.OutOfMemoryError, match=r"python 200\.00 MiB.*cupy's own limit"
    ) as failure:
        cupy.empty(65 * MIB, "uint8")
    assert isinstance(pickle.loads(pickle.dumps(failure.value)), MemoryError)
    cycle = [cupy.empty(60 * MIB, "uint8")]
    cycle.append(cycle)
    del cycle
    assert cupy.ones(60 * MIB, "uint8").max() == 1
    cupy.get_default_memory_pool().set_limit(0)
    assert cupy.empty(other.nbytes, "uint8").nbytes == other.nbytes


@pytest.mark.new_process(CUPY_GPU_MEMORY_LIMIT="0.1%")
def test_every_way_to_set_its_limit_works(cupy):
    pool, card = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()[1]
    for settings, limit in [(None, card // 1000), ({"size": MIB}, MIB), ({"fraction": 0.002}, card // 500)]:
        if settings:
            pool.set_limit(**settings)
        kept = cupy.empty(limit - 1024, "uint8")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(2048, "uint8")
        del kept
        assert pool.total_bytes() <= pool.get_limit() == limit
    for settings in ({"size": -1}, {"fraction": 2}, {"size": 1, "fraction": 0.5}):
        with pytest.raises(ValueError, match=r"range|one time"):
            pool.set_limit(**settings)
    pool.set_limit()
    assert (pool.get_limit(), cupy.empty(2 * limit, "uint8").nbytes) == (0, 2 * limit)


def test_its_pools_and_their_memory_have_all_that_cupys_have(cupy):
    pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    assert cupy.cuda.get_allocator() == pool.malloc
    assert pool.malloc.__self__ is pool
    pointer = pool.malloc(size=1000)
    memory = pointer.mem
    assert {name for name in dir(cupy.cuda.memory.PooledMemory) if name[0] != "_"} <= set(dir(memory))
    assert (memory.ptr, memory.size, memory.device.id, memory.identity) == (pointer.ptr, 1024, 0, "Memory")
    memory.note = "programs keep things on it"
    memory.free(), memory.free()
    assert (pool.malloc(0).ptr, pool.used_bytes(), pool.n_free_blocks()) == (0, 0, 1)
    with pytest.deprecated_call():
        pool.free_all_free()
    assert (pool.n_free_blocks(), pool.total_bytes()) == (0, 0)

    block = pinned.malloc(1000)
    assert isinstance(block.mem, cupy.cuda.PinnedMemory)
    assert block.mem.pool() is pinned
    assert (block.size(), int(block.mem), pinned.malloc(0).ptr) == (1024, block.ptr, 0)
    block.mem.free()
    assert (vrampool.pool("pinned").in_use, pinned.n_free_blocks()) == (0, 1)
    pinned.free_all_blocks()
    assert (vrampool.pool("pinned").reserved, pinned.n_free_blocks()) == (0, 0)

    for malloc in (pool.malloc, pinned.malloc):
        for size, error in [(-1, OverflowError), ("1", TypeError), (None, TypeError)]:
            with pytest.raises(error):
                malloc(size)


def test_memory_hooks_hear_of_every_block(cupy):
    from cupy.cuda import memory_hooks

    with memory_hooks.DebugPrintHook(log := io.StringIO()), memory_hooks.LineProfileHook() as profile:
        address = cupy.empty(8 * MIB, "uint8").data.ptr
        cupy.empty(8 * MIB, "uint8")
    events = list(map(json.loads, log.getvalue().splitlines()))
    assert [event["hook"] for event in events] == ["alloc", "malloc", "free", "malloc", "free"]
    assert {(event["mem_ptr"], event["mem_size"]) for event in events} == {(address, 8 * MIB)}
    profile.print_report(file=(report := io.StringIO()))
    assert "_root (16.00MB, 8.00MB)" in report.getvalue()


def test_an_array_that_an_exception_drops_on_a_new_thread_leaves_the_exception_alone(cupy):
    arrays = [cupy.empty(8)]
    with ThreadPoolExecutor(1) as thread, pytest.raises(ZeroDivisionError):
        thread.submit(lambda: (arrays.pop(), 1 / len(arrays))).result()


@pytest.mark.new_process
def test_what_the_program_kept_from_before_install_works_or_warns():
    import cupy

    pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    allocator, pin, set_limit = cupy.cuda.get_allocator(), pinned.malloc, pool.set_limit
    older, older_pinned = cupy.full(8 * MIB, 1, "uint8"), cupy.cuda.alloc_pinned_memory(MIB)
    set_limit(24 * MIB)
    with pytest.warns(RuntimeWarning, match="took set_limit from CuPy's pool before install"):
        assert vrampool.install("cupy") == vrampool.install("cupy")
    cupy.cuda.set_allocator(allocator)
    cupy.cuda.set_pinned_memory_allocator(pin)
    with cupy.cuda.using_allocator(allocator):
        newer = [older + older]
    newer += [older + older, cupy.cuda.alloc_pinned_memory(MIB)]
    assert (pool.used_bytes(), vrampool.stats().by_library) == (24 * MIB, {"cupy": 16 * MIB})
    assert vrampool.pool("pinned").in_use == MIB
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(MIB, "uint8")
    del older, older_pinned
    assert (cupy.empty(8 * MIB, "uint8").size, newer[0][-1].item()) == (8 * MIB, 2)
    del newer
    pool.free_all_blocks(), pinned.free_all_blocks()
    assert (pool.total_bytes(), pinned.n_free_blocks()) == (0, 0)


@pytest.mark.new_process
def test_its_cache_from_before_install_goes_back_though_it_never_allocates_again():
    import cupy

    pool = cupy.get_default_memory_pool()
    cupy.empty(64 * MIB, "uint8")
    vrampool.install("cupy")
    assert pool.total_bytes() == 64 * MIB
    vrampool.free_unused()
    assert pool.total_bytes() == 0


@pytest.mark.new_process(VRAMPOOL_LIMIT="1GiB")
def test_leaving_the_pool_under_a_limit_warns(cupy):
    with pytest.warns(RuntimeWarning, match="left cupy .* limit does not cover it"):
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
    kept = cupy.empty(MIB)
    assert (vrampool.install()["cupy"].state, vrampool.pool().in_use, kept.size) == ("left out", 0, MIB)


def test_beside_an_endless_stream_uploads_neither_wait_nor_grow(cupy):
    on_host = numpy.ones(32 * MIB, "uint8")

    def upload(count):
        for number in range(count):
            on_host[-1] = number
            assert (cupy.asarray(on_host) + 1)[-1].item() == number + 1

    with cupy.cuda.Stream(non_blocking=True):
        upload(2)
        with endless_stream():
            upload(40)
            assert vrampool.stats().peak_reserved <= 72 * MIB
            assert 32 * MIB <= vrampool.stats("pinned").peak_reserved <= 72 * MIB


def test_beside_an_endless_stream_a_new_stream_for_each_request_takes_no_new_memory(cupy):
    handles = set()

    def serve(count):
        for number in range(count):
            with cupy.cuda.Stream(non_blocking=True):
                handles.add(cupy.cuda.get_current_stream().ptr)
                result = cupy.full(32 * MIB, number, "uint8") + 1
                assert result[-1].item() == number + 1

    serve(2)
    with endless_stream():
        serve(100)
        # CuPy's own cache keeps up to three arrays for each handle that the driver deals out.
        assert vrampool.stats().peak_reserved <= len(handles) * 100 * MIB


@pytest.mark.filterwarnings("ignore:Using synchronous transfer")
@pytest.mark.new_process(VRAMPOOL_PINNED_LIMIT="16MiB")
def test_beside_an_endless_stream_it_waits_no_more_for_a_full_pinned_pool_or_an_empty_cache(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, endless_stream():
        vrampool.pool().allocate(64 * MIB, stream).free()
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        assert cupy.asarray(numpy.ones(32 * MIB, "uint8"))[-1].item() == 1


@pytest.mark.alone  # on a crowded card, the kernel may end before the host has made the next stream
def test_a_recycled_handle_does_not_get_the_block_of_a_dead_stream_that_still_works(cupy):
    spin = cupy.RawKernel(SPIN, "spin")
    spin((1,), (1,), (0,))
    cupy.full(8, 1, "uint8")
    with cupy.cuda.Stream(non_blocking=True) as dying:
        block = cupy.empty(64 * MIB, "uint8")
        spin((1,), (1,), (500_000_000,))
        block.fill(1)
    address, handle = block.data.ptr, dying.ptr
    del block, dying
    with cupy.cuda.Stream(non_blocking=True) as heir:
        successor = cupy.full(64 * MIB, 2, "uint8")
    cupy.cuda.Device().synchronize()
    assert successor.data.ptr != address, f"handles {handle:#x} and {heir.ptr:#x}"
    assert successor.min() == 2


def test_an_array_outlives_its_stream_and_is_dropped_on_another_thread(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [cupy.ones(MIB)]
    alive = weakref.ref(stream)
    del stream
    assert alive() is None
    thread = threading.Thread(target=arrays.clear)
    thread.start()
    thread.join()
    assert vrampool.free_unused().reserved == 0


def test_a_graph_keeps_its_temporaries_and_what_was_freed_during_it(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        older = cupy.ones(MIB, "float32")
        (older * 2 + 1) * 3
        stream.begin_capture()
        result = (older * 2 + 1) * 3
        del older
        vrampool.free_unused()
        graph = stream.end_capture()
        newcomers = [cupy.full(MIB, 7, "float32") for _ in range(8)]
        assert vrampool.free_unused().pending >= 8 * MIB
        for _ in range(3):
            graph.launch(stream)
        assert result.min() == result.max() == 9
        assert all((array == 7).all() for array in newcomers)
        del graph, result, newcomers
        gc.collect()
        assert vrampool.free_unused().reserved == 0


def test_a_capture_under_a_limit_stays_valid_and_an_abandoned_one_gives_its_memory_back(cupy):
    vrampool.pool().limit = "256MiB"
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.empty(200 * MIB, "uint8").fill(1)
        stream.synchronize()
        stream.begin_capture()
        cupy.empty(240 * MIB, "uint8").fill(2)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(250 * MIB, "uint8"), cupy.empty(250 * MIB, "uint8")
        stream.end_capture().launch(stream)
        stream.synchronize()
        assert vrampool.free_unused().reserved == 0

        stream.begin_capture()
        cupy.empty(64 * MIB, "uint8").fill(3)
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            stream.synchronize()
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            stream.end_capture()
        assert vrampool.free_unused().reserved == 0


@pytest.mark.parametrize("step", ["_apply_limit", "total_bytes"])
def test_exit_is_silent_while_a_daemon_thread_is_inside_the_hook(step):
    code = f"""
        import sys, threading, time, vrampool
        vrampool.install("cupy")
        import cupy
        is_inside = threading.Event()
        def dawdle(pool, sleep=time.sleep):
            is_inside.set()
            while True:
                sleep(0.001)
        class Lingering:  # gives the thread the time to ask for the GIL during the exit
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        sys.left = Lingering()
        type(cupy.get_default_memory_pool()).{step} = dawdle
        threading.Thread(target=cupy.empty, args=[1 << 42], daemon=True).start()
        is_inside.wait()
        sys.exit(7)
    """
    result = run_python(code, check=False)
    assert (result.returncode, result.stderr) == (7, "")


@pytest.mark.alone
def test_a_shortage_inside_a_pytorch_operator_empties_the_cache_from_before_install():
    run_python("""
        import cupy, torch, vrampool
        cupy.empty(cupy.cuda.runtime.memGetInfo()[0] // 10 * 7, "uint8")
        cached = cupy.get_default_memory_pool().free_bytes()
        vrampool.install("torch", "cupy")
        assert torch.ones(cached // 4, device="cuda")[-1].item() == 1
    """)
