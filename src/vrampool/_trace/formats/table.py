"""Reads a CSV trace, ours or RMM's. Only a batch with something unusual in it is taken row by row."""

import csv
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vrampool._trace.formats import fields
from vrampool._trace.formats.fields import BadField, Spellings
from vrampool._trace.formats.header import DEFAULTS, Header, find_header, split_line
from vrampool._trace.formats.source import MAX_ROW_CHARACTERS, Lines, Source
from vrampool._trace.model import Format, Labels, Seconds, Trace
from vrampool._trace.pairing import BadRow, Rows, ShortSize, make_trace

UNNAMED_LIBRARY = "trace"

_MOST_LINES_IN_A_ROW = 100
_UNCLOSED = "a quote is not closed on this row"
_DAY = 24 * 3600
_ROW_END = "\x1e"
# What ends a trace that is copied from Markdown. The opening one passes for a title.
_FENCE = "```"


class _Incomplete(BadRow):
    """A fault that cutting a sound row short can cause."""


class _Table:
    """The parsed rows, by column."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._numbers, self._pointers, self._sizes = array("q"), array("Q"), array("Q")
        self._times = array("d")
        self._actions = bytearray()
        # A row whose quoted field goes on in the next line.
        self.open_row: tuple[int, str] | None = None
        # The unterminated row's last column, if a cut in it could explain a fault.
        self._doubtful_column: str | None = None
        self._known_actions = fields.Actions(header.actions)
        self._codes = {name: array("i") for name in DEFAULTS}
        self._spellings: dict[str, Spellings[Any]] = {
            "stream": Spellings(fields.parse_stream),
            "library": Spellings(lambda text: text or UNNAMED_LIBRARY),
            "device": Spellings(fields.parse_device),
            "kind": Spellings(fields.parse_kind),
            "line": Spellings(str),
            "region": Spellings(str),
        }

    def add_lines(self, first_row: int, lines: list[str]) -> None:
        if not self.open_row and (columns := self._split_regular_lines(lines)):
            with suppress(BadField):
                return self._add_columns(range(first_row, first_row + len(lines)), columns)
        records = dict(self._split_rows(first_row, lines))
        if not records:
            return
        with suppress(BadField):
            return self._add_columns(
                list(records), list(zip(*map(self._padded, records.values()), strict=True))
            )
        for row, texts in records.items():
            self._add_row(row, texts)

    def _padded(self, texts: list[str]) -> list[str]:
        return texts + [""] * (self._header.width - len(texts))

    def _add_row(self, row: int, texts: list[str]) -> None:
        try:
            self._add_columns([row], [[text] for text in self._padded(texts)])
        except BadField as error:
            is_last = error.column == self._header.name_at(len(texts) - 1)
            # "allocate failure" needs neither field to be readable.
            may_be_a_failure = self._doubtful_column == "action" and error.column in ("pointer", "size")
            raise (_Incomplete if is_last or may_be_a_failure else BadRow)(row, str(error)) from None

    def add_unterminated_line(self, row: int, line: str) -> list[str]:
        """Editors save whole rows with no line end, but a crash can leave half a field that still parses."""
        for first_row, texts in self._split_rows(row, [line]):
            name = self._header.name_at(len(texts) - 1)
            looks_cut = name is not None and self._looks_cut(name, texts[-1])
            if looks_cut or self._could_go_on(name, texts[-1]):
                self._doubtful_column = name
            self._add_row(first_row, texts)
            # A free's size is checked against its block's.
            if name and looks_cut and not (name == "size" and self._actions[-1] in fields.NEED_NO_SIZE):
                return [f"row {row} has no line end, so its {name.title()} may be cut short"]
        return []

    def _could_go_on(self, name: str | None, text: str) -> bool:
        """For a field that is whole as it stands, such as Device 1 in a trace that also has Device 12."""
        if name == "action":
            return text.strip().lower() == "allocate"
        return name in ("device", "kind") and (not text.strip() or self._spellings[name].starts_another(text))

    def _looks_cut(self, name: str, text: str) -> bool:
        if name == "pointer":
            longest = int(np.max(self._pointers, initial=0))
            return len(text.strip().lower().removeprefix("0x")) < len(f"{longest:x}")
        if name not in self._spellings:
            return name == "size"
        # A stream of "0" is whole, though every other handle starts with it.
        if text == "0":
            return False
        spellings = self._spellings[name]
        if name == "line" and text.strip() and not text.rstrip().endswith(")"):
            earlier = [line for line in spellings.parsed() if line]
            if earlier and all(line.endswith(")") for line in earlier):
                return True
        return text not in spellings and spellings.starts_another(text)

    def a_cut_explains(self, fault: BadRow) -> bool:
        """For a fault in the unterminated row."""
        if isinstance(fault, ShortSize) and self._doubtful_column == "size":
            return True
        # These three decide which block a row is about.
        may_be_another_block = self._doubtful_column in ("pointer", "device", "kind")
        return isinstance(fault, _Incomplete) or (may_be_another_block and fault.row in self._numbers[-1:])

    def _split_regular_lines(self, lines: list[str]) -> Sequence[Sequence[str]]:
        """The columns, if every line has just the header's fields; otherwise nothing."""
        delimiter, width = self._header.delimiter, self._header.width
        # The batch is split as one long row, with a field of its own to mark the end of each line.
        text = f"{delimiter}{_ROW_END}{delimiter}".join([*lines, ""])
        try:
            texts = split_line(text, delimiter) if '"' in text else text.split(delimiter)
        except csv.Error:
            return []
        ends = texts[width :: width + 1]
        if not len(lines) == len(ends) == ends.count(_ROW_END) == text.count(_ROW_END):
            return []
        return [texts[column : -1 : width + 1] for column in range(width)] if lines else []

    def _split_rows(self, first_row: int, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
        delimiter, width, least = self._header.delimiter, self._header.width, self._header.least_width
        for number, line in enumerate(lines, first_row):
            if not line:
                continue
            row = number
            if self.open_row:
                (row, start), self.open_row = self.open_row, None
                # A stray quote must not swallow the rows below it.
                are_rows = min(start.count(delimiter), line.count(delimiter)) >= least - 1
                if are_rows or len(start + line) > MAX_ROW_CHARACTERS or row + _MOST_LINES_IN_A_ROW <= number:
                    raise BadRow(row, _UNCLOSED)
                line = f"{start} {line}"
            texts = split_line(line, delimiter)
            if texts[-1].endswith("\n"):
                self.open_row = row, line
                continue
            if "".join(texts).strip() in ("", _FENCE):
                continue
            if len(texts) < least or "".join(texts[width:]).strip():
                fault = _Incomplete if len(texts) < least else BadRow
                raise fault(row, f"the header has {width} fields, but this row has {len(texts)}")
            yield row, texts[:width]

    def _add_columns(self, rows: Sequence[int], columns: Sequence[Sequence[str]]) -> None:
        """Adds all of the rows or none."""
        texts = {name: columns[index] for name, index in self._header.at.items()}
        actions = bytes(map(self._known_actions.__getitem__, texts["action"]))
        pointers = fields.parse_pointers(texts["pointer"], actions)
        sizes = fields.parse_sizes(texts["size"], actions)
        codes = {
            name: array("i", list(map(spellings.__getitem__, texts[name])))
            if name in texts
            else array("i", [spellings[DEFAULTS[name]]]) * len(rows)
            for name, spellings in self._spellings.items()
        }
        times = fields.parse_times(texts["time"]) if "time" in texts else np.zeros(len(rows))
        self._numbers.extend(rows)
        self._actions += actions
        self._pointers += pointers
        self._sizes += sizes
        self._times.frombytes(times.tobytes())
        for name, column in codes.items():
            self._codes[name] += column

    def time_warnings(self) -> list[str]:
        """A column with no time at all is as good as absent."""
        unreadable = np.isnan(np.asarray(self._times))
        if unreadable.all() or not unreadable.any():
            return []
        return [f"row {self._numbers[unreadable.argmax()]}: its Time can't be read, so no times are used"]

    def rows(self) -> Rows:
        def labels(name: str) -> Labels[Any]:
            return Labels(np.asarray(self._codes[name]), self._spellings[name].parsed())

        def numbers(name: str) -> NDArray[np.int16]:
            column = labels(name)
            return np.array(column.values, np.int16)[column.codes]

        return Rows(
            numbers=np.asarray(self._numbers),
            actions=np.asarray(self._actions),
            pointers=np.asarray(self._pointers),
            sizes=np.asarray(self._sizes).view(np.int64),
            times=_elapsed(np.asarray(self._times)),
            kinds=numbers("kind"),
            devices=numbers("device"),
            streams=labels("stream"),
            libraries=labels("library"),
            lines=labels("line"),
            regions=labels("region"),
        )


def _elapsed(clock: Seconds) -> Seconds:
    """RMM writes the time of day, which starts again at midnight."""
    if not len(clock) or np.isnan(clock).any():
        return np.zeros(len(clock))
    days = -np.round(np.diff(clock, prepend=clock[0]).clip(-_DAY, 0) / _DAY).cumsum()
    elapsed: Seconds = clock - clock[0] + days * _DAY
    return elapsed.clip(0)


def read_table(source: Source) -> Trace:
    """Raises BadRow or TraceError."""
    lines = Lines(source)
    header, batches = find_header(source, lines.batches())
    table = _Table(header)
    warnings = []
    unterminated_row = None
    try:
        for first_row, batch in batches:
            if first_row == lines.unterminated_row:
                unterminated_row = table.open_row[0] if table.open_row else first_row
                warnings += table.add_unterminated_line(first_row, batch[0])
            else:
                table.add_lines(first_row, batch)
        if table.open_row and not source.gzip_ends_early:
            if lines.ends_in_a_character:
                unterminated_row = table.open_row[0]
            raise _Incomplete(table.open_row[0], _UNCLOSED)
        if source.gzip_ends_early:
            warnings.append(f"the gzip data is cut short; dropped what follows row {lines.whole_rows}")
        return make_trace(source.path, Format.CSV, table.rows(), warnings + table.time_warnings())
    except BadRow as bad:
        if bad.row != unterminated_row or not table.a_cut_explains(bad):
            raise
        rows = table.rows()
        whole_rows = rows.take(slice(np.searchsorted(rows.numbers, bad.row)))
        warning = f"dropped the last row, {bad.row}, which is cut short: {bad.cause}"
        return make_trace(source.path, Format.CSV, whole_rows, [warning])
