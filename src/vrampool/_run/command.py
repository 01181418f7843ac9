"""What `vrampool run` makes of the words that it is given."""

import os
import shutil
import stat
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from vrampool._base.errors import BadValue

_ELF, _ELF_64, _LOADER_SEGMENT = b"\x7fELF", b"\x7fELF\x02", 3


class Command(NamedTuple):
    executable: str
    words: list[str]

    @property
    def is_python(self) -> bool:
        return self.executable == sys.executable or Path(self.executable).name.startswith("python")


def resolve(words: list[str]) -> Command:
    """A module or a Python script runs in this Python. Anything else runs as a shell would run it."""
    if words in ([], ["-m"]):
        raise BadValue("name a script, a module after -m, or a command")
    name = words[0]
    if name.startswith("-") and name != "-m":
        raise BadValue(f"unknown option {name}: see `vrampool run --help`")
    if name == "-m" or _is_for_python(Path(name)):
        return Command(sys.executable, [sys.executable, *words])
    if executable := shutil.which(name) or shutil.which(os.path.join(".", name)):
        return Command(executable, words)
    if os.path.isdir(name):
        raise BadValue(f"{name} is a folder with no __main__.py")
    if os.path.exists(name):
        raise BadValue(f"{name} is not executable: use chmod +x, or name its interpreter before it")
    raise BadValue(f"there is no script {name}, and no such command. For a module, use -m")


def _is_for_python(path: Path) -> bool:
    if os.path.isdir(path):
        return any(path.glob("__main__.py*"))
    if not os.path.exists(path) or path.suffix == ".sh":
        return False
    # A look into a pipe would take the script's first bytes away.
    if path.suffix in (".py", ".pyc", ".pyz") or not path.is_file():
        return True
    if not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        first_line = file.readline(256)
    return b"python" in first_line if first_line.startswith(b"#!") else not first_line.startswith(_ELF)


def why_unreachable(executable: str) -> str | None:
    """For a program into which the system preloads nothing."""
    facts = os.stat(executable)
    if (facts.st_mode & stat.S_ISUID and facts.st_uid != os.getuid()) or (
        facts.st_mode & stat.S_ISGID and facts.st_gid != os.getgid()
    ):
        return "it is set-id"
    return "it is statically linked" if _is_static(executable) else None


def _is_static(executable: str) -> bool:
    try:
        with open(executable, "rb") as file:
            header = file.read(64)
            if not header.startswith(_ELF_64):
                return False
            table, entry_size, count = struct.unpack_from("32xQ14xHH", header)
            file.seek(table)
            return all(
                struct.unpack_from("I", file.read(entry_size))[0] != _LOADER_SEGMENT for _ in range(count)
            )
    except (OSError, ValueError, struct.error):  # starting it will say what is wrong, if anything is
        return False
