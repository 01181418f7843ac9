"""The watch, from programs that call the stand-in driver."""

import pytest
from support import run_python, stand_in
from support.building import output_of

STARTS_CUDA = """
import ctypes, pytest, vrampool
from support.cuda_calls import cuda, made_by, memory_info, start, take
"""
# As SELinux does to memory that has been written.
FORBIDS_CODE = """
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
extern "C" int mprotect(void* start, size_t size, int protection) noexcept {
  if (protection & PROT_EXEC) return errno = EACCES, -1;
  return static_cast<int>(syscall(SYS_mprotect, start, size, protection));
}
"""
# Shows the files under $FAKE_ROOT in the place of the system's.
FAKES_FILES = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
extern "C" FILE* fopen64(const char* path, const char* mode) {
  char fake[4096];
  snprintf(fake, sizeof fake, "%s%s", getenv("FAKE_ROOT"), path);
  bool is_faked = strstr(path, "cgroup") || strstr(path, "meminfo");
  return reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"))(is_faked ? fake : path, mode);
}
"""
# As a busy scheduler does to a thread that has woken another process.
STALLS_AFTER_SENDING_FILES = """
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  ssize_t sent = syscall(SYS_sendmsg, socket, message, flags);
  if (message->msg_controllen && gettid() != getpid()) pause();
  return sent;
}
"""
# Calls the driver as a library with no Python would.
TAKES_MEMORY = """
#include <cuda.h>
extern "C" int take(size_t size) {
  CUdeviceptr plain = 0, in_order = 0;
  return cuMemAlloc(&plain, size) + cuMemAllocAsync(&in_order, size, nullptr);
}
"""


def library_from(code, target, *options):
    target.parent.mkdir(parents=True, exist_ok=True)
    (source := target.with_name("source.cpp")).write_text(code)
    return str(stand_in.build(target, [source], "-shared", "-fPIC", *options))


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
assert (memory_info()[1], vrampool.device_memory()[1]) == (1 << 30, 4 << 30)
"""
    run_python(STARTS_CUDA + code, **on_stand_in)


def test_a_late_install_of_any_library_reaches_addresses_that_were_looked_up_before(on_stand_in):
    code = """
start()
early, fill = take(1 << 20), cuda.cuMemsetD8Async
assert memory_info()[1] == 4 << 30
vrampool.install("driver", limit="1GiB")
assert memory_info()[1] == 1 << 30
buffer = vrampool.pool().allocate(8)
assert vrampool.sleep().reserved == 0
assert fill(ctypes.c_void_p(buffer.ptr), 7, ctypes.c_size_t(8), None) == cuda.cuMemFree_v2(early) == 0
assert buffer.read() == bytes([7]) * 8
"""
    run_python(STARTS_CUDA + code, **on_stand_in)


def test_a_name_pools_that_library_alone(on_stand_in, driver_folder, tmp_path):
    linking = f"-L{driver_folder}", "-l:libcuda.so.1"
    rmm, other = (library_from(TAKES_MEMORY, tmp_path / name, *linking) for name in ("librmm.so", "other.so"))
    (tmp_path / "rmm.py").touch()
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
vrampool.install("rmm")
start()
for _ in range(3):
    assert ctypes.CDLL({rmm!r}).take(1024) == ctypes.CDLL({other!r}).take(1024) == 0
assert (vrampool.stats().by_library, vrampool.stats().outside) == ({{"rmm": 6144}}, {{"other.so": 6144}})
"""
    run_python(STARTS_CUDA + code, **on_stand_in)


@pytest.mark.parametrize("reason", ["VRAMPOOL_INTERCEPT=0", "mprotect failed with Permission denied"])
def test_a_watch_that_cannot_start_says_why_and_the_rest_works_on(on_stand_in, tmp_path, reason):
    is_chosen = "INTERCEPT" in reason
    variables = {"VRAMPOOL_INTERCEPT": "0"} if is_chosen else {}
    if not is_chosen:
        variables["LD_PRELOAD"] = library_from(FORBIDS_CODE, tmp_path / "forbids.so")
    code = f"""
status = vrampool.install()["driver"]
assert status.state == "left out" and {reason!r} in status.reason, status
start()
take(1 << 20)
with vrampool.pool().allocate(2 << 30):
    for call in (vrampool.sleep, lambda: vrampool.install(everything=True, limit="3GiB")):
        with pytest.raises(vrampool.Error, match={reason!r}):
            call()
    assert (vrampool.stats().outside, vrampool.stats().in_use, vrampool.pool().limit) == ({{}}, 2 << 30, None)
made_by(cuda.cuCtxCreate_v2, 0, 0)
with pytest.raises(vrampool.Error, match="a context of the program's own without the watch"):
    vrampool.pool().allocate(8, stream=0)
"""
    warnings = run_python(STARTS_CUDA + code, **on_stand_in, **variables).stderr
    assert warnings.count("the watch can't start") == warnings.count(reason) == (0 if is_chosen else 1)


def test_free_memory_stays_within_the_total_under_overflow(on_stand_in):
    code = """
vrampool.install(everything=True, limit="16MiB", overflow="256MiB")
start()
for block in [take(16 << 20) for _ in range(4)]:
    assert cuda.cuMemFree_v2(block) == 0
assert vrampool.stats().overflow > 0 and memory_info() == (16 << 20, 16 << 20)
"""
    run_python(STARTS_CUDA + code, **on_stand_in)


CONTAINERS = {
    "v2": ("0::/job/step", "job/memory.max", "job/memory.current", "job/memory.stat", "inactive_file"),
    "v1": (
        "4:memory:/job",
        *(f"memory/job/memory.{name}" for name in ("limit_in_bytes", "usage_in_bytes", "stat")),
        "total_inactive_file",
    ),
}


@pytest.mark.parametrize("version", CONTAINERS)
def test_host_memory_is_locked_only_if_the_container_can_spare_it(on_stand_in, tmp_path, version):
    membership, *names, cache = CONTAINERS[version]
    limit, usage, figures = (tmp_path / "sys/fs/cgroup" / name for name in names)
    texts = {
        tmp_path / "proc/self/cgroup": membership,
        tmp_path / "proc/meminfo": "MemAvailable: 99999999 kB",
        limit: 2 << 30,
        usage: 2 << 30,
        figures: f"{cache} 0",
    }
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    code = f"""
import pathlib
vrampool.install(limit="64MiB", overflow="64MiB")
(buffer := vrampool.pool().allocate("64MiB")).write(b"kept")
with pytest.raises(vrampool.OutOfMemoryError, match="needs 64.00 MiB more of host memory.*can spare 0 B"):
    vrampool.sleep()
with pytest.raises(vrampool.OutOfMemoryError):
    vrampool.pool().allocate("8MiB")
assert (vrampool.stats().asleep, vrampool.stats("pinned").reserved) == (0, 0)
pathlib.Path({str(figures)!r}).write_text("{cache} {1 << 30}")
assert vrampool.sleep().asleep == 64 << 20 and buffer.read(4) == b"kept"
assert vrampool.pool().allocate("8MiB").nbytes == 8 << 20
"""
    fakes = {"FAKE_ROOT": str(tmp_path), "LD_PRELOAD": library_from(FAKES_FILES, tmp_path / "fakes.so")}
    run_python(STARTS_CUDA + code, **on_stand_in, **fakes)


@pytest.mark.parametrize("owner", ["cupy", "cuMemAlloc"])
def test_a_receiver_that_never_closes_keeps_only_a_plain_allocation_from_reuse(on_stand_in, owner):
    code = f"""
from support.children import Child
from support.legacy_ipc import close_all, mapped_by_the_stand_in, open_and_read
vrampool.install(everything=True)
start()
cupy = vrampool._core.owner("cupy")
with Child() as child:
    for value in range(1, 5):
        buffer = vrampool.Buffer(vrampool.pool()._native, 8 << 20, 0, cupy) if {owner == "cupy"} else None
        block = ctypes.c_void_p(buffer.ptr) if buffer else take(8 << 20)
        assert cuda.cuMemsetD8Async(block, value, ctypes.c_size_t(1), None) == cuda.cuCtxSynchronize() == 0
        assert cuda.cuIpcGetMemHandle(handle := ctypes.create_string_buffer(64), block) == 0
        assert child(open_and_read, handle.raw) == value
        assert vrampool.sleep().immovable == {{"another process": 8 << 20}} and vrampool.stats().asleep == 0
        buffer.free() if buffer else cuda.cuMemFree_v2(block)
    assert vrampool.stats().peak_reserved == {(8 if owner == "cupy" else 32) << 20}, vrampool.stats()
    vrampool.free_unused()
    child(close_all)
    assert vrampool.free_unused().reserved == child(mapped_by_the_stand_in) == 0
"""
    run_python(STARTS_CUDA + code, **on_stand_in)


@pytest.mark.parametrize("ending", ["child(close_all)", "child.kill()"])
def test_a_block_comes_back_even_if_the_thread_that_lent_it_has_not_run_since(on_stand_in, tmp_path, ending):
    code = f"""
from support.children import Child
from support.legacy_ipc import close_all, open_and_read
vrampool.install(everything=True)
start()
with Child() as child:
    assert cuda.cuIpcGetMemHandle(handle := ctypes.create_string_buffer(64), block := take(8 << 20)) == 0
    child(open_and_read, handle.raw)
    assert cuda.cuMemFree_v2(block) == 0 and vrampool.free_unused().pending == 8 << 20
    {ending}
    assert vrampool.free_unused().reserved == 0
"""
    stalls = library_from(STALLS_AFTER_SENDING_FILES, tmp_path / "stalls.so")
    run_python(STARTS_CUDA + code, **on_stand_in, LD_PRELOAD=stalls)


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
