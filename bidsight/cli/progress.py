"""A progress bar for work that goes in named steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(*, shown: bool = True) -> Iterator[Callable[[str, float], None]]:
    """Gives a function to call with the current step and its progress from 0 to 1.

    On a terminal that draws a bar. Elsewhere each step is one line on standard error.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, quiet=not shown)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=Console().is_terminal,
    ) as bar:
        task = bar.add_task("", total=1)

        def report(step: str, done: float) -> None:
            if not console.is_terminal and step != bar.tasks[0].description:
                console.out(f"{step}...", highlight=False)
            bar.update(task, description=step, completed=done)

        yield report
