"""A device array that any library can take over with no copy."""

from typing import Any, NoReturn

from vrampool import _core
from vrampool._base.errors import BadType, BadValue
from vrampool._base.layout import Layout
from vrampool._base.streams import LEGACY, KeptStream, handle_of

_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_DLPACK_NO_ORDERING = -1
_NO_STREAM = KeptStream(None)


class DeviceArray:
    """For `cupy.asarray`, `torch.from_dlpack` and the like. The memory lives as long as any view of it."""

    def __init__(self, owner: object, layout: Layout, device: int, stream: KeptStream = _NO_STREAM) -> None:
        self._left_its_stream = False
        self._owner, self._layout, self._device, self._stream = owner, layout, device, stream

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> Any:
        return self._layout.dtype

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._prepare_for(None)
        layout = self._layout
        return {
            "version": 3,
            "shape": layout.shape,
            "typestr": layout.dtype.str,
            "data": (layout.ptr if layout.nbytes else 0, layout.read_only),
            "strides": None if layout.is_c_contiguous else layout.strides,
            "stream": self._stream.later,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        # The simulated device's memory is the host's, so NumPy can stand in for a GPU library.
        return (_DLPACK_CPU, 0) if _core.is_simulated() else (_DLPACK_CUDA, self._device)

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        ptr, shape, dtype, strides, read_only = self._layout
        if any(stride % dtype.itemsize for stride in strides):
            raise BadValue(
                f"DLPack can't express the strides {strides} for elements of {dtype.itemsize} bytes"
            )
        if any(stride < 0 and length > 1 for length, stride in zip(shape, strides, strict=True)):
            raise BadValue("PyTorch would abort on negative strides in DLPack: use cupy.asarray, or a copy")
        self._prepare_for(None if stream == _DLPACK_NO_ORDERING else handle_of(stream or LEGACY))
        steps = [abs(stride) // dtype.itemsize for stride in strides]
        element = _DLPACK_CODES[dtype.kind], dtype.itemsize * 8
        exporter = _core.dlpack_exporter(
            self, ptr, shape, steps, *element, *self.__dlpack_device__(), read_only
        )
        return exporter.__dlpack__(**options)

    def _prepare_for(self, consumer: int | None) -> None:
        """Orders the consumer's stream, if it is known, after the array's own."""
        own = self._stream
        if own.handle is None or self.nbytes == 0:
            return
        # Nothing binds a consumer to the stream that it names, so the free must outlast every stream.
        _core.record_stream(self._layout.ptr, None)
        if own.later is None:
            _core.Mark(self._device, None).wait_on_host()
        elif consumer is not None and consumer != own.later:
            self._left_its_stream = True
            _core.order_streams(self._device, own.later, consumer)

    def __reduce__(self) -> NoReturn:
        """A copy would have the address, but not keep the memory."""
        raise BadType("this array can't be pickled or deep-copied: use vrampool.copy, or a library's array")

    def __repr__(self) -> str:
        return f"<vrampool array of shape {self.shape} and type {self.dtype} on device {self._device}>"
