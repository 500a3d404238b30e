"""`jaxdata weights fit | encode | decode`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxdata.cli.options import Key, Overwrite
from jaxdata.cli.output import printable, progress_bar, table
from jaxdata.errors import DataError

if TYPE_CHECKING:
    from jaxdata.weights import Tokenizer

app = typer.Typer(help="Turn models' weights into tokens, and back.", no_args_is_help=True)
TokenizerPath = Annotated[str, typer.Argument(help="What fit wrote, or RPG's structure.cache.")]
TokenSize = Annotated[int | None, typer.Option(help="Replaces the saved one; RPG's needs it.")]
Granularity = Annotated[str | None, typer.Option(help="Replaces the saved one; RPG's needs it.")]
Globs = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Of tensors' names.")]


@app.command()
def fit(
    zoo: Annotated[list[str], typer.Argument(help="Checkpoints, or a folder or glob of them.")],
    tokenizer: Annotated[str, typer.Argument(help="The .json file to write.")],
    token_size: Annotated[int, typer.Option(help="Values in a token.")] = 8192,
    granularity: Annotated[str, typer.Option(help="flat, layer or row.")] = "layer",
    fill_value: Annotated[float, typer.Option(help="The padding in tokens.")] = 0.0,
    variance_floor: Annotated[float, typer.Option(help="For decoded variances.")] = 0.0,
    include: Globs = None,
    exclude: Globs = None,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure a zoo of checkpoints, and save a tokenizer for them."""
    from jaxdata import checkpoints, weights
    from jaxdata._files.destinations import check_new_file
    from jaxdata._files.paths import as_path

    if tokenizer.endswith(checkpoints.FILE_SUFFIXES):
        raise DataError(f"{tokenizer} is named like a checkpoint. Give the file to write last.")
    check_new_file(as_path(tokenizer), overwrite=overwrite)
    with progress_bar("Fitting") as progress:
        fitted = weights.fit(
            zoo if len(zoo) > 1 else zoo[0],
            token_size=token_size,
            granularity=_named_or_numbered(granularity),
            fill_value=fill_value,
            variance_floor=variance_floor,
            include=include or "*",
            exclude=exclude or (),
            key=key,
            progress=progress,
        )
    fitted.save(tokenizer, overwrite=overwrite)
    print(printable(f"Wrote {fitted}, {_padding(fitted):.1%} padding, to {tokenizer}."))


@app.command()
def encode(
    tokenizer: TokenizerPath,
    checkpoint: Annotated[str, typer.Argument(help="A model like those of the zoo.")],
    destination: Annotated[str, typer.Argument(help="The .npy file to write.")],
    token_size: TokenSize = None,
    granularity: Granularity = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint's tokens as a NumPy file."""
    import numpy as np

    from jaxdata._files.destinations import new_file

    tokens = _load(tokenizer, token_size, granularity).encode(checkpoint)
    with new_file(destination, overwrite=overwrite) as stream:
        np.save(stream, tokens)
    print(printable(f"Wrote {len(tokens):,} tokens to {destination}."))


@app.command()
def decode(
    tokenizer: TokenizerPath,
    tokens: Annotated[str, typer.Argument(help="A .npy file with one model's tokens.")],
    destination: Annotated[str, typer.Argument(help="A .pth or .safetensors, or an Orbax folder.")],
    token_size: TokenSize = None,
    granularity: Granularity = None,
    overwrite: Overwrite = False,
) -> None:
    """Write tokens back as a checkpoint, in the zoo's dtypes."""
    import numpy as np

    from jaxdata import checkpoints
    from jaxdata._files.find import find_file
    from jaxdata._tensors.npy import read_npy

    if (file := find_file(tokens)) is None:
        raise DataError(f"{tokens} does not exist. Give the .npy file of tokens.")
    if (values := read_npy(file)).ndim != 2:
        raise DataError(f"{file.path} has the shape {values.shape}. Save one model's tokens.")
    # A file holds flat names, whatever the nesting of the trees that were fitted.
    flat = dataclasses.replace(_load(tokenizer, token_size, granularity), structure=None)
    with np.errstate(all="ignore"):
        decoded = flat.decode(values.astype(np.float32), restore_dtypes=True)
    for entry in flat.entries:
        if not np.isfinite(decoded[entry.name]).all():
            raise DataError(
                f"{file.path}: {entry.name!r} decodes to NaN, or beyond the range of "
                f"{entry.dtype}. Check what made the tokens."
            )
    checkpoints.write(decoded, destination, overwrite=overwrite)
    print(printable(f"Wrote {destination}."))


def _padding(tokenizer: "Tokenizer") -> float:
    values = sum(entry.size for entry in tokenizer.entries)
    return 1 - values / (tokenizer.num_tokens * tokenizer.token_size)


def _named_or_numbered(granularity: str) -> str | int:
    return int(granularity) if granularity.isdecimal() else granularity


def _load(path: str, token_size: int | None, granularity: str | None) -> "Tokenizer":
    from jaxdata import weights

    chosen = None if granularity is None else _named_or_numbered(granularity)
    return weights.load_tokenizer(path, token_size=token_size, granularity=chosen)


def list_tokenizer(path: str) -> dict[str, Any]:
    """What `jaxdata inspect` says of a tokenizer."""
    from jaxdata import weights

    tokenizer = weights.load_tokenizer(path)
    grid, size = tokenizer.grid, tokenizer.token_size
    # A token counts for the tensor of its first value.
    counts = [-a // size - -b // size for a, b in zip(grid.starts, grid.stops, strict=True)]
    return {
        "tokens": tokenizer.num_tokens,
        "token_size": tokenizer.token_size,
        "granularity": tokenizer.granularity,
        "padding": _padding(tokenizer),
        "constants": list(tokenizer.constants),
        "tensors": [
            {"name": e.name, "shape": list(e.shape), "tokens": count, "mean": e.mean, "std": e.std}
            for e, count in zip(tokenizer.entries, counts, strict=True)
        ],
    }


def describe_tokenizer(listing: dict[str, Any]) -> str:
    rows = [
        (t["name"], str(t["shape"]), f"{t['tokens']:,}", f"{t['mean']:.3g}", f"{t['std']:.3g}")
        for t in listing["tensors"]
    ]
    return (
        f"{table([('name', 'shape', 'tokens', 'mean', 'std'), *rows])}\n\n{listing['tokens']:,} "
        f"tokens of {listing['token_size']:,}, by {listing['granularity']}; "
        f"{listing['padding']:.1%} padding; constants: {len(listing['constants']):,}"
    )
