"""Measures vrampool beside its peers, and prints each ratio with its target.

Host timings differ between machines, so compare only figures from one run. The exit status is 1 if
something could not be measured; a missed target is printed and leaves the status alone.
"""

import argparse
import math
import os
import platform
import sys
from collections.abc import Callable, Collection
from importlib import metadata
from pathlib import Path

from . import peers, workloads
from .card import Card
from .report import GIB, Failure, Report
from .sections import (
    arrays,
    calls,
    changing_sizes,
    churn,
    commands,
    deep_sleep,
    driver,
    drop_in,
    first_runs,
    host_memory,
    neighbours,
    no_hook,
    overflow,
    oversize,
    paged_launches,
    recording,
    scale,
    schedules,
    sharing,
    sleep,
    thrust,
    traces,
    untuned,
    whole_programs,
)

SECTIONS = {
    "calls": calls.run,
    "arrays": arrays.run,
    "commands": commands.run,
    "host": host_memory.run,
    "thrust": thrust.run,
    "driver": driver.run,
    "traces": traces.run,
    "workloads": whole_programs.run,
    "first-runs": first_runs.run,
    "recording": recording.run,
    "sharing": sharing.run,
    "sleep": sleep.run,
    "deep-sleep": deep_sleep.run,
    "disk": deep_sleep.run_to_disk,
    "overflow": overflow.run,
    "oversize": oversize.run,
    "untuned": untuned.run,
    "paged-launches": paged_launches.run,
    "schedules": schedules.run,
    "neighbours": neighbours.run,
    "servers": neighbours.run_servers,
    "drop-in": drop_in.run,
    "no-hook": no_hook.run,
    "churn": churn.run,
    "sizes": changing_sizes.run,
    "scale": scale.run,
}
PROGRAMS = (*oversize.PROGRAMS, oversize.PAST_THE_CARD, *untuned.PROGRAMS)
LIBRARIES = ("vrampool", "torch", "cupy", "rmm", "jax", "transformers", "peft", "torchvision")
SETTINGS = ("VRAMPOOL_", "TORCH_CUDNN_")  # variables that change the figures


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def sizes_over(text: str) -> list[float]:
    sizes = list(dict.fromkeys(map(float, text.split(","))))
    if not all(1 <= size < math.inf for size in sizes):
        raise argparse.ArgumentTypeError("each must be a number, at least 1")
    return sizes


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    add("--json", type=Path, metavar="FILE", help="save every raw sample here, after each step")
    add("--peers", type=names_from(peers.ALL), metavar="A,B", help=f"from {', '.join(peers.ALL)}")
    add("--workloads", type=names_from(workloads.ALL), metavar="A,B", help=f"from {', '.join(workloads.ALL)}")
    add("--runs", type=int, default=5, metavar="N", help="timed runs of a workload (default: 5)")
    add("--finish-peers", action="store_true", help="keep running a peer that holds more than vrampool")
    add("--trace", type=Path, action="append", default=[], metavar="FILE", help="also replay this trace")
    add("--programs", type=names_from(PROGRAMS), metavar="A,B", help=f"from {', '.join(PROGRAMS)}")
    add("--ways", type=names_from(oversize.WAYS), metavar="A,B", help=f"from {', '.join(oversize.WAYS)}")
    add("--over", type=sizes_over, default=[1.5], metavar="X,Y", help="oversize's peak / cap (default: 1.5)")
    add("--time-limit", type=float, default=60, metavar="S", help="a run's load and rounds (default: 60)")
    add("--beside", type=Path, metavar="FOLDER", help="another install of vrampool, for untuned")
    options = parser.parse_intermixed_args()
    for name in options.sections:
        if name not in SECTIONS:
            parser.error(f"{name!r} is not one of {', '.join(SECTIONS)}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    for path in options.trace:
        if not path.is_file():
            parser.error(f"no trace at {path}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"no folder at {options.json.parent}")
    if not options.time_limit > 0:
        parser.error("--time-limit must be above 0")
    if options.beside:
        options.beside = options.beside.resolve()
        if not (options.beside / "vrampool/__init__.py").is_file():
            parser.error(f"no vrampool in {options.beside}")
    return options


def describe_machine() -> dict[str, str]:
    try:
        card = Card()
        machine = {"card": f"{card.name}, {card.total / GIB:.1f} GiB, driver for CUDA {card.cuda_version}"}
    except Failure as failure:
        machine = {"card": f"none ({failure})"}
    versions = {"Python": platform.python_version()}
    for distribution in metadata.distributions():
        name = distribution.metadata.get("Name", "")
        if name.split("-cu")[0] in LIBRARIES:  # cupy-cuda13x, rmm-cu13
            versions.setdefault(name, distribution.version)
    machine["versions"] = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
    if settings := [f"{name}={value}" for name, value in os.environ.items() if name.startswith(SETTINGS)]:
        machine["settings"] = " ".join(settings)
    return machine


def main() -> int:
    options = parse_options()
    report = Report(options.json, describe_machine())
    for name in options.sections or SECTIONS:
        with report.section(name):
            SECTIONS[name](options, report)
    report.summarise()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
