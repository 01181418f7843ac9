"""`vrampool replay`."""

import json
import os
from pathlib import Path
from typing import Any

from rich.table import Table

from vrampool import _core
from vrampool._base.errors import Error
from vrampool._cli.output import say, stdout
from vrampool._cli.progress import say_what_was_left_out, shown_progress
from vrampool._pool import pools
from vrampool._trace.address_limit import limit_in_the_way, naming_host_shortage
from vrampool._trace.model import KINDS, Format, History, Trace, TraceError, counted
from vrampool._trace.read import read_trace
from vrampool._trace.replay import DoesNotFit, Replay, replay_history
from vrampool._trace.simulate import find_smallest_limit, simulate


def replay(
    path: Path,
    limit: str | None,
    smallest_limit: bool,
    passes: int,
    device: int | None,
    kind: str | None,
    as_json: bool,
) -> None:
    if passes < 1:
        raise Error(f"--passes must be 1 or more, not {passes}")
    if kind not in (None, *KINDS):
        raise Error(f"--kind must be device, pinned or managed, not {kind!r}")
    if smallest_limit and limit is not None:
        raise Error("--smallest-limit tries limits of its own, so leave out --limit")
    try:
        with naming_host_shortage(path):
            with shown_progress() as progress:
                trace = read_trace(path, progress)
            say_what_was_left_out(trace)
            history = trace.choose(kind, device)
            _say_which_pool(trace, history)
            figures = _search(history, passes) if smallest_limit else _replay(history, passes, limit)
    except TraceError:
        raise
    except Error as error:  # CUDA itself does not start with too few addresses
        raise Error("; ".join(filter(None, [str(error), limit_in_the_way()]))) from None
    if as_json:
        print(json.dumps(figures))
    else:
        stdout.print(_replay_table(figures, trace.format))


def _say_which_pool(trace: Trace, chosen: History) -> None:
    others = [
        f"{counted(len(history.sizes), 'allocation')} in {history.pool}"
        for history in trace.pools
        if history is not chosen
    ]
    if others:
        say(f"{trace.path}: replaying {chosen.pool}; skipped {', '.join(others)} (see --device and --kind)")


def _replay(history: History, passes: int, limit: str | None) -> dict[str, Any]:
    _open_device()
    pool = pools.pool(history.pool.kind)
    pool.overflow = None  # whatever the environment says, or every trace would fit
    if limit is not None:
        try:
            pool.limit = limit
        except ValueError as error:
            raise Error(f"--limit: {error}") from None
    try:
        with shown_progress() as progress:
            return _figures(history, replay_history(history, passes, progress))
    except DoesNotFit as error:
        if (size := _simulated_size_in_the_way(pool, history.pool.kind)) is None:
            raise
        # The pool's own advice, to raise the limit, would not help.
        request = error.cause.partition(": ")[0]
        advice = f"the simulated device has only {_core.format_size(size)}; raise VRAMPOOL_SIMULATED_MEMORY"
        raise DoesNotFit(error.path, error.where, f"{request}: {advice}") from None


def _simulated_size_in_the_way(pool: pools.Pool, kind: str) -> int | None:
    """The simulated device's size, if that is what bounds the pool."""
    if not _core.is_simulated() or kind == "pinned":
        return None
    _, size = _core.device_memory(pool._native.device)
    # A limit lets managed memory outgrow the device.
    return size if pool.limit is None or (kind == "device" and pool.limit > size) else None


def _search(history: History, passes: int) -> dict[str, Any]:
    with shown_progress() as progress:
        unlimited = simulate(history, passes, None, progress)
        smallest = find_smallest_limit(history, passes, unlimited.peak_reserved, progress)
    return {**_figures(history, unlimited), "smallest_limit": smallest}


def _figures(history: History, result: Replay) -> dict[str, Any]:
    if result.caveat:
        say(f"warning: {result.caveat}", "yellow")
    recorded = history.recorded_peak_reserved
    return {
        "backend": result.backend,
        "allocations": len(history.sizes),
        "peak_live": history.peak_live,
        "peak_reserved": result.peak_reserved,
        "driver_calls": result.driver_calls,
        **({} if recorded is None else {"recorded_peak_reserved": recorded}),
    }


def _open_device() -> None:
    """Falls back to the simulated device only where the user has not chosen a backend."""
    try:
        _core.backend()
    except Error:
        if os.environ.get("VRAMPOOL_BACKEND"):
            raise
        _core.use_simulated_device()
        say("no usable GPU, so replaying on the simulated device")


def _replay_table(figures: dict[str, Any], format: Format) -> Table:
    live = figures["peak_live"]

    def beside_live(size: int) -> str:
        return _core.format_size(size) + (f" ({size / live:.3f} x peak live)" if live else "")

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row("Backend", figures["backend"])
    table.add_row("Allocations per pass", f"{figures['allocations']:,}")
    table.add_row("Peak live", _core.format_size(live))
    if (recorded := figures.get("recorded_peak_reserved")) is None:
        table.add_row("Peak reserved", beside_live(figures["peak_reserved"]))
    else:
        by_pytorch = format is Format.SNAPSHOT
        then, now = ("by PyTorch", "by vrampool") if by_pytorch else ("when recorded", "in this replay")
        table.add_row(f"Peak reserved {then}", beside_live(recorded))
        table.add_row(f"Peak reserved {now}", beside_live(figures["peak_reserved"]))
    table.add_row("Driver calls per pass", ", ".join(map(str, figures["driver_calls"])))
    if (smallest := figures.get("smallest_limit")) is not None:
        table.add_row("Smallest limit", f"{beside_live(smallest)}: --limit {smallest >> 20}MiB")
    return table
