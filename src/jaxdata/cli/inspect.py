"""`jaxdata inspect`."""

import json
import math
from typing import Annotated, Any

import typer

from jaxdata.cli.calibration import describe_recipe
from jaxdata.cli.data_sets import describe_columns, is_data_set
from jaxdata.cli.options import Dtype, EosId, Json, Key, one_or_paths
from jaxdata.cli.output import printable, progress_bar, table
from jaxdata.cli.show import show_examples
from jaxdata.cli.weights import describe_tokenizer, list_tokenizer
from jaxdata.errors import DataError

_BAR_WIDTH = 40


def inspect(
    paths: Annotated[
        list[str],
        typer.Argument(help="Token files, a data set, a checkpoint, or a file that jaxdata saved."),
    ],
    dtype: Dtype = None,
    eos_id: EosId = None,
    key: Key = None,
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Find the range of ids from every token. By default, a very large corpus is "
            "only sampled.",
        ),
    ] = False,
    as_json: Json = False,
    show: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Print a corpus's first N examples as text, and mark the parts that have loss.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            help="The tokenizer with which --show decodes. The default is the corpus's own."
        ),
    ] = None,
) -> None:
    """Show what is in token files, a data set, a checkpoint, or a file that jaxdata saved.

    For token files, this prints the format, the counts, the range of ids and a histogram of the
    documents' lengths. For a data set, it lists the columns with their dtypes and shapes, and for a
    checkpoint, the tensors. It also describes weight tokenizers, symmetries and calibration sets.

    \b
    Examples:
      jaxdata inspect 'data/train.*.bin' --eos-id 50256
      jaxdata inspect corpus/ --show 3
      jaxdata inspect reviews.parquet
      jaxdata inspect model.safetensors
    """
    from jaxdata import calibration, checkpoints, tokens, weights

    if show is not None:
        corpus = tokens.load(paths, dtype=dtype, eos_id=eos_id)
        print(show_examples(corpus, show, tokenizer, as_json))
        return
    if tokenizer is not None:
        raise DataError("--tokenizer is for decoding examples. Add --show N, or leave it out.")
    if len(paths) == 1 and calibration.is_saved_set(paths[0]):
        recipe = calibration.load(paths[0]).recipe
        print(json.dumps(recipe, indent=2) if as_json else describe_recipe(recipe))
        return
    if len(paths) == 1 and weights.is_tokenizer(paths[0]):
        listing = list_tokenizer(paths[0])
        print(json.dumps(listing, indent=2) if as_json else describe_tokenizer(listing))
        return
    if len(paths) == 1 and weights.is_symmetry(paths[0]):
        symmetry = weights.load_symmetry(paths[0])
        listing = {"sizes": symmetry.sizes, "axes": symmetry.axes}
        print(json.dumps(listing, indent=2) if as_json else symmetry)
        return
    if len(paths) == 1 and (key is not None or (not dtype and checkpoints.is_checkpoint(paths[0]))):
        listing = _list_tensors(checkpoints.read(paths[0], key=key))
        print(json.dumps(listing, indent=2) if as_json else _describe_tensors(listing))
        return

    if not dtype and is_data_set(paths):
        from jaxdata._sources.listing import list_columns

        listing = list_columns(one_or_paths(paths))
        print(json.dumps(listing, indent=2) if as_json else describe_columns(listing))
        return

    with progress_bar("Reading") as progress:
        corpus = tokens.load(paths, dtype=dtype, eos_id=eos_id)
        summary = tokens.summarize(corpus, full=full, progress=progress)
    print(json.dumps(summary, indent=2) if as_json else _describe(summary))


def _list_tensors(checkpoint: Any) -> dict[str, Any]:
    tensors = checkpoint.tensors
    return {
        "format": checkpoint.format,
        "layout": checkpoint.layout,
        "values": sum(math.prod(tensor.shape) for tensor in tensors.values()),
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "tensors": [
            {"name": name, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}
            for name, tensor in tensors.items()
        ],
    }


def _describe_tensors(listing: dict[str, Any]) -> str:
    rows = [(each["name"], each["dtype"], str(each["shape"])) for each in listing["tensors"]]
    layout = ", in Flax's layout" * (listing["layout"] == "flax")
    return (
        f"{table([('name', 'dtype', 'shape'), *rows])}\n\n{listing['format']}: {len(rows):,} "
        f"tensors, {listing['values']:,} values, {listing['bytes'] / 1e6:,.1f} MB{layout}"
    )


def _describe(summary: dict[str, Any]) -> str:
    ids, lengths = summary["ids"], summary["lengths"]
    facts = {
        "format": summary["format"],
        "dtype": summary["dtype"],
        "files": f"{summary['files']:,}",
        "tokens": f"{summary['tokens']:,}",
        "documents": f"{summary['documents']:,}",
    }
    if summary["kind"] != "documents":
        facts["documents"] += f" {summary['kind']} with targets"
    if summary["boundaries"] == "files":
        facts["documents"] += " (a file with no index counts as one; --eos-id finds more)"
    if summary["eos_id"] is not None:
        facts["eos id"] = str(summary["eos_id"])
    if summary["tokenizer"]:
        facts["tokenizer"] = printable(summary["tokenizer"]).replace("\n", "\\n")
    if summary["tokens"]:
        sampled = " (sampled; --full scans all)" if ids["sampled"] else ""
        facts["ids"] = f"{ids['min']:,} to {ids['max']:,}{sampled}"
        facts["lengths"] = f"{lengths['min']:,} to {lengths['max']:,}, mean {lengths['mean']:,.1f}"
    lines = [f"{name:<11}{value}" for name, value in facts.items()]
    return "\n".join([*lines, "", *_histogram(lengths["histogram"])])


def _histogram(bins: list[dict[str, int]]) -> list[str]:
    most = max((each["documents"] for each in bins), default=0)
    labels = [f"{each['from']:,} to {each['to']:,}" for each in bins]
    return [
        f"{label:>{len(labels[-1]) + 2}}  {each['documents']:>{len(f'{most:,}')},} "
        + "#" * -(-_BAR_WIDTH * each["documents"] // most)
        for label, each in zip(labels, bins, strict=True)
    ]
