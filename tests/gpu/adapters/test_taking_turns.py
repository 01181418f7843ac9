"""Every library takes and drops 4 GiB in turn, in one process."""

import textwrap
from importlib.util import find_spec

import pytest
from support import building, run_python

pytestmark = pytest.mark.skipif(not find_spec("rmm"), reason="RMM is not installed")

UNSET = {"XLA_PYTHON_CLIENT_ALLOCATOR": None, "XLA_PYTHON_CLIENT_PREALLOCATE": None, "JAX_PLATFORMS": None}
THRUST_SOURCE = """
#include <thrust/device_vector.h>
#include <vrampool/thrust.hpp>

using Vector = thrust::device_vector<int, vrampool::device_allocator<int>>;
extern "C" Vector* take(size_t bytes) { return new Vector(bytes / sizeof(int), 1); }
extern "C" void drop(Vector* vector) { delete vector; }
"""
# Each function returns an object that holds that many bytes, with a write to them queued.
TAKERS = """
import ctypes, os, vrampool
from support import GIB, MIB
vrampool.install("torch", "cupy", "numba", "cuda.core", "rmm")
import cupy, numpy, rmm, torch
from cuda import core
from numba import cuda

device = core.Device()
device.set_current()
stream = device.create_stream()
thrust = ctypes.CDLL(os.environ["THRUST_MODULE"])
thrust.take.restype = ctypes.c_void_p

class with_thrust:
    def __init__(self, size):
        self.vector = ctypes.c_void_p(thrust.take(ctypes.c_size_t(size)))
    def __del__(self):
        thrust.drop(self.vector)

def with_torch(size):
    return torch.ones(size // 4, device="cuda")

def with_cupy(size):
    return cupy.zeros(size, cupy.uint8)

def with_numba(size):
    array = cuda.device_array(size, numpy.uint8)
    array.gpu_data.memset(1)
    return array

def with_cuda_core(size):
    buffer = device.allocate(size, stream=stream)
    buffer.fill(1, stream=stream)
    return buffer

def with_rmm(size):
    buffer = rmm.DeviceBuffer(size=size)
    cupy.cuda.runtime.memsetAsync(buffer.ptr, 1, size, 0)
    return buffer

takers = [with_torch, with_cupy, with_numba, with_cuda_core, with_rmm, with_thrust]
"""


@pytest.fixture(scope="module")
def thrust_module(tmp_path_factory):
    if not building.NVCC:
        pytest.skip("there is no nvcc")
    folder = tmp_path_factory.mktemp("thrust")
    (folder / "vector.cu").write_text(THRUST_SOURCE)
    shared = ["-arch=native", "-shared", "-Xcompiler", "-fPIC"]
    return str(building.nvcc(folder / "vector.cu", folder / "vector.so", *shared))


def run(code, thrust_module, **variables):
    print(run_python(TAKERS + textwrap.dedent(code), THRUST_MODULE=thrust_module, **UNSET | variables).stdout)


@pytest.mark.alone
def test_six_libraries_share_the_same_memory(thrust_module):
    code = """
        for take in takers * 3:
            held = take(4 * GIB)
            assert vrampool.pool().in_use >= 4 * GIB, take
            torch.cuda.synchronize()  # its turn is over: the pool would grow rather than wait for a stream
            del held
        stats = vrampool.stats()
        print(f"peak reserved {stats.peak_reserved / GIB:.3f} GiB", stats)
        assert stats.peak_reserved < 4.2 * GIB
        assert len(stats.by_library) == 6 and stats.in_use == 0
    """
    run(code, thrust_module)


def test_neither_install_nor_an_import_starts_cuda():
    run_python(
        """
        import ctypes, os, vrampool

        names, statuses = ("numba", "cuda.core", "rmm", "jax"), vrampool.install()
        assert [statuses[name].state for name in names] == ["on import"] * 4
        import jax, numba.cuda, rmm

        assert os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] == "cuda_async"
        assert numba.cuda.cudadrv.driver._memory_manager.__module__.startswith("vrampool")
        statuses = vrampool.install(*names)
        assert [statuses[name].state for name in names] == ["pooled"] * 4, statuses
        assert vrampool.install() == statuses
        not_initialised = 3
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == not_initialised
        """,
        **UNSET,
    )
