"""Page-locking host arrays that exist already."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vrampool import _core
from vrampool._arrays.foreign_arrays import keeper_of, layout_of
from vrampool._base.errors import BadValue, Error
from vrampool._transfer import in_flight

Array = TypeVar("Array")


class Holder:
    """Stands for one `pin` block or one device view."""


@dataclass(eq=False)
class _Pages:
    """Locked for as long as a holder lives. A count would go wrong when Ctrl-C cuts a call short."""

    start: int
    size: int
    lock: _core.PageLock
    array: object
    holders: set[weakref.ref[Holder]] = field(default_factory=set)

    def is_held(self) -> bool:
        return any(holder() is not None for holder in self.holders.copy())

    def forget(self, holder: weakref.ref[Holder]) -> None:
        self.holders.discard(holder)
        if not self.holders:
            with contextlib.suppress(Error):  # the next call tries again, and can report it
                _unlock_unheld()


_listed: list[_Pages] = []
# Reentrant, as a view's finaliser may run in the middle of a call. Loops under it have functions of their
# own: in Python 3.12 and 3.13, Ctrl-C at a loop's jump back can skip the exit of the `with` around it.
_lock = threading.RLock()


def hold(start: int, size: int, holder: Holder) -> _Pages | None:
    """If a `pin` covers these bytes, they stay locked for as long as `holder` lives."""
    _core.require_driver()  # in a forked child, the lock's owner may be gone
    with _lock:
        return _join(start, size, holder)


def _join(start: int, size: int, holder: Holder) -> _Pages | None:
    for pages in _listed.copy():
        if pages.start <= start and start + size <= pages.start + pages.size:
            pages.holders.add(weakref.ref(holder, pages.forget))
            if pages.lock.is_locked:  # asked last, as the collector may just have freed the other holders
                return pages
    return None


def _unlock_unheld() -> None:
    """What a capture, a failure or Ctrl-C keeps from being unlocked stays listed for the next try."""
    if _core.is_forked() or sys.is_finalizing():  # the lock's owner may be gone
        return
    with _lock:
        _unlock_each_unheld()


def _unlock_each_unheld() -> None:
    for pages in _listed.copy():
        if not pages.is_held():
            pages.lock.unlock()
            if not pages.lock.is_locked:
                with contextlib.suppress(ValueError):  # a finaliser came first
                    _listed.remove(pages)


_core.add_provider(_core.Cost.cache, lambda device: _unlock_unheld())


def kind_of_range(start: int, size: int) -> _core.Kind | None:
    """None is pageable memory. Raises if only a part of the range is pinned."""
    first, last = _core.locate(start), _core.locate(start + size - 1)
    ends_differ = _core.Kind.pinned in (first.kind, last.kind) and first.range_start != last.range_start
    if ends_differ or (first.kind is None and _listed and _has_locked_middle(start, size)):
        raise PartlyPinned("only a part of this array is pinned")
    return first.kind


def _has_locked_middle(start: int, size: int) -> bool:
    return any(start < pages.start < start + size and pages.lock.is_locked for pages in _listed.copy())


class PartlyPinned(BadValue):
    pass


@contextlib.contextmanager
def pin(array: Array) -> Iterator[Array]:
    """Page-locks a host array for the block, so that it copies at the pinned rate.

    Leaving the block waits for the GPU's queued work. An array that is pinned already is left as it is.
    """
    start, size = layout_of(array).extent
    _unlock_unheld()
    block = Holder()
    pages = _lock_pages(array, start, size, block) if size else None
    try:
        yield array
    finally:
        if pages:
            pages.holders.discard(weakref.ref(block))
            _unlock_unheld()  # here and not in a finaliser, which could raise nothing
            if not pages.lock.is_locked:
                in_flight.forget_all_finished()  # so that the array can be closed or resized now


def _lock_pages(array: Any, start: int, size: int, holder: Holder) -> _Pages | None:
    device = _core.device_in_use()
    with _lock:
        if pages := _join(start, size, holder):
            return pages
        kind = kind_of_range(start, size)
        if kind is _core.Kind.pinned:
            return None
        if kind is not None:
            raise BadValue(
                f"only pageable host memory can be pinned, and this array is in {kind.name} memory"
            )
        pages = _Pages(start, size, _core.PageLock(device, start, size), keeper_of(array))
        pages.holders.add(weakref.ref(holder, pages.forget))
        _listed.append(pages)  # first, so that no page is ever locked and not listed
        try:
            pages.lock.lock()
        except Error as error:
            _listed.remove(pages)
            raise type(error)(
                f"the system refused to pin {_core.format_size(size)}: {error}. Read-only and file-backed "
                "memory often can't be pinned; copy it into vrampool.empty(..., kind='pinned')"
            ) from None
        return pages
