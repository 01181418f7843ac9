"""Making arrays from a pool, and telling it about any library's arrays."""

import math
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

from vrampool import _core
from vrampool._arrays.device_array import DeviceArray
from vrampool._arrays.foreign_arrays import block_address
from vrampool._base.arguments import to_count
from vrampool._base.errors import BadValue
from vrampool._base.layout import Layout, host_array, to_dtype
from vrampool._base.streams import handle_of
from vrampool._pool.pools import pool

_MOST_AXES = 32


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex],
    dtype: Any,
    *,
    kind: str = "device",
    device: int | None = None,
    stream: Any = None,
) -> Any:
    """An array with undefined contents.

    Device memory exports DLPack and `__cuda_array_interface__`; pinned and managed memory is a NumPy array.
    """
    lengths, element = _to_shape(shape), to_dtype(dtype)
    if 0 in lengths:  # the strides must still fit
        to_count(math.prod(filter(None, lengths)) * element.itemsize, "the size without its empty axes")
    buffer = pool(kind, device).allocate(math.prod(lengths) * element.itemsize, stream)
    if kind != "device":
        return host_array(buffer, lengths, element)
    layout = Layout.packed(buffer.ptr, lengths, element)
    return DeviceArray(buffer, layout, buffer._pool.device, buffer._stream)


def _to_shape(shape: Any) -> tuple[int, ...]:
    is_sequence = isinstance(shape, Iterable) and not isinstance(shape, str) and getattr(shape, "ndim", 1) > 0
    lengths = tuple(to_count(length, "a length in a shape") for length in (shape if is_sequence else [shape]))
    if len(lengths) > _MOST_AXES:
        raise BadValue(f"a shape has at most {_MOST_AXES} axes, not {len(lengths)}")
    to_count(math.prod(filter(None, lengths)), "the number of elements")
    return lengths


def record_stream(array: Any, stream: Any) -> None:
    """Says that the array is also used on this stream, so that its free waits for the work queued there."""
    handle = None if stream is None else handle_of(stream)
    address = block_address(array)
    if not address or _core.record_stream(address, handle) or _is_freed_after_all_work(address):
        return
    raise BadValue(
        f"the memory at {address:#x} is not a live block of vrampool. Was the array made before install()?"
    )


def _is_freed_after_all_work(address: int) -> bool:
    """RMM's default resource calls cudaFree. Its pools would reuse the bytes unseen."""
    mr: Any = sys.modules.get("rmm.mr")
    is_default = mr and type(mr.get_current_device_resource()) is mr.CudaMemoryResource
    return bool(is_default) and _core.owner_at(address) == "rmm"
