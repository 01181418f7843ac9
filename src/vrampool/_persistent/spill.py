"""Under pressure, closed variables leave the card."""

import contextlib
from collections.abc import Iterable

from vrampool._persistent.turns import Variable

# For the GPU's queued work, which may never finish.
_PATIENCE = 3


def spill_one(variables: Iterable[Variable], device: int, least: int) -> bool:
    """The least recently used that can go. False if none can, or all of them would free too little."""
    closed = [
        (variable._last_use, value, nbytes)
        for variable in variables
        if (value := variable._value)
        and value.device == device
        and not (variable._open or variable._opener)
        and (nbytes := value.spillable_bytes())
    ]
    if closed and sum(nbytes for *_, nbytes in closed) >= least:
        with contextlib.suppress(MemoryError):
            return min(closed, key=lambda entry: entry[0])[1].spill(_PATIENCE)
    return False
