"""Libraries that need no hook, since the watch serves their calls with the driver's own meaning."""

from collections.abc import Callable
from functools import partial

from vrampool import _core
from vrampool._base.errors import Error


def require_watch() -> None:
    if obstacle := _core.start_watch():
        raise Error(f"it needs the watch on the driver's calls, which is off: {obstacle}")


class Watched:
    """Has the three functions of an adapter."""

    check = staticmethod(require_watch)

    def __init__(self, choose: Callable[[], None], reason: str) -> None:
        self.choose, self.reason, self.is_chosen = choose, reason, False

    def is_hooked(self) -> bool:
        return self.is_chosen

    def hook(self) -> tuple[str, str]:
        self.choose()
        self.is_chosen = True
        return "pooled", self.reason


ADAPTERS = {
    "cuda.core": Watched(
        partial(_core.pool_library, "cuda.core"), "what it takes from a device's default pool comes from ours"
    ),
    "rmm": Watched(partial(_core.pool_library, "rmm"), "what it takes with cudaMalloc comes from the pool"),
    "driver": Watched(
        _core.pool_stream_ordered, "any library's stream-ordered allocations come from the pool"
    ),
}
