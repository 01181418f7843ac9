"""Under pressure, closed variables leave the card."""

import functools
import time
from collections.abc import Iterable

from vrampool import _core
from vrampool._persistent.mirrored import Mirrored
from vrampool._persistent.turns import Variable

# For the GPU's queued work, which may never finish.
_PATIENCE = 3


def spill_one(variables: Iterable[Variable], device: int, least: int) -> bool:
    """The least recently used that can go. False if none can, or all of them would free too little."""
    closed = [(variable, value) for variable in variables if (value := _closed_value(variable, device))]
    if sum(value.spillable_bytes() for _, value in closed) < least:
        return False
    await_device = functools.partial(_await_device, device, time.monotonic() + _PATIENCE)
    for variable, value in sorted(closed, key=lambda pair: pair[0]._last_use):
        # Its holder may be waiting for the very thread that is short.
        if variable._lock.acquire(blocking=False):
            try:
                if _closed_value(variable, device) is value and value.spill(await_device):
                    return True
            finally:
                variable._lock.release()
    return False


def _closed_value(variable: Variable, device: int) -> Mirrored | None:
    value = variable._value
    return value if value and value.device == device and not (variable._open or variable._opener) else None


def _await_device(device: int, deadline: float) -> bool:
    end = _core.Mark(device, None)
    while not end.has_finished():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
