"""Copies between pageable memory and a device, through a ring of pinned slots.

One core can't copy as fast as the bus, so several fill or empty slots while the device works on others.
Only the calling thread touches the stream, since a per-thread stream is its alone. A copy has finished
when its call returns.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator

from vrampool import _core
from vrampool._base.errors import OutOfMemoryError
from vrampool._pool.buffer import Buffer
from vrampool._transfer.workers import Task, Workers

_SLOT = 4 << 20
_MOST_THREADS = 8
_SLOTS_IN_FLIGHT = 4  # beyond one per thread
_OWNER = _core.owner("staging")


class Staging:
    def __init__(self, device: int, size: int, stream: int) -> None:
        """Raises OutOfMemoryError if the pinned pool has no room for even one slot."""
        self._device, self._size, self._stream = device, size, stream
        self._slot = min(size, _SLOT)
        self._threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._slots = min(self._threads + _SLOTS_IN_FLIGHT, -(-size // self._slot))
        pool = _core.pool(_core.Kind.pinned, device)
        if (limit := pool.limit()) is not None:
            self._slots = min(self._slots, (limit - pool.in_use) // self._slot)
        if self._slots < 1:
            raise OutOfMemoryError("the pinned pool has no room for staging a copy")
        self._ring = Buffer(pool, self._slots * self._slot, None, _OWNER)

    def _pieces(self) -> Iterator[tuple[int, int, int]]:
        """The slot's address, the offset and the size of each."""
        for index, offset in enumerate(range(0, self._size, self._slot)):
            yield (
                self._ring.ptr + index % self._slots * self._slot,
                offset,
                min(self._slot, self._size - offset),
            )

    def upload(self, destination: int, source: int, keepers: object) -> None:
        self._run(self._upload, destination, source, keepers)

    def download(self, destination: int, source: int, keepers: object) -> None:
        self._run(self._download, destination, source, keepers)

    def _run(self, move: Callable[[Workers, int, int], None], to: int, origin: int, keepers: object) -> None:
        with self._ring:
            with Workers(self._threads, (keepers, memoryview(self._ring))) as workers:
                move(workers, to, origin)
            # Then the next copy can have the ring at once, however busy other streams are.
            _core.Mark(self._device, self._stream).wait_on_host()
            self._ring._free_finished()

    def _upload(self, workers: Workers, destination: int, source: int) -> None:
        filling: deque[tuple[Task, int, int, int]] = deque()
        sent: dict[int, _core.Mark] = {}

        def send_oldest() -> None:
            filled, slot, offset, size = filling.popleft()
            filled.wait()
            _core.copy(self._device, destination + offset, slot, size, self._stream)
            sent[slot] = _core.Mark(self._device, self._stream)

        for slot, offset, size in self._pieces():
            if len(filling) == min(self._threads, self._slots):
                send_oldest()
            if slot in sent:
                sent[slot].wait_on_host()
            filling.append((workers.submit(ctypes.memmove, slot, source + offset, size), slot, offset, size))
        while filling:
            send_oldest()

    def _download(self, workers: Workers, destination: int, source: int) -> None:
        def empty(arrived: _core.Mark, slot: int, offset: int, size: int) -> None:
            arrived.wait_on_host()
            ctypes.memmove(destination + offset, slot, size)

        emptying: dict[int, Task] = {}
        for slot, offset, size in self._pieces():
            if slot in emptying:
                emptying[slot].wait()
            _core.copy(self._device, slot, source + offset, size, self._stream)
            emptying[slot] = workers.submit(empty, _core.Mark(self._device, self._stream), slot, offset, size)
        for emptied in emptying.values():
            emptied.wait()
