"""Receiving from version 0.1.0, whose side of the exchange is played here. A simulated page is a file."""

import json
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import MIB

import vrampool
from vrampool import _core
from vrampool._sharing import wire

PAGES = 65  # one more than an answer holds


def send_like_the_release(listener):
    """Returns the leases that were claimed, and those that were given back."""
    claimed, given_back = [], []
    with listener.accept()[0] as connection:
        while data := connection.recv(4096):
            request, pages = json.loads(data), []
            if request["do"] == "give back":
                given_back.append(request["lease"])
                continue
            answer = {"to": request["number"]}
            if request["do"] == "export":
                for number in range(request["first"], PAGES)[:64]:
                    pages.append(os.memfd_create("page"))
                    os.ftruncate(pages[-1], 4 * MIB)
                    os.pwrite(pages[-1], bytes([number]), 512)
            else:
                claimed.append(request["lease"])
                answer |= {"pages": PAGES, "offset": 512} if request["token"] else {"error": "no such token"}
            socket.send_fds(connection, [json.dumps(answer).encode()], pages)
            for page in pages:
                os.close(page)
    return sorted(claimed), sorted(given_back)


def test_its_pages_are_mapped_in_order_and_given_back(pool):
    ticket = wire.Ticket(f"\0vrampool-{secrets.token_hex(16)}", "token", 512, 256 * MIB + 1)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, ThreadPoolExecutor() as threads:
        listener.bind(ticket.lender)
        listener.listen()
        sender = threads.submit(send_like_the_release, listener)
        borrowed, byte = wire.borrow(ticket, 0, lambda: 0), numpy.empty(1, "uint8")
        try:
            for page in (1, PAGES - 1):
                _core.copy_and_wait(0, byte.ctypes.data, borrowed.ptr + page * 4 * MIB, 1, 0)
                assert byte[0] == page
            assert wire.borrow(ticket, 0, lambda: 0) is borrowed
            with pytest.raises(vrampool.Error, match="no such token"):
                wire.borrow(ticket._replace(token=""), 0, lambda: 0)
        finally:
            del borrowed
        claimed, given_back = sender.result(60)
    assert claimed == given_back
    assert len(claimed) == 3
    with pytest.raises(vrampool.Error, match="its sender has exited"):
        wire.borrow(ticket, 0, lambda: 0)
