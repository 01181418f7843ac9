"""A persistent variable's state, and whose turn it is to open it."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

from vrampool import _core
from vrampool._arrays.libraries import Library
from vrampool._base.arguments import to_device
from vrampool._base.errors import BadValue, Error
from vrampool._persistent.mirrored import Mirrored
from vrampool._persistent.waiting import wait_for_threads

# Seconds that a reader stands back for a writer. Not for ever: the open readers may be waiting for this one.
_READERS_PATIENCE = 1


class Turn:
    """What a variable knows of one `with` block. A library of None stands for the host."""

    __slots__ = ("_handle", "_library", "_mode", "_reads", "_thread", "_writes")
    _handle: int | None
    _library: Library | None
    _mode: str
    _reads: bool
    _thread: int
    _writes: bool

    @property
    def _side(self) -> str:
        return "host" if self._library is None else "device"


class Variable:
    """What a `Persistent` shares with its `with` blocks."""

    def __init__(self, name: str, initialiser: Callable[[], Any], device: int | None) -> None:
        self._name, self._initialiser, self._device = name, initialiser, device
        self._may_replace_initialiser = False
        self._value: Mirrored | None = None
        self._home = device  # the value's, also when no device was named
        self._last_use = 0.0
        self._forget_threads()

    def _forget_threads(self) -> None:
        self._opener: Turn | None = None
        self._open: list[Turn] = []
        self._lock = threading.RLock()
        self._closed = threading.Condition(self._lock)
        self._waiters: list[Turn] = []

    def _drop_value(self) -> None:
        self._value, self._may_replace_initialiser = None, True

    def _refuse_if_open(self) -> None:
        if self._open or self._opener:
            raise Error(f"can't clear {self._name!r} while it is open: leave its with block first")

    def _declare_again(self, initialiser: Callable[[], Any], device: int | None) -> None:
        with self._lock:
            if self._value or self._opener:
                if device not in (None, self._home):
                    raise BadValue(f"{self._name!r} is on device {self._home}, not {device}: clear it first")
            elif self._may_replace_initialiser:
                self._initialiser, self._may_replace_initialiser = initialiser, False
            if device is not None:
                self._device = device

    def _begin_initialising(self) -> Callable[[Turn], Mirrored]:
        self._may_replace_initialiser = True
        device = self._home = to_device(self._device)
        _core.require_driver()
        return lambda first: Mirrored(
            self._initialiser(), device, on_host=first._library is None, keep_value=first._reads
        )

    def _refuse_reentry(self) -> NoReturn:
        if self._value is None:
            raise Error(f"the initialiser of {self._name!r} uses the variable itself")
        raise Error(f"a finaliser or a signal handler can't open {self._name!r} while it is being opened")

    def _make_way_for(self, turn: Turn) -> None:
        if (opener := self._opener) and opener._thread == threading.get_ident():
            self._refuse_reentry()
        if turn is self._opener or turn in self._open or turn in self._waiters:
            raise Error(
                f"this block of {self._name!r} is in use already: call on_device() or on_host() for each one"
            )
        turn._thread = threading.get_ident()
        try:
            self._waiters.append(turn)
            self._closed.wait_for(lambda: not self._would_prolong_reading(turn), _READERS_PATIENCE)
            wait_for_threads(self._closed, lambda: self._threads_ahead_of(turn), repr(self._name))
        finally:
            self._waiters.remove(turn)
            self._closed.notify_all()

    def _threads_ahead_of(self, turn: Turn) -> set[int]:
        """Threads take turns on one side. A clash between the two sides has no right answer."""
        if opener := self._opener:
            return {opener._thread}
        if not self._open:  # the longest waiter goes first, or a thread in a loop would never let it in
            return self._earlier_rivals_of(turn)
        rivals = [other for other in self._open if other._writes or turn._writes]
        for rival in rivals:
            if rival._side != turn._side:
                raise Error(
                    f"can't open {self._name!r} on the {turn._side} in mode {turn._mode!r} while it "
                    f"is open on the {rival._side} in mode {rival._mode!r}: leave that with block first"
                )
        return {rival._thread for rival in rivals} - {turn._thread}

    def _earlier_rivals_of(self, turn: Turn) -> set[int]:
        earlier = self._waiters[: self._waiters.index(turn)]
        on_its_side = [waiter for waiter in earlier if waiter._side == turn._side]
        return {waiter._thread for waiter in on_its_side if waiter._writes or turn._writes} - {turn._thread}

    def _would_prolong_reading(self, turn: Turn) -> bool:
        """Whether it would join other threads' reads ahead of a waiting writer."""
        others_read = self._open and all(
            not other._writes and other._thread != turn._thread for other in self._open
        )
        return bool(others_read and not turn._writes and self._earlier_rivals_of(turn))
