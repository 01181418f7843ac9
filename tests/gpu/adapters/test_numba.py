"""Numba on the pool. It chooses its memory manager once, so each test has a process of its own."""

import textwrap

import pytest
from support import run_python

PRELUDE = """
import numpy, pytest, vrampool
from support import KIB, MIB
from support.endless import endless_stream
assert vrampool.install("numba")["numba"].state == "pooled"
from numba import cuda
from numba.cuda.cudadrv import driver

def held(kind="device"):
    return vrampool.stats(kind).by_library.get("numba", 0)
"""


def run(code, **variables):
    return run_python(PRELUDE + textwrap.dedent(code), **variables)


def test_an_array_holds_its_block_until_its_last_view_is_gone():
    result = run("""
        values = numpy.arange(MIB, dtype=numpy.float32)
        array = cuda.to_device(values)
        view = array[1000:][:500]
        del array
        other = cuda.to_device(numpy.zeros_like(values))
        assert held() == 8 * MIB
        assert (view.copy_to_host() == values[1000:1500]).all()
        del view, other
        assert held() == 0

        memory = cuda.current_context().memalloc(KIB).own()
        assert held() == KIB
        memory.free()
        assert held() == 0
        assert cuda.device_array(0).size == 0
        alive_at_exit = cuda.device_array(10)[2:], cuda.pinned_array(10), cuda.mapped_array(10)
    """)
    assert result.stderr == ""


def test_a_dropped_array_is_not_reused_while_a_kernel_reads_it():
    run("""
        import cupy

        source = '''extern "C" __global__ void read_late(volatile int* array, int* result) {
            for (long long start = clock64(); clock64() - start < 400000000;) {}
            *result = *array;
        }'''
        array, result = cuda.to_device(numpy.full(4 * MIB, 7, numpy.int32)), cupy.empty(1, cupy.int32)
        cuda.synchronize()
        address = numpy.uint64(array.__cuda_array_interface__["data"][0])
        with cupy.cuda.Stream(non_blocking=True) as slow:
            cupy.RawKernel(source, "read_late")((1,), (1,), (address, result))
        del array
        assert held() == 0
        taker = cuda.to_device(numpy.zeros(4 * MIB, numpy.int32))
        slow.synchronize()
        assert result.get().tolist() == [7]
    """)


def test_pinned_and_mapped_arrays_come_from_the_pinned_pool():
    run("""
        pinned, mapped = cuda.pinned_array(KIB, numpy.int32), cuda.mapped_array(KIB, numpy.int32)
        assert held("pinned") == 8 * KIB
        pinned[:] = numpy.arange(KIB)
        # Through the address that a kernel would use.
        cuda.cudadrv.driver.device_to_device(mapped.gpu_data, cuda.to_device(pinned), 4 * KIB)
        cuda.synchronize()
        tail = numpy.asarray(mapped)[10:]
        del pinned, mapped
        assert held("pinned") == 4 * KIB
        assert (tail == numpy.arange(10, KIB)).all()
        del tail
        assert held("pinned") == 0

        assert cuda.pinned_array(0).size == 0
        combined = cuda.current_context().memhostalloc(KIB, mapped=True, wc=True)
        assert (len(memoryview(combined)), held("pinned")) == (KIB, 0)
    """)


@pytest.mark.alone
def test_a_kernel_writes_managed_and_mapped_arrays():
    run("""
        if not hasattr(numpy, "row_stack"):  # NumPy 2.5 dropped it, and Numba's compiler still looks for it
            numpy.row_stack = lambda arrays: numpy.vstack(arrays)

        @cuda.jit
        def count(array):
            array[cuda.grid(1)] = cuda.grid(1) + 1

        managed, mapped = cuda.managed_array(5, numpy.int32), cuda.mapped_array(5, numpy.int32)
        assert held("managed") == 512
        count[1, 5](managed)
        count[1, 5](mapped)
        cuda.synchronize()
        assert managed.tolist() == mapped.tolist() == [1, 2, 3, 4, 5]
    """)


def test_running_out_raises_numbas_error_and_changes_nothing():
    run("""
        vrampool.pool().limit = 64 * MIB
        kept = cuda.device_array(16 * MIB, numpy.uint8)
        assert cuda.current_context().get_memory_info().free == 48 * MIB
        with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="numba asked .* numba 16") as caught:
            cuda.device_array(60 * MIB, numpy.uint8)
        assert caught.value.code.name == "CUDA_ERROR_OUT_OF_MEMORY"
        assert cuda.device_array(40 * MIB, numpy.uint8).size == 40 * MIB
    """)


@pytest.mark.parametrize("mapping", ["pages", "slabs"])
def test_the_driver_module_knows_each_arrays_own_size(mapping):
    code = """
        array, neighbour = (cuda.to_device(numpy.ones(10, numpy.int32)) for _ in range(2))
        driver.device_memset(array, 0, driver.device_memory_size(array))
        assert (array.copy_to_host().sum(), neighbour.copy_to_host().sum()) == (0, 10)
        mapped, large = cuda.mapped_array(10, numpy.int32), cuda.device_array(20 * MIB, numpy.uint8)
        others = array[2:], array.gpu_data, mapped, large, cuda.as_cuda_array(neighbour)
        assert list(map(driver.device_memory_size, others)) == [32, 40, 40, 20 * MIB, 40]
        for whole in (array, mapped, large):
            start, (low, high) = driver.device_pointer(whole), driver.device_extents(whole)
            assert int(driver.get_devptr_for_active_ctx(start)) == start
            assert low <= start < start + whole.nbytes <= high
            assert high - low == whole.nbytes or not vrampool.pool()._native.maps_pages
        assert driver.device_extents(large[MIB:]) == driver.device_extents(large)

        memory = cuda.current_context().memalloc(KIB)
        memory.memset(1), memory.view(512).memset(2)
        driver.device_to_host(back := numpy.empty(KIB, numpy.uint8), memory, KIB)
        assert back.tolist() == [1] * 512 + [2] * 512
        memory.free()
        with pytest.raises(RuntimeError):
            memory.free()
        with cuda.pinned(back), cuda.mapped(twos := numpy.full(KIB, 2)) as on_device:
            assert driver.device_memory_size(on_device) >= twos.nbytes
    """
    run(code, VRAMPOOL_MAPPING=mapping)


def test_a_context_that_the_program_wraps_is_pooled():
    run("""
        from cuda.bindings import driver as bindings

        handle, device = cuda.current_context().handle, bindings.CUdevice(0)
        memory = driver.Context(device, handle).memalloc(KIB)
        assert held() == KIB

        parameters = [None] if bindings.CUDA_VERSION >= 13000 else []
        _, other = bindings.cuCtxCreate(*parameters, 0, device)
        elsewhere = driver.Context(device, other).memalloc(KIB)
        elsewhere.memset(7)
        driver.device_to_host(back := numpy.empty(KIB, numpy.uint8), elsewhere, KIB)
        assert (held(), set(back.tolist())) == (2 * KIB, {7})
    """)


def test_its_list_of_frees_counts_and_clearing_it_gives_memory_back():
    run("""
        pending = cuda.current_context().memory_manager.deallocations
        with cuda.defer_cleanup():
            for _ in range(12):
                cuda.device_array(8 * MIB, numpy.uint8)
            cuda.pinned_array(8 * MIB, numpy.uint8)
            pending.clear()
            assert len(pending) == 13 and vrampool.pool().reserved > 0
        pending.clear()
        assert (len(pending), vrampool.pool().reserved, vrampool.pool("pinned").reserved) == (0, 0, 0)
    """)


def test_beside_an_endless_stream_it_waits_only_where_numba_would():
    run("""
        def churn(count, size=8 * MIB):
            for _ in range(count):
                cuda.device_array(size, numpy.uint8)

        churn(10, KIB), cuda.pinned_array(KIB)  # Numba flushes at the eleventh, of any kind
        with endless_stream():
            churn(10)
            with cuda.defer_cleanup():
                churn(30), cuda.pinned_array(MIB), cuda.mapped_array(MIB)
    """)


def test_ahead_of_a_slow_stream_it_holds_no_more_than_numba_would():
    run("""
        import cupy

        spin = cupy.RawKernel(
            'extern "C" __global__ void spin() { for (auto end = clock64() + 9000000; clock64() < end;); }',
            "spin",
        )
        with cupy.cuda.Stream(non_blocking=True):
            for _ in range(100):
                array = cuda.device_array(16 * MIB, numpy.uint8)
                spin((1,), (1,), ())
                del array
        assert vrampool.stats().peak_reserved <= 11 * 16 * MIB
    """)


def test_choosing_another_manager_under_a_limit_warns():
    code = """
        cuda.set_memory_manager(driver.NumbaCUDAMemoryManager)
        with pytest.warns(RuntimeWarning, match="left numba .* limit does not cover it"):
            cuda.device_array(1)
    """
    run(code, VRAMPOOL_LIMIT="1GiB")


def test_cupy_gets_what_numba_dropped():
    run("""
        vrampool.install("cupy", limit="1GiB")
        import cupy

        array = cuda.device_array(900 * MIB, numpy.uint8)
        del array
        taken = cupy.empty(900 * MIB, cupy.uint8)
        assert vrampool.stats().by_library == {"numba": 0, "cupy": 900 * MIB}
    """)


def test_close_gives_back_unused_memory_and_leaves_the_pool_working():
    run("""
        kept = cuda.to_device(numpy.arange(100))
        cuda.device_array(64 * MIB, numpy.uint8), cuda.pinned_array(100)
        cuda.close()
        assert vrampool.pool().reserved <= 8 * MIB
        pinned = cuda.pinned_array(100, numpy.int64)
        kept.copy_to_host(pinned)
        assert cuda.to_device(pinned).copy_to_host().tolist() == list(range(100))
    """)


def test_ipc_on_mapped_pages_with_no_watch_names_the_way_out():
    code = """
        with pytest.raises(vrampool.Error, match="VRAMPOOL_MAPPING=slabs"):
            cuda.device_array(1000)[10:].get_ipc_handle()
    """
    run(code, VRAMPOOL_INTERCEPT="0")


def test_its_memory_figures_stay_in_bounds_under_overflow():
    run("""
        vrampool.install(limit="64MiB", overflow="256MiB")
        arrays = [cuda.device_array(32 * MIB, numpy.uint8) for _ in range(6)]
        assert vrampool.stats().overflow > 0 == cuda.current_context().get_memory_info().free
    """)


def test_ipc_works_on_slabs():
    run(
        '''
        import ctypes
        from support import run_python

        before, array = cuda.to_device(numpy.zeros(1000)), cuda.to_device(numpy.arange(1000))
        cuda.synchronize()
        # As bytes, because Numba can't pickle a handle under every release of cuda.bindings.
        sent = cuda.current_context().get_ipc_handle(array[10:].gpu_data)
        run_python(f"""
            import ctypes, numpy
            from cuda.bindings.driver import CUipcMemHandle
            from numba import cuda

            handle = CUipcMemHandle()
            ctypes.memmove(handle.getPtr(), {ctypes.string_at(sent.handle.getPtr(), 64)!r}, 64)
            received = cuda.IpcHandle(None, handle, {sent.size}, offset={sent.offset})
            array = received.open_array(cuda.current_context(), 990, numpy.dtype(numpy.int64))
            assert array.copy_to_host().tolist() == list(range(10, 1000))
            received.close()
        """)
        ''',
        VRAMPOOL_MAPPING="slabs",
    )


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("cuda.device_array(1)", "initialised CUDA already"),
        ("cuda.set_memory_manager(type('Own', (NumbaCUDAMemoryManager,), {}))", "another memory manager"),
    ],
)
def test_too_late_it_keeps_its_own_allocator(before, cause):
    run_python(f"""
        import numpy, pytest, vrampool
        from numba import cuda
        from numba.cuda.cudadrv.driver import NumbaCUDAMemoryManager
        {before}
        with pytest.raises(vrampool.Error, match="can't put numba on the pool: .*{cause}"):
            vrampool.install("numba")
        array = cuda.to_device(numpy.arange(3))
        assert (array.copy_to_host().tolist(), vrampool.pool().in_use) == ([0, 1, 2], 0)
    """)
