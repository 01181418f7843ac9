"""UCX patches the entries of the driver's functions, to hear of memory that its caches know."""

import pytest
from support.launching import needs, run

HOOKS_OF_UCX = """
import ctypes, importlib.util, pathlib
from support import cuda_calls

ALLOCATED, FREED = 1 << 20, 1 << 21
heard = []

@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)
def hear(kind, event, _):
    heard.append((kind, event[0]))

def start_ucx():
    folder = pathlib.Path(importlib.util.find_spec("libucx").origin).parent / "lib"
    names = ["libcuda.so.1", folder / "libucs.so.0", folder / "ucx/libucm_cuda.so.0"]
    *_, ucm = (ctypes.CDLL(name, ctypes.RTLD_GLOBAL) for name in names)
    assert ucm.ucm_set_event_handler(ALLOCATED | FREED, 0, hear, None) == 0
"""


@needs("libucx")
@pytest.mark.parametrize(
    "order", ["start_ucx(); watch(everything=True)", "watch(everything=True); start_ucx()"]
)
def test_both_hooks_work_and_ucx_hears_of_the_pools_unmaps(order):
    code = f"""
{order}
cuda_calls.start()
block = cuda_calls.take(8 * MIB)
assert vrampool.pool().in_use == 8 * MIB and (ALLOCATED, block.value) in heard, heard
assert not any(name.startswith("libucm") for name in vrampool.stats().by_library)
heard.clear()
vrampool.sleep()
assert (FREED, block.value) in heard, heard
"""
    run(HOOKS_OF_UCX + code, UCX_MEM_CUDA_HOOK_MODE="bistro")
