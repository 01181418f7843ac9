"""Numba: a memory manager plug-in for device, pinned, mapped and managed arrays. It names no stream."""

from typing import Any

import numba_cuda
from cuda.bindings.driver import CUdeviceptr, CUresult
from numba.cuda.core import config
from numba.cuda.cudadrv import driver

from vrampool import _core
from vrampool._adapters import require_version
from vrampool._base.errors import Error, OutOfMemoryError

require_version("numba-cuda", numba_cuda.__version__, (0, 30), (0, 30))
if config.ENABLE_CUDASIM:
    raise Error("NUMBA_ENABLE_CUDASIM keeps it off the GPU")

_OWNER = _core.owner("numba")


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
    driver.set_memory_manager(PoolManager)
    driver.Device.reset = _reset_but_keep_context
    return "pooled", "its arrays come from the pool"


def _reset_but_keep_context(device: Any) -> None:
    """`cuda.close()` would destroy the context, and the pool would go on handing out what was in it."""
    if device.primary_context is not None:
        device.primary_context.reset()


def _take(pool: _core.Pool, size: int) -> _core.Allocation:
    try:
        return _core.Allocation(pool, size, None, _OWNER)
    except OutOfMemoryError as error:
        raise driver.CudaAPIError(CUresult.CUDA_ERROR_OUT_OF_MEMORY, f"vrampool is {error}") from None


def _owned(memory: Any) -> Any:
    """Only this wrapper serves as a host buffer, and its own reference to the memory is weak."""
    wrapper = memory.own()
    wrapper.kept_alive = memory
    return wrapper


class PoolPointer(driver.MemoryPointer):  # type: ignore[misc]
    """Holds its block by reference: a finalizer is slower, and runs at exit while arrays are still in use."""

    block: _core.Allocation

    def own(self) -> "PoolPointer":
        return self

    def free(self) -> None:
        self.block._free(None)


class PoolManager(driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1

    def __init__(self, *, context: Any) -> None:
        super().__init__(context=context)
        if context is not None:  # Numba makes one without, to read its version
            self._pool = _core.pool(_core.Kind.device, context.device.id)

    def initialize(self) -> None:
        """Numba calls this before every operation, and there is nothing to prepare."""

    def memalloc(self, size: int) -> PoolPointer:
        block = _take(self._pool, size)
        memory = PoolPointer(self.context, CUdeviceptr(block.ptr), size)
        memory.block = block
        return memory

    def memhostalloc(self, size: int, mapped: bool = False, portable: bool = False, wc: bool = False) -> Any:
        if wc:  # the pool has no write-combined memory
            return super().memhostalloc(size, mapped, portable, wc)
        # Numba refuses a host buffer at address 0, even an empty one.
        block = _take(_core.pool(_core.Kind.pinned, self._pool.device), size or 1)
        if mapped:
            return _owned(driver.MappedMemory(self.context, block.ptr, size, owner=block))
        return driver.PinnedMemory(self.context, block.ptr, size, owner=block)

    def memallocmanaged(self, size: int, attach_global: bool) -> Any:
        if not attach_global:  # the pool's managed memory is attached to every stream
            return super().memallocmanaged(size, attach_global)
        block = _take(_core.pool(_core.Kind.managed, self._pool.device), size or 1)
        return _owned(driver.ManagedMemory(self.context, CUdeviceptr(block.ptr), size, owner=block))

    def get_memory_info(self) -> Any:
        """What is free is what Numba could get."""
        pool = self._pool
        free, total = _core.device_memory(pool.device)
        free += pool.unused
        if (limit := pool.limit()) is not None:
            free = min(free, limit - pool.in_use)
        return driver.MemoryInfo(free=free, total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        if _core.is_on_mapped_pages(int(memory.device_pointer)):
            raise Error(
                "can't make an IPC handle: the driver has none for the pool's mapped pages. Start this "
                "process with VRAMPOOL_MAPPING=slabs"
            )
        return super().get_ipc_handle(memory)

    def reset(self) -> None:
        """Gives back what is unused. Live arrays stay valid."""
        super().reset()
        self._pool.trim(_core.Trim.to_floor)
