"""Receiving from a sender of version 0.1.0, whose pickles name this module. It speaks JSON."""

import json
import os
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, NamedTuple

from vrampool import _core
from vrampool._sharing import borrower
from vrampool._sharing.leases import Borrowed
from vrampool._sharing.tickets import CantOpen

_PAGE_SIZE = 4 << 20
_PAGES_IN_AN_ANSWER = 64
_LONGEST_MESSAGE = 4096


class Ticket(NamedTuple):
    lender: str  # its socket's address
    token: str
    address: int  # in the lender
    size: int


class _Connection:
    def __init__(self, address: str) -> None:
        self.socket = borrower.connect(address)
        self.socket.setblocking(True)
        weakref.finalize(self, self.socket.close).atexit = False
        self._asking = threading.Lock()

    def tell(self, **message: Any) -> None:
        self.socket.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)

    def ask(self, closing: ExitStack, **request: Any) -> tuple[dict[str, Any], list[int]]:
        with self._asking:
            self.tell(number=(number := next(_numbers)), **request)
            answer: dict[str, Any] = {}
            while answer.get("to") != number:  # others are to requests that Ctrl-C cut short
                data, pages, flags, _ = socket.recv_fds(self.socket, _LONGEST_MESSAGE, _PAGES_IN_AN_ANSWER)
                for page in pages:
                    closing.callback(os.close, page)
                if flags & socket.MSG_CTRUNC:
                    raise CantOpen("this process has too many files open to receive the pages")
                if not data:
                    raise CantOpen("its sender has exited")
                answer = json.loads(data)
        if "error" in answer:
            raise CantOpen(answer["error"])
        return answer, pages


class _Lease:
    mapping: object = None

    def __init__(self, connection: _Connection) -> None:
        self.connection, self.number = connection, next(_numbers)

    def __del__(self) -> None:
        self.mapping = None
        with suppress(OSError):  # the pages outlive their sender
            self.connection.tell(do="give back", lease=self.number)

    def map(self, layout: dict[str, Any], device: int) -> int:
        if "slab" in layout:
            self.mapping = slab = _core.ImportedSlab(device, bytes.fromhex(layout["slab"]))
            return slab.start
        self.mapping = pages = _core.NamelessPages(device)
        for first in range(0, layout["pages"], _PAGES_IN_AN_ANSWER):
            with ExitStack() as closing:
                for page in self.connection.ask(closing, do="export", lease=self.number, first=first)[1]:
                    pages.add(page, _PAGE_SIZE)
        return pages.map()


_numbers = count()
_connections: weakref.WeakValueDictionary[str, _Connection] = weakref.WeakValueDictionary()
# So that tensors which share a storage in the sender share addresses here.
_borrowed: weakref.WeakValueDictionary[tuple[str, int, int, int], Borrowed] = weakref.WeakValueDictionary()


def borrow(ticket: Ticket, device: int, current_stream: Callable[[], int]) -> Borrowed:
    # Looked up before the claim: the sender can't reuse the address while this one lives.
    borrowed = _borrowed.get(key := (ticket.lender, ticket.address, ticket.size, device))
    try:
        if not (connection := _connections.get(ticket.lender)):
            connection = _connections.setdefault(ticket.lender, _Connection(ticket.lender))
        lease = _Lease(connection)
        with ExitStack() as closing:
            layout, _ = connection.ask(closing, do="claim", lease=lease.number, token=ticket.token)
        if borrowed is None:
            start = lease.map(layout, device) + layout["offset"]
            borrowed = Borrowed(start, ticket.size, device, lease, ticket.lender, current_stream)
            _borrowed[key] = borrowed
    except OSError as error:
        raise CantOpen(f"its sender has exited, or is in another network namespace ({error})") from None
    return borrowed


def _forget_in_child() -> None:
    """A child's copy of a socket would keep the loans going after this process has exited."""
    for connection in list(_connections.values()):
        connection.socket.close()
    _connections.clear()


os.register_at_fork(after_in_child=_forget_in_child)
