"""The command line. Commands import their work when they run, so that `--help` stays quick."""

import sys
from typing import Annotated

import typer

from bidsight.cli import analyze, assess, demo, learn, score, serve, simulate, train
from bidsight_models.errors import BidsightError

TRAINING_PACKAGES = {"jinja2", "matplotlib", "onnx", "torch"}

app = typer.Typer(
    help="Debiased click, price and bid estimates for real-time bidders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(demo.app, name="demo")
app.command()(train.train)
app.command()(simulate.simulate)
app.command()(score.score)
app.command()(assess.evaluate)
app.command()(assess.backtest)
app.command()(serve.serve)
app.command()(learn.learn)
app.command()(serve.rollback)
app.add_typer(analyze.app, name="analyze")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"bidsight {version('bidsight')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. What the user can mend ends in one message and no traceback."""
    try:
        app(prog_name="bidsight")
    except (BidsightError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in TRAINING_PACKAGES:
            raise
        sys.exit(
            f"Error: this command needs {error.name}, which comes with the `train` extra. "
            'In the Bidsight folder, run: pip install ".[train]"'
        )
