"""The steps by which the Makefile sets up its environment. Runs before anything is installed.

environment.py describe        prints what tells this Python from another
environment.py create FOLDER   makes an environment that also sees this Python's packages
environment.py build-tools     installs what building needs into this Python
"""

import importlib.util
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PRINT_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"
PRINT_MISSING_TOOLS = (
    "import scikit_build_core.build as b; print(*b.get_requires_for_build_wheel(), sep='\\n')"
)


def run(python, *arguments):
    """Returns the lines that it printed. If it fails, it has said why."""
    result = subprocess.run([python, *arguments], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(result.returncode)
    return [line for line in result.stdout.splitlines() if line]


def describe():
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("vrampool needs Python 3.10 or later")
    print(sys.prefix, sys.version)


def create(name):
    """An active environment is used as it is, and one that make did not create is never cleared."""
    folder = Path(name)
    python, mark = folder / "bin/python", folder / "made-by-make"
    if folder.exists() and folder.samefile(sys.prefix):
        return
    if folder.exists() and not mark.exists():
        sys.exit(f"{folder} exists already: activate it, or name another folder with VENV=")
    print(f"Creating {folder}", flush=True)
    run(sys.executable, "-m", "venv", "--clear", "--without-pip", folder)
    mark.touch()
    for build in ("venv", "sanitize"):  # they remember the old environment's tools
        shutil.rmtree(ROOT / "build" / build, ignore_errors=True)
    # Debian's Python may lack ensurepip; its own pip then shows through the .pth file.
    if importlib.util.find_spec("ensurepip"):
        run(python, "-m", "ensurepip")
    # --system-site-packages would not do: it skips this Python's packages if they are a venv's.
    shown = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    lines = [f"import site; site.addsitedir({packages!r})\n" for packages in shown]
    Path(run(python, "-c", PRINT_PACKAGES)[-1], "invoking-python.pth").write_text("".join(lines))


def install(requirements):
    if requirements:
        run(sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements)


def install_build_tools():
    """They stay installed, so a rebuild is incremental, and pip fetches only what is missing."""
    # Python 3.10 has no tomllib.
    requires = re.search(r"^requires = \[(.*)\]$", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    install(re.findall(r'"(.*?)"', requires))
    install(run(sys.executable, "-c", PRINT_MISSING_TOOLS))  # CMake and Ninja, if the machine has none


if __name__ == "__main__":
    {"describe": describe, "create": create, "build-tools": install_build_tools}[sys.argv[1]](*sys.argv[2:])
