"""cuda.core: a memory resource that stands in for each device's default one."""

import functools
import gc
from typing import Any

from cuda import core

from vrampool import _core
from vrampool._adapters import require_version
from vrampool._base.arguments import to_count
from vrampool._base.errors import Error, OutOfMemoryError
from vrampool._base.streams import LEGACY, handle_of

require_version("cuda.core", core.__version__, (0, 5), (1, 3))

_OWNER = _core.owner("cuda.core")
_BUFFERS_TAKE_A_STREAM = tuple(map(int, core.__version__.split(".")[:2])) >= (1, 2)


def check() -> None:
    # Each thread has Device objects of its own, and asking for one would start CUDA.
    devices = [found for found in gc.get_referrers(core.Device) if type(found) is core.Device]
    if any(device._memory_resource is not None for device in devices):
        raise Error("a device has its memory resource already: call install() before its first allocation")


def is_hooked() -> bool:
    return core.Device.memory_resource.fget is _memory_resource


def hook() -> tuple[str, str]:
    core.Device.memory_resource = core.Device.memory_resource.getter(_memory_resource)
    return "pooled", "each device's default memory resource is the pool"


def _memory_resource(device: Any) -> Any:
    """The resource that the program has set for this device, or else vrampool's."""
    chosen = device._memory_resource
    return _resource_for(device.device_id) if chosen is None else chosen


class PoolResource(core.MemoryResource):  # type: ignore[misc]
    is_device_accessible = True
    is_host_accessible = False
    is_managed = False
    # Buffers outlive this module's names at exit.
    _free_on, _legacy = staticmethod(_core.free_on), LEGACY

    def __init__(self, device: int) -> None:
        self._pool = _core.pool(_core.Kind.device, device)

    @property
    def device_id(self) -> int:
        return self._pool.device

    def allocate(self, size: int, stream: Any = None) -> Any:
        """Only releases before 1.0 leave the stream out."""
        if stream is None:
            stream = core.Device(self.device_id).default_stream
        # A GraphBuilder wraps one. Anything else is refused, as cuda.core's own resources do.
        if not isinstance(stream := getattr(stream, "stream", stream), core.Stream):
            raise TypeError(f"Stream or GraphBuilder expected, got {type(stream).__name__}")
        try:
            start = self._pool.allocate(to_count(size, "a size"), handle_of(stream), False, _OWNER)
        except OutOfMemoryError as error:
            errors = core._utils.cuda_utils
            error_class = getattr(errors, "CUDAOutOfMemoryError", errors.CUDAError)  # new in 1.3
            raise error_class(f"CUDA_ERROR_OUT_OF_MEMORY: vrampool is {error}") from None
        ordering = {"stream": stream} if _BUFFERS_TAKE_A_STREAM else {}
        return core.Buffer.from_handle(start, size, mr=self, **ordering)

    def deallocate(self, ptr: Any, size: int, stream: Any = None) -> None:
        """Frees after the work on the buffer's own stream, and on this one or the legacy stream."""
        if start := int(ptr):
            handle = 0 if stream is None else int(stream.__cuda_stream__()[1])
            self._free_on(start, handle or self._legacy)


_resource_for = functools.cache(PoolResource)
