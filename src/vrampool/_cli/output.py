"""Results go to stdout; notes and errors go to stderr, one line each."""

from rich.console import Console

from vrampool._base.tables import printable

# File names and fields come from users, so nothing printed is read as markup.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    stderr.print(f"vrampool: {printable(message)}", style=style)
