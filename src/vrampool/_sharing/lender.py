"""The sending side."""

import functools
import itertools
import os
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._sharing.exiting import at_any_exit
from vrampool._sharing.tickets import Offer, Sender, Ticket


class Part(NamedTuple):
    """Bytes that another allocator has cut out of a block. These two keep them from reuse."""

    owner: object  # a ticket is good for as long as this lives
    keeper: object = None  # of the bytes, should the owner let go of them


class _Parts:
    """Keeps the owner of a part of a block alive while a receiver holds it, or is yet to."""

    def __init__(self, native: _core.Lender) -> None:
        self._native = native
        self._lock = threading.RLock()  # the collector may allocate, and so ask for memory back
        self._new_numbers = itertools.count(1)
        self._numbers: dict[tuple[int, int], int] = {}
        self._owners: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._kept: dict[int, Part] = {}
        threading.Thread(target=self._watch, name="vrampool lender", daemon=True).start()
        _core.add_provider(_core.Cost.cache, lambda device: self._catch_up())

    def lend(self, address: int, size: int, stream: int, part: Part) -> list[int] | None:
        owner = part.owner
        with self._lock:
            if (key := (id(owner), address)) not in self._numbers:
                self._numbers[key] = next(self._new_numbers)
                self._owners[self._numbers[key]] = owner
                weakref.finalize(owner, self._end, key).atexit = False
            offer = self._native.lend(address, size, stream, self._numbers[key])
            dropped_after_the_lock = self._kept.get(self._numbers[key])
            if offer:
                self._kept[self._numbers[key]] = part
        del dropped_after_the_lock
        self._catch_up()
        return offer

    def _end(self, key: tuple[int, int]) -> None:
        if not _core.is_forked():
            self._native.end_part(self._numbers.pop(key))

    def _catch_up(self) -> None:
        dropped_after_the_lock = []
        with self._lock:
            for number, is_held in self._native.take_changed_parts():
                if is_held:
                    self._kept.setdefault(number, Part(self._owners.get(number)))
                else:
                    dropped_after_the_lock.append(self._kept.pop(number, None))

    def _watch(self) -> None:
        while True:
            self._native.await_changed_parts()
            self._catch_up()


class Lender:
    def __init__(self) -> None:
        self.sender = Sender.new()
        self.native = _core.Lender.start(self.sender.name.hex())
        at_any_exit(functools.partial(Path(self.sender.socket_file).unlink, missing_ok=True))

    @functools.cached_property
    def parts(self) -> _Parts:
        return _Parts(self.native)


_lender: Lender | None = None
_starting = threading.RLock()


def lend(address: int, size: int, stream: int, part: Part | None = None) -> Ticket:
    """The receiver's work follows what is queued on `stream`."""
    global _lender
    _core.require_driver()
    with _starting:
        lender = _lender = _lender or Lender()
        parts = lender.parts if part else None
    if part and parts:
        offer = parts.lend(address, size, stream, part)
    else:
        offer = lender.native.lend(address, size, stream, 0)
    if offer is None:
        raise Error(f"can't share {size} bytes at {address:#x}: no live block of a device pool holds them")
    return Ticket(lender.sender, Offer(*offer))


def own_lender(sender: Sender) -> _core.Lender | None:
    """If this very process is the sender."""
    return _lender.native if _lender and _lender.sender == sender else None


def _forget_in_child() -> None:
    global _lender, _starting
    _lender, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
