"""Closed persistent variables leave the card under pressure."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import MIB, Stream, simulator

import vrampool

COUNT = 16 * MIB // 4


@pytest.fixture
def variables(pool):
    """Three of 16 MiB under a limit of 64, used last in the order 1, 0, 2."""
    pool.limit = 64 * MIB
    made = [
        vrampool.persistent(f"spilling {at}", lambda at=at: numpy.arange(COUNT, dtype="i4") + at)
        for at in range(3)
    ]
    for at in (0, 1, 2, 1, 0, 2):
        with made[at].on_device(library="numpy") as array:
            array += 10
    del array
    yield made
    vrampool.clear_persistent()


def holds(variable, first):
    with variable.on_device("r", library="numpy") as array:
        return (array == numpy.arange(COUNT) + first).all()


def have_left(variables):
    return [not variable._value.spillable_bytes() for variable in variables]


def test_the_least_recently_used_leave_and_no_more_than_it_takes(pool, variables):
    with pool.allocate(32 * MIB):
        assert (have_left(variables), vrampool.stats().asleep) == ([False, True, False], 16 * MIB)
    with pool.allocate(40 * MIB):
        assert have_left(variables) == [True, True, False]
    assert all(holds(variable, 20 + at) for at, variable in enumerate(variables))
    assert (vrampool.stats().asleep, [variable.downloads for variable in variables]) == (0, [0, 0, 0])


def test_they_take_turns_when_only_one_fits(pool, variables):
    with pool.allocate(48 * MIB):
        for at in (0, 1, 2, 0, 1):
            assert holds(variables[at], 20 + at)
            assert have_left(variables) == [other != at for other in range(3)]


def test_one_that_is_open_stays_and_an_array_that_was_kept_stays_good(pool, variables):
    with variables[1].on_device(library="numpy") as kept:
        kept = kept[5:]
    with variables[0].on_device(library="numpy"), ThreadPoolExecutor() as threads:
        threads.submit(pool.allocate, 48 * MIB).result().free()
        assert have_left(variables) == [False, True, True]
        with pytest.raises(vrampool.OutOfMemoryError):
            threads.submit(pool.allocate, 52 * MIB).result()
    assert kept[0] == 26


def test_a_graph_brings_one_back(pool, variables):
    stream = Stream()
    with variables[1].on_device() as kept:
        pass
    simulator.begin_capture(stream.ptr)
    simulator.fill(kept.__cuda_array_interface__["data"][0], 16 * MIB, 0, stream.ptr)
    graph = simulator.end_capture(stream.ptr)
    pool.allocate(64 * MIB).free()
    simulator.launch_graph(graph, stream.ptr)
    assert have_left(variables) == [True, False, True]
    with variables[1].on_host("r") as array:
        assert not array.any()
    simulator.destroy_graph(graph)


def test_one_stays_while_work_on_a_kept_array_may_be_queued(pool, variables, monkeypatch):
    monkeypatch.setattr("vrampool._persistent.spill._PATIENCE", 0.01)
    stream = Stream(held=True)
    with variables[1].on_device("r", stream=Stream()) as kept:
        pass
    simulator.fill(kept.__cuda_array_interface__["data"][0], 16 * MIB, 0, stream.ptr)
    del kept
    with pytest.raises(vrampool.OutOfMemoryError):
        pool.allocate(64 * MIB)
    stream.resume()
    pool.allocate(64 * MIB).free()


def test_none_leaves_for_a_request_that_could_not_fit_anyway(pool, variables):
    with pool.allocate(16 * MIB), pytest.raises(vrampool.OutOfMemoryError):
        pool.allocate(52 * MIB)
    assert not any(have_left(variables))


def test_one_that_has_left_can_be_written_cleared_or_slept(pool, variables):
    pool.allocate(64 * MIB).free()
    variables[0].clear()
    with variables[1].on_host() as array:
        array += 5
    vrampool.sleep()
    assert [holds(variables[0], 0), holds(variables[1], 26), holds(variables[2], 22)] == [True] * 3


def test_one_with_no_room_to_return_is_used_where_it_lies(pool, variables):
    with pool.allocate(64 * MIB):
        assert holds(variables[0], 20)
        assert all(have_left(variables))
    assert holds(variables[0], 20)
    assert have_left(variables) == [False, True, True]
