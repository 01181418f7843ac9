"""The fields of a CSV trace, as people really spell them.

Traces run to millions of rows, so each column of a batch is first tried in one step.
"""

import math
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Generic, TypeVar

import numpy as np

from vrampool._trace.model import KINDS, Seconds
from vrampool._trace.pairing import (
    ALLOCATE,
    BLANK,
    FAILURE,
    FREE,
    MAX_DEVICES,
    MAX_REQUEST_BYTES,
    PAGED_IN,
    PAGED_OUT,
    PAGING_TIME,
    RESERVED,
    SLEEP,
    WAKE,
)

ACTIONS = {
    "allocate": ALLOCATE,
    "free": FREE,
    "allocate failure": FAILURE,
    "reserved": RESERVED,
    "sleep": SLEEP,
    "wake": WAKE,
    "paged in": PAGED_IN,
    "paged out": PAGED_OUT,
    "paging microseconds": PAGING_TIME,
}
# Some allocators don't know the size at a free, and the block's own row has it.
NEED_NO_SIZE = (FREE, SLEEP, WAKE)
_NULL_SPELLINGS = ("(nil)", "nil", "null", "nullptr", "0.0", "0,0")
# Spreadsheets and data frames write 1024 as 1024.0, 1,024 or 1 024. Only 1,000 and 1.000 read both ways.
_WHOLE_DECIMAL = re.compile(r"(\d{1,19})[.,]00?")
_GROUPED_DIGITS = re.compile(r"(?!\d+[.,]000$)[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3}){0,5}")
_DEVICE = re.compile(r"(?:cuda:)?(-1|\d{1,3})(?:[.,]00?)?", re.IGNORECASE)
# Early versions of RMM put a colon before the microseconds.
_CLOCK = re.compile(r"(?:(?:(\d{1,9}):)?(\d{1,9}):)?(\d{1,12})(?:[.,:](\d{1,20}))?")
# C++ streams and data frames write a short time so.
_SMALL_SECONDS = re.compile(r"\d(?:\.\d{1,20})?e-\d{1,3}", re.IGNORECASE)
_USUAL_CLOCK = np.frombuffer(b"00:00:00.000000\n", np.uint8)
_USUAL_CLOCK_SPANS = np.where(ord("0") == _USUAL_CLOCK, 9, 0)
_USUAL_CLOCK_MICROSECONDS = np.array(
    [36e9, 36e8, 0, 6e8, 6e7, 0, 1e7, 1e6, 0, 1e5, 1e4, 1e3, 100, 10, 1, 0], np.int64
)

_Value = TypeVar("_Value")


class BadField(Exception):
    """The cause alone: whoever catches it finds the row."""

    def __init__(self, column: str, text: str, fault: str) -> None:
        super().__init__(f"{column} {quote(text)} {fault}")
        self.column = column.lower()


def quote(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


class Spellings(dict[str, int], Generic[_Value]):
    """Gives each field of a column the index of its value, parsing each spelling once."""

    def __init__(self, parse: Callable[[str], _Value]) -> None:
        self._parse = parse
        self._codes: dict[_Value, int] = {}

    def __missing__(self, text: str) -> int:
        code = self[text] = self._codes.setdefault(self._parse(" ".join(text.split())), len(self._codes))
        return code

    def parsed(self) -> list[_Value]:
        return list(self._codes)

    def starts_another(self, text: str) -> bool:
        return any(known.startswith(text) and known != text for known in self)


class Actions(dict[str, int]):
    def __init__(self, known: Mapping[str, int]) -> None:
        self._known = known

    def __missing__(self, text: str) -> int:
        if (name := plain_name(text)) not in self._known:
            *others, last = self._known
            raise BadField("Action", text.strip(), f"is not {', '.join(others)} or {last}")
        self[text] = self._known[name]
        return self[text]


def plain_name(text: str) -> str:
    return " ".join(text.lower().split())


def parse_kind(text: str) -> int:
    if text and text.lower() not in KINDS:
        raise BadField("Kind", text, "is not device, pinned or managed")
    return KINDS.index(text.lower()) if text else BLANK


def parse_device(text: str) -> int:
    if not text:
        return BLANK
    if (match := _DEVICE.fullmatch(text)) and int(match[1]) < MAX_DEVICES:
        return int(match[1])
    raise BadField("Device", text, f"is not a number from 0 to {MAX_DEVICES - 1}")


def parse_stream(text: str) -> int | None:
    return None if text.lower() == "none" else _parse_handle(text or "0", "Stream")


def _parse_handle(text: str, column: str) -> int:
    """Handles are only compared, so reading decimal digits as hexadecimal does no harm."""
    try:
        if 0 <= (handle := int(text, 16)) < 1 << 64:
            return handle
    except ValueError:
        if text.strip().lower() in _NULL_SPELLINGS:
            return 0
    raise BadField(column, text, "is not a 64-bit address such as 0x7f0730000000")


def parse_pointers(texts: Sequence[str], actions: bytes) -> "array[int]":
    if max(actions) >= FAILURE:
        texts = ["0" if action >= FAILURE else text for text, action in zip(texts, actions, strict=True)]
    try:
        return array("Q", map(int, texts, repeat(16)))
    except (ValueError, OverflowError):
        return array("Q", map(_parse_handle, texts, repeat("Pointer")))


def _parse_size(text: str, action: int) -> int:
    if action == FAILURE:  # its size is often absurd, which is why it failed
        with suppress(BadField):
            return _parse_size(text, ALLOCATE)
        return 0
    if action in NEED_NO_SIZE and not text.strip():
        return 0
    unit = "microseconds" if action == PAGING_TIME else "bytes"
    try:
        size = int(text)
    except ValueError:
        if whole := _WHOLE_DECIMAL.fullmatch(text.strip()):
            size = int(whole[1])
        elif grouped := _GROUPED_DIGITS.fullmatch(text.strip()):
            size = int(grouped[0].replace(grouped[1], ""))
        else:
            raise BadField("Size", text, f"is not clearly a number of {unit}; write digits only") from None
    if not 0 <= size <= MAX_REQUEST_BYTES:
        raise BadField("Size", text, f"is not between 0 and {MAX_REQUEST_BYTES:,} {unit}")
    return size


def parse_sizes(texts: Sequence[str], actions: bytes) -> "array[int]":
    with suppress(ValueError, OverflowError):
        pairs = zip(texts, actions, strict=True)
        sizes = array("Q", [int(text) if text or action not in NEED_NO_SIZE else 0 for text, action in pairs])
        if np.max(sizes) <= MAX_REQUEST_BYTES:
            return sizes
    return array("Q", map(_parse_size, texts, actions))


def _parse_time(text: str) -> float:
    if not (match := _CLOCK.fullmatch(text.strip())):
        return float(text) if _SMALL_SECONDS.fullmatch(text.strip()) else math.nan
    hours, minutes, seconds, fraction = match.groups("0")
    return (int(hours) * 60 + int(minutes)) * 60 + float(f"{seconds}.{fraction}")


def parse_times(texts: Sequence[str]) -> Seconds:
    """NaN where a time can't be read. Times only label a chart, so they never make a trace unreadable."""
    characters = np.frombuffer("\n".join([*texts, ""]).encode(), np.uint8)
    if len(characters) == len(texts) * len(_USUAL_CLOCK):
        digits = characters.reshape(len(texts), -1) - _USUAL_CLOCK
        if (digits <= _USUAL_CLOCK_SPANS).all():
            seconds: Seconds = digits @ _USUAL_CLOCK_MICROSECONDS / 1e6
            return seconds
    return np.array([_parse_time(text) for text in texts], np.float64)
