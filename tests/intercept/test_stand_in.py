"""The stand-in for libcuda.so.1 carries the pool's real driver table, and notices misuse."""

import signal
import textwrap

import pytest
from support import run_python

IN_A_CONTEXT = """
from ctypes import CDLL, byref, c_size_t, c_void_p
cuda = CDLL("libcuda.so.1")
def made_by(function, *arguments):
    assert function(byref(handle := c_void_p()), *arguments) == 0
    return handle
assert cuda.cuCtxGetCurrent(byref(c_void_p())) == 3
assert cuda.cuInit(0) == 0
assert cuda.cuCtxSetCurrent(made_by(cuda.cuDevicePrimaryCtxRetain, 0)) == 0
"""
MISUSES = {
    "a call on a dead event": """
        event = made_by(cuda.cuEventCreate, 0)
        cuda.cuDevicePrimaryCtxReset_v2(0)
        cuda.cuEventQuery(event)
        """,
    "two streams use the same bytes in no order": """
        block = made_by(cuda.cuMemAlloc_v2, c_size_t(4))
        kernel = made_by(cuda.cuModuleGetFunction, made_by(cuda.cuModuleLoadData, b""), b"late_write")
        values = (c_void_p * 4)(block.value, 1, 10**9, 0)
        import ctypes
        parameters = (c_void_p * 4)(*(ctypes.addressof(values) + 8 * index for index in range(4)))
        cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, made_by(cuda.cuStreamCreate, 1), parameters, None)
        cuda.cuMemsetD8Async(block, 0, c_size_t(4), None)
        """,
}


@pytest.mark.parametrize("mapping", ["pages", "slabs"])
def test_the_pool_works_on_it(on_stand_in, mapping):
    code = """
        import numpy, vrampool
        from vrampool import _core

        assert not _core.is_simulated()
        sent, received = numpy.arange(3 << 20, dtype="int32"), numpy.zeros(3 << 20, "int32")
        vrampool.device_memory()
        before = vrampool.device_memory()
        for kind in ("device", "pinned"):
            with vrampool.pool(kind).allocate(sent.nbytes) as block:
                vrampool.copy(block, sent)
                vrampool.copy(received, block)
                assert (received == sent).all()
                assert vrampool.device_memory()[0] == before[0] - vrampool.pool().reserved < before[0]
            received[:] = 0
        vrampool.free_unused()
        assert vrampool.device_memory() == before
        """
    run_python(code, VRAMPOOL_MAPPING=mapping, **on_stand_in)


def test_a_librarys_limit_outlasts_the_slabs_that_a_reset_takes(on_stand_in):
    code = """
        import pytest, vrampool
        from vrampool import _core
        vrampool.install()
        owner = _core.owner("python")
        vrampool.pool()._native.set_owner_limit(owner, 8 << 20)
        vrampool.pool().allocate("4MiB").free()
        assert cuda.cuDevicePrimaryCtxReset_v2(0) == 0
        with pytest.raises(vrampool.OutOfMemoryError):
            vrampool.pool().allocate("9MiB")
        """
    run_python(IN_A_CONTEXT + textwrap.dedent(code), VRAMPOOL_MAPPING="slabs", **on_stand_in)


@pytest.mark.parametrize("complaint", MISUSES)
def test_misuse_ends_the_process(on_stand_in, complaint):
    result = run_python(IN_A_CONTEXT + textwrap.dedent(MISUSES[complaint]), check=False, **on_stand_in)
    assert result.returncode == -signal.SIGABRT, result.stderr
    assert complaint in result.stderr
