"""Checks on what users pass: sizes, counts, kinds and devices."""

import math
import numbers
import operator
import reprlib
from typing import Any, SupportsIndex

from vrampool import _core
from vrampool._base.errors import BadType, BadValue

Size = SupportsIndex | str

_LARGEST = 2**63 - 1
_CENTURY = 3e9  # seconds


class _ShortRepr(reprlib.Repr):
    def repr_int(self, number: int, level: int) -> str:
        # repr refuses integers of thousands of digits.
        return f"a number of {number.bit_length()} bits" if number.bit_length() > 100 else repr(number)


def describe(value: object) -> str:
    return _ShortRepr().repr(value)


def to_count(value: object, what: str, expected: str = "an integer") -> int:
    """A whole number that is not negative."""
    try:
        if isinstance(value, bool):
            raise TypeError
        count = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise BadType(
            f"{what} must be {expected}, not the {type(value).__name__} {describe(value)}"
        ) from None
    if count < 0:
        raise BadValue(f"{what} can't be negative, and is {describe(count)}")
    if count > _LARGEST:
        raise BadValue(f"{what} is {describe(count)}, which is larger than any address space")
    return count


def to_bytes(size: object, whole: int | None = None, what: str = "a size") -> int:
    """A percentage is of `whole`."""
    if isinstance(size, str):
        return _core.parse_size(size.encode("ascii", "replace").decode(), whole)
    return to_count(size, what, "an integer, or text such as '1.5GiB'")


def to_seconds(value: object, what: str, *, may_be_endless: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadType(f"{what} must be a number of seconds, not {describe(value)}")
    seconds: Any = value
    if not (0 <= seconds < math.inf or (may_be_endless and seconds == math.inf)):
        raise BadValue(f"{what} must be finite and not negative, not {describe(value)}")
    return float(min(seconds, _CENTURY))


def to_choice(value: object, what: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise BadValue(f"unknown {what} {describe(value)}: choose from {', '.join(map(repr, choices))}")
    return value


def to_kind(kind: object) -> _core.Kind:
    return _core.Kind[to_choice(kind, "kind", ("device", "pinned", "managed"))]


def to_device(device: object) -> int:
    if device is None:
        return _core.current_device()
    number, count = to_count(device, "a device"), _core.device_count()
    if number >= count:
        raise BadValue(f"there is no device {number}: the devices are 0 to {count - 1}")
    return number
