"""Sorts a history's blocks into the few bands that a chart has colours for."""

import numpy as np

from vrampool._trace.model import History, Integers, Labels

MOST_BANDS = 8


def peaks(history: History, groups: Labels[str], changes: Integers) -> dict[int, int]:
    """By each group's code, the highest sum of `changes` that it reaches. The highest comes first."""
    owners = groups.codes[history.blocks()]
    order = np.argsort(owners, kind="stable")
    starts = np.flatnonzero(np.diff(owners[order], prepend=-1))
    sums = np.concatenate([[0], changes[order].cumsum()])
    highest = np.maximum.reduceat(sums[1:], starts) - sums[starts]
    ranked = np.argsort(-highest, kind="stable")
    return dict(zip(owners[order][starts][ranked].tolist(), highest[ranked].tolist(), strict=True))


def largest(history: History, groups: Labels[str], plural: str) -> Labels[str]:
    """Those with the highest peaks first. Any past MOST_BANDS share a name."""
    ranked = list(peaks(history, groups, history.changes()))
    ranks = np.zeros(len(groups.values), np.int32)
    ranks[ranked] = np.arange(len(ranked)).clip(max=MOST_BANDS - 1)
    names = [groups.values[code] for code in ranked[:MOST_BANDS]]
    if len(ranked) > MOST_BANDS:
        names[-1] = f"{len(ranked) - MOST_BANDS + 1:,} other {plural}"
    return Labels(ranks[groups.codes], names)
