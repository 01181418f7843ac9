"""What a receiver of legacy IPC handles does, as functions for support.children."""

import ctypes
from pathlib import Path

import vrampool

opened = []


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def open_and_read(handle):
    """Returns the block's first byte, and leaves it open, as UCX does."""
    from support.cuda_calls import cuda, made_by, start

    vrampool.install("driver")
    start()
    block, byte = made_by(cuda.cuIpcOpenMemHandle_v2, Handle.from_buffer_copy(handle), 1), ctypes.c_ubyte()
    assert cuda.cuMemcpyAsync(ctypes.byref(byte), block, ctypes.c_size_t(1), None) == 0
    assert cuda.cuStreamSynchronize(None) == 0
    opened.append(block)
    return byte.value


def close_all():
    from support.cuda_calls import cuda

    while opened:
        assert cuda.cuIpcCloseMemHandle(opened.pop()) == 0


def mapped_by_the_stand_in():
    return Path("/proc/self/maps").read_text().count("memfd:")
