"""`jaxdata export`."""

from typing import Annotated, Any

import typer

from jaxdata.cli import mapping_options as shared
from jaxdata.cli.options import Overwrite
from jaxdata.cli.output import printable


def export(
    source: Annotated[str, typer.Argument(help="The Orbax checkpoint to export.")],
    destination: Annotated[
        str, typer.Argument(help="The folder, or the .safetensors or .pt file, to write.")
    ],
    like: Annotated[
        str | None,
        typer.Option(
            help="The original torch checkpoint. It supplies the names, dtypes and tied weights, "
            "and the configuration and tokenizer files."
        ),
    ] = None,
    model: Annotated[
        str, typer.Option(help=f"The model that the weights belong to. Give {shared.MODEL_HELP}")
    ] = "auto",
    dtype: Annotated[
        str | None,
        typer.Option(help="The dtype for floats, such as float32. The default is the original's."),
    ] = None,
    rules: shared.RulesFile = None,
    rename: shared.Rename = None,
    layouts: shared.Layouts = None,
    ignore: shared.Ignore = None,
    keep: shared.Keep = None,
    key: Annotated[
        str | None, typer.Option(help="The part of SOURCE that holds the weights, such as params.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write an Orbax checkpoint back with torch's names and layouts.

    A destination that ends in .safetensors or .pt becomes one state dict. Any other becomes a
    folder for transformers, with the configuration and tokenizer of --like. Give the same --rules
    and other options as when you converted the model.

    \b
    Examples:
      jaxdata export out back --like HuggingFaceTB/SmolLM2-135M
      jaxdata export out tuned.pt --like model.pt --model my_net:make --rules rules.json
    """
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
