"""Starts programs with the watch on their driver calls, and without. The watch can't be undone."""

import json
import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/gpu/intercept/programs"
VRAMPOOL_RUN = (sys.executable, "-m", "vrampool", "run")
# These would choose an allocator for a library, or keep it off the GPU.
NOT_INHERITED = ("XLA_PYTHON_CLIENT_", "JAX_PLATFORMS", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
PRELUDE = """
import pytest, vrampool
from support import GIB, MIB

def watch(*libraries, **options):
    statuses = vrampool.install(*libraries, **options)
    assert statuses["driver"].state == "pooled", statuses
"""


def needs(*packages):
    """Looks for them, and imports none: that could start CUDA in the process of every other test."""
    missing = [package for package in packages if not find_spec(package)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def launch(*command, check=True, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    paths = filter(None, [ROOT, ROOT / "tests", PROGRAMS, os.environ.get("PYTHONPATH")])
    ours = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONFAULTHANDLER": "1"}
    result = subprocess.run(
        [str(word) for word in command],
        env=inherited | ours | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=120,
    )
    print(result.stdout)
    if check and result.returncode:
        pytest.fail(f"exit status {result.returncode}\n{result.stderr[-6000:]}", pytrace=False)
    return result


def python(code):
    """The command that runs this code, with `watch` in scope: an install() that must include the watch."""
    return sys.executable, "-c", PRELUDE + textwrap.dedent(code)


def run(code, **variables):
    return launch(*python(code), **variables)


def answer_of(result):
    """The JSON on the last line, since libraries print too."""
    return json.loads(result.stdout.splitlines()[-1])
