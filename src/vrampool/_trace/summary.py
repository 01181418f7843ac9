"""What a report says about one pool, in a size that has a bound however long the trace is."""

from typing import NamedTuple

import numpy as np

from vrampool._trace import holdings
from vrampool._trace.model import Format, History, Integers, Labels, Paged, Reserved
from vrampool._trace.timeline import Timeline

# That a chart has colours for.
MOST_BANDS = 8
_PAGING_STRETCHES = 10


class Line(NamedTuple):
    """A total that is drawn over the bands."""

    name: str
    dash: str
    values: Integers
    peak: int


class Summary:
    def __init__(
        self, history: History, simulated: Reserved | None, most_steps: int, simulated_peak: int = 0
    ) -> None:
        libraries = _bands(history, history.libraries, "libraries")
        regions = _bands(history, history.regions, "regions")
        self.history = history
        self.notes: list[str] = []
        # The names of the charts' bands.
        self.libraries, self.regions = libraries.values, regions.values if any(regions.values) else []
        self.timeline = timeline = Timeline(history, libraries, regions, simulated, most_steps)
        self.at_peak = holdings.live_after(history, int(timeline.events[timeline.peak]))
        failures = history.failures
        self.at_last_failure = holdings.live_after(history, failures[-1].position) if failures else None
        self.never_freed = holdings.never_freed(history)
        self.backup_at_end = holdings.backup_at_end(history)
        self.region_uses = _region_uses(history) if self.regions else []
        self.size_bounds, self.counts_by_library = _spread(history, libraries)
        self.paged = history.paging.total()
        self.paging_stretches = _paging_stretches(history)

        self.reserved_lines = []
        if timeline.recorded is not None:
            name = "reserved by PyTorch" if history.format is Format.SNAPSHOT else "reserved"
            self.reserved_lines.append(Line(name, "solid", timeline.recorded, int(timeline.recorded.max())))
        if timeline.simulated is not None:
            name, dash = "reserved by vrampool (simulated)", "dot" if self.reserved_lines else "solid"
            self.reserved_lines.append(Line(name, dash, timeline.simulated, simulated_peak))


def _peaks(history: History, groups: Labels[str], changes: Integers) -> dict[int, int]:
    """By each group's code, the highest sum of `changes` that it reaches. The highest comes first."""
    owners = groups.codes[history.blocks()]
    order = np.argsort(owners, kind="stable")
    starts = np.flatnonzero(np.diff(owners[order], prepend=-1))
    sums = np.concatenate([[0], changes[order].cumsum()])
    highest = np.maximum.reduceat(sums[1:], starts) - sums[starts]
    ranked = np.argsort(-highest, kind="stable")
    return dict(zip(owners[order][starts][ranked].tolist(), highest[ranked].tolist(), strict=True))


def _bands(history: History, groups: Labels[str], plural: str) -> Labels[str]:
    """Those with the highest peaks first. Any past MOST_BANDS share a name."""
    ranked = list(_peaks(history, groups, history.changes()))
    ranks = np.zeros(len(groups.values), np.int32)
    ranks[ranked] = np.arange(len(ranked)).clip(max=MOST_BANDS - 1)
    names = [groups.values[code] for code in ranked[:MOST_BANDS]]
    if len(ranked) > MOST_BANDS:
        names[-1] = f"{len(ranked) - MOST_BANDS + 1:,} other {plural}"
    return Labels(ranks[groups.codes], names)


def _paging_stretches(history: History) -> list[tuple[float, float, Paged]]:
    """From when to when: equal parts of the trace's time, without those that had no paging."""
    paging, end = history.paging, history.end
    if not end:
        return []
    length = end / _PAGING_STRETCHES
    parts = (paging.times / end * _PAGING_STRETCHES).astype(np.int64).clip(max=_PAGING_STRETCHES - 1)
    return [
        (part * length, (part + 1) * length, paging.total(parts == part))
        for part in np.unique(parts).tolist()
    ]


def _region_uses(history: History) -> list[tuple[str, int, int, int]]:
    """Each one's name, its allocations, and the most that it had live and asleep."""
    regions = history.regions
    allocations = np.bincount(regions.codes)
    live = _peaks(history, regions, history.changes())
    asleep = _peaks(history, regions, history.asleep_changes())
    return [
        (regions.values[code], int(allocations[code]), live[code], asleep[code])
        for code in list(live)[: holdings.MOST_ROWS]
    ]


def _spread(history: History, libraries: Labels[str]) -> tuple[list[int], list[Integers]]:
    """Allocations by size. A bin holds the sizes above half of its bound, up to the bound."""
    if not len(history.sizes):
        return [], []
    bounds = 1 << np.arange(63)
    bins = np.searchsorted(bounds, history.sizes)
    shown = slice(bins.min(), bins.max() + 1)
    by_library = [
        np.bincount(bins[libraries.codes == code], minlength=len(bounds))[shown]
        for code in range(len(libraries.values))
    ]
    return bounds[shown].tolist(), by_library
