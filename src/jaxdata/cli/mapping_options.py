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
MODEL_HELP = "auto for GPT-2, GPT-NeoX and Llama; or MODULE:FUNCTION, which returns your model."


def mapping(
    rename: list[str] | None, layouts: list[str] | None, ignore: list[str] | None
) -> dict[str, Any]:
    return {
        "rename": _pairs("--rename", rename) or None,
        "layouts": dict(_pairs("--layout", layouts)),
        "ignore": ignore or (),
    }


def _pairs(option: str, texts: list[str] | None) -> list[tuple[str, str]]:
    for text in texts or ():
        if "=" not in text:
            raise DataError(f"{option} {text!r} has no '='. Write it as OLD=NEW.")
    return [(text.rpartition("=")[0], text.rpartition("=")[2]) for text in texts or ()]


def model_named(name: str, checkpoint: Any) -> Any:
    """An NNX model is made abstractly, so that it takes no memory."""
    from flax import nnx

    from jaxdata import models

    if name == "auto":
        return models.abstract(checkpoint)
    sys.path.append("")
    try:
        make = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise DataError(
            f"The model {name!r} cannot be found: {error}. Give {MODEL_HELP}"
        ) from error
    try:
        inspect.signature(make.__init__ if inspect.isclass(make) else make).bind(
            *[None] * inspect.isclass(make)
        )
    except (TypeError, ValueError):
        raise DataError(f"{name!r} cannot be called with no arguments. Give {MODEL_HELP}") from None
    made = []

    def traced() -> nnx.Module | None:
        made.append(make())
        return made[0] if isinstance(made[0], nnx.Module) else None

    return nnx.eval_shape(traced) or (make() if isinstance(made[0], tuple) else made[0])
