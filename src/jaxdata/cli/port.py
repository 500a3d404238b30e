"""`jaxdata port`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxdata.cli import mapping_options as shared
from jaxdata.cli.options import Overwrite
from jaxdata.cli.output import printable, progress_bar


def port(
    trace: Annotated[
        str, typer.Argument(help="The file that checkpoints.record(...).save(...) wrote.")
    ],
    like: Annotated[str, typer.Option(help=f"The model: {shared.FUNCTION_HELP}")],
    output: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for rules.json and checkpoint.")
    ] = Path("ported"),
    rules: Annotated[
        str | None, typer.Option(metavar="FILE", help="Prove these rules, and look for no others.")
    ] = None,
    keep: shared.Keep = None,
    overwrite: Overwrite = False,
) -> None:
    """Find a model's rules, prove them against torch's trace, and write an Orbax checkpoint.

    The model is called on the trace's inputs. If it differs from torch's, only the rules so far
    are written, as rules.draft.json, and the exit status is 1.

    Example: jaxdata port trace.safetensors --like my_net:make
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
            show=lambda text: print(printable(text)),
            progress=progress,
        )
    print(printable(f"Wrote {output / 'rules.json'} and {output / 'checkpoint'}."))
