"""The programs of workloads.py under each peer: time, checksum and device memory held.

Each peer has one worker, which keeps its caches between the runs of a workload and gives everything back
after the last. Every run has a new seed, the same for all peers. The first is not timed.

Time. vrampool and native alternate run by run, and take turns to go first; if the card can't hold both, they
run one after the other. The figure is the median of the ratios of runs with the same seed. Each of the two
has its own empty disk caches of compiled kernels, so that neither gains by going second. The other peers run
afterwards, alone and untimed.

Memory. This process asks the driver for the card's free memory every 2 ms, and charges each change to the
one worker that is running. The figure is the peak over all runs above the worker's idle context, so nothing
else may use the card. native is limited so that an eighth of the card stays free for vrampool to grow into.
An untimed peer stops once it holds more than vrampool did in all its runs. Its figure is then a lower bound.

Checksums. The figure is the largest relative difference from native's, beside the same for the other peers.
Some kernels add in an order that varies. So after a miss, both timed peers repeat each seed with PyTorch's
deterministic algorithms, and that difference is given too.
"""

import math
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from .. import peers, workload_steps, workloads
from ..card import Card
from ..report import GIB, MIB, Report, Table, say
from ..worker import START_SECONDS, Worker, installed_among

TIME_TARGET = 1.03
CHECKSUM_TARGET = 1e-5
TIMED = ("vrampool", "native")  # vrampool is first, so that native's first limit allows for what it holds
# The libraries' own pools give memory back only at their limit. Less than this is a plan or a handle.
EMPTIED_CACHE_BYTES = 256 * MIB
# For both timed peers at once, where no limit on native would leave enough.
CARD_NEEDED = {"mixed_pipeline": 110 * GIB}


@dataclass
class Series:
    """One peer's runs of one workload."""

    runs: dict[int, dict[str, Any]] = field(default_factory=dict)  # by seed offset
    held: int = 0
    peak: int = 0
    peak_seed_offset: int = 0
    failed: bool = False


class Gauge:
    """How the card's used memory moves from now on."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._free_at_first = card.free()
        self.growth = self.peak_growth = self.largest_fall = 0

    def sample(self) -> None:
        self.growth = self._free_at_first - self._card.free()
        self.peak_growth = max(self.peak_growth, self.growth)
        self.largest_fall = max(self.largest_fall, self.peak_growth - self.growth)


class Contest:
    """The workers, and the order in which they get the card."""

    def __init__(self, options: Namespace, report: Report, card: Card, cleanup: ExitStack) -> None:
        self.names: list[str] = options.workloads or list(workloads.ALL)
        self.workers: dict[str, Worker] = {}
        self._run_count: int = 1 + options.runs
        self._finish_peers: bool = options.finish_peers
        self._report, self._card, self._cleanup = report, card, cleanup
        self._caches = cleanup.enter_context(tempfile.TemporaryDirectory())

    def start(self, wanted: Iterable[str]) -> None:
        """Starts workers side by side. A peer whose worker fails to start takes no further part."""
        starting = {}
        for peer in wanted:
            self.workers.pop(peer, None)
            # The untimed peers save time by finding native's kernels compiled.
            cache = f"{self._caches}/{peer if peer in TIMED else 'native'}"
            starting[peer] = worker = Worker(CUPY_CACHE_DIR=f"{cache}-cupy", CUDA_CACHE_PATH=f"{cache}-cuda")
            self._cleanup.callback(worker.stop)
            worker.send(workload_steps.start, peer, self.names)
        for peer, worker in starting.items():
            with self._report.attempt(f"starting {peer}"):
                worker.receive(START_SECONDS)
                self.workers[peer] = worker
            if peer not in self.workers:
                worker.stop()

    def measure(self, name: str) -> dict[str, Series]:
        self.start([peer for peer, worker in self.workers.items() if worker.stopped])
        results = {peer: Series() for peer in TIMED if peer in self.workers}
        if self._card.total >= CARD_NEEDED.get(name, 0):
            self._take_turns(name, results)
        else:
            say(f"  the card can't hold both timed peers of {name}, so they run one after the other")
            for peer, series in results.items():
                self._take_turns(name, {peer: series})
        ours = results.get("vrampool", Series())
        to_beat = math.inf if self._finish_peers or ours.failed or not ours.runs else ours.peak
        seed_offsets = list(range(self._run_count))
        # The largest run first saves time. But CuPy keeps FFT plans between runs, so there the order counts.
        if "cupy" not in workloads.LIBRARIES[name]:
            seed_offsets.sort(key=lambda offset: offset != ours.peak_seed_offset)
        for peer in untimed_peers(name):
            if peer in self.workers:
                results[peer] = series = Series()
                self._card.settle()
                for seed_offset in seed_offsets:
                    if series.peak <= to_beat:
                        self._run(name, peer, series, seed_offset)
                self._clean_up(peer)
        return results

    def deterministic_difference(self, name: str) -> float:
        runs = []
        for peer in TIMED:
            repeat = self.workers[peer].call
            runs.append([repeat(workload_steps.run_exactly, peer, name, at) for at in range(self._run_count)])
            self._clean_up(peer)
        self._report.record(workload=name, deterministic=dict(zip(TIMED, runs, strict=True)))
        return max(map(checksum_difference, *runs))

    def _take_turns(self, name: str, results: dict[str, Series]) -> None:
        self._card.settle()
        for seed_offset in range(self._run_count):
            for peer in reversed(results) if seed_offset % 2 else results:
                self._run(name, peer, results[peer], seed_offset)
        for peer in results:
            self._clean_up(peer)

    def _run(self, name: str, peer: str, series: Series, seed_offset: int) -> None:
        if series.failed:
            return
        worker = self.workers[peer]
        with self._report.attempt(f"{name} on {peer}, run {seed_offset + 1}"):
            if peer == "native":
                worker.call(workload_steps.limit_growth, max(0, self._card.free() - self._card.total // 8))
            gauge = Gauge(self._card)
            worker.send(workload_steps.run, peer, name, seed_offset)
            result = worker.receive(meanwhile=gauge.sample)
            gauge.sample()
            if series.held + gauge.peak_growth > series.peak:
                series.peak, series.peak_seed_offset = series.held + gauge.peak_growth, seed_offset
            series.held += gauge.growth
            if peer == "native":
                result["reached_limit"] = gauge.largest_fall > EMPTIED_CACHE_BYTES
            series.runs[seed_offset] = result
            self._report.record(
                workload=name,
                peer=peer,
                seed_offset=seed_offset,
                held=series.held,
                peak=series.peak,
                **result,
            )
        if seed_offset not in series.runs:
            series.failed = True
            self._clean_up(peer)
            self._card.settle()

    def _clean_up(self, peer: str) -> None:
        """A worker that cannot be cleaned is stopped, and replaced before the next workload."""
        worker = self.workers[peer]
        if not worker.stopped:
            with self._report.attempt(f"cleaning up {peer}"):
                worker.call(workload_steps.clean_up, peer)
                return
            worker.stop()


def run(options: Namespace, report: Report) -> None:
    card = Card()
    with card.context(), ExitStack() as cleanup:
        contest = Contest(options, report, card, cleanup)
        contest.start(installed_among(options.peers or peers.ALL))
        entered = list(contest.workers)
        say("Times are vrampool over native. Peers' columns are GiB held; > marks one stopped early.")
        table = Table(
            {"workload": 17, "native s": 0, f"time <= {TIME_TARGET}": 12}
            | {f"checksum <= {CHECKSUM_TARGET:.0e}": 0, "peers'": 7}
            | dict.fromkeys(entered, 6)
            | {"over best <= 1": 0}
        )
        run_count = 1 + options.runs
        for name in contest.names:
            results = contest.measure(name)
            differences = worst_checksum_differences(results, run_count)
            table.row(
                name,
                *time_cells(results, run_count, report),
                *checksum_cells(differences, report),
                *(held_cell(results.get(peer), run_count) for peer in entered),
                memory_cell(results, run_count, report),
            )
            if limited := sum(
                result["reached_limit"] for result in results.get("native", Series()).runs.values()
            ):
                say(f"  native reached its limit and emptied its cache in {limited} of {run_count} runs")
            if differences.get("vrampool", 0) > CHECKSUM_TARGET:
                with report.attempt(f"{name} with deterministic algorithms"):
                    difference = contest.deterministic_difference(name)
                    say(f"  with deterministic algorithms, the checksums differ by {difference:.1e}")


def untimed_peers(name: str) -> list[str]:
    # Without PyTorch, expandable is native.
    return ["expandable", "async", "rmm"] if "torch" in workloads.LIBRARIES[name] else ["async", "rmm"]


def finished(results: dict[str, Series], run_count: int) -> dict[str, Series]:
    return {peer: series for peer, series in results.items() if len(series.runs) == run_count}


def time_cells(results: dict[str, Series], run_count: int, report: Report) -> list[str]:
    if not finished(results, run_count).keys() >= set(TIMED):
        return ["-"] * 2
    ours, theirs = ([result["seconds"] for result in results[peer].runs.values()] for peer in TIMED)
    ratio = median(our / their for our, their in zip(ours[1:], theirs[1:], strict=True))
    return [f"{median(theirs[1:]):.2f}", f"{ratio:.3f} {report.verdict(ratio <= TIME_TARGET)}"]


def worst_checksum_differences(results: dict[str, Series], run_count: int) -> dict[str, float]:
    """Each peer's from native, or none unless both timed peers finished."""
    if not finished(results, run_count).keys() >= set(TIMED):
        return {}
    return {
        peer: max(checksum_difference(run, results["native"].runs[at]) for at, run in series.runs.items())
        for peer, series in results.items()
        if series.runs and peer != "native"
    }


def checksum_cells(differences: dict[str, float], report: Report) -> list[str]:
    if not differences:
        return ["-"] * 2
    ours = differences["vrampool"]
    others = [difference for peer, difference in differences.items() if peer != "vrampool"]
    return [f"{ours:.1e} {report.verdict(ours <= CHECKSUM_TARGET)}", f"{max(others):.1e}" if others else "-"]


def checksum_difference(one: dict[str, Any], other: dict[str, Any]) -> float:
    first, second = one["checksum"], other["checksum"]
    if not math.isfinite(first - second):
        return math.inf
    return 0.0 if first == second else abs(first - second) / max(abs(first), abs(second))


def held_cell(series: Series | None, run_count: int) -> str:
    if series is None:
        return "-"
    if series.failed:
        return "failed"
    return f"{'>' * (len(series.runs) < run_count)}{series.peak / GIB:.2f}"


def memory_cell(results: dict[str, Series], run_count: int, report: Report) -> str:
    rivals = [
        series for peer, series in results.items() if peer != "vrampool" and series.peak and not series.failed
    ]
    if not rivals or "vrampool" not in finished(results, run_count):
        return "-"
    best = min(rivals, key=lambda series: series.peak)
    ratio = results["vrampool"].peak / best.peak
    return f"{'<' * (len(best.runs) < run_count)}{ratio:.3f} {report.verdict(ratio <= 1)}"
