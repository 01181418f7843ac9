"""Streams for the variables' own copies. Each takes about half a MiB of the card, so they are shared."""

import collections
import contextlib
import functools
from collections.abc import Iterator

from vrampool import _core
from vrampool._base.errors import Error

# By device: each stream that is not lent, and the end of its work.
_spare: dict[int, collections.deque[tuple[int, _core.Mark]]] = collections.defaultdict(collections.deque)


@functools.cache
def home_stream(device: int) -> int:
    """The variables' blocks belong to it. A freed one so waits for its own users, and nobody waits for it."""
    return _core.create_stream(device)


@contextlib.contextmanager
def idle_stream(device: int) -> Iterator[int]:
    """Lends a stream with no work on it, so that no variable's copy waits behind another's."""
    stream = _take_idle(device) or _core.create_stream(device)
    try:
        yield stream
    finally:
        with contextlib.suppress(Error):  # then its work is unknown, and it is not lent again
            _spare[device].append((stream, _core.Mark(device, stream)))


def _take_idle(device: int) -> int | None:
    spare = _spare[device]
    with contextlib.suppress(IndexError):  # other threads took the rest
        for _ in range(len(spare)):
            stream, end = spare.popleft()
            if end.has_finished():
                return stream
            spare.append((stream, end))
    return None
