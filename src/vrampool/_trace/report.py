"""Writes the report: one HTML file that needs no network."""

import base64
import gzip
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from vrampool import _core
from vrampool._trace.model import History, Progress, Trace, TraceError, counted, no_progress
from vrampool._trace.read import read_trace
from vrampool._trace.simulate import simulate
from vrampool._trace.summary import Summary, summarise

MOST_POOLS = 16
# In the whole page. More would make zooming slow, and the file large.
_MOST_POINTS = 20_000
_LONGEST_NAME = 200
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#8b949e")


@dataclass
class _Section:
    history: History
    summary: Summary
    reserved_is_simulated: bool
    notes: list[str]


def write_report(trace_path: Path, html_path: Path, progress: Progress = no_progress) -> Trace:
    """Returns the trace, for its warnings and notes. Raises TraceError. Never touches a GPU."""
    _check_destination(trace_path, html_path)
    trace = read_trace(trace_path, progress)
    by_peak = sorted(trace.pools, key=lambda history: -history.peak_live)
    drawn = {history.pool for history in by_peak[:MOST_POOLS]}
    if left_out := len(by_peak) - len(drawn):
        trace.warnings.append(f"the report leaves out the {counted(left_out, 'pool')} with the lowest peaks")
    points = _MOST_POINTS // len(drawn)
    sections = [_make_section(history, points, progress) for history in trace.pools if history.pool in drawn]
    progress("Writing the report", None)
    try:
        # A file name need not be valid Unicode.
        html_path.write_text(_render(trace, sections), encoding="utf-8", errors="replace")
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


def _make_section(history: History, points: int, progress: Progress) -> _Section:
    is_recorded = len(history.reserved.totals) > 0
    reserved = history.reserved if is_recorded else None
    notes = []
    if not is_recorded and len(history.events):
        try:
            reserved = simulate(history, 1, None, progress).reserved
            notes.append(
                "The trace does not say what was reserved. The line shows what vrampool would reserve, "
                "from a replay on the simulated device."
            )
        except TraceError as error:
            where = f" at {error.where}" if error.where else ""
            notes.append(
                f"There is no reserved line, because a simulated replay failed{where}: {error.cause}"
            )
    progress("Summarising", None)
    summary = summarise(history, reserved, points)
    if summary.timeline.is_thinned:
        notes.append(
            f"The chart has {len(summary.timeline.events):,} points for {len(history.events):,} events. "
            "It keeps the highest and lowest point of each stretch, so the peak is exact."
        )
    return _Section(history, summary, not is_recorded, notes)


def _shorten(name: str) -> str:
    """Keeps the end, where a source line has its file, number and function."""
    return name if len(name) <= _LONGEST_NAME else "…" + name[-_LONGEST_NAME:]


def _chart_data(section: _Section, colours: dict[str, str]) -> dict[str, Any]:
    timeline, spread = section.summary.timeline, section.summary.spread
    return {
        "events": timeline.events.tolist(),
        "times": timeline.times.round(6).tolist(),
        "peak": timeline.peak,
        "peakLabel": _core.format_size(section.summary.at_peak.total.nbytes),
        "reserved": None if timeline.reserved is None else timeline.reserved.tolist(),
        "reservedLabel": "reserved (simulated)" if section.reserved_is_simulated else "reserved",
        "bounds": spread.bounds,
        "libraries": [
            {
                "name": _shorten(name),
                "colour": colours[name],
                "live": live.tolist(),
                "counts": spread.by_library[name].tolist(),
            }
            for name, live in timeline.by_library.items()
        ],
    }


def _render(trace: Trace, sections: list[_Section]) -> str:
    # Imported here, so that the other commands start without them.
    import jinja2
    from plotly.offline import get_plotlyjs

    names = dict.fromkeys(name for section in sections for name in section.summary.timeline.by_library)
    colours = {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(names)}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        size=_core.format_size, counted=counted, shorten=_shorten, commas="{:,}".format
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = resources.files(__package__) / "page"
    template, style, script = (
        (page / f"report.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js")
    )
    return environment.from_string(template).render(
        trace=trace,
        sections=sections,
        colours=colours,
        charts=[_chart_data(section, colours) for section in sections],
        style=style,
        script=script,
        # Unpacked, the library alone is nearly 5 MB.
        plotly=base64.b64encode(gzip.compress(get_plotlyjs().encode(), 6, mtime=0)).decode(),
    )
