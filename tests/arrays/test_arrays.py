"""`empty` and `record_stream`. On the simulated device, NumPy can take a device array over."""

import numpy
import pytest
from support import MIB, ByteAt, Stream, simulator

import vrampool


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(), 5, (2, 3, 4), (0, 3)])
def test_an_array_crosses_dlpack_with_its_shape_and_type(pool, shape, dtype):
    array, model = vrampool.empty(shape, dtype), numpy.empty(shape, dtype)
    view = numpy.from_dlpack(array)
    assert (view.shape, view.dtype, view.flags.c_contiguous) == (model.shape, model.dtype, True)
    interface = array.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"]) == (model.shape, model.dtype.str)


def test_the_memory_lives_as_long_as_any_view(pool):
    view = numpy.from_dlpack(vrampool.empty(MIB, "uint8"))[10:]
    assert pool.in_use == MIB
    del view
    assert pool.in_use == 0


def test_a_consumer_waits_for_the_arrays_stream(pool):
    own, consumer = Stream(held=True), Stream()
    array = vrampool.empty(8, "uint8", stream=own)
    address = array.__cuda_array_interface__["data"][0]
    simulator.fill(address, 8, 1, own.ptr)
    array.__dlpack__(stream=consumer.ptr)
    simulator.fill(address, 8, 2, consumer.ptr)
    own.resume()
    assert numpy.from_dlpack(array).tolist() == [2] * 8


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        (-1, "f4", "negative"),
        ((2, 1.5), "f4", "must be an integer"),
        ("12", "f4", "must be an integer"),
        ((2**40, 2**40), "f4", "larger than any address space"),
        (3, object, "can't hold"),
        (3, "U4", "can't hold"),
        (3, ">f4", "can't hold"),
        (3, "float33", "not a type"),
    ],
)
def test_a_bad_shape_or_type_is_named(pool, shape, dtype, cause):
    with pytest.raises(vrampool.Error, match=cause):
        vrampool.empty(shape, dtype)


def test_record_stream_finds_the_block_of_a_slice(pool):
    own, reader = Stream(), Stream(held=True)
    buffer = pool.allocate(8 * MIB, own)
    address = buffer.ptr
    simulator.fill(address, 8, 1, reader.ptr)
    vrampool.record_stream(ByteAt(address + 1000), reader)
    buffer.free()
    assert pool.allocate(8 * MIB, own).ptr != address


@pytest.mark.parametrize(("array", "cause"), [(numpy.ones(3), "not a live block"), ([1], "not list")])
def test_record_stream_refuses_what_is_not_ours(pool, array, cause):
    with pytest.raises(vrampool.Error, match=cause):
        vrampool.record_stream(array, 0)


def test_device_memory_gives_no_memoryview(pool):
    with pytest.raises(TypeError, match=r"use read\(\)"):
        memoryview(pool.allocate(8))
