"""What passes between a lender and a borrower: JSON messages, some with file descriptors."""

import errno
import json
import os
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from vrampool._base.errors import Error

# Well under the kernel's 253 a message, and under a process's usual 1,024 open files.
MOST_DESCRIPTORS = 64
_LONGEST_MESSAGE = 4096
_MOST_TRIES = 1000


class Ticket(NamedTuple):
    lender: str  # its socket's address
    token: str
    address: int  # in the lender
    size: int


def new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(None)  # whatever default the program has set
    return connection


def is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def send(connection: socket.socket, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))]
    for tries_left in reversed(range(_MOST_TRIES)):
        try:
            connection.sendmsg(
                [json.dumps(message).encode()], rights if descriptors else [], socket.MSG_NOSIGNAL
            )
            return
        except OSError as error:
            # The user has too many descriptors in flight, until other receivers take theirs.
            if error.errno != errno.ETOOMANYREFS or not tries_left:
                raise
            time.sleep(0.01)


def receive(connection: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """The caller closes the descriptors."""
    data, descriptors, flags, _ = socket.recv_fds(connection, _LONGEST_MESSAGE, MOST_DESCRIPTORS)
    if flags & socket.MSG_CTRUNC:
        close_all(descriptors)
        raise Error("this process has too many files open to receive the pages")
    if not data:
        raise ConnectionResetError("the other process has closed the connection")
    return json.loads(data), descriptors


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
