"""Draws seconds a round against size over the card, from files that `oversize --json` wrote.

Of two samples for one point, the later file's is drawn.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, LogLocator, NullLocator, StrMethodFormatter

from ..sections.oversize import PROGRAMS

Points = dict[float, dict[str, Any]]  # by size over the card

# The background is transparent, so each colour has to stand out from both white and near black.
INK = "#7a828c"
LINES = {
    "vrampool": {"label": "vrampool", "color": "#2f81f7", "marker": "o", "linewidth": 2.2, "zorder": 4},
    "by_hand": {"label": "by hand", "color": "#db6d28", "marker": "s", "linewidth": 1.5},
    "prefetched": {"label": "by hand, prefetched", "color": "#2da44e", "marker": "^", "linewidth": 1.5},
    "floor": {"label": "floor", "color": INK, "linestyle": ":", "linewidth": 1.5},
}
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "lines.markersize": 5.5,
    "svg.hashsalt": "oversize",  # the same samples give the same file
}


def read(paths: list[Path]) -> dict[str, dict[str, Points]]:
    """By program and way. A run with no limit counts as size 1."""
    programs: dict[str, dict[str, Points]] = {}
    for path in paths:
        for sample in json.loads(path.read_text())["samples"]:
            if sample["section"] == "oversize" and "way" in sample and sample.get("same", True):
                way = "vrampool" if sample["way"] == "fits" else sample["way"]
                programs.setdefault(sample["program"], {}).setdefault(way, {})[sample["over"] or 1] = sample
    return {name: programs[name] for name in PROGRAMS if name in programs}


def draw_panel(axes: Axes, ways: dict[str, Points]) -> None:
    for way, style in LINES.items():
        if way not in ways:
            continue
        # With room for everything, nobody offloads.
        points = sorted((ways[way] if way == "vrampool" else ways["no_cap"] | ways[way]).items())
        fitting = [(over, sample["later"]) for over, sample in points if sample.get("fits", True)]
        axes.plot(*zip(*fitting, strict=True), **style)
        for over, sample in points:
            if not sample.get("fits", True):
                axes.plot(
                    over, sample["later"], color=style["color"], marker=style["marker"], fillstyle="none"
                )
    axes.set(xscale="log", yscale="log")
    axes.xaxis.set_major_locator(FixedLocator(sorted({over for points in ways.values() for over in points})))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_locator(NullLocator())
    axes.grid(axis="y", color=INK, alpha=0.2)


def draw(programs: dict[str, dict[str, Points]]) -> Figure:
    figure = Figure(figsize=(max(2.5 * len(programs), 8), 3.4), layout="constrained")
    panels = figure.subplots(1, len(programs), squeeze=False)[0]
    for axes, (name, ways) in zip(panels, programs.items(), strict=True):
        draw_panel(axes, ways)
        axes.set_title(name)
    panels[0].set_ylabel("seconds a round")
    figure.supxlabel("the program's peak memory over the card's", fontsize="medium")
    drawn = [(way, points) for ways in programs.values() for way, points in ways.items()]
    keys = [Line2D([], [], **style) for way, style in LINES.items() if way in dict(drawn)]
    if any(not sample.get("fits", True) for _, points in drawn for sample in points.values()):
        hollow = {"label": "does not fit", "fillstyle": "none", "linestyle": ""}
        keys.append(Line2D([], [], **LINES["by_hand"] | hollow))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.oversize.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[2] / "docs/oversize.svg")
    options = parser.parse_args()
    for path in options.files:
        if not path.is_file():
            parser.error(f"no file at {path}")
    if not (programs := read(options.files)):
        parser.error("these files have no samples of the oversize section")
    with matplotlib.rc_context(STYLE):
        draw(programs).savefig(options.output, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
