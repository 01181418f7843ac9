"""Calls to disturb at each of their steps in turn, and what must hold afterwards.

A scenario yields its call. It is sent a list with the exception that the call raised, if any, which keeps
the traceback alive as an interactive session would.
"""

import _thread
import collections
import contextlib
import gc
import itertools
import signal
import threading
import weakref

import numpy
import pytest

import vrampool
from support import KIB, Stream, holds_only, simulator
from support.suites.host import is_pinned, random_bytes
from vrampool import _core
from vrampool._arrays import libraries
from vrampool._persistent import access, variables
from vrampool._transfer import copy, staging

KINDS = ("device", "pinned", "managed")
SCENARIOS = {}


def scenario(*cases):
    def register(steps):
        for case in cases or [()]:
            SCENARIOS["-".join([steps.__name__, *map(str, case)])] = lambda case=case: steps(*case)

    return register


@pytest.fixture
def quick_rounds(pool, monkeypatch):
    """Stages tiny copies through a ring of two slots, and hides pytest's own objects from the collector."""
    monkeypatch.setattr(copy, "_WORTH_STAGING", 8 * KIB)
    monkeypatch.setattr(staging, "_SLOT", 4 * KIB)
    monkeypatch.setattr(staging, "_MOST_THREADS", 1)
    monkeypatch.setattr(staging, "_SLOTS_IN_FLIGHT", 1)
    gc.freeze()
    yield
    gc.unfreeze()
    variables._variables.clear()


def scenarios_without(*words):
    return [name for name in SCENARIOS if not any(word in name for word in words)]


def disturb_each_step(name, disturb, expected=()):
    """`disturb(call, step)` makes the call, and says whether it got as far as that step."""
    in_use = [vrampool.pool(kind).in_use for kind in KINDS]
    for step in itertools.count():
        steps, caught = SCENARIOS[name](), []
        try:
            was_reached = disturb(next(steps), step)
        except expected as error:
            was_reached = True
            caught.append(error)
        with pytest.raises(StopIteration):
            steps.send(caught)
        caught.clear()
        gc.collect()
        simulator.finish_all()
        on_another_thread(vrampool.free_unused)
        assert [vrampool.pool(kind).in_use for kind in KINDS] == in_use, step
        assert simulator.report().violations == [], step
        if not was_reached:
            return step


def interrupt():
    raise KeyboardInterrupt


def each_interruption(call):
    """Yields once the exception is gone."""
    for step in itertools.count():
        with contextlib.suppress(KeyboardInterrupt):
            if not at_step(step, interrupt, call):
                return
        gc.collect()
        yield step


def at_step(step, act, call):
    """Acts at one of the points where Python runs signal handlers, and where it may switch threads."""
    # A lookup here sets the signal again. A call would also deliver it, inside the handler.
    signals = collections.defaultdict(_thread.interrupt_main)
    passed, is_over = 0, False

    def handler(*_):
        nonlocal passed
        passed += 1
        if is_over:
            return
        if passed > step:
            act()
        else:
            signals[passed]

    before = signal.signal(signal.SIGINT, handler)
    try:
        signals[0]
        call()
    finally:
        is_over, was_reached = True, passed > step
        signal.signal(signal.SIGINT, before)
    return was_reached


def on_another_thread(call):
    """Which a lock that this thread has left held would stop."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(60)
    assert results
    return results[0]


def make_garbage(*things):
    cycle = list(things)
    cycle.append(cycle)


class ForeignArray:
    """Another allocator's device memory, which goes to its next user as soon as the array is dropped."""

    def __init__(self, block, next_user):
        self.__cuda_array_interface__ = {
            "data": (block.ptr, False),
            "shape": (block.nbytes,),
            "typestr": "|u1",
        }
        self._block, self._next_user = block, next_user

    def __del__(self):
        self._next_user.fill(self._block, 0xEE)


@scenario(*itertools.product(KINDS, ["empty", "allocate"]))
def making(kind, how):
    stream, pool = Stream(held=True), vrampool.pool(kind)
    (bystander := pool.allocate(KIB)).write(b"\7" * KIB)
    stream.fill(pool.allocate("3MiB", stream), 1)

    def make():
        if how == "empty":
            numpy.from_dlpack(vrampool.empty(5 << 20, "uint8", kind=kind, stream=stream))
        else:
            with pool.allocate("5MiB", stream) as block:
                block.free(stream=0)

    yield make
    make()
    assert holds_only(bystander, 7)


@scenario(*itertools.product(KINDS))
def writing_and_reading(kind):
    stream, seen = Stream(held=True), []
    stream.fill(block := vrampool.pool(kind).allocate(8, stream), 1)

    def write_and_read():
        block.write(b"\2" * 8)
        seen.append(block.read())

    yield write_and_read
    assert seen in ([], [b"\2" * 8])
    assert holds_only(block, 2) or (not seen and holds_only(block, 1))
    block.free()


@scenario(*itertools.product(["up", "down"], ["direct", "staged"], ["stream", "no stream"]))
def copying(direction, route, order):
    size = KIB if route == "direct" else 9 * KIB
    expected, block = random_bytes(size), vrampool.pool().allocate(size)
    stream = Stream(held=True) if order == "stream" else None
    host = expected.copy() if direction == "up" else numpy.zeros(size, "uint8")
    block.write(expected if direction == "down" else bytes(size))
    ends = (block, host) if direction == "up" else (host, block)

    caught = yield lambda: vrampool.copy(*ends, stream=stream)
    if caught:
        vrampool.copy(*ends, stream=stream)
    assert block.read() == host.tobytes() == expected.tobytes()
    block.free()


@scenario(("device",), ("staged",))
def copying_into_foreign_memory(origin):
    slow, next_user, pool = Stream(held=True), Stream(), vrampool.pool()
    earlier, block = pool.allocate(8), pool.allocate(9 * KIB)
    source = pool.allocate(9 * KIB) if origin == "device" else random_bytes(9 * KIB)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_core, "record_stream", lambda *_: False)  # the pool disowns its blocks
        vrampool.copy(ForeignArray(earlier, next_user), pool.allocate(8), stream=Stream(held=True))
        destination = ForeignArray(block, next_user)
        caught = yield lambda: vrampool.copy(destination, source, stream=slow)
    destination = None
    caught.clear()
    gc.collect()
    assert simulator.report().violations == []


@scenario()
def pinning():
    array, slow, block = random_bytes(KIB), Stream(held=True), vrampool.pool().allocate(KIB)
    expected, alive = array.tobytes(), weakref.ref(array)

    def upload():
        with vrampool.pin(array):
            assert is_pinned(array)
            vrampool.copy(block, array, stream=slow)

    caught = yield upload
    assert caught or not is_pinned(array)
    caught.clear()
    gc.collect()
    on_another_thread(upload)
    assert (is_pinned(array), array.tobytes(), block.read()) == (False, expected, expected)
    array = None
    vrampool.free_unused()
    assert alive() is None


@scenario(("pin",), ("view",))
def joining_a_pin_that_only_garbage_holds(how):
    array, views = random_bytes(KIB), []
    with vrampool.pin(array):
        views.append(vrampool.device_view(array))
    make_garbage(views.pop())

    def join():
        if how == "pin":
            with vrampool.pin(array):
                assert is_pinned(array)
            return
        try:
            views.append(vrampool.device_view(array))
        except ValueError:
            assert not is_pinned(array)

    caught = yield join
    caught.clear()
    gc.collect()
    vrampool.free_unused()
    assert is_pinned(array) == bool(views)


@scenario()
def hinting():
    array = vrampool.empty(KIB, "uint8", kind="managed")
    array[...] = 3

    def hint():
        vrampool.advise(array, "read_mostly")
        vrampool.prefetch(array, 0)
        vrampool.prefetch(array, "host", stream=Stream())

    yield hint
    hint()
    assert (array == 3).all()


def new_variable(name="disturbed.variable"):
    variables._variables.pop(name, None)
    return vrampool.persistent(name, lambda: numpy.ones(9 * KIB if "large" in name else 8, "uint8"))


def values_of(variable):
    """As a stream that has never used it sees them, which must be as the host does."""
    with variable.on_device("r", stream=(stream := Stream())) as array:
        seen = vrampool.pool().allocate(array.nbytes, stream)
        vrampool.copy(seen, array, stream=stream)
    with variable.on_host("r") as array:
        assert seen.read() == array.tobytes()
        return set(array.tolist())


def open_on_device(variable, mode, stream, current=None):
    """`current` is the current stream of a GPU library, for which this stands in."""
    if current is None:
        return variable.on_device(mode, stream=stream)
    library = libraries.NO_LIBRARY._replace(current_stream=lambda device: (current.ptr, current))
    return access.Access(variable, mode, library, stream)


@scenario(
    ("new", "rw", "host", "small"),
    *itertools.product(["new", "host"], ["rw"], ["no stream", "stream"], ["small"]),
    *itertools.product(["host"], ["w", "rw"], ["library"], ["small"]),
    ("device", "rw", "host", "small"),
    ("device", "rw", "stream", "small"),
    ("device", "rw", "nested", "small"),
    ("device", "rw", "host", "large"),
    ("host", "rw", "stream", "large"),
)
def writing_a_variable(last_written_on, mode, where, size):
    variable, slow, other = new_variable(f"disturbed.{size}"), Stream(held=True), Stream(held=True)
    before, written = 1, []
    if last_written_on != "new":
        values_of(variable)
        before = 2
    if last_written_on == "host":
        with variable.on_host("w") as array:
            array[...] = 2
    elif last_written_on == "device":
        with variable.on_device("w", stream=(earlier := Stream(held=True))) as array:
            simulator.fill(array._layout.ptr, array.nbytes, 2, earlier.ptr)

    def fill(array, stream):
        nonlocal written
        arguments = array._layout.ptr, array.nbytes, 3, stream.ptr
        written += [3]  # not a call, so that no signal comes between this and the write
        simulator.fill(*arguments)

    def write():
        nonlocal written
        if where == "host":
            with variable.on_host(mode) as array:
                array[...] = 3
                written += [3]
        elif where == "nested":
            with variable.on_device(mode, stream=other), variable.on_device(mode, stream=slow) as array:
                fill(array, slow)
        elif where == "library":
            with open_on_device(variable, mode, other, current=slow) as array:
                fill(array, slow)
        else:
            with variable.on_device(mode, stream=slow if where == "stream" else None) as array:
                fill(array, slow)

    caught = yield write
    values = on_another_thread(lambda: values_of(variable))
    is_undefined = mode == "w" and not written and isinstance(caught[0], KeyboardInterrupt)
    assert is_undefined or values == set(written or [before])
    vrampool.clear_persistent()


@scenario(("one",), ("all",))
def clearing(how):
    pair = [new_variable(f"disturbed.{name}") for name in "ab"]
    for variable in pair:
        with variable.on_device("w", stream=(slow := Stream(held=True))) as array:
            simulator.fill(array._layout.ptr, array.nbytes, 2, slow.ptr)
    del array

    caught = yield pair[0].clear if how == "one" else vrampool.clear_persistent
    assert on_another_thread(lambda: values_of(pair[0])) in ([{1}, {2}] if caught else [{1}])
    on_another_thread(vrampool.clear_persistent)
