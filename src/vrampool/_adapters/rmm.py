"""RMM: a callback resource on every device, which C++ code such as libcudf's reaches too."""

import contextlib
import os
from pathlib import Path
from typing import Any

import rmm

from vrampool import _core
from vrampool._adapters import require_version, statuses
from vrampool._base.errors import Error
from vrampool._base.streams import LEGACY, PER_THREAD

_OWNER = _core.owner("rmm")
_MOST_DEVICES = 64
# RMM's C++ side borrows the callbacks, and may call them after the program has set another resource.
_resources: list[Any] = []


def check() -> None:
    require_version("RMM", rmm.__version__, (26, 10), (26, 10))
    for device in range(_devices_at_most()):
        if (kind := type(rmm.mr.get_per_device_resource(device))) is not rmm.mr.CudaMemoryResource:
            raise Error(f"the program gave RMM another memory resource already: {kind.__name__}")


def is_hooked() -> bool:
    return all(_reaches_pool(rmm.mr.get_per_device_resource(device)) for device in range(_devices_at_most()))


def _reaches_pool(resource: Any) -> bool:
    """Through any adaptors that the program has put over it."""
    while not any(resource is ours for ours in _resources):
        if (resource := getattr(resource, "upstream_mr", None)) is None:
            return False
    return True


def hook() -> tuple[str, str]:
    blocks = _Blocks()
    resource = rmm.mr.CallbackMemoryResource(blocks.allocate, blocks.free)
    _resources.append(resource)
    with contextlib.ExitStack() as undoing:  # every device or none
        for device in range(_devices_at_most()):
            before = rmm.mr.get_per_device_resource(device)
            rmm.mr.set_per_device_resource(device, resource)
            undoing.callback(rmm.mr.set_per_device_resource, device, before)
        undoing.pop_all()
    rmm.reinitialize = statuses.watching("rmm", rmm.reinitialize)
    for name in ("set_current_device_resource", "set_per_device_resource"):
        setattr(rmm.mr, name, statuses.watching("rmm", getattr(rmm.mr, name)))
    return "pooled", "each device's memory resource is the pool"


def _devices_at_most() -> int:
    """Asking the driver would start CUDA."""
    cards = len(list(Path("/dev").glob("nvidia[0-9]*")))
    named = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))  # MIG puts several on one card
    return max(cards, named) if cards else _MOST_DEVICES


class _Blocks:
    # Buffers outlive this module's names at exit.
    _free, _free_on = staticmethod(_core.free), staticmethod(_core.free_on)
    _legacy, _per_thread = LEGACY, PER_THREAD

    def __init__(self) -> None:
        self._streams: dict[int, int] = {}

    def allocate(self, size: int, stream: Any) -> int:
        """RMM turns any MemoryError into its own out_of_memory, with the same text."""
        handle = stream.__cuda_stream__()[1]
        start = _core.pool(_core.Kind.device, _core.current_device()).allocate(size, handle, False, _OWNER)
        self._streams[start] = handle
        return start

    def free(self, start: int, size: int, stream: Any) -> None:
        """RMM's default resource ignores the stream, so it may be dead: the driver is not asked about it."""
        own, handle = self._streams.pop(start, None), stream.__cuda_stream__()[1]
        if not start:
            return
        if handle <= self._per_thread:
            self._free_on(start, handle or self._legacy)
        elif handle == own:
            self._free(start)
        else:
            self._free_on(start, None)
