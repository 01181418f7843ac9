"""Borrowed memory goes back once it is dropped, and the work that may use it has finished."""

import bisect
import contextlib
import math
import queue
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._sharing.exiting import at_any_exit

_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.05
_MOMENT = 0.0002  # an idle device finishes a mark in less
_PATIENCE = 10.0  # seconds, after which work is taken for one that may never finish
# PyTorch packs tensors below each of these sizes into segments of the size beside it.
_PACKED_BELOW, _SEGMENTS = ((1 << 20) + 1, 10 << 20), (2 << 20, 20 << 20, 0)


@dataclass(eq=False)
class _Lease:
    holder: object  # dropping it gives the memory back
    device: int
    current_stream: Callable[[], int]
    graphs: _core.Graphs | None = None  # those that were being captured when it was dropped


class _Kept:
    """The bytes that this process keeps from one sender, in each of PyTorch's classes of size."""

    def __init__(self) -> None:
        self._bytes = [0] * len(_SEGMENTS)

    def __bool__(self) -> bool:
        return any(self._bytes)

    def add(self, size: int) -> None:
        size_class = bisect.bisect(_PACKED_BELOW, size)
        self._bytes[size_class] += size

    def remove(self, size: int) -> bool:
        """True if it fits into one segment with all the others of its class, and there are some."""
        size_class = bisect.bisect(_PACKED_BELOW, size)
        self._bytes[size_class] -= size
        return 0 < self._bytes[size_class] <= _SEGMENTS[size_class] - size


class Borrowed:
    """Device memory at `ptr`, valid while this object lives."""

    def __init__(
        self,
        ptr: int,
        size: int,
        device: int,
        holder: object,
        sender: Hashable,
        current_stream: Callable[[], int],
    ) -> None:
        self.ptr, self.device = ptr, device
        lease, kept = _Lease(holder, device, current_stream), _kept[sender, device]
        _leases.add(lease)
        kept.add(size)
        weakref.finalize(self, _drop, lease, size, kept).atexit = False
        _start()
        _give_back_dropped()


class _Busy(NamedTuple):
    lease: _Lease
    mark: _core.Mark


_leases: weakref.WeakSet[_Lease] = weakref.WeakSet()
_kept: defaultdict[Hashable, _Kept] = defaultdict(_Kept)
_dropped: deque[_Lease] = deque()
_busy: queue.SimpleQueue[_Busy] = queue.SimpleQueue()
_overdue: dict[int, _core.Mark] = {}  # by device
_patience: dict[int, float] = {}  # likewise, once it has been outlasted


def _drop(lease: _Lease, size: int, kept: _Kept) -> None:
    """Waits where PyTorch does: programs count on it to tell the sender that it may write again.

    That is for the current stream, and for the whole device with the last tensor of a segment. Only the sizes
    can hint at which tensors would have shared one, so the wait has an end while any is kept.
    """
    if _core.is_forked():
        return
    patience = 0 if kept.remove(size) else _patience.get(lease.device, _PATIENCE) if kept else math.inf
    is_seen_to = False
    try:
        with contextlib.suppress(Error):
            _core.notice_capture(stream := lease.current_stream())
            lease.graphs = _core.Graphs()
            _core.synchronize(lease.device, stream)
            if lease.graphs.are_gone():
                _give_back_after_work(lease, patience)
                is_seen_to = True
    finally:
        if not is_seen_to:
            _dropped.append(lease)
    _give_back_dropped()


def _give_back_dropped() -> None:
    """What a capture or a graph still needs stays for later."""
    for _ in range(0 if _core.is_forked() else len(_dropped)):
        try:
            lease = _dropped.popleft()
        except IndexError:  # another thread is at it too
            return
        is_seen_to = False
        try:
            with contextlib.suppress(Error):
                _core.notice_capture(lease.current_stream())
                if lease.graphs is not None and lease.graphs.are_gone():
                    _give_back_after_work(lease, patience=0)
                    is_seen_to = True
        finally:
            if not is_seen_to:
                _dropped.append(lease)


def _give_back_after_work(lease: _Lease, patience: float) -> None:
    began = time.monotonic()
    device, busy = lease.device, _Busy(lease, _core.Mark(lease.device, None))
    if patience == math.inf:
        busy.mark.wait_on_host()
    while not _give_back_if_finished(busy):
        waited = time.monotonic() - began
        if patience == 0 or (device in _overdue and not _overdue[device].has_finished()):
            return _busy.put(busy)
        if waited >= patience:
            # Work that waits for this very thread, as a posted receive may, would stall it at every step.
            _overdue[device], _patience[device] = busy.mark, max(patience / 10, 5 * _MOMENT)
            return _busy.put(busy)
        if waited > _MOMENT:
            time.sleep(min(waited / 8, _LONGEST_NAP))


def _give_back_if_finished(busy: _Busy) -> bool:
    if not busy.mark.has_finished():
        return False
    busy.lease.holder = None
    return True


def _watch_busy() -> None:
    """It polls, since a wait would spin, and a stream may never finish."""
    busy: list[_Busy] = []
    while True:
        if not busy:
            busy, nap = [_busy.get()], _SHORTEST_NAP
        time.sleep(nap)
        nap = min(2 * nap, _LONGEST_NAP)
        busy += [_busy.get() for _ in range(_busy.qsize())]
        with contextlib.suppress(Error):
            busy = [waiting for waiting in busy if not _give_back_if_finished(waiting)]


def _finish_work() -> None:
    """Exiting ends the loans, and the sender may then reuse memory that a queued kernel is about to write."""
    for device in {lease.device for lease in _leases if lease.holder}:
        with contextlib.suppress(Error):
            _core.Mark(device, None).wait_on_host()


_starting = threading.Lock()


def _start() -> None:
    if _starting.acquire(blocking=False):  # and never released
        threading.Thread(target=_watch_busy, name="vrampool borrower", daemon=True).start()
        _core.add_provider(_core.Cost.cache, lambda device: _give_back_dropped())
        at_any_exit(_finish_work)
