"""Recording, leak checks and the debug mode, on either back end."""

import csv
import sys

import numpy
import pytest

import vrampool
from support import KIB, MIB
from vrampool import _core


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def this_line():
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno} ({frame.f_code.co_name})"


def poke(address):
    _core.copy_and_wait(0, address, (byte := numpy.zeros(1, "uint8")).ctypes.data, byte.nbytes, 0)


def test_a_trace_has_each_blocks_library_kind_and_line(pool, tmp_path):
    older = pool.allocate(KIB)
    with vrampool.record(tmp_path / "trace.csv", lines=True):
        block, line = pool.allocate(8 * MIB + 1, stream=0), this_line()
        older.free()
        with pytest.raises(vrampool.OutOfMemoryError):
            pool.allocate(2**50)
        block.free()
        pool.free_unused()
    pool.allocate(1)
    rows = [row for row in rows_of(tmp_path / "trace.csv") if (row["Kind"], row["Device"]) == ("device", "0")]
    assert [(row["Action"], row["Size"], row["Stream"], row["Library"]) for row in rows] == [
        ("reserved", str(4 * MIB), "", ""),
        ("allocate", "1024", "none", "python"),
        ("reserved", str(16 * MIB), "", ""),
        ("allocate", str(8 * MIB + 1), "0x0", "python"),
        ("free", "", "none", "python"),
        ("allocate failure", str(2**50), "none", "python"),
        ("free", "", "0x0", "python"),
        ("reserved", "0", "", ""),
    ]
    assert rows[3]["Line"] == line


def test_a_leak_is_named_with_its_line(any_pool):
    older = any_pool.allocate(KIB)
    with pytest.raises(AssertionError) as failure, vrampool.check_leaks():  # noqa: PT012
        leaked, line = any_pool.allocate(3 * MIB), this_line()
        any_pool.allocate(MIB)
        older.free()
        cycle = [any_pool.allocate(MIB)]
        cycle.append(cycle)
        del cycle
    kind = any_pool._native.kind.name
    assert str(failure.value).splitlines() == [
        "3.00 MiB was left behind:",
        f"  3.00 MiB in 1 block at {leaked.ptr:#x} of {kind} memory, made by python at {line}",
    ]


@pytest.mark.new_process(VRAMPOOL_DEBUG="1")
@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
def test_debug_mode_names_an_overrun_and_poisons_blocks(kind, capfd):
    pool = vrampool.pool(kind)
    for offset in (1000, 1535, -1):
        block, line = pool.allocate(1000, stream=0), this_line()
        assert (block.read(), pool.in_use, block.ptr % 512) == (b"\xff" * 1000, 1024, 0)
        report = f"byte {offset} was written, outside the block of 1000 bytes at {block.ptr:#x}"
        report += f", which python made at {line}"
        poke(block.ptr + offset)
        with pytest.raises(vrampool.Error) as failure:
            block.free()
        assert report in str(failure.value)
        assert report in capfd.readouterr().err

    with pool.allocate(1000) as block:
        block.write(bytes(1000))
        address, after = block.ptr, numpy.zeros(1000, "uint8")
    _core.copy_and_wait(0, after.ctypes.data, address, 1000, 0)
    assert (set(after), capfd.readouterr().err, pool.free_unused().reserved) == ({0xDD}, "", 0)
