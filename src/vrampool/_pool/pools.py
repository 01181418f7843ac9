"""The pools, one per kind and device."""

from typing import Any

from vrampool import _core
from vrampool._base.arguments import Size, to_bytes, to_device, to_kind, to_seconds
from vrampool._base.tables import Row, as_html, as_text
from vrampool._pool import limits
from vrampool._pool.buffer import Buffer
from vrampool._pool.idle_release import IdleRelease
from vrampool._pool.stats import FrozenBytes, Stats, count_outside


class Pool:
    """One kind of memory on one device, shared by the whole process. `vrampool.pool()` returns it."""

    __module__ = "vrampool"
    __slots__ = ("_idle_release", "_native")

    def __init__(self, native: _core.Pool) -> None:
        self._native = native
        self._idle_release = IdleRelease(native)

    @property
    def reserved(self) -> int:
        """Bytes held from the driver."""
        return self._native.reserved

    @property
    def in_use(self) -> int:
        """Bytes in live blocks, each rounded up to 512."""
        return self._native.in_use

    @property
    def unused(self) -> int:
        """Reserved bytes that are in no live block."""
        return self._native.unused

    @property
    def limit(self) -> int | None:
        """The cap on `reserved`, overflow apart. Set it to a size, a percentage or None."""
        return self._native.limit()

    @limit.setter
    def limit(self, limit: Size | None) -> None:
        self._native.set_limit(None if limit is None else to_bytes(limit, self._native.capacity, "a limit"))
        if self._native.kind is _core.Kind.device:
            limits.announce()

    @property
    def overflow(self) -> int | None:
        """Host memory to grow into when the card or the limit is full. Set it to a size or None."""
        return self._native.overflow() or None

    @overflow.setter
    def overflow(self, size: Size | None) -> None:
        self._native.set_overflow(0 if size is None else to_bytes(size, self._native.capacity, "an overflow"))

    @property
    def release_after(self) -> float | None:
        """Seconds with no allocation and no free, after which unused memory goes back. None is never."""
        return self._idle_release.seconds

    @release_after.setter
    def release_after(self, seconds: float | None) -> None:
        if seconds is not None:
            to_seconds(seconds, "release_after")
        self._idle_release.set(seconds)

    def allocate(self, nbytes: Size, stream: Any = None) -> Buffer:
        """A block that is usable in the order of `stream`, or with none, on any stream at once."""
        return Buffer(self._native, to_bytes(nbytes, self._native.capacity), stream)

    def reserve(self, size: Size) -> None:
        """Grows the pool to this size now, and keeps it so until `free_unused()`."""
        self._native.reserve(to_bytes(size, self._native.capacity))

    def stats(self) -> Stats:
        fields = self._native.statistics()
        fields["outside"] = count_outside(self._native.kind, self._native.device)
        fields.update({name: FrozenBytes(value) for name, value in fields.items() if isinstance(value, dict)})
        return Stats(**fields)

    def reset_peaks(self) -> None:
        self._native.reset_peaks()

    def free_unused(self) -> Stats:
        """Waits for pending frees, then gives back every wholly unused page."""
        _core.reclaim(_core.Cost.cache)
        self._native.trim(_core.Trim.all)
        return self.stats()

    def _table(self) -> tuple[str, list[Row]]:
        native, limit = self._native, self.limit
        where = "" if native.kind is _core.Kind.pinned else f" on device {native.device}"
        rows = [Row("limit", "none" if limit is None else _core.format_size(limit)), *self.stats()._rows()]
        return f"vrampool.Pool of {native.kind.name} memory{where}", rows

    def __repr__(self) -> str:
        return as_text(*self._table())

    def _repr_html_(self) -> str:
        return as_html(*self._table())


_pools: dict[tuple[_core.Kind, int], Pool] = {}


def pool(kind: str = "device", device: int | None = None) -> Pool:
    """The shared pool of this kind on this device, by default the current one."""
    native = _core.pool(to_kind(kind), to_device(device))
    key = (native.kind, native.device)
    return _pools.get(key) or _pools.setdefault(key, Pool(native))


def stats(kind: str = "device", device: int | None = None) -> Stats:
    """What the pool holds now."""
    return pool(kind, device).stats()


def free_unused() -> Stats:
    """Trims every pool. Returns the current device's statistics."""
    _core.reclaim(_core.Cost.cache)
    for native in _core.existing_pools():
        native.trim(_core.Trim.all)
    return stats()


def device_memory(device: int | None = None) -> tuple[int, int]:
    """The device's free and total bytes, as the driver reports them."""
    return _core.device_memory(to_device(device))
