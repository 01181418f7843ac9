"""The package's public names."""

from vrampool._adapters.install import install
from vrampool._adapters.statuses import Status
from vrampool._arrays.pooled import empty, record_stream
from vrampool._base.errors import Error, OutOfMemoryError
from vrampool._debug.leaks import check_leaks
from vrampool._debug.recording import record
from vrampool._persistent.variables import Persistent, clear_persistent, persistent
from vrampool._pool.buffer import Buffer
from vrampool._pool.pools import Pool, device_memory, free_unused, pool, stats
from vrampool._pool.sleep import region, sleep, wake
from vrampool._pool.stats import Stats
from vrampool._transfer.copy import copy
from vrampool._transfer.host_memory import advise, device_view, prefetch
from vrampool._transfer.pinning import pin

__all__ = [
    "Buffer",
    "Error",
    "OutOfMemoryError",
    "Persistent",
    "Pool",
    "Stats",
    "Status",
    "advise",
    "check_leaks",
    "clear_persistent",
    "copy",
    "device_memory",
    "device_view",
    "empty",
    "free_unused",
    "install",
    "persistent",
    "pin",
    "pool",
    "prefetch",
    "record",
    "record_stream",
    "region",
    "sleep",
    "stats",
    "wake",
]
