"""Recorded launches on the simulated device, beside the best possible schedule. It needs no GPU.

The figures are GiB in the last round. "best" knows the future, and brings every byte that a launch names to
the card. The pager can do with less, since it lets some kernels work over the bus.
"""

from argparse import Namespace

from ..launches import best, replay, sequence
from ..report import GIB, Report, Table
from ..worker import Worker


def measure(name: str, over: float) -> tuple[int, replay.Costs]:
    recorded = sequence.read(name)
    cap = int(recorded.peak / over)
    return best.bytes_in_by_round(recorded, cap)[-1], replay.costs_by_round(recorded, cap)[-1]


def run(options: Namespace, report: Report) -> None:
    table = Table({"sequence": 18, "over": 0, "best in": 0, "paged in": 0, "in place": 0, "mapping, s": 0})
    for name in sequence.names():
        for over in options.over:
            worker = Worker(VRAMPOOL_BACKEND="simulated", VRAMPOOL_PINNED_LIMIT="1TiB")
            try:
                least, costs = worker.call(measure, name, over)
            finally:
                worker.stop()
            report.record(sequence=name, over=over, best=least, **costs._asdict())
            sizes = (f"{size / GIB:.1f}" for size in (least, costs.paged_in, costs.used_in_place))
            table.row(name, f"{over:g}", *sizes, f"{costs.call_seconds:.2f}")
