"""Finds a CSV trace's header, which tells its delimiter, its columns and its words for actions."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from vrampool._trace.formats.fields import ACTIONS, plain_name
from vrampool._trace.formats.lookalikes import name_lookalike
from vrampool._trace.formats.source import Source
from vrampool._trace.model import TraceError
from vrampool._trace.pairing import ALLOCATE, FREE, BadRow

MAX_HEADER_ROW = 100
# What every row has where the column is absent.
DEFAULTS = {"stream": "0", "library": "", "device": "0", "kind": "device", "line": "", "region": ""}

_REQUIRED_COLUMNS = ("action", "pointer", "size")
_COLUMNS = (*_REQUIRED_COLUMNS, "time", *DEFAULTS)
# RMM's first format, from rmm.csv_log(). Its Realloc names no earlier block, so that is refused.
_EARLY_RMM_COLUMNS = {
    "event type": "action",
    "address": "pointer",
    "size (bytes)": "size",
    "start": "time",
    "device id": "device",
    "location": "line",
}
_EARLY_RMM_ACTIONS = {"alloc": ALLOCATE, "free": FREE}

_Batch = tuple[int, list[str]]


@dataclass(frozen=True)
class Header:
    delimiter: str
    width: int
    at: dict[str, int]
    actions: Mapping[str, int]

    @property
    def least_width(self) -> int:
        """Line and Region are often blank, and an editor that trims lines takes the tabs before them."""
        width = self.width
        while self.name_at(width - 1) in ("line", "region"):
            width -= 1
        return width

    def name_at(self, index: int) -> str | None:
        return next((name for name, at in self.at.items() if at == index), None)


def split_line(line: str, delimiter: str) -> list[str]:
    """An unclosed quote shows as a line end in the last field."""
    return next(csv.reader([line + "\n"], delimiter=delimiter, skipinitialspace=True))


def find_header(source: Source, batches: Iterator[_Batch]) -> tuple[Header, Iterator[_Batch]]:
    """Passes over any title. Returns the header and the batches below it."""
    try:
        return _search(source, batches)
    except (BadRow, TraceError):
        if cause := name_lookalike(source.first_text):
            raise TraceError(source.path, None, cause) from None
        raise


def _in_our_words(names: list[str]) -> tuple[list[str], Mapping[str, int]]:
    """The columns, and the actions that go with them."""
    if "event type" in names and "action" not in names:
        return [_EARLY_RMM_COLUMNS.get(name, name) for name in names], _EARLY_RMM_ACTIONS
    return names, ACTIONS


def _search(source: Source, batches: Iterator[_Batch]) -> tuple[Header, Iterator[_Batch]]:
    top = []
    for first_row, lines in batches:
        top.append((first_row, lines))
        if first_row + len(lines) > MAX_HEADER_ROW:
            break
    found: tuple[int, str, list[str], Mapping[str, int]] | None = None
    near_miss = None
    for row, line in enumerate([line for _, lines in top for line in lines][:MAX_HEADER_ROW], 1):
        splits = {each: list(map(plain_name, split_line(line, each))) for each in ",;\t|"}
        # A title may list the columns too, so the header is the last such row above the data.
        if found and any(text in found[3] for text in splits[found[1]]):
            break
        for delimiter, texts in splits.items():
            names, actions = _in_our_words(texts)
            missing = [name.title() for name in _REQUIRED_COLUMNS if name not in names]
            if not missing:
                found = row, delimiter, names, actions
                break
            if len(missing) == 1:
                near_miss = near_miss or BadRow(row, f"the header has no {missing[0]} column")
    if not found:
        if source.gzip_ends_early and sum(len(lines) for _, lines in top) < MAX_HEADER_ROW:
            raise TraceError(source.path, None, "the gzip data is cut short, before any header")
        if not source.start:
            raise TraceError(source.path, None, "is empty")
        cause = (
            "is not a CSV trace or a PyTorch snapshot: "
            f"no header with Action, Pointer and Size in the first {MAX_HEADER_ROW} rows"
        )
        raise near_miss or TraceError(source.path, None, cause)
    start = found[0] + 1
    below = [(max(first_row, start), lines[max(start - first_row, 0) :]) for first_row, lines in top]
    return _make_header(*found), chain((batch for batch in below if batch[1]), batches)


def _make_header(row: int, delimiter: str, names: list[str], actions: Mapping[str, int]) -> Header:
    for name in _COLUMNS:
        if names.count(name) > 1:
            raise BadRow(row, f"the header has more than one {name.title()} column")
    width = max(index for index, name in enumerate(names) if name) + 1
    return Header(delimiter, width, {name: names.index(name) for name in _COLUMNS if name in names}, actions)
