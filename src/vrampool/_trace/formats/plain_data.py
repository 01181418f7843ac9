"""Loads a pickle or JSON in a process of its own. Nothing in it is ever run.

Even with no code in it, a damaged pickle can overflow the stack, or take any memory and time.
"""

import gc
import io
import json
import pickle
import re
import reprlib
import resource
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from vrampool._trace.address_limit import limit_in_the_way, mapped_bytes, out_of_addresses
from vrampool._trace.child import ChildDied, run_in_child
from vrampool._trace.formats.source import Source
from vrampool._trace.model import Progress, Trace, TraceError

_Convert = Callable[[Path, object, Progress], Trace]


class Malformed(Exception):
    """The cause alone: whoever catches it says where."""


class _PlainData(pickle.Unpickler):
    """Whatever a pickle calls, it must look up here first."""

    def find_class(self, module: str, name: str) -> NoReturn:
        wanted = reprlib.repr(f"{module}.{name}")
        raise Malformed(f"refers to {wanted}, but a snapshot holds only plain data; nothing was run")


def is_pickle(start: bytes) -> bool:
    return bool(re.match(rb"\x80[\x02-\x05]", start))


def read(source: Source, convert: _Convert, progress: Progress) -> Trace:
    data = b"".join(source.chunks)
    if source.gzip_ends_early:
        raise TraceError(
            source.path, None, "the gzip data is cut short, and part of a snapshot can't be read"
        )
    try:
        return run_in_child(_read_with_limits, source.path, data, convert, progress=progress, variables={})
    except (ChildDied, MemoryError) as death:
        if limit := limit_in_the_way(_allowance(data)):
            cause = f"ran out of memory as it was loaded: {out_of_addresses(limit)}"
        elif isinstance(death, MemoryError):
            cause = f"the {_form(data)} is damaged: it asks for far more memory than its size explains"
        else:
            cause = f"the {_form(data)} is damaged: loading it ended with {death}"
        raise TraceError(source.path, None, cause) from None


def _form(data: bytes) -> str:
    return "pickle" if is_pickle(data) else "JSON"


def _allowance(data: bytes) -> int:
    return (512 << 20) + 100 * len(data)


def _lower_limit(which: int, limit: int) -> None:
    soft, hard = resource.getrlimit(which)
    resource.setrlimit(which, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))


def _read_with_limits(path: Path, data: bytes, convert: _Convert, progress: Progress) -> Trace:
    _lower_limit(resource.RLIMIT_AS, mapped_bytes() + _allowance(data))
    _lower_limit(resource.RLIMIT_CPU, 10 + 2 * (len(data) >> 20))
    _lower_limit(resource.RLIMIT_CORE, 0)
    gc.disable()  # it would walk millions of dictionaries again and again, and find no garbage
    progress("Loading the snapshot", None)
    try:
        return convert(path, _load(data), progress)
    except Malformed as error:
        raise TraceError(path, None, str(error)) from None


def _whole_if_exact(text: str) -> int | float:
    """Some writers of JSON add ".0" to every number. Past 2^53, they have lost digits."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


def _load(data: bytes) -> object:
    try:
        return (
            _PlainData(io.BytesIO(data)).load()
            if is_pickle(data)
            else json.loads(data, parse_float=_whole_if_exact)
        )
    except (Malformed, MemoryError):
        raise
    except Exception as error:  # pickle documents no complete list
        cause = str(error)[:100] or type(error).__name__
        raise Malformed(f"the {_form(data)} is damaged or cut short: {cause}") from None
