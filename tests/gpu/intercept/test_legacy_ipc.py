"""Legacy IPC handles to the pool's mapped pages, for which the driver has none."""

from support.launching import needs, run

# `receive` runs code in another process, which has the sender's `handle` as bytes.
SENDER = """
import ctypes, textwrap
from support import run_python
watch()

def receive(handle, code):
    assert vrampool.pool()._native.maps_pages, "the driver has handles to slabs, so this shows nothing"
    run_python(f"handle = {handle!r}" + textwrap.dedent(code))
"""
WITH_CUPY = """
import cupy

before, array, after = (cupy.full(1000, value, "i4") for value in (1, 2, 3))
cupy.cuda.runtime.deviceSynchronize()
handle = cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr)
"""
CUPY_SHARES = """
receive(handle, '''
    import vrampool
    vrampool.install()
    import cupy

    address = cupy.cuda.runtime.ipcOpenMemHandle(handle)
    array = cupy.ndarray(1000, "i4", cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 4000, None), 0))
    assert set(array.tolist()) == {2}, array
    array.fill(7)
    cupy.cuda.runtime.deviceSynchronize()
    cupy.cuda.runtime.ipcCloseMemHandle(address)
''')
found = [set(each.tolist()) for each in (before, array, after)]
assert found == [{1}, {7}, {3}], found
"""
A_STRANGER_IS_REFUSED = """
receive(handle, '''
    import cupy, sys

    try:
        sys.exit(f"it was opened, at {cupy.cuda.runtime.ipcOpenMemHandle(handle):#x}")
    except cupy.cuda.runtime.CUDARuntimeError:
        assert "vrampool" not in sys.modules
    assert cupy.arange(3).tolist() == [0, 1, 2]
''')
"""
NUMBA_SHARES = """
import numpy
from numba import cuda

before, array = cuda.to_device(numpy.zeros(1000)), cuda.to_device(numpy.arange(2 * MIB))
cuda.synchronize()
assert vrampool.stats().by_library["numba"] >= array.nbytes
sent = array[10:].get_ipc_handle()._ipc_handle
# As bytes, because Numba can't pickle a handle under every release of cuda.bindings.
receive(ctypes.string_at(sent.handle.getPtr(), 64), f'''
    import ctypes, numpy, vrampool
    vrampool.install()
    from cuda.bindings.driver import CUipcMemHandle
    from numba import cuda

    rebuilt = CUipcMemHandle()
    ctypes.memmove(rebuilt.getPtr(), handle, 64)
    received = cuda.IpcHandle(None, rebuilt, {sent.size}, offset={sent.offset})
    array = received.open_array(cuda.current_context(), {array.size - 10}, numpy.dtype(numpy.int64))
    values = array.copy_to_host()
    assert (values == numpy.arange(10, {array.size})).all(), values
    array.copy_to_device(-values)
    cuda.synchronize()
    received.close()
''')
found = array.copy_to_host()[[9, 10, -1]].tolist()
assert found == [9, -10, 1 - array.size], found
"""


@needs("cupy")
def test_cupy_shares_a_block_from_the_middle_of_a_page():
    run(SENDER + WITH_CUPY + CUPY_SHARES)


@needs("cupy")
def test_a_receiver_without_vrampool_gets_an_error():
    run(SENDER + WITH_CUPY + A_STRANGER_IS_REFUSED)


@needs("numba_cuda")
def test_numba_shares_a_slice_that_spans_pages():
    run(SENDER + NUMBA_SHARES)


@needs("cupy")
def test_a_receiver_that_never_closes_keeps_no_array_from_reuse():
    run("""
        from support.children import Child
        from support.legacy_ipc import open_and_read

        watch()
        import cupy

        with Child() as child:
            for value in range(20):
                array = cupy.full(8 * MIB, value, "u1")
                cupy.cuda.runtime.deviceSynchronize()
                assert child(open_and_read, cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr)) == value
                assert vrampool.stats().immovable == {"another process": array.nbytes}
                del array
            assert vrampool.stats().peak_reserved <= 16 * MIB
    """)
