"""Copying between any two contiguous arrays."""

import contextlib
import ctypes
from typing import Any, NamedTuple

from vrampool import _core
from vrampool._arrays.foreign_arrays import BYTE, block_address, keeper_of, layout_of
from vrampool._base.errors import BadValue, Error, OutOfMemoryError
from vrampool._base.layout import Layout
from vrampool._base.streams import LEGACY, PER_THREAD, handle_of
from vrampool._pool.buffer import Buffer
from vrampool._transfer import in_flight
from vrampool._transfer.pinning import PartlyPinned, kind_of_range
from vrampool._transfer.staging import Staging

# Below this, starting threads costs more than staging gains.
_WORTH_STAGING = 16 << 20


class _End(NamedTuple):
    ptr: int
    kind: _core.Kind | None  # None is pageable memory
    is_partly_pinned: bool = False  # which the driver refuses to copy

    @property
    def is_on_device(self) -> bool:
        return self.kind in (_core.Kind.device, _core.Kind.managed)


def copy(destination: Any, source: Any, *, stream: Any = None) -> None:
    """Copies between contiguous arrays of any library, on the host or a device.

    With a stream, the copy is in that stream's order alone. With none, it follows all the work queued on
    every device, and has finished when the call returns.
    """
    handle = None if stream is None else handle_of(stream)
    with contextlib.ExitStack() as borrowed:
        for array in (destination, source):
            if isinstance(array, Buffer):  # another thread may free it during a wait
                array._borrow()
                borrowed.callback(array._give_back)
        to, origin = layout_of(destination), layout_of(source)
        _check_match(to, origin)
        if to.nbytes and to.ptr != origin.ptr:
            _copy([destination, source], _end_of(to), _end_of(origin), to.nbytes, handle)


def _check_match(to: Layout, origin: Layout) -> None:
    if to.nbytes != origin.nbytes:
        raise BadValue(
            f"can't copy {origin.nbytes:,} bytes into {to.nbytes:,}: the arrays' sizes must be equal"
        )
    for name, layout in [("destination", to), ("source", origin)]:
        if not (layout.is_c_contiguous or layout.is_f_contiguous):
            raise BadValue(
                f"the {name} is not contiguous: its shape is {layout.shape}, with strides {layout.strides}"
            )
    if to.read_only:
        raise BadValue("the destination is read-only")
    if to.nbytes and 0 < abs(to.ptr - origin.ptr) < to.nbytes:
        raise BadValue("the source and the destination overlap")
    if any(layout.dtype == BYTE and len(layout.shape) == 1 for layout in (to, origin)):
        return  # plain bytes go with anything
    if to.dtype != origin.dtype:
        raise BadValue(
            f"copy does not convert {origin.dtype} to {to.dtype}: convert it, or view one as flat uint8"
        )
    both_f = to.is_f_contiguous and origin.is_f_contiguous and to.shape == origin.shape
    if not (both_f or (to.is_c_contiguous and origin.is_c_contiguous)):
        raise BadValue("the arrays' elements lie in different orders: make both C-contiguous")


def _end_of(layout: Layout) -> _End:
    try:
        return _End(layout.ptr, kind_of_range(layout.ptr, layout.nbytes))
    except PartlyPinned:
        return _End(layout.ptr, None, is_partly_pinned=True)


def _copy(arrays: list[Any], to: _End, origin: _End, size: int, stream: int | None) -> None:
    devices = [_core.locate(end.ptr).device for end in (to, origin) if end.is_on_device] or [
        _core.device_in_use()
    ]
    device, source_device = devices[0], devices[-1]
    keepers = [keeper_of(array) for array in arrays]
    foreign = []
    # Each device has its own default stream. The copy runs on the destination's, and is ordered on both.
    is_on_two_streams = stream in (LEGACY, PER_THREAD) and source_device != device
    if stream is None:
        _core.await_queued_work(device)
    elif _core.is_capturing(stream):
        if None in (to.kind, origin.kind):
            raise Error("a graph can't capture a copy of pageable memory: use a pinned array")
        _record_use(arrays, (to, origin), None if is_on_two_streams else stream)
        _core.copy(device, to.ptr, origin.ptr, size, stream)
        return
    else:
        foreign = _record_use(arrays, (to, origin), stream)
    stream, wait = stream or LEGACY, stream is None
    try:
        if is_on_two_streams:
            _core.Mark(source_device, stream).wait_on_stream(device, stream)
        _move(device, to, origin, size, stream, keepers, wait=wait)
        if is_on_two_streams:
            _core.Mark(device, stream).wait_on_stream(source_device, stream)
        if foreign:
            in_flight.keep_until(_core.Mark(device, stream), foreign)
    except BaseException:
        # Nothing else keeps the arrays for what has been queued so far.
        with contextlib.suppress(Error):
            _core.synchronize(device, stream)
        raise
    in_flight.forget_finished()


def _record_use(arrays: list[Any], ends: tuple[_End, _End], stream: int | None) -> list[object]:
    """Tells the pool of its own blocks, and returns what holds the memory of other allocators."""
    pairs = zip(arrays, ends, strict=True)
    return [
        keeper_of(array)
        for array, end in pairs
        if end.kind and not _core.record_stream(block_address(array), stream)
    ]


def _move(
    device: int, to: _End, origin: _End, size: int, stream: int, keepers: object, *, wait: bool
) -> None:
    is_pageable = None in (to.kind, origin.kind)
    is_on_host = not (to.is_on_device or origin.is_on_device)
    # Before the host touches an array, a queued copy may still use it: anyone may have pinned its middle.
    if is_pageable and is_on_host:
        _core.Mark(device, stream).wait_on_host()
        ctypes.memmove(to.ptr, origin.ptr, size)
    elif is_pageable and (staging := _staging_for(device, to, origin, size, stream)):
        if to.is_on_device:
            _core.Mark(device, stream).wait_on_host()
            staging.upload(to.ptr, origin.ptr, keepers)
        else:
            staging.download(to.ptr, origin.ptr, keepers)
    else:
        (_core.copy_and_wait if wait else _core.copy)(device, to.ptr, origin.ptr, size, stream)


def _staging_for(device: int, to: _End, origin: _End, size: int, stream: int) -> Staging | None:
    if to.is_partly_pinned or origin.is_partly_pinned:
        return Staging(device, size, stream)
    if size >= _WORTH_STAGING:
        with contextlib.suppress(OutOfMemoryError):  # the driver's own way is only slower
            return Staging(device, size, stream)
    return None
