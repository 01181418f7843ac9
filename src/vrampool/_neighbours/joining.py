"""What install() does about the other processes on the card."""

import sys
from datetime import timedelta

from vrampool import _core
from vrampool._base.arguments import describe, to_seconds
from vrampool._base.errors import BadType, Error


def check_choices(share: object, sleep_when_idle: object = None) -> None:
    if share is not None and not isinstance(share, bool):
        raise BadType(f"share must be True or False, not {describe(share)}")
    if sleep_when_idle is not None:
        to_seconds(sleep_when_idle, "sleep_when_idle")


def join(share: bool | None, sleep_when_idle: float | None) -> str | None:
    """Returns why this process will run alone, if it will though it was not told to."""
    _core.neighbours.call_after_sleep(_excuse_sleep)
    _core.neighbours.join(
        share, None if sleep_when_idle is None else to_seconds(sleep_when_idle, "sleep_when_idle")
    )
    return obstacle(may_create=bool(share) or sleep_when_idle is not None)


def _excuse_sleep() -> None:
    """PyTorch ends a rank whose collective has taken ten minutes, and counts the time that it was paused.

    The longer timeout lasts until each process group has finished its next collective.
    """
    groups = sys.modules.get("torch.distributed.distributed_c10d")
    if extend := getattr(groups, "_add_ephemeral_timeout_for_all_pgs", None):
        extend(timedelta(days=365))


def obstacle(may_create: bool) -> str | None:
    try:
        _core.neighbours.check_folder(may_create)
    except Error as error:
        return str(error)
    return None
