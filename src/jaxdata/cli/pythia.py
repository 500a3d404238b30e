"""`jaxdata pythia analyze | show | evals | convert`."""

import contextlib
import json
import pkgutil
import sys
from typing import Annotated, Any

import typer

from jaxdata.cli.mapping_options import MODEL_HELP, Ignore, RulesFile, model_named
from jaxdata.cli.options import Json, Key, Overwrite
from jaxdata.cli.output import printable, progress_bar
from jaxdata.errors import DataError

app = typer.Typer(help="Study a training run: your own, or Pythia's.", no_args_is_help=True)
KINDS = "weights, activations, gradients or gradients_mini."
RUN = "A folder or glob of checkpoints or recordings, or a hub model with stepN revisions"
Size = Annotated[str, typer.Argument(help="Such as 70m.")]
SizeOrRun = Annotated[str, typer.Argument(help=f"{RUN}; or a size in --root, such as 70m.")]
Kind = Annotated[str | None, typer.Option(help=KINDS)]
Stacked = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Tensors whose first axis counts layers.")
]
Holds = Annotated[
    str | None,
    typer.Option(
        help="What plain checkpoint files hold, if not weights: activations or gradients."
    ),
]
Split = Annotated[str | None, typer.Option(help="For pico-train: train or val.")]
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
            help="cka, debiased_cka, pwcca, effective_rank, proportional_effective_rank, "
            "stable_rank, condition_number, nuclear_norm, spectral_norm, norm, max_norm, gini, "
            "hoyer, distance, relative_distance, gradient_similarity, or MODULE:FUNCTION."
        ),
    ],
    size: SizeOrRun,
    root: Root = None,
    kind: Kind = None,
    steps: Steps = None,
    gradient_steps: Steps = None,
    layers: Layers = None,
    reference: Annotated[
        int | None,
        typer.Option(help="The step to compare with: the last, or for distances the first."),
    ] = None,
    ov: Annotated[bool, typer.Option("--ov", help="Measure the OV circuits.")] = False,
    num_heads: Annotated[int | None, typer.Option(help="For --ov, in a run of your own.")] = None,
    revision: Revision = None,
    download: Download = False,
    beside: Annotated[
        list[str] | None, typer.Option(metavar="RUN", help="Another run, to set beside the first.")
    ] = None,
    key: Key = None,
    stacked: Stacked = None,
    split: Split = None,
    holds: Holds = None,
    model: Annotated[str | None, typer.Option(help=f"To compute with: {MODEL_HELP}")] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="PATH", help="A data set of inputs, such as an .npz.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many of its first rows to use.")] = 128,
    loss: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Of (model, batch).")
    ] = None,
    positions: Annotated[
        str | None, typer.Option(help="Of each activation: all (by default), last or mean.")
    ] = None,
    rules: RulesFile = None,
    ignore: Ignore = None,
    outputs: Outputs = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Measure each layer at each step."""
    from jaxdata import pythia

    for path in outputs or ():
        pythia.Table.check_path(path, overwrite=overwrite)
    measure = _function(metric) if ":" in metric else metric.replace("-", "_")
    chosen = _chosen(root, revision, steps, gradient_steps, layers)
    chosen |= _given(key=key, stacked=stacked, split=split, positions=positions, rules=rules)
    chosen |= _given(ignore=ignore, loss=loss and _function(loss), download=download, holds=holds)
    if batch is not None:
        chosen |= _inputs(batch, rows, two=measure == "gradient_similarity" and loss is not None)
    chosen |= {"kind": kind, "reference": reference, "ov": ov, "num_heads": num_heads}
    tables = []
    for run in (runs := list(dict.fromkeys([size, *(beside or ())]))):
        own = {} if model is None else {"model": _model(model, run, chosen)}
        with _reading() as progress:
            tables.append(pythia.analyze(measure, run, **chosen, **own, progress=progress))
    joined = pythia.side_by_side(dict(zip(runs, tables, strict=True))) if beside else tables[0]
    _write(joined, outputs, as_json)


@app.command()
def show(
    size: SizeOrRun,
    root: Root = None,
    kind: Kind = None,
    steps: Steps = None,
    layers: Layers = None,
    key: Key = None,
    stacked: Stacked = None,
    split: Split = None,
    holds: Holds = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """List a run's steps and layers."""
    chosen = _chosen(root, revision, steps, None, layers)
    source = _opened(
        size, kind, chosen | _given(key=key, stacked=stacked, split=split, holds=holds)
    )
    shapes = source.shapes
    if as_json:
        print(json.dumps({"kind": source.kind, "steps": source.steps, "layers": shapes}))
        return
    print(f"{len(source.steps):,} steps: {', '.join(map(str, source.steps))}")
    print(f"{len(shapes):,} layers:")
    for name, shape in shapes.items():
        print(printable(f"  {name} {shape}"))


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
    size: SizeOrRun,
    destination: Annotated[str, typer.Argument(help="Gets a folder for each step.")],
    root: Root = None,
    steps: Steps = None,
    gradient_steps: Steps = None,
    layers: Layers = None,
    revision: Revision = None,
    download: Download = False,
    key: Key = None,
    split: Split = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one Orbax checkpoint for each step."""
    chosen = _chosen(root, revision, steps, gradient_steps, layers)
    source = _opened(size, kind, chosen | _given(key=key, split=split, download=download))
    with _reading() as progress:
        source.convert(destination, overwrite=overwrite, progress=progress)
    print(printable(f"Wrote {len(source.steps):,} checkpoints to {destination}."))


def _opened(size: str, kind: str | None, options: dict[str, Any]) -> Any:
    from jaxdata.pythia._shared import open_metrics

    return open_metrics(size, kind, **options)


def _function(name: str) -> Any:
    sys.path.append("")
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise DataError(f"{name!r} cannot be found: {error}. Give MODULE:FUNCTION.") from error
    if not callable(function):
        raise DataError(f"{name!r} is no function. Give MODULE:FUNCTION.")
    return function


def _model(name: str, run: str, chosen: dict[str, Any]) -> Any:
    from jaxdata import pythia

    if name != "auto":
        return model_named(name, None)
    found = pythia.run(run, **{k: chosen[k] for k in ("steps", "key", "download") if k in chosen})
    return model_named(name, found.path(found.steps[0]))


def _inputs(path: str, rows: int, *, two: bool) -> dict[str, Any]:
    """A single column is the model's argument, and several are its keywords."""
    import jaxdata

    source = jaxdata.as_source(path)
    count = min(rows, len(source) // (1 + two))
    if not count:
        raise DataError(f"{path} has too few rows for {'two batches' if two else 'a batch'}.")
    batches = [source.read(range(at, at + count)) for at in range(0, count * (1 + two), count)]
    batches = [next(iter(each.values())) if len(each) == 1 else each for each in batches]
    return {"batch": batches[0]} | _given(gradient_batches=batches if two else None)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, False, [])}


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
    numbers = {"steps": _numbers(steps), "gradient_steps": _numbers(gradient_steps)}
    chosen = {name: value for name, value in numbers.items() if value is not None}
    return _given(root=root, revision=revision, layers=layers) | chosen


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
