"""What a pool holds at one moment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from vrampool import _core
from vrampool._base.tables import Row, as_html, as_text, largest_first

# For a library that had memory before the watch began: from the kind, the device and the bytes that the
# watch has counted, to all that it holds beside the pool.
late_joiners: dict[str, Callable[[_core.Kind, int, int], int]] = {}


class FrozenBytes(dict[str, int]):
    """A real dict, so that it pickles and goes into JSON."""

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("Stats are frozen")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type, tuple[dict[str, int]]]:
        return FrozenBytes, (dict(self),)


@dataclass(frozen=True, repr=False)
class Stats:
    """All in bytes, but for `driver_calls`."""

    __module__ = "vrampool"

    reserved: int
    in_use: int
    unused: int
    pending: int
    peak_reserved: int
    peak_in_use: int
    by_library: dict[str, int]
    outside: dict[str, int]
    driver_calls: int
    by_region: dict[str, int] = field(default_factory=FrozenBytes)
    asleep: int = 0
    overflow: int = 0
    immovable: dict[str, int] = field(default_factory=FrozenBytes)

    def _rows(self) -> list[Row]:
        size = _core.format_size
        return [
            Row("reserved", size(self.reserved), f"peak {size(self.peak_reserved)}"),
            *[Row("overflow", size(self.overflow), "in host memory", is_part=True)] * bool(self.overflow),
            Row("in use", size(self.in_use), f"peak {size(self.peak_in_use)}"),
            *(Row(name, size(nbytes), is_part=True) for name, nbytes in largest_first(self.by_library)),
            Row("unused", size(self.unused)),
            Row("pending", size(self.pending), is_part=True),
            *[Row("asleep", size(self.asleep), "off the card")] * bool(self.asleep),
            *(
                Row(why, size(nbytes), "can't leave the card")
                for why, nbytes in largest_first(self.immovable)
            ),
            *(Row(name, size(nbytes), "in this region") for name, nbytes in largest_first(self.by_region)),
            *(Row(name, size(nbytes), "outside the pool") for name, nbytes in largest_first(self.outside)),
            Row("driver calls", f"{self.driver_calls:,}"),
        ]

    def __repr__(self) -> str:
        return as_text("vrampool.Stats", self._rows())

    def _repr_html_(self) -> str:
        return as_html("vrampool.Stats", self._rows())


def count_outside(kind: _core.Kind, device: int) -> dict[str, int]:
    counts = _core.outside(kind, device)
    for library, count in list(late_joiners.items()):
        counts[library] = count(kind, device, counts.get(library, 0))
    return {library: nbytes for library, nbytes in counts.items() if nbytes}
