"""CuPy: a native allocator hook, and a default pool that answers from ours."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import cupy

from vrampool import _core
from vrampool._adapters import require_version
from vrampool._base.errors import Error, OutOfMemoryError

_OWNER = _core.owner("cupy")
_CUDA_ERROR_MEMORY_ALLOCATION = 2


def check() -> None:
    require_version("CuPy", cupy.__version__, (14,), (14,))
    own_pool = cupy.get_default_memory_pool()
    if cupy.cuda.runtime.is_hip:
        raise Error("this build of CuPy is for ROCm")
    if cupy.cuda.get_allocator() != own_pool.malloc:
        raise Error("the program gave CuPy another allocator already")


def is_hooked() -> bool:
    return isinstance(cupy.get_default_memory_pool(), SharedPool)


def hook() -> tuple[str, str]:
    from cupy_backends.cuda import stream as current_streams

    own_pool = cupy.get_default_memory_pool()
    shared = SharedPool(own_pool, current_streams.__pyx_capi__["get_stream_ptr"])
    stream_class = cupy.cuda.stream._BaseStream
    stream_class.begin_capture = _announcing(stream_class.begin_capture)
    cupy.cuda.set_allocator(shared.allocator.malloc)
    cupy._default_memory_pool = shared
    cupy._default_pinned_memory_pool = pinned = SharedPinnedPool(cupy.get_default_pinned_memory_pool())
    cupy.cuda.set_pinned_memory_allocator(pinned.malloc)
    _core.add_provider(_core.Cost.cache, shared.drain_own_pool)
    _core.add_provider(_core.Cost.cache, lambda device: pinned.drain())
    _core.add_provider(_core.Cost.workspace, lambda device: _drop_fft_plans())
    return "pooled", "its arrays come from the pool"


def _drop_fft_plans() -> None:
    if "cupy.cuda.cufft" in sys.modules:
        cupy.fft.config.get_plan_cache().clear()


def _current_pool() -> _core.Pool:
    return _core.pool(_core.Kind.device, cupy.cuda.runtime.getDevice())


class SharedPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Stands in for CuPy's default pool. That one keeps the arrays made before, and parses limits."""

    def __init__(self, own_pool: Any, current_stream: object) -> None:
        super().__init__()
        self._own_pool = own_pool
        hook = _core.cupy_hook(current_stream, _OWNER, lambda device: self._apply_limit(), self._make_error)
        self.allocator = cupy.cuda.CFunctionAllocator(*hook, self)

    def malloc(self, size: int) -> Any:
        return self.allocator.malloc(size)

    def used_bytes(self) -> int:
        return _current_pool().used_by(_OWNER) + int(self._own_pool.used_bytes())

    def free_bytes(self) -> int:
        return _current_pool().unused + int(self._own_pool.free_bytes())

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        """The pool stitches its unused memory together, so it counts as one block."""
        return int(self.free_bytes() > 0)

    def free_all_blocks(self, stream: object = None) -> None:
        self._own_pool.free_all_blocks()
        _current_pool().trim(_core.Trim.to_floor)

    def get_limit(self) -> int:
        return int(self._own_pool.get_limit())

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        self._own_pool.set_limit(size, fraction)
        self._apply_limit()

    def drain_own_pool(self, device: int | None) -> None:
        """Making a device current would give it a context, so those without one are left alone."""
        current = cupy.cuda.runtime.getDevice()
        devices = range(_core.device_count()) if device is None else [device]
        try:
            for number in filter(_core.has_context, devices):
                cupy.cuda.runtime.setDevice(number)
                self._own_pool.free_all_blocks()
        finally:
            if cupy.cuda.runtime.getDevice() != current and _core.has_context(current):
                cupy.cuda.runtime.setDevice(current)

    def _apply_limit(self) -> None:
        _current_pool().set_owner_limit(_OWNER, self.get_limit() or None)

    def _make_error(self, size: int, device: int, message: bytes) -> Any:
        error = cupy.cuda.memory.OutOfMemoryError(size, self.total_bytes(), self.get_limit())
        error.args = (f"{error} vrampool is {message.decode(errors='replace')}",)
        return error


class _PinnedBlock(_core.Allocation):
    @property
    def size(self) -> int:
        return self.nbytes


class SharedPinnedPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    """Stands in for CuPy's default pinned pool."""

    def __init__(self, own_pool: Any) -> None:
        super().__init__()
        self._own_pool = own_pool

    def malloc(self, size: int) -> Any:
        try:
            return self._take(size)
        except OutOfMemoryError:
            # CuPy keeps each upload's staging block until it sees that the copy has finished.
            with contextlib.suppress(Error):
                _core.Mark(cupy.cuda.runtime.getDevice(), None).wait_on_host()
        try:
            return self._take(size)
        except OutOfMemoryError as shortage:
            # On this error, CuPy uploads straight from pageable memory.
            error = cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
            error.args = (f"{error}. vrampool is {shortage}",)
            raise error from None

    def n_free_blocks(self) -> int:
        return int(_core.pool(_core.Kind.pinned, 0).unused > 0)

    def free_all_blocks(self) -> None:
        if not _core.capture_is_open():
            self.drain()
        _core.pool(_core.Kind.pinned, 0).trim(_core.Trim.to_floor)

    def drain(self) -> None:
        cupy.cuda.alloc_pinned_memory(0)  # first lets go of the staging blocks whose copies have finished
        self._own_pool.free_all_blocks()

    def _take(self, size: int) -> Any:
        stream = cupy.cuda.get_current_stream().ptr if size else None  # which may be capturing
        block = _PinnedBlock(_core.pool(_core.Kind.pinned, 0), size, stream, _OWNER)
        return cupy.cuda.PinnedMemoryPointer(block, 0)


def _announcing(begin_capture: Callable[..., None]) -> Callable[..., None]:
    """CuPy tells no allocator of a capture, and a fence from another stream would invalidate it."""

    @functools.wraps(begin_capture)
    def announced(self: Any, *arguments: Any, **keywords: Any) -> None:
        _core.announce_capture(self.ptr)
        try:
            begin_capture(self, *arguments, **keywords)
            _core.notice_capture(self.ptr)
        finally:
            _core.withdraw_capture(self.ptr)

    return announced
