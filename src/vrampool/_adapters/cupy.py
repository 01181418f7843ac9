"""CuPy: a native allocator, and default pools that answer from ours."""

import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

import cupy

from vrampool import _core
from vrampool._adapters import require_version, statuses
from vrampool._adapters.cupy_pools import OWNER, Callbacks, SharedPinnedPool, SharedPool
from vrampool._base.errors import Error

_allocator: Callable[[int], Any] | None = None


def check() -> None:
    require_version("CuPy", cupy.__version__, (14,), (14,))
    pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    if cupy.cuda.runtime.is_hip:
        raise Error("this build of CuPy is for ROCm")
    if cupy.cuda.get_allocator() != pool.malloc or _is_overridden_on_this_thread():
        raise Error("the program gave CuPy another allocator already")
    if (type(pool), type(pinned)) != (cupy.cuda.MemoryPool, cupy.cuda.PinnedMemoryPool):
        raise Error("the program replaced CuPy's default pools")


def is_hooked() -> bool:
    return _allocator is not None and (
        cupy.cuda.get_allocator() is _allocator or _is_overridden_on_this_thread()
    )


def _is_overridden_on_this_thread() -> bool:
    return cupy.cuda.memory._get_thread_local_allocator() is not None


def hook() -> tuple[str, str]:
    global _allocator
    from cupy_backends.cuda import stream as current_streams

    cuda, memory = cupy.cuda, cupy.cuda.memory
    pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    own_allocator, own_pinned_allocator = pool.malloc, pinned.malloc
    allocator, memory_class = _core.cupy_hook(
        pool,
        Callbacks(pool),
        OWNER,
        memory.BaseMemory,
        memory.MemoryPointer,
        current_streams.__pyx_capi__["get_stream_ptr"],
        cuda.device.__pyx_capi__["get_device_id"],
    )
    SharedPool.malloc = allocator
    memory_class.identity, memory_class.pool = "Memory", staticmethod(lambda: pool)
    _listen_for_hooks(cuda.memory_hook)

    # The objects stay the same, since programs keep them from before install().
    _core.become(pool, SharedPool)
    cuda.set_allocator(allocator)
    _allocator = allocator
    set_allocator = statuses.watching("cupy", _redirecting(memory.set_allocator, own_allocator, allocator))
    cuda.set_allocator = memory.set_allocator = set_allocator
    memory._set_thread_local_allocator = _redirecting(
        memory._set_thread_local_allocator, own_allocator, allocator
    )
    _core.add_provider(_core.Cost.cache, pool._drain)
    _core.add_provider(_core.Cost.workspace, lambda device: _drop_fft_plans())

    _core.become(pinned, SharedPinnedPool)
    cuda.set_pinned_memory_allocator(pinned.malloc)
    cuda.set_pinned_memory_allocator = cuda.pinned_memory.set_pinned_memory_allocator = _redirecting(
        cuda.set_pinned_memory_allocator, own_pinned_allocator, pinned.malloc
    )
    _core.add_provider(_core.Cost.cache, lambda device: pinned._drain())
    _warn_of_kept_methods(pool, pinned)
    return "pooled", "its arrays come from the pool"


def _warn_of_kept_methods(*pools: object) -> None:
    """A method that is bound already goes on calling CuPy's code."""
    bound = [found for found in gc.get_referrers(*pools) if type(found) is types.BuiltinMethodType]
    if names := sorted({method.__name__ for method in bound} - {"malloc", "get_limit"}):
        statuses.warn(
            f"the program took {', '.join(names)} from CuPy's pool before install(), so calls through that "
            "reference miss the arrays that are made from here on. Take it from the pool again"
        )


def _drop_fft_plans() -> None:
    if "cupy.cuda.cufft" in sys.modules:
        cupy.fft.config.get_plan_cache().clear()


def _redirecting(set_allocator: Callable[[Any], None], own: object, ours: object) -> Callable[..., None]:
    """A program that saved the default allocator before install(), and puts it back, means the default."""

    @functools.wraps(set_allocator)
    def redirected(allocator: Any = None) -> None:
        set_allocator(ours if allocator == own else allocator)

    return redirected


def _listen_for_hooks(memory_hook: Any) -> None:
    """Asking CuPy at every allocation would slow the many programs that never have one."""
    enter = memory_hook.MemoryHook.__enter__

    @functools.wraps(enter)
    def entered(self: Any) -> Any:
        _core.cupy_expect_memory_hooks()
        return enter(self)

    memory_hook.MemoryHook.__enter__ = entered
    if memory_hook.get_memory_hooks():
        _core.cupy_expect_memory_hooks()
