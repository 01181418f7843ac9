"""gpt2_varlen under limits below its peak, with overflow. Times are over that of a later run with no limit.

Each limit starts from an empty pool, and has four runs. The first makes the pages in host memory. "later"
is the median of the others, and the paging figures are their mean.
"""

import time
import warnings
from argparse import Namespace
from dataclasses import asdict
from statistics import median

from .. import workloads
from ..capped import counters
from ..capped.inside import Round
from ..report import GIB, Report, Table
from ..worker import START_SECONDS, Worker

TARGETS = {0.97: 1.05, 0.9: 1.15, 0.8: 1.35}
RUNS = 4


def start() -> tuple[int, float]:
    """Returns the peak and the checksum."""
    import vrampool

    vrampool.install()
    warnings.simplefilter("ignore")
    checksum = workloads.gpt2_varlen()
    return vrampool.stats().peak_in_use, checksum


def set_limit(limit: int) -> None:
    import vrampool

    pool = vrampool.pool()
    pool.free_unused()
    pool.limit, pool.overflow = limit, limit // 2


def run_once() -> Round:
    before, began = counters.paging_counters(), time.perf_counter()
    checksum = workloads.gpt2_varlen()
    return Round(time.perf_counter() - began, checksum, counters.paged_since(before))


def run(options: Namespace, report: Report) -> None:
    worker = Worker()
    try:
        worker.send(start)
        peak, expected = worker.receive(START_SECONDS)
        unlimited = worker.call(run_once)
        table = Table({"limit": 20, "first": 6, "later": 6, **counters.TITLES, "checksum": 9, "target": 14})
        noise = abs(unlimited.result / expected - 1)
        table.row("none", "", f"{unlimited.seconds:.2f} s", "", "", "", f"{noise:.1e}", "")
        for share, target in TARGETS.items():
            if worker.stopped:
                return
            with report.attempt(f"a limit of {share:.0%}"):
                worker.call(set_limit, int(share * peak))
                runs = [worker.call(run_once) for _ in range(RUNS)]
                report.record(share=share, runs=[asdict(one) for one in runs], unlimited=asdict(unlimited))
                later = median(one.seconds for one in runs[1:]) / unlimited.seconds
                table.row(
                    f"{share:.0%} of {peak / GIB:.1f} GiB",
                    f"{runs[0].seconds / unlimited.seconds:.2f}",
                    f"{later:.3f}",
                    *counters.paging_cells([one.paged for one in runs[1:]]),
                    f"{max(abs(one.result / expected - 1) for one in runs):.1e}",
                    f"<= {target} {report.verdict(later <= target)}",
                )
    finally:
        worker.stop()
