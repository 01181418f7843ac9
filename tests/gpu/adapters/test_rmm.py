"""RMM on the pool, each test in a process of its own."""

import textwrap
from importlib.util import find_spec

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not find_spec("rmm"), reason="RMM is not installed")

PRELUDE = """
import pytest, vrampool
from support import KIB, MIB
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
        assert (held(), copy.tobytes()) == (2 * KIB, data), vrampool.stats()
        vrampool.record_stream(copy, 0)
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


def test_a_free_waits_for_every_stream_as_that_of_its_own_resource_does():
    run('''
        import cupy

        source = """extern "C" __global__ void write_late(char* block) {
            for (long long start = clock64(); clock64() - start < 400000000;) {}
            *block = 7;
        }"""
        buffer = rmm.DeviceBuffer(size=8 * MIB, stream=Stream())
        with cupy.cuda.Stream(non_blocking=True) as slow:
            cupy.RawKernel(source, "write_late")((1,), (1,), (cupy.uint64(buffer.ptr),))
        del buffer
        assert slow.done
        assert rmm.DeviceBuffer(size=8 * MIB).size == vrampool.stats().peak_reserved
    ''')


def test_other_libraries_plain_memory_stays_with_the_driver():
    run("""
        import cupy

        array = cupy.ones(8 * MIB)
        assert (vrampool.pool().in_use, sum(vrampool.stats().outside.values()) >= array.nbytes) == (0, True)
    """)


def test_running_out_raises_rmms_error():
    run("""
        vrampool.pool().limit = 64 * MIB
        with pytest.raises(MemoryError, match="out_of_memory"):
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


def test_a_pool_of_rmms_own_lies_within_ours():
    run("""
        rmm.reinitialize(pool_allocator=True, initial_pool_size=16 * MIB)
        buffer = rmm.DeviceBuffer.to_device(b"own")
        assert (buffer.tobytes(), held()) == (b"own", 16 * MIB)
        with pytest.raises(ValueError, match="not a live block"):
            vrampool.record_stream(buffer, 0)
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
