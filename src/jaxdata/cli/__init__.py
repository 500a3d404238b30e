"""The `jaxdata` command. Each command imports the library only when it runs, to keep help fast."""

import sys
import warnings
from typing import Annotated

import typer

import jaxdata
from jaxdata.cli import calibration, convert, demo, export, inspect, port, pythia, tokenize, weights
from jaxdata.cli.output import complain
from jaxdata.errors import DataError

app = typer.Typer(
    help="Feed data and weights from the PyTorch world to JAX.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Its boxes cut long flags short.
    pretty_exceptions_enable=False,
)
app.command()(convert.convert)
app.command()(demo.demo)
app.command()(export.export)
app.command()(inspect.inspect)
app.command()(port.port)
app.command()(tokenize.tokenize)
app.add_typer(calibration.app, name="calibration")
app.add_typer(pythia.app, name="pythia")
app.add_typer(weights.app, name="weights")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(jaxdata.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain("warning", str(message))
        try:
            app(arguments, prog_name="jaxdata")
        except (DataError, OSError) as error:
            complain("error", str(error))
            sys.exit(1)
