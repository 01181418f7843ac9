"""Prints tables row by row and saves raw samples step by step, so that a run cut short loses nothing."""

import json
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Failure(Exception):
    """Something could not be measured. The message says all there is to say."""


class Timeout(Failure):
    """It was still at work when its time ran out."""


def tail(output: str, lines: int = 12) -> str:
    return "\n".join(f"    | {line[:240]}" for line in output.strip().splitlines()[-lines:])


def say(text: str) -> None:
    print(text, flush=True)


def size_label(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


class Table:
    """Columns of fixed width, so that a row can be printed before the next is known."""

    def __init__(self, widths: dict[str, int]) -> None:
        self._widths = [max(width, len(title)) for title, width in widths.items()]
        self.row(*widths)

    def row(self, label: str, *cells: str) -> None:
        padded = (cell.rjust(width) for cell, width in zip(cells, self._widths[1:], strict=True))
        say("  ".join([label.ljust(self._widths[0]), *padded]).rstrip())


class Report:
    def __init__(self, path: Path | None, machine: dict[str, str]) -> None:
        self.failures: list[str] = []
        self._verdicts: list[bool] = []
        self._path = path
        self._samples: list[dict[str, Any]] = []
        self._saved = {"machine": machine, "failures": self.failures, "samples": self._samples}
        self._section = ""
        for name, value in machine.items():
            say(f"{name}: {value}")

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        self._section = name
        say(f"\n== {name}")
        start = time.monotonic()
        with self.attempt(name):
            yield
        say(f"({time.monotonic() - start:.0f} s)")

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Reports a failure inside the block, and lets the run go on after it."""
        try:
            yield
        except Failure as failure:
            self.fail(what, str(failure))
        except Exception:
            self.fail(what, "\n" + tail(traceback.format_exc()))

    def fail(self, what: str, why: str) -> None:
        self.failures.append(f"{what}: {why}")
        say(f"FAILED {what}: {why}")
        self._save()

    def record(self, **sample: Any) -> None:
        self._samples.append({"section": self._section, **sample})
        self._save()

    def verdict(self, met: bool) -> str:
        self._verdicts.append(met)
        return "met" if met else "MISSED"

    def summarise(self) -> None:
        met = sum(self._verdicts)
        say(f"\n{met} targets met, {len(self._verdicts) - met} missed, {len(self.failures)} failures")

    def _save(self) -> None:
        if self._path:
            partial = self._path.with_name(self._path.name + ".partial")
            partial.write_text(json.dumps(self._saved))
            partial.replace(self._path)
