"""Under pressure, closed variables leave the card."""

import time
from collections.abc import Iterable

from vrampool._persistent.turns import Variable

# For work on the variables, which may never finish.
_PATIENCE = 3


def spill_one(variables: Iterable[Variable], device: int | None) -> bool:
    """The least recently used that can go. False if none can."""
    deadline = time.monotonic() + _PATIENCE
    for variable in sorted(variables, key=lambda variable: variable._last_use):
        # Its holder may be the very thread that is short.
        if not variable._lock.acquire(blocking=False):
            continue
        try:
            value, is_open = variable._value, variable._open or variable._opener
            if value and not is_open and device in (None, value.device) and value.spill(deadline):
                return True
        finally:
            variable._lock.release()
    return False
