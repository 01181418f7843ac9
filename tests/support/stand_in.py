"""Builds the stand-in for libcuda.so.1, and programs that call the driver."""

import fcntl
import os
import sys
from pathlib import Path

from support.building import TESTS, flags, output_of

CORE = TESTS.parent / "core"
COMPILER = os.environ.get("CXX", "c++")
OF_THE_CORE = [
    "base/environment.cpp",
    "base/sizes.cpp",
    "driver/simulated/simulated_card.cpp",
    "driver/simulated/simulated_memory.cpp",
    "driver/simulated/simulated_streams.cpp",
]


def cuda_headers():
    """Where the package's own build looks for them."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    roots = [*(Path(path, "nvidia/cu13") for path in sys.path), *map(Path, filter(None, toolkits))]
    for root in roots:
        if (root / "include/cudaTypedefs.h").exists():
            return root / "include"
    raise FileNotFoundError("no CUDA headers: install the nvidia-cuda-runtime wheel, or set CUDA_HOME")


def build(target, sources, *options):
    """The sources are compiled as one, since most of the time goes on the headers that they share."""
    whole = target.with_name(f"{target.name}.cpp")
    whole.write_text("".join(f'#include "{source}"\n' for source in sources))
    includes = [f"-I{CORE}", f"-I{TESTS.parent}/src/vrampool/include", "-isystem", cuda_headers()]
    warnings = ["-Wall", "-Wextra", "-Werror"]
    output_of(COMPILER, "-std=c++20", "-pthread", *warnings, *includes, whole, "-o", target, *options)
    return target


def built_once(tmp_path_factory, name, fill):
    """A folder that all of xdist's workers share, and that the first to come fills."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            fill(folder)
            (folder / "done").touch()
    return folder


def build_stand_in(folder):
    own = TESTS / "cpp/stand_in"
    sources = [*sorted(own.glob("*.cpp")), *(CORE / name for name in OF_THE_CORE)]
    linking = f"-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete,-z,defs,--version-script={own}/exports.map"
    build(folder / "libcuda.so.1", sources, "-shared", "-fPIC", "-fvisibility=hidden", linking)


def variables_for(folder):
    """With these, a process takes the stand-in in this folder for the driver of one small GPU."""
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "VRAMPOOL_BACKEND": "cuda",
        "VRAMPOOL_SIMULATED_DEVICES": "1",
        "VRAMPOOL_SIMULATED_MEMORY": "4GiB",
    }


def watch_cases():
    """Each case of cpp/watch/cases.cpp, with each setting of the watch that it is for."""
    lines = map(str.split, (TESTS / "cpp/watch/cases.txt").read_text().splitlines())
    return [(case, setting) for case, *settings in lines for setting in settings]


def build_watch_cases(folder, *driver_options):
    build(folder / "cases", [TESTS / "cpp/watch/cases.cpp"], *driver_options, "-l:libcuda.so.1", *flags())
