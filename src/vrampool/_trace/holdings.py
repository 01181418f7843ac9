"""Who holds what at one moment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vrampool._trace.model import History, Integers, Labels

# In one table. A program has far fewer lines that allocate, but a trace may name any number.
MOST_ROWS = 5_000


@dataclass(frozen=True)
class Holding:
    names: tuple[str, ...]
    blocks: int
    nbytes: int


@dataclass(frozen=True)
class Ranking:
    """The most bytes first."""

    rows: list[Holding]
    # Those past MOST_ROWS.
    unlisted: int
    rest: Holding


@dataclass(frozen=True)
class Holdings:
    total: Holding
    by_library: Ranking
    by_region: Ranking
    # Named by library and line.
    by_line: Ranking


def live_after(history: History, events_done: int) -> Holdings:
    return _holdings(history, _sum_by_block(history, np.sign(history.changes()), events_done) > 0)


def never_freed(history: History) -> Holdings:
    """Sleeping blocks too."""
    signs = np.sign(history.changes() + history.asleep_changes())
    return _holdings(history, _sum_by_block(history, signs, len(signs)) > 0)


def _sum_by_block(history: History, signs: Integers, events_done: int) -> NDArray[np.intp]:
    return np.bincount(history.blocks()[:events_done], signs[:events_done], len(history.sizes))


def _holdings(history: History, is_held: NDArray[np.bool_]) -> Holdings:
    sizes = history.sizes[is_held]

    def ranking(*columns: Labels[str]) -> Ranking:
        keys = np.zeros(len(sizes), np.int64)
        for column in columns:
            keys = keys * len(column.values) + column.codes[is_held]
        _, firsts, groups, blocks = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        nbytes = np.zeros(len(firsts), np.int64)
        np.add.at(nbytes, groups, sizes)
        listed, rest = np.split(np.argsort(-nbytes, kind="stable"), [MOST_ROWS])
        examples = np.flatnonzero(is_held)[firsts]
        rows = [
            Holding(
                tuple(column[examples[group]] for column in columns), int(blocks[group]), int(nbytes[group])
            )
            for group in listed
        ]
        return Ranking(rows, len(rest), Holding((), int(blocks[rest].sum()), int(nbytes[rest].sum())))

    return Holdings(
        Holding((), len(sizes), int(sizes.sum())),
        ranking(history.libraries),
        ranking(history.regions),
        ranking(history.libraries, history.lines),
    )
