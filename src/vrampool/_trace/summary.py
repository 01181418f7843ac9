"""What a report says about one pool, in a size that does not grow with the trace."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from vrampool._trace.model import History, Integers, Labels, Reserved, Seconds

MOST_LIBRARIES = 8
MOST_LINES = 20

# Each stretch of a thinned timeline keeps its first, last, lowest and highest step, and its highest reserved.
_STEPS_PER_STRETCH = 5


@dataclass(frozen=True)
class Timeline:
    """Each point holds until the next."""

    # How many allocations and frees have happened.
    events: Integers
    times: Seconds
    by_library: dict[str, Integers]
    reserved: Integers | None
    peak: int
    is_thinned: bool


@dataclass(frozen=True)
class Holding:
    library: str
    line: str
    blocks: int
    nbytes: int


@dataclass(frozen=True)
class Holdings:
    """The blocks that are live at one moment, largest holding first."""

    by_library: list[Holding]
    by_line: list[Holding]
    # The lines past MOST_LINES.
    other_lines: int
    other: Holding

    @property
    def total(self) -> Holding:
        return _sum(self.by_library)


@dataclass(frozen=True)
class Spread:
    """Allocations by size. A bin holds the sizes above half of its bound, up to the bound."""

    bounds: list[int]
    by_library: dict[str, Integers]


@dataclass(frozen=True)
class Summary:
    timeline: Timeline
    at_peak: Holdings
    never_freed: Holdings
    spread: Spread


def summarise(history: History, reserved: Reserved | None, most_points: int) -> Summary:
    libraries = _largest_libraries(history)
    # Indexed by how many events have happened.
    live = np.concatenate([[0], history.changes().cumsum()])
    return Summary(
        _timeline(history, libraries, live, reserved, most_points),
        _holdings(history, libraries, int(live.argmax())),
        _holdings(history, libraries, len(history.events)),
        _spread(history, libraries),
    )


def _largest_libraries(history: History) -> Labels[str]:
    """Those with the highest peaks first. Any past MOST_LIBRARIES share a name, as colours run out."""
    names, codes = history.libraries.values, history.libraries.codes
    owners = codes[history.blocks()]
    order = np.argsort(owners, kind="stable")
    starts = np.flatnonzero(np.diff(owners[order], prepend=-1))
    sums = np.concatenate([[0], history.changes()[order].cumsum(dtype=np.float64)])
    peaks = np.maximum.reduceat(sums[1:], starts) - sums[starts]
    ranked = owners[order][starts][np.argsort(-peaks, kind="stable")]

    ranks = np.zeros(len(names), np.int32)
    ranks[ranked] = np.arange(len(ranked)).clip(max=MOST_LIBRARIES - 1)
    kept = [names[code] for code in ranked[:MOST_LIBRARIES]]
    if len(ranked) > MOST_LIBRARIES:
        kept[-1] = f"{len(ranked) - MOST_LIBRARIES + 1:,} other libraries"
    return Labels(ranks[codes], kept)


def _timeline(
    history: History, libraries: Labels[str], live: Integers, reserved: Reserved | None, most_points: int
) -> Timeline:
    # A step is the start, an event, or a change in reserved bytes.
    events = np.arange(len(live))
    times = np.concatenate([[0.0], history.times])
    totals = np.zeros(len(live), np.int64)
    if reserved is not None:
        insert_at = reserved.positions + 1
        changes_before = np.searchsorted(insert_at, events, side="right")
        totals = np.insert(np.concatenate([[0], reserved.totals])[changes_before], insert_at, reserved.totals)
        events = np.insert(events, insert_at, reserved.positions)
        times = np.insert(times, insert_at, reserved.times)

    is_thinned = len(events) > most_points
    steps = _telling_steps(times, live[events], totals, most_points) if is_thinned else np.arange(len(events))
    events = events[steps]
    changes, owners = history.changes(), libraries.codes[history.blocks()]
    by_library = {
        name: np.concatenate([[0], np.where(owners == code, changes, 0).cumsum()])[events]
        for code, name in enumerate(libraries.values)
    }
    shown_totals = None if reserved is None else totals[steps]
    return Timeline(events, times[steps], by_library, shown_totals, int(live[events].argmax()), is_thinned)


def _telling_steps(times: Seconds, live: Integers, reserved: Integers, most: int) -> NDArray[np.intp]:
    """Keeps every extreme that could be seen, whether the chart runs over time or over events."""
    stretches = max(most // (2 * _STEPS_PER_STRETCH), 1)
    by_event = np.linspace(0, len(times), stretches + 1).astype(np.intp)
    by_time = np.searchsorted(times, np.linspace(0, times[-1], stretches + 1))
    edges = np.union1d(by_event, by_time).tolist()
    steps: list[int] = []
    for start, end in pairwise(edges):
        extremes = live[start:end].argmin(), live[start:end].argmax(), reserved[start:end].argmax()
        steps += [start, end - 1, *(start + int(extreme) for extreme in extremes)]
    return np.unique(steps)


def _holdings(history: History, libraries: Labels[str], events_done: int) -> Holdings:
    events = history.events[:events_done]
    is_live = np.zeros(len(history.sizes), np.bool_)
    is_live[events[events >= 0]] = True
    is_live[~events[events < 0]] = False
    sizes = history.sizes[is_live]

    by_library = [
        Holding(libraries.values[code], "", blocks, nbytes)
        for code, blocks, nbytes in zip(*_totals(libraries.codes[is_live], sizes), strict=True)
    ]
    names, lines = history.libraries, history.lines
    width = len(lines.values)
    keys, blocks, nbytes = _totals(
        names.codes[is_live].astype(np.int64) * width + lines.codes[is_live], sizes
    )
    by_line = [
        Holding(names.values[key // width], lines.values[key % width], blocks[rank], nbytes[rank])
        for rank, key in enumerate(keys[:MOST_LINES])
    ]
    other = Holding("", "", sum(blocks[MOST_LINES:]), sum(nbytes[MOST_LINES:]))
    return Holdings(by_library, by_line, len(keys) - len(by_line), other)


def _totals(keys: Integers | NDArray[np.int32], sizes: Integers) -> tuple[list[int], list[int], list[int]]:
    """Each distinct key, its blocks and its bytes, with the most bytes first."""
    distinct, groups, blocks = np.unique(keys, return_inverse=True, return_counts=True)
    nbytes = np.zeros(len(distinct), np.int64)
    np.add.at(nbytes, groups, sizes)
    order = np.argsort(-nbytes, kind="stable")
    return distinct[order].tolist(), blocks[order].tolist(), nbytes[order].tolist()


def _sum(holdings: list[Holding]) -> Holding:
    return Holding("", "", sum(each.blocks for each in holdings), sum(each.nbytes for each in holdings))


def _spread(history: History, libraries: Labels[str]) -> Spread:
    if not len(history.sizes):
        return Spread([], {})
    bounds = 1 << np.arange(63)
    bins = np.searchsorted(bounds, history.sizes)
    shown = slice(bins.min(), bins.max() + 1)
    by_library = {
        name: np.bincount(bins[libraries.codes == code], minlength=len(bounds))[shown]
        for code, name in enumerate(libraries.values)
    }
    return Spread(bounds[shown].tolist(), by_library)
