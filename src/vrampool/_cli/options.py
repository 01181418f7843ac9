"""The subcommands and their options. It imports none of them, since most need something that is slow."""

from argparse import Action, ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vrampool._base.version import VERSION

_Add = Callable[..., Action]
_TRACE = "A vrampool trace, an RMM log or a PyTorch snapshot, plain or gzipped."
_PID = "A process of yours. Its descendants and fellow ranks count too."
_REQUESTS = {
    "trim": "Make a running job give its unused memory back.",
    "sleep": "Move a running job's memory off the card, until its next GPU work.",
    "wake": "Bring a sleeping job's memory back to the card.",
    "pause": "Move a running job off the card, and hold its GPU work until `resume`.",
    "resume": "Let a paused job go on. It wakes at its next GPU work, as soon as there is room.",
}


def parse(words: list[str]) -> dict[str, Any]:
    """The `module` and the `command` in it, and that function's arguments. Exits if the words are wrong."""
    parser = ArgumentParser(
        "vrampool", description="One GPU memory pool for every library in a process.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"vrampool {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, module: str | None = None, usage: str | None = None) -> _Add:
        own = commands.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False)
        own.set_defaults(module=module or name)
        return own.add_argument

    purpose = "Run an unchanged program on the pool, its child processes too, then print who used what."
    of_run = _run(command("run", purpose, usage="%(prog)s [OPTIONS] {COMMAND | SCRIPT | -m MODULE} ..."))
    add = command("top", "Show every process on each card, live. Prints once when it is not on a terminal.")
    add("--json", dest="as_json", action="store_true", help="Print one list of processes, and exit.")
    add = command("metrics", "Serve what `top` shows, for Prometheus.")
    add("--port", type=int, default=9863, help="0 takes any that is free. Default: %(default)s.")
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in. Default: %(default)s.")
    for name, purpose in _REQUESTS.items():
        _request(name, command(name, purpose, "requests"))
    _replay(command("replay", "Serve a trace from the pool, and show how much memory that took."))
    add = command("report", "Draw who held what, and when, as one page that works offline.")
    add("path", type=Path, metavar="TRACE", help=_TRACE)
    add("--output", "-o", type=Path, required=True, metavar="FILE.html", help="The page to write.")
    command("doctor", "Show the driver, the devices and each library: pooled or not, and why.")
    add = command("config", "Print how C++ code builds against the pool. The flags suit both g++ and nvcc.")
    add("--cflags", action="store_true", help="Flags to compile with.")
    add("--libs", action="store_true", help="Flags to link with.")
    add("--cmake-dir", action="store_true", help="The value for vrampool_DIR.")

    if not words:
        parser.exit(2, parser.format_help())
    if words[0] != "run":
        return vars(parser.parse_args(words))
    # Everything from the command onwards belongs to the program, so argparse must not see it.
    lengths = {"-h": 1, "--help": 1} | {each.option_strings[0]: 1 + (each.nargs != 0) for each in of_run}
    end = 1
    while end < len(words) and words[end].partition("=")[0] in lengths:
        end += lengths.get(words[end], 1)
    program = words[end + 1 :] if words[end : end + 1] == ["--"] else words[end:]
    return {**vars(parser.parse_args(words[:end])), "program": program}


def _run(add: _Add) -> list[Action]:
    idle = "After S seconds with no GPU work, sleep when they need the room."
    record = "Write a trace. Child processes write FILE with their id in its name."
    return [
        add("--limit", metavar="SIZE", help="Cap on each process's device pools, such as 20GiB or 90%%."),
        add("--everything", action="store_true", help="Pool plain cudaMalloc memory in Python too."),
        add("--overflow", metavar="SIZE", help="Host memory that a full device pool may grow into."),
        add("--share", action="store_true", help="Give unused memory to your processes that are short."),
        add("--sleep-when-idle", type=float, metavar="S", help=idle),
        add("--record", type=Path, metavar="FILE", help=record),
        add("--lines", action="store_true", help="Note the Python line that made each block."),
        add("--report", type=Path, metavar="FILE", help="Write an HTML report as each process ends."),
    ]


def _request(name: str, add: _Add) -> None:
    add("pid", type=int, metavar="PID", help=_PID)
    if name == "sleep":
        add("--deep", action="store_true", help="Take its contexts off the card too.")
    if name in ("sleep", "pause"):
        add("--timeout", type=float, default=30, metavar="S", help="To wait for its GPU work. Default: 30.")


def _replay(add: _Add) -> None:
    add("path", type=Path, metavar="TRACE", help=_TRACE)
    add("--limit", metavar="SIZE", help="Cap on reserved memory, such as 20GiB or 90%%.")
    add("--smallest-limit", action="store_true", help="Find the least memory that it needs. Uses no GPU.")
    add("--passes", type=int, default=1, metavar="N", help="Serve the trace N times from one pool.")
    add("--device", type=int, metavar="N", help="Which of the trace's devices. Default: the fullest.")
    add("--kind", metavar="NAME", help="Which of its memory: device, pinned or managed.")
    add("--json", dest="as_json", action="store_true", help="Print the result as one JSON object.")
