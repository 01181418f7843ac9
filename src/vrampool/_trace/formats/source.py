"""The bytes and lines of a trace file, unpacked and decoded as they are asked for."""

import codecs
import gzip
import io
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from vrampool._trace.model import Progress, TraceError

MAX_ROW_CHARACTERS = 65_536
MAX_UNPACKED_BYTES = 4 << 30

_CHUNK_BYTES = 1 << 16
# Enough to tell the format by.
_START_BYTES = 4096


class Source:
    def __init__(self, path: Path, file: io.BufferedReader, progress: Progress) -> None:
        self.path = path
        self.gzip_ends_early = False
        chunks = self._unpack(file, progress)
        self.start = b""
        # A pipe, or a gzip file of several members, can hand over a byte at a time.
        while len(self.start) < _START_BYTES and (chunk := next(chunks, b"")):
            self.start += chunk
        self.chunks = chain([self.start], chunks)

    @property
    def encoding(self) -> str:
        return "utf-16" if self.start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"

    @property
    def first_text(self) -> str:
        return self.start[:_START_BYTES].decode(self.encoding, "replace")

    def _unpack(self, file: io.BufferedReader, progress: Progress) -> Iterator[bytes]:
        packed_size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        size = 0
        try:
            # Unlike read, read1 hands over everything that comes before a premature end.
            while chunk := unpacked.read1(_CHUNK_BYTES):
                size += len(chunk)
                if max(size, packed_size) > MAX_UNPACKED_BYTES:
                    cause = f"is over the limit of {MAX_UNPACKED_BYTES:,} bytes unpacked; use a part of it"
                    raise TraceError(self.path, None, cause)
                progress("Reading", file.tell() / packed_size if packed_size else None)
                yield chunk
        except EOFError:
            self.gzip_ends_early = True


class Lines:
    def __init__(self, source: Source) -> None:
        self.whole_rows = 0
        self.unterminated_row: int | None = None
        self.ends_in_a_character = False
        self._source = source

    def _text(self) -> Iterator[str]:
        # Only Library and Line go beyond ASCII, so a legacy code page costs at most a letter of a name.
        characters = codecs.getincrementaldecoder(self._source.encoding)("replace")
        line_ends = io.IncrementalNewlineDecoder(None, True)
        yield from map(line_ends.decode, map(characters.decode, self._source.chunks))
        # Half a character at the very end is left out, or it could pass for a further field.
        self.ends_in_a_character = bool(characters.getstate()[0])
        yield line_ends.decode("", final=True)

    def batches(self) -> Iterator[tuple[int, list[str]]]:
        """Each comes with the number of its first row. A last line with no line end comes alone."""
        rest, row = "", 1
        for text in self._text():
            lines = (rest + text.replace("\0", "?")).split("\n")  # before Python 3.11, csv raises on a NUL
            longest = max(lines, key=len)
            if len(longest) > MAX_ROW_CHARACTERS:
                cause = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters; is this a CSV trace?"
                raise TraceError(self._source.path, f"row {row + lines.index(longest)}", cause)
            rest = lines.pop()
            yield row, lines
            row += len(lines)
            self.whole_rows = row - 1
        if rest and not self._source.gzip_ends_early:
            self.unterminated_row = row
            yield row, [rest]
