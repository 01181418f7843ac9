"""`vrampool config`."""

import os
import shlex
import sys
from pathlib import Path

import vrampool
from vrampool import _core
from vrampool._base.errors import Error


def config(cflags: bool, libs: bool, cmake_dir: bool) -> None:
    package = Path(vrampool.__file__).parent
    if not (cflags or libs or cmake_dir):
        raise Error("say what to print: --cflags, --libs or --cmake-dir")
    if cflags or libs:
        flags = [f"-I{_usable(package / 'include')}"] if cflags else []
        _print(shlex.join(flags + _link_flags() if libs else flags))
    if cmake_dir:
        _print(str(package / "cmake"))


def _link_flags() -> list[str]:
    folder = search_path = _usable(Path(_core.__file__).parent / "lib")
    if "," in folder or shlex.quote(folder) != folder:
        # nvcc hands this text to a shell and g++ does not, so only one of them removes quotes. Either way
        # the list holds the folder, between two entries that can't exist.
        search_path = f'/dev/null/":{folder}:/dev/null/"'
    return [f"-L{folder}", "-l:libvrampool.so.1", "-Xlinker", f"-rpath={search_path}"]


def _usable(folder: Path) -> str:
    """The loader splits a path at a colon, and nvcc's shell expands the others even within quotes."""
    for character in ':$`"\\\n':
        if character in str(folder):
            raise Error(f"flags can't name {folder}, which holds {character!r}: install vrampool elsewhere")
    return str(folder)


def _print(line: str) -> None:
    # As bytes, since a path need not be valid in the terminal's encoding.
    sys.stdout.buffer.write(os.fsencode(line) + b"\n")
