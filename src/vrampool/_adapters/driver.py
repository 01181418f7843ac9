"""The watch on the driver's calls, which core/intercept/ keeps."""

from vrampool import _core


def check() -> None:
    _core.check_watch()


def is_hooked() -> bool:
    return _core.is_watching()


def hook() -> tuple[str, str]:
    _core.start_watch()
    return "pooled", "its calls are watched, and its stream-ordered allocations come from the pool"


def pool_everything() -> tuple[str, str]:
    _core.require_plain_copies()
    _core.pool_everything()
    return "pooled", "its calls are watched, and its device allocations come from the pool"
