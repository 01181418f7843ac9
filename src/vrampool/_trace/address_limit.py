"""`ulimit -v`, which makes a sound trace look damaged and a roomy device look full."""

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vrampool import _core
from vrampool._trace.model import TraceError


def mapped_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def limit_in_the_way(wanted: int | None = None) -> str | None:
    """Names the limit if there is one, unless it leaves this process `wanted` bytes more."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY or (wanted is not None and mapped_bytes() + wanted <= limit):
        return None
    return f"`ulimit -v {limit >> 10}` allows each process only {_core.format_size(limit)} of addresses"


def out_of_addresses(limit: str) -> str:
    return f"{limit}; raise that limit"


@contextmanager
def naming_host_shortage(path: Path) -> Iterator[None]:
    """Turns a lack of host memory into a TraceError."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        limit = limit_in_the_way()
        advice = out_of_addresses(limit) if limit else "use a part of it, or a larger machine"
        raise TraceError(path, None, f"needs more host memory: {advice}") from None
    # How the loader, the interpreter and a thread that can't start say the same.
    except (ImportError, SystemError, RuntimeError) as error:
        if not (limit := limit_in_the_way(64 << 20)):
            raise
        raise TraceError(path, None, f"{error}: {out_of_addresses(limit)}") from None
