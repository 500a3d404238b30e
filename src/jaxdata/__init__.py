"""Feed data and weights from the PyTorch world to JAX: exactly, fast, on any mesh."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxdata._version import __version__ as __version__
from jaxdata.errors import DataError, DataWarning

if TYPE_CHECKING:
    from jaxdata import calibration, checkpoints, models, pythia, tokens, weights
    from jaxdata._loading.loader import loader
    from jaxdata._loading.mix import mix
    from jaxdata._loading.source import Source
    from jaxdata._loading.views import attach, select, split

__all__ = [
    "DataError",
    "DataWarning",
    "Source",
    "attach",
    "calibration",
    "checkpoints",
    "loader",
    "mix",
    "models",
    "pythia",
    "select",
    "split",
    "tokens",
    "weights",
]

# Importing JAX and Grain takes seconds, which `jaxdata --help` should not pay.
_SUBPACKAGES = {"calibration", "checkpoints", "models", "pythia", "tokens", "weights"}
_MODULE_OF = {
    "Source": "source",
    "attach": "views",
    "loader": "loader",
    "mix": "mix",
    "select": "views",
    "split": "views",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"jaxdata.{name}")
        if name in _MODULE_OF:
            return getattr(importlib.import_module(f"jaxdata._loading.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module 'jaxdata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
