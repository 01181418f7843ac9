"""Times driver calls through the watch and round it, in one process. Run it in a new one.

The way round is the function behind the driver's entry, so that side saves the entry's own time too. Short
batches take turns, so both sides have the same core, clock, stream and heap.
"""

import ctypes
import re
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

ROUNDS = 400
BATCH = 200  # too few launches to fill the driver's queue, which would time the card
BLOCK_BYTES = 1 << 20
EMPTY_KERNEL = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry nothing() { ret; }\n"
NON_BLOCKING, RELEASE_THRESHOLD = 1, 4


class Addresses(NamedTuple):
    launch: c_void_p
    allocate: c_void_p
    free: c_void_p


def look_up() -> Addresses:
    driver = ctypes.CDLL("libcuda.so.1")
    names = "cuLaunchKernel", "cuMemAllocAsync", "cuMemFreeAsync"
    return Addresses(*(ctypes.cast(driver[name], c_void_p) for name in names))


def behind(entry: c_void_p) -> c_void_p:
    """On x86-64, and before the watch has started."""
    start = entry.value or 0
    call = next(re.finditer(rb"\xff[\x15\x25](....)", ctypes.string_at(start, 128), re.DOTALL))
    return c_void_p.from_address(start + call.end() + int.from_bytes(call[1], "little", signed=True))


def require_success(code: float) -> None:
    if code:
        raise RuntimeError(f"CUDA error {code:.0f}")


def made_by(function: Any, *arguments: object) -> c_void_p:
    require_success(function(byref(handle := c_void_p()), *arguments))
    return handle


def measure(loops_library: str) -> dict[str, dict[str, list[float]]]:
    """Nanoseconds a turn in each round, by call and by side. For the watch's start, milliseconds."""
    import vrampool

    driver, loops = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(loops_library)
    loops.time_launches.restype = loops.time_pairs.restype = ctypes.c_double
    require_success(driver.cuInit(0))
    require_success(driver.cuCtxSetCurrent(made_by(driver.cuDevicePrimaryCtxRetain, 0)))
    sides = {"watched": look_up(), "unwatched": Addresses(*map(behind, look_up()))}
    began = time.perf_counter()
    vrampool.install("driver")
    start = {"watched": [(time.perf_counter() - began) * 1000], "unwatched": [0.0]}

    kernel = made_by(driver.cuModuleGetFunction, made_by(driver.cuModuleLoadData, EMPTY_KERNEL), b"nothing")
    stream = made_by(driver.cuStreamCreate, NON_BLOCKING)
    # Or the driver's pool would give its memory back after every batch.
    default_pool = made_by(driver.cuDeviceGetDefaultMemPool, 0)
    require_success(driver.cuMemPoolSetAttribute(default_pool, RELEASE_THRESHOLD, byref(c_uint64(1 << 40))))

    def take_turns(batch: Callable[[Addresses], float]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {side: [] for side in sides}
        for number in range(1 + ROUNDS):
            for side in sorted(sides, reverse=number % 2 == 1):
                times[side].append(taken := batch(sides[side]))
                require_success(-taken if taken < 0 else driver.cuStreamSynchronize(stream))
        return {side: rounds[1:] for side, rounds in times.items()}

    size = c_size_t(BLOCK_BYTES)
    launches = take_turns(lambda at: loops.time_launches(BATCH, at.launch, kernel, stream))
    pairs = take_turns(lambda at: loops.time_pairs(BATCH, at.allocate, at.free, size, stream))
    if vrampool.stats().peak_in_use < BLOCK_BYTES:
        raise RuntimeError("the watched addresses did not reach the pool")
    return {"launch": launches, "pair": pairs, "start": start}
