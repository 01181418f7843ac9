"""The receiving side. It needs no `install()`, and uses no pool of its own."""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Callable

from vrampool import _core
from vrampool._base.errors import Error, OutOfMemoryError
from vrampool._sharing.leases import Borrowed
from vrampool._sharing.lender import own_lender
from vrampool._sharing.tickets import CantOpen, Sender, Ticket

# They stay connected for as long as their senders live, with the pages that they have mapped.
_borrowers: dict[Sender, _core.Borrower] = {}
_connecting = threading.RLock()
_borrowed: weakref.WeakValueDictionary[Ticket, Borrowed] = weakref.WeakValueDictionary()


def borrow(ticket: Ticket, device: int, current_stream: Callable[[], int] = lambda: 0) -> Borrowed:
    """Work on the current stream follows the sender's. It is asked for again when the memory is dropped."""
    try:
        lease = _way_to(ticket.sender).borrow(ticket.offer, device, current_stream())
    except (CantOpen, OutOfMemoryError):
        raise
    except Error as error:
        raise CantOpen(str(error)) from None
    borrowed = Borrowed(lease.start, ticket.offer.size, device, lease, ticket.sender, current_stream)
    _borrowed.setdefault(ticket.for_any_send(), borrowed)
    return borrowed


def waive(ticket: Ticket, current_stream: Callable[[int], int] = lambda device: 0) -> None:
    """Ends a send that won't be opened. If its memory is open already, later work follows the sender's."""
    with contextlib.suppress(Error):  # what is open outlives its sender
        way = _way_to(ticket.sender)
        if borrowed := _borrowed.get(ticket.for_any_send()):
            with contextlib.suppress(Error):
                way.borrow(ticket.offer, borrowed.device, current_stream(borrowed.device))
                return
        way.waive(ticket.offer)


def is_borrowed(address: int) -> bool:
    return any(0 <= address - held.ptr < ticket.offer.size for ticket, held in list(_borrowed.items()))


def _way_to(sender: Sender) -> _core.Lender | _core.Borrower:
    if lender := own_lender(sender):
        return lender
    with _connecting:
        if sender not in _borrowers or _borrowers[sender].has_lost_its_lender:
            for lost in [known for known, borrower in _borrowers.items() if borrower.has_lost_its_lender]:
                del _borrowers[lost]
            if (connection := _core.connect_to(sender.name.hex())) < 0:
                raise CantOpen(_why_unreachable(sender, -connection))
            _borrowers[sender] = _core.Borrower.start(connection)
        return _borrowers[sender]


def _why_unreachable(sender: Sender, cause: int) -> str:
    here = Sender.new()
    if cause == errno.EPERM:
        return "its sender belongs to another user"
    if cause not in (errno.ECONNREFUSED, errno.ENOENT):
        return f"its sender can't be reached ({os.strerror(cause)})"
    if sender.machine != here.machine:
        return "its sender is on another machine"
    if cause == errno.ECONNREFUSED or sender.network == here.network:
        return "its sender has exited"
    return (
        "its sender is in another network namespace and does not share /dev/shm with this one, or has exited"
    )


def _forget_in_child() -> None:
    global _connecting
    _connecting = threading.RLock()
    _borrowers.clear()
    _borrowed.clear()


os.register_at_fork(after_in_child=_forget_in_child)
