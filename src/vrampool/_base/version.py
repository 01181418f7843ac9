"""The version, from the one line that states it."""

from pathlib import Path

_HEADER = Path(__file__).parents[1] / "include" / "vrampool.h"

VERSION = _HEADER.read_text(encoding="utf-8").partition('#define VRAMPOOL_VERSION "')[2].partition('"')[0]
