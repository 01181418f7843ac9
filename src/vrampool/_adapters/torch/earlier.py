"""What PyTorch had set up before install(), as in a notebook."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from vrampool import _core
from vrampool._adapters import statuses
from vrampool._pool import stats


def count_its_memory(library: ctypes.CDLL) -> None:
    """Its own figure covers a MemPool with the user's allocator too, which the watch counts apart."""
    on_device, pinned = library.vrampool_torch_outside_bytes, library.vrampool_torch_outside_pinned_bytes
    on_device.restype = pinned.restype = ctypes.c_size_t

    def held(kind: _core.Kind, device: int) -> int:
        return int(on_device(device) if kind is _core.Kind.device else pinned() * (kind is _core.Kind.pinned))

    earlier = {(kind, n): held(kind, n) for kind in _core.Kind for n in range(torch.cuda.device_count())}
    stats.late_joiners["torch"] = lambda kind, device, watched: max(
        watched, min(held(kind, device), watched + earlier[kind, device])
    )


def check_history() -> None:
    if torch._C._cuda_isHistoryEnabled():
        statuses.warn(
            "PyTorch's memory history was started before vrampool.install(), and will miss the pool's "
            "tensors: call _record_memory_history() again"
        )


def adopt_graph_trees(library: ctypes.CDLL) -> None:
    """`reduce-overhead` refuses a storage whose deleter is not the current allocator's.

    Its trees belong to their threads, so their storages are adopted as they come by.
    """

    def adopt_before(name: str, storages_in: Callable[..., list[int]]) -> None:
        function = getattr(torch._C, name)

        def adopt_and_call(*arguments: Any) -> Any:
            for storage in storages_in(*arguments):
                library.vrampool_torch_adopt(ctypes.c_void_p(storage))
            return function(*arguments)

        setattr(torch._C, name, adopt_and_call)

    adopt_before("_free_And_Remove_DeleterFn", lambda storage: [storage])
    adopt_before("_has_Standard_Deleter", lambda storage: [storage])
    adopt_before("_cuda_setCheckpointPoolState", lambda device, state, stale, live=(): stale)
