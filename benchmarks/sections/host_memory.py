"""Pinning, copying and opening a persistent variable, each beside the driver's own way of doing it.

The two take turns, and the figure is the median over rounds of the ratio within a round.
"""

import time
import timeit
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import median

from ..report import GIB, Report, Table, say
from ..worker import START_SECONDS, Worker

ROUNDS = 7
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# The least speed-up over the driver's own.
TARGETS = {
    "pin a first GiB": 1 / 0.6,
    "pinned to device": 0.98,
    "device to pinned": 0.98,
    "pageable to device": 2,
}
MOST_MICROSECONDS = 5

Timings = dict[str, list[tuple[float, float]]]


def run(options: Namespace, report: Report) -> None:
    say(f"huge pages: {HUGE_PAGES.read_text().strip() if HUGE_PAGES.exists() else 'none'}")
    worker = Worker()
    try:
        worker.send(time_transfers)
        timings: Timings = worker.receive(START_SECONDS)
        openings: dict[str, float] = worker.call(time_openings)
    finally:
        worker.stop()
    report.record(seconds=timings, microseconds=openings)
    table = Table({"1 GiB": 20, "driver ms": 0, "vrampool ms": 0, "speed-up": 0, "target": 14})
    for name, pairs in timings.items():
        gain = median(theirs / ours for theirs, ours in pairs)
        verdict = f">= {TARGETS[name]:.2f} {report.verdict(gain >= TARGETS[name])}" if name in TARGETS else ""
        table.row(
            name, *(f"{median(side) * 1e3:.1f}" for side in zip(*pairs, strict=True)), f"{gain:.3f}", verdict
        )
    table = Table({"on_device, in and out": 22, "microseconds": 0, "target": 14})
    for name, cost in openings.items():
        table.row(name, f"{cost:.2f}", f"< {MOST_MICROSECONDS} {report.verdict(cost < MOST_MICROSECONDS)}")


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_transfers() -> Timings:
    import cupy
    import numpy
    from cupy.cuda import runtime

    import vrampool

    on_device, pinned_pool = cupy.empty(GIB, "uint8"), vrampool.pool("pinned")
    timings: Timings = {"pin a first GiB": []}
    portable_and_mapped = 3
    for _ in range(3):
        held: list = []
        theirs = seconds(lambda held=held: held.append(runtime.hostAlloc(GIB, portable_and_mapped)))
        runtime.freeHost(held[0])
        timings["pin a first GiB"].append((theirs, seconds(lambda: pinned_pool.allocate(GIB))))
        pinned_pool.free_unused()

    def driver_copy(destination: int, source: int) -> None:
        runtime.memcpy(destination, source, GIB, runtime.memcpyDefault)
        runtime.deviceSynchronize()

    pageable, ours = numpy.ones(GIB, "uint8"), vrampool.empty(GIB, "uint8", kind="pinned")
    device, raw = on_device.data.ptr, runtime.hostAlloc(GIB, portable_and_mapped)
    for name, addresses, arrays in [
        ("pinned to device", (device, raw), (on_device, ours)),
        ("device to pinned", (raw, device), (ours, on_device)),
        ("pageable to device", (device, pageable.ctypes.data), (on_device, pageable)),
        ("device to pageable", (pageable.ctypes.data, device), (pageable, on_device)),
    ]:
        calls = [lambda a=addresses: driver_copy(*a), lambda a=arrays: vrampool.copy(*a)]
        timings[name] = [(seconds(calls[0]), seconds(calls[1])) for _ in range(ROUNDS + 1)][1:]
    return timings


def time_openings() -> dict[str, float]:
    import numpy

    import vrampool

    variable, timers = vrampool.persistent("opened", lambda: numpy.ones(1024)), {}
    for library in ("cupy", "torch", "numba", None):
        names = {"variable": variable, "library": library}
        timer = timeit.Timer("with variable.on_device('rw', library=library): pass", globals=names)
        timer.timeit(100)
        timers[library or "no library"] = timer
    # In turns, so that a slow spell of the host does not fall on one library alone.
    rounds = [{name: timer.timeit(1000) for name, timer in timers.items()} for _ in range(101)]
    return {name: median(costs[name] for costs in rounds) * 1e3 for name in timers}
