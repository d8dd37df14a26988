"""Results on standard output."""

from collections.abc import Iterable, Sequence

import typer


def print_json(result: object) -> None:
    """One JSON document."""
    import msgspec

    typer.echo(msgspec.json.format(msgspec.json.encode(result)).decode())


def print_table(headers: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    """A table whose cells are never read as markup, and never folded in a file or a pipe."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(Text(name), justify="right", overflow="fold") for name in headers]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)
