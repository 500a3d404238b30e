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

app = typer.Typer(
    help="Measure how layers change during training, in your own run or in Pythia's.",
    no_args_is_help=True,
)
KINDS = "weights, activations, gradients, or gradients_mini for each step's first two gradients."
Size = Annotated[str, typer.Argument(help="The size of a published Pythia model, such as 70m.")]
SizeOrRun = Annotated[
    str,
    typer.Argument(
        help="The run: a folder or quoted glob of checkpoints, a Recorder's folder, or a hub "
        "model with revisions such as step1000. It may also be the size of a published "
        "Pythia model, such as 70m."
    ),
]
Kind = Annotated[
    str | None, typer.Option(help=f"The tensors to read, if not the usual ones: {KINDS}")
]
Stacked = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB",
        help="Cut the matching tensors along their first axis, which counts scanned layers "
        "or experts. Can be repeated.",
    ),
]
Holds = Annotated[
    str | None,
    typer.Option(
        help="What plain checkpoint files hold, if you saved activations or gradients in "
        "them instead of weights."
    ),
]
Split = Annotated[
    str | None, typer.Option(help="For a pico-train run, the files to read: train or val.")
]
Root = Annotated[
    str | None,
    typer.Option(
        help="The folder, URL or hub id that holds the published sizes. The default is "
        "Pythia's published data on the hub."
    ),
]
Revision = Annotated[
    str | None, typer.Option(help="The branch, tag or commit of --root, if that is on the hub.")
]
Steps = Annotated[
    str | None,
    typer.Option(
        metavar="0,1,512",
        help="The steps to read, separated by commas. The default is all of them.",
    ),
]
GradientSteps = Annotated[
    str | None,
    typer.Option(
        metavar="0,1,512",
        help="For gradients, the training steps whose gradients are read. A checkpoint may "
        "have several, and the default is all of them.",
    ),
]
Layers = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB",
        help="Read only the layers whose names match, as in '*.kernel'. Can be repeated.",
    ),
]
Download = Annotated[
    bool,
    typer.Option(
        "--download",
        help="Download whole files into the hub's cache, instead of fetching only the chosen "
        "layers.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output",
        "-o",
        help="Write the values to a .csv or .json file, or their plot to a .png, .svg or "
        ".pdf file. Can be repeated. Without it, CSV is printed.",
    ),
]


@app.command()
def analyze(
    metric: Annotated[
        str,
        typer.Argument(
            help="One of the metrics above, or MODULE:FUNCTION for a function of your own that "
            "takes an array and returns a number."
        ),
    ],
    size: SizeOrRun,
    root: Root = None,
    kind: Kind = None,
    steps: Steps = None,
    gradient_steps: GradientSteps = None,
    layers: Layers = None,
    reference: Annotated[
        int | None,
        typer.Option(
            help="The step to compare with. The default is the first for distances, and "
            "otherwise the last."
        ),
    ] = None,
    ov: Annotated[
        bool,
        typer.Option(
            "--ov",
            help="Measure the OV circuit of each GPT-NeoX attention layer, instead of the layers "
            "themselves.",
        ),
    ] = False,
    num_heads: Annotated[
        int | None,
        typer.Option(
            help="The number of attention heads, for --ov. It is not needed for a published "
            "size, or with a config.json."
        ),
    ] = None,
    revision: Revision = None,
    download: Download = False,
    beside: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUN", help="Another run to measure and show beside the first. Can be repeated."
        ),
    ] = None,
    key: Key = None,
    stacked: Stacked = None,
    split: Split = None,
    holds: Holds = None,
    model: Annotated[
        str | None,
        typer.Option(help=f"The Flax model that computes activations and gradients: {MODEL_HELP}"),
    ] = None,
    batch: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="A data set of inputs for --model, such as an .npz file. A single column is the "
            "model's argument, and several are its keyword arguments.",
        ),
    ] = None,
    num_samples: Annotated[
        int, typer.Option(min=1, help="How many of the first rows of --batch to use.")
    ] = 128,
    loss: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="A function of (model, batch) whose gradients are computed.",
        ),
    ] = None,
    positions: Annotated[
        str | None,
        typer.Option(
            help="Which tokens or pixels of each computed activation to keep: all (the default), "
            "last or mean."
        ),
    ] = None,
    rules: RulesFile = None,
    ignore: Ignore = None,
    outputs: Outputs = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Measure each layer of a run at each step, and print, save or plot the values.

    To compare activations with those of the last step, use debiased_cka, cka or pwcca. The last two
    mislead unless there are many more rows than features. To get activations from plain
    checkpoints, give --model and --batch.

    To measure weight matrices, use effective_rank, proportional_effective_rank, stable_rank,
    condition_number, nuclear_norm or spectral_norm. For weights of any shape, norm and max_norm
    measure their size, gini and hoyer their sparsity, and distance and relative_distance their
    change since the first step. gradient_similarity is the mean cosine between consecutive
    gradients.

    \b
    Examples:
      jaxdata pythia analyze stable_rank runs/a --layers '*.kernel' -o rank.png
      jaxdata pythia analyze distance runs/a --beside runs/b -o moved.csv
      jaxdata pythia analyze debiased_cka runs/a --model net:make --batch x.npz
    """
    from jaxdata import pythia

    for path in outputs or ():
        pythia.Table.check_path(path, overwrite=overwrite)
    measure = _function(metric) if ":" in metric else metric.replace("-", "_")
    chosen = _chosen(root, revision, steps, gradient_steps, layers)
    chosen |= _given(key=key, stacked=stacked, split=split, positions=positions, rules=rules)
    chosen |= _given(ignore=ignore, loss=loss and _function(loss), download=download, holds=holds)
    if batch is not None:
        two = measure == "gradient_similarity" and loss is not None
        chosen |= _inputs(batch, num_samples, two=two)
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
    """List a run's steps, and the names and shapes of its layers.

    Use it to check which steps were found, and to choose globs for --layers.

    \b
    Examples:
      jaxdata pythia show runs/a
      jaxdata pythia show 70m --kind activations
    """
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
    """Print or plot the loss and perplexity of a published Pythia model at each step.

    \b
    Examples:
      jaxdata pythia evals 70m
      jaxdata pythia evals 70m --steps 0,1000,143000 -o evals.png
    """
    from jaxdata import pythia

    for path in outputs or ():
        pythia.Table.check_path(path, overwrite=overwrite)
    _write(pythia.evals(size, **_chosen(root, revision, steps)).table(), outputs, as_json)


@app.command()
def convert(
    kind: Annotated[str, typer.Argument(help=f"The tensors to write: {KINDS}")],
    size: SizeOrRun,
    destination: Annotated[
        str, typer.Argument(help="The folder to write to. It gets a subfolder for each step.")
    ],
    root: Root = None,
    steps: Steps = None,
    gradient_steps: GradientSteps = None,
    layers: Layers = None,
    revision: Revision = None,
    download: Download = False,
    key: Key = None,
    split: Split = None,
    holds: Holds = None,
    overwrite: Overwrite = False,
) -> None:
    """Copy a run's tensors into one Orbax checkpoint for each step.

    Use it to keep a local copy of some layers or steps. Each checkpoint notes which kind of tensors
    it holds, so the other commands can open the result as a run.

    \b
    Examples:
      jaxdata pythia convert weights 70m orbax/ --steps 0,1000
      jaxdata pythia convert gradients recorded/ gradients/ --layers '*.kernel'
    """
    chosen = _chosen(root, revision, steps, gradient_steps, layers)
    chosen |= _given(key=key, split=split, holds=holds, download=download)
    source = _opened(size, kind, chosen)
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
        raise DataError(f"{name!r} is not a function. Give MODULE:FUNCTION.")
    return function


def _model(name: str, run: str, chosen: dict[str, Any]) -> Any:
    from jaxdata import pythia

    if name != "auto":
        return model_named(name, None)
    found = pythia.run(run, **{k: chosen[k] for k in ("steps", "key", "download") if k in chosen})
    return model_named(name, found.path(found.steps[0]))


def _inputs(path: str, rows: int, *, two: bool) -> dict[str, Any]:
    """Reads the batch. A single column is the model's argument, and several are its keywords."""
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
    """Shows a bar on a terminal. Elsewhere, the library announces a long download itself."""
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
