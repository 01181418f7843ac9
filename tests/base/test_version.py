"""The version is the same wherever it is asked for."""

import importlib.metadata
import os
import re

from support import run_python
from support.building import flags, output_of
from support.traces import command

import vrampool


def test_the_package_and_its_metadata_agree():
    assert re.match(r"\d+\.\d+\.\d+", vrampool.__version__)
    assert vrampool.__version__ == importlib.metadata.version("vrampool")


def test_the_command_prints_it_with_no_gpu():
    result = command("--version", VRAMPOOL_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout, result.stderr) == (0, f"vrampool {vrampool.__version__}\n", "")


def test_the_c_macro_agrees(tmp_path):
    source, program = tmp_path / "version.cpp", tmp_path / "version"
    source.write_text("#include <stdio.h>\n#include <vrampool.h>\nint main() { puts(VRAMPOOL_VERSION); }\n")
    output_of(os.environ.get("CXX", "c++"), source, "-o", program, *flags())
    assert output_of(program) == f"{vrampool.__version__}\n"


def test_a_program_under_run_can_ask_for_it_first(tmp_path):
    script = tmp_path / "ask.py"
    script.write_text("import vrampool; print(vrampool.__version__)")
    assert command("run", script).stdout == f"{vrampool.__version__}\n"


def test_importing_the_package_does_not_read_it():
    run_python("import sys, vrampool; assert 'vrampool._base.version' not in sys.modules")
