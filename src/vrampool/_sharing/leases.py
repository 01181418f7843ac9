"""Borrowed memory goes back once it is dropped, and the work that may use it has finished."""

import contextlib
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._sharing.exiting import at_any_exit


@dataclass(eq=False)
class _Lease:
    holder: object  # dropping it gives the memory back
    device: int
    sender: Hashable
    current_stream: Callable[[], int]
    work: _core.LaterWork
    graphs: _core.Graphs | None = None  # those that were being captured when it was dropped
    last_work: list[_core.Mark] | None = None  # once those are gone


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
        lease = _Lease(holder, device, sender, current_stream, _core.LaterWork(device, ptr, size))
        _leases.add(lease)
        _kept[sender] += 1
        weakref.finalize(self, _drop, lease).atexit = False
        _start()
        _give_back_dropped()


_leases: weakref.WeakSet[_Lease] = weakref.WeakSet()
_kept: Counter[Hashable] = Counter()
_dropped: deque[_Lease] = deque()


def _drop(lease: _Lease) -> None:
    """Programs count on its wait to tell the sender that it may write again."""
    if _core.is_forked():
        return
    _kept[lease.sender] -= 1
    try:
        with contextlib.suppress(Error):
            lease.graphs = _core.Graphs()
            _core.synchronize(lease.device, lease.current_stream())
            for mark in lease.work.until_now():
                mark.wait_on_host()
            if not _kept[lease.sender]:  # PyTorch is sure to wait for the device only then
                del _kept[lease.sender]
                _core.Mark(lease.device, None).wait_on_host()
            if lease.graphs.are_gone():
                lease.holder = None
    finally:
        if lease.holder:
            _dropped.append(lease)
    _give_back_dropped()


def _give_back_dropped() -> None:
    """What a capture or a graph still needs stays for later."""
    for _ in range(0 if _core.is_forked() else len(_dropped)):
        try:
            lease = _dropped.popleft()
        except IndexError:  # another thread is at it too
            return
        try:
            with contextlib.suppress(Error):
                if lease.graphs is not None and lease.graphs.are_gone():
                    lease.last_work = lease.last_work or lease.work.until_now()
                    if all(mark.has_finished() for mark in lease.last_work):
                        lease.holder = None
        finally:
            if lease.holder:
                _dropped.append(lease)


def _finish_work() -> None:
    """Exiting ends the loans, and the sender may then reuse memory that a queued kernel is about to write."""
    for device in {lease.device for lease in _leases if lease.holder}:
        with contextlib.suppress(Error):
            _core.Mark(device, None).wait_on_host()


_starting = threading.Lock()


def _start() -> None:
    if _starting.acquire(blocking=False):  # and never released
        _core.add_provider(_core.Cost.cache, lambda device: _give_back_dropped())
        at_any_exit(_finish_work)
