"""What CuPy's default pools become. Their base classes keep the arrays made before, and parse limits."""

import contextlib
import gc
import operator
import os
import types
from typing import Any

import cupy

from vrampool import _core
from vrampool._adapters import empty_cache
from vrampool._base.errors import Error, OutOfMemoryError

OWNER = _core.owner("cupy")
_CUDA_ERROR_MEMORY_ALLOCATION = 2
_UNIT = 512
# By device: what CuPy's limit leaves for the pool's blocks.
_allowances: dict[int, int | None] = {}
# The devices whose limit in CuPy is no longer a share of what the watch reports as the card's size.
_has_true_limit: set[int] = set()


def _current_pool() -> _core.Pool:
    return _core.pool(_core.Kind.device, cupy.cuda.runtime.getDevice())


def _pinned_pool() -> _core.Pool:
    return _core.pool(_core.Kind.pinned, 0)


def _rounded(size: int) -> int:
    return size + -size % _UNIT


class SharedPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Its `malloc` is the native allocator."""

    __slots__ = ()

    def used_bytes(self) -> int:
        return _current_pool().used_by(OWNER) + int(super().used_bytes())

    def free_bytes(self) -> int:
        unused, limit = _current_pool().unused + int(super().free_bytes()), int(self.get_limit())
        return min(unused, max(limit - self.used_bytes(), 0)) if limit else unused

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        """The pool stitches its unused memory together, so it counts as one block."""
        return int(self.free_bytes() > 0)

    def free_all_blocks(self, stream: object = None) -> None:
        super().free_all_blocks(stream)
        empty_cache(pool := _current_pool(), _core.cupy_has_freed(pool.device))

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        super().set_limit(size, fraction)
        pool = _current_pool()
        _has_true_limit.add(pool.device)
        if fraction:  # CuPy took its share of the pool's limit, for the card's size
            super().set_limit(int(fraction * pool.capacity))
        self._apply_limit()

    def get_limit(self) -> int:
        if _current_pool().device not in _has_true_limit:
            _has_true_limit.add(_current_pool().device)
            if (text := os.environ.get("CUPY_GPU_MEMORY_LIMIT", "")).endswith("%"):
                self.set_limit(fraction=float(text[:-1]) / 100)
        return int(super().get_limit())

    def _apply_limit(self) -> bool:
        """Arrays from before install() count against it. Returns whether it leaves more than it did."""
        pool, limit = _current_pool(), self.get_limit()
        before = _allowances.get(pool.device)
        now = _allowances[pool.device] = max(limit - super().used_bytes(), 0) if limit else None
        pool.set_owner_limit(OWNER, now)
        return before is not None and (now is None or now > before)

    def _drain(self, device: int | None) -> None:
        """Making a device current would give it a context, so those without one are left alone."""
        devices = range(_core.device_count()) if device is None else [device]
        for number in filter(_core.has_context, devices):
            _core.call_on_device(number, super().free_all_blocks)


class Callbacks:
    """The rare work of bindings/cupy_hook.cpp."""

    def __init__(self, pool: SharedPool) -> None:
        self._pool = pool
        self.memory_hooks = cupy.cuda.memory_hook.get_memory_hooks

    def apply_limit(self) -> None:
        self._pool._apply_limit()

    def make_room_or_raise(self, size: int, message: bytes) -> None:
        pool = self._pool
        if pool._apply_limit():
            return
        if pool.get_limit() and cupy.cuda.MemoryPool.used_bytes(pool):  # older arrays may be garbage
            gc.collect()
            if pool._apply_limit():
                return
        error = cupy.cuda.memory.OutOfMemoryError(size, pool.total_bytes(), pool.get_limit())
        error.args = (f"{error} vrampool is {message.decode(errors='replace')}",)
        raise error

    def allocate_with_hooks(self, size: int) -> Any:
        pool = _current_pool()
        request = {"device_id": pool.device, "size": size, "mem_size": _rounded(size)}
        self._tell("malloc_preprocess", **request)
        reserved, start, identity = pool.reserved, 0, 0
        try:
            pointer = _core.cupy_allocate(size)
            start, identity = pointer.ptr, id(pointer.mem)
            # Only now is it known that the pool had to grow.
            if (growth := pool.reserved - reserved) > 0:
                self._tell("alloc_preprocess", device_id=pool.device, mem_size=growth)
                self._tell("alloc_postprocess", device_id=pool.device, mem_size=growth, mem_ptr=start)
            return pointer
        finally:
            self._tell("malloc_postprocess", **request, mem_ptr=start, pmem_id=identity)

    def tell_of_free(self, event: str, device: int, size: int, start: int, identity: int) -> None:
        self._tell(event, device_id=device, mem_size=size, mem_ptr=start, pmem_id=identity)

    def _tell(self, event: str, **facts: int) -> None:
        for hook in list(self.memory_hooks().values()):
            getattr(hook, event)(**facts)


class _PinnedMemory(cupy.cuda.PinnedMemory):  # type: ignore[misc]
    pool = staticmethod(cupy.get_default_pinned_memory_pool)
    since_trim = types.SimpleNamespace(any_was_freed=False)
    ptr = 0

    def __init__(self, size: int) -> None:
        stream = cupy.cuda.get_current_stream().ptr if size else None  # which may be capturing
        # CuPy keeps a block until its copy has finished, so CuPy may have it again at once.
        block = _core.Allocation(_pinned_pool(), _rounded(size), stream, OWNER, knows_its_uses=True)
        self._block: _core.Allocation | None = block
        self.ptr, self.size = block.ptr, block.nbytes

    def free(self) -> None:
        self.since_trim.any_was_freed |= self.ptr != 0
        self._block, self.ptr, self.size = None, 0, 0

    __del__ = free


class SharedPinnedPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    __slots__ = ()

    def malloc(self, size: int) -> Any:
        if (size := operator.index(size)) < 0:
            raise OverflowError(f"can't pin {size} bytes")
        try:
            return cupy.cuda.PinnedMemoryPointer(_PinnedMemory(size), 0)
        except OutOfMemoryError:
            # For the staging blocks of earlier uploads. Any other stream may never finish.
            with contextlib.suppress(Error):
                _core.Mark(cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr).wait_on_host()
        try:
            return cupy.cuda.PinnedMemoryPointer(_PinnedMemory(size), 0)
        except OutOfMemoryError as shortage:
            # On this error, CuPy uploads straight from pageable memory.
            error = cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
            error.args = (f"{error}. vrampool is {shortage}",)
            raise error from None

    def n_free_blocks(self) -> int:
        return int(_pinned_pool().unused > 0) + int(super().n_free_blocks())

    def free_all_blocks(self) -> None:
        if not _core.capture_is_open():
            self._drain()
        empty_cache(_pinned_pool(), _PinnedMemory.since_trim.any_was_freed)
        _PinnedMemory.since_trim.any_was_freed = False

    def _drain(self) -> None:
        cupy.cuda.alloc_pinned_memory(0)  # first lets go of the staging blocks whose copies have finished
        super().free_all_blocks()
