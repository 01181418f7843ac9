"""Pinned and managed arrays, `pin` and `copy`, on either back end."""

import gc

import numpy
import pytest

import vrampool
from support import KIB, MIB, clean_pool, holds_only, run_python
from vrampool import _core


@pytest.fixture
def pinned_pool(pool):
    with clean_pool("pinned") as pinned:
        yield pinned


def is_pinned(array):
    return _core.locate(array.ctypes.data).kind is _core.Kind.pinned


def random_bytes(size):
    return numpy.frombuffer(bytearray(numpy.random.default_rng(size).bytes(size)), "uint8")


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_an_array_lives_as_long_as_any_view_of_it(kind):
    with clean_pool(kind) as pool:
        array = vrampool.empty((4, 256), "float32", kind=kind)
        assert (type(array), array.shape, array.dtype) == (numpy.ndarray, (4, 256), "float32")
        host_view, on_device = array[1:], vrampool.device_view(array[:, ::2])
        assert on_device.__cuda_array_interface__["strides"] == (1024, 8)
        del array, host_view
        assert pool.in_use == 4 * KIB
        del on_device
        assert pool.in_use == 0


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_a_freed_buffer_goes_back_only_after_its_memoryviews(kind):
    with clean_pool(kind) as pool:
        with pool.allocate(512) as buffer:
            view = memoryview(buffer)
            view[:2] = b"hi"
            assert buffer.read(2) == b"hi"
        with pytest.raises(vrampool.Error, match="freed already"):
            memoryview(buffer)
        assert (pool.in_use, bytes(view[:2])) == (512, b"hi")
        view.release()
        assert pool.in_use == 0


@pytest.mark.parametrize("size", [16 * MIB + 1, 65 * MIB + 12345, 257 * MIB])
def test_pinning_reserves_little_more_than_was_asked_and_only_once(pinned_pool, size):
    pinned_pool.allocate(size).free()
    calls = pinned_pool.stats().driver_calls
    pinned_pool.allocate(size).free()
    assert size <= pinned_pool.reserved <= size * 1.02 + 2 * MIB
    assert pinned_pool.stats().driver_calls == calls


@pytest.mark.parametrize("size", [0, 1, 5 * MIB, 70 * MIB + 3])
@pytest.mark.parametrize("stream", [None, 0, 2])
def test_a_round_trip_keeps_every_byte(pinned_pool, size, stream):
    source, back = random_bytes(size), numpy.zeros(size, "uint8")
    expected = source.copy()
    first, second = vrampool.empty(size, "uint8", stream=stream), vrampool.pool().allocate(size)
    vrampool.copy(first, source, stream=stream)
    source[...] = 0  # a pageable source has been read when the call returns
    vrampool.copy(second, first, stream=stream)
    vrampool.copy(back, second, stream=stream)
    assert numpy.array_equal(back, expected)
    assert pinned_pool.in_use == 0
    assert (pinned_pool.reserved > 0) == (size > 16 * MIB)


@pytest.mark.parametrize("limit", ["1MiB", "4MiB", "8MiB"])
def test_a_large_copy_works_under_any_pinned_limit(pinned_pool, limit):
    pinned_pool.limit = limit
    source, back = random_bytes(21 * MIB), numpy.zeros(21 * MIB, "uint8")
    vrampool.copy(on_device := vrampool.empty(21 * MIB, "uint8"), source)
    vrampool.copy(back, on_device)
    assert numpy.array_equal(back, source)


def test_a_pinned_array_is_uploaded_with_no_second_pinned_copy(pinned_pool):
    array, on_device = vrampool.empty(32 * MIB, "uint8", kind="pinned"), vrampool.pool().allocate(32 * MIB)
    array[...] = 5
    vrampool.copy(on_device, array)
    assert pinned_pool.stats().peak_in_use == array.nbytes
    assert holds_only(on_device, 5)


def test_pin_locks_an_array_for_its_block_and_for_its_views(pinned_pool):
    array, on_device = random_bytes(32 * MIB), vrampool.pool().allocate(32 * MIB)
    with vrampool.pin(array) as same:
        with vrampool.pin(array[100:200]):
            vrampool.copy(on_device, array)
        view = vrampool.device_view(array)
    assert (same is array, is_pinned(array), pinned_pool.reserved) == (True, True, 0)
    del view
    gc.collect()
    assert not is_pinned(array)
    assert on_device.read() == array.tobytes()


def test_an_array_that_is_pinned_in_part_copies_but_does_not_pin(pinned_pool):
    array, on_device = random_bytes(MIB), vrampool.pool().allocate(MIB)
    with vrampool.pin(array[: 64 * KIB]):
        vrampool.copy(on_device, array)
        with pytest.raises(vrampool.Error, match="only a part"), vrampool.pin(array):
            pass
    assert on_device.read() == array.tobytes()


def test_arrays_in_fortran_order_copy_to_their_like(pinned_pool):
    source = numpy.asfortranarray(numpy.arange(6.0).reshape(2, 3))
    destination = vrampool.empty((3, 2), "float64", kind="pinned").T
    vrampool.copy(destination, source)
    assert destination.tolist() == source.tolist()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (numpy.zeros(7, "f4"), "28 bytes into 24"),
        (numpy.zeros(12, "f4")[::2], "not contiguous"),
        (numpy.zeros(6, "i4"), "does not convert int32 to float32"),
        (numpy.zeros((2, 3), "f4", order="F"), "different orders"),
        (numpy.zeros(3, object), "Python objects"),
        ([0.0] * 6, "not list"),
    ],
)
def test_a_bad_copy_leaves_the_destination_intact(pinned_pool, source, cause):
    destination, back = vrampool.empty((2, 3), "f4"), numpy.zeros((2, 3), "f4")
    vrampool.copy(destination, numpy.ones((2, 3), "f4"))
    with pytest.raises(vrampool.Error, match=cause):
        vrampool.copy(destination, source)
    vrampool.copy(back, destination)
    assert (back == 1).all()


def test_a_read_only_or_overlapping_destination_is_refused():
    array = numpy.arange(8, dtype="uint8")
    for destination, cause in [(bytes(4), "read-only"), (array[2:6], "overlap")]:
        with pytest.raises(vrampool.Error, match=cause):
            vrampool.copy(destination, array[:4])
    assert array.tolist() == list(range(8))


def test_hints_for_managed_memory_change_no_byte():
    array = vrampool.empty(64 * KIB, "uint8", kind="managed")
    array[...] = 3
    for advice in _core.Advice.__members__:
        vrampool.advise(array, advice)
    vrampool.advise(array, "preferred_location", device="host")
    for location in (0, "device", "host"):
        vrampool.prefetch(array, location)
    assert (array == 3).all()
    with pytest.raises(vrampool.Error, match="unknown advice 'fast'"):
        vrampool.advise(array, "fast")
    with pytest.raises(vrampool.Error, match="unknown place 'disk'"):
        vrampool.prefetch(array, "disk")


def test_pageable_memory_takes_no_view_and_no_hint():
    for call in (vrampool.device_view, lambda array: vrampool.prefetch(array, 0)):
        with pytest.raises(vrampool.Error, match="is in pageable memory"):
            call(numpy.ones(4))


FORK = """
    import os, warnings, numpy, vrampool
    warnings.simplefilter("ignore", DeprecationWarning)
    vrampool.pool("pinned").reserve("64MiB")
    pooled, own = vrampool.empty(8 << 20, "uint8", kind="pinned"), numpy.empty(8 << 20, "uint8")
    on_device = vrampool.pool().allocate(8 << 20)
    with vrampool.pin(own):
        for array in (pooled, own):
            array[...] = 1
            reader, writer = os.pipe()
            if os.fork() == 0:
                os.read(reader, 1)
                array[-1] = 9
                os._exit(int(array.min() not in (1, 2)))
            array[...] = 2
            os.write(writer, b"!")
            status = os.wait()[1]
            vrampool.copy(on_device, array)
            print(status, set(on_device.read()))
"""


def test_after_a_fork_the_device_sees_the_parents_new_bytes():
    assert run_python(FORK).stdout.splitlines() == ["0 {2}"] * 2
