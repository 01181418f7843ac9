"""Where each library stands, and the warnings for those that are outside the pool."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from vrampool._pool import limits


class Status(NamedTuple):
    """`state` is "pooled", "on import", "cooperating", "absent" or "left out"."""

    state: str
    reason: str


Status.__module__ = "vrampool"

# As install() left each library. The program may have changed its allocator since.
decided: dict[str, Status] = {}
is_hooked: dict[str, Callable[[], bool]] = {}
_DEPARTED = Status("left out", "the program gave it another allocator after install()")
# For each library that has been warned of, whether the warning named the limit.
_warned: dict[str, bool] = {}


def is_undecided(library: str) -> bool:
    return library not in decided or decided[library].state in ("on import", "absent")


def current(library: str) -> Status:
    status = decided[library]
    try:
        return _DEPARTED if status.state == "pooled" and not is_hooked[library]() else status
    except Exception:  # looking must not break the program
        return status


def warn_if_left_out(library: str) -> None:
    """Once, and once more if a limit comes later. Leaving by choice matters only under a limit."""
    # The core warns of a watch that can't start.
    if library not in decided or _warned.get(library) or library == "driver":
        return
    is_limited = limits.is_any_set()
    status = current(library) if is_limited else decided[library]
    if status.state == "left out" and (is_limited or library not in _warned):
        _warned[library] = is_limited
        missed = ". The pool's limit does not cover it" if is_limited else ""
        warn(f"vrampool left {library} on its own allocator: {status.reason}{missed}")


def watching(library: str, choose_allocator: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that can take the library off the pool, and so out from under the limit."""

    @functools.wraps(choose_allocator)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = choose_allocator(*arguments, **keywords)
        warn_if_left_out(library)
        return result

    return watched


def warn_of_all_left_out() -> None:
    for library in list(decided):
        warn_if_left_out(library)


def warn(text: str) -> None:
    """At the user's line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "vrampool":
        level, frame = level + 1, frame.f_back
        while frame.f_back and "importlib._bootstrap" in frame.f_code.co_filename:  # warn() skips these too
            frame = frame.f_back
    warnings.warn(text, RuntimeWarning, stacklevel=level)


limits.listeners.append(warn_of_all_left_out)
