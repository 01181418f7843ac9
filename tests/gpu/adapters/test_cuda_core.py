"""cuda.core on the pool, each test in a process of its own."""

import textwrap

from support import run_python

PRELUDE = """
import ctypes, pytest, vrampool
from support import KIB, MIB
from support.endless import endless_stream
assert vrampool.install("cuda.core")["cuda.core"].state == "pooled"
from cuda import core

device = core.Device()
device.set_current()
stream = device.create_stream()

def held():
    return vrampool.stats().by_library.get("cuda.core", 0)

def contents(buffer):
    host = core.LegacyPinnedMemoryResource().allocate(buffer.size, stream=stream)
    buffer.copy_to(host, stream=stream)
    stream.sync()
    return ctypes.string_at(int(host.handle), host.size)
"""


def run(code):
    return run_python(PRELUDE + textwrap.dedent(code))


def test_buffers_come_from_the_pool_and_go_back():
    result = run("""
        buffer = device.allocate(MIB, stream=stream)
        buffer.fill(7, stream=stream)
        copy = buffer.copy_to(stream=stream)
        assert (held(), contents(copy)) == (2 * MIB, bytes([7]) * MIB), vrampool.stats()
        assert (buffer.device_id, buffer.is_device_accessible, buffer.is_host_accessible) == (0, True, False)
        assert buffer.__dlpack_device__() == (2, 0)
        buffer.close()
        del copy
        device.allocate(0, stream=device.default_stream).close()
        assert held() == 0
        alive_at_exit = device.allocate(KIB, stream=stream)
    """)
    assert result.stderr == ""


def test_a_free_on_another_stream_waits_for_that_stream():
    run("""
        import cupy

        source = '''extern "C" __global__ void spin() {
            for (long long start = clock64(); clock64() - start < 400000000;) {}
        }'''
        slow = device.create_stream()
        buffer, result = device.allocate(MIB, stream=stream), device.allocate(MIB, stream=slow)
        buffer.fill(7, stream=stream)
        stream.sync()
        with cupy.cuda.Stream.from_external(slow):
            cupy.RawKernel(source, "spin")((1,), (1,), ())
        buffer.copy_to(result, stream=slow)
        buffer.close(slow)
        taker = device.allocate(MIB, stream=stream)
        taker.fill(9, stream=stream)
        slow.sync()
        assert contents(result) == bytes([7]) * MIB
    """)


def test_beside_an_endless_stream_it_neither_waits_nor_grows():
    run("""
        reader = device.create_stream()

        def churn(count):
            for number in range(count):
                buffer = device.allocate(32 * MIB, stream=stream)
                buffer.fill(number, stream=stream)
                reader.wait(stream)
                buffer.close(reader if number % 2 else None)
                reader.sync()

        churn(2)
        with endless_stream():
            churn(40)
            assert vrampool.stats().peak_reserved <= 64 * MIB
    """)


def test_streams_take_turns_with_one_block_beside_an_endless_stream():
    run("""
        streams = [device.create_stream() for _ in range(20)]
        device.allocate(8 * MIB, stream=stream).fill(0, stream=stream)
        with endless_stream():
            for each in streams:
                device.allocate(8 * MIB, stream=each).close(each)
                each.sync()
            assert vrampool.stats().peak_reserved <= 32 * MIB
    """)


def test_a_graph_is_not_invalidated_and_keeps_what_was_made_in_it():
    run("""
        result = device.allocate(4 * MIB, stream=stream)
        device.allocate(4 * MIB, stream=stream).close(stream)
        stream.sync()
        builder = device.create_graph_builder().begin_building()
        vrampool.free_unused()
        temporary = core.GraphMemoryResource(device).allocate(4 * MIB, stream=builder)
        temporary.fill(7, stream=builder)
        temporary.copy_to(result, stream=builder)
        temporary.close(builder)
        graph = builder.end_building().complete()

        other = device.allocate(4 * MIB, stream=stream)
        other.fill(9, stream=stream)
        graph.launch(stream)
        assert (set(contents(result)), set(contents(other))) == ({7}, {9})
    """)


def test_every_thread_gets_the_pool():
    run("""
        from concurrent.futures import ThreadPoolExecutor

        def allocate():
            own = core.Device(0)
            own.set_current()
            return own.allocate(KIB, stream=stream)

        with ThreadPoolExecutor(1) as thread:
            buffer = thread.submit(allocate).result()
        assert held() == KIB
        del buffer
        assert held() == 0
    """)


def test_running_out_raises_its_own_error():
    run("""
        from cuda.core._utils.cuda_utils import CUDAError

        vrampool.pool().limit = 64 * MIB
        with pytest.raises(getattr(core, "CUDAOutOfMemoryError", CUDAError)):
            device.allocate(65 * MIB, stream=stream)
        assert device.allocate(60 * MIB, stream=stream).size == 60 * MIB
    """)


def test_it_joins_after_its_first_allocation():
    run_python("""
        import vrampool
        from cuda import core

        device = core.Device()
        device.set_current()
        early = device.allocate(1000, stream=device.default_stream)
        vrampool.install("cuda.core")
        late = device.allocate(1000, stream=device.default_stream)
        early.close()
        assert vrampool.stats().by_library == {"cuda.core": 1024}
    """)
