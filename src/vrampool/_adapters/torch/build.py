"""Compiles allocator.cpp for the installed PyTorch, whose allocator class has no stable ABI."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from vrampool._base.errors import Error

_HERE = Path(__file__).parent
_INCLUDE = _HERE.parents[1] / "include"
_TORCH = Path(torch.__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Virtual functions that only some versions have.
_OPTIONAL_METHODS = (
    "allocateWithAddress",
    "annotateMemory",
    "attachOomRejectionObserver",
    "getContextForPointer",
    "markCaptureBegin",
    "record_history",
    "supportsUserMetadata",
)


def load() -> ctypes.CDLL:
    identity = hashlib.sha256(f"{torch.__version__} {torch.version.git_version} {_TORCH}".encode())
    for source in [*sorted(_HERE.rglob("*.[ch]pp")), _INCLUDE / "vrampool/detail/torch_hooks.hpp"]:
        identity.update(source.read_bytes())
    name = f"torch-{identity.hexdigest()[:20]}.so"
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vrampool"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _load_from(folder / name)
    except (OSError, RuntimeError):  # no home, or a read-only one
        try:
            with tempfile.TemporaryDirectory() as temporary:
                return _load_from(Path(temporary) / name)
        except OSError as error:
            raise Error(f"its allocator could not be built or loaded: {error}") from None


def _load_from(library: Path) -> ctypes.CDLL:
    if not _is_intact(library):
        _build(library)
    try:
        return ctypes.CDLL(str(library))
    except OSError:  # a folder that is mounted noexec
        with tempfile.TemporaryDirectory() as temporary:
            return ctypes.CDLL(shutil.copy(str(library), temporary))


def _is_intact(library: Path) -> bool:
    """Loading a library that is cut short can crash, so each ends in a checksum, which the loader ignores."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() == data[-_CHECKSUM_BYTES:]


def _build(library: Path) -> None:
    # Processes that start together each build a copy, and the rename is atomic.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder) / library.name
        linking = [f"-L{_TORCH / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ldl"]
        _compile("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-o", str(built), *linking)
        data = built.read_bytes()
        built.write_bytes(data + hashlib.sha256(data).digest())
        built.replace(library)


def _compile(*options: str) -> None:
    text = ""
    for name in ("c10/cuda/CUDACachingAllocator.h", "ATen/core/CachingHostAllocator.h"):
        if not (header := _TORCH / "include" / name).exists():
            raise Error(f"this PyTorch came without its C++ headers: {header} is missing")
        text += header.read_text(encoding="utf-8")
    command = [
        *_find_compiler(),
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
        *(f"-DHAS_{method}" for method in _OPTIONAL_METHODS if f" {method}(" in text),
        *(f"-isystem{folder}" for folder in [_TORCH / "include", *_find_cuda_headers()]),
        f"-I{_INCLUDE}",
        str(_HERE / "allocator.cpp"),
        *options,
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if result.returncode != 0:
        lines = result.stderr.splitlines()
        errors = [line for line in lines if "error" in line] or lines or [f"exit status {result.returncode}"]
        raise Error(f"{command[0]} could not compile its allocator: {errors[0]}")


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = (
        f"CXX names {chosen[0]}, which was not found" if chosen else "none was found: install one, or set CXX"
    )
    raise Error(f"its allocator needs a C++20 compiler, and {missing}")


def _find_cuda_headers() -> list[Path]:
    """PyTorch's own wheels bring them: the runtime's, and in Triton's, the crt folder that those include."""
    in_wheels = ("nvidia/cu13", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "triton/backends/nvidia")
    roots = [Path(site) / wheel for site in (str(_TORCH.parent), *sys.path) for wheel in in_wheels]
    roots += [
        Path(root) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if (root := os.environ.get(name))
    ]
    roots += [Path("/usr/local/cuda"), Path(sys.prefix) / "targets/x86_64-linux"]
    folders = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not (found := [root / "include" for root in roots if (root / "include" / header).exists()]):
            raise Error(
                f"its allocator needs CUDA's {header}: install nvidia-cuda-runtime and nvidia-cuda-crt, "
                "or set CUDA_HOME"
            )
        folders.append(found[0])
    return folders


def check() -> None:
    _compile("-O2", "-c", "-o", os.devnull, "-Wall", "-Wextra", "-Werror")
