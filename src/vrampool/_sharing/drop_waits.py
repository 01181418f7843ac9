"""How long dropping a received tensor waits for the device.

PyTorch waits when the last tensor of a segment is dropped. The pool has no such segments, and only the sizes
hint at which tensors would have shared one. So while any is kept, the wait has an end.
"""

import bisect
import functools
import math
import time

from vrampool import _core

_MOMENT = 0.0002  # an idle device finishes a mark in less
_LONGEST_NAP = 0.05
# PyTorch packs tensors below each of these sizes into segments of the size beside it.
_PACKED_BELOW, _SEGMENTS = ((1 << 20) + 1, 10 << 20), (2 << 20, 20 << 20)
# The least and the most seconds of patience, by how likely it is that PyTorch would wait.
_CERTAIN, _LIKELY, _POSSIBLE = (math.inf, math.inf), (1.0, 10.0), (0.01, 1.0)


class Patience:
    """Work that waits for this very thread, as a posted receive may, must not stall it long at every step."""

    def __init__(self, least: float, most: float) -> None:
        self._least, self._most, self.seconds = least, most, most
        self._overdue: _core.Mark | None = None

    def wait_for(self, mark: _core.Mark) -> None:
        if self.seconds == math.inf:
            return mark.wait_on_host()
        began, waited = time.monotonic(), 0.0
        while not mark.has_finished():
            if self._overdue and not self._overdue.has_finished():
                return
            if (waited := time.monotonic() - began) >= self.seconds:
                self._overdue, self.seconds = mark, max(self.seconds / 10, self._least)
                return
            if waited > _MOMENT:
                time.sleep(min(waited / 8, _LONGEST_NAP))
        self.seconds = max(self.seconds, min(10 * waited, self._most))


@functools.cache
def _patience(device: int, bounds: tuple[float, float]) -> Patience:
    return Patience(*bounds)


class Kept:
    """The bytes that this process keeps from one sender, in each of PyTorch's classes of size."""

    def __init__(self) -> None:
        self._bytes = [0] * (len(_SEGMENTS) + 1)

    def add(self, size: int) -> None:
        size_class = bisect.bisect(_PACKED_BELOW, size)
        self._bytes[size_class] += size

    def remove(self, size: int, device: int) -> Patience | None:
        """None if PyTorch would most likely not wait."""
        size_class = bisect.bisect(_PACKED_BELOW, size)
        self._bytes[size_class] -= size
        if size_class < len(_SEGMENTS) and (alike := self._bytes[size_class]):
            return None if alike + size <= _SEGMENTS[size_class] else _patience(device, _POSSIBLE)
        return _patience(device, _LIKELY if any(self._bytes) else _CERTAIN)
