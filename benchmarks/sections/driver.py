"""What the watch on the driver's calls gains for programs with no adapter, and what it costs.

The two sides of a row take turns, round by round. Times are medians, and so is the figure that is judged: a
ratio or a difference within a round. "pair" is the driver's calls under cudaMallocAsync and cudaFreeAsync.
"""

import json
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from ..commands import VRAMPOOL_RUN, find_nvcc, output_of
from ..report import Failure, Report, Table, say
from ..watched import child_starts, driver_calls, jax_training
from ..worker import START_SECONDS, Worker

SOURCES = Path(__file__).parents[1] / "watched"
SPEED_UP_TARGETS = {10**5: 1.0, 10**6: 1.7, 10**7: 1.0}
SORTS, THRUST_ROUNDS = 60, 5
JAX_TARGET, JAX_STEPS, JAX_ROUNDS = 1.03, 100, 30
LAUNCH_TARGET, CALL_PROCESSES = 1.02, 5
MOST_ADDED_MS, MOST_MS_TO_START = 10, 100


class Rows:
    """Each row judges the rounds with the watch against those without."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._table = Table({"": 46, "with": 9, "without": 9, "figure": 20, "target": 14})

    def speed_up(self, label: str, ours: list[float], theirs: list[float], least: float) -> None:
        figure = self._paired(label, ours, theirs, lambda our, their: their / our)
        self._row(label, ours, theirs, f"{figure:.2f} times as fast", f">= {least}", figure >= least)

    def ratio(self, label: str, ours: list[float], theirs: list[float], most: float | None) -> None:
        figure = self._paired(label, ours, theirs, lambda our, their: our / their)
        met = None if most is None else figure <= most
        self._row(label, ours, theirs, f"{figure:.3f} of the time", f"<= {most}", met)

    def added(self, label: str, ours: list[float], theirs: list[float], most: float | None) -> None:
        figure = self._paired(label, ours, theirs, lambda our, their: our - their)
        met = None if most is None else figure <= most
        self._row(label, ours, theirs, f"{figure:+.1f} ms", f"<= {most}", met)

    def _paired(
        self, label: str, ours: list[float], theirs: list[float], compare: Callable[[float, float], float]
    ) -> float:
        self._report.record(measure=label, with_watch=ours, without=theirs)
        return median(compare(our, their) for our, their in zip(ours, theirs, strict=True))

    def _row(
        self, label: str, ours: list[float], theirs: list[float], figure: str, target: str, met: bool | None
    ) -> None:
        verdict = "" if met is None else f"{target} {self._report.verdict(met)}"
        self._table.row(label, f"{median(ours):.1f}", f"{median(theirs):.1f}", figure, verdict)


def run(options: Namespace, report: Report) -> None:
    rows = Rows(report)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(name)
        sorter, loops = threads.submit(build_sorter, folder), threads.submit(build_loops, folder)
        with report.attempt("JAX"):
            measure_jax(rows, folder, [sorter, loops])
        wait([sorter, loops])
        with report.attempt("driver calls"):
            measure_calls(rows, loops.result())
        with report.attempt("Thrust"):
            measure_thrust(rows, sorter.result())
    with report.attempt("children"):
        measure_children(rows)


def build_sorter(folder: Path) -> Path:
    if not (nvcc := find_nvcc()):
        raise Failure("found no nvcc: put it on PATH, or set CUDA_HOME")
    program = folder / "unchanged_thrust"
    output_of([nvcc, "-std=c++17", "-O2", "-arch=native", SOURCES / "unchanged_thrust.cu", "-o", program])
    return program


def build_loops(folder: Path) -> Path:
    library, compiler = folder / "call_loops.so", os.environ.get("CXX", "g++")
    output_of([compiler, "-std=c++17", "-O2", "-shared", "-fPIC", SOURCES / "call_loops.cpp", "-o", library])
    return library


def measure_jax(rows: Rows, folder: Path, builds: list[Future[Path]]) -> None:
    """JAX starts beside the builds, and is timed after them."""
    if not find_spec("jax"):
        say("jax is not installed: skipped")
        return
    # Through one cache both run the same kernels. Tuned apart, they could differ by more than the target.
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    with ExitStack() as stack:
        workers = {is_pooled: Worker(**cache) for is_pooled in (False, True)}
        for is_pooled, worker in workers.items():
            stack.callback(worker.stop)
            worker.send(jax_training.start, is_pooled)
        for worker in workers.values():
            worker.receive(START_SECONDS)
            worker.call(jax_training.time_steps, JAX_STEPS)
        wait(builds)
        times: dict[bool, list[float]] = {False: [], True: []}
        for number in range(JAX_ROUNDS):
            for is_pooled in sorted(workers, reverse=number % 2 == 1):
                times[is_pooled].append(workers[is_pooled].call(jax_training.time_steps, JAX_STEPS))
    rows.ratio("JAX training step, us", times[True], times[False], JAX_TARGET)


def measure_calls(rows: Rows, loops: Path) -> None:
    """In several processes, since the ratio differs from one to the next."""
    processes = [time_calls_in_a_new_process(loops) for _ in range(CALL_PROCESSES)]

    def rounds(call: str, side: str) -> list[float]:
        return [time for times in processes for time in times[call][side]]

    for call, label, target in (
        ("launch", "launch of an empty kernel, ns", LAUNCH_TARGET),
        ("pair", "stream-ordered pair of 1 MiB, ns", None),
    ):
        rows.ratio(label, rounds(call, "watched"), rounds(call, "unwatched"), target)
    starts = rounds("start", "watched"), rounds("start", "unwatched")
    rows.added("install() once CUDA has started, ms", *starts, MOST_MS_TO_START)


def time_calls_in_a_new_process(loops: Path) -> dict[str, dict[str, list[float]]]:
    worker = Worker()
    try:
        return worker.call(driver_calls.measure, str(loops))
    finally:
        worker.stop()


def measure_thrust(rows: Rows, program: Path) -> None:
    commands = {False: [program], True: [*VRAMPOOL_RUN, program]}
    times: dict[tuple[int, bool], list[float]] = {}
    for number in range(THRUST_ROUNDS):
        for is_pooled in sorted(commands, reverse=number % 2 == 1):
            output = output_of([*commands[is_pooled], SORTS, *SPEED_UP_TARGETS])
            for sample in map(json.loads, output.splitlines()):
                times.setdefault((sample["keys"], is_pooled), []).append(median(sample["us"]))
    for keys, target in SPEED_UP_TARGETS.items():
        rows.speed_up(f"unchanged Thrust, {keys:,} keys, us", times[keys, True], times[keys, False], target)


def measure_children(rows: Rows) -> None:
    with child_starts.environment_in_a_run() as inside:
        binary = child_starts.measure(["/bin/true"], inside)
        python = child_starts.measure([sys.executable, "-c", "pass"], inside)
    rows.added("/bin/true, against no run, ms", binary["watched"], binary["alone"], MOST_ADDED_MS)
    rows.added(
        "Python, against VRAMPOOL_INTERCEPT=0, ms", python["watched"], python["unwatched"], MOST_ADDED_MS
    )
    rows.added("Python, against no run, ms", python["watched"], python["alone"], None)
