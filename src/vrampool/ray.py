"""The pool on the workers of a Ray job, and sleep for groups of its actors."""

from collections.abc import Iterable
from typing import Any

import vrampool
from vrampool import _core
from vrampool._adapters import statuses
from vrampool._base.arguments import Size, describe, to_bytes, to_seconds
from vrampool._base.errors import BadType, Error
from vrampool._neighbours.joining import check_choices
from vrampool._run.launch import runtime_env_for_ray

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"vrampool.ray needs Ray ({error}): pip install 'vrampool[ray]'", name=error.name
    ) from None

__all__ = ["runtime_env", "sleep", "wake"]


def runtime_env(
    *,
    limit: Size | None = None,
    overflow: Size | None = None,
    share: bool | None = None,
    sleep_when_idle: float | None = None,
) -> dict[str, Any]:
    """For `ray.init(runtime_env=...)`: each worker of the job starts by calling `vrampool.install()` so.

    Given to an actor of such a job, it replaces the job's choices for that actor.
    """
    # Refused here, or it would stop every worker.
    check_choices(share, sleep_when_idle)
    choices = {
        "limit": _checked(limit, "a limit"),
        "overflow": _checked(overflow, "an overflow"),
        "share": share,
        "sleep_when_idle": None
        if sleep_when_idle is None
        else to_seconds(sleep_when_idle, "sleep_when_idle"),
    }
    return runtime_env_for_ray({name: value for name, value in choices.items() if value is not None})


def sleep(
    actors: Any,
    *regions: str,
    discard: str | Iterable[str] = (),
    timeout: float = 30,
    deep: bool = False,
) -> list[vrampool.Stats]:
    """Calls `vrampool.sleep()` with these in each actor, side by side, and returns what each returns.

    `actors` is a handle, or several. Each does it after the calls that this process has sent it so far,
    but an async or threaded actor does it beside them.
    """
    names = list(discard) if isinstance(discard, Iterable) and not isinstance(discard, str) else discard
    options = {"discard": names, "timeout": timeout, "deep": deep}
    return _in_each(actors, "sleep", regions, options)


def wake(actors: Any, *regions: str, timeout: float = 0) -> list[vrampool.Stats]:
    """Calls `vrampool.wake()` with these in each actor, as `sleep` does."""
    return _in_each(actors, "wake", regions, {"timeout": timeout})


def _checked(size: Size | None, what: str) -> str | int | None:
    """Text stays text, since a percentage means another size on each device."""
    nbytes = None if size is None else to_bytes(size, 0, what)
    return size if isinstance(size, str) else nbytes


def _in_each(actors: Any, function: str, regions: tuple[str, ...], options: dict[str, Any]) -> list[Any]:
    handles = list(actors) if isinstance(actors, Iterable) and not isinstance(actors, str) else [actors]
    for handle in handles:
        if not isinstance(handle, ray.actor.ActorHandle):
            raise BadType(f"actors must be handles, as `Class.remote()` returns, not {describe(handle)}")
    if not handles:
        return []
    # An actor that sent itself the call would wait for ever.
    own = ray.get_runtime_context().get_actor_id()
    calls = {
        index: handle.__ray_call__.remote(_call, function, regions, options)
        for index, handle in enumerate(handles)
        if handle._actor_id.hex() != own
    }
    try:
        here = _call(None, function, regions, options) if len(calls) < len(handles) else None
    finally:  # so that after one has failed, none is still moving
        if calls:
            ray.wait(list(calls.values()), num_returns=len(calls))
    return [ray.get(calls[index]) if index in calls else here for index in range(len(handles))]


def _call(actor: object, function: str, regions: tuple[str, ...], options: dict[str, Any]) -> Any:
    if not statuses.decided and not _core.existing_pools():
        raise Error(
            f"can't {function} an actor that is not on the pool: "
            "start its job with ray.init(runtime_env=vrampool.ray.runtime_env())"
        )
    return getattr(vrampool, function)(*regions, **options)
