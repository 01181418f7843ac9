"""One GPU memory pool for every library in a Python process."""

import gc
import importlib
import sys
from typing import TYPE_CHECKING

from vrampool import _core

if TYPE_CHECKING:
    from vrampool._public import *  # noqa: F403

__version__: str

_core.add_provider(_core.Cost.garbage, lambda device: gc.collect())
if hasattr(sys, "_start_vrampool"):  # in a process of `vrampool run`
    sys._start_vrampool()


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext vrampool` calls."""
    from vrampool._notebook.magic import load

    load(shell)


def __getattr__(name: str) -> object:
    # It is read from a file, which few programs need.
    if name == "__version__":
        from vrampool._base.version import VERSION

        return VERSION
    # Importing Dask or Ray is slow, and most users have neither.
    if name in ("dask", "ray"):
        return importlib.import_module(f"vrampool.{name}")
    # These import NumPy, which is slow, and would read OMP_NUM_THREADS before a run's program could set it.
    if name == "__all__" or not name.startswith("_"):
        public = importlib.import_module("vrampool._public")
        for each in ["__all__", *public.__all__]:
            globals().setdefault(each, getattr(public, each))
        if name in globals():
            return globals()[name]
    raise AttributeError(f"module 'vrampool' has no attribute {name!r}")


def __dir__() -> list[str]:
    __getattr__("__all__")
    return list(globals())
