"""`jaxdata export`."""

from typing import Annotated, Any

import typer

from jaxdata.cli import mapping_options as shared
from jaxdata.cli.options import Overwrite
from jaxdata.cli.output import printable


def export(
    source: Annotated[str, typer.Argument(help="An Orbax checkpoint.")],
    destination: Annotated[str, typer.Argument(help="A folder, or a .safetensors or .pt file.")],
    like: Annotated[
        str | None,
        typer.Option(help="The original checkpoint, for names, dtypes, ties and the files beside."),
    ] = None,
    model: Annotated[
        str, typer.Option(help=f"The model that the weights are of: {shared.MODEL_HELP}")
    ] = "auto",
    dtype: Annotated[
        str | None, typer.Option(help="Of the floats, such as float32; by default the original's.")
    ] = None,
    rules: shared.RulesFile = None,
    rename: shared.Rename = None,
    layouts: shared.Layouts = None,
    ignore: shared.Ignore = None,
    keep: shared.Keep = None,
    key: Annotated[str | None, typer.Option(help="The part of SOURCE with the weights.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write an Orbax checkpoint back in torch's names and layouts."""
    from jaxdata import checkpoints
    from jaxdata._tensors.formats import format_named_by

    options = shared.mapping(rules, rename, layouts, ignore, keep)
    stored = checkpoints.read(source, key=key)
    original = checkpoints.read(like) if like else None
    needs_no_model = stored.layout == "torch" and model == "auto" and not any(options.values())
    same = original is None or _layout(original) == _layout(stored)
    if needs_no_model and same and format_named_by(destination):
        checkpoints.write(stored, destination, dtype=dtype, overwrite=overwrite)
    else:
        target = shared.model_named(model, original or stored)
        checkpoints.export(
            target,
            destination,
            like=original,
            variables=stored,
            dtype=dtype,
            overwrite=overwrite,
            **options,
        )
    print(printable(f"Wrote {destination}."))


def _layout(checkpoint: Any) -> dict[str, Any]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in checkpoint.tensors.items()}
