"""Serves a history from the real pool.

No work is queued, so every free counts as finished. A sleep is served as a free, and a wake as an allocation.
"""

from dataclasses import dataclass

import numpy as np

from vrampool import _core
from vrampool._base.errors import OutOfMemoryError
from vrampool._pool import pools
from vrampool._trace.address_limit import limit_in_the_way, out_of_addresses
from vrampool._trace.model import History, Progress, Reserved, TraceError

_EVENTS_PER_UPDATE = 1 << 14
# The pool rounds a small request up to a slab, and aligns it.
_ADDRESSES_TO_GROW = 256 << 20


class DoesNotFit(TraceError):
    """Names the request that failed."""


@dataclass(frozen=True)
class Replay:
    backend: str
    peak_reserved: int
    driver_calls: list[int]
    # In the first pass.
    reserved: Reserved
    # Why the figures are not those of an ordinary process, if they are not.
    caveat: str | None


def replay_history(history: History, passes: int, progress: Progress) -> Replay:
    """Uses this process's pool of the history's kind, on the current device."""
    pool = pools.pool(history.pool.kind)
    server = _Server(history, pool._native)
    caveat = _why_unlike_others(history, pool._native)
    pool.reset_peaks()
    driver_calls, reserved = [], []
    for number in range(passes):
        # Not from stats(), whose fence would tidy the pool between passes.
        before = pool._native.driver_calls
        reserved.append(server.serve_pass(number, passes, progress))
        driver_calls.append(pool._native.driver_calls - before)
    return Replay(_core.backend(), pool.stats().peak_reserved, driver_calls, reserved[0], caveat)


def _why_unlike_others(history: History, pool: _core.Pool) -> str | None:
    limit = limit_in_the_way()
    if (
        limit
        and history.pool.kind == "device"
        and pool.maps_pages
        and not _core.plan_pages(pool.device).addresses
    ):
        return f"{limit}, which is too few to map pages; the replay used slabs, which reserve more"
    return None


class _Server:
    def __init__(self, history: History, pool: _core.Pool) -> None:
        self._history, self._pool = history, pool
        self._streams = {code: self._make_stream(code) for code in history.streams.used_codes()}
        self._owners = {code: self._register_owner(code) for code in history.libraries.used_codes()}

    def _make_stream(self, code: int) -> int | None:
        traced = self._history.streams.values[code]
        return _core.create_stream(self._pool.device) if traced else traced

    def _register_owner(self, code: int) -> int:
        libraries = self._history.libraries
        try:
            return _core.owner(libraries.values[code])
        except ValueError as error:
            row = int(self._history.rows[np.argmax(libraries.codes == code)])
            raise self._history.error_at(row, f"its Library can't be counted: {error}") from None

    def _refusal(self, event: int, which_pass: str, error: Exception) -> TraceError:
        history = self._history
        size, row = int(history.sizes[history.events[event]]), history.row_of_request(event)
        what = "wake of" if history.sleeps[event] else "request for"
        request = f"the {what} {size:,} bytes does not fit{which_pass}"
        # No DoesNotFit: more memory would not help, so the search for the smallest limit must stop.
        if limit := limit_in_the_way(2 * size + _ADDRESSES_TO_GROW):
            return history.error_at(row, f"{request}: {out_of_addresses(limit)}")
        return DoesNotFit(*history.error_at(row, f"{request}: {error}").args)

    def serve_pass(self, number: int, passes: int, progress: Progress) -> Reserved:
        history, pool, streams, owners = self._history, self._pool, self._streams, self._owners
        allocate, free = pool.allocate, _core.free
        # Indexing a memoryview gives a Python integer, several times as fast as indexing an array.
        events, sizes = history.events.data, history.sizes.data
        stream_codes, owner_codes = history.streams.codes.data, history.libraries.codes.data
        pointers: dict[int, int] = {}
        totals: dict[int, int] = {}
        reserved = 0
        try:
            for start in range(0, len(events), _EVENTS_PER_UPDATE):
                progress("Replaying", (number + start / len(events)) / passes)
                for event, block in enumerate(events[start : start + _EVENTS_PER_UPDATE], start):
                    if block < 0:
                        if ~block in pointers:  # or it is freed in its sleep
                            free(pointers.pop(~block))
                        continue
                    stream, owner = streams[stream_codes[block]], owners[owner_codes[block]]
                    try:
                        # Not as a lasting stream: the pool asks each of those at every fence, for good.
                        pointers[block] = allocate(sizes[block], stream, False, owner)
                    except (OutOfMemoryError, ValueError) as error:
                        which_pass = f" in pass {number + 1}" if passes > 1 else ""
                        raise self._refusal(event, which_pass, error) from None
                    if pool.reserved != reserved:
                        totals[event] = reserved = pool.reserved
        finally:
            for pointer in pointers.values():
                free(pointer)
        positions = np.array(list(totals), np.int64)
        return Reserved(positions, history.times[positions], np.array(list(totals.values()), np.int64))
