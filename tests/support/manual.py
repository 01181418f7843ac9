"""Finds the manual's examples, and runs each with what its page takes for granted."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from support import building
from support.building import output_of

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]

LOCAL_CLUSTER = """
import distributed
cluster = distributed.LocalCluster(
    n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0"
)
scheduler_address = cluster.scheduler_address
"""
TRAINING_SCRIPT = "import vrampool; vrampool.pool().allocate('1MiB')"
CMAKE_PROJECT = f"""
cmake_minimum_required(VERSION 3.20)
project(example CXX)
add_executable(my_module "{building.EXAMPLES}/no_python.cpp")
"""
CPP_PROGRAM = """
#include <vrampool/thrust.hpp>
{includes}
int main() {{
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  {statements}
  return cudaDeviceSynchronize();
}}
"""


class Example(NamedTuple):
    name: str
    page: Path
    language: str
    code: str

    @property
    def needs_gpu(self):
        return self.language == "cpp" or bool(re.search(r"torch\.|two_modules", self.code))

    def run(self):
        """In the current folder, which must be empty."""
        for folder in ("benchmarks", "examples"):
            Path(folder).symlink_to(ROOT / folder)
        getattr(self, f"_run_{self.language}")()

    def _run_python(self):
        uses_cluster = "scheduler_address" in self.code
        prelude = LOCAL_CLUSTER if uses_cluster else ""
        output = output_of(sys.executable, "-c", prelude + self.code)
        assert output.endswith(" 0\n") if uses_cluster else output in self.page.read_text(), output

    def _run_sh(self):
        Path("train.py").write_text(TRAINING_SCRIPT)
        shell(self.code)

    def _run_console(self):
        command, expected = self.code.removeprefix("$ ").split("\n", 1)
        assert shell(command).split() == expected.split()

    def _run_csv(self):
        Path("trace.csv").write_text(self.code)
        assert '"allocations": 1,' in shell("vrampool replay trace.csv --json")

    def _run_cmake(self):
        Path("CMakeLists.txt").write_text(CMAKE_PROJECT + self.code)
        shell('cmake -B build -Dvrampool_DIR="$(vrampool config --cmake-dir)"; cmake --build build')
        assert output_of("build/my_module") == building.NO_PYTHON_OUTPUT

    def _run_cpp(self):
        includes, statements = re.fullmatch(r"((?:#.*\n)*)([\s\S]*)", self.code).groups()
        Path("example.cu").write_text(CPP_PROGRAM.format(includes=includes, statements=statements))
        output_of(
            building.NVCC, "-std=c++17", "-arch=native", "example.cu", "-o", "example", *building.flags()
        )
        output_of("./example")


def shell(script):
    python = shlex.quote(sys.executable)
    commands = f'python() {{ {python} "$@"; }}; vrampool() {{ python -m vrampool "$@"; }}\n'
    path = os.pathsep.join([os.environ["PATH"], os.path.dirname(building.NVCC or "/")])
    return output_of("bash", "-ec", commands + script, PATH=path, COLUMNS="200")


# Text is no program. The README's own commands are run by .ci/run and .ci/packages.
EXAMPLES = [
    Example(f"{page.stem}-{number}", page, language, code)
    for page in PAGES
    for number, (language, code) in enumerate(re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL))
    if language != "text" and not code.startswith(("pip ", "make "))
]
