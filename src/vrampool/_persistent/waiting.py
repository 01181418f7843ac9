"""Waiting for other threads' turns, with a word where it would otherwise hang in silence."""

import threading
import time
import warnings
from collections.abc import Callable

from vrampool._base.errors import Error

_SECONDS_BETWEEN_LOOKS = 1
_PATIENCE = 30
_waits_for: dict[int, set[int]] = {}


def wait_for_threads(closed: threading.Condition, blockers: Callable[[], set[int]], what: str) -> None:
    """Returns when `blockers` gives no thread. The caller holds `closed`, and others notify it."""
    me, warn_at = threading.get_ident(), time.monotonic() + _PATIENCE
    was_notified = True
    try:
        while threads := blockers():
            _waits_for[me] = threads
            # A thread that has just been notified is still listed, so a cycle counts only if it lasts.
            if not was_notified and _leads_back(me):
                raise Error(
                    f"opening {what} would wait for ever: its holder waits for a variable that this "
                    "thread has open. Open variables in the same order in every thread"
                )
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                names = ", ".join(thread.name for thread in threading.enumerate() if thread.ident in threads)
                warnings.warn(f"still waiting for {what}, which {names} has open", RuntimeWarning, 4)
            was_notified = closed.wait(_SECONDS_BETWEEN_LOOKS)
    finally:
        _waits_for.pop(me, None)


def _leads_back(start: int) -> bool:
    reached: set[int] = set()
    frontier = {start}
    while frontier:
        frontier = {blocker for thread in frontier for blocker in _waits_for.get(thread, ())} - reached
        reached |= frontier
    return start in reached
