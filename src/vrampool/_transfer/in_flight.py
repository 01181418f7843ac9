"""Arrays from other allocators, kept alive until the copies that use them have finished."""

from collections import deque

from vrampool import _core

_kept: deque[tuple[_core.Mark, list[object]]] = deque()


def keep_until(finished: _core.Mark, keepers: list[object]) -> None:
    _kept.append((finished, keepers))


def forget_finished() -> None:
    """Stops at the first copy that is still running, which keeps a call cheap."""
    for _ in range(len(_kept)):
        try:
            oldest = _kept[0]  # it stays listed meanwhile, in case the question raises
            if not oldest[0].has_finished():
                _kept.rotate(-1)
                return
            _kept.remove(oldest)
        except (IndexError, ValueError):  # another thread is at it too
            return


def forget_all_finished() -> None:
    for _ in range(len(_kept)):
        forget_finished()


_core.add_provider(_core.Cost.cache, lambda device: forget_all_finished())
