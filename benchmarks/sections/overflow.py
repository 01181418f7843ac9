"""gpt2_varlen under limits below its peak, with overflow.

Each limit starts from an empty pool, as does the unlimited run that it is compared with. So the first run
makes the pages in host memory, and the second finds them made.
"""

import time
import warnings
from argparse import Namespace

from .. import workloads
from ..report import GIB, Report, Table
from ..worker import START_SECONDS, Worker

TARGETS = {0.97: 1.15, 0.9: None, 0.8: None}


def start() -> int:
    """Returns the peak."""
    import vrampool

    vrampool.install()
    warnings.simplefilter("ignore")
    workloads.gpt2_varlen()
    return vrampool.stats().peak_in_use


def run_twice(limit: int | None) -> tuple[list[float], list[float], int]:
    import vrampool

    pool, seconds, checksums = vrampool.pool(), [], []
    pool.free_unused()
    pool.limit, pool.overflow = limit, limit and limit // 2
    paged_before = pool.stats().paged_in
    for _ in range(2):
        began = time.perf_counter()
        checksums.append(workloads.gpt2_varlen())
        seconds.append(time.perf_counter() - began)
    return seconds, checksums, pool.stats().paged_in - paged_before


def run(options: Namespace, report: Report) -> None:
    worker = Worker()
    try:
        worker.send(start)
        peak = worker.receive(START_SECONDS)
        unlimited, expected, _ = worker.call(run_twice, None)
        table = Table(
            {"limit": 20, "GiB paged in": 0, "first run": 0, "second run": 0, "checksum": 9, "target": 14}
        )
        for share, target in TARGETS.items():
            seconds, checksums, paged_in = worker.call(run_twice, int(share * peak))
            report.record(
                share=share, seconds=seconds, unlimited=unlimited, checksums=[*expected, *checksums]
            )
            ratios = [ours / theirs for ours, theirs in zip(seconds, unlimited, strict=True)]
            difference = max(abs(checksum / expected[0] - 1) for checksum in checksums)
            verdict = f"<= {target} {report.verdict(max(ratios) <= target)}" if target else ""
            cells = (
                f"{paged_in / GIB:.2f}",
                *(f"{ratio:.2f}" for ratio in ratios),
                f"{difference:.1e}",
                verdict,
            )
            table.row(f"{share:.0%} of {peak / GIB:.1f} GiB", *cells)
        cells = (f"{seconds:.2f} s" for seconds in unlimited)
        table.row("none", "0", *cells, f"{abs(expected[1] / expected[0] - 1):.1e}", "")
    finally:
        worker.stop()
