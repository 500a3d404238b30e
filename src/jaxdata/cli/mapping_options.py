"""The options with which `convert` and `export` map a checkpoint to a model."""

import inspect
import pkgutil
import sys
from typing import Annotated, Any

import typer

from jaxdata.errors import DataError

Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN=NEW", help="A regular expression for torch's module paths."),
]
Layouts = Annotated[
    list[str] | None,
    typer.Option("--layout", metavar="GLOB=RULE", help="conv1d or linear, for these layers."),
]
Ignore = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Tensors to leave out.")]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Parameters that the checkpoint lacks.")
]
RulesFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="JSON that maps Flax paths to torch's.")
]
FUNCTION_HELP = "MODULE:FUNCTION, which returns your model."
MODEL_HELP = f"auto for the reference decoder; or {FUNCTION_HELP}"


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
    """The function that makes a model. The library only traces it, so no weight takes memory."""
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
