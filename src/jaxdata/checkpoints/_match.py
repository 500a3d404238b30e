"""Pairs each parameter of a model with its tensors in a checkpoint, or says all that is wrong."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata._tensors.lazy import Lazy, box_shape, raw_bytes, tiles
from jaxdata.checkpoints import _names
from jaxdata.checkpoints._layouts import Layout, Rule
from jaxdata.checkpoints._names import Rename, join
from jaxdata.checkpoints._read import Checkpoint, layout_by_names
from jaxdata.checkpoints._registry import rule_for
from jaxdata.errors import DataError, check_choice

if TYPE_CHECKING:
    from jaxdata.checkpoints._target import Target

_OUTPUT_HEADS = ("lm_head.weight", "embed_out.weight")
_FIX = "Map names with rename, set a layer's rule with layouts, or leave tensors out with ignore."
_FIX_FOR_FLAX = "It is in Flax's layout, so its names must be the model's. Choose a part with key."


@dataclasses.dataclass(frozen=True)
class Conventions:
    """How a model differs from its torch twin. One may carry this as `torch_conventions`."""

    rename: Rename | None = None
    layouts: Mapping[str, str | Rule] | None = None
    ignore: Sequence[str] = ()

    def over(self, model: object) -> "Conventions":
        """The model's own, with these in front."""
        own = getattr(model, "torch_conventions", Conventions())
        first, then = _names.renamer(self.rename), _names.renamer(own.rename)
        layouts = dict(self.layouts or {})
        layouts |= {glob: rule for glob, rule in (own.layouts or {}).items() if glob not in layouts}
        ignore = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        return Conventions(lambda path: then(first(path)), layouts, [*ignore, *own.ignore])


@dataclasses.dataclass(frozen=True)
class Link:
    layout: Layout
    layer: tuple[str, ...] = ()
    source: str = ""
    """The tensor's name in the checkpoint, once it is matched; likewise `plus`."""
    plus: str | None = None

    def tensor(self, checkpoint: Checkpoint, shape: tuple[int, ...]) -> Lazy:
        plus = checkpoint.tensors[self.plus] if self.plus else None
        return self.layout.to_flax(checkpoint.tensors[self.source], plus, shape)


@dataclasses.dataclass(frozen=True)
class Match:
    links: dict[str, Link]
    """By the name of the model's parameter."""
    twins: dict[str, str]
    """Tensors that no parameter takes, and the ones that they are tied to."""


def unmatched_links(
    target: "Target", layouts: Mapping[str, Any], torch_paths: Mapping[str, str]
) -> dict[str, Link]:
    """Each parameter's layout, from the outermost layer whose rule names it."""
    from jaxdata.checkpoints._rules import NAMED

    inside: dict[tuple[str, ...], dict[str, str]] = {}
    for name, leaf in target.leaves.items():
        for depth in range(len(leaf.place)):
            inside.setdefault(leaf.place[:depth], {})[".".join(leaf.place[depth:])] = name
    links: dict[str, Link] = {}
    unused = dict(layouts)
    for path in sorted(inside, key=len):
        spellings = join(*path), target.torch_path(path), torch_paths.get(join(*path), join(*path))
        globs = [g for g in layouts if any(_names.matches(each, [g]) for each in spellings)]
        rule = layouts[globs[0]] if globs else rule_for(target.layers.get(path))
        if isinstance(rule, str):
            check_choice("A named layout", rule, NAMED)
            rule = NAMED[rule]
        if callable(rule) and not links.keys() >= set(inside[path].values()):
            shapes = {key: tuple(target.leaves[n].value.shape) for key, n in inside[path].items()}
            rule = rule(target.layers.get(path), shapes)
        if not isinstance(rule, Mapping):
            continue
        named = [key for key in rule if key in inside[path]]
        for key in named:
            links.setdefault(inside[path][key], Link(rule[key], path))
        if named:
            unused = {glob: each for glob, each in unused.items() if glob not in globs}
        elif rule and not globs and not links.keys() >= set(inside[path].values()):
            raise DataError(
                f"The rule for {type(target.layers[path]).__name__} names {list(rule)}, but that "
                f"layer has {list(inside[path])}. Register a rule with its parameters' names."
            )
    if unused:  # A typo here would leave a square kernel transposed, and nothing would tell.
        raise DataError(
            f"layouts {list(unused)} match no layer with such parameters. Fix the glob."
        )
    return {
        name: links.get(name) or Link(Layout(leaf.place[-1]), leaf.place[:-1])
        for name, leaf in target.leaves.items()
    }


def is_in_flax_layout(checkpoint: Checkpoint, target: "Target") -> bool:
    if checkpoint.layout is not None:
        return checkpoint.layout == "flax"
    return layout_by_names(checkpoint) == "flax" or target.leaves.keys() <= checkpoint.keys()


def match(checkpoint: Checkpoint, target: "Target", given: Conventions) -> Match:
    conventions = given.over(target.model)
    clean = _names.without_wrappers(checkpoint)
    kept = {
        name: short
        for name, short in clean.items()
        if not _names.matches(short, conventions.ignore)
        and not name.endswith("num_batches_tracked")
    }
    if is_in_flax_layout(checkpoint, target):
        links = {name: Link(Layout(name)) for name in target.leaves}
        offered = {name: name for name in kept if "rngs" not in name.split(".")}
        shown = offered
    else:
        rename = _names.renamer(conventions.rename)
        offered = _names.unique((n, _names.renamed(short, rename)) for n, short in kept.items())
        shown = {name: new for new, name in offered.items()}
        paths = {new.rpartition(".")[0]: kept[n].rpartition(".")[0] for new, n in offered.items()}
        links = unmatched_links(target, conventions.layouts or {}, paths)
        for name, short in kept.items():
            for reading in _names.other_readings(short, rename):
                offered.setdefault(reading, name)

    missing, misshapen, used = {}, [], set()
    for name, link in links.items():
        sources = []
        expected = link.layout.torch_shape(tuple(target.leaves[name].value.shape))
        for key in filter(None, (link.layout.source, link.layout.plus)):
            wanted = join(target.torch_path(link.layer), key), join(*link.layer, key)
            source = offered.get(wanted[0]) or offered.get(wanted[1])
            if source is None:
                missing[wanted[0]] = name
                continue
            sources.append(source)
            if (shape := checkpoint.tensors[source].shape) != expected:
                misshapen.append(f"  {source} is {shape}, and {name} needs it to be {expected}")
        used.update(sources)
        links[name] = Link(link.layout, link.layer, *sources)

    left_over = [name for name in shown if name not in used]
    twins = _twins(checkpoint, used)
    unused = {shown[name]: name for name in left_over if name not in twins}
    if missing or unused or misshapen:
        fix = _FIX_FOR_FLAX if is_in_flax_layout(checkpoint, target) else _FIX
        raise DataError(f"{_report(checkpoint.path, missing, unused, misshapen)}\n{fix}")
    return Match(links, twins)


def _twins(checkpoint: Checkpoint, used: set[str]) -> dict[str, str]:
    """Ties are shared memory. A language model's head is also often stored as a copy."""
    tensors = checkpoint.tensors
    by_identity = {tensors[name].identity: name for name in sorted(used)}
    twins = {}
    for name, short in _names.without_wrappers(tensors).items():
        twin = by_identity.get(tensors[name].identity)
        if twin is None and short in _OUTPUT_HEADS:
            twin = next((n for n in sorted(used) if _equal(tensors[name], tensors[n])), None)
        if twin and name not in used:
            twins[name] = twin
    return twins


def _equal(one: Lazy, other: Lazy) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and all(
        np.array_equal(raw_bytes(one.read(box)), raw_bytes(other.read(box)))
        for box in tiles(one.shape, box_shape(one))
    )


def _report(
    path: str, missing: dict[str, str], unused: dict[str, str], misshapen: list[str]
) -> str:
    def nearest(name: str, among: Iterable[str], rank: int) -> str:
        close = difflib.get_close_matches(name, among, 1, 0.4) if rank < 50 else []
        return f"; nearest: {close[0]}" if close else ""

    sections = {
        "Missing from the checkpoint": [
            f"  {name} (for {leaf}){nearest(name, unused, rank)}"
            for rank, (name, leaf) in enumerate(missing.items())
        ],
        "Unused by the model": [
            f"  {name}{f' (read as {new})' * (new != name)}{nearest(new, missing, rank)}"
            for rank, (new, name) in enumerate(unused.items())
        ],
        "Of another shape": misshapen,
    }
    lines = [line for title, each in sections.items() if each for line in (f"{title}:", *each)]
    return "\n".join([f"{path} does not fit the model.", *lines])
