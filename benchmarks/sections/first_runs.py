"""The first run of each program of workloads.py, in which the pool grows from nothing.

Each sample has a new process for vrampool and one for the libraries' own pools, which take turns to go first.
A process has imported the models and loaded the libraries' kernels. It runs each program once, after
collecting Python's garbage, and then gives all its memory back. The figure is the median of the samples'
ratios. The very first run of a program may also fill the libraries' disk caches, which shows in "most".
"""

from argparse import Namespace
from contextlib import ExitStack
from statistics import median

from .. import workload_steps, workloads
from ..report import Report, Table
from ..worker import START_SECONDS, Worker

PEERS = ("vrampool", "native")
TARGET = 1.05


def run(options: Namespace, report: Report) -> None:
    names = options.workloads or list(workloads.ALL)
    with ExitStack() as cleanup:
        samples = [{peer: Worker() for peer in PEERS} for _ in range(options.runs)]
        everyone = [(peer, worker) for sample in samples for peer, worker in sample.items()]
        for peer, worker in everyone:
            cleanup.callback(worker.stop)
            worker.send(workload_steps.start, peer, names)
        for _, worker in everyone:
            worker.receive(START_SECONDS)
        table = Table({"workload": 17, "native s": 0, "least": 0, "most": 0, f"median <= {TARGET}": 0})
        for name in names:
            seconds: dict[str, list[float]] = {peer: [] for peer in PEERS}
            for number, sample in enumerate(samples):
                for peer in reversed(PEERS) if number % 2 else PEERS:
                    seconds[peer].append(sample[peer].call(workload_steps.run, peer, name, 0)["seconds"])
                    sample[peer].call(workload_steps.clean_up, peer)
            report.record(workload=name, seconds=seconds)
            ratios = [ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)]
            figures = (f"{figure:.2f}" for figure in (median(seconds["native"]), min(ratios), max(ratios)))
            table.row(name, *figures, f"{median(ratios):.3f} {report.verdict(median(ratios) <= TARGET)}")
