"""Builds and runs C++ against the installed package, as a user would."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
EXAMPLES = TESTS.parent / "examples" / "cpp"
NVCC = shutil.which("nvcc") or shutil.which(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc"))
ALLOCATOR_CASES = ["device_vector", "host_kinds", "wrap", "resource", "failure"]
WATCHED_VECTOR_OUTPUT = "allocate 10\nthe last is 13\ndeallocate 10\nout of scope\n"
NO_PYTHON_OUTPUT = (
    "allocated: 64 MiB in use, 64 MiB reserved\n"
    "freed: 0 MiB in use, 64 MiB reserved\n"
    "trimmed: 0 MiB in use, 0 MiB reserved\n"
)


def output_of(*command, **variables):
    result = subprocess.run(
        [str(word) for word in command],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def config(*options, **variables):
    return output_of(sys.executable, "-m", "vrampool", "config", *options, **variables).removesuffix("\n")


@functools.cache
def flags():
    return shlex.split(config("--cflags", "--libs"))


def nvcc(source, output, *options):
    warnings = ["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror"]
    output_of(NVCC, "-std=c++17", *warnings, *options, source, "-o", output, *flags())
    return output


def module(name, folder, *options):
    shared = ["-shared", "-Xcompiler", "-fPIC"]
    return nvcc(EXAMPLES / f"{name}.cu", folder / f"lib{name}.so", *shared, *options)
