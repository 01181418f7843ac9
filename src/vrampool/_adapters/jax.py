"""JAX has no allocator hook, so it is put on the driver's pool, which the watch serves from ours.

Without the watch, the two pools make room for each other.
"""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax._src import xla_bridge

from vrampool import _core
from vrampool._adapters import require_version
from vrampool._base.errors import Error
from vrampool._pool import stats
from vrampool._pool.idle_release import Trimmable
from vrampool._pool.pools import pool

_ALLOCATOR, _PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"
# JAX can't ask for memory back, so it has to find it free.
_RELEASE_AFTER = 1.0
_default_pools: dict[int, "DefaultPool"] = {}
_is_noticing = False


def check() -> None:
    require_version("JAX", jax.__version__, (0, 10), (0, 12))
    # That is when it reads its settings.
    if xla_bridge._plugins_registered and not (_is_on_default_pool() or _core.pools_everything()):
        raise Error("JAX has started its backend already: call install() before its first use of a device")


def is_hooked() -> bool:
    return _is_noticing


def hook() -> tuple[str, str]:
    global _is_noticing
    xla_bridge._init_backend = _noticing(xla_bridge._init_backend)
    _is_noticing = True
    if not xla_bridge._plugins_registered:
        for name, value in ((_ALLOCATOR, "cuda_async"), (_PREALLOCATE, "false")):
            os.environ[name] = os.environ.get(name) or value
    elif backend := xla_bridge._backends.get("cuda"):
        _cooperate_with(backend)

    if _is_pooled():
        return "pooled", "its arrays come from the pool, through the watch on the driver's calls"
    if _is_on_default_pool() and not _preallocates():
        return "cooperating", "it has no hook: it draws on the driver's pool, and idle memory goes back"
    chosen = _PREALLOCATE if _is_on_default_pool() else _ALLOCATOR
    return "cooperating", f"{chosen}={os.environ.get(chosen, '')} is kept, so only vrampool gives memory back"


def _is_pooled() -> bool:
    if not (_core.is_watching() and (_is_on_default_pool() or _core.pools_everything())):
        return False
    try:
        _core.require_plain_copies()
    except Error:  # the watch then leaves its allocations with the driver
        return False
    return True


def _is_on_default_pool() -> bool:
    return os.environ.get(_ALLOCATOR, "").lower() == "cuda_async"


def _preallocates() -> bool:
    return os.environ.get(_PREALLOCATE) not in ("false", "False", "0")  # as JAX reads it


def _noticing(init_backend: Callable[[str], Any]) -> Callable[[str], Any]:
    @functools.wraps(init_backend)
    def noticed(platform: str) -> Any:
        backend = init_backend(platform)
        if platform == "cuda":
            try:
                _cooperate_with(backend)
            except Error as error:  # JAX would blame its own installation
                warnings.warn(f"vrampool can't make room for jax: {error}", RuntimeWarning, stacklevel=1)
        return backend

    return noticed


def _cooperate_with(backend: Any) -> None:
    for device in () if _is_pooled() else backend.local_devices():
        number = device.local_hardware_id
        idle_release = pool(device=number)._idle_release
        if number in _default_pools:  # the backend was cleared and started again
            _default_pools[number].device = device
        elif _is_on_default_pool():
            theirs = _default_pools[number] = DefaultPool(device)
            stats.outside_counters["jax"] = _reserved_on
            if not _preallocates():
                _core.trim_default_pool_when_short(number)
                idle_release.trimmables.append(Trimmable(theirs.activity, theirs.trim_once))
        idle_release.set_default(_RELEASE_AFTER)


def _reserved_on(device: int) -> int:
    return _core.default_pool_usage(device)[0] if device in _default_pools else 0


class DefaultPool:
    """The driver's pool on one of JAX's devices. It keeps what JAX has freed until someone synchronises."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._number: int = device.local_hardware_id
        self._trimmed_at: object = None

    def activity(self) -> object:
        """A steady loop can show the same bytes at every look, but not the same count."""
        allocations = (self.device.memory_stats() or {}).get("num_allocs")
        return allocations, _core.default_pool_usage(self._number)[1]

    def trim_once(self) -> None:
        """A trim would invalidate a capture that XLA has just begun, so none is made without need."""
        activity = self.activity()
        if activity != self._trimmed_at and _core.trim_default_pool(self._number, wait=False):
            self._trimmed_at = activity
