"""Pinned and managed memory as the device sees it."""

from typing import Any

from vrampool import _core
from vrampool._arrays.device_array import DeviceArray
from vrampool._arrays.foreign_arrays import keeper_of, layout_of
from vrampool._arrays.libraries import library_named
from vrampool._base.arguments import to_choice, to_device
from vrampool._base.errors import BadValue
from vrampool._base.layout import to_dtype
from vrampool._base.streams import LEGACY, handle_of
from vrampool._transfer import pinning


def device_view(array: Any, library: str | None = None) -> Any:
    """A device array on the same pinned or managed memory, which lives as long as any view of it."""
    wrap, layout = library_named(library).wrap, layout_of(array)
    to_dtype(layout.dtype)
    start, size = layout.extent
    if size == 0:
        return wrap(DeviceArray(array, layout._replace(ptr=0), _core.current_device()))
    pinning.hold(start, size, holder := pinning.Holder())  # first, or a pin could end after the check
    kind = pinning.kind_of_range(start, size)
    if kind not in (_core.Kind.pinned, _core.Kind.managed):
        raise BadValue(
            f"device_view needs pinned or managed memory, and this array is in {_name_of(kind)} memory. "
            "Make it with vrampool.empty(..., kind='pinned'), or use vrampool.pin"
        )
    for_kernels = layout._replace(ptr=_core.locate(layout.ptr).for_kernels)
    return wrap(DeviceArray((keeper_of(array), holder), for_kernels, _core.current_device()))


def prefetch(array: Any, to: int | str, *, stream: Any = None) -> None:
    """Starts moving managed memory to "host", to the current "device", or to a device's number.

    With no stream, it waits for the move.
    """
    location, handle = _to_location(to), LEGACY if stream is None else handle_of(stream)
    start, size = _managed_extent(array, "prefetch")
    if size:
        device = _core.device_in_use() if location == _core.HOST else location
        _core.prefetch(device, start, size, location, handle)
        if stream is None:
            _core.Mark(device, handle).wait_on_host()


def advise(array: Any, advice: str, *, device: int | str | None = None) -> None:
    """Tells the driver how managed memory will be used. `device` is a number, or "host"."""
    hint = _core.Advice[to_choice(advice, "advice", tuple(_core.Advice.__members__))]
    location = _to_location("device" if device is None else device)
    start, size = _managed_extent(array, "advise")
    if size:
        _core.advise(_core.device_in_use(), start, size, hint, location)


def _to_location(location: object) -> int:
    if isinstance(location, str) or location is None:
        return (
            _core.HOST
            if to_choice(location, "place", ("host", "device")) == "host"
            else _core.current_device()
        )
    return to_device(location)


def _managed_extent(array: Any, call: str) -> tuple[int, int]:
    start, size = layout_of(array).extent
    if size and (kind := _core.locate(start).kind) is not _core.Kind.managed:
        raise BadValue(f"{call} needs managed memory, and this array is in {_name_of(kind)} memory")
    return start, size


def _name_of(kind: _core.Kind | None) -> str:
    return kind.name if kind else "pageable"
