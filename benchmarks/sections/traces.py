"""Recorded traces through `vrampool replay`, on the simulated device and on the GPU.

Each is replayed in four passes on both, which must report the same peak and the same driver calls, and
once more on the GPU with its target as the limit. The simulated peaks say how many fit on the card at once.
"""

import json
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..card import Card
from ..commands import output_of
from ..report import GIB, Report, Table

FOLDER = Path(__file__).parents[1] / "traces"
PASSES = 4
TARGET = 1.015  # of reserved over live
CONTEXT_BYTES = GIB  # what a process takes from the card before its first block, rounded well up

Replay = dict[str, Any]


@dataclass(frozen=True)
class Trace:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(".gz").removesuffix(".csv")


def most_reserved(replay: Replay) -> int:
    return int(TARGET * replay["peak_live"])


class Room:
    """The card's memory, shared out among replays. One that wants more than there is runs alone."""

    def __init__(self, total: int) -> None:
        self._total = self._left = total
        self._changed = threading.Condition()

    @contextmanager
    def taken(self, wanted: int) -> Iterator[None]:
        share = min(wanted, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._left >= share)
            self._left -= share
        try:
            yield
        finally:
            with self._changed:
                self._left += share
                self._changed.notify_all()


def run(options: Namespace, report: Report) -> None:
    traces = [Trace(path) for path in [*sorted(FOLDER.glob("*.csv.gz")), *options.trace]]
    room = None
    with report.attempt("the GPU"):
        card = Card()
        with card.context():
            room = Room(card.free() * 9 // 10)
    columns = {"trace": 17, "live GiB": 0, "reserved/live": 0, "target": 16, "first pass's calls": 0}
    table = Table(columns | dict.fromkeys(["last pass's (0)", "backends agree", "finishes under target"], 0))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        simulated = [threads.submit(replay, trace, "simulated", "--passes", PASSES) for trace in traces]
        replays = [{"simulated": future} for future in simulated]
        for trace, futures in zip(traces, replays, strict=True):
            if room:
                for label, limited in (("cuda", False), ("limited", True)):
                    futures[label] = threads.submit(replay_on_gpu, trace, futures["simulated"], room, limited)
        for trace, futures in zip(traces, replays, strict=True):
            results = {}
            for label, future in futures.items():
                with report.attempt(f"{trace.name}, {label}"):
                    results[label] = future.result()
            report.record(trace=trace.name, **results)
            if "cuda" in results or "simulated" in results:
                table.row(trace.name, *cells(results, report))


def replay(trace: Trace, backend: str, *options: object) -> Replay:
    command = [sys.executable, "-m", "vrampool", "replay", trace.path, "--json", *options]
    result: Replay = json.loads(output_of(command, VRAMPOOL_BACKEND=backend))
    if result["backend"] != backend:
        raise RuntimeError(f"asked for the {backend} backend and got {result['backend']}")
    return result


def replay_on_gpu(trace: Trace, simulated: Future[Replay], room: Room, limited: bool) -> Replay:
    if simulated.exception() and not limited:
        with room.taken(sys.maxsize):
            return replay(trace, "cuda", "--passes", PASSES)
    limit = most_reserved(simulated.result())
    with room.taken(max(limit, simulated.result()["peak_reserved"]) + CONTEXT_BYTES):
        return replay(trace, "cuda", *(["--limit", limit] if limited else ["--passes", PASSES]))


def cells(results: dict[str, Replay], report: Report) -> list[str]:
    shown = results.get("cuda") or results["simulated"]
    live, reserved, last_calls = shown["peak_live"], shown["peak_reserved"], shown["driver_calls"][-1]
    most = most_reserved(shown)
    figures = [
        f"{live / GIB:.2f}",
        f"{reserved / live:.4f}",
        f"<= {most / live:.3f} {report.verdict(reserved <= most)}",
        f"{shown['driver_calls'][0]:,}",
        f"{last_calls} {report.verdict(last_calls == 0)}",
    ]
    if "cuda" not in results:
        return [*figures, "simulated only", "-"]
    if "simulated" not in results:
        return [*figures, "GPU only", "-"]
    agree = all(shown[key] == results["simulated"][key] for key in ("peak_reserved", "driver_calls"))
    return [*figures, report.verdict(agree), report.verdict("limited" in results)]
