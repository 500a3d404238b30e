"""`jaxdata port`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from jaxdata.cli import mapping_options as shared
from jaxdata.cli.options import Overwrite
from jaxdata.cli.output import printable, progress_bar
from jaxdata.errors import DataError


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
    from jaxdata.checkpoints._suggesting.deciding import porter_for
    from jaxdata.checkpoints._weights import weights_of

    rules_file, checkpoint = output / "rules.json", output / "checkpoint"
    is_given = rules is not None and os.path.abspath(rules) == os.path.abspath(rules_file)
    for path in [checkpoint] if is_given else [rules_file, checkpoint]:
        if path.exists() and not overwrite:
            raise DataError(f"{path} exists. Choose another --output, or give --overwrite.")
    recorded, make = checkpoints.load_trace(trace), shared.function_named(like)
    given = None if rules is None else checkpoints.load_rules(rules)
    porter = porter_for(
        weights_of(recorded), make, (), [*(keep or ()), *(given.keep if given else ())]
    )
    outcome = porter.by_trace(recorded) if given is None else porter.prove(recorded, given)
    print(printable(repr(outcome.rules)))
    if outcome.comparison is not None:
        print(printable(f"\n{outcome.comparison!r}"))
    output.mkdir(parents=True, exist_ok=True)
    draft = output / "rules.draft.json"
    if not outcome.comparison:
        problem = "The models differ."
        if outcome.open:
            problem = f"{trace} leaves these choices open:{outcome.open_lines}"
        if given is None:
            outcome.rules.save(draft)
            problem += f"\nFix the model, or edit {draft} and give it as --rules."
        raise DataError(f"{problem} No checkpoint was written.")
    outcome.warn_of_doubts()
    with progress_bar("Converting", in_bytes=True) as progress:
        checkpoints.convert(
            recorded,
            checkpoint,
            like=make,
            rules=outcome.rules,
            overwrite=overwrite,
            progress=progress,
        )
    outcome.rules.save(rules_file)
    if rules is None:  # One that the user has edited is theirs.
        draft.unlink(missing_ok=True)
    print(printable(f"Wrote {rules_file} and {checkpoint}."))
