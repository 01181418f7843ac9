"""Host memory on the simulated device."""

import copy
import pickle
import weakref

import numpy
import pytest
from support import MIB, ByteAt, Stream, clean_pool, simulator
from support.suites.host import *  # noqa: F403
from support.suites.host import is_pinned

import vrampool


@pytest.mark.parametrize("kind", ["pinned", "managed"])
@pytest.mark.parametrize("separate", [False, True])
def test_a_kernel_writes_and_the_host_reads_with_no_copy(kind, separate):
    simulator.set_separate_device_addresses(separate)
    with clean_pool(kind) as pool, pool.allocate(512), pool.allocate(5) as buffer:
        simulator.set_separate_device_addresses(False)
        assert (buffer.device_ptr != buffer.ptr) == (separate and kind == "pinned")
        assert vrampool.device_view(buffer).__cuda_array_interface__["data"][0] == buffer.device_ptr
        for index in range(5):
            simulator.fill(buffer.device_ptr + index, 1, index + 1, 0)
        assert list(memoryview(buffer)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_not_even_its_own_stream_gets_an_unfinished_block(kind):
    with clean_pool(kind) as pool:
        stream = Stream(held=True)
        with pool.allocate(8 * MIB, stream) as block:
            stream.fill(block, 1)
            address = block.ptr
        with pool.allocate(8 * MIB, stream) as successor:
            assert successor.ptr != address


@pytest.mark.parametrize(("limit", "most"), [("128MiB", 128 * MIB), (None, 320 * MIB)])
def test_uploads_on_a_slow_stream_stay_bounded_and_right(pinned_pool, limit, most):
    pinned_pool.limit = limit
    slow, results = Stream(held=True), vrampool.pool().allocate(200)
    for number in range(200):
        array = vrampool.empty(32 * MIB, "uint8", kind="pinned")
        array[-1] = number
        vrampool.copy(ByteAt(results.ptr + number), array[-1:], stream=slow)
        del array
    assert list(results.read()) == list(range(200))
    assert pinned_pool.stats().peak_reserved <= most


def test_a_copy_on_a_stream_outlasts_its_arrays(pinned_pool):
    slow, own, result = Stream(held=True), Stream(), vrampool.pool().allocate(8 * MIB)
    source = vrampool.pool().allocate(8 * MIB, own)
    own.fill(source, 1)
    vrampool.copy(result, source, stream=slow)
    del source
    own.fill(vrampool.pool().allocate(8 * MIB, own), 2)
    assert result.read(1) == b"\1"

    foreign = numpy.ones(8 * MIB, "uint8")
    with vrampool.pin(foreign):
        vrampool.copy(result, foreign, stream=slow)
    alive = weakref.ref(foreign)
    del foreign
    vrampool.free_unused()
    assert alive() is None


def test_with_no_stream_a_copy_follows_all_queued_work(pinned_pool):
    busy, back = Stream(held=True), numpy.zeros(8, "uint8")
    busy.fill(source := vrampool.pool().allocate(8, busy), 4)
    vrampool.copy(back, source)
    assert back.tolist() == [4] * 8


def test_a_refused_pinning_is_explained_and_the_data_is_intact(pinned_pool):
    array = numpy.ones(MIB)
    simulator.fail_calls(0, 1, True)
    with pytest.raises(vrampool.Error, match=r"refused to pin 8\.00 MiB"), vrampool.pin(array):
        pass
    assert (is_pinned(array), array.sum()) == (False, MIB)


def test_the_pinned_limit_starts_at_half_of_the_host(pinned_pool):
    default = pinned_pool.limit
    pinned_pool.limit = "50%"
    assert 0 < pinned_pool.limit == default


def test_hints_are_dropped_where_the_device_takes_none():
    array = vrampool.empty(8, "uint8", kind="managed")
    hints = simulator.report().hints
    vrampool.prefetch(array, 0)
    simulator.set_concurrent_managed_access(False)
    try:
        vrampool.prefetch(array, 0)
        vrampool.advise(array, "accessed_by")
    finally:
        simulator.set_concurrent_managed_access(True)
    assert simulator.report().hints == hints + 1


@pytest.mark.new_process(VRAMPOOL_SIMULATED_MEMORY="1GiB")
def test_managed_memory_passes_the_cards_free_memory_only_under_a_higher_limit():
    managed = vrampool.pool("managed")
    with vrampool.pool().allocate("600MiB"), managed.allocate("300MiB"):
        with pytest.raises(vrampool.OutOfMemoryError, match="unless you set a higher limit"):
            managed.allocate("300MiB")
        managed.limit = "3GiB"
        assert managed.allocate("2GiB").nbytes == 2048 * MIB


def test_staged_copies_neither_grow_nor_wait_beside_a_busy_stream(pinned_pool):
    busy, own, on_device = Stream(held=True), Stream(), vrampool.pool().allocate(24 * MIB)
    busy.fill(vrampool.pool().allocate(8, busy), 0)
    host_waits = simulator.report().host_waits
    for _ in range(15):
        vrampool.copy(on_device, numpy.ones(24 * MIB, "uint8"), stream=own)
    assert (pinned_pool.reserved, simulator.report().host_waits) == (24 * MIB, host_waits)


def test_an_upload_of_a_partly_pinned_array_follows_a_queued_download(pinned_pool):
    slow, array = Stream(held=True), numpy.zeros(MIB, "uint8")
    first, second = vrampool.pool().allocate(MIB // 2), vrampool.pool().allocate(MIB)
    slow.fill(first, 5)
    with vrampool.pin(array[: MIB // 2]):
        vrampool.copy(array[: MIB // 2], first, stream=slow)
        vrampool.copy(second, array, stream=slow)
    assert second.read(1) == b"\5"


def test_pinned_bytes_cannot_move(pinned_pool):
    data = bytearray(MIB)
    with vrampool.pin(data), pytest.raises(BufferError):
        data.extend(bytes(MIB))


@pytest.mark.parametrize("size", [1024, 32 * MIB])
def test_an_upload_follows_a_queued_download_to_the_arrays_pinned_middle(pinned_pool, size):
    slow, array = Stream(held=True), numpy.zeros(size, "uint8")
    middle = array[size // 4 : size // 2]
    first, second = vrampool.pool().allocate(middle.nbytes), vrampool.pool().allocate(size)
    slow.fill(first, 5)
    with vrampool.pin(middle):
        vrampool.copy(middle, first, stream=slow)
        vrampool.copy(second, array, stream=slow)
    assert second.read(1, size // 4) == b"\5"


def test_an_array_can_be_resized_as_soon_as_its_pin_has_ended(pinned_pool):
    data = bytearray(4096)
    with vrampool.pin(data):
        vrampool.copy(vrampool.pool().allocate(4096), data, stream=Stream(held=True))
    data.clear()
    assert not data


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_view_refuses_a_copy_that_would_not_keep_its_memory(pinned_pool, duplicate):
    with pytest.raises(vrampool.Error, match="can't be pickled or deep-copied"):
        duplicate(vrampool.device_view(vrampool.empty(8, "uint8", kind="pinned")))


def test_a_reversed_view_is_not_offered_through_dlpack(pinned_pool):
    with pytest.raises(vrampool.Error, match="negative strides"):
        numpy.from_dlpack(vrampool.device_view(vrampool.empty(8, "uint8", kind="pinned")[::-1]))
    one_row = vrampool.empty((1, 8), "uint8", kind="pinned")[::-1]
    assert numpy.from_dlpack(vrampool.device_view(one_row)).shape == (1, 8)


def test_an_array_with_a_null_address_is_refused(pool):
    with pytest.raises(vrampool.Error, match="address is null"):
        vrampool.copy(bytearray(1), ByteAt(0))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda fields: fields.pop("shape"), "it has no 'shape'"),
        (lambda fields: fields.update(data=7), "malformed"),
        (lambda fields: fields.update(data=(-8, False)), "address can't be negative"),
        (lambda fields: fields.update(data=(1.5, False)), "address must be an integer"),
        (lambda fields: fields.update(data=("12", False)), "address must be an integer"),
        (lambda fields: fields.update(shape=(-1, -1)), "length can't be negative"),
        (lambda fields: fields.update(shape=(1.0,)), "length must be an integer"),
        (lambda fields: fields.update(strides=(1, 1)), "its strides are"),
        (lambda fields: fields.update(typestr="nonsense"), "nonsense"),
        (lambda fields: fields.update(typestr=None), "'None' not understood"),
        (lambda fields: fields.update(typestr="|O"), "Python objects"),
    ],
)
def test_a_malformed_array_interface_is_refused(pool, change, cause):
    with pool.allocate(8) as buffer:
        buffer.write(b"unmarked")
        array = ByteAt(buffer.ptr)
        change(array.__cuda_array_interface__)
        with pytest.raises(vrampool.Error, match=cause):
            vrampool.copy(array, b"x")
        assert buffer.read() == b"unmarked"


def test_a_buffer_takes_times_but_no_objects(pool):
    with pool.allocate(8) as buffer:
        buffer.write(numpy.array([3], "datetime64[s]"))
        with pytest.raises(vrampool.Error, match="Python objects"):
            buffer.write(numpy.array([None]))
        assert buffer.read() == (3).to_bytes(8, "little")
