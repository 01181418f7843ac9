"""Copies that involve two simulated devices."""

import pytest
from support import Stream, holds_only, simulator

import vrampool

pytestmark = pytest.mark.new_process(VRAMPOOL_SIMULATED_DEVICES="2")


def hold_default_stream(device, stream):
    simulator.set_current_device(device)
    simulator.hold(stream, True)
    simulator.set_current_device(0)


def filled(device, value, stream=None):
    buffer = vrampool.pool(device=device).allocate(8, stream)
    buffer.write(bytes([value] * 8))
    return buffer


@pytest.mark.parametrize("stream", [1, 2])
def test_a_source_that_is_freed_on_its_default_stream_outlasts_the_copy(stream):
    source, destination = filled(0, 1, stream), filled(1, 0, stream)
    hold_default_stream(1, stream)
    vrampool.copy(destination, source, stream=stream)
    source.free()
    simulator.fill(vrampool.pool().allocate(8, stream).ptr, 8, 9, stream)
    assert (holds_only(destination, 1), simulator.report().violations) == (True, [])


@pytest.mark.parametrize("stream", [1, 2])
def test_a_copy_follows_the_default_stream_of_the_sources_device(stream):
    source, destination = filled(0, 1, stream), filled(1, 0, stream)
    hold_default_stream(0, stream)
    simulator.fill(source.ptr, 8, 5, stream)
    vrampool.copy(destination, source, stream=stream)
    assert (holds_only(destination, 5), simulator.report().violations) == (True, [])


@pytest.mark.parametrize("way", ["read", "copy"])
def test_a_call_with_no_stream_follows_the_work_of_every_device(way):
    pinned, result = vrampool.pool("pinned").allocate(8), bytearray(8)
    vrampool.copy(pinned, filled(1, 7), stream=Stream(device=1, held=True))
    vrampool.copy(result, pinned.read() if way == "read" else pinned)
    assert result == bytes([7] * 8)


def test_a_failed_initialiser_does_not_tie_a_variable_to_its_device():
    with pytest.raises(ZeroDivisionError), vrampool.persistent("moved", lambda: 1 / 0).on_device():
        pass
    simulator.set_current_device(1)
    with vrampool.persistent("moved", lambda: [1]).on_device():
        assert [vrampool.pool(device=device).in_use for device in (0, 1)] == [0, 512]
