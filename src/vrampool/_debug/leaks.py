"""Finding the blocks that a piece of code leaves behind."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._base.tables import printable

_MOST_LINES = 20


class Leaked(Error, AssertionError):
    pass


@contextlib.contextmanager
def check_leaks() -> Iterator[None]:
    """Fails if a block that was made inside, on any thread, is still live at the end."""
    __tracebackhide__ = True
    origins = _core.Origins()
    try:
        yield
    except BaseException:
        origins.stop()
        raise
    if leaks := finish_check(origins):
        raise Leaked(leaks)


def finish_check(origins: _core.Origins) -> str | None:
    """Describes the blocks that are left, if any. Garbage, and what libraries merely cache, is no leak."""
    try:
        for dearest in (_core.Cost.garbage, _core.Cost.workspace):
            if _left_behind(origins):
                _core.reclaim(dearest)
        leaks = _left_behind(origins)
    finally:
        origins.stop()
    return _describe(leaks) if leaks else None


def _left_behind(origins: _core.Origins) -> dict[str, list[tuple[int, int]]]:
    """Each block's address and size, by who made it and where."""
    leaks = defaultdict(list)
    for kind, start, size, library, source_line in origins.live():
        if library not in (b"persistent", b"sleep"):  # those are meant to stay
            where = f"at {source_line.decode(errors='replace')}" if source_line else "outside Python"
            leaks[f"{kind.name} memory, made by {library.decode(errors='replace')} {where}"].append(
                (start, size)
            )
    return leaks


def _describe(leaks: dict[str, list[tuple[int, int]]]) -> str:
    def total(blocks: list[tuple[int, int]]) -> int:
        return sum(size for _, size in blocks)

    def amount(blocks: list[tuple[int, int]]) -> str:
        count = f"1 block at {blocks[0][0]:#x}" if len(blocks) == 1 else f"{len(blocks):,} blocks"
        return f"{_core.format_size(total(blocks))} in {count}"

    largest_first = sorted(leaks.items(), key=lambda item: (-total(item[1]), item[0]))
    lines = [f"  {amount(blocks)} of {printable(origin)}" for origin, blocks in largest_first[:_MOST_LINES]]
    if rest := largest_first[_MOST_LINES:]:
        lines.append(f"  and {amount([block for _, blocks in rest for block in blocks])} from other places")
    everything = [block for blocks in leaks.values() for block in blocks]
    return "\n".join([f"{_core.format_size(total(everything))} was left behind:", *lines])
