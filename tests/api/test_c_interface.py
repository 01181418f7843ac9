"""vrampool.h, called as a separately built module would call it."""

import ctypes
import shutil
import subprocess
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import pytest
from support import MIB, Stream, clean_pool, simulator

import vrampool
from vrampool import _core

PACKAGE = Path(_core.__file__).parent
OK, OUT_OF_MEMORY, INVALID_ARGUMENT, UNKNOWN_POINTER = range(4)
NO_STREAM, STAYS_ALIVE = 1, 2

library = ctypes.CDLL(str(PACKAGE / "lib" / "libvrampool.so.1"))
library.vrampool_last_error.restype = ctypes.c_char_p


def allocate(size, kind=0, device=-1, stream=0, flags=0, owner=0):
    pointer = c_void_p(1)
    status = library.vrampool_allocate(
        byref(pointer), c_size_t(size), kind, device, c_void_p(stream), flags, owner
    )
    return status, pointer


def test_c_and_python_share_a_pool_and_count_by_owner(pool):
    owner = ctypes.c_int()
    assert library.vrampool_owner(b"solver", byref(owner)) == OK
    pool.allocate(8 * MIB, stream=0).free()
    status, pointer = allocate(8 * MIB, owner=owner)
    assert (status, pool.reserved, pool.stats().by_library["solver"]) == (OK, 8 * MIB, 8 * MIB)
    assert library.vrampool_free(pointer, None, 0) == OK


def test_a_stream_is_the_same_whether_or_not_it_is_vouched_for(pool):
    stream = Stream(held=True)
    with pool.allocate(8 * MIB, stream) as buffer:
        stream.fill(buffer, 1)
        address = buffer.ptr
    _, pointer = allocate(8 * MIB, stream=stream.ptr, flags=STAYS_ALIVE)
    assert pointer.value == address
    assert library.vrampool_free(pointer, c_void_p(stream.ptr), STAYS_ALIVE) == OK


def test_a_free_that_names_no_stream_notices_a_capture_on_the_blocks_own(pool):
    stream = Stream()
    _, pointer = allocate(8 * MIB, stream=stream.ptr, flags=STAYS_ALIVE)
    simulator.begin_capture(stream.ptr)
    assert library.vrampool_free(pointer, None, NO_STREAM) == OK
    graph = simulator.end_capture(stream.ptr)
    assert pool.free_unused().pending == 8 * MIB
    simulator.destroy_graph(graph)


def test_a_second_free_and_a_foreign_pointer_change_nothing(pool):
    (_, kept), (_, freed) = allocate(MIB), allocate(MIB)
    assert library.vrampool_free(freed, None, 0) == OK
    for pointer in (freed, c_void_p(kept.value + 512), c_void_p(0x1000)):
        assert library.vrampool_free(pointer, None, 0) == UNKNOWN_POINTER
        assert b"freed already, or never ours" in library.vrampool_last_error()
    assert library.vrampool_record_stream(freed, None, 0) == UNKNOWN_POINTER
    assert pool.in_use == MIB
    assert library.vrampool_free(kept, None, NO_STREAM) == OK


def test_nothing_is_null(pool):
    status, pointer = allocate(0)
    assert (status, pointer.value, library.vrampool_free(None, None, 0)) == (OK, None, OK)


@pytest.mark.parametrize(
    ("arguments", "expected", "cause"),
    [
        ({"size": 2**64 - 1}, OUT_OF_MEMORY, b"16.00 EiB"),
        ({"kind": 3}, INVALID_ARGUMENT, b"kind 3"),
        ({"device": 64}, INVALID_ARGUMENT, b"no device 64"),
        ({"device": -2}, INVALID_ARGUMENT, b"no device -2"),
        ({"flags": 4}, INVALID_ARGUMENT, b"flags 4"),
        ({"owner": 255}, INVALID_ARGUMENT, b"owner 255"),
    ],
)
def test_a_bad_request_gets_a_status_and_a_cause(pool, arguments, expected, cause):
    status, pointer = allocate(**{"size": 1} | arguments)
    assert (status, pointer.value, pool.reserved) == (expected, 1, 0)
    assert cause in library.vrampool_last_error()


def test_statistics_fill_only_the_callers_size(pool):
    assert library.vrampool_reserve(0, 0, c_size_t(8 * MIB)) == OK
    fields = (ctypes.c_uint64 * 4)(24, 9, 9, 9)
    assert library.vrampool_stats(0, 0, fields) == OK
    assert list(fields) == [24, 8 * MIB, 0, 9]
    assert library.vrampool_stats(0, 0, None) == INVALID_ARGUMENT


PROGRAM = """
#include <stdio.h>
#include <vrampool.h>
int main(void) {
  void* block;
  vrampool_statistics statistics = {.size = sizeof statistics};
  if (vrampool_allocate(&block, 1000, VRAMPOOL_DEVICE, VRAMPOOL_CURRENT_DEVICE, NULL, 0, 0)) return 1;
  if (vrampool_set_limit(VRAMPOOL_DEVICE, 0, 1) != VRAMPOOL_INVALID_ARGUMENT) return 2;
  if (vrampool_free_unused(VRAMPOOL_DEVICE, 0) || vrampool_stats(VRAMPOOL_DEVICE, 0, &statistics)) return 3;
  printf("%d", (int)statistics.in_use);
}
"""


def test_a_c_program_needs_no_python(tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    compiler = [shutil.which("cc") or "c++", "-x", "c", "-std=c99", "-Wall", "-Werror", "-pedantic"]
    linking = [f"-L{PACKAGE / 'lib'}", "-l:libvrampool.so.1", f"-Wl,-rpath,{PACKAGE / 'lib'}"]
    subprocess.run([*compiler, f"-I{PACKAGE / 'include'}", "main.c", *linking], cwd=tmp_path, check=True)
    result = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1024", "")


def test_the_device_pointer_of_pinned_memory_is_the_drivers():
    inside = c_void_p()
    with clean_pool("pinned") as pinned:
        simulator.set_separate_device_addresses(True)
        with pinned.allocate(MIB) as buffer:
            simulator.set_separate_device_addresses(False)
            assert library.vrampool_device_pointer(byref(inside), c_void_p(buffer.ptr + 8)) == OK
            assert inside.value == buffer.device_ptr + 8 != buffer.ptr + 8
    assert library.vrampool_device_pointer(byref(inside), c_void_p(512)) == UNKNOWN_POINTER


def test_the_current_device_chooses_the_pool(pool):
    simulator.set_current_device(1)
    try:
        _, pointer = allocate(MIB)
        assert (vrampool.stats().by_library["c"], pool.in_use) == (MIB, 0)
    finally:
        simulator.set_current_device(0)
    assert library.vrampool_free(pointer, None, 0) == OK
    assert vrampool.stats(device=1).by_library["c"] == 0
