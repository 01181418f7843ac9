"""Runs a program to its end, and turns every way in which it can go wrong into a Failure."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .report import Failure, tail

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
VRAMPOOL_RUN = (sys.executable, "-m", "vrampool", "run")


def output_of(command: Sequence[object], timeout: float = 180, **environment: str) -> str:
    try:
        child = subprocess.run(
            [str(word) for word in command],
            env=os.environ | environment,
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as expired:
        errors = (expired.stderr or b"").decode(errors="replace")
        raise Failure(f"no answer in {timeout} s\n{tail(errors)}") from None
    if child.returncode:
        errors = (child.stderr or child.stdout).decode(errors="replace")
        raise Failure(f"exit status {child.returncode}\n{tail(errors)}")
    return child.stdout.decode()


def find_nvcc() -> str | None:
    return shutil.which("nvcc") or shutil.which(TOOLKIT / "bin" / "nvcc")


def pool_flags() -> list[str]:
    return shlex.split(output_of([sys.executable, "-m", "vrampool", "config", "--cflags", "--libs"]))
