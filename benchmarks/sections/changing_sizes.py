"""Sizes that never repeat, many holes, and survivors, on the simulated device. It needs no GPU.

Servers. Sizes are uniform from 1 MiB, and random blocks are freed to keep so much live. There is no limit.

Holes. Every other block of 8 MiB is freed, and then 64 and 128 MiB are taken and freed in turn. The time is
for one request and its free, from Python: the least of five rounds.

Survivors. A limit of 16 GiB is filled with blocks of one size, and a random quarter survive. Then blocks of
256 MiB are taken until one fails. The figure is the share of the limit that is in use by then.
"""

import random
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..report import GIB, MIB, Report, Table
from ..worker import Worker

# Live bytes, the largest size, and the requests.
SERVERS = [(2 * GIB, 128 * MIB, 8000), (8 * GIB, 64 * MIB, 50_000), (60 * GIB, 2 * GIB, 9000)]
FEW_HOLES, MANY_HOLES = 450, 4500
HOLES_TARGET, MICROSECONDS_TARGET = 2, 20
SURVIVOR_MIB = (2, 6, 12, 20, 33, 86)


def run(options: Namespace, report: Report) -> None:
    def alone(function: Callable[..., object], *arguments: object) -> Any:
        worker = Worker(VRAMPOOL_BACKEND="simulated")
        try:
            result = worker.call(function, *arguments)
        finally:
            worker.stop()
        report.record(measure=function.__name__, arguments=arguments, result=result)
        return result

    table = Table({"server": 25, "requests": 0, "reserved/live": 0, "driver calls": 0})
    for live, largest, count in SERVERS:
        held, calls = alone(serve, live, largest, count)
        table.row(
            f"{live // GIB} GiB, sizes to {largest // MIB} MiB", f"{count:,}", f"{held:.3f}", f"{calls:,}"
        )

    few, many = (alone(microseconds_among_holes, holes) for holes in (FEW_HOLES, MANY_HOLES))
    titles = [
        f"{FEW_HOLES} holes",
        f"{MANY_HOLES:,} holes < {MICROSECONDS_TARGET}",
        f"ratio <= {HOLES_TARGET}",
    ]
    Table(dict.fromkeys(["", *titles], 12)).row(
        "microseconds",
        f"{few:.1f}",
        f"{many:.1f} {report.verdict(many < MICROSECONDS_TARGET)}",
        f"{many / few:.2f} {report.verdict(many / few <= HOLES_TARGET)}",
    )

    table = Table({"survivors": 25} | {f"{size} MiB": 0 for size in SURVIVOR_MIB})
    for label, earlier in (("in a new pool", 0), ("after blocks of 2 GiB", 2 * GIB)):
        table.row(label, *(f"{alone(share_usable, size * MIB, earlier):.0%}" for size in SURVIVOR_MIB))


def serve(most_live: int, largest: int, count: int, seed: int = 0) -> tuple[float, int]:
    """Peak reserved over live bytes, and the driver calls."""
    import vrampool

    pool, draws = vrampool.pool(), random.Random(seed)
    calls = pool.stats().driver_calls
    live: list[vrampool.Buffer] = []
    for _ in range(count):
        size = draws.randint(MIB, largest)
        while pool.in_use + size > most_live:
            live.pop(draws.randrange(len(live))).free()
        live.append(pool.allocate(size, stream=0))
    stats = pool.stats()
    return stats.peak_reserved / most_live, stats.driver_calls - calls


def microseconds_among_holes(holes: int) -> float:
    import vrampool

    pool, sizes = vrampool.pool(), [64 * MIB, 128 * MIB] * 500
    blocks = [pool.allocate(8 * MIB, stream=0) for _ in range(2 * holes)]
    del blocks[::2]

    def one_round() -> float:
        began = time.perf_counter()
        for size in sizes:
            pool.allocate(size, stream=0).free()
        return 1e6 * (time.perf_counter() - began) / len(sizes)

    return min(one_round() for _ in range(5))


def share_usable(size: int, earlier: int, limit: int = 16 * GIB) -> float:
    """Blocks of the `earlier` size fill the pool first, and are all freed."""
    import vrampool

    pool, draws = vrampool.pool(), random.Random(0)
    pool.limit = limit

    def fill(each: int) -> list[vrampool.Buffer]:
        blocks = []
        with suppress(vrampool.OutOfMemoryError):
            while each:
                blocks.append(pool.allocate(each, stream=0))
        return blocks

    fill(earlier)
    live = [block for block in fill(size) if draws.random() < 1 / 4]
    live += fill(256 * MIB)
    return pool.in_use / limit
