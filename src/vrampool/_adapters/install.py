"""Puts libraries on the pool, whether they are imported already or later."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
import warnings
from typing import NamedTuple

from vrampool import _core
from vrampool._adapters import LIBRARIES, SUPPLIERS
from vrampool._adapters.import_hook import after_import
from vrampool._base.arguments import Size, to_bytes, to_choice
from vrampool._base.errors import Error


class Status(NamedTuple):
    """`state` is "pooled", "on import", "cooperating", "absent" or "left out"."""

    state: str
    reason: str


Status.__module__ = "vrampool"

_WORKING = ("pooled", "cooperating")
_statuses: dict[str, Status] = {}
_warned: set[str] = set()
# Never held while a library is imported: the thread that is importing it may be waiting for this lock.
_lock = threading.RLock()


def install(*libraries: str, limit: Size | None = None) -> dict[str, Status]:
    """Puts these libraries on the pool, or with none named, every supported one.

    A named library is imported now, and raises if it can't be pooled. `limit` caps each device's pool.
    Returns the status of every library asked for so far.
    """
    for library in libraries:
        to_choice(library, "library", tuple(LIBRARIES))
    if limit is not None:
        to_bytes(limit, 0, "a limit")
    _core.check_environment()

    for library in libraries:
        if (status := _obstacle(library) or _hook(library)).state not in _WORKING:
            raise Error(f"can't put {library} on the pool: {status.reason}")
    for library in () if libraries else LIBRARIES:
        _offer(library)
    if limit is not None:
        _core.limit_devices(limit if isinstance(limit, str) else str(to_bytes(limit)))
    return dict(_statuses)


def _obstacle(library: str) -> Status | None:
    """What can be told without importing the library."""
    if not _is_present(SUPPLIERS.get(library, LIBRARIES[library])):
        return Status("absent", f"{SUPPLIERS.get(library, 'it')} is not installed")
    if _core.is_simulated():
        return Status("left out", "it can't run on the simulated device, which VRAMPOOL_BACKEND selects")
    try:
        _core.check_cuda_driver()
    except Error as error:
        return Status("left out", str(error))
    return None


def _is_present(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    # Looking for a submodule would import its parent.
    package, _, submodule = module.partition(".")
    spec = sys.modules[package].__spec__ if sys.modules.get(package) else importlib.util.find_spec(package)
    if spec is not None and submodule:
        spec = importlib.machinery.PathFinder.find_spec(submodule, spec.submodule_search_locations or [])
    return spec is not None and spec.origin is not None  # a bare folder of that name is not the library


def _offer(library: str) -> None:
    module = LIBRARIES[library]
    if obstacle := _obstacle(library):
        _statuses[library] = obstacle
        _warn_if_left_out(library, obstacle)
    elif module in sys.modules:
        _warn_if_left_out(library, _hook(library))
    elif library not in _statuses or _statuses[library].state == "absent":
        _statuses[library] = Status("on import", f"{module} has not been imported yet")
        after_import(module, lambda: _warn_if_left_out(library, _hook(library)))


def _hook(library: str) -> Status:
    """A library that fails here keeps its own allocator, and is not tried again."""
    try:
        importlib.import_module(LIBRARIES[library])
        adapter = importlib.import_module(f"vrampool._adapters.{library.replace('.', '_')}")
    except Exception as error:  # a broken installation can raise anything
        reason = str(error) if isinstance(error, Error) else f"importing it failed: {error}"
        with _lock:
            if _is_undecided(library):
                _statuses[library] = Status("left out", reason)
            return _statuses[library]
    with _lock:
        if _is_undecided(library):
            try:
                _statuses[library] = Status(*adapter.hook())
            except Error as error:
                _statuses[library] = Status("left out", str(error))
            except (AttributeError, KeyError, TypeError) as error:
                _statuses[library] = Status("left out", f"its hooks are not as vrampool expects: {error!r}")
        return _statuses[library]


def _is_undecided(library: str) -> bool:
    return library not in _statuses or _statuses[library].state in ("on import", "absent")


def _warn_if_left_out(library: str, status: Status) -> None:
    if status.state == "left out" and library not in _warned:
        _warned.add(library)
        warnings.warn(
            f"vrampool left {library} on its own allocator: {status.reason}", RuntimeWarning, stacklevel=4
        )


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)
