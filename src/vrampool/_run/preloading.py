"""The variables that reach processes with no Python. preload/ and core/api/program.cpp read them."""

import os
import sys
from pathlib import Path

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._debug.recording import split_for_process
from vrampool._run.launch import Settings

_LIBRARY = Path(_core.__file__).parent / "lib/libvrampool_preload.so"


def variables_for(settings: Settings) -> dict[str, str]:
    if os.environ.get("VRAMPOOL_INTERCEPT") == "0":
        raise Error("VRAMPOOL_INTERCEPT=0 is set")
    if {":", ";"} & set(str(_LIBRARY)):
        raise Error(f"the system can't preload from a path with a colon or semicolon: {_LIBRARY.parent}")
    stem, suffix = split_for_process(Path(settings.trace)) if settings.trace else ("", "")
    variables = {
        "VRAMPOOL_RUN_USAGE": settings.usage_file,
        "VRAMPOOL_RUN_PYTHON": sys.executable,
        "VRAMPOOL_RUN_TRACE_STEM": stem,
        "VRAMPOOL_RUN_TRACE_SUFFIX": suffix,
        "LD_PRELOAD": _appended("LD_PRELOAD", str(_LIBRARY)),
        # AddressSanitizer refuses to start unless it is the first library.
        "ASAN_OPTIONS": _appended("ASAN_OPTIONS", "verify_asan_link_order=0"),
    }
    if settings.everything:
        variables["VRAMPOOL_RUN_EVERYTHING"] = "1"
    if settings.share:
        variables["VRAMPOOL_RUN_SHARE"] = "1"
    if settings.sleep_when_idle is not None:
        variables["VRAMPOOL_RUN_SLEEPS_AFTER_MS"] = str(round(settings.sleep_when_idle * 1000))
    if " " in str(_LIBRARY):  # which LD_PRELOAD takes for the end of a name
        variables["LD_PRELOAD"] = _appended("LD_PRELOAD", _LIBRARY.name)
        variables["LD_LIBRARY_PATH"] = _appended("LD_LIBRARY_PATH", str(_LIBRARY.parent))
    return variables


def _appended(variable: str, item: str) -> str:
    return ":".join(filter(None, [os.environ.get(variable), item]))
