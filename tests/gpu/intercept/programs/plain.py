"""Calls plain.cu, which is built at the path in PLAIN_LIBRARY. Sizes are in bytes."""

import ctypes
import os
from ctypes import byref, c_float, c_size_t, c_void_p

NAME = os.path.basename(os.environ["PLAIN_LIBRARY"])
_library = ctypes.CDLL(os.environ["PLAIN_LIBRARY"])


def _call(name, *arguments):
    result = getattr(_library, name)(*arguments)
    assert result == 0, f"{name} gave CUDA error {result}"


def take(size, in_order=False):
    _call("take_in_order" if in_order else "take", byref(block := c_void_p()), c_size_t(size))
    return block.value


def drop(block, in_order=False):
    _call("drop_in_order" if in_order else "drop", c_void_p(block))


def reset():
    _call("reset")


def fill(block, size, value):
    _call("fill", c_void_p(block), c_size_t(size), c_float(value))


def last_of(block, size):
    _call("read_last", c_void_p(block), c_size_t(size), byref(last := c_float()))
    return last.value
