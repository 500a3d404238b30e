"""All the ways in which a model differs from its torch twin, as one value."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxdata.checkpoints._layers.layouts import LayerRule
from jaxdata.checkpoints._rules.names import Rename
from jaxdata.checkpoints._rules.table import GivenRules, as_rules, globs


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How a model differs from its torch twin. One may carry this as `torch_conventions`.

    The attributes are the options of the same names on `restore` and `export`. Only `config`
    differs: it turns the original's `config.json`, or None, into the one that `export` writes.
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
            object.__setattr__(self, name, globs(name, getattr(self, name)) + more)


def conventions_of(model: object) -> Conventions:
    return getattr(model, "torch_conventions", Conventions())
