"""The error that lists everything that does not fit, with one line for repeated layers."""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from jaxdata.checkpoints._matching.link import Link
from jaxdata.checkpoints._matching.offer import LORA, FlaxOffer, Offer
from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules.patterns import FIELD_NAMES, opened, with_fields

_MOST_LINES = 25
_NUMBER = re.compile(r"(?<=[._ ])[0-9]+(?=\.)|^[0-9]+(?=\.)")
_WEIGHT_OR_BIAS = re.compile(r"(weight|bias|running_mean|running_var)(?=$|[ ;])")


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """What does not fit between a model and a checkpoint. It is true if anything is wrong."""

    target: Target
    offer: Offer
    links: Mapping[str, Link]
    unused: Mapping[str, str]
    """Tensors, and the names that they are read as."""
    uneven: list[str]
    unmatched_rules: list[str]

    def __bool__(self) -> bool:
        failed = any(link.recipe is None for link in self.links.values())
        return bool(failed or self.unused or self.uneven or self.unmatched_rules)

    def report(self, path: str, likely_rules: Sequence[str] = ()) -> str:
        missing = {each: name for name, link in self.links.items() for each in link.missing}
        read_as = {new: name for name, new in self.unused.items()}
        sections = {
            "Rules for paths that the model does not have": [
                f"{key!r}{_nearest(key, self._flax_paths())}" for key in self.unmatched_rules
            ],
            "Missing from the checkpoint": self._missing(missing, read_as),
            "Unused by the model": self._unused(missing),
            "Of another shape": folded(x.misfit for x in self.links.values() if x.misfit),
            "Not used exactly once": folded(self.uneven),
            "Rules that fit by shape and name; prove them with compare": list(likely_rules),
        }
        lines = [f"{path} does not fit the model."]
        for title, each in sections.items():
            more = [f"and {len(each) - _MOST_LINES:,} more"] * (len(each) > _MOST_LINES)
            lines += [f"{title}:", *(f"  {x}" for x in each[:_MOST_LINES] + more)] if each else []
        return "\n".join([*lines, *self._advice(missing)])

    def _flax_paths(self) -> set[str]:
        places = [*self.target.inside, *(leaf.place for leaf in self.target.leaves.values())]
        return {_with_names(opened(".".join(place))[0]) for place in places}

    def _missing(self, missing: Mapping[str, str], unused: Iterable[str]) -> list[str]:
        if len(missing) < 4:
            return [
                f"{name} (for {leaf}){_nearest(name, unused)}" for name, leaf in missing.items()
            ]
        return folded(missing)

    def _unused(self, missing: Mapping[str, str]) -> list[str]:
        near = missing if len(self.unused) < 4 else ()
        return folded(
            f"{name}{f' (read as {new})' * (new != name)}{_nearest(new, near)}"
            for name, new in self.unused.items()
        )

    def _advice(self, missing: Mapping[str, str]) -> Iterable[str]:
        if isinstance(self.offer, FlaxOffer):
            yield "It is in Flax's layout. Choose a part with key, or map other names with rules."
            yield 'If it is in torch\'s, give read(path, layout="torch").'
        elif missing:
            yield from self._advice_on_missing(missing)
        statistics = [n for n in self.unused if n.endswith(("running_mean", "running_var"))]
        if statistics and not missing:
            yield (
                "BatchNorm needs running_mean and running_var, so the model must have a place for "
                "them. With Equinox, restore before make_with_state."
            )
        if len(self.unused) > len(statistics):
            other = " other than BatchNorm's statistics" * bool(statistics)
            yield f"If the model has no use for a tensor{other}, leave it out with ignore."
        if any(" both " in line for line in self.uneven):
            yield "If two parameters are meant to start as one tensor, give one as tied(path)."

    def _advice_on_missing(self, missing: Mapping[str, str]) -> Iterable[str]:
        factors = [name for name in missing if LORA.fullmatch(name)]
        if factors and (adapter := self.offer.adapter) is None:
            yield 'The model has LoRA factors. Give adapter=folder, or keep="*lora*" for new ones.'
        elif factors and adapter and adapter.config.get("use_dora"):
            yield (
                "The adapter is DoRA, which LoRA's factors cannot hold. Use nnx.Linear, into which "
                'it is merged, or give keep="*lora*" to merge it and start new factors.'
            )
        elif factors:
            yield 'For LoRA factors that the adapter lacks, keep="*lora*" starts new ones.'
        if len(factors) == len(missing):
            return
        yield "Map Flax paths to torch's with rules. Give keep the Flax names of new parameters."
        places = [self.target.leaves[name].place for name in missing.values()]
        if any(x.endswith("bias") for x in missing) and not any("bias" in x for x in self.unused):
            yield "If torch's layer has no bias, give that parameter the rule zeros()."
        if any(
            p[-1] == "kernel" and isinstance(self.target.layers.get(p[:-1]), Mapping)
            for p in places
        ):
            yield "A plain tree has no layer types. For Linen, give (module, *inputs) as like."


def _with_names(path: str) -> str:
    return with_fields(path, (f"{{{name}}}" for name in itertools.cycle(FIELD_NAMES)))


def _nearest(name: str, among: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, among, 1, 0.4)
    return f"; nearest: {close[0]}" if close else ""


def folded(lines: Iterable[str]) -> list[str]:
    """One line for those that differ only in their layers' numbers, or as weight and bias do.

    >>> folded([f"h.{i}.mlp.0.{name}" for i in range(3) for name in ("weight", "bias")])
    ['h.{i}.mlp.0.{weight,bias}  (i = 0 to 2)']
    """
    groups: dict[str, list[tuple[int, ...]]] = {}
    for line in lines:
        numbers = tuple(map(int, _NUMBER.findall(line)))
        groups.setdefault(_NUMBER.sub("{}", line), []).append(numbers)
    kinds: dict[str, list[str]] = {}
    for template, rows in groups.items():
        line = _with_ranges(template, rows)
        if len(found := _WEIGHT_OR_BIAS.findall(line)) == 1 and " needs " not in line:
            kinds.setdefault(_WEIGHT_OR_BIAS.sub("\0", line), []).extend(found)
        else:
            kinds[line] = []
    return [
        line.replace("\0", f"{{{','.join(each)}}}" if len(each) > 1 else "".join(each))
        for line, each in kinds.items()
    ]


def _with_ranges(template: str, rows: list[tuple[int, ...]]) -> str:
    names: dict[tuple[int, ...], str] = {}
    texts = [
        column[0]
        if len(set(column)) == 1
        else names.setdefault(column, FIELD_NAMES[len(names) % len(FIELD_NAMES)]).join("{}")
        for column in zip(*rows, strict=True)
    ]
    ranges = [f"{name} = {_listed(sorted(set(column)))}" for column, name in names.items()]
    return with_fields(template, texts) + f"  ({'; '.join(ranges)})" * bool(ranges)


def _listed(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers if len(numbers) < 6 else [*numbers[:3], "...", numbers[-1]]))
