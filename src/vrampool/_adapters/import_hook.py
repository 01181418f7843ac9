"""Runs a function right after a module's first import."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self.name, self.then = name, then
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Python holds its import lock here, so the flag needs no lock of its own.
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            # Not importlib.util.find_spec: it would wait for a submodule's parent with that lock held.
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder in sys.meta_path:
            # A new list, since other threads may be walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]
            self._finder.then()


def after_import(name: str, then: Callable[[], object]) -> None:
    sys.meta_path.insert(0, _Finder(name, then))
