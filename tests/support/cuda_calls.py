"""A program's own calls to the driver, which is a real one or the stand-in. Import it in a new process."""

import ctypes

cuda = ctypes.CDLL("libcuda.so.1")


def made_by(function, *arguments):
    handle = ctypes.c_void_p()
    assert function(ctypes.byref(handle), *arguments) == 0
    return handle


def start():
    assert cuda.cuInit(0) == 0
    assert cuda.cuCtxSetCurrent(made_by(cuda.cuDevicePrimaryCtxRetain, 0)) == 0


def take(size):
    return made_by(cuda.cuMemAlloc_v2, ctypes.c_size_t(size))


def memory_info():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value, total.value
