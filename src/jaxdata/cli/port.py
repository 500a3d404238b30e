"""`jaxdata port`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxdata.cli import mapping_options as shared
from jaxdata.cli.options import Overwrite
from jaxdata.cli.output import printable, progress_bar


def port(
    trace: Annotated[str, typer.Argument(help="The file that the trace was saved to.")],
    like: Annotated[str, typer.Option(help=f"The Flax model. Give {shared.FUNCTION_HELP}")],
    output: Annotated[
        Path,
        typer.Option(
            file_okay=False, help="The folder in which to write rules.json and checkpoint."
        ),
    ] = Path("ported"),
    rules: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Check the rules in this file, instead of searching for rules."
        ),
    ] = None,
    keep: shared.Keep = None,
    overwrite: Overwrite = False,
) -> None:
    """Find a model's rules, check them against a torch trace, and write an Orbax checkpoint.

    First record the trace where torch runs, with checkpoints.record(model, *inputs).save(path).
    This command calls your model on the same inputs and compares every layer. If the models differ,
    it writes only the rules found so far, as rules.draft.json, and exits with status 1.

    \b
    Examples:
      jaxdata port trace.safetensors --like my_net:make
      jaxdata port trace.safetensors --like my_net:make --rules ported/rules.draft.json
    """
    from jaxdata import checkpoints

    with progress_bar("Converting", in_bytes=True) as progress:
        checkpoints.port(
            trace,
            shared.function_named(like),
            output,
            rules=rules,
            keep=keep or (),
            overwrite=overwrite,
            log=lambda text: print(printable(text)),
            progress=progress,
        )
    print(printable(f"Wrote {output / 'rules.json'} and {output / 'checkpoint'}."))
