"""One `with` block of a persistent variable: opening it, ordering its streams, and closing it."""

from threading import get_ident
from time import monotonic
from typing import Any

from vrampool import _core
from vrampool._arrays.libraries import NO_LIBRARY, NUMPY, Library
from vrampool._base.arguments import to_choice
from vrampool._base.streams import KeptStream, handle_of
from vrampool._persistent.mirrored import Mirrored
from vrampool._persistent.turns import Turn, Variable

_MODES = {"r": (True, False), "w": (False, True), "rw": (True, True)}


class Access(Turn):
    __slots__ = ("_current", "_kept", "_ordered_array", "_stream", "_variable")

    def __init__(self, variable: Variable, mode: str, library: Library | None, stream: Any) -> None:
        try:
            self._reads, self._writes = _MODES[mode]
        except (KeyError, TypeError):
            to_choice(mode, "mode", tuple(_MODES))
        self._variable, self._mode, self._library = variable, mode, library
        self._stream = stream  # kept alive for the block
        self._handle = None if stream is None else handle_of(stream)

    def __enter__(self) -> Any:
        variable, has_its_turn = self._variable, False
        try:
            with variable._lock:
                if variable._opener or variable._open or variable._waiters:
                    variable._make_way_for(self)
                self._thread = get_ident()
                has_its_turn = True
                variable._opener = self
                if value := variable._value:
                    return self._open(value)
                make_value = variable._begin_initialising()
            value = make_value(self)  # unlocked, so that a wait for it shows when looking for a deadlock
            with variable._lock:
                return self._open(value)
        except BaseException:
            if has_its_turn:
                is_open = self in variable._open
                if variable._opener is self:  # before any call, where another Ctrl-C could land
                    variable._opener = None
                if is_open:
                    self._abandon()
                with variable._lock:
                    variable._closed.notify_all()
            raise

    def _open(self, value: Mirrored) -> Any:
        variable, library = self._variable, self._library
        if library is None:
            array = value.open_on_host(self._reads, self._writes)
        else:
            variable._last_use = monotonic()
            array = value.array_for(library)
            self._current, self._kept = library.current_stream(value.device)
            if variable._open:
                for outer in self._enclosing():
                    value.close_on_device(outer._writes, outer._handle)
            if self._stream is None and library is not NUMPY:
                self._handle = self._current
                value.open_on_device(self._reads, self._writes, self._handle)
            else:
                self._open_off_the_current_stream(value, array)
        variable._value = value  # only now, so that a failed first use leaves nothing half made
        variable._open.append(self)
        variable._opener = None
        if variable._waiters:
            variable._closed.notify_all()
        return array

    def _open_off_the_current_stream(self, value: Mirrored, array: Any) -> None:
        if self._library is NUMPY:  # it stands in for a GPU library, but runs on the host, at once
            value.open_on_device(self._reads, self._writes, None)
            array.flags.writeable = self._writes
            return
        if self._current is None and self._handle is not None:
            array._stream = KeptStream.for_block(self._handle)
            self._ordered_array = array
        # The library's own calls go to its current stream, whichever was named.
        value.open_on_device(self._reads, self._writes, self._handle, self._current)

    def _close(self, *exception: object) -> None:
        variable = self._variable
        with variable._lock:
            if self._library is not None and (value := variable._value):
                value.close_on_device(
                    self._writes, self._handle if self._stream is None else self._join(value)
                )
                if len(variable._open) > 1:
                    for outer in self._enclosing():
                        value.open_on_device(False, outer._writes, outer._handle)
            if variable._waiters:
                variable._closed.notify_all()
            variable._open.remove(self)  # last, so that no thread comes in ahead of `_abandon`

    def _abandon(self, *exception: object) -> None:
        """Closes with no driver call, however far `_close` got. The next access follows all queued work."""
        variable = self._variable
        with variable._lock:
            if self not in variable._open:
                return
            if self._library is not None and (value := variable._value):
                value.is_unrecorded = True
            if self._library is NO_LIBRARY and self._stream is not None:
                self._ordered_array._stream = KeptStream(None)
            variable._open.remove(self)
            variable._closed.notify_all()

    __exit__ = _core.with_fallback(_close, _abandon)

    def _join(self, value: Mirrored) -> int | None:
        """The named stream, made to follow the other that the block may have used. None if unknown."""
        if self._library is NO_LIBRARY:
            self._ordered_array._stream = KeptStream(None)
            return None if self._ordered_array._left_its_stream else self._handle
        if self._current is not None and self._handle is not None:
            if _core.capture_is_open():
                return None
            _core.order_streams(value.device, self._current, self._handle)
        return self._handle

    def _enclosing(self) -> list[Turn]:
        """This thread's other open blocks on the device, whose streams may differ from this one's."""
        others = (other for other in self._variable._open.copy() if other is not self)
        return [other for other in others if other._thread == self._thread and other._library]
