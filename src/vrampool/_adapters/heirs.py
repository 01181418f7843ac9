"""A new stream that gets a destroyed one's handle also gets its blocks, as in CuPy's own cache.

Otherwise they would wait for every stream, and a program that makes a stream for each request would grow for
as long as any other stays busy. Unlike CuPy, this waits until the destroyed stream's work has finished.
"""

import collections
import contextlib
from typing import NamedTuple

from vrampool import _core
from vrampool._base.errors import Error


class _Destroyed(NamedTuple):
    device: int
    handle: int
    key: int
    end: _core.Mark | None  # None if it had no work left

    def has_finished(self) -> bool:
        return self.end is None or self.end.has_finished()


# One that drops out, or that the driver fails on, still gives its blocks back after a fence.
_destroyed: collections.deque[_Destroyed] = collections.deque(maxlen=64)


def before_destroying(device: int, handle: int) -> None:
    with contextlib.suppress(Error):
        # First, since a mark refuses a stream that is capturing.
        end = None if _core.is_idle(device, handle) else _core.Mark(device, handle)
        _destroyed.append(_Destroyed(device, handle, _core.stream_key(handle), end))


def after_creating(device: int, handle: int) -> None:
    with contextlib.suppress(Error, ValueError):  # the second if other threads pushed it out meanwhile
        for stream in _destroyed.copy():
            if stream.handle == handle and stream.device == device and stream.has_finished():
                _destroyed.remove(stream)
                if _core.pass_blocks_on(device, stream.key, handle):
                    return
