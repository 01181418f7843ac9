"""The `vrampool` command: one module per subcommand. An Error ends any of them with its message."""

import importlib
import sys
from typing import Annotated

import typer

import vrampool
from vrampool._base.errors import Error

# Each subcommand's module.
_MODULES = {
    "run": "run",
    "top": "top",
    "metrics": "metrics",
    **dict.fromkeys(["trim", "sleep", "wake", "pause", "resume"], "requests"),
    "replay": "replay",
    "report": "report",
    "doctor": "doctor",
    "config": "config",
}
# Everything from the command onwards belongs to the program.
_PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def _show_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print(f"vrampool {vrampool.__version__}")
        raise typer.Exit


def _commands(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """One GPU memory pool for every library in a Python process."""


def main() -> None:
    app = typer.Typer(
        callback=_commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    # Between them they import NumPy, Rich and psutil, which take longer than most commands do.
    for name in _MODULES.keys() & sys.argv[1:2] or _MODULES:
        command = getattr(importlib.import_module(f"vrampool._cli.{_MODULES[name]}"), name)
        app.command(context_settings=_PASS_THROUGH if name == "run" else None)(command)
    try:
        app(prog_name="vrampool")
    except Error as error:
        from vrampool._cli.output import say

        say(f"error: {error}", "red")
        sys.exit(1)
