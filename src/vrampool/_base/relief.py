"""What Python can free when a pool is short. The core calls `relieve`, outside its locks."""

import gc
from collections.abc import Callable

from vrampool import _core
from vrampool._base.errors import Error

# Each empties a cache that a library keeps beside the pool, or of blocks that it is done with.
cache_drains: list[Callable[[], object]] = []
# Each drops the workspaces or plans that a library keeps from its first call. A graph may still use those.
workspace_drops: list[Callable[[], object]] = []


def drain_caches() -> None:
    """Libraries free and query in ways that a capture forbids, so nothing is drained during one."""
    for drain in () if _core.capture_is_open() else cache_drains:
        drain()


def relieve() -> Exception | None:
    """Returns a drain's failure. What it raises is a signal handler's, which the program must still get."""
    gc.collect()  # first, since what it frees may land in those caches
    try:
        drain_caches()
    except (Error, RuntimeError) as failure:  # as CuPy's and PyTorch's errors are
        return failure
    return None
