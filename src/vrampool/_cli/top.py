"""`vrampool top`."""

import contextlib
import dataclasses
import itertools
import json
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator

from rich.console import Group, OverflowMethod, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from vrampool import _core
from vrampool._base.tables import largest_first, printable
from vrampool._cli.output import say, stdout
from vrampool._neighbours.family import identify
from vrampool._neighbours.overview import Card, Overview, Process, look

_SECONDS = 1.0
_WIDEST = 100
_PID_WIDTH = 7
# A narrow terminal loses the last figures, rather than the digits of any.
_LEAST_FOR_NAMES, _FIGURE_WIDTH = 31, 10
# Each part of a card's bar has its own character too, so that it reads without colour.
_PARTS = {"In use": ("█", "green"), "Unused": ("▓", "yellow"), "Outside": ("▒", "blue"), "Free": ("░", "dim")}
_PLAIN = dict(zip(_PARTS, "#=+.", strict=True))


def top(as_json: bool) -> None:
    _core.check_environment()
    if as_json:
        overview = look()
        print(json.dumps([dataclasses.asdict(each) for card in overview.cards for each in card.processes]))
        for note in overview.notes:
            say(note)
    elif sys.stdout.isatty() and not stdout.is_dumb_terminal:
        _watch()
    else:
        stdout.print(_screen(look()))


def _watch() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keyboard() as wants_to_quit,
        Live(console=stdout, screen=True, auto_refresh=False) as live,
    ):
        while True:
            overview = look()
            screen = _screen(overview)
            if len(stdout.render_lines(screen)) + 2 > stdout.height:
                screen = _screen(overview, with_libraries=False)
            live.update(Group(screen, Text("\nq to quit", style="dim")), refresh=True)
            if wants_to_quit(_SECONDS):
                return


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool | None]]:
    """Gives a function that waits so long for a key."""
    if not os.isatty(0):
        yield time.sleep
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield lambda seconds: bool(select.select([0], [], [], seconds)[0]) and os.read(0, 1) in b"qQ\x04"
    finally:
        with contextlib.suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _screen(overview: Overview, with_libraries: bool = True) -> Group:
    parts: list[RenderableType] = [
        Text(f"Note: {printable(note)}", style="yellow") for note in overview.notes
    ]
    for card in overview.cards:
        parts += [""] * bool(parts) + list(_card(card, with_libraries))
    if not overview.cards:
        parts.append("No process is using the pool.")
    return Group(*parts)


def _card(card: Card, with_libraries: bool) -> Iterator[RenderableType]:
    title = Table.grid(expand=True, padding=(0, 1))
    title.width = _width()
    title.add_column(style="bold", no_wrap=True, ratio=1, overflow="crop")
    title.add_column(justify="right")
    title.add_row(
        Text(f"Card {card.device}: {printable(card.name)}"), f"{_size(card.used)} of {_size(card.total)}"
    )
    yield title
    if card.total:
        yield _bar(card, card.total)
    titles = [
        Text(name, style=_PARTS.get(name, ("", ""))[1]) for name in ("In use", "Unused", "Outside", "Asleep")
    ]
    yield _row(["PID", "Program", "State", *titles], style="bold")
    for job, processes in itertools.groupby(card.processes, lambda process: process.job):
        if job:
            yield _row([str(job), Text(_writable(identify(job).name or "?")), "job", *[""] * 4], style="bold")
        for process in processes:
            yield from _process(process, with_libraries)


def _bar(card: Card, total: int) -> Text:
    in_use = sum(process.in_use or 0 for process in card.processes)
    reserved = sum(process.reserved or 0 for process in card.processes)
    bar = Text(no_wrap=True)
    for (name, (character, style)), end in zip(
        _PARTS.items(), [in_use, reserved, card.used or 0, total], strict=True
    ):
        length = round(_width() * min(end, total) / total) - len(bar)
        bar.append((_PLAIN[name] if stdout.options.ascii_only else character) * length, style)
    return bar


def _process(process: Process, with_libraries: bool) -> Iterator[RenderableType]:
    figures = [process.in_use, process.unused, process.outside, process.asleep]
    rank = "" if process.rank is None else f"rank {process.rank}: "
    name = Text("  " * bool(process.job) + rank + _writable(process.name or "?"))
    yield _row([str(process.pid or "?"), name, process.state, *map(_size, figures)])
    if process.by_library and with_libraries:
        libraries = ", ".join(f"{name} {_size(nbytes)}" for name, nbytes in largest_first(process.by_library))
        yield _detail(libraries)
    if process.paged_in or process.paged_out or process.paging_seconds:
        yield _detail(
            f"paged in {_size(process.paged_in)}, paged out {_size(process.paged_out)}, "
            f"paging time {process.paging_seconds:.3f} s"
        )


def _detail(text: str) -> Text:
    return Text(" " * (_PID_WIDTH + 4) + _writable(text), style="dim", no_wrap=True, overflow=_overflow())


def _row(cells: list[RenderableType], style: str = "") -> Table:
    """Rows are tables of their own, so that a process's libraries can run under all of its columns."""
    cells = cells[: 3 + max(0, (_width() - _LEAST_FOR_NAMES) // _FIGURE_WIDTH)]
    row = Table.grid(padding=(0, 2), expand=True)
    row.width = _width()
    row.add_column(justify="right", width=_PID_WIDTH, no_wrap=True, overflow="crop")
    row.add_column(ratio=1, no_wrap=True, overflow=_overflow())
    row.add_column(width=10, no_wrap=True, overflow="crop")
    for _ in cells[3:]:
        row.add_column(justify="right", width=8, no_wrap=True, overflow=_overflow())
    row.add_row(*cells, style=style)
    return row


def _width() -> int:
    return min(stdout.width, _WIDEST)


def _overflow() -> OverflowMethod:
    return "crop" if stdout.options.ascii_only else "ellipsis"


def _writable(text: str) -> str:
    return printable(text).encode(stdout.encoding, "replace").decode(stdout.encoding)


def _size(nbytes: int | None) -> str:
    """In at most eight characters."""
    if not nbytes:
        return "-" if nbytes is None else "0"
    number, unit = _core.format_size(min(nbytes, 2**63)).split()
    value = float(number)
    return f"{value:.{0 if value >= 99.95 or unit == 'B' else 1}f} {unit}"
