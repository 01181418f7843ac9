"""Numba: a memory manager plug-in for device, pinned, mapped and managed arrays. It names no stream."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import numba_cuda
from cuda.bindings.driver import CUdeviceptr, CUresult
from numba.cuda.core import config
from numba.cuda.cudadrv import driver

from vrampool import _core
from vrampool._adapters import empty_cache, require_version, statuses
from vrampool._base.errors import Error, OutOfMemoryError

require_version("numba-cuda", numba_cuda.__version__, (0, 30), (0, 30))
if config.ENABLE_CUDASIM:
    raise Error("NUMBA_ENABLE_CUDASIM keeps it off the GPU")

_OWNER = _core.owner("numba")
_WORTH_A_WAIT = 4 << 20


def check() -> None:
    if any(device.primary_context for device in driver.driver.list_devices()):
        raise Error("Numba has initialised CUDA already: call install() before its first use of the GPU")
    is_default = driver._memory_manager in (None, driver.NumbaCUDAMemoryManager)
    if not is_default or config.CUDA_MEMORY_MANAGER != "default":
        raise Error("the program gave Numba another memory manager already")


def is_hooked() -> bool:
    contexts = filter(None, (device.primary_context for device in driver.driver.list_devices()))
    managers = [type(context.memory_manager) for context in contexts] or [driver._memory_manager]
    return any(manager and issubclass(manager, PoolManager) for manager in managers)


def hook() -> tuple[str, str]:
    from numba.cuda.cudadrv.devicearray import DeviceNDArrayBase

    driver.set_memory_manager(PoolManager)
    # Each new context calls this, just before it takes its manager.
    driver._ensure_memory_manager = statuses.watching("numba", driver._ensure_memory_manager)
    _core.leave_waiting_to(_OWNER)
    driver.Device.reset = _reset_but_keep_context
    driver.device_extents = _within_the_pool(driver.device_extents)
    DeviceNDArrayBase._cuda_memsize_ = _OwnSize()
    return "pooled", "its arrays come from the pool"


def _reset_but_keep_context(device: Any) -> None:
    """`cuda.close()` would destroy the context, and the pool would go on handing out what was in it."""
    if device.primary_context is not None:
        device.primary_context.reset()


class _OwnSize:
    """Where `device_memory_size` looks first. The driver would give the size of a page or a slab."""

    def __get__(self, array: Any, owner: object = None) -> int | None:
        if array is None or not (_allocation_under(array) or _core.pool_holding(_start_of(array))):
            return None
        return int(array.gpu_data.size)


def _start_of(memory: Any) -> int:
    return int(driver.device_pointer(memory) or 0)


def _allocation_under(memory: Any) -> Any:
    """What our manager gave, of which this array or pointer is all or a part. None for other memory."""
    owner = getattr(getattr(memory, "gpu_data", memory), "owner", None)
    return owner if isinstance(getattr(owner, "owned", None), _Block) else None


def _within_the_pool(device_extents: Callable[[Any], tuple[int, int]]) -> Callable[[Any], tuple[int, int]]:
    @functools.wraps(device_extents)
    def extents(devmem: Any) -> tuple[int, int]:
        start, allocation = _start_of(devmem), _allocation_under(devmem)
        is_on_host = allocation is not None and not isinstance(allocation, PoolPointer)
        # A slab of device memory keeps the driver's answer, since offsets into an IPC handle count from it.
        if not (is_on_host or _core.is_on_mapped_pages(start)):
            return device_extents(devmem)
        if allocation is None:  # another library's block
            return start, start + getattr(devmem, "gpu_data", devmem).size
        return int(allocation.device_pointer), int(allocation.device_pointer) + allocation.size

    return extents


def _owned(memory: Any) -> Any:
    """Only this wrapper serves as a host buffer, and its own reference to the memory is weak."""
    wrapper = memory.own()
    wrapper.kept_alive = memory
    return wrapper


class _Deallocations(driver._PendingDeallocs):  # type: ignore[misc]
    """Numba gathers its frees here, and waits for the device only when it flushes them. So does this."""

    def __init__(self, pool: _core.Pool) -> None:
        super().__init__(pool.capacity)
        self.pools = {pool.kind: pool}
        self.unawaited = 0  # bytes
        self._device = pool.device

    def add_item(self, dtor: Callable[[Any], None], handle: Any, size: int = 0) -> None:
        self._cons.append((dtor, handle, size))
        self._size += size
        if len(self._cons) > config.CUDA_DEALLOCS_COUNT or self._size > self._max_pending_bytes:
            self._flush()

    def clear(self) -> None:
        """Programs call it to give their dropped arrays back to the driver."""
        if self.is_disabled:
            return
        has_freed = len(self) > 0
        self._flush()
        for pool in list(self.pools.values()):
            empty_cache(pool, has_freed)

    def _flush(self) -> None:
        super().clear()
        if self.is_disabled or self.unawaited < _WORTH_A_WAIT:
            return
        self.unawaited = 0
        with contextlib.suppress(Error):  # in a capture, the pool grows instead
            for pool in list(self.pools.values()):
                _core.fence_ahead(pool)
            _core.Mark(self._device, None).wait_on_host()


class _Block:
    """Goes back with its last reference. Numba's finalizers would run at exit, while arrays are in use."""

    allocation: _core.Allocation | None = None

    def __init__(self, pool: _core.Pool, size: int, deallocations: _Deallocations, weight: int) -> None:
        """`weight` is what Numba counts towards flushing its list."""
        self._deallocations, self._size, self._weight = deallocations, size, weight
        try:
            self.allocation = _core.Allocation(pool, size, None, _OWNER)
        except OutOfMemoryError as error:
            raise driver.CudaAPIError(CUresult.CUDA_ERROR_OUT_OF_MEMORY, f"vrampool is {error}") from None
        self.ptr = self.allocation.ptr

    def free(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.allocation is None or is_exiting():
            return
        self.allocation = None
        self._deallocations.unawaited += self._size
        self._deallocations.add_item(_went_to_the_pool, self.ptr, self._weight)

    __del__ = free


def _went_to_the_pool(start: int) -> None:
    """In Numba's list, this stands where cuMemFree would."""


class PoolPointer(driver.MemoryPointer):  # type: ignore[misc]
    def __init__(self, context: Any, block: _Block, size: int) -> None:
        super().__init__(context, CUdeviceptr(block.ptr), size)
        self.owned, self.is_managed = block, True

    def own(self) -> "PoolPointer":
        return self

    def free(self) -> None:
        if self.owned.allocation is None:
            raise RuntimeError("this memory was freed already")
        self.owned.allocation._free(None)  # which raises what the debug mode finds
        self.owned.free()


class PoolManager(driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1

    def __init__(self, *, context: Any) -> None:
        super().__init__(context=context)
        if context is not None:  # Numba makes one without, to read its version
            # A context that the program wraps by itself may name its device as the driver does.
            self._pool = _core.pool(_core.Kind.device, int(getattr(context.device, "id", context.device)))
            self.deallocations = _Deallocations(self._pool)

    def initialize(self) -> None:
        """Numba calls this before every operation, and there is nothing to prepare."""

    def memalloc(self, size: int) -> PoolPointer:
        return PoolPointer(self.context, _Block(self._pool, size, self.deallocations, size), size)

    def memhostalloc(self, size: int, mapped: bool = False, portable: bool = False, wc: bool = False) -> Any:
        if wc:  # the pool has no write-combined memory
            return super().memhostalloc(size, mapped, portable, wc)
        block = self._take_on_host(_core.Kind.pinned, size, size if mapped else 0)
        if mapped:
            return _owned(driver.MappedMemory(self.context, block.ptr, size, owner=block))
        return driver.PinnedMemory(self.context, block.ptr, size, owner=block)

    def memallocmanaged(self, size: int, attach_global: bool) -> Any:
        if not attach_global:  # the pool's managed memory is attached to every stream
            return super().memallocmanaged(size, attach_global)
        block = self._take_on_host(_core.Kind.managed, size, size)
        return _owned(driver.ManagedMemory(self.context, CUdeviceptr(block.ptr), size, owner=block))

    def _take_on_host(self, kind: _core.Kind, size: int, weight: int) -> _Block:
        pool = self.deallocations.pools[kind] = _core.pool(kind, self._pool.device)
        # Numba refuses a host buffer at address 0, even an empty one.
        return _Block(pool, size or 1, self.deallocations, weight)

    def get_memory_info(self) -> Any:
        """What is free is what Numba could get."""
        pool = self._pool
        free, total = _core.device_memory(pool.device)
        free += pool.unused
        if (limit := pool.limit()) is not None:
            free = min(free, limit - pool.in_use)
        # Overflow counts as in use or unused, and lies beyond both bounds.
        return driver.MemoryInfo(free=max(0, min(free, total)), total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        start = int(memory.device_pointer)
        if (obstacle := _core.start_watch()) and _core.is_on_mapped_pages(start):
            raise Error(
                f"can't make an IPC handle for the pool's mapped pages without the watch: {obstacle}. "
                "Start this process with VRAMPOOL_MAPPING=slabs"
            )
        handle = super().get_ipc_handle(memory)
        # A handle opens at the start of its block, and this may be a view into another library's.
        handle.offset = start - int(driver.driver.cuMemGetAddressRange(start)[0])
        return handle

    def reset(self) -> None:
        """Gives back what is unused. Live arrays stay valid."""
        super().reset()
        self._pool.trim(_core.Trim.to_floor)
