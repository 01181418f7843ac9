"""`vrampool run`."""

import errno
import os
import signal
import time
from pathlib import Path
from typing import NoReturn

from vrampool import _core
from vrampool._base.arguments import to_bytes, to_seconds
from vrampool._base.errors import Error
from vrampool._base.files import check_room
from vrampool._run import launch, preloading, usage, watcher
from vrampool._run.command import Command, resolve, why_unreachable


def run(
    program: list[str],
    limit: str | None,
    everything: bool,
    overflow: str | None,
    share: bool,
    sleep_when_idle: float | None,
    record: Path | None,
    lines: bool,
    report: Path | None,
) -> None:
    command = resolve(program)
    _check_settings(limit, overflow)
    idle = None if sleep_when_idle is None else to_seconds(sleep_when_idle, "--sleep-when-idle")
    _check_outputs(program, record, lines, report)
    # The core reads these, so they reach children without Python too.
    sizes = {"VRAMPOOL_LIMIT": limit, "VRAMPOOL_OVERFLOW": overflow}
    os.environ.update({name: size for name, size in sizes.items() if size is not None})
    try:
        usage_file = usage.create_file()
    except OSError as error:
        raise Error(f"can't create a temporary file: {error}") from None
    _core.sweep_socket_files()
    # Absolute, since the program may change its folder. With no --record, a report's trace is temporary.
    trace = record or (report and report.with_name(f"{report.name}.{os.getpid()}.csv"))
    paths = [str(path.absolute()) if path else None for path in (trace, report)]
    settings = launch.Settings(
        os.getpid(), usage_file, paths[0], lines, paths[1], bool(record), time.time(), everything, share, idle
    )
    if report:
        settings = settings._replace(title=_title(program))
        try:
            watcher.start(settings)
        except OSError as error:
            usage.say([f"vrampool: there will be no report if the program is killed: {error}"])
    _replace_process(command, settings)


def _title(program: list[str]) -> str:
    """The command and its script. Other arguments may hold secrets, and a report gets passed around."""
    command, *arguments = program[1:] if program[0] == "-m" else program
    scripts = [word for word in arguments if word.endswith(".py") and os.path.isfile(word)]
    return " ".join(Path(word).absolute().name for word in [command, *scripts[:1]])


def _replace_process(command: Command, settings: launch.Settings) -> NoReturn:
    """So that signals and the exit status need no go-between."""
    variables = launch.environment_for(settings)
    reason = why_unreachable(command.executable)
    try:
        variables |= preloading.variables_for(settings)
    except Error as error:
        reason = str(error)
    if reason and not command.is_python:
        usage.say([f"vrampool: {command.words[0]} runs without the pool: {reason}"])
        os.unlink(settings.usage_file)  # nothing in it will print the table
    # Python ignores these, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execve(command.executable, command.words, variables)
    except OSError as error:
        Path(settings.usage_file).unlink(missing_ok=True)
        hints = {errno.ENOEXEC: ". A script needs a #! line", errno.ENOENT: ". Its interpreter is missing"}
        cause = f"{error.strerror}{hints.get(error.errno or 0, '')}"
        raise Error(f"can't start {command.words[0]}: {cause}") from None


def _check_outputs(program: list[str], record: Path | None, lines: bool, report: Path | None) -> None:
    """Refuses now what would fail only when the program has ended."""
    if lines and not (record or report):
        raise Error("--lines needs --record or --report")
    taken = {Path(program[0]).resolve(): "the script"}
    for option, path in [("--record", record), ("--report", report)]:
        if path is None:
            continue
        if (other := taken.setdefault(path.resolve(), option)) != option:
            raise Error(f"{option} names the same file as {other}")
        if path.suffix == ".py":  # most likely the option's own value was forgotten
            raise Error(f"{option} would overwrite the script {path}")
        if (
            path.is_dir()
            or not path.parent.is_dir()
            or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise Error(f"{option}: can't write {path}: it must be a writable file, in a folder that exists")
        try:
            check_room(path)
        except OSError as error:
            raise Error(f"{option}: can't write {path}: {error.strerror}") from None


def _check_settings(limit: str | None, overflow: str | None) -> None:
    """Refuses now what the program would trip over only at its first allocation."""
    _core.check_environment()
    option = "--limit"
    try:
        to_bytes(0 if limit is None else limit, 0)
        option = "--overflow"
        _core.check_overflow(to_bytes(0 if overflow is None else overflow, 0))
    except Error as error:
        raise Error(f"{option}: {error}") from None
