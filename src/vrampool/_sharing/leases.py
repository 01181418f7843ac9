"""Borrowed memory goes back once it is dropped, and the work that may use it has finished."""

import contextlib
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
from vrampool._sharing.drop_waits import Kept, Patience
from vrampool._sharing.exiting import at_any_exit

_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.05


@dataclass(eq=False)
class _Lease:
    holder: object  # dropping it gives the memory back
    device: int
    current_stream: Callable[[], int]
    graphs: _core.Graphs | None = None  # those that were being captured when it was dropped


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
_kept: defaultdict[Hashable, Kept] = defaultdict(Kept)
_dropped: deque[_Lease] = deque()
_busy: queue.SimpleQueue[_Busy] = queue.SimpleQueue()


def _drop(lease: _Lease, size: int, kept: Kept) -> None:
    """Waits where PyTorch does: programs count on it to tell the sender that it may write again."""
    if _core.is_forked():
        return
    patience = kept.remove(size, lease.device)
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
                    _give_back_after_work(lease, patience=None)
                    is_seen_to = True
        finally:
            if not is_seen_to:
                _dropped.append(lease)


def _give_back_after_work(lease: _Lease, patience: Patience | None) -> None:
    busy = _Busy(lease, _core.Mark(lease.device, None))
    if patience:
        patience.wait_for(busy.mark)
    if not _give_back_if_finished(busy):
        _busy.put(busy)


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
