"""`jaxdata weights fit | survey | encode | decode`."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxdata.cli.options import Key, Overwrite
from jaxdata.cli.output import printable, progress_bar, table
from jaxdata.errors import DataError

if TYPE_CHECKING:
    from jaxdata.weights import Survey, Tokenizer

app = typer.Typer(help="Turn models' weights into tokens, and back.", no_args_is_help=True)
_REPLACES = "This replaces the saved value, and is required for RPG's structure.cache."
TokenizerPath = Annotated[
    str, typer.Argument(help="The file that fit wrote, or RPG's structure.cache.")
]
TokenSize = Annotated[
    int | None, typer.Option(help=f"The number of values in a token. {_REPLACES}")
]
Granularity = Annotated[
    str | None,
    typer.Option(help=f"How values are cut into tokens: flat, layer or row. {_REPLACES}"),
]
ZooPaths = Annotated[
    list[str],
    typer.Argument(
        help="The checkpoints: several files, a folder, a glob, or a table with a path column."
    ),
]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Use only the tensors whose names match. May be repeated."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Leave out the tensors whose names match. May be repeated."),
]
_MUCH_PADDING, _LITTLE_PADDING = 0.5, 0.25


@app.command()
def fit(
    zoo: ZooPaths,
    tokenizer: Annotated[str, typer.Argument(help="The .json file to write.")],
    token_size: Annotated[
        int, typer.Option(help="The number of values in a token. Small models need a smaller one.")
    ] = 8192,
    granularity: Annotated[
        str,
        typer.Option(
            help="How values are cut into tokens. flat joins all tensors before cutting, layer "
            "starts each tensor in a new token, and row also keeps a tensor's rows whole."
        ),
    ] = "layer",
    fill_value: Annotated[
        float, typer.Option(help="The value with which tokens are padded.")
    ] = 0.0,
    variance_floor: Annotated[
        float,
        typer.Option(
            help="The smallest value that a BatchNorm variance decodes to, as a share of its mean."
        ),
    ] = 0.0,
    scaling: Annotated[
        str,
        typer.Option(
            help="Which standard deviation a tensor is divided by. model measures it within each "
            "model, as RPG does, and zoo measures it over all models together."
        ),
    ] = "model",
    leave_out: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Leave out this checkpoint, or all in this folder. May be repeated.",
        ),
    ] = None,
    leave_out_problems: Annotated[
        bool,
        typer.Option(
            "--leave-out-problems",
            help="Leave out the unreadable, NaN and diverged checkpoints that survey finds.",
        ),
    ] = False,
    include: Include = None,
    exclude: Exclude = None,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure a zoo of checkpoints, and save a tokenizer for them.

    A zoo is a set of models with one architecture. The tokenizer holds each tensor's mean and
    standard deviation, and says how the normalised values are cut into tokens. The tokens are those
    of Recurrent Parameter Generation (RPG).

    \b
    Examples:
      jaxdata weights fit zoo/ tokenizer.json
      jaxdata weights fit runs/ tokenizer.json --scaling zoo --leave-out-problems
    """
    from jaxdata import checkpoints, weights
    from jaxdata._files.destinations import check_new_file
    from jaxdata._files.paths import as_path

    if tokenizer.endswith(checkpoints.FILE_SUFFIXES):
        raise DataError(
            f"{tokenizer} is named like a checkpoint. The last argument must be the tokenizer "
            "file to write."
        )
    check_new_file(as_path(tokenizer), overwrite=overwrite)
    problems = _surveyed(zoo, include, exclude, key).problems if leave_out_problems else {}
    for path, problem in problems.items():
        print(printable(f"Leaving out {path}: {problem}."))
    with progress_bar("Fitting") as progress:
        fitted = weights.fit(
            zoo if len(zoo) > 1 else zoo[0],
            token_size=token_size,
            granularity=_named_or_numbered(granularity),
            fill_value=fill_value,
            variance_floor=variance_floor,
            scaling=scaling,
            leave_out=[*problems, *(leave_out or ())],
            include=include or "*",
            exclude=exclude or (),
            key=key,
            progress=progress,
        )
    fitted.save(tokenizer, overwrite=overwrite)
    print(printable(f"Wrote {fitted}, {fitted.padding:.1%} padding, to {tokenizer}."))
    if advice := _less_padding(fitted):
        print(advice)


@app.command()
def survey(
    zoo: ZooPaths, include: Include = None, exclude: Exclude = None, key: Key = None
) -> None:
    """List a zoo's architectures, and its unreadable, NaN and diverged checkpoints.

    Run this before fit, which needs models of one architecture and refuses those with NaN.

    \b
    Examples:
      jaxdata weights survey zoo/
    """
    for line in str(_surveyed(zoo, include, exclude, key)).splitlines():
        print(printable(line))


@app.command()
def encode(
    tokenizer: TokenizerPath,
    checkpoint: Annotated[
        str, typer.Argument(help="A checkpoint with the same architecture as the zoo.")
    ],
    destination: Annotated[str, typer.Argument(help="The .npy file to write.")],
    token_size: TokenSize = None,
    granularity: Granularity = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a checkpoint into tokens, and write them as a NumPy file.

    \b
    Examples:
      jaxdata weights encode tokenizer.json zoo/0001.pth tokens.npy
    """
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
    destination: Annotated[
        str, typer.Argument(help="The .pth file, .safetensors file or Orbax folder to write.")
    ],
    token_size: TokenSize = None,
    granularity: Granularity = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn tokens back into a checkpoint, with the dtypes of the zoo's models.

    Tokens that would give NaN or infinite weights are refused.

    \b
    Examples:
      jaxdata weights decode tokenizer.json tokens.npy model.pth
    """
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


def _surveyed(
    zoo: list[str], include: list[str] | None, exclude: list[str] | None, key: str | None
) -> "Survey":
    from jaxdata import weights

    with progress_bar("Surveying") as progress:
        return weights.survey(
            zoo if len(zoo) > 1 else zoo[0],
            include=include or "*",
            exclude=exclude or (),
            key=key,
            progress=progress,
        )


def _less_padding(tokenizer: "Tokenizer") -> str:
    """If the tokens are mostly padding, suggests options that would give less of it."""
    if tokenizer.padding <= _MUCH_PADDING:
        return ""
    sizes = (1 << power for power in reversed(range(tokenizer.token_size.bit_length())))
    choices = {"--granularity flat": dataclasses.replace(tokenizer, granularity="flat")}
    with contextlib.suppress(DataError):  # Small tokens may be too many.
        smaller = (dataclasses.replace(tokenizer, token_size=size) for size in sizes)
        best = next(each for each in smaller if each.padding <= _LITTLE_PADDING)
        choices = {f"--token-size {best.token_size}": best} | choices
    return "Most of each token is padding, on which a model would spend its work." + "".join(
        f" {option} gives {each.num_tokens:,} tokens with {each.padding:.1%} padding."
        for option, each in choices.items()
        if each.padding <= _MUCH_PADDING
    )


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
        "padding": tokenizer.padding,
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
