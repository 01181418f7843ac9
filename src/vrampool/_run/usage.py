"""Who used what in a run: each process appends its peaks to one file, and the first prints them all."""

import contextlib
import fcntl
import os
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

from vrampool import _core
from vrampool._base.processes import is_running
from vrampool._base.tables import printable

_TITLES = ["Process", "Pool", "Peak reserved", "Peak in use", "Peak by library", "Peak outside"]
_TITLES += ["Paged in", "Paged out", "Paging time"]


def create_file() -> str:
    """Also removes those of runs whose first process has gone without a word. Raises OSError."""
    # A process's id means nothing in another container, which may have the same folder.
    prefix = "vrampool-run-"
    with contextlib.suppress(OSError):
        prefix += f"{os.stat('/proc/self/ns/pid').st_ino}-"
    for path in Path(tempfile.gettempdir()).glob(f"{prefix}*-*"):
        with contextlib.suppress(OSError, ValueError):
            _remove_if_forsaken(path, int(path.name.removeprefix(prefix).partition("-")[0]))
    file, name = tempfile.mkstemp(prefix=f"{prefix}{os.getpid()}-")
    os.close(file)
    return name


def _remove_if_forsaken(path: Path, first_process: int) -> None:
    # One with this very id is of a run that this one has replaced.
    if path.lstat().st_uid == os.geteuid() and (
        first_process == os.getpid() or not is_running(first_process)
    ):
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # its watcher may be writing the report
            path.unlink()


def append_own(path: str) -> None:
    _core.append_usage(os.fsencode(path), os.fsencode(os.path.basename(sys.argv[0]) if sys.argv else ""))


def summarise(path: str) -> list[str]:
    with open(path, encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        rows = [line[:-1].split("\t") for line in file if line.endswith("\n")]
    if not rows:
        return ["vrampool: no process reported any use of the pool"]
    rows.sort(key=lambda row: int(row[0].split()[0]))
    columns = [column for column in zip_longest(_TITLES, *rows, fillvalue="") if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))
    return ["vrampool: who used what", *lines]


def say(lines: list[str]) -> None:
    """Writes to the descriptor, since the program may have closed or replaced sys.stderr."""
    text = "".join(printable(line) + "\n" for line in lines)
    # With no stderr at start-up, descriptor 2 is by now one of the program's own files.
    if sys.__stderr__ is not None:
        with contextlib.suppress(OSError):
            os.write(2, text.encode())
