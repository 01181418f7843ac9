"""Who used what in a run: each process appends its peaks to one file, and the first prints them all."""

import contextlib
import json
import os
import sys

from vrampool import _core
from vrampool._base.tables import largest_first, printable

_TITLES = ["Process", "Pool", "Peak reserved", "Peak in use", "Peak by library"]


def append_own(path: str) -> None:
    rows = [row for pool in _core.existing_pools() if (row := _row(pool))]
    # Never created here, or a process that outlives the first would leave it behind.
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
    try:
        # One write, so that processes that end together can't mix their lines.
        os.write(file, "".join(json.dumps(row) + "\n" for row in rows).encode())
    finally:
        os.close(file)


def _row(pool: _core.Pool) -> list[str] | None:
    reserved, in_use, by_library = _core.peaks(pool)
    if not reserved and not by_library:
        return None
    size = _core.format_size
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    where = {_core.Kind.device: f"device {pool.device}", _core.Kind.managed: f"managed {pool.device}"}
    return [
        f"{os.getpid()} {program}{rank}",
        where.get(pool.kind, pool.kind.name),
        size(reserved),
        size(in_use),
        ", ".join(f"{library} {size(peak)}" for library, peak in largest_first(by_library)),
    ]


def summarise(path: str) -> list[str]:
    with open(path, encoding="ascii") as file:
        rows = [json.loads(line) for line in file if line.endswith("\n")]
    if not rows:
        return ["vrampool: no process reported any use of the pool"]
    rows.sort(key=lambda row: int(row[0].split()[0]))
    widths = [max(map(len, column)) for column in zip(_TITLES, *rows, strict=True)]
    lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in [_TITLES, *rows])
    return ["vrampool: who used what", *lines]


def say(lines: list[str]) -> None:
    """Writes to the descriptor, since the program may have closed or replaced sys.stderr."""
    text = "".join(printable(line) + "\n" for line in lines)
    # With no stderr at start-up, descriptor 2 is by now one of the program's own files.
    if sys.__stderr__ is not None:
        with contextlib.suppress(OSError):
            os.write(2, text.encode())
