"""`jaxdata pythia analyze | evals | convert`."""

import contextlib
import sys
from typing import Annotated, Any

import typer

from jaxdata.cli.options import Json, Overwrite
from jaxdata.cli.output import printable, progress_bar
from jaxdata.errors import DataError

app = typer.Typer(help="Study Pythia's training, or a run in its layout.", no_args_is_help=True)
KINDS = "weights, activations, gradients or gradients_mini."
Size = Annotated[str, typer.Argument(help="Such as 70m.")]
Root = Annotated[str | None, typer.Option(help="A folder, URL or hub id; by default Pythia's.")]
Revision = Annotated[str | None, typer.Option(help="Of the hub's repository.")]
Steps = Annotated[str | None, typer.Option(metavar="0,1,512", help="By default all.")]
Layers = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="By default all.")]
Download = Annotated[bool, typer.Option("--download", help="Keep whole files in the hub's cache.")]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output", "-o", help="A .csv, .json, .png, .svg or .pdf; by default CSV is printed."
    ),
]


@app.command()
def analyze(
    metric: Annotated[
        str,
        typer.Argument(
            help="cka, effective_rank, proportional_effective_rank, gradient_similarity or norm."
        ),
    ],
    size: Size,
    root: Root = None,
    kind: Annotated[str | None, typer.Option(help=KINDS)] = None,
    steps: Steps = None,
    gradient_steps: Steps = None,
    layers: Layers = None,
    reference: Annotated[
        int | None, typer.Option(help="For cka; by default the last step.")
    ] = None,
    ov: Annotated[bool, typer.Option("--ov", help="Measure the OV circuits.")] = False,
    num_heads: Annotated[int | None, typer.Option(help="For --ov, in a run of your own.")] = None,
    revision: Revision = None,
    download: Download = False,
    outputs: Outputs = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Measure each layer at each step."""
    from jaxdata import pythia

    for path in outputs or ():
        pythia.Table.check_path(path, overwrite=overwrite)
    chosen = _chosen(root, revision, steps, gradient_steps, layers)
    chosen["download"] = download
    chosen |= {"kind": kind, "reference": reference, "ov": ov, "num_heads": num_heads}
    with _reading() as progress:
        table = pythia.analyze(metric.replace("-", "_"), size, **chosen, progress=progress)
    _write(table, outputs, as_json)


@app.command()
def evals(
    size: Size,
    root: Root = None,
    steps: Steps = None,
    revision: Revision = None,
    outputs: Outputs = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Show the loss and perplexity at each step."""
    from jaxdata import pythia

    for path in outputs or ():
        pythia.Table.check_path(path, overwrite=overwrite)
    _write(pythia.evals(size, **_chosen(root, revision, steps)).table(), outputs, as_json)


@app.command()
def convert(
    kind: Annotated[str, typer.Argument(help=KINDS)],
    size: Size,
    destination: Annotated[str, typer.Argument(help="Gets a folder for each step.")],
    root: Root = None,
    steps: Steps = None,
    gradient_steps: Steps = None,
    layers: Layers = None,
    revision: Revision = None,
    download: Download = False,
    overwrite: Overwrite = False,
) -> None:
    """Write one Orbax checkpoint for each step."""
    from jaxdata import pythia

    chosen = _chosen(root, revision, steps, gradient_steps, layers)
    source = pythia.metrics(kind, size, **chosen, download=download)
    with _reading() as progress:
        source.convert(destination, overwrite=overwrite, progress=progress)
    print(printable(f"Wrote {len(source.steps):,} checkpoints to {destination}."))


def _reading() -> Any:
    """With no terminal for a bar, the library is left to announce a long download."""
    return (
        progress_bar("Reading", in_bytes=True) if sys.stderr.isatty() else contextlib.nullcontext()
    )


def _chosen(
    root: str | None,
    revision: str | None,
    steps: str | None,
    gradient_steps: str | None = None,
    layers: list[str] | None = None,
) -> dict[str, Any]:
    given = {"root": root, "revision": revision, "layers": layers or None}
    numbers = {"steps": _numbers(steps), "gradient_steps": _numbers(gradient_steps)}
    return {name: value for name, value in {**given, **numbers}.items() if value is not None}


def _numbers(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(each) for each in text.replace(",", " ").split()]
    except ValueError:
        raise DataError(f"Steps must be whole numbers, such as 0,1,512, not {text!r}.") from None


def _write(table: Any, paths: list[str] | None, as_json: bool) -> None:
    for path in paths or ():
        table.save(path)
        if not as_json:
            print(printable(f"Wrote {path}."))
    if as_json or not paths:
        print(printable(table.to_json() if as_json else table.to_csv()), end="")
