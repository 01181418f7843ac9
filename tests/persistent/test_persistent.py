"""Persistent variables on the simulated device."""

import runpy
import threading
import time
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, Stream, run_together, simulator

import vrampool
from vrampool import _core
from vrampool._persistent.copy_streams import idle_stream

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "running_total.py"


@pytest.fixture(autouse=True)
def _cleared(pool):
    yield
    vrampool.clear_persistent()
    vrampool._persistent.variables._variables.clear()


def ones():
    return numpy.ones(8, "uint8")


def on_host(variable):
    with variable.on_host("r") as array:
        return array.tolist()


def on_device(variable):
    with variable.on_device("r", library="numpy") as array:
        return array.tolist()


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


def test_the_example_uploads_once_and_never_downloads(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "After 100 calls: 402.0, with 1 upload and 0 downloads",
        "After clear(): 6.0",
    ]


def test_it_survives_trimming_and_has_no_host_copy_until_asked(pool):
    variable = vrampool.persistent("kept", ones)
    assert on_device(variable) == [1] * 8
    assert vrampool.free_unused().by_library["persistent"] == 512
    assert variable._value._on_host is None
    assert on_host(variable) == [1] * 8
    variable.clear()
    assert (pool.in_use, vrampool.pool("pinned").in_use, variable.downloads) == (0, 0, 0)


def test_a_name_belongs_to_its_module_unless_it_has_a_dot():
    elsewhere = {"__name__": "elsewhere", "vrampool": vrampool, "ones": ones}
    assert vrampool.persistent("a", ones) is vrampool.persistent("a", ones)
    assert vrampool.persistent("a", ones) is not eval("vrampool.persistent('a', ones)", elsewhere)
    assert vrampool.persistent("my.a", ones) is eval("vrampool.persistent('my.a', ones)", elsewhere)


def test_the_initialiser_runs_once_when_threads_race():
    runs, start = [], threading.Barrier(8)

    def slowly():
        runs.append(time.sleep(0.02))
        return ones()

    def add_one():
        start.wait()
        with vrampool.persistent("raced", slowly).on_device("rw", library="numpy") as array:
            before = array.copy()
            time.sleep(0.002)
            array[...] = before + 1

    threads = [threading.Thread(target=add_one) for _ in range(8)]
    run_together(threads)
    assert (len(runs), on_host(vrampool.persistent("raced", slowly))) == (1, [9] * 8)


@pytest.mark.parametrize(
    ("initialiser", "error", "cause"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: numpy.array(["text"]), vrampool.Error, "can't hold"),
        (lambda: None, vrampool.Error, "can't hold"),
        (lambda: on_host(vrampool.persistent("broken", ones)), vrampool.Error, "uses the variable itself"),
    ],
)
def test_a_failed_initialiser_leaves_nothing_and_the_next_call_tries_again(pool, initialiser, error, cause):
    with pytest.raises(error, match=cause):
        on_device(vrampool.persistent("broken", initialiser))
    assert pool.in_use == 0
    assert on_device(vrampool.persistent("broken", ones)) == [1] * 8


def test_the_initial_value_is_copied_from_any_layout_and_either_side():
    model = numpy.arange(12.0).reshape(3, 4)
    staged = vrampool.empty((3, 4), "f8", kind="pinned")
    vrampool.copy(packed := vrampool.empty((3, 4), "f8"), model)
    staged[...] = model
    for number, (value, expected) in enumerate(
        [
            (model.T[::-1], model.T[::-1].tolist()),
            (staged, model.tolist()),
            (packed, model.tolist()),
            (vrampool.device_view(staged.T[::-2]), model.T[::-2].tolist()),
            (2.5, 2.5),
            (numpy.zeros((0, 2)), []),
        ]
    ):
        variable = vrampool.persistent(f"layout{number}", lambda value=value: value)
        assert on_device(variable) == on_host(variable) == expected
    staged[...] = 0
    assert on_device(vrampool.persistent("layout1", ones)) == model.tolist()


@pytest.mark.parametrize("mode", ["w", "rw"])
def test_both_halves_written_on_the_host_in_turn_reach_the_device(mode):
    variable = vrampool.persistent("halves", ones)
    for half, value in [(slice(4), 2), (slice(4, 8), 3)]:
        with variable.on_host(mode) as array:
            array[half] = value
    assert (on_device(variable), variable.uploads) == ([2] * 4 + [3] * 4, 1)


def test_a_kept_view_never_touches_memory_given_to_another(pool):
    variable = vrampool.persistent("viewed", ones)
    with variable.on_device("rw", library="numpy") as kept_on_device:
        pass
    with variable.on_host("rw") as kept_on_host:
        pass
    variable.clear()
    vrampool.free_unused()
    assert on_device(variable) == on_host(variable)
    kept_on_device[...] = kept_on_host[...] = 9
    assert on_device(variable) == on_host(variable) == [1] * 8


def test_misuse_is_refused_and_the_data_is_intact():
    variable, other = vrampool.persistent("guarded", ones), vrampool.persistent("other", ones)
    on_device(other)
    with variable.on_host("r") as array:
        assert not array.flags.writeable
        assert on_device(variable) == [1] * 8
        for misuse, cause in [
            (lambda: variable.on_device("w").__enter__(), "open on the host in mode 'r'"),
            (lambda: variable.on_device("rwx"), "unknown mode 'rwx'"),
            (lambda: variable.on_device("r", library="jax"), "unknown library 'jax'"),
            (lambda: variable.on_device("r", library="cupy"), "can't use the simulated device"),
            (lambda: vrampool.persistent("guarded", ones, device=1), "is on device 0"),
            (lambda: vrampool.persistent("guarded", ones()), "must be a function"),
            (variable.clear, "while it is open"),
            (vrampool.clear_persistent, "while it is open"),
        ]:
            with pytest.raises(vrampool.Error, match=cause):
                misuse()
    with variable.on_device("rw"), pytest.raises(vrampool.Error, match="open on the device in mode 'rw'"):
        on_host(variable)
    assert (on_host(variable), other.uploads) == ([1] * 8, 1)


def test_no_access_waits_for_an_unrelated_stream(pool):
    variable, busy, first, second = vrampool.persistent("free", ones), Stream(held=True), Stream(), Stream()
    busy.fill(pool.allocate(8, busy), 0)
    host_waits = simulator.report().host_waits
    for stream in (first, second):
        with variable.on_device("rw", stream=stream) as array:
            simulator.fill(address_of(array), 8, 5, stream.ptr)
        assert on_host(variable) == [5] * 8
    assert simulator.report().host_waits == host_waits


def test_clearing_waits_for_no_unrelated_stream_and_keeps_the_block_from_unfinished_accesses(pool):
    variable = vrampool.persistent("cleared", lambda: numpy.ones(8 * MIB, "uint8"))
    busy, slow = Stream(held=True), Stream(held=True)
    busy.fill(pool.allocate(8, busy), 0)
    end, addresses = _core.Mark(0, busy.ptr), []
    for stream in [slow, *[Stream()] * 20]:
        with variable.on_device("rw", stream=stream) as array:
            addresses.append(array._layout.ptr)
            simulator.fill(addresses[-1], 8, 5, stream.ptr)
        del array
        variable.clear()
    assert addresses[0] not in addresses[1:]
    assert len(set(addresses)) <= 3
    pool.allocate(64 * MIB, Stream())
    assert not end.has_finished()


@pytest.mark.parametrize("is_cleared", [True, False])
def test_many_names_share_few_streams(monkeypatch, is_cleared):
    made, create_stream = [], _core.create_stream
    monkeypatch.setattr(_core, "create_stream", lambda device: made.append(device) or create_stream(device))
    for number in range(5000):
        variable = vrampool.persistent(f"name{number}", ones)
        with variable.on_device("rw", library="numpy") as array:
            array[0] = number % 256
        assert on_host(variable)[:2] == [number % 256, 1]
        if is_cleared:
            variable.clear()
    assert len(made) <= 2


def test_a_stream_that_still_has_work_is_not_lent_for_another_copy(pool):
    with idle_stream(0) as busy:
        simulator.hold(busy, True)
        simulator.fill(pool.allocate(8, busy).ptr, 8, 0, busy)
    with idle_stream(0) as one, idle_stream(0) as other:
        assert len({busy, one, other}) == 3
    simulator.hold(busy, False)


def test_nested_blocks_on_two_streams_are_ordered():
    variable, outer, inner = vrampool.persistent("nested", ones), Stream(held=True), Stream(held=True)
    with variable.on_device("w", stream=outer) as array:
        simulator.fill(address_of(array), 8, 2, outer.ptr)
        with variable.on_device("rw", stream=inner):
            simulator.fill(address_of(array), 4, 3, inner.ptr)
        simulator.fill(address_of(array), 2, 4, outer.ptr)
    assert on_host(variable) == [4, 4, 3, 3, 2, 2, 2, 2]


STEP = st.tuples(
    st.sampled_from(["host", "no stream", 0, 1, 2, "clear", "toggle"]),
    st.sampled_from(["r", "w", "rw"]),
    st.integers(0, 7),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(STEP, min_size=8, max_size=40))
def test_random_accesses_agree_with_numpy_and_copy_the_least(steps):
    variable = vrampool.persistent("random", ones)
    variable.clear()
    streams, seen = [Stream(held=number > 0) for number in range(3)], vrampool.pool().allocate(8 * len(steps))
    model, current, copies, expected = ones(), {"host"}, {"host": 0, "device": 0}, b""
    for number, (where, mode, index) in enumerate(steps):
        if where == "toggle":
            simulator.hold(streams[index % 3].ptr, mode != "r")
            continue
        if where == "clear":
            variable.clear()
            model, current, copies = ones(), {"host"}, {"host": 0, "device": 0}
            continue
        side, written = "host" if where == "host" else "device", slice(0 if mode == "w" else index, 8)
        is_first = variable._value is None
        copies[side] += "r" in mode and side not in current
        # The initial value is not kept on the host unless the host asks for it.
        current = {side} if "w" in mode or is_first else current | {side}
        if where == "host":
            with variable.on_host(mode) as array:
                assert mode == "w" or array.tolist() == model.tolist()
                if "w" in mode:
                    array[written] = number
        else:
            stream = streams[index % 3 if where == "no stream" else where]
            with variable.on_device(mode, stream=None if where == "no stream" else stream) as array:
                if "r" in mode:
                    _core.copy(0, seen.ptr + len(expected), address_of(array), 8, stream.ptr)
                    expected += model.tobytes()
                if "w" in mode:
                    simulator.fill(address_of(array) + written.start, 8 - written.start, number, stream.ptr)
        if "w" in mode:
            model[written] = number
        assert (variable.uploads, variable.downloads) == (copies["device"], copies["host"])
    assert (seen.read(len(expected)), on_host(variable)) == (expected, model.tolist())
    assert simulator.report().violations == []


def test_a_consumer_on_another_stream_is_ordered_on_both_sides():
    variable, named, consumer = vrampool.persistent("exported", ones), Stream(held=True), Stream(held=True)
    with variable.on_host("w") as array:
        array[...] = 7
    with variable.on_device("rw", stream=named) as array:
        array.__dlpack__(stream=consumer.ptr)
        simulator.fill(address_of(array), 4, 8, consumer.ptr)
    assert on_host(variable) == [8] * 4 + [7] * 4


def test_a_background_copy_of_the_host_array_sees_its_value_of_that_moment(pool):
    variable, slow, result = vrampool.persistent("copied", ones), Stream(held=True), pool.allocate(8)
    with variable.on_host("r") as array:
        vrampool.copy(result, array, stream=slow)
    with variable.on_host("w") as array:
        array[...] = 9
    assert result.read() == b"\1" * 8


def test_a_write_is_not_forgotten_when_a_capture_begins_during_its_block(pool):
    variable, slow, capturing = vrampool.persistent("interrupted", ones), Stream(held=True), Stream()
    with variable.on_device("rw") as array:
        simulator.fill(address_of(array), 8, 5, slow.ptr)
        simulator.begin_capture(capturing.ptr)
        pool.allocate(8, capturing)
    with pytest.raises(vrampool.Error, match="graph capture"):
        on_host(variable)
    simulator.destroy_graph(simulator.end_capture(capturing.ptr))
    assert on_host(variable) == [5] * 8


def test_two_threads_that_wait_for_each_other_are_told():
    both_open, errors = threading.Barrier(2), []

    def open_both(first, second):
        try:
            with vrampool.persistent(first, ones).on_device("rw"):
                both_open.wait()
                on_device(vrampool.persistent(second, ones))
        except vrampool.Error as error:
            errors.append(str(error))

    threads = [threading.Thread(target=open_both, args=names) for names in ("ab", "ba")]
    run_together(threads)
    assert "would wait for ever" in errors[0]


def test_a_thread_that_opens_again_at_once_lets_the_waiting_one_in_first():
    variable, order = vrampool.persistent("fair", ones), []

    def take_turn(name):
        with variable.on_host("rw"):
            order.append(name)

    with variable.on_host("rw"):
        (waiter := threading.Thread(target=take_turn, args=["waiter"], daemon=True)).start()
        while not variable._waiters:
            waiter.join(0.001)
    take_turn("holder")
    waiter.join()
    assert order == ["waiter", "holder"]


def test_overlapping_readers_do_not_keep_a_writer_out(monkeypatch):
    monkeypatch.setattr(vrampool._persistent.turns, "_READERS_PATIENCE", 60)
    variable, order = vrampool.persistent("fair", ones), []

    def take_turn(mode):
        with variable.on_host(mode):
            order.append(mode)

    threads = [threading.Thread(target=take_turn, args=[mode], daemon=True) for mode in ("w", "r")]
    with variable.on_host("r"):
        for count, thread in enumerate(threads, 1):
            thread.start()
            while len(variable._waiters) < count and thread.is_alive():
                thread.join(0.001)
        assert on_host(variable) == [1] * 8  # a nested block goes first
    for thread in threads:
        thread.join()
    assert order == ["w", "r"]


def test_a_reader_gets_past_a_writer_if_the_open_reader_waits_for_it():
    variable, seen = vrampool.persistent("helped", ones), []

    def write():
        with variable.on_host("w") as array:
            array[:] = 2

    with variable.on_host("r"):
        (writer := threading.Thread(target=write, daemon=True)).start()
        while not variable._waiters:
            writer.join(0.001)
        run_together([threading.Thread(target=lambda: seen.extend(on_host(variable)), daemon=True)])
    writer.join()
    assert (seen, on_host(variable)) == ([1] * 8, [2] * 8)


def test_two_initialisers_that_wait_for_each_other_are_told():
    both_run, errors = threading.Barrier(2), []

    def declare(name, other):
        def initialise():
            if not errors:
                both_run.wait(5)
            return on_host(variables[other])

        return vrampool.persistent(name, initialise)

    def use(variable):
        try:
            on_host(variable)
        except (vrampool.Error, threading.BrokenBarrierError) as error:
            errors.append(str(error))
            both_run.abort()

    variables = {"a": declare("a", "b"), "b": declare("b", "a")}
    run_together([threading.Thread(target=use, args=[each], daemon=True) for each in variables.values()])
    assert any("would wait for ever" in error for error in errors)


def test_one_block_object_is_not_open_twice_at_once():
    variable = vrampool.persistent("shared", ones)
    block = variable.on_host("rw")
    with block as array:
        with pytest.raises(vrampool.Error, match="in use already"), block:
            pass
        with pytest.raises(vrampool.Error, match="while it is open"):
            variable.clear()
        array += 1
    with block as array:
        assert array[0] == 2


def test_pinning_the_host_side_changes_no_result(pool):
    variable, slow, seen = vrampool.persistent("pinned", ones), Stream(held=True), pool.allocate(8)
    with variable.on_host("r") as kept:
        pass
    with vrampool.pin(kept):
        with variable.on_device("r", stream=slow) as array:
            vrampool.copy(seen, array, stream=slow)
        with variable.on_host("w") as array:
            array[:] = 2
        slow.hold()
        with variable.on_device("w", stream=slow) as array:
            simulator.fill(address_of(array), 8, 3, slow.ptr)
        assert on_host(variable) == [3] * 8
    assert seen.read() == bytes([1] * 8)


def test_clear_lets_an_initialiser_that_never_ran_be_replaced():
    vrampool.persistent("unused", ones).clear()
    assert on_host(vrampool.persistent("unused", lambda: [4])) == [4]


@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_a_buffer_as_the_initial_value_is_read_after_its_work(kind):
    with vrampool.pool(kind).allocate(4, slow := Stream(held=True)) as buffer:
        slow.fill(buffer, 5)
        assert on_host(vrampool.persistent("bytes", lambda: buffer)) == [5] * 4
    vrampool.free_unused()


def test_a_mask_is_not_dropped_in_silence():
    with pytest.raises(vrampool.Error, match="can't keep a mask"):
        on_host(vrampool.persistent("masked", lambda: numpy.ma.array([1, 2], mask=[0, 1])))
