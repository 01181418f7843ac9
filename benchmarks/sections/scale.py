"""Many live blocks, and many requests, on the simulated device. It needs no GPU.

Instructions. Valgrind counts live_blocks.cpp with a million pairs and with two million, and the figure is
the difference for each pair. It includes the program's own random numbers.

Requests. Each has a random size, and random blocks are freed until it fits in 80% of the limit. A size that
is over that by itself is drawn again. Mappings and addresses are the most at any 1,000th request, over the
limit; addresses leave out the pool's own range. Host memory is the growth over the second half.
"""

import os
import random
import resource
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from ..commands import output_of, pool_flags
from ..report import GIB, KIB, MIB, Failure, Report, Table
from ..worker import Worker

SOURCE = Path(__file__).parents[1] / "live_blocks.cpp"
FEW, MANY, PAIRS, REQUESTS = 10**3, 10**6, 10**6, 10**6
INSTRUCTIONS_TARGET, HOST_BYTES_TARGET = 1.5, 128
# In limits, if the cache of aliases is full of the largest pages that one allows. Each alias keeps room
# to grow fourfold.
MAPPINGS_TARGET, ADDRESSES_TARGET = 70, 280
HOST_GROWTH_TARGET = 4 * MIB
# Valgrind has too few addresses for a larger device.
SMALL_DEVICE = {"VRAMPOOL_BACKEND": "simulated", "VRAMPOOL_SIMULATED_MEMORY": "6GiB"}


def run(options: Namespace, report: Report) -> None:
    with report.attempt("instructions"), tempfile.TemporaryDirectory() as folder:
        count_instructions(Path(folder), report)
    bounds = [
        f"mappings <= {MAPPINGS_TARGET}",
        f"addresses <= {ADDRESSES_TARGET}",
        f"host MiB <= {HOST_GROWTH_TARGET // MIB}",
    ]
    titles = ["limit GiB", "failed (0)", "reserved", *bounds, "driver calls each"]
    table = Table({"sizes": 24} | dict.fromkeys(titles, 0))

    def bounded(value: float, most: float) -> str:
        return f"{value:.1f} {report.verdict(value <= most)}"

    for limit in (GIB, 16 * GIB):
        for largest in (32 * MIB, GIB):
            for spread in ("uniform", "log-uniform"):
                worker = Worker(VRAMPOOL_BACKEND="simulated")
                try:
                    worker.send(make_requests, spread, largest, limit, REQUESTS)
                    result = worker.receive(1800)
                finally:
                    worker.stop()
                report.record(spread=spread, largest=largest, limit=limit, **result)
                table.row(
                    f"{spread} to {largest // MIB} MiB",
                    str(limit // GIB),
                    f"{result['failed']} {report.verdict(result['failed'] == 0)}",
                    f"{result['reserved'] / limit:.2f}",
                    bounded(result["mapped"] / limit, MAPPINGS_TARGET),
                    bounded(result["addresses"] / limit, ADDRESSES_TARGET),
                    bounded(result["host_growth"] / MIB, HOST_GROWTH_TARGET / MIB),
                    f"{result['driver_calls'] / REQUESTS:.3f}",
                )


def count_instructions(folder: Path, report: Report) -> None:
    if not shutil.which("valgrind"):
        raise Failure("found no valgrind")
    program, counts = folder / "live_blocks", folder / "counts"
    output_of([os.environ.get("CXX", "g++"), "-O2", SOURCE, "-o", program, *pool_flags()])

    def instructions(live: int, pairs: int) -> int:
        valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={counts}"]
        output_of([*valgrind, program, live, pairs], **SMALL_DEVICE)
        return int(counts.read_text().rpartition("summary:")[2])

    few, many = ((instructions(live, 2 * PAIRS) - instructions(live, PAIRS)) / PAIRS for live in (FEW, MANY))
    host_bytes = float(output_of([program, MANY, 2 * PAIRS], **SMALL_DEVICE))
    report.record(few=few, many=many, host_bytes=host_bytes)
    titles = [f"{FEW:,} live", f"{MANY:,} live", f"ratio <= {INSTRUCTIONS_TARGET}"]
    Table(dict.fromkeys(["", *titles, f"bytes a block < {HOST_BYTES_TARGET}"], 12)).row(
        "instructions",
        f"{few:.0f}",
        f"{many:.0f}",
        f"{many / few:.2f} {report.verdict(many / few <= INSTRUCTIONS_TARGET)}",
        f"{host_bytes:.0f} {report.verdict(host_bytes < HOST_BYTES_TARGET)}",
    )


def make_requests(spread: str, largest: int, limit: int, count: int) -> dict[str, int]:
    import vrampool
    from vrampool._core import simulator

    pool, draws = vrampool.pool(), random.Random(0)
    pool.limit = limit
    pool.allocate(1).free()
    own_range = simulator.report().address_bytes
    live: list[vrampool.Buffer] = []
    most_live = limit * 4 // 5
    live_bytes = failed = mapped = addresses = host_at_half = 0
    for number in range(count):
        while (size := draw_size(draws, spread, largest)) > most_live:
            pass
        while live_bytes + size > most_live:
            at = draws.randrange(len(live))
            live[at], live[-1] = live[-1], live[at]
            live_bytes -= live.pop().nbytes
        try:
            live.append(pool.allocate(size, stream=0))
            live_bytes += size
        except vrampool.OutOfMemoryError:
            failed += 1
        if number % 1000 == 0:
            state = simulator.report()
            mapped, addresses = (
                max(mapped, state.mapped_bytes),
                max(addresses, state.address_bytes - own_range),
            )
        if number == count // 2:
            host_at_half = peak_host_bytes()
    stats = pool.stats()
    return {
        "failed": failed,
        "reserved": stats.peak_reserved,
        "mapped": mapped,
        "addresses": addresses,
        "host_growth": peak_host_bytes() - host_at_half,
        "driver_calls": stats.driver_calls,
    }


def draw_size(draws: random.Random, spread: str, largest: int) -> int:
    return (
        draws.randint(KIB, largest) if spread == "uniform" else int(KIB * (largest / KIB) ** draws.random())
    )


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
