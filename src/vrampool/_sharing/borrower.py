"""The receiving side. It needs no `install()`, and uses no pool of its own."""

import atexit
import contextlib
import functools
import itertools
import multiprocessing.util
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._sharing import lender, wire


class _Connection:
    def __init__(self, address: str) -> None:
        self.socket = wire.new_socket()
        weakref.finalize(self, self.socket.close).atexit = False
        self.socket.connect(address)
        if not wire.is_same_user(self.socket):
            raise Error("the sender belongs to another user")
        self._asking = threading.Lock()
        self._numbers = itertools.count()

    def ask(self, **request: Any) -> tuple[dict[str, Any], list[int]]:
        with self._asking:
            wire.send(self.socket, request | {"number": (number := next(self._numbers))})
            answer, descriptors = wire.receive(self.socket)
            while answer["to"] != number:  # of a request that Ctrl-C cut short
                wire.close_all(descriptors)
                answer, descriptors = wire.receive(self.socket)
        if "error" in answer:
            raise Error(answer["error"])
        return answer, descriptors

    def give_back(self, lease: int) -> None:
        with contextlib.suppress(OSError):  # the pages outlive their lender
            wire.send(self.socket, {"do": "give back", "lease": lease})


@dataclass
class _Lease:
    device: int
    mapping: object
    end: Callable[[], None]
    current_stream: Callable[[], int]
    graphs: _core.Graphs | None = None  # those that were being captured when it was dropped


class Borrowed:
    """Device memory at `ptr`, valid while this object lives."""

    def __init__(self, ptr: int, lease: _Lease) -> None:
        self.ptr = ptr
        weakref.finalize(self, _drop, lease).atexit = False
        _wait_at_exit(lease.device)


_connections: weakref.WeakValueDictionary[str, _Connection] = weakref.WeakValueDictionary()
# So that tensors which share a storage in the sender share addresses here.
_borrowed: weakref.WeakValueDictionary[tuple[str, int, int, int], Borrowed] = weakref.WeakValueDictionary()
_dropped: deque[_Lease] = deque()
_lease_numbers = itertools.count()


def borrow(ticket: wire.Ticket, device: int, current_stream: Callable[[], int] = lambda: 0) -> Borrowed:
    """`current_stream` is asked when the memory is dropped, since it may be in an unannounced capture."""
    _give_back_dropped()
    try:
        if offer := lender.claim_own(ticket):
            offer.written.wait_on_host()
            return Borrowed(ticket.address, _Lease(device, offer, lambda: None, current_stream))
        return _borrow_from_other(ticket, device, current_stream)
    except OSError as error:
        raise Error(
            f"can't open shared GPU memory: its sender has exited, or is on another machine ({error})"
        ) from None
    except Error as error:
        raise type(error)(f"can't open shared GPU memory: {error}") from None


def _borrow_from_other(ticket: wire.Ticket, device: int, current_stream: Callable[[], int]) -> Borrowed:
    connection = _connections.get(ticket.lender) or _connections.setdefault(
        ticket.lender, _Connection(ticket.lender)
    )
    number, key = next(_lease_numbers), (ticket.lender, ticket.address, ticket.size, device)
    # Looked up before the claim: the lender can't reuse the address while this one lives.
    borrowed = _borrowed.get(key)
    with contextlib.ExitStack() as unless_kept:
        unless_kept.callback(connection.give_back, number)
        layout, _ = connection.ask(do="claim", lease=number, token=ticket.token)
        if borrowed is None:
            mapping = _map(connection, number, layout, device)
            lease = _Lease(device, mapping, lambda: connection.give_back(number), current_stream)
            borrowed = _borrowed[key] = Borrowed(mapping.start + layout["offset"], lease)
            unless_kept.pop_all()
    return borrowed


def _map(
    connection: _Connection, lease: int, layout: dict[str, Any], device: int
) -> _core.BorrowedPages | _core.BorrowedSlab:
    if "slab" in layout:
        return _core.BorrowedSlab(device, bytes.fromhex(layout["slab"]))
    pages = _core.BorrowedPages(device, layout["pages"])
    for first in range(0, layout["pages"], wire.MOST_DESCRIPTORS):
        _, descriptors = connection.ask(do="export", lease=lease, first=first)
        try:
            for descriptor in descriptors:
                pages.add(descriptor)
        finally:
            wire.close_all(descriptors)
    return pages


def _drop(lease: _Lease) -> None:
    if _core.is_forked():
        return
    _dropped.append(lease)
    with contextlib.suppress(Error):
        _core.notice_capture(lease.current_stream())
        lease.graphs = _core.Graphs()
        _give_back_dropped()


def _give_back_dropped() -> None:
    """What a capture or a graph still needs stays for later."""
    for _ in range(0 if _core.is_forked() else len(_dropped)):
        try:
            lease = _dropped.popleft()
        except IndexError:  # another thread is at it too
            return
        is_idle = False
        try:
            with contextlib.suppress(Error):
                _core.notice_capture(lease.current_stream())
                if lease.graphs is not None and lease.graphs.are_gone():
                    _core.Mark(lease.device, None).wait_on_host()
                    is_idle = True
        finally:
            if not is_idle:
                _dropped.append(lease)
        if is_idle:
            lease.mapping = None
            lease.end()


@functools.cache
def _wait_at_exit(device: int) -> None:
    """Exiting ends the loans, and the lender may then reuse memory that a queued kernel is about to write."""

    def wait() -> None:
        with contextlib.suppress(Error):
            _core.Mark(device, None).wait_on_host()

    def wait_in_worker(_: object = None) -> None:
        multiprocessing.util.Finalize(None, wait, exitpriority=-100)

    atexit.register(wait)
    # Some workers leave through os._exit, and clear their finalisers after unpickling their arguments.
    wait_in_worker()
    multiprocessing.util.register_after_fork(_wait_at_exit, wait_in_worker)


def _forget_in_child() -> None:
    """A child's copy of a socket would keep the loans going after this process has exited."""
    for connection in list(_connections.values()):
        connection.socket.close()
    _connections.clear()


_core.add_provider(_core.Cost.cache, lambda device: _give_back_dropped())
os.register_at_fork(after_in_child=_forget_in_child)
