"""A trace once it is read, whatever format it came in."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from vrampool._base.errors import Error

KINDS = ("device", "pinned", "managed")
# A program that retries in a loop can fail millions of times.
MOST_FAILURES = 100

Integers = NDArray[np.int64]
Seconds = NDArray[np.float64]
# Takes the name of a stage, and the share of it that is done if that is known.
Progress = Callable[[str, float | None], None]

_Value = TypeVar("_Value")


def no_progress(stage: str, done: float | None) -> None:
    """For callers with nobody to tell."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class TraceError(Error):
    """A trace that can't be read or served. The message names the file, the row and the cause."""

    def __init__(self, path: Path, where: str | None, cause: str) -> None:
        super().__init__(path, where, cause)
        self.path, self.where, self.cause = path, where, cause

    def __str__(self) -> str:
        return f"{self.path}, {self.where}: {self.cause}" if self.where else f"{self.path}: {self.cause}"


class Format(Enum):
    CSV = "CSV trace"
    SNAPSHOT = "PyTorch snapshot"

    def name_row(self, row: int) -> str:
        if self is Format.CSV:
            return f"row {row}"
        return f"entry {row}" if row else "before entry 1"


class Skipped(Enum):
    """Why a row takes no part in a replay or a report."""

    FAILED = "allocations that had failed"
    EMPTY = "requests for 0 bytes and their frees, or frees of a null pointer"
    EARLIER = "frees of blocks allocated before the trace starts"
    EARLIER_SLEEP = "sleeps and wakes of blocks allocated before the trace starts"
    UNKNOWN = "actions that this version does not know"


class PoolName(NamedTuple):
    kind: str
    device: int

    def __str__(self) -> str:
        if self.kind == "pinned":
            return "pinned memory"
        return f"{'managed memory on ' if self.kind == 'managed' else ''}device {self.device}"


@dataclass(frozen=True)
class Labels(Generic[_Value]):
    """A long column with few distinct values."""

    codes: NDArray[np.int32]
    values: list[_Value]

    def __getitem__(self, index: int) -> _Value:
        return self.values[int(self.codes[index])]

    def take(self, selection: NDArray[Any] | slice) -> "Labels[_Value]":
        return Labels(self.codes[selection], self.values)

    def used_codes(self) -> list[int]:
        return [int(code) for code in np.flatnonzero(np.bincount(self.codes))]


@dataclass(frozen=True)
class Reserved:
    """Each change in a pool's reserved bytes: how many events precede it, when it was, and the new total."""

    positions: Integers
    times: Seconds
    totals: Integers


class Paged(NamedTuple):
    bytes_in: int
    bytes_out: int
    seconds: float


@dataclass(frozen=True)
class Paging:
    """Each row of paging: when it was, and what it adds to the bytes in, bytes out and microseconds."""

    times: Seconds
    amounts: Integers

    def total(self, selection: NDArray[np.bool_] | slice = slice(None)) -> Paged:
        bytes_in, bytes_out, microseconds = self.amounts[selection].sum(axis=0).tolist()
        return Paged(bytes_in, bytes_out, microseconds / 1e6)


class Failure(NamedTuple):
    """A request that the traced program was refused."""

    row: int
    time: float
    # How many events, and how many changes in reserved bytes, precede it.
    position: int
    reserved_changes: int
    # 0 if it was absurd or unreadable.
    size: int
    library: str
    line: str
    region: str
    live: int


@dataclass(frozen=True)
class History:
    """What happened in one pool. Blocks are numbered in the order of their allocation."""

    path: Path
    format: Format
    pool: PoolName
    # The time of the trace's last row, in any pool.
    end: float
    # A block's number where it is allocated or wakes, and its complement (~) where it is freed or sleeps.
    events: Integers
    # By event: 1 where a block falls asleep, -1 where a sleeping block wakes or is freed, and otherwise 0.
    sleeps: NDArray[np.int8]
    # By event, from the start of the trace, never falling. All are 0 if the trace has no readable times.
    times: Seconds
    # By block. A stream is the handle that the traced program used, or None if it named none.
    sizes: Integers
    rows: Integers
    streams: Labels[int | None]
    libraries: Labels[str]
    lines: Labels[str]
    # Empty for a block in no region.
    regions: Labels[str]
    # One for each wake, in order.
    wake_rows: Integers
    reserved: Reserved
    paging: Paging
    # The last MOST_FAILURES of `failure_count`, in order.
    failures: list[Failure]
    failure_count: int

    def blocks(self) -> Integers:
        """By event."""
        return np.where(self.events < 0, ~self.events, self.events)

    def changes(self) -> Integers:
        """By event, in live bytes. A sleeping block is not live, so its free changes nothing."""
        return np.where(self.events < 0, np.where(self.sleeps < 0, 0, -1), 1) * self.sizes[self.blocks()]

    def asleep_changes(self) -> Integers:
        """By event, in bytes."""
        return self.sleeps * self.sizes[self.blocks()]

    @cached_property
    def peak_live(self) -> int:
        return int(self.changes().cumsum().max(initial=0))

    @property
    def recorded_peak_reserved(self) -> int | None:
        return int(self.reserved.totals.max()) if len(self.reserved.totals) else None

    def row_of_request(self, event: int) -> int:
        """For an allocation or a wake."""
        if not self.sleeps[event]:
            return int(self.rows[self.events[event]])
        earlier_wakes = np.count_nonzero((self.sleeps[:event] < 0) & (self.events[:event] >= 0))
        return int(self.wake_rows[earlier_wakes])

    def error_at(self, row: int, cause: str) -> TraceError:
        return TraceError(self.path, self.format.name_row(row), cause)


@dataclass(frozen=True)
class Trace:
    path: Path
    format: Format
    # Those with allocations, by kind and device. A trace with none has one empty history.
    pools: list[History]
    # Those that refused a request, which may have been their first.
    failed_pools: list[History]
    skipped: dict[Skipped, int]
    warnings: list[str]

    def notes(self) -> list[str]:
        """What was skipped."""
        noun = "row" if self.format is Format.CSV else "event"
        return [f"skipped {counted(count, noun)}: {why.value}" for why, count in self.skipped.items()]

    def allocations_after_failure(self, history: History) -> int:
        """After this pool's last one, in any pool. A snapshot does not say how its devices interleave."""
        pools = self.pools if self.format is Format.CSV else [history]
        return sum(int(np.count_nonzero(each.rows > history.failures[-1].row)) for each in pools)

    @property
    def is_cut_off(self) -> bool:
        """A program that ended on a failure, or that a snapshot caught at work, could not free its blocks."""
        return self.format is Format.SNAPSHOT or not all(
            map(self.allocations_after_failure, self.failed_pools)
        )

    def choose(self, kind: str | None = None, device: int | None = None) -> History:
        """Of the pools that match, the one with the highest peak. Device memory comes first."""
        matches = [
            history
            for history in self.pools
            if kind in (None, history.pool.kind)
            and (device in (None, history.pool.device) or kind == "pinned")
        ]
        if not matches:
            present = ", ".join(str(history.pool) for history in self.pools)
            wanted = PoolName(kind or "device", device) if device is not None else f"{kind} memory"
            raise TraceError(self.path, None, f"has no allocations in {wanted}, only in {present}")
        return max(matches, key=lambda history: (history.pool.kind == "device", history.peak_live))
