"""What a small launch costs in a process that overflows, with few live blocks and with many.

PyTorch adds 1 to parts of 500 tensors in turn. They stay on the card, and one cold block does not.
"""

import statistics
import time
import warnings
from argparse import Namespace
from typing import Any

from ..report import GIB, KIB, Report, Table
from ..worker import START_SECONDS, Worker

COUNTS, USED, ROUNDS = (1_000, 100_000), 500, 100
CASES = [(is_paging, count) for is_paging in (False, True) for count in COUNTS]
kept: dict[str, Any] = {}


def start(is_paging: bool, count: int) -> None:
    import torch

    import vrampool

    warnings.simplefilter("ignore")
    vrampool.install("torch", limit=GIB, overflow=4 * GIB)
    kept["cold"] = torch.zeros(GIB if is_paging else 0, dtype=torch.uint8, device="cuda")
    kept["live"] = [torch.zeros(KIB, device="cuda") for _ in range(count)]
    kept["used"] = [tensor[8:] for tensor in kept["live"][:: count // USED]]
    if (vrampool.stats().overflow > 0) != is_paging:
        raise RuntimeError("the overflow is not as it was meant to be")


def microseconds() -> float:
    import torch

    began = time.perf_counter()
    for tensor in kept["used"]:
        tensor.add_(1)
    taken = time.perf_counter() - began
    torch.cuda.synchronize()
    return 1e6 * taken / USED


def run(options: Namespace, report: Report) -> None:
    workers = [Worker() for _ in CASES]
    try:
        for worker, case in zip(workers, CASES, strict=True):
            worker.send(start, *case)
        for worker in workers:
            worker.receive(START_SECONDS)
        rounds = [[worker.call(microseconds) for worker in workers] for _ in range(ROUNDS)]
    finally:
        for worker in workers:
            worker.stop()
    report.record(cases=CASES, rounds=rounds)
    times = dict(zip(CASES, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    table = Table({"µs a launch": 12, **{f"{count:,} blocks": 0 for count in COUNTS}, "ratio": 0})
    for is_paging in (False, True):
        few, many = (times[is_paging, count] for count in COUNTS)
        table.row("overflows" if is_paging else "fits", f"{few:.2f}", f"{many:.2f}", f"{many / few:.2f}")
