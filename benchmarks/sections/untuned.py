"""Programs that the pager was not tuned on, for five rounds: with no cap, then under a cap of peak / 1.5.

Both run on the pool. "later" is the median of the last three rounds, and the paging figures are their mean.
With no cap, the programs have their first rounds side by side, since those are mostly compiling. The capped
runs find the kernels in the libraries' caches. With --beside, another install runs under the same cap.
"""

import os
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from ..capped import inside
from ..capped.crew import Crew, compile_torch_hook
from ..capped.run import Run, Turn
from ..report import Failure, Report, Timeout, say
from ..untuned import binary
from ..untuned.rows import Rows
from ..worker import START_SECONDS

LIBRARIES = {"cupy_kmeans": "cupy", "jax_adam": "jax", "torch_graphs": "torch"}
BINARY = "thrust_shards"
PROGRAMS = (*LIBRARIES, BINARY)
LATE_IMPORTS = {"torch": ["torch._inductor.compile_fx"], "cupy": ["cupy.random"]}
OVER, OVERFLOW, BESIDE_SECONDS = 1.5, "16GiB", 15


class Script:
    """A Python program, with a worker ready for each way."""

    def __init__(self, name: str, crew: Crew, ways: dict[str, dict[str, str]], beside: Path | None) -> None:
        self._module, self._library = f"benchmarks.untuned.{name}", LIBRARIES[name]
        self._crew, self._beside = crew, beside
        modules = [self._module, *LATE_IMPORTS.get(self._library, [])]
        self._workers = {way: crew.hire(modules, **environment) for way, environment in ways.items()}
        hooked = [way for way in ways if self._library == "torch" and way != "vrampool"]
        self._hooks = {way: compile_torch_hook(**ways[way]) for way in hooked}
        self._no_cap = Run()

    def prepare(self) -> None:
        """May run beside the others' `prepare`."""
        worker = self._workers["no_cap"]
        worker.receive(START_SECONDS)
        self._start("no_cap", None)
        self._no_cap.load = worker.call(inside.load, f"{self._module}.build")
        self._no_cap.rounds.append(worker.call(inside.run_round))
        if self._library == "jax":  # tuning its kernels takes memory that the program does not need
            worker.call(inside.reset_pool_peak)

    def measure_no_cap(self, seconds: float) -> Run:
        turn = Turn(self._workers["no_cap"], seconds)
        try:
            self._crew.wait_for_quiet()
            turn.finish(self._no_cap)
            self._no_cap.peak = turn.call(inside.pool_peak)
        finally:
            self._crew.dismiss(turn.worker)
        if not self._no_cap.peak:
            raise Failure("its memory was not the pool's")
        return self._no_cap

    def measure(self, run: Run, way: str, cap: int, seconds: float) -> None:
        worker = self._workers[way]
        with self._crew.employ(worker):
            self._start(way, cap)
            self._crew.wait_for_quiet()
            turn = Turn(worker, seconds)
            run.load = turn.call(inside.load, f"{self._module}.build")
            turn.finish(run)
            run.peak = worker.call(inside.pool_peak)

    def _start(self, way: str, cap: int | None) -> None:
        if way in self._hooks:
            self._hooks[way].join()
        worker, folder = self._workers[way], self._beside if way == "beside" else None
        worker.call(inside.install, self._library, cap, OVERFLOW if cap else None, folder)
        worker.call(inside.call, f"{self._module}.start")


class Binary:
    def __init__(self, folder: Path, crew: Crew, ways: dict[str, dict[str, str]]) -> None:
        self._folder, self._crew, self._ways = folder, crew, ways

    def prepare(self) -> None:
        self._program = binary.build(self._folder)

    def measure_no_cap(self, seconds: float) -> Run:
        run = Run()
        self.measure(run, "no_cap", None, seconds)
        return run

    def measure(self, run: Run, way: str, cap: int | None, seconds: float) -> None:
        self._crew.wait_for_quiet()
        options = ["--limit", str(cap), "--overflow", OVERFLOW] if cap else []
        binary.measure(run, self._program, options, seconds, **self._ways[way])


def environments(folder: Path, beside: Path | None) -> dict[str, dict[str, str]]:
    # Through one cache, all of a program's runs have the same kernels.
    shared = {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its helpers take longer to start than two kernels to compile
    }
    ways = {"no_cap": shared, "vrampool": shared}
    if beside:
        paths = filter(None, [str(beside), os.environ.get("PYTHONPATH")])
        ways["beside"] = shared | {"PYTHONPATH": os.pathsep.join(paths)}
    return ways


def compare(report: Report, name: str, program: Script | Binary, options: Namespace) -> None:
    no_cap = program.measure_no_cap(options.time_limit)
    rows, cap = Rows(report, name, no_cap), int(no_cap.peak / OVER)
    ours, theirs = Run(), Run()
    try:
        program.measure(ours, "vrampool", cap, options.time_limit)
    except Failure as failure:
        raise Failure(f"under the cap, {ours.progress()}, then {failure}") from None
    rows.add("vrampool", ours)
    if not options.beside:
        return
    try:
        program.measure(theirs, "beside", cap, BESIDE_SECONDS)
    except Timeout:
        spent = (theirs.load or 0) + sum(one.seconds for one in theirs.rounds)
        rows.judge_unfinished(ours, theirs, max(BESIDE_SECONDS - spent, 0))
    except Failure as failure:
        raise Failure(f"beside, {theirs.progress()}, then {failure}") from None
    else:
        rows.add("beside", theirs)
        rows.judge(ours, theirs)


def run(options: Namespace, report: Report) -> None:
    names = [name for name in options.programs or PROGRAMS if name in PROGRAMS]
    if not names:
        say("--programs names none of this section's: skipped")
        return
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Crew() as crew, ThreadPoolExecutor() as threads:
        ways = environments(Path(folder), options.beside)
        programs = {
            name: Binary(Path(folder), crew, ways)
            if name == BINARY
            else Script(name, crew, ways, options.beside)
            for name in names
        }
        prepared = {name: threads.submit(program.prepare) for name, program in programs.items()}
        wait(prepared.values())
        say(f"imported and compiled in {time.monotonic() - began:.0f} s")
        for name, program in programs.items():
            with report.attempt(name):
                prepared[name].result()
                compare(report, name, program, options)
