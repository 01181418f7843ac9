"""Reads a trace in any format, plain or gzipped. The content tells which it is."""

import errno
import gzip
import zlib
from pathlib import Path

from vrampool._trace.formats.snapshot import is_snapshot, read_snapshot
from vrampool._trace.formats.source import Source
from vrampool._trace.formats.table import read_table
from vrampool._trace.model import Format, Progress, Trace, TraceError, no_progress
from vrampool._trace.pairing import BadRow

_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh9": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}


def read_trace(path: Path, progress: Progress = no_progress) -> Trace:
    """Raises TraceError for anything broken or ambiguous."""
    try:
        with path.open("rb") as file:
            return _read(Source(path, file, progress), progress)
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(path, None, f"the gzip data is damaged: {error}") from None
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from None
        raise TraceError(path, None, f"can't be read: {error.strerror or error}") from None


def _read(source: Source, progress: Progress) -> Trace:
    if is_snapshot(source):
        return read_snapshot(source, progress)
    for magic, name in _OTHER_ARCHIVES.items():
        if source.start.startswith(magic):
            raise TraceError(source.path, None, f"is packed with {name}; a trace must be plain or gzipped")
    try:
        return read_table(source)
    except BadRow as bad:
        raise TraceError(source.path, Format.CSV.name_row(bad.row), bad.cause) from None
