"""Named variables that stay on the GPU between calls."""

import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from vrampool import _core
from vrampool._arrays.libraries import library_named, loaded
from vrampool._base.arguments import describe, to_device
from vrampool._base.errors import BadType, BadValue, Error
from vrampool._persistent.access import Access
from vrampool._persistent.mirrored import Mirrored
from vrampool._persistent.waiting import wait_for_threads

# Seconds that a reader stands back for a writer. Not for ever: the open readers may be waiting for this one.
_READERS_PATIENCE = 1


class Persistent:
    """Made by `vrampool.persistent`. Its initialiser runs at its first use, and again after `clear()`."""

    __module__ = "vrampool"

    def __init__(self, name: str, initialiser: Callable[[], Any], device: int | None) -> None:
        self._name, self._initialiser, self._device = name, initialiser, device
        self._may_replace_initialiser = False
        self._value: Mirrored | None = None
        self._home = device  # the value's, also when no device was named
        self._streams: dict[int, int] = {}  # by device
        self._forget_threads()

    def _forget_threads(self) -> None:
        self._opener: Access | None = None
        self._open: list[Access] = []
        self._lock = threading.RLock()
        self._closed = threading.Condition(self._lock)
        self._waiters: list[Access] = []

    @property
    def uploads(self) -> int:
        """Copies to the device since the variable was last initialised."""
        return value.uploads if (value := self._value) else 0

    @property
    def downloads(self) -> int:
        """Copies to the host since the variable was last initialised."""
        return value.downloads if (value := self._value) else 0

    def on_device(self, mode: str = "rw", library: str | None = None, stream: Any = None) -> Access:
        """A `with` block that gives a device array, for work on `stream` or the library's current stream."""
        try:
            chosen = loaded[library]
        except (KeyError, TypeError):
            chosen = None
        return Access(self, mode, chosen or library_named(library), stream)

    def on_host(self, mode: str = "rw") -> Access:
        """A `with` block that gives a NumPy array, which is read-only in mode "r"."""
        return Access(self, mode, None, None)

    def clear(self) -> None:
        """Lets go of the value. Its memory goes back once no array that was kept refers to it."""
        with self._lock:
            self._refuse_if_open()
            self._drop_value()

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

    def _begin_initialising(self) -> Callable[[Access], Mirrored]:
        self._may_replace_initialiser = True
        device = self._home = to_device(self._device)
        stream = self._streams.get(device) or self._streams.setdefault(device, _core.create_stream(device))
        return lambda first: Mirrored(
            self._initialiser(), device, stream, on_host=first._library is None, keep_value=first._reads
        )

    def _refuse_reentry(self) -> NoReturn:
        if self._value is None:
            raise Error(f"the initialiser of {self._name!r} uses the variable itself")
        raise Error(f"a finaliser or a signal handler can't open {self._name!r} while it is being opened")

    def _make_way_for(self, access: Access) -> None:
        if (opener := self._opener) and opener._thread == threading.get_ident():
            self._refuse_reentry()
        if access is self._opener or access in self._open or access in self._waiters:
            raise Error(
                f"this block of {self._name!r} is in use already: call on_device() or on_host() for each one"
            )
        access._thread = threading.get_ident()
        try:
            self._waiters.append(access)
            self._closed.wait_for(lambda: not self._would_prolong_reading(access), _READERS_PATIENCE)
            wait_for_threads(self._closed, lambda: self._threads_ahead_of(access), repr(self._name))
        finally:
            self._waiters.remove(access)
            self._closed.notify_all()

    def _threads_ahead_of(self, access: Access) -> set[int]:
        """Threads take turns on one side. A clash between the two sides has no right answer."""
        if opener := self._opener:
            return {opener._thread}
        if not self._open:  # the longest waiter goes first, or a thread in a loop would never let it in
            return self._earlier_rivals_of(access)
        rivals = [other for other in self._open if other._writes or access._writes]
        for rival in rivals:
            if rival._side != access._side:
                raise Error(
                    f"can't open {self._name!r} on the {access._side} in mode {access._mode!r} while it "
                    f"is open on the {rival._side} in mode {rival._mode!r}: leave that with block first"
                )
        return {rival._thread for rival in rivals} - {access._thread}

    def _earlier_rivals_of(self, access: Access) -> set[int]:
        earlier = self._waiters[: self._waiters.index(access)]
        on_its_side = [waiter for waiter in earlier if waiter._side == access._side]
        return {waiter._thread for waiter in on_its_side if waiter._writes or access._writes} - {
            access._thread
        }

    def _would_prolong_reading(self, access: Access) -> bool:
        """Whether it would join other threads' reads ahead of a waiting writer."""
        others_read = self._open and all(
            not other._writes and other._thread != access._thread for other in self._open
        )
        return bool(others_read and not access._writes and self._earlier_rivals_of(access))

    def __repr__(self) -> str:
        return f"<vrampool.Persistent {self._name!r}>"


_variables: dict[str, Persistent] = {}


def _forget_other_threads() -> None:
    """In a forked child, whose parent's threads may have held any variable."""
    for variable in list(_variables.values()):
        own = [access for access in variable._open if access._thread == threading.get_ident()]
        variable._forget_threads()
        variable._open = own
        variable._value = None  # perhaps half written. Making it again raises, and says why


os.register_at_fork(after_in_child=_forget_other_threads)


def persistent(name: str, initialiser: Callable[[], Any], device: int | None = None) -> Persistent:
    """The variable of this name in the calling module, or if the name has a dot, in the whole process."""
    if not isinstance(name, str) or not name:
        raise BadType(f"a persistent variable's name must be text, not {describe(name)}")
    if not callable(initialiser):
        raise BadType(
            f"the initialiser must be a function that returns an array, not {type(initialiser).__name__}"
        )
    device = None if device is None else to_device(device)
    if "." not in name:
        name = f"{sys._getframe(1).f_globals.get('__name__')}.{name}"
    variable = _variables.get(name) or _variables.setdefault(name, Persistent(name, initialiser, device))
    variable._declare_again(initialiser, device)
    return variable


def clear_persistent() -> None:
    """Clears every variable, or none if one is open."""
    variables = list(_variables.values())
    # Locks are taken and listed, and later released, in single calls into C, which Ctrl-C can't split.
    held: list[threading.RLock] = []
    releases = map(operator.methodcaller("release"), held)
    try:
        for variable in variables:
            _lock_unless_open(variable, held)
        for variable in variables:
            variable._drop_value()
    finally:
        list(releases)


def _lock_unless_open(variable: Persistent, held: "list[threading.RLock]") -> None:
    count = len(held)
    # Waiting could deadlock with a finaliser that uses a variable locked already.
    while len(held) == count:
        held.extend(filter(operator.methodcaller("acquire", timeout=0.01), [variable._lock]))
        variable._refuse_if_open()
