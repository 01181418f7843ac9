"""The watch, from programs that call the stand-in driver."""

import pytest
from support import run_python, stand_in
from support.building import output_of

STARTS_CUDA = """
import ctypes, pytest, vrampool
cuda = ctypes.CDLL("libcuda.so.1")
def start():
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
def take(size):
    assert cuda.cuMemAlloc_v2(ctypes.byref(block := ctypes.c_void_p()), ctypes.c_size_t(size)) == 0
    return block
"""
FORBIDS_WRITING = """
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
extern "C" int mprotect(void* start, size_t size, int protection) noexcept {
  if (size == 1 && protection & PROT_WRITE) return errno = EACCES, -1;
  return static_cast<int>(syscall(SYS_mprotect, start, size, protection));
}
"""


@pytest.fixture(scope="session")
def cases(tmp_path_factory, driver_folder):
    def fill(folder):
        stand_in.build_watch_cases(folder, f"-L{driver_folder}")

    return stand_in.built_once(tmp_path_factory, "watch_cases", fill) / "cases"


@pytest.mark.parametrize("mapping", ["pages", "slabs"])
@pytest.mark.parametrize(("case", "watch"), stand_in.watch_cases())
def test_case(cases, on_stand_in, case, watch, mapping):
    if "sleep" in case and mapping == "slabs":
        pytest.skip("slabs can't sleep")
    assert output_of(cases, case, WATCH=watch, VRAMPOOL_MAPPING=mapping, **on_stand_in) == "passed\n"


def test_plain_memory_is_outside_until_everything_is_asked_for(on_stand_in):
    code = """
assert vrampool.install()["driver"].state == "pooled"
start()
early = take(64 << 20)
assert list(vrampool.stats().outside.values()) == [64 << 20]
vrampool.install(everything=True, limit="1GiB")
take(8 << 20)
assert cuda.cuMemFree_v2(early) == 0
assert (vrampool.stats().outside, vrampool.stats().in_use) == ({}, 8 << 20)
assert cuda.cuMemGetInfo_v2(None, ctypes.byref(total := ctypes.c_size_t())) == 0
assert (total.value, vrampool.device_memory()[1]) == (1 << 30, 4 << 30)
"""
    run_python(STARTS_CUDA + code, **on_stand_in)


@pytest.mark.parametrize("reason", ["CUDA has started already", "VRAMPOOL_INTERCEPT=0", "can't be rewritten"])
def test_a_watch_that_is_left_out_says_why_and_changes_nothing(on_stand_in, tmp_path, reason):
    variables = {"VRAMPOOL_INTERCEPT": "0"} if "INTERCEPT" in reason else {}
    if "rewritten" in reason:
        (source := tmp_path / "forbids.cpp").write_text(FORBIDS_WRITING)
        variables["LD_PRELOAD"] = str(stand_in.build(tmp_path / "forbids.so", [source], "-shared", "-fPIC"))
    code = f"""
{"start()" if "started" in reason else ""}
status = vrampool.install()["driver"]
assert status.state == "left out" and {reason!r} in status.reason, status
with pytest.raises(vrampool.Error, match={reason!r}):
    vrampool.install(everything=True, limit="1GiB")
start()
take(1 << 20)
with vrampool.pool().allocate(2 << 30):
    assert (vrampool.stats().outside, vrampool.stats().in_use) == ({{}}, 2 << 30)
"""
    run_python(STARTS_CUDA + code, **on_stand_in, **variables)


def test_a_legacy_handle_opens_only_where_vrampool_is_installed(on_stand_in):
    opens = """
class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]
start()
block = ctypes.c_void_p()
result = cuda.cuIpcOpenMemHandle_v2(ctypes.byref(block), Handle.from_buffer_copy(sent), 1)
"""
    writes = """
assert result == cuda.cuMemsetD8Async(block, 7, ctypes.c_size_t(1024), None) == 0
assert cuda.cuIpcCloseMemHandle(block) == 0
"""
    code = f"""
import numpy
from support import run_python
vrampool.install("driver")
start()
blocks = [vrampool.pool().allocate(1024) for _ in range(3)]
for block in blocks:
    vrampool.copy(block, numpy.ones(1024, "uint8"))
assert cuda.cuIpcGetMemHandle(handle := ctypes.create_string_buffer(64), ctypes.c_void_p(blocks[1].ptr)) == 0
receiver = {STARTS_CUDA!r} + f"sent = {{handle.raw!r}}\\n"
run_python(receiver + {opens!r} + "assert result != 0")
run_python(receiver + "vrampool.install()" + {opens + writes!r})
for block, value in zip(blocks, (1, 7, 1)):
    vrampool.copy(found := numpy.zeros(1024, "uint8"), block)
    assert set(found) == {{value}}
"""
    run_python(STARTS_CUDA + code, **on_stand_in)
