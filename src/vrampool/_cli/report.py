"""`vrampool report`."""

from pathlib import Path
from typing import Annotated

import typer

from vrampool._cli.output import say
from vrampool._cli.progress import shown_progress
from vrampool._cli.traces import TracePath, say_what_was_left_out
from vrampool._trace.report import write_report


def report(
    path: TracePath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page to write.")],
) -> None:
    """Draw who held what, and when, as one page that works offline."""
    with shown_progress() as progress:
        trace = write_report(path, output, progress)
    say_what_was_left_out(trace)
    say(f"wrote {output}")
