"""All the options that map a model to torch's, as one value."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdata.checkpoints._layers.layouts import LayerRule
from jaxdata.checkpoints._rules.names import Rename
from jaxdata.checkpoints._rules.table import GivenRules, as_rules
from jaxdata.errors import checked_globs


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The options that map a model to its torch version, bundled as one value.

    Set one as a model's `torch_conventions` attribute, and `restore`, `convert` and `export` use it
    without being told.

    Args:
        rename: Changes torch's module paths before the rules apply, as for `restore`.
        layouts: Overrides the layout of the layers that match a glob pattern, as for `restore`.
        ignore: Glob patterns of torch tensors to leave out.
        rules: A dict from Flax paths to torch paths or expressions, or the path of a rules file.
        keep: Glob patterns of Flax parameters or modules that the checkpoint does not have.
        config: A function that is given the original's `config.json` as a dict, or None, and
            returns the one that `export` writes.
    """

    rename: Rename | None = None
    layouts: Mapping[str, str | LayerRule] | None = None
    ignore: Sequence[str] = ()
    rules: GivenRules | None = None
    keep: Sequence[str] = ()
    config: Callable[[dict[str, Any] | None], dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        rules = as_rules(self.rules)
        object.__setattr__(self, "rules", rules or None)
        for name, more in (("ignore", rules.ignore), ("keep", rules.keep)):
            object.__setattr__(self, name, checked_globs(name, getattr(self, name)) + more)


def conventions_of(model: object) -> Conventions:
    return getattr(model, "torch_conventions", Conventions())
