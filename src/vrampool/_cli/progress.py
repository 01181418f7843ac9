"""What `replay` and `report` say as they work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars

from vrampool._cli.output import say, stderr
from vrampool._trace.model import Progress, Trace

_SECONDS_BETWEEN_LINES = 10.0


def say_what_was_left_out(trace: Trace) -> None:
    for warning in trace.warnings:
        say(f"warning: {trace.path}: {warning}", "yellow")
    for note in trace.notes():
        say(f"{trace.path}: {note}")


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """A bar on a terminal, and now and then a line in a log."""
    if not stderr.is_interactive:
        yield _Lines()
        return
    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn()
    with bars.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as display:

        def show(stage: str, done: float | None) -> None:
            if [task.description for task in display.tasks] != [stage]:
                for task in display.task_ids:
                    display.remove_task(task)
                display.add_task(stage, total=None if done is None else 1)
            display.update(display.task_ids[0], completed=done)

        yield show


class _Lines:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, stage: str, done: float | None) -> None:
        if (now := time.monotonic()) - self._last >= _SECONDS_BETWEEN_LINES:
            self._last = now
            say(stage if done is None else f"{stage}: {done:.0%}")
