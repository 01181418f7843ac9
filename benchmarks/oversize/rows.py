"""Prints, records and judges the runs of one program, against those of it that came before."""

from ..capped import counters
from ..capped.run import Run
from ..report import GIB, Report, Table, say

JUDGED_OVER = 1.5
MOST_OF_OTHERS = {"by_hand": 0.5, "trial": 0.75}
MOST_OF_NO_CAP = {"two_models": 1.6}
MOST_WHEN_IT_FITS, MOST_SECONDS_TO_SETTLE = 1.02, 2
# How often a round goes through all its memory, and so has to bring in what the cap leaves out.
PASSES = {"decode": 4, "two_models": 2}


class Rows:
    def __init__(self, report: Report, program: str) -> None:
        self._report, self._program = report, program
        self._runs: dict[tuple[str, float | None], Run] = {}
        say("")
        self._table = Table(
            {program: 16, "peak GiB": 0, "load s": 0, "first s": 0, "later s": 0, "x no cap": 0}
            | counters.TITLES
            | {"result": 9, "rounds, s": 29}
        )

    @property
    def no_cap(self) -> Run:
        return self._runs["no_cap", None]

    def cap(self, over: float) -> int:
        return int(self.no_cap.peak / over)

    def add(self, way: str, over: float | None, run: Run) -> None:
        self._runs[way, over] = run
        label, is_same = f"{over:g} {way}" if over else way, self._has_same_result(run)
        fits = self._fits(way, over)
        self._report.record(
            program=self._program, way=way, over=over, fits=fits, same=is_same, **run.sample()
        )
        self._table.row(
            label,
            f"{run.peak / GIB:.1f}" if run.peak else "",
            f"{run.load:.1f}",
            f"{run.first:.2f}",
            f"{run.later:.3f}",
            f"{run.later / self.no_cap.later:.2f}",
            *run.paging_cells(),
            "same" if is_same else "DIFFERENT",
            run.times(),
        )
        if not fits:
            say(f"    does not fit: its peak is above the cap of {self.cap(over) / GIB:.2f} GiB")
        if remark := run.rounds[-1].remark:
            say(f"    last round: {remark}")
        if not is_same:
            self._report.fail(f"{self._program}, {label}", f"gave {run.results}, not {self.no_cap.results}")
        if way == "fits":
            say("    " + self._at_most(run.later / self.no_cap.later, "of no cap", MOST_WHEN_IT_FITS))
        elif way == "vrampool":
            say("    " + "; ".join(self._verdicts(run, over)))

    def add_floor(self, over: float, bus: float) -> None:
        crossing = (self.no_cap.peak - self.cap(over)) * PASSES.get(self._program, 1)
        compute, copies = self.no_cap.later, crossing / bus
        overlapped, in_turn = max(compute, copies), compute + copies
        self._report.record(
            program=self._program, way="floor", over=over, bytes=crossing, later=overlapped, in_turn=in_turn
        )
        say(
            f"{over:g} floor: under a cap of {self.cap(over) / GIB:.2f} GiB, {crossing / GIB:.1f} GiB cross "
            f"each way. {overlapped:.3f} s if copies overlap compute, {in_turn:.3f} s if not"
        )

    def _has_same_result(self, run: Run) -> bool:
        expected = self.no_cap.results[: len(run.rounds)]
        if self._program == "finetune":  # every loss that is compared is a chance to round apart
            return run.results[-1] == expected[-1]
        return run.results == expected

    def _fits(self, way: str, over: float | None) -> bool:
        """Nothing holds offloading by hand to the cap."""
        return way not in ("by_hand", "prefetched") or self._runs[way, over].peak <= self.cap(over)

    def _verdicts(self, run: Run, over: float) -> list[str]:
        verdicts = []
        if over == JUDGED_OVER:
            for way, most in MOST_OF_OTHERS.items():
                if other := self._runs.get((way, over)):
                    verdicts.append(self._at_most(run.later / other.later, f"of {way}", most))
            if most := MOST_OF_NO_CAP.get(self._program):
                verdicts.append(self._at_most(run.later / self.no_cap.later, "of no cap", most))
        elif (by_hand := self._runs.get(("by_hand", over))) and self._fits("by_hand", over):
            ratio = run.later / by_hand.later
            verdicts.append(f"{ratio:.3f} of by_hand, < 1 {self._report.verdict(ratio < 1)}")
        settling = (run.first - run.later) - (self.no_cap.first - self.no_cap.later)
        return [*verdicts, self._at_most(settling, "s more in the first round", MOST_SECONDS_TO_SETTLE)]

    def _at_most(self, figure: float, what: str, most: float) -> str:
        return f"{figure:.3f} {what}, <= {most} {self._report.verdict(figure <= most)}"
