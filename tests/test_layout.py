"""The folders' order, and their size. A folder may use only itself and those before it."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "src" / "vrampool"

# `__init__` gathers the public names, so only what follows it may `import vrampool`.
PYTHON_ORDER = [
    "_core",
    "_base",
    "_pool",
    "_arrays",
    "_transfer",
    "_persistent",
    "_sharing",
    "_neighbours",
    "_adapters",
    "_debug",
    "_notebook",
    "_public",
    "__init__",
    "_trace",
    "_run",
    "_cli",
    "__main__",
    "dask",
    "ray",
]
CPP_ORDER = [
    "src/vrampool/include",
    "core/base",
    "core/driver",
    "core/space",
    "core/order",
    "core/supply",
    "core/observe",
    "core/pool",
    "core/mover",
    "core/process",
    "core/transfer",
    "core/sharing",
    "core/intercept",
    "core/neighbours",
    "core/api",
    "preload",
    "bindings",
    "src/vrampool/_adapters/torch",
]
INCLUDE_PATH = [ROOT / "core", ROOT / "bindings", PACKAGE / "include"]
CPP_SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
MOST_MODULES = 15


def files_in(folders, suffixes):
    return sorted(path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in suffixes)


def python_imports(path):
    """The package's modules that this one imports, in functions and for type checks too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (module_file(name) for name in names if name.split(".")[0] == "vrampool")


def module_file(name):
    """Of the module with this name, or of the one that holds the name."""
    stem = PACKAGE.parent.joinpath(*name.split("."))
    files = [stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi")]
    return next(filter(Path.exists, files), None) or module_file(name.rpartition(".")[0])


def python_folder(path):
    return Path(path.relative_to(PACKAGE).parts[0]).stem


def cpp_includes(path):
    for bracket, name in re.findall(r'^\s*#\s*include\s*(["<])(.+?)[">]', path.read_text(), re.MULTILINE):
        files = [folder / name for folder in [path.parent, *INCLUDE_PATH]]
        if found := next(filter(Path.is_file, files), None):
            yield found.resolve()
        else:
            assert bracket == "<", f"{path} includes {name}, which is not on its include path"


def cpp_folder(path):
    listed = (folder for folder in CPP_ORDER if path.is_relative_to(ROOT / folder))
    return next(listed, str(path.parent.relative_to(ROOT)))


PYTHON_FILES = files_in(["src/vrampool"], {".py", ".pyi"})
CPP_FILES = files_in(["core", "bindings", "preload", "src"], CPP_SUFFIXES)


@pytest.mark.parametrize(
    ("order", "files", "folder_of", "uses"),
    [
        pytest.param(PYTHON_ORDER, PYTHON_FILES, python_folder, python_imports, id="python"),
        pytest.param(CPP_ORDER, CPP_FILES, cpp_folder, cpp_includes, id="cpp"),
    ],
)
def test_a_folder_uses_only_those_before_it(order, files, folder_of, uses):
    assert files
    assert set(map(folder_of, files)) - set(order) == set(), "add a new folder to the order"
    faults = [
        f"{path.relative_to(ROOT)} uses {used.relative_to(ROOT)}"
        for path in files
        for used in uses(path)
        if order.index(folder_of(used)) > order.index(folder_of(path))
    ]
    assert faults == []


def test_no_python_modules_import_each_other():
    graph = {path: set(python_imports(path)) for path in PYTHON_FILES}
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the cycle


def test_no_folder_has_too_many_modules():
    """A header and its source are one."""
    modules = defaultdict(set)
    for path in files_in(["core", "bindings", "src", "tests"], {".py", ".pyi", *CPP_SUFFIXES}):
        modules[str(path.parent.relative_to(ROOT))].add((path.stem, path.suffix in CPP_SUFFIXES))
    assert {folder: len(names) for folder, names in modules.items() if len(names) > MOST_MODULES} == {}
