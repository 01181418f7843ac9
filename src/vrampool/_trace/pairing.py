"""Turns the rows of any format into one history per pool, by pairing each free with its allocation."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vrampool import _core
from vrampool._trace.model import (
    KINDS,
    MOST_FAILURES,
    Failure,
    Format,
    History,
    Integers,
    Labels,
    PoolName,
    Reserved,
    Seconds,
    Skipped,
    Trace,
)

ALLOCATE, FREE, FAILURE, RESERVED = range(4)
BLANK = -1
MAX_REQUEST_BYTES = 1 << 60
MAX_DEVICES = 256

# Far enough from 2^63 that sums of sizes fit in 64 bits.
_MAX_LIVE_BYTES = 1 << 62


class BadRow(Exception):
    # Known once the rows are sorted into pools. A snapshot numbers each device's entries apart.
    pool: PoolName | None = None

    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = row, cause


class ShortSize(BadRow):
    """A free gives only the first digits of its block's size."""


@dataclass(frozen=True)
class Rows:
    """By column. A size of 0 at a free or a failure, and a BLANK kind or device, are not known."""

    numbers: Integers
    actions: NDArray[np.uint8]
    pointers: NDArray[np.uint64]
    sizes: Integers
    times: Seconds
    kinds: NDArray[np.int16]
    devices: NDArray[np.int16]
    streams: Labels[int | None]
    libraries: Labels[str]
    lines: Labels[str]

    def take(self, selection: NDArray[Any] | slice) -> "Rows":
        columns: list[Any] = [
            column.take(selection) if isinstance(column, Labels) else column[selection]
            for column in vars(self).values()
        ]
        return Rows(*columns)


def make_trace(path: Path, format: Format, rows: Rows, warnings: list[str], unknown: int = 0) -> Trace:
    """Raises BadRow where rows contradict each other."""
    skipped = Counter({Skipped.UNKNOWN: unknown})
    codes = _pool_codes(rows)
    order = np.argsort(codes, kind="stable")
    histories = []
    for selection in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        pool = _pool_name(int(codes[selection[0]]) if len(selection) else 0)
        own_rows = rows if len(selection) == len(codes) else rows.take(selection)
        try:
            histories.append(_make_history(path, format, pool, own_rows, skipped))
        except BadRow as bad:
            bad.pool = pool
            raise
    used = [history for history in histories if len(history.events)]
    counts = {why: skipped[why] for why in Skipped if skipped[why]}
    failed = [history for history in histories if history.failures]
    # A program may survive the earlier ones.
    failures = [_describe_failure(history, history.failures[-1], len(histories) > 1) for history in failed]
    warnings = warnings + failures + ([] if used else ["has no allocations"])
    return Trace(path, format, used or histories[:1], failed, counts, warnings)


def _describe_failure(history: History, failure: Failure, name_pool: bool) -> str:
    size = f"for {_core.format_size(failure.size)}" if failure.size else "of an absurd or unreadable size"
    where = f" in {history.pool}" if name_pool else ""
    return (
        f"{history.format.name_row(failure.row)}: a request {size} failed with "
        f"{_core.format_size(failure.live)} live{where}, so the program may need more than these figures"
    )


def _pool_codes(rows: Rows) -> NDArray[np.int16]:
    is_pinned = rows.kinds == KINDS.index("pinned")  # one such pool serves every device
    codes: NDArray[np.int16] = rows.kinds.clip(0) * MAX_DEVICES + np.where(is_pinned, 0, rows.devices.clip(0))
    vague = (rows.actions == FREE) & ((rows.kinds == BLANK) | (rows.devices == BLANK))
    if vague.any() and codes.min() != codes.max():
        _resolve_vague_frees(rows, vague, codes)
    return codes


def _pool_name(code: int) -> PoolName:
    return PoolName(KINDS[code // MAX_DEVICES], code % MAX_DEVICES)


def _resolve_vague_frees(rows: Rows, vague: NDArray[np.bool_], codes: NDArray[np.int16]) -> None:
    """Gives each the code of its block's pool. Several pools may use one address."""
    concerned = (rows.actions <= FREE) & (rows.pointers != 0) & np.isin(rows.pointers, rows.pointers[vague])
    # By pointer, whether it is live in each pool that has used it. The latest comes last.
    uses: defaultdict[int, dict[int, bool]] = defaultdict(dict)
    for index in np.flatnonzero(concerned).data:
        pools = uses[rows.pointers.item(index)]
        if vague.item(index):
            kind, device = rows.kinds.item(index), rows.devices.item(index)
            matches = [code for code in pools if _may_mean(kind, device, _pool_name(code))]
            live = [code for code in matches if pools[code]]
            if len(live) > 1:
                where = f"{_pool_name(live[0])} and in {_pool_name(live[1])}"
                cause = (
                    f"frees {hex(rows.pointers[index])}, which is live in {where}; give its Device and Kind"
                )
                raise BadRow(int(rows.numbers[index]), cause)
            if matches:
                codes[index] = (live or matches)[-1]
        code = codes.item(index)
        was_live = pools.pop(code, False)
        pools[code] = rows.actions.item(index) == ALLOCATE and (was_live or rows.sizes.item(index) > 0)


def _may_mean(kind: int, device: int, pool: PoolName) -> bool:
    is_of_kind = kind == BLANK or KINDS[kind] == pool.kind
    return is_of_kind and (device in (BLANK, pool.device) or pool.kind == "pinned")


def _make_history(
    path: Path, format: Format, pool: PoolName, rows: Rows, skipped: Counter[Skipped]
) -> History:
    pointers, sizes = rows.pointers, rows.sizes
    allocates, frees, reserves = (rows.actions == action for action in (ALLOCATE, FREE, RESERVED))
    empty = allocates & (sizes == 0)
    failed = (rows.actions == FAILURE) | (allocates & ~empty & (pointers == 0))
    previous = _previous_use(pointers, (allocates | frees) & (pointers != 0))
    empty |= frees & ((pointers == 0) | ((previous >= 0) & empty[previous] & (sizes == 0)))
    kept = ~(empty | failed | reserves)
    allocates &= kept
    if empty.any():
        previous = _previous_use(pointers, kept)

    _check_pairs(format, rows, allocates, previous)
    earlier = frees & kept & (previous < 0)
    kept &= ~earlier
    for why, mask in ((Skipped.FAILED, failed), (Skipped.EMPTY, empty), (Skipped.EARLIER, earlier)):
        skipped[why] += int(mask.sum())
    block_numbers = np.cumsum(allocates) - 1
    times = np.maximum.accumulate(rows.times)  # threads stamp their rows before they queue to write them
    live = np.where(allocates, sizes, np.where(kept, -sizes[previous], 0)).cumsum()
    too_much = np.flatnonzero(live > _MAX_LIVE_BYTES)
    if len(too_much):
        raise BadRow(int(rows.numbers[too_much[0]]), "more bytes are live than any address space holds")
    positions = np.cumsum(kept)
    reserved_at = np.flatnonzero(reserves)
    failures = [
        Failure(
            row=int(rows.numbers[index]),
            time=float(times[index]),
            position=int(positions[index]),
            reserved_changes=int(np.searchsorted(reserved_at, index)),
            size=int(sizes[index]),
            library=rows.libraries[index],
            line=rows.lines[index],
            live=int(live[index]),
        )
        for index in np.flatnonzero(failed)[-MOST_FAILURES:].tolist()
    ]
    return History(
        path,
        format,
        pool,
        events=np.where(allocates, block_numbers, ~block_numbers[previous])[kept],
        times=times[kept],
        sizes=sizes[allocates],
        rows=rows.numbers[allocates],
        streams=rows.streams.take(allocates),
        libraries=rows.libraries.take(allocates),
        lines=rows.lines.take(allocates),
        reserved=Reserved(positions[reserves], times[reserves], sizes[reserves]),
        failures=failures,
        failure_count=int(failed.sum()),
    )


def _previous_use(pointers: NDArray[np.uint64], kept: NDArray[np.bool_]) -> NDArray[np.intp]:
    """For each kept row, the index of the last kept row before it with the same pointer; otherwise -1."""
    order = np.flatnonzero(kept)[np.argsort(pointers[kept], kind="stable")]
    earlier, later = order[:-1], order[1:]
    previous = np.full(len(pointers), -1, np.intp)
    previous[later] = np.where(pointers[earlier] == pointers[later], earlier, -1)
    return previous


def _check_pairs(
    format: Format, rows: Rows, allocates: NDArray[np.bool_], previous: NDArray[np.intp]
) -> None:
    """Each pointer must be allocated and freed in turn, and a free's size, if given, must be the block's."""
    sizes = rows.sizes
    out_of_turn = allocates == allocates[previous]
    wrong_size = ~allocates & (sizes != 0) & (sizes != sizes[previous])
    faults = np.flatnonzero((previous >= 0) & (out_of_turn | wrong_size))
    if not len(faults):
        return
    index = int(faults[0])
    before = int(previous[index])
    pointer, where = hex(rows.pointers[index]), format.name_row(int(rows.numbers[before]))
    if allocates[index]:
        cause = f"allocates {pointer}, which is still live from {where}"
    elif out_of_turn[index]:
        cause = f"frees {pointer}, which {where} freed already"
    else:
        cause = f"frees {sizes[index]:,} bytes at {pointer}, but {where} allocated {sizes[before]:,}"
        if str(sizes[before]).startswith(str(sizes[index])):
            raise ShortSize(int(rows.numbers[index]), cause)
    raise BadRow(int(rows.numbers[index]), cause)
