"""`vrampool run` puts this folder first on PYTHONPATH, so every Python that the program starts runs this.

That includes Pythons of other versions, and those that lack vrampool. Most never use a GPU, so this imports
nothing. It starts the pool just before the first native code is loaded that could reach the driver.
"""

import _imp
import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Those with an adapter, which must not find them half imported, and the way to any library.
WATCHED = ("torch", "cupy", "numba.cuda", "cuda.core", "rmm", "jax", "ctypes")

settings = os.environ.get("VRAMPOOL_RUN")  # until they have been applied
is_applying = False
first_path: "list[str]" = []  # Python puts the program's folder before it only later
load_extension = _imp.create_dynamic
at_exit: "list[Any]" = []


class Finder:
    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # The pool is starting, and must not run a script that has a standard module's name.
        if "vrampool" in sys.modules and name in sys.stdlib_module_names and name not in WATCHED:
            return find_elsewhere(name, first_path)
        spec = find_elsewhere(name, path) if name in WATCHED else None
        if spec and spec.loader:
            spec.loader = Loader(spec.loader, path)
        return spec


class Loader:
    """The finder can't start the pool, since it holds the lock that other threads' imports need."""

    def __init__(self, loader: "Any", path: "Any") -> None:
        self._loader, self._path = loader, path

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: "Any") -> "Any":
        if spec.name != "ctypes":
            start()
            self._loader = find_elsewhere(spec.name, self._path).loader  # now with its adapter's hook
        return self._loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if module.__name__ == "ctypes":
            start_before_opening(module.CDLL)


def start_before_opening(library: "Any") -> None:
    open_library = library.__init__

    def start_and_open(*arguments: "Any", **keywords: "Any") -> None:
        start()
        open_library(*arguments, **keywords)

    library.__init__ = start_and_open


def find_elsewhere(name: str, path: "Any") -> "Any":
    finders = [each for each in sys.meta_path if each is not Finder and hasattr(each, "find_spec")]
    return next(filter(None, (finder.find_spec(name, path, None) for finder in finders)), None)


def is_foreign(extension: str) -> bool:
    return extension.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", "vrampool"}


def start_and_load_extension(spec: "Any", *arguments: "Any") -> "Any":
    if is_foreign(spec.name):
        start()
    return load_extension(spec, *arguments)


def start() -> None:
    """Importing vrampool comes back here, and makes any other thread wait until the pool has started."""
    global settings
    if not settings or sys.is_finalizing():
        return
    try:
        if getattr(find_elsewhere("vrampool", None), "origin", None):
            __import__("vrampool")
            if is_applying:  # and that has loaded native code
                return
            if settings:
                apply(settings)
    except Exception as error:  # whatever is wrong with vrampool here, the program can run without it
        print(f"vrampool: process {os.getpid()} runs without the pool: {error}", file=sys.stderr)
    settings = None
    # A new list, since other threads may be walking the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not Finder]
    _imp.create_dynamic = load_extension


def apply(settings: str) -> None:
    global is_applying
    is_applying = True
    try:
        from vrampool._run import launch

        at_exit.append(launch.finish)
        launch.start(settings)
    finally:
        is_applying = False


def must_start_now() -> bool:
    is_first = os.environ.get("VRAMPOOL_RUN_FIRST") == str(os.getpid())  # it opens the trace, and warns
    is_embedded = not os.path.basename(os.path.realpath("/proc/self/exe")).startswith("python")
    has_native_code = any(
        name in WATCHED or (str(getattr(module, "__file__", "")).endswith(".so") and is_foreign(name))
        for name, module in list(sys.modules.items())
    )
    return is_first or is_embedded or has_native_code or "vrampool" in sys.modules


def run_hidden_sitecustomize() -> None:
    """Runs the module that this one hides, if there is one, and leaves it under this one's name."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this = sys.modules.pop(__name__)
    try:
        if find_elsewhere(__name__, None):
            __import__(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


# Registered first, so it runs last: after multiprocessing has waited for its children.
atexit.register(lambda: [finish() for finish in at_exit])
try:
    run_hidden_sitecustomize()
finally:
    if settings and hasattr(sys, "stdlib_module_names"):  # an older Python can't have vrampool
        first_path += sys.path
        sys.meta_path.insert(0, Finder)
        _imp.create_dynamic = start_and_load_extension
        # The package calls this. No finder of ours can tell, since pytest's takes any package with a plug-in.
        vars(sys)["_start_vrampool"] = start
        # A thread that was starting the pool would be missing in the child, which would wait for it for ever.
        os.register_at_fork(before=start)
        if must_start_now():
            start()
