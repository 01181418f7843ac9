"""A block of a pool, owned by a Python object."""

from typing import Any

import numpy
import numpy.typing

from vrampool import _core
from vrampool._base.arguments import Size, to_bytes
from vrampool._base.errors import BadType, BadValue
from vrampool._base.layout import refuse_objects
from vrampool._base.streams import LEGACY, KeptStream, handle_of

PYTHON_OWNER = _core.owner("python")


class Buffer(_core.Allocation):
    """Made by `Pool.allocate`. Freed by `free()`, a `with` block, or its last reference."""

    __module__ = "vrampool"

    def __init__(self, pool: _core.Pool, nbytes: int, stream: Any = None, owner: int = PYTHON_OWNER) -> None:
        self._pool = pool
        self._stream = KeptStream(stream)
        super().__init__(pool, nbytes, self._stream.handle, owner)

    @property
    def device_ptr(self) -> int:
        """The address that a kernel must use, which for pinned memory may differ from `ptr`."""
        if self._pool.kind is _core.Kind.pinned and self.ptr:
            return _core.locate(self.ptr).for_kernels
        return self.ptr

    def free(self, stream: Any = None) -> None:
        """Takes effect after the work queued so far on the buffer's own stream, and on `stream`."""
        self._free(None if stream is None else handle_of(stream))
        self._stream = KeptStream(None)

    def write(self, data: Any, offset: Size = 0) -> None:
        """Copies any bytes-like object in, after the work queued on the buffer's stream, and waits."""
        if isinstance(data, numpy.ndarray):
            refuse_objects(data.dtype)
            if data.dtype.kind in "mM":  # NumPy exports no buffer of times
                data = data.tobytes()
        try:
            view = memoryview(data)
        except (TypeError, ValueError):
            raise BadType(f"write() needs bytes or a host array, not {type(data).__name__}") from None
        source = numpy.frombuffer(view if view.c_contiguous and view.nbytes else view.tobytes(), numpy.uint8)
        self._transfer(source, to_bytes(offset, what="an offset"), writing=True)

    def read(self, nbytes: Size | None = None, offset: Size = 0) -> bytes:
        """Copies bytes out, by default all from `offset` on, after the work queued on the buffer's stream."""
        start = to_bytes(offset, what="an offset")
        count = max(self.nbytes - start, 0) if nbytes is None else to_bytes(nbytes)
        self._check_range("read", start, count)
        result = numpy.empty(count, numpy.uint8)
        self._transfer(result, start, writing=False)
        return result.tobytes()

    def _check_range(self, verb: str, offset: int, count: int) -> None:
        if offset + count > self.nbytes:
            raise BadValue(
                f"can't {verb} {count:,} bytes at offset {offset:,}: that is past the end of this buffer "
                f"of {self.nbytes:,} bytes"
            )

    def _transfer(self, host: numpy.typing.NDArray[numpy.uint8], offset: int, *, writing: bool) -> None:
        is_pinned = self._pool.kind is _core.Kind.pinned
        device, kept = _core.device_in_use() if is_pinned else self._pool.device, self._stream
        inside = self._borrow() + offset  # another thread may call free() during the wait
        try:
            self._check_range("write" if writing else "read", offset, host.nbytes)
            if host.nbytes == 0:
                return
            if kept.later is None:
                _core.await_queued_work(device)
            else:
                _core.Mark(device, kept.later).wait_on_host()
            ends = (inside, host.ctypes.data) if writing else (host.ctypes.data, inside)
            _core.copy_and_wait(device, *ends, host.nbytes, kept.later or LEGACY)
        finally:
            self._give_back()

    def __enter__(self) -> "Buffer":
        _ = self.ptr  # refuses a freed buffer
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_freed:
            self.free()

    def __repr__(self) -> str:
        where = "freed" if self._is_freed else f"at {self.ptr:#x}"
        return (
            f"<vrampool.Buffer of {_core.format_size(self.nbytes)} of {self._pool.kind.name} memory, {where}>"
        )
