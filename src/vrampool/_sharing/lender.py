"""The sending side: tickets, and the threads that honour them."""

import contextlib
import os
import secrets
import socket
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._sharing import wire


@dataclass
class Offer:
    """Dropping its last reference ends the loan."""

    ticket: wire.Ticket
    loan: _core.Loan
    written: _core.Mark


class _Lender:
    def __init__(self) -> None:
        self.address = f"\0vrampool-{secrets.token_hex(16)}"  # abstract, so that no file is left behind
        self.unclaimed: dict[str, Offer] = {}
        self.offers: weakref.WeakValueDictionary[str, Offer] = weakref.WeakValueDictionary()
        self.sockets = {listener := wire.new_socket()}
        listener.bind(self.address)
        listener.listen()
        threading.Thread(target=self._accept, args=(listener,), name="vrampool lender", daemon=True).start()

    def claim(self, token: str) -> Offer:
        """A ticket may be shown again for as long as someone still holds its block."""
        if offer := self.unclaimed.pop(token, None) or self.offers.get(token):
            return offer
        raise Error("it was received before, and has been given back since: send it again")

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:  # such as too many open files, which may pass
                time.sleep(0.1)
                continue
            connection.settimeout(None)
            self.sockets.add(connection)
            threading.Thread(
                target=self._serve, args=(connection,), name="vrampool lender", daemon=True
            ).start()

    def _serve(self, connection: socket.socket) -> None:
        """The loans last until the borrower has gone, whatever else fails: it still has the pages mapped."""
        held: dict[int, Offer] = {}
        with connection, contextlib.suppress(ConnectionError):
            while wire.is_same_user(connection):
                request: dict[str, Any] = {}
                try:
                    request, descriptors = wire.receive(connection)
                    wire.close_all(descriptors)
                    self._answer(connection, request, held)
                except ConnectionError:
                    raise
                except Exception as error:
                    with contextlib.suppress(OSError):
                        wire.send(connection, {"to": request.get("number"), "error": str(error)})
        self.sockets.discard(connection)

    def _answer(self, connection: socket.socket, request: dict[str, Any], held: dict[int, Offer]) -> None:
        if request["do"] == "claim":
            offer = held[request["lease"]] = self.claim(request["token"])
            offer.written.wait_on_host()
            wire.send(connection, {"to": request["number"], **_describe(offer)})
        elif request["do"] == "export":
            _export_pages(connection, held[request["lease"]], request["first"], request["number"])
        else:
            held.pop(request["lease"], None)


def _pages_of(ticket: wire.Ticket) -> range:
    return range(
        ticket.address - ticket.address % _core.PAGE_SIZE, ticket.address + ticket.size, _core.PAGE_SIZE
    )


def _describe(offer: Offer) -> dict[str, object]:
    if offer.loan.maps_pages:
        pages = _pages_of(offer.ticket)
        return {"pages": len(pages), "offset": offer.ticket.address - pages.start}
    handle, start = offer.loan.export_slab()
    return {"slab": handle.hex(), "offset": offer.ticket.address - start}


def _export_pages(connection: socket.socket, offer: Offer, first: int, number: int) -> None:
    descriptors: list[int] = []
    try:
        for page in _pages_of(offer.ticket)[first : first + wire.MOST_DESCRIPTORS]:
            descriptors.append(offer.loan.export_page(page))
        wire.send(connection, {"to": number}, descriptors)
    finally:
        wire.close_all(descriptors)


_lender: _Lender | None = None
_starting = threading.Lock()


def lend(pool: _core.Pool, address: int, size: int, stream: int) -> wire.Ticket:
    """The receiver gets these bytes once the work queued on `stream` has finished."""
    global _lender
    with _starting:
        lender = _lender = _lender or _Lender()
    ticket = wire.Ticket(lender.address, secrets.token_hex(16), address, size)
    offer = Offer(ticket, _core.Loan(pool, address), _core.Mark(pool.device, stream))
    lender.unclaimed[ticket.token] = lender.offers[ticket.token] = offer
    return ticket


def claim_own(ticket: wire.Ticket) -> Offer | None:
    """If this very process sent the ticket."""
    return _lender.claim(ticket.token) if _lender and _lender.address == ticket.lender else None


def _forget_in_child() -> None:
    """A child's copy of a socket would keep a borrower waiting for a lender that has exited."""
    global _lender, _starting
    for inherited in _lender.sockets if _lender else ():
        inherited.close()
    _lender, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
