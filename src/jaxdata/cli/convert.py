"""`jaxdata convert`."""

from typing import Annotated

import typer

from jaxdata.cli import mapping_options as shared
from jaxdata.cli.options import Key, Overwrite
from jaxdata.cli.output import printable, progress_bar, table


def convert(
    source: Annotated[str, typer.Argument(help="The checkpoint's file, folder, URL or hub id.")],
    destination: Annotated[str, typer.Argument(help="The Orbax folder to write.")],
    like: Annotated[
        str | None,
        typer.Option(help=f"The model whose names and layouts to use. Give {shared.MODEL_HELP}"),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Cast floats to this dtype, such as bfloat16.")
    ] = None,
    rules: shared.RulesFile = None,
    rename: shared.Rename = None,
    layouts: shared.Layouts = None,
    ignore: shared.Ignore = None,
    keep: shared.Keep = None,
    adapter: Annotated[
        str | None, typer.Option(help="The folder or hub id of a PEFT LoRA adapter to apply.")
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            min=0, help="Write the result as this step of a run, for Orbax's CheckpointManager."
        ),
    ] = None,
    key: Key = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="List what would happen to each tensor, and write nothing."),
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read the result back, and compare it with the source.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Convert a torch checkpoint of any size to an Orbax folder.

    By default the tensors keep torch's names and layouts. With --like they get those of your Flax
    model, and --rules says which tensor each parameter comes from. Use --dry-run first to see what
    would happen to each tensor.

    \b
    Examples:
      jaxdata convert model.pt out --dtype bfloat16 --verify
      jaxdata convert model.pt out --like my_net:make --rules rules.json
      jaxdata convert HuggingFaceTB/SmolLM2-135M out --like auto
    """
    from jaxdata import checkpoints

    options = shared.mapping(rules, rename, layouts, ignore, keep)
    options |= {"dtype": dtype, "adapter": adapter}
    checkpoint = checkpoints.read(source, key=key)
    options["like"] = like and shared.model_named(like, checkpoint)
    if dry_run:
        steps = checkpoints.plan(checkpoint, **options)
        rows = [(each.source or "-", each.target or "-", each.transform) for each in steps]
        print(table([("source", "target", "transform"), *rows]))
        return
    with progress_bar("Converting", in_bytes=True) as progress:
        checkpoints.convert(
            checkpoint,
            destination,
            overwrite=overwrite,
            step=step,
            verify=verify,
            progress=progress,
            **options,
        )
    written = checkpoints.read(
        destination if step is None else f"{destination}/{step}"
    ).tensors.values()
    size = sum(tensor.nbytes for tensor in written)
    verb = "Wrote and verified" if verify else "Wrote"
    print(printable(f"{verb} {len(written):,} tensors, {size / 1e6:,.1f} MB, in {destination}."))
