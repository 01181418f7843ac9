"""The `vrampool` command. An Error ends any subcommand with its message."""

import importlib
import os
import sys

from vrampool._base.errors import Error
from vrampool._cli import options


def main(words: list[str] | None = None) -> None:
    arguments = options.parse(sys.argv[1:] if words is None else words)
    try:
        module = importlib.import_module(f"vrampool._cli.{arguments.pop('module')}")
        getattr(module, arguments.pop("command"))(**arguments)
        print(end="", flush=True)  # at the exit, a reader that has left would cause a traceback
    except Error as error:
        from vrampool._cli.output import say

        say(f"error: {error}", "red")
        sys.exit(1)
    except BrokenPipeError:
        os._exit(1)  # or the exit would try to flush again
    except KeyboardInterrupt:
        sys.exit(130)
