"""The options with which `convert` and `export` map a checkpoint to a model."""

import inspect
import pkgutil
import sys
from typing import Annotated, Any

import typer

from jaxdata.errors import DataError

Rename = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN=NEW",
        help="Replace a regular expression in torch's module paths, before the rules apply. Can be "
        "repeated.",
    ),
]
Layouts = Annotated[
    list[str] | None,
    typer.Option(
        "--layout",
        metavar="GLOB=RULE",
        help="Set the layout of the layers that match GLOB. RULE is conv1d for GPT-2's (in, out) "
        "weights, or linear for (out, in). Can be repeated.",
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB", help="Torch tensors that the model does not use. Can be repeated."
    ),
]
Keep = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB",
        help="Flax parameters that the checkpoint lacks, such as a new head. Can be repeated.",
    ),
]
RulesFile = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A JSON file that maps Flax paths to torch paths."),
]
FUNCTION_HELP = "MODULE:FUNCTION, naming a function of no arguments that returns your model."
MODEL_HELP = f"auto for the reference decoder, or {FUNCTION_HELP}"


def mapping(
    rules: str | None,
    rename: list[str] | None,
    layouts: list[str] | None,
    ignore: list[str] | None,
    keep: list[str] | None,
) -> dict[str, Any]:
    return {
        "rules": rules,
        "rename": _pairs("--rename", rename) or None,
        "layouts": dict(_pairs("--layout", layouts)),
        "ignore": ignore or (),
        "keep": keep or (),
    }


def _pairs(option: str, texts: list[str] | None) -> list[tuple[str, str]]:
    for text in texts or ():
        if "=" not in text:
            raise DataError(f"{option} {text!r} has no '='. Write it as OLD=NEW.")
    return [(text.rpartition("=")[0], text.rpartition("=")[2]) for text in texts or ()]


def model_named(name: str, checkpoint: Any) -> Any:
    from jaxdata import models

    return models.abstract(checkpoint) if name == "auto" else function_named(name, MODEL_HELP)


def function_named(name: str, advice: str = FUNCTION_HELP) -> Any:
    """Imports the function that builds a model. It is only traced, and never run in full."""
    sys.path.append("")
    try:
        make = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise DataError(f"The model {name!r} cannot be found: {error}. Give {advice}") from error
    try:
        inspect.signature(make.__init__ if inspect.isclass(make) else make).bind(
            *[None] * inspect.isclass(make)
        )
    except (TypeError, ValueError):
        raise DataError(f"{name!r} cannot be called with no arguments. Give {advice}") from None
    return make
