"""A pool's state after each step: the start, an event, a change in reserved bytes, or a failed request."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from vrampool._trace.model import History, Integers, Labels, Reserved, Seconds


class Timeline:
    """By step. A long history keeps only some of its steps, but each is a state that it really had."""

    def __init__(
        self,
        history: History,
        libraries: Labels[str],
        regions: Labels[str],
        simulated: Reserved | None,
        most_steps: int,
    ) -> None:
        events, times, recorded, failures = _all_steps(history)
        changes, asleep_changes, blocks = history.changes(), history.asleep_changes(), history.blocks()
        live = _sums(changes)[events]
        replayed = (
            None if simulated is None else _totals(simulated)[np.searchsorted(simulated.positions, events)]
        )
        asleep = _sums(asleep_changes)[events] if history.sleeps.any() else None
        library_bands = _bands(libraries, blocks)
        region_bands = _bands(regions, blocks) if any(regions.values) else []

        steps = np.arange(len(events))
        self.is_thinned = len(steps) > most_steps
        if self.is_thinned:
            totals = [live, -live, *(line for line in (recorded, replayed, asleep) if line is not None)]
            # Any band may be shown alone. Each line is as long as the trace, so they come one at a time.
            parts = [
                (band, amounts)
                for band in library_bands + region_bands
                for amounts in (changes, asleep_changes)
                if not band.all() and amounts[band].any()
            ]
            lines = chain(totals, (_sums(amounts * band)[events] for band, amounts in parts))
            stretches = max(most_steps // (2 * (2 + len(totals) + len(parts))), 1)
            steps = np.union1d(_telling_steps(times, lines, stretches), failures)

        def by_band(bands: list[NDArray[np.bool_]], amounts: Integers) -> list[Integers]:
            return [_sums(amounts * band)[events[steps]] for band in bands]

        self.events, self.times = events[steps], times[steps]  # the first is how many have happened
        # Live and sleeping bytes, in the order of the bands.
        self.by_library = by_band(library_bands, changes)
        self.by_region = by_band(region_bands, changes)
        self.asleep_by_library = by_band(library_bands, asleep_changes)
        self.asleep_by_region = by_band(region_bands, asleep_changes)
        self.asleep = None if asleep is None else asleep[steps]
        # Reserved bytes, as the trace has them and as a replay does.
        self.recorded = None if recorded is None else recorded[steps]
        self.simulated = None if replayed is None else replayed[steps]
        # The steps of the first peak, and of each of the history's failures.
        self.peak = int(live[steps].argmax())
        self.failures: list[int] = np.searchsorted(steps, failures).tolist()


def _bands(groups: Labels[str], blocks: Integers) -> list[NDArray[np.bool_]]:
    """For each band, which events are its own."""
    owners = groups.codes[blocks]
    return [owners == code for code in range(len(groups.values))]


def _sums(changes: Integers) -> Integers:
    """By how many events have happened."""
    return np.concatenate([[0], changes.cumsum()])


def _totals(reserved: Reserved) -> Integers:
    """By how many changes have happened."""
    return np.concatenate([[0], reserved.totals])


def _all_steps(history: History) -> tuple[Integers, Seconds, Integers | None, Integers]:
    """Each step's events, time and reserved bytes; and which steps are failures."""
    reserved = history.reserved
    events = np.arange(len(history.events) + 1)
    at = reserved.positions + 1
    totals = np.insert(_totals(reserved)[np.searchsorted(at, events, side="right")], at, reserved.totals)
    events = np.insert(events, at, reserved.positions)
    times = np.insert(np.concatenate([[0.0], history.times]), at, reserved.times)

    at = np.array([each.position + each.reserved_changes + 1 for each in history.failures], np.int64)
    return (
        np.insert(events, at, events[at - 1]),
        np.insert(times, at, [each.time for each in history.failures]),
        np.insert(totals, at, totals[at - 1]) if len(reserved.totals) else None,
        at + np.arange(len(at)),
    )


def _telling_steps(times: Seconds, lines: Iterable[Integers], stretches: int) -> NDArray[np.intp]:
    """Each stretch's ends, and each line's highest step in it, whether stretches are of time or of events."""
    by_event = np.linspace(0, len(times), stretches + 1).astype(np.intp)
    by_time = np.searchsorted(times, np.linspace(0, times[-1], stretches + 1))
    bounds = np.union1d(by_event, by_time)
    starts = bounds[:-1]
    steps = [starts, bounds[1:] - 1]
    for line in lines:
        highs = np.flatnonzero(line == np.maximum.reduceat(line, starts).repeat(np.diff(bounds)))
        steps.append(highs[np.searchsorted(highs, starts)])
    return np.unique(np.concatenate(steps))
