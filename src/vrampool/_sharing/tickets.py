"""What names shared memory, and its sender, in a form that any serialiser can carry."""

import contextlib
import os
import secrets
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from vrampool import _core
from vrampool._base.errors import Error

_MARK = b"vrampool"
_VERSION = 1
_LAYOUT = struct.Struct("<8sB16sII6Q")
_CHECKSUM_BYTES = 4


class CantOpen(Error, RuntimeError):
    """Programs expect a RuntimeError of PyTorch's own handles."""

    def __str__(self) -> str:
        return f"can't open shared GPU memory: {self.args[0]}"


class Sender(NamedTuple):
    name: bytes
    # These two only serve to say why it can't be reached.
    machine: int
    network: int

    @classmethod
    def new(cls) -> "Sender":
        machine = network = 0
        with contextlib.suppress(OSError):
            machine = zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes())
            network = zlib.crc32(os.readlink(b"/proc/thread-self/ns/net"))
        return cls(secrets.token_bytes(16), machine, network)

    @property
    def socket_file(self) -> str:
        return _core.socket_file_of(self.name.hex())


class Offer(NamedTuple):
    """As Ticket in core/sharing/wire.hpp."""

    device: int
    tag: int
    address: int
    size: int
    part: int
    send: int


class Ticket(NamedTuple):
    sender: Sender
    offer: Offer

    def for_any_send(self) -> "Ticket":
        return Ticket(self.sender, Offer(*self.offer[:-1], 0))


def is_marked(data: object) -> bool:
    return isinstance(data, bytes) and data.startswith(_MARK)


def encode(ticket: Ticket) -> bytes:
    return _with_checksum(_LAYOUT.pack(_MARK, _VERSION, *ticket.sender, *ticket.offer))


def decode(data: bytes) -> Ticket:
    body = data[:-_CHECKSUM_BYTES]
    if not is_marked(body) or data != _with_checksum(body):
        raise CantOpen("its handle is damaged")
    if len(body) != _LAYOUT.size or body[len(_MARK)] != _VERSION:
        raise CantOpen("its sender has a later version of vrampool: upgrade this process's")
    fields = _LAYOUT.unpack(body)
    return Ticket(Sender(*fields[2:5]), Offer(*fields[5:]))


def _with_checksum(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")
