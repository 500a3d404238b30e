"""The tensors that a checkpoint offers to a model, under all the names that they go by."""

import contextlib
import functools
import math
import re
from collections.abc import Collection, Iterable

import numpy as np

from jaxdata._tensors import views
from jaxdata._tensors.lazy import Lazy, Shape
from jaxdata.checkpoints._published.derived import DerivedWeight, derived_weights
from jaxdata.checkpoints._published.lora import Adapter
from jaxdata.checkpoints._rules import names
from jaxdata.checkpoints._rules.conventions import Conventions
from jaxdata.checkpoints._rules.recipes import Affine, Load, Misfit
from jaxdata.checkpoints._weights import Weights
from jaxdata.errors import DataError

LORA = re.compile(r"(?P<layer>.*?)\.?lora_(?P<factor>[AB])\.weight")
_HEAD = "lm_head.weight"
_BESIDE_FLAX_WEIGHTS = re.compile(r"(^|\.)(rngs|opt_states?|optimizer|dynamic_scale)\.")
_COUNTER_OR_KEY = re.compile(r"([^.]+\.)?(step|epoch|rngs?|key)")
_COLLECTIONS = re.compile(r"^((params|batch_stats)\.)+")


class Offer:
    """A checkpoint's tensors, with plain weights made from quantized or adapted ones.

    Attributes:
        tensors: The tensors by the checkpoint's names, including those plain weights.
        derived: The plain weights, and what each is made of.
        undone: For each such weight that the model loads in its stored form, the names of its
            parts.
        factors: The factors of the adapter's plain LoRA layers, each with the weight that it
            adapts.
        expected: The tensors that must be used, each with its name after `rename`.
    """

    def __init__(
        self,
        weights: Weights,
        given: Conventions,
        own: Conventions,
        direct: Collection[str] = (),
        counters: bool = False,
    ) -> None:
        """The model takes the tensors in `direct` as they are stored, so nothing is made of them.

        BatchNorm's `num_batches_tracked` is left out unless `counters` is set.
        """
        self.tensors = dict(weights.tensors)
        self.derived: dict[str, DerivedWeight] = {}
        self.undone: list[set[str]] = []
        self.adapter, self.factors = weights.adapter, dict[str, str]()
        self.expected: dict[str, str] = {}
        self._heads: set[str] = set()
        for name, each in derived_weights(weights.tensors, weights.config, weights.path).items():
            if not any(stored in direct for stored in each.stored):
                self.tensors[name], self.derived[name] = each.tensor, each
            else:
                self.undone.append(set(each.stored))
        if weights.adapter:
            self._adapt(weights.adapter, weights, direct)
        shorts, globs = names.without_wrappers(self.tensors), [*given.ignore, *own.ignore]
        ignored = {name for name, short in shorts.items() if names.matches(short, globs)}
        for name, each in self.derived.items():
            if (parts := weights.tensors.keys() & set(each.stored)) and parts <= ignored:
                ignored.add(name)
        self.short = {
            name: short
            for name, short in shorts.items()
            if name not in ignored and (counters or not name.endswith("num_batches_tracked"))
        }
        self._name_all(weights, given, own)
        parts = {
            part for name, each in self.derived.items() for part in each.stored if part != name
        }
        self.expected = {name: new for name, new in self.expected.items() if name not in parts}

    def _name_all(self, weights: Weights, given: Conventions, own: Conventions) -> None:
        first, then = names.renamer(given.rename), names.renamer(own.rename)
        self.for_rules, self.expected = self._named(weights, first)
        self.for_model = self.for_rules
        if own.rename:
            self.for_model, self.expected = self._named(weights, lambda path: then(first(path)))

    def _named(
        self, weights: Weights, rename: names.Renamer
    ) -> tuple[dict[str, str], dict[str, str]]:
        found = names.unique((n, names.renamed(short, rename)) for n, short in self.short.items())
        read_as = {name: new for new, name in found.items()}
        for name, short in self.short.items():
            for reading in names.other_readings(short, rename):
                found.setdefault(reading, name)
        if (embedding := self._tied_embedding(weights)) in self.short:
            with contextlib.suppress(KeyError):  # A function that looks its paths up.
                found.setdefault(head := names.renamed(_HEAD, rename), embedding or "")
                self._heads.add(head)
        return found, read_as

    def _tied_embedding(self, weights: Weights) -> str | None:
        """transformers does not save a head that its config ties to the embedding."""
        config = weights.config or {}
        if config.get("tie_word_embeddings") is not True:
            return None
        shapes = {name: tensor.shape for name, tensor in weights.tensors.items()}
        found = [n for n, s in shapes.items() if len(s) == 2 and s[0] == config.get("vocab_size")]
        return found[0] if len(found) == 1 else None

    def _adapt(self, adapter: Adapter, weights: Weights, direct: Collection[str]) -> None:
        stored = {short: name for name, short in names.without_wrappers(self.tensors).items()}

        def base_name(name: str) -> str | None:
            """Also tries it without a prefix such as `transformer`, which some files lack."""
            return stored.get(name) or stored.get(name.partition(".")[2])

        embedding = self._tied_embedding(weights)
        changed = {*adapter.replaced, *(f"{layer}.weight" for layer in adapter.layers)}
        if embedding and _HEAD not in stored and changed & {_HEAD, embedding}:
            # The adapter may change only one of the two, and then they are no longer tied.
            stored[_HEAD], self.tensors[_HEAD] = _HEAD, self.tensors[embedding]
        for name, tensor in adapter.replaced.items():
            self.tensors[base_name(name) or name] = tensor
        for layer, lora in adapter.layers.items():
            if (weight := base_name(f"{layer}.weight")) is None:
                raise DataError(
                    f"{adapter.path} adapts {layer}, which {weights.path} does not have. Give the "
                    "model that it was trained on, or that model's state_dict() if its names in "
                    "memory are not those in its files."
                )
            factors = [f"{weight.removesuffix('weight')}lora_{each}.weight" for each in "AB"]
            if lora.is_plain:  # nnx.LoRA has no scale, so B carries it.
                scaled = Affine((), lora.b.shape, lora.scale).forward(lora.b)
                self.tensors |= zip(factors, (lora.a, scaled), strict=True)
                self.factors |= dict.fromkeys(factors, weight)
            if not any(name in direct for name in factors):
                before = self.derived.get(weight)
                self.tensors[weight] = merged = lora.merged(self.tensors[weight])
                parts = (*(before.stored if before else [weight]), *factors)
                how = f"{before.how}, adapter merged" if before else "adapter merged"
                self.derived[weight] = DerivedWeight(merged, parts, how, None)

    def find(self, name: str, by_rule: bool) -> str | None:
        """The tensor that a name stands for. Rules use torch's names, and a model its own."""
        return (self.for_rules if by_rule else self.for_model).get(name)

    def is_tied_head(self, wanted: str, found: str) -> bool:
        """Whether that tensor is the embedding, standing in for a head that was not saved."""
        return wanted in self._heads and self.short.get(found, _HEAD) != _HEAD

    def load(self, name: str, shape: Shape | None) -> Load:
        return Load((), self.tensors[name].shape, name)

    def has_module(self, path: str, by_rule: bool) -> bool:
        return path in self._modules[by_rule]

    @functools.cached_property
    def _modules(self) -> tuple[set[str], set[str]]:
        return _parents(self.for_model), _parents(self.for_rules)


def _parents(paths: Iterable[str]) -> set[str]:
    return {path[: dot.start()] for path in paths for dot in re.finditer(r"\.", path)}


def _is_beside_weights(name: str, tensor: Lazy) -> bool:
    """Whether it is training state. Size tells a random key from attention's `key`."""
    is_tiny = math.prod(tensor.shape) <= 2 or tensor.dtype == np.uint32
    return bool(_BESIDE_FLAX_WEIGHTS.search(name) or (is_tiny and _COUNTER_OR_KEY.fullmatch(name)))


class FlaxOffer(Offer):
    """A Flax checkpoint, perhaps a whole training state with the model somewhere in it."""

    def __init__(
        self, weights: Weights, given: Conventions, own: Conventions, wanted: Collection[str]
    ) -> None:
        self._wanted = wanted
        super().__init__(weights, given, own, direct=weights.tensors)

    def _name_all(self, weights: Weights, given: Conventions, own: Conventions) -> None:
        self.expected = {n: n for n in self.short if not _is_beside_weights(n, self.tensors[n])}
        common, choices = [""], []
        for key in next(iter(self.expected), "").split(".")[:-1]:
            if all(name.startswith(f"{common[-1]}{key}.") for name in self.expected):
                common.append(f"{common[-1]}{key}.")
        for prefix in common:
            inner = {name.removeprefix(prefix): name for name in self.short}
            choices.append({_COLLECTIONS.sub("", new): name for new, name in inner.items()} | inner)
        self.for_model = max(choices, key=lambda each: sum(name in each for name in self._wanted))
        self.for_rules = {new: name for each in reversed(choices) for new, name in each.items()}


class ExportOffer(Offer):
    """Also offers LoRA factors for any layer, since the model may have gained some."""

    def find(self, name: str, by_rule: bool) -> str | None:
        if (found := super().find(name, by_rule)) or not (lora := LORA.fullmatch(name)):
            return found
        weight = super().find(names.join(lora["layer"], "weight"), by_rule)
        return weight and f"{weight.removesuffix('weight')}lora_{lora['factor']}.weight"

    def load(self, name: str, shape: Shape | None) -> Load:
        if name not in self.tensors:
            if shape is None:
                raise Misfit("its shape in torch does not follow from the rule alone")
            self.tensors[name] = views.filled(shape, np.dtype(np.float32))
        return super().load(name, shape)


class OpenOffer(ExportOffer):
    """Claims to have every name, so that an export with no original can collect the names."""

    def find(self, name: str, by_rule: bool) -> str:
        return name
