"""An array on a device with an optional twin on the host, which knows which of the two is current."""

import contextlib
import importlib
from typing import Any

import numpy
import numpy.typing

from vrampool import _core
from vrampool._arrays.device_array import DeviceArray
from vrampool._arrays.foreign_arrays import BYTE, is_tensor, layout_of, require_plain
from vrampool._arrays.libraries import Library
from vrampool._base.errors import BadType, Error
from vrampool._base.layout import Layout, to_dtype
from vrampool._base.streams import LEGACY
from vrampool._persistent.copy_streams import home_stream, idle_stream
from vrampool._pool.buffer import Buffer
from vrampool._pool.sleep import outside_regions
from vrampool._transfer import in_flight
from vrampool._transfer.copy import copy

_OWNER = _core.owner("persistent")


class Mirrored:
    """Not thread-safe. Its block knows each stream that used it, so its last holder frees it safely."""

    def __init__(self, value: Any, device: int, *, on_host: bool, keep_value: bool) -> None:
        """Takes `value` to the side that is needed first."""
        value, producer = _packed(value, device)
        _, shape, dtype, *_ = layout = layout_of(value)
        self.uploads = self.downloads = 0
        self.order = _core.AccessOrder(device)
        self.device = device
        self._pool = _core.pool(_core.Kind.device, device)
        _core.expect_spills()
        with outside_regions():  # it lasts beyond the call that first uses it
            block = Buffer(self._pool, layout.nbytes, home_stream(device), _OWNER)
        _core.Mark(device, home_stream(device)).wait_on_host()  # in a shortage, the pool makes that one wait
        self._layout = Layout.packed(block.ptr, shape, dtype)
        self._on_device = DeviceArray(block, self._layout, device)
        self._lasting_users: set[int | None] = set()  # any other handle may come to mean another stream
        self._arrays: dict[Library, Any] = {}
        self._is_spilled = False
        self._on_host: numpy.typing.NDArray[Any] | None = None
        self.is_unrecorded = False  # work may be queued that `order` does not know of

        is_host_value = isinstance(value, numpy.ndarray)
        self._host_is_current = on_host and is_host_value
        self._device_is_current = not self._host_is_current
        if not keep_value:
            return
        if self._host_is_current:
            self._host_side()[...] = value
            return
        if producer is not None:
            producer.wait_on_host()
        with idle_stream(device) as stream:
            copy(self._on_device, value, stream=stream)
            _core.Mark(device, stream).wait_on_host()  # the caller may change or free `value`
        in_flight.forget_finished()
        self.uploads = int(is_host_value)

    def array_for(self, library: Library) -> Any:
        if self._is_spilled:
            self._is_spilled = not _core.unspill(self._pool, self._layout.ptr)
        if (array := self._arrays.get(library)) is None:
            array = self._arrays[library] = library.wrap(
                DeviceArray(self._on_device, self._layout, self.device)
            )
        return library.alias(array)

    def spillable_bytes(self) -> int:
        return _core.spillable_bytes(self._layout.ptr)

    def spill(self, timeout: float) -> bool:
        """Leaves the card until its next use. True if it has."""
        try:
            return _core.spill(self._layout.ptr, timeout)
        finally:
            self._is_spilled = True  # perhaps

    def open_on_device(
        self, reads: bool, writes: bool, stream: int | None, follower: int | None = None
    ) -> None:
        """`follower` is a second stream that the access may use."""
        if self.is_unrecorded:
            self._record_late()
        if stream not in self._lasting_users or follower is not None:
            self._record_users({stream} if follower is None else {stream, follower})
        if reads and not self._device_is_current:
            with idle_stream(self.device) if stream is None else contextlib.nullcontext(stream) as copier:
                self._upload(copier)
        self.order.begin(stream, writes)
        if follower is not None and stream is not None:
            _core.order_streams(self.device, stream, follower)
        self._device_is_current = True
        if writes:
            self._host_is_current = False

    def close_on_device(self, wrote: bool, stream: int | None) -> None:
        try:
            self.order.end(stream, wrote)
        except Error:  # such as a capture that has begun meanwhile
            self.is_unrecorded = True

    def open_on_host(self, reads: bool, writes: bool) -> numpy.typing.NDArray[Any]:
        array = self._host_side()
        if reads and not self._host_is_current:
            if self.is_unrecorded:
                self._record_late()
            with idle_stream(self.device) as stream:
                self.order.begin(stream, False)
                self._copy_sides(array, self._on_device, stream)
            self.downloads += 1
        self._host_is_current = True
        if writes:
            self._device_is_current = False
        array = array.view()
        array.flags.writeable = writes
        return array

    def _record_users(self, streams: set[int | None]) -> None:
        for stream in streams if self._layout.nbytes else ():
            _core.record_stream(self._layout.ptr, stream)
        self._lasting_users |= streams & {None, 0, LEGACY}

    def _record_late(self) -> None:
        self.order.end(None, True)
        self.is_unrecorded = False

    def _upload(self, stream: int) -> None:
        self.order.begin(stream, True)
        self.is_unrecorded = True  # stays so if the copy is cut short
        self._copy_sides(self._on_device, self._host_side(), stream)
        try:
            self.order.end(stream, True)
        except Error:
            self._record_late()
        self.is_unrecorded = False
        self.uploads += 1

    def _copy_sides(self, destination: Any, source: Any, stream: int) -> None:
        """The host is done with its side on return, even if the user has pinned it."""
        copy(destination, source, stream=stream)
        if _core.locate(self._host_side().ctypes.data).kind is not None:
            _core.Mark(self.device, stream).wait_on_host()

    def _host_side(self) -> numpy.typing.NDArray[Any]:
        """Pageable, because libraries copy pinned arrays in the background, unseen by us."""
        if self._on_host is None:
            self._on_host = numpy.empty(self._layout.shape, self._layout.dtype)
        return self._on_host


def _packed(value: Any, device: int) -> tuple[Any, _core.Mark | None]:
    """The value as a C-contiguous NumPy or device array, and the work that must finish before it is read."""
    if isinstance(value, Buffer):
        return numpy.frombuffer(value.read(), BYTE), None
    if isinstance(value, numpy.ndarray) and hasattr(value, "mask"):
        raise BadType("a variable can't keep a mask: return the masked array's filled()")
    if is_tensor(value):
        require_plain(value)
        to_dtype(value.dtype)
        value = value.detach().resolve_conj().resolve_neg().contiguous()
        if not value.is_cuda:
            return value.numpy(), None
        stream = importlib.import_module("torch").cuda.current_stream(value.device)
        return value, _core.Mark(value.device.index, stream.cuda_stream)
    if not hasattr(value, "__cuda_array_interface__"):
        try:
            value = numpy.asarray(value, order="C")
        except (TypeError, ValueError) as error:
            raise BadType(
                f"the initialiser must return an array, not {type(value).__name__}: {error}"
            ) from None
        to_dtype(value.dtype)
        return value, None

    to_dtype(layout_of(value).dtype)
    if type(value).__module__.partition(".")[0] == "cupy":
        value = importlib.import_module("cupy").asarray(value, order="C")
    layout = layout_of(value)
    if not layout.is_c_contiguous:
        return _pack_on_host(value, layout, device), None
    home = _core.locate(layout.ptr).device if layout.nbytes else device
    return value, _core.Mark(home, value.__cuda_array_interface__.get("stream"))


def _pack_on_host(value: Any, layout: Layout, device: int) -> numpy.typing.NDArray[Any]:
    """For a library that offers no way to do it on the device."""
    start, size = layout.extent
    everything = numpy.empty(size, BYTE)
    copy(everything, DeviceArray(value, Layout.packed(start, (size,), BYTE), device))
    return numpy.ndarray(
        layout.shape, layout.dtype, everything.data, layout.ptr - start, layout.strides
    ).copy()
