"""`release_after`: a thread that trims a pool which has been idle."""

import _thread
import atexit
import contextlib
import threading
import time
from collections.abc import Callable

from vrampool import _core
from vrampool._base.errors import Error

_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 1.0


class _Ticker:
    """A thread's loop. Ctrl-C can break a Thread's start or an Event, so it uses only locks written in C."""

    def __init__(self) -> None:
        self._running, self._busy = threading.Lock(), threading.RLock()
        self._running.acquire()

    def run(self, pause: float, check: Callable[[], object]) -> None:
        while not self._running.acquire(timeout=pause):
            with self._busy:
                if self._running.locked():
                    check()

    def stop(self) -> None:
        """No check runs afterwards."""
        if self._running.locked():
            self._running.release()
        with self._busy:
            pass


class IdleRelease:
    def __init__(self, pool: _core.Pool) -> None:
        self.seconds: float | None = None
        self._pool = pool
        self._activity: int | None = None
        self._idle_since = 0.0
        self._lock = threading.RLock()
        self._ticker: _Ticker | None = None

    def set(self, seconds: float | None) -> None:
        _core.require_driver()  # in a forked child, the lock's owner may be gone
        with self._lock:
            self._start(seconds)

    def _start(self, seconds: float | None) -> None:
        """In an order that leaves no thread unknown, and `seconds` true, wherever Ctrl-C lands."""
        self.seconds = None
        self._stop()
        if seconds is None:
            return
        self._activity = None
        pause = max(float(min(seconds, 8 * _LONGEST_PAUSE)) / 8, _SHORTEST_PAUSE)
        self._ticker = _Ticker()
        atexit.register(self._stop)  # the thread must not be inside the driver when it unloads
        _thread.start_new_thread(self._ticker.run, (pause, self._trim_if_idle))
        self.seconds = seconds

    def _stop(self) -> None:
        if self._ticker and not _core.is_forked():
            self._ticker.stop()
            self._ticker = None
            atexit.unregister(self._stop)

    def _trim_if_idle(self) -> None:
        if (seconds := self.seconds) is None:
            return
        # The program's own next call meets a failing driver too, and can report it.
        with contextlib.suppress(Error):
            if (activity := self._pool.activity) != self._activity:
                self._activity, self._idle_since = activity, time.monotonic()
            elif time.monotonic() - self._idle_since >= seconds:
                self._idle_since = time.monotonic()
                self._pool.trim(_core.Trim.to_floor_no_wait)
