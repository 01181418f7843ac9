"""One run of a program. It is filled in round by round, so a run that is cut short keeps what it had."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from ..worker import Worker
from . import inside
from .counters import paging_cells
from .inside import Round

ROUNDS, WARMING_ROUNDS = 5, 2


@dataclass
class Run:
    load: float | None = None
    rounds: list[Round] = field(default_factory=list)
    peak: int | None = None

    @property
    def first(self) -> float:
        return self.rounds[0].seconds

    @property
    def later_rounds(self) -> list[Round]:
        return self.rounds[WARMING_ROUNDS:] or self.rounds[-1:]

    @property
    def later(self) -> float:
        return median(one.seconds for one in self.later_rounds)

    @property
    def results(self) -> list[float]:
        return [one.result for one in self.rounds]

    def paging_cells(self) -> list[str]:
        return paging_cells([one.paged for one in self.later_rounds])

    def times(self) -> str:
        return " ".join(f"{one.seconds:.3f}" for one in self.rounds)

    def progress(self) -> str:
        """For a run that did not end."""
        load = "" if self.load is None else f"loaded in {self.load:.1f} s, "
        return load + (f"rounds of {self.times()} s" if self.rounds else "no round ended")

    def sample(self) -> dict[str, Any]:
        return asdict(self) | {"later": self.later}


class Turn:
    """A worker's time on the card, with one limit for all its steps."""

    def __init__(self, worker: Worker, seconds: float) -> None:
        self.worker = worker
        self._deadline = time.monotonic() + seconds

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        self.worker.send(function, *arguments)
        return self.worker.receive(max(round(self._deadline - time.monotonic(), 1), 0))

    def finish(self, run: Run, slow: float = float("inf")) -> None:
        """Runs the remaining rounds. Any but the first is the last if it takes over `slow` seconds."""
        while len(run.rounds) < ROUNDS:
            run.rounds.append(self.call(inside.run_round))
            if len(run.rounds) > 1 and run.rounds[-1].seconds > slow:
                return
