"""`vrampool run`."""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

import vrampool
from vrampool import _core
from vrampool._base.arguments import to_bytes
from vrampool._cli.output import fail
from vrampool._run import launch

# Everything from the script or -m onwards belongs to the program.
PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def run(
    program: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT ... | -m MODULE ...", help="As you would give Python."),
    ] = None,
    limit: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Cap on each device pool of each process, such as 20GiB or 90%."),
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a trace. Child processes write FILE with their id in its name."
        ),
    ] = None,
    lines: Annotated[
        bool, typer.Option("--lines", help="Note the Python line that made each block.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML report as each process ends.")
    ] = None,
) -> None:
    """Run an unchanged program on the pool, its child processes too, then print who used what."""
    program = program or []
    _check_program(program)
    _check_settings(limit)
    _check_outputs(program, record, lines, report)
    if limit is not None:
        os.environ["VRAMPOOL_LIMIT"] = limit  # the core reads it, so it reaches children without Python too
    try:
        file, usage_file = tempfile.mkstemp(prefix="vrampool-run-")
    except OSError as error:
        fail(f"can't create a temporary file: {error}")
    os.close(file)
    # Absolute, since the program may change its folder. With no --record, a report's trace is temporary.
    trace = record or (report and report.with_name(f"{report.name}.{os.getpid()}.csv"))
    paths = [str(path.absolute()) if path else None for path in (trace, report)]
    settings = launch.Settings(os.getpid(), usage_file, paths[0], lines, paths[1], bool(record), time.time())
    # The program takes this process over, so signals and the exit status need no go-between.
    os.execve(sys.executable, [sys.executable, *program], launch.environment_for(settings))


def _check_program(program: list[str]) -> None:
    if program in ([], ["-m"]):
        fail("name a script, or a module after -m")
    if program[0] == "-m":
        return
    if program[0].startswith("-"):
        fail(f"unknown option {program[0]}: see `vrampool run --help`")
    if not os.path.exists(program[0]):
        fail(f"there is no script {program[0]}. For a module, use -m: torchrun is -m torch.distributed.run")


def _check_outputs(program: list[str], record: Path | None, lines: bool, report: Path | None) -> None:
    """Refuses now what would fail only when the program has ended."""
    if lines and not (record or report):
        fail("--lines needs --record or --report")
    taken = {Path(program[0]).resolve(): "the script"}
    for option, path in [("--record", record), ("--report", report)]:
        if path is None:
            continue
        if (other := taken.setdefault(path.resolve(), option)) != option:
            fail(f"{option} names the same file as {other}")
        if path.suffix == ".py":  # most likely the option's own value was forgotten
            fail(f"{option} would overwrite the script {path}")
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            fail(f"{option}: can't write {path}: it must be a writable file, in a folder that exists")


def _check_settings(limit: str | None) -> None:
    """Refuses now what the program would trip over only at its first allocation."""
    try:
        _core.check_environment()
    except vrampool.Error as error:
        fail(str(error))
    if limit is not None:
        try:
            to_bytes(limit, 0)
        except vrampool.Error as error:
            fail(f"--limit: {error}")
