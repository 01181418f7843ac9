"""Contexts of a program's own, as PyCUDA and OpenMM make, and green ones."""

import contextlib
import ctypes
import threading
from pathlib import Path

import numpy
import pytest
from support import MIB
from support.building import NVCC, output_of

import vrampool

pytestmark = pytest.mark.new_process
LEGACY, PER_THREAD = 1, 2
NON_BLOCKING = 1


def call(name, *arguments):
    function = getattr(ctypes.CDLL("libcuda.so.1"), name)
    result = function(*(ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments))
    assert result == 0, f"{name} gave {result}"


def made_by(name, *arguments):
    call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
    return handle.value


class Stream:
    """The pool takes it for one that stays alive."""

    def __init__(self, flags=NON_BLOCKING):
        self.cuda_stream = made_by("cuStreamCreate", flags)


class Context:
    def __init__(self, image, kind):
        if kind == "own":
            self.handle = made_by("cuCtxCreate_v2", 0, 0)
            made_by("cuCtxPopCurrent_v2")
        elif kind == "green":
            call("cuDeviceGetDevResource", 0, every_sm := ctypes.create_string_buffer(1024), 1)
            self.green = made_by("cuGreenCtxCreate", made_by("cuDevResourceGenerateDesc", every_sm, 1), 0, 1)
            self.handle = made_by("cuCtxFromGreenCtx", self.green)
        else:
            self.handle = made_by("cuDevicePrimaryCtxRetain", 0)
        with self.current():
            self._kernel = made_by("cuModuleGetFunction", made_by("cuModuleLoadData", image), b"late_write")

    @contextlib.contextmanager
    def current(self):
        call("cuCtxPushCurrent_v2", self.handle)
        yield
        made_by("cuCtxPopCurrent_v2")

    def write(self, address, value, stream, after=0.0):
        values = [ctypes.c_uint64(number) for number in (address, value, int(after * 1e9))]
        addresses = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
        with self.current():
            call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, stream, addresses, None)

    def synchronize(self):
        with self.current():
            call("cuCtxSynchronize")


@pytest.fixture
def contexts(tmp_path):
    def make(*kinds):
        cubin = tmp_path / "late_write.cubin"
        if not cubin.exists():
            output_of(NVCC, "--cubin", "-arch=native", Path(__file__).with_name("late_write.cu"), "-o", cubin)
        call("cuInit", 0)
        return [Context(cubin.read_bytes(), kind) for kind in kinds]

    return make


def first_word(block):
    vrampool.copy(result := numpy.zeros(block.nbytes, "uint8"), block)
    return result.view("uint32")[0]


@pytest.mark.parametrize(
    "kind",
    [
        "own",
        "green",
        pytest.param("own", marks=pytest.mark.new_process(VRAMPOOL_MAPPING="slabs"), id="slabs"),
    ],
)
def test_a_block_leaves_a_context_only_after_its_work(contexts, kind):
    other, primary = contexts(kind, "primary")
    pool = vrampool.pool()
    pool.limit = 8 * MIB  # so every block below is the same memory
    with other.current():
        named = Stream().cuda_stream
    ways, results = {"legacy": LEGACY, "named": named, "none": named}, {}
    if kind != "green":  # which has no such stream
        ways["per thread"] = PER_THREAD
    for way, stream in ways.items():
        for first, first_stream, second, second_stream in [
            (other, stream, primary, LEGACY),
            (primary, LEGACY, other, stream),
        ]:
            with first.current(), pool.allocate(8 * MIB, None if way == "none" else first_stream) as block:
                first.write(block.ptr, 1, first_stream, after=0.1)
            with second.current(), pool.allocate(8 * MIB, second_stream) as block:
                second.write(block.ptr, 2, second_stream)
                first.synchronize()
                results[way, first is other] = first_word(block)
    assert results == dict.fromkeys(results, 2)


def test_the_pool_outlives_contexts_that_are_destroyed_at_work(contexts):
    (primary,) = contexts("primary")
    pool, pinned = vrampool.pool(), vrampool.pool("pinned")
    for number in (1, 2):
        (other,) = contexts("own")
        with other.current():
            stream = Stream()
            kept, on_host = pool.allocate(8 * MIB, stream), pinned.allocate(MIB, stream)
            other.write(kept.ptr, number, stream.cuda_stream)
            other.write(on_host.device_ptr, number, stream.cuda_stream)
            other.synchronize()
            with pool.allocate(8 * MIB, stream) as block:
                other.write(block.ptr, 99, stream.cuda_stream, after=0.5)
            assert pool.stats().pending >= 8 * MIB  # which leaves an event of the pool's in the context
        if number == 1:
            call("cuCtxDestroy_v2", other.handle)
        else:  # by another thread, while it is still current here
            call("cuCtxSetCurrent", other.handle)
            (thread := threading.Thread(target=call, args=["cuCtxDestroy_v2", other.handle])).start()
            thread.join()
        assert pool.stats().pending == 0
        call("cuCtxSetCurrent", primary.handle)
        with pool.allocate(8 * MIB, LEGACY) as block:
            primary.write(block.ptr, 7, LEGACY)
            assert (first_word(block), first_word(kept), first_word(on_host)) == (7, number, number)
        kept.free()
        on_host.free()
    assert (pool.free_unused().reserved, pinned.free_unused().reserved) == (0, 0)


def test_the_pool_outlives_a_green_context(contexts):
    green, primary = contexts("green", "primary")
    with green.current():
        green.write((kept := vrampool.pool().allocate(MIB, LEGACY)).ptr, 5, LEGACY)
        green.synchronize()
    call("cuGreenCtxDestroy", green.green)
    with primary.current():
        assert first_word(kept) == 5
        kept.free()
        assert vrampool.free_unused().reserved == 0


def test_captures_in_a_context_stay_valid_and_keep_their_memory(contexts):
    other, primary = contexts("own", "primary")
    pool = vrampool.pool()
    with other.current():
        pool.allocate(8 * MIB, LEGACY).free()
        blocking, handed = Stream(flags=0).cuda_stream, Stream().cuda_stream
        call("cuStreamBeginCapture_v2", blocking, 0)
    with primary.current():
        pool.allocate(64 * MIB, LEGACY).free()
        assert pool.free_unused().pending >= 64 * MIB
    with other.current():
        call("cuStreamEndCapture", blocking, ctypes.byref(graph := ctypes.c_void_p()))
        call("cuGraphDestroy", graph)
        assert pool.free_unused().reserved == 0

        call("cuStreamBeginCapture_v2", handed, 0)
        with pool.allocate(8 * MIB, handed) as temporary:
            other.write(temporary.ptr, 1, handed)
        call("cuStreamEndCapture", handed, ctypes.byref(graph))
        other.write((newcomer := pool.allocate(8 * MIB, handed)).ptr, 2, handed)
        call("cuGraphLaunch", made_by("cuGraphInstantiateWithFlags", graph, 0), handed)
        assert first_word(newcomer) == 2


def test_copies_and_persistent_variables_follow_a_contexts_streams(contexts):
    other, primary = contexts("own", "primary")
    variable = vrampool.persistent("crossing", lambda: numpy.zeros(1, "uint32"))
    block, result = vrampool.pool().allocate(4), numpy.zeros(1, "uint32")
    with other.current():
        streams = [LEGACY, Stream().cuda_stream]
    for value, stream in enumerate(streams * 2, 1):
        with other.current():
            other.write(block.ptr, value, stream, after=0.1)
            vrampool.copy(result, block, stream=stream)
            with variable.on_device(stream=stream) as array:
                other.write(array.__cuda_array_interface__["data"][0], value, stream, after=0.1)
        with primary.current(), variable.on_host() as array:
            assert (result[0], array[0]) == (value, value)


def test_a_thread_with_no_context_can_name_a_stream(contexts):
    made = []
    for context in contexts("primary", "own"):
        with context.current():
            stream = Stream()
        thread = threading.Thread(target=lambda s=stream: made.append(vrampool.pool().allocate(MIB, s)))
        thread.start()
        thread.join()
    assert len(made) == 2
