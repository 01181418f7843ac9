"""Prints, records and judges the runs of one program."""

import math

from ..capped import counters
from ..capped.run import Run
from ..report import GIB, Report, Table, say

TOLERANCES = {"jax_adam": 1e-5}  # XLA does not promise the order of a sum


class Rows:
    def __init__(self, report: Report, program: str, no_cap: Run) -> None:
        self._report, self._program, self._no_cap = report, program, no_cap
        say("")
        self._table = Table(
            {program: 16, "peak GiB": 0, "later s": 0, "x no cap": 0}
            | counters.TITLES
            | {"result": 9, "rounds, s": 34}
        )
        self.add("no_cap", no_cap)

    def add(self, way: str, run: Run) -> None:
        tolerance = TOLERANCES.get(self._program, 0)
        pairs = zip(run.results, self._no_cap.results, strict=True)
        is_same = all(math.isclose(ours, theirs, rel_tol=tolerance) for ours, theirs in pairs)
        self._report.record(program=self._program, way=way, same=is_same, **run.sample())
        self._table.row(
            way,
            f"{run.peak / GIB:.2f}" if run.peak else "",
            f"{run.later:.3f}",
            f"{run.later / self._no_cap.later:.2f}",
            *run.paging_cells(),
            "same" if is_same else "DIFFERENT",
            run.times(),
        )
        if not is_same:
            self._report.fail(f"{self._program}, {way}", f"gave {run.results}, not {self._no_cap.results}")

    def judge(self, ours: Run, beside: Run) -> None:
        ratio = ours.later / beside.later
        say(f"    {ratio:.3f} of the install beside it, <= 1 {self._report.verdict(ratio <= 1)}")

    def judge_unfinished(self, ours: Run, beside: Run, seconds_in_round: float) -> None:
        """The other ran out of time, after so many seconds in a round that it did not end."""
        self._report.record(
            program=self._program,
            way="beside",
            seconds=[one.seconds for one in beside.rounds],
            unfinished=seconds_in_round,
        )
        say(f"beside: {beside.progress()}, then out of time")
        if len(beside.rounds) > 1:
            self.judge(ours, beside)
            return
        # A first round may be spent on compiling, so it says little of the later ones.
        is_ahead = ours.rounds[len(beside.rounds)].seconds <= seconds_in_round
        verdict = self._report.verdict(True) if is_ahead else "not known"
        say(f"    its next round had taken {seconds_in_round:.1f} s. Not slower than it: {verdict}")
