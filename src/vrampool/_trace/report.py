"""Writes the report: one HTML file that needs no network."""

from pathlib import Path

from vrampool._base.files import replacing
from vrampool._trace.address_limit import naming_host_shortage
from vrampool._trace.model import (
    KINDS,
    Format,
    History,
    PoolName,
    Progress,
    Trace,
    TraceError,
    counted,
    no_progress,
)
from vrampool._trace.page.render import render
from vrampool._trace.read import read_trace
from vrampool._trace.simulate import simulate
from vrampool._trace.summary import Summary

MOST_POOLS = 16
# In the whole page. Each costs a few bytes of the file.
MOST_STEPS = 400_000


def write_report(
    trace_path: Path, html_path: Path, progress: Progress = no_progress, title: str | None = None
) -> Trace:
    """Returns the trace, for its warnings and notes. Raises TraceError. Never touches a GPU."""
    _check_destination(trace_path, html_path)
    with naming_host_shortage(trace_path):
        trace = read_trace(trace_path, progress)
        histories = _pools_to_draw(trace)
        shares = _share_steps(histories)
        sections = [_make_section(history, shares[history.pool], progress) for history in histories]
        progress("Writing the report", None)
        # A file name need not be valid Unicode.
        page = render(title or trace_path.name, trace, sections).encode(errors="replace")
    try:
        with replacing(html_path) as file:
            file.write(page)
    except OSError as error:
        raise TraceError(html_path, None, f"can't be written: {error.strerror or error}") from None
    return trace


def _check_destination(trace_path: Path, html_path: Path) -> None:
    try:
        is_the_trace = html_path.samefile(trace_path)
    except OSError:
        is_the_trace = False
    if is_the_trace:
        raise TraceError(html_path, None, "is the trace itself; name another file for the report")


def _pools_to_draw(trace: Trace) -> list[History]:
    """Those that ran out come first, the latest at the top. Then each kind of memory, the fullest first."""
    failed = sorted(trace.failed_pools, key=lambda each: (each.failures[-1].time, each.failures[-1].row))
    failed.reverse()
    others = [
        history for history in trace.pools if not history.failures and (history.peak_live or not failed)
    ]
    others.sort(key=lambda history: -history.peak_live)
    if left_out := len((failed + others)[MOST_POOLS:]):
        trace.warnings.append(f"the report leaves out the {counted(left_out, 'pool')} with the lowest peaks")
    ranked = (failed + others)[:MOST_POOLS]
    return sorted(ranked, key=lambda history: -1 if history.failures else KINDS.index(history.pool.kind))


def _share_steps(histories: list[History]) -> dict[PoolName, int]:
    """What a short history does not need goes to the longer ones."""
    needs = {
        each.pool: 1 + len(each.events) + len(each.reserved.totals) + len(each.failures) for each in histories
    }
    shares, left = {}, MOST_STEPS
    for done, pool in enumerate(sorted(needs, key=needs.__getitem__)):
        shares[pool] = min(needs[pool], left // (len(needs) - done))
        left -= shares[pool]
    return shares


def _make_section(history: History, most_steps: int, progress: Progress) -> Summary:
    is_recorded = history.recorded_peak_reserved is not None
    simulated, peak, notes = None, 0, []
    # A snapshot's own figure is PyTorch's, and says nothing of what this pool would hold.
    if len(history.events) and (history.format is Format.SNAPSHOT or not is_recorded):
        try:
            replay = simulate(history, 1, None, progress)
            simulated, peak = replay.reserved, replay.peak_reserved
            notes.append(
                ("" if is_recorded else "The trace does not say what was reserved. ")
                + "The simulated line shows what vrampool would reserve, from a replay with no GPU."
            )
            if replay.caveat:
                notes.append(f"{replay.caveat}.")
        except TraceError as error:
            where = f" at {error.where}" if error.where else ""
            notes.append(
                f"There is no line for vrampool, because a simulated replay failed{where}: {error.cause}"
            )
    progress("Summarising", None)
    summary = Summary(history, simulated, most_steps, peak)
    if summary.timeline.is_thinned:
        notes.append(
            f"The chart has {len(summary.timeline.events):,} points for {len(history.events):,} events. "
            "It keeps each band's high in each stretch, and the readout names the event that it shows."
        )
    summary.notes = notes
    return summary
