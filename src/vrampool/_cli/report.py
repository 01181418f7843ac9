"""`vrampool report`."""

from pathlib import Path

from vrampool._cli.output import say
from vrampool._cli.progress import say_what_was_left_out, shown_progress
from vrampool._trace.report import write_report


def report(path: Path, output: Path) -> None:
    with shown_progress() as progress:
        trace = write_report(path, output, progress)
    say_what_was_left_out(trace)
    say(f"wrote {output}")
