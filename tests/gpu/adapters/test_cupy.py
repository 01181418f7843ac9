"""CuPy on the pool."""

import gc
import pickle
import threading
import weakref

import pytest
from support import MIB, run_python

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


@pytest.mark.new_process
def test_an_array_from_before_install_returns_to_its_own_pool():
    import cupy

    own_pool, older = cupy.get_default_memory_pool(), cupy.ones(MIB, "uint8")
    assert vrampool.install("cupy") == vrampool.install("cupy")
    newer = older + older
    assert (own_pool.used_bytes(), vrampool.stats().by_library) == (MIB, {"cupy": MIB})
    del older
    vrampool.free_unused()
    assert (own_pool.total_bytes(), int(newer.max())) == (0, 2)


@pytest.mark.new_process
def test_its_cache_from_before_install_goes_back_though_it_never_allocates_again():
    import cupy

    own_pool = cupy.get_default_memory_pool()
    cupy.empty(64 * MIB, "uint8")
    vrampool.install("cupy")
    assert own_pool.total_bytes() == 64 * MIB
    vrampool.free_unused()
    assert own_pool.total_bytes() == 0


def test_a_recycled_handle_does_not_get_a_dead_streams_block(cupy):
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
        def dawdle(sleep=time.sleep):
            is_inside.set()
            while True:
                sleep(0.001)
        class Lingering:  # gives the thread the time to ask for the GIL during the exit
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        sys.left = Lingering()
        cupy.get_default_memory_pool().{step} = dawdle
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
