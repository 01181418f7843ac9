"""RMM on the pool, each test in a process of its own."""

import textwrap
from importlib.util import find_spec

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not find_spec("rmm"), reason="RMM is not installed")

PRELUDE = """
import pytest, vrampool
from support import KIB, MIB
from support.endless import endless_stream
assert vrampool.install("rmm")["rmm"].state == "pooled"
import rmm
from rmm.pylibrmm.stream import Stream

def held():
    return vrampool.stats().by_library.get("rmm", 0)
"""


def run(code):
    return run_python(PRELUDE + textwrap.dedent(code))


def test_buffers_come_from_the_pool_and_go_back():
    result = run("""
        from concurrent.futures import ThreadPoolExecutor

        data = bytes(range(256)) * 4
        buffer = rmm.DeviceBuffer.to_device(data)
        copy = buffer.copy()
        assert (held(), copy.tobytes()) == (2 * KIB, data)
        copy.resize(MIB)
        assert (held(), copy.tobytes()[:KIB]) == (KIB + MIB, data)
        with ThreadPoolExecutor(1) as thread:
            elsewhere = thread.submit(lambda: rmm.DeviceBuffer(size=KIB, stream=Stream())).result()
        assert held() == 2 * KIB + MIB
        del buffer, copy, elsewhere
        assert (rmm.DeviceBuffer(size=0).size, held()) == (0, 0)

        with rmm.statistics.statistics():
            alive_at_exit = rmm.DeviceBuffer(size=KIB)
            assert rmm.statistics.get_statistics().current_bytes == held() == KIB
    """)
    assert result.stderr == ""


def test_a_block_is_reused_at_once_only_by_the_stream_that_freed_it():
    run("""
        resource, first, second = rmm.mr.get_per_device_resource(0), Stream(), Stream()
        start = resource.allocate(8 * MIB, first)
        resource.deallocate(start, 8 * MIB, first)
        assert resource.allocate(8 * MIB, first) == start

        import cupy

        source = '''extern "C" __global__ void write_late(char* block) {
            for (long long start = clock64(); clock64() - start < 400000000;) {}
            *block = 7;
        }'''
        with cupy.cuda.Stream.from_external(second) as slow:
            cupy.RawKernel(source, "write_late")((1,), (1,), (cupy.uint64(start),))
        resource.deallocate(start, 8 * MIB, second)
        resource.allocate(8 * MIB, first)
        assert slow.done and vrampool.pool().reserved == 8 * MIB, "as after cudaFree"
    """)


def test_beside_an_endless_stream_it_neither_waits_nor_grows():
    run("""
        from rmm.pylibrmm.stream import DEFAULT_STREAM

        resource, stream = rmm.mr.get_per_device_resource(0), Stream()
        with endless_stream():
            for _ in range(40):
                rmm.DeviceBuffer(size=32 * MIB, stream=stream)
                resource.deallocate(resource.allocate(32 * MIB, stream), 32 * MIB, DEFAULT_STREAM)
                DEFAULT_STREAM.synchronize()
            assert vrampool.stats().peak_reserved <= 64 * MIB, vrampool.stats()
    """)


def test_replacing_the_pool_under_a_limit_warns():
    run("""
        vrampool.pool().limit = "1GiB"
        with pytest.warns(RuntimeWarning, match="left rmm .* limit does not cover it"):
            rmm.reinitialize()
    """)


def test_running_out_raises_rmms_error():
    run("""
        vrampool.pool().limit = 64 * MIB
        with pytest.raises(MemoryError, match="out_of_memory.*rmm asked"):
            rmm.DeviceBuffer(size=65 * MIB)
        assert rmm.DeviceBuffer(size=60 * MIB).size == 60 * MIB
    """)


def test_an_earlier_buffer_goes_back_to_the_resource_that_made_it():
    result = run_python("""
        import rmm, vrampool

        early = rmm.DeviceBuffer.to_device(b"early")
        vrampool.install("rmm")
        late = rmm.DeviceBuffer.to_device(early.tobytes())
        del early
        assert (late.tobytes(), vrampool.pool().in_use) == (b"early", 512)
    """)
    assert result.stderr == ""


def test_a_resource_that_the_program_chose_is_kept():
    run_python("""
        import pytest, rmm, vrampool

        rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 20)
        with pytest.raises(vrampool.Error, match="can't put rmm on the pool: .*PoolMemoryResource"):
            vrampool.install("rmm")
        buffer = rmm.DeviceBuffer.to_device(b"own")
        assert (buffer.tobytes(), vrampool.pool().in_use) == (b"own", 0)
    """)


def test_a_buffer_may_outlive_its_stream():
    result = run("""
        from types import SimpleNamespace
        from cupy.cuda import runtime

        handles = [runtime.streamCreate() for _ in range(50)]
        streams = [Stream(SimpleNamespace(__cuda_stream__=lambda h=handle: (0, h))) for handle in handles]
        buffers = [rmm.DeviceBuffer(size=MIB, stream=stream) for stream in streams]
        for handle in handles:
            runtime.streamDestroy(handle)
        del buffers
        assert (held(), vrampool.free_unused().reserved) == (0, 0)
    """)
    assert result.stderr == ""
