"""Blocks that any stream may take once their free has finished on its own stream, as with `cudaMallocAsync`.

In the pool, a move to another stream waits for all of them. So these blocks belong to a shelf: a stream with
no work, which stands in for whichever stream last freed to it, until that free has finished.
"""

import contextlib
from collections.abc import Iterator

from vrampool import _core
from vrampool._base.errors import Error


class _Shelf:
    def __init__(self, device: int) -> None:
        self.stream = _core.create_stream(device)
        self.holder = 0
        self.last_free: _core.Mark | None = None

    def is_open_to(self, key: int) -> bool:
        return key == self.holder or self.last_free is None or self.last_free.has_finished()


class Shelves:
    """For streams that are neither default ones nor capturing."""

    def __init__(self, pool: _core.Pool, owner: int) -> None:
        self._pool, self._owner = pool, owner
        # A shelf is taken out while a call uses it. A lock would not do, since finalisers free blocks.
        self._idle: list[_Shelf] = []
        self._homes: dict[int, _Shelf] = {}

    def allocate(self, size: int, stream: int) -> int:
        key = _core.stream_key(stream)
        latest_first = self._idle[::-1]
        for shelf in sorted(latest_first, key=lambda shelf: shelf.holder != key):
            with self._taken(shelf, key) as is_usable:
                if is_usable:
                    return self._allocate_from(shelf, size, stream)
        shelf = _Shelf(self._pool.device)
        try:
            return self._allocate_from(shelf, size, stream)
        finally:
            self._idle.append(shelf)

    def free(self, start: int, stream: int | None) -> bool:
        """False if the caller must free it, on the stream. It then returns to its shelf when that is done."""
        shelf = self._homes.pop(start, None)
        if shelf is None or stream is None:
            return False
        with contextlib.suppress(Error), self._taken(shelf, key := _core.stream_key(stream)) as is_usable:
            if is_usable:
                shelf.last_free, shelf.holder = _core.Mark(self._pool.device, stream), key
                _core.free(start)
                return True
        return False

    def _allocate_from(self, shelf: _Shelf, size: int, stream: int) -> int:
        start = self._pool.allocate(size, shelf.stream, False, self._owner)
        try:
            _core.order_streams(self._pool.device, shelf.stream, stream)  # a shortage makes the shelf wait
        except BaseException:
            _core.free(start)
            raise
        self._homes[start] = shelf
        return start

    @contextlib.contextmanager
    def _taken(self, shelf: _Shelf, key: int) -> Iterator[bool]:
        try:
            self._idle.remove(shelf)
        except ValueError:
            yield False
            return
        try:
            yield shelf.is_open_to(key)
        finally:
            self._idle.append(shelf)
