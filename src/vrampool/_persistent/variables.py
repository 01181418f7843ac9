"""Named variables that stay on the GPU between calls."""

import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from vrampool import _core
from vrampool._arrays.libraries import library_named, loaded
from vrampool._base.arguments import describe, to_device
from vrampool._base.errors import BadType
from vrampool._persistent.access import Access
from vrampool._persistent.spill import spill_one
from vrampool._persistent.turns import Variable


class Persistent(Variable):
    """Made by `vrampool.persistent`. Its initialiser runs at its first use, and again after `clear()`."""

    __module__ = "vrampool"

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

    def __repr__(self) -> str:
        return f"<vrampool.Persistent {self._name!r}>"


_variables: dict[str, Persistent] = {}


def _forget_other_threads() -> None:
    """In a forked child, whose parent's threads may have held any variable."""
    for variable in list(_variables.values()):
        own = [turn for turn in variable._open if turn._thread == threading.get_ident()]
        variable._forget_threads()
        variable._open = own
        variable._value = None  # perhaps half written. Making it again raises, and says why


os.register_at_fork(after_in_child=_forget_other_threads)
_core.add_provider(_core.Cost.idle_variable, lambda *need: spill_one(list(_variables.values()), *need))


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
