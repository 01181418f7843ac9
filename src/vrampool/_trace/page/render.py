"""Fills the page's templates, and packs the numbers that its scripts draw."""

import base64
import gzip
import json
import re
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from vrampool import _core
from vrampool._trace.model import Integers, Trace, counted
from vrampool._trace.summary import MOST_BANDS, Summary

_SCRIPTS = ("common", "steps", "readout", "timeline", "controls", "spread", "main")
_LONGEST_NAME = 200
_NO_REGION = "(no region)"
# These set the direction of what follows, and can reach past the element that isolates a name.
_DIRECTION_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#8b949e")
# In another order, or the largest region would look like the largest library.
_REGION_COLOURS = _COLOURS[3:7] + _COLOURS[:3] + _COLOURS[7:]


def render(title: str, trace: Trace, sections: list[Summary]) -> str:
    libraries = _colours([section.libraries for section in sections], _COLOURS)
    regions = _colours([section.regions for section in sections], _REGION_COLOURS)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=_core.format_size, counted=counted, shorten=_shorten, commas="{:,}".format, seconds=_seconds
    )
    environment.globals.update(no_region=_NO_REGION)
    charts = list(map(_chart_data, sections, libraries, regions))
    return environment.get_template("report.html").render(
        title=title,
        trace=trace,
        sections=sections,
        colours=[{"library": each, "region": other} for each, other in zip(libraries, regions, strict=True)],
        style=_read("report.css"),
        script="\n".join(_read(f"{name}.js") for name in _SCRIPTS),
        charts=_pack(json.dumps(charts, separators=(",", ":"))),
        plotly=_pack(get_plotlyjs()),
    )


def _read(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _pack(text: str) -> str:
    """Unpacked, Plotly alone is nearly 5 MB."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _shorten(name: str) -> str:
    """Keeps the end, where a source line has its file, number and function."""
    name = _DIRECTION_CONTROLS.sub(lambda control: ascii(control[0]).strip("'"), name)
    return name if len(name) <= _LONGEST_NAME else "…" + name[-_LONGEST_NAME:]


def _seconds(time: float) -> str:
    return f"{time:.6f}".rstrip("0").rstrip(".") + " s"


def _colours(bands: list[list[str]], palette: tuple[str, ...]) -> list[dict[str, str]]:
    """For each chart. A name has one colour in all of them, if there are colours enough."""
    names = list(dict.fromkeys(name for chart in bands for name in chart))
    return [dict(zip(names if len(names) <= MOST_BANDS else chart, palette, strict=False)) for chart in bands]


def _differences(values: Integers) -> list[int]:
    """They repeat, so they pack far smaller than the values."""
    differences: list[int] = np.diff(values, prepend=0).tolist()
    return differences


def _chart_data(summary: Summary, libraries: dict[str, str], regions: dict[str, str]) -> dict[str, Any]:
    timeline = summary.timeline

    def bands(
        names: list[str], colours: dict[str, str], live: list[Integers], asleep: list[Integers]
    ) -> list[dict[str, Any]]:
        return [
            {
                "name": _shorten(name) or _NO_REGION,
                "colour": colours[name],
                "bytes": _differences(awake),
                "asleep": _differences(away) if away.any() else None,
            }
            for name, awake, away in zip(names, live, asleep, strict=True)
        ]

    return {
        "events": _differences(timeline.events),
        "microseconds": _differences((timeline.times * 1e6).round().clip(max=2**62).astype(np.int64)),
        "seconds": min(round(summary.history.end, 6), 2**62 / 1e6),
        "libraries": bands(summary.libraries, libraries, timeline.by_library, timeline.asleep_by_library),
        "regions": bands(summary.regions, regions, timeline.by_region, timeline.asleep_by_region),
        "lines": [
            {"name": each.name, "dash": each.dash, "bytes": _differences(each.values)}
            for each in summary.reserved_lines
        ],
        "peak": {"step": timeline.peak, "size": _core.format_size(summary.at_peak.total.nbytes)},
        "failures": [
            {
                "step": step,
                "size": _core.format_size(failure.size) if failure.size else "an absurd size",
                "library": _shorten(failure.library),
            }
            for step, failure in zip(timeline.failures, summary.history.failures, strict=True)
        ],
        "bounds": summary.size_bounds,
        "counts": [counts.tolist() for counts in summary.counts_by_library],
    }
