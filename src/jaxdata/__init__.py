"""Feed data and weights from the PyTorch world to JAX: exactly, fast, on any mesh."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxdata._version import __version__ as __version__
from jaxdata.errors import DataError, DataWarning

if TYPE_CHECKING:
    from jaxdata import calibration, checkpoints, models, pythia, tokens, weights
    from jaxdata._api.loading import loader
    from jaxdata._api.mixing import mix
    from jaxdata._api.padding import bucketed, padded
    from jaxdata._api.views import attach, select, split
    from jaxdata._loading.loader import Loader, LoaderIterator
    from jaxdata._loading.source import Source
    from jaxdata._sources.opening import as_source

__all__ = [
    "DataError",
    "DataWarning",
    "Loader",
    "LoaderIterator",
    "Source",
    "as_source",
    "attach",
    "bucketed",
    "calibration",
    "checkpoints",
    "loader",
    "mix",
    "models",
    "padded",
    "pythia",
    "select",
    "split",
    "tokens",
    "weights",
]

# Importing JAX and Grain takes seconds, which `jaxdata --help` should not pay.
_SUBPACKAGES = {"calibration", "checkpoints", "models", "pythia", "tokens", "weights"}
_MODULE_OF = {
    "Loader": "_loading.loader",
    "LoaderIterator": "_loading.loader",
    "Source": "_loading.source",
    "as_source": "_sources.opening",
    "attach": "_api.views",
    "bucketed": "_api.padding",
    "loader": "_api.loading",
    "mix": "_api.mixing",
    "padded": "_api.padding",
    "select": "_api.views",
    "split": "_api.views",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"jaxdata.{name}")
        if name in _MODULE_OF:
            return getattr(importlib.import_module(f"jaxdata.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module 'jaxdata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
