"""Turns a rule for each unit into the short table that a person would write."""

import collections
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

from jaxdata.checkpoints._matching.target import Target
from jaxdata.checkpoints._rules import names
from jaxdata.checkpoints._rules.expressions import EXPRESSIONS, Source, paths_in
from jaxdata.checkpoints._rules.patterns import FIELD_NAMES, fields, opened, with_fields
from jaxdata.checkpoints._suggesting.by_names import Decision
from jaxdata.checkpoints._suggesting.families import field_text
from jaxdata.checkpoints._suggesting.options import Option, Options

Table: TypeAlias = dict[str, Source]
_NUMBER = re.compile(r"(\{.*?\})|([0-9]+)")


def table_of(
    chosen: list[Option], target: Target, options: Options, *, hoists: bool = True
) -> Table:
    """Each change is kept only if every parameter's recipe stays what it was."""
    rules = {key: source for option in chosen for key, source in option.rules.items()}
    if not hoists:
        return _folded(rules)
    leaves = [name for option in chosen for name in option.unit.leaves]
    recipes = {name: link.recipe for name, link in options.links(rules, leaves).items()}
    below: dict[str, list[str]] = collections.defaultdict(list)
    for name in leaves:
        place = target.leaves[name].place
        for depth in range(len(place) + 1):
            below[".".join(place[:depth])].append(name)

    def holds(table: Table, keys: Iterable[str]) -> bool:
        affected = [name for key in keys for name in below[key]]
        return all(link.recipe == recipes[n] for n, link in options.links(table, affected).items())

    for module in sorted(below.keys() - rules.keys(), key=lambda key: -len(key)):
        rules = _hoisted(rules, module, holds)
    for key in sorted(rules, key=len):
        around = {
            k: v for k, v in rules.items() if k != key and (_is_under(k, key) or _is_under(key, k))
        }
        if holds(around, [key]):
            del rules[key]
    order = {key: leaves.index(below[key][0]) for key in rules}
    rules = dict(sorted(rules.items(), key=lambda item: (order[item[0]], len(item[0]))))
    folded = _folded(rules)
    return folded if holds(folded, [""]) else rules


def _is_under(key: str, module: str) -> bool:
    return key.startswith(f"{module}.") or not module


def _hoisted(rules: Table, module: str, holds: Callable[[Table, Iterable[str]], bool]) -> Table:
    """One rule for a module, if that replaces several of those below it, or its only one."""
    inner = {key: source for key, source in rules.items() if _is_under(key, module)}
    outermost = [
        key for key in inner if not any(other != key and _is_under(key, other) for other in inner)
    ]
    parents: dict[Source, list[str]] = collections.defaultdict(list)
    for key in outermost:
        for count in 1, 2:
            parents[
                _with_paths(inner[key], lambda path, n=count: ".".join(path.split(".")[:-n]))
            ].append(key)  # type: ignore[misc]
        if not isinstance(inner[key], str) and inner[key].name == "part":  # type: ignore[union-attr]
            parents[paths_in(inner[key])[0].rpartition(".")[0]].append(key)
    best: list[str] = []
    for parent, keys in parents.items():
        if len(keys) > max(len(best), 1):
            nested = {key: {k: v for k, v in inner.items() if _is_under(k, key)} for key in keys}
            needless = [key for key in keys if holds({module: parent} | nested[key], [key])]
            if len(needless) > max(len(best), 1):
                best, source = needless, parent
    return (
        {key: each for key, each in rules.items() if key not in best} | {module: source}
        if best
        else rules
    )


def _with_paths(source: Source, change: Callable[[str], str]) -> Source:
    if isinstance(source, str):
        return change(source)
    count = len(source.sources)
    inner = (_with_paths(each, change) for each in source.sources)
    return EXPRESSIONS[source.name](*inner, *source.arguments[count:], **dict(source.options))


def _open(path: str) -> str:
    return _NUMBER.sub(lambda found: found[1] or "{}", path)


def _numbers(*paths: str) -> tuple[int, ...]:
    return tuple(int(found[2]) for path in paths for found in _NUMBER.finditer(path) if found[2])


def _folded(rules: Table) -> Table:
    groups: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for key, source in rules.items():
        groups[_open(key), str(_with_paths(source, _open))].append(key)
    table: Table = {}
    for keys in groups.values():
        for key, source, members in _with_fields(keys, rules):
            table |= {each: rules[each] for each in members} if key in table else {key: source}
    return table


def _with_fields(keys: list[str], rules: Table) -> Iterator[tuple[str, Source, list[str]]]:
    """One rule for all these keys if torch's numbers follow from ours, and else one for each group."""
    source = rules[keys[0]]
    ours = list(zip(*map(_numbers, keys), strict=True))
    theirs = list(zip(*(_numbers(*paths_in(rules[key])) for key in keys), strict=True))
    free = (name for name in FIELD_NAMES if name not in fields(*paths_in(source)))
    varying = {column: next(free) for column in ours if len(set(column)) > 1}
    texts = [
        column[0] if len(set(column)) == 1 else _following(column, varying) for column in theirs
    ]
    if None not in texts:
        remaining = iter(texts)
        key = with_fields(
            _open(keys[0]), (f"{{{varying[c]}}}" if c in varying else c[0] for c in ours)
        )
        yield key, _with_paths(source, lambda path: with_fields(_open(path), remaining)), keys
        return
    parts = collections.defaultdict(list)
    for key, number in zip(keys, [*varying][-1], strict=True):
        parts[number].append(key)
    for each in parts.values():
        yield from _with_fields(each, rules)


def _following(column: tuple[int, ...], varying: Mapping[tuple[int, ...], str]) -> str | None:
    """The field, such as `{2*i+1}`, that gives these numbers."""
    for ours, name in varying.items():
        other = next(at for at, number in enumerate(ours) if number != ours[0])
        factor = (column[other] - column[0]) // (ours[other] - ours[0])
        offset = column[0] - factor * ours[0]
        if factor > 0 and column == tuple(factor * number + offset for number in ours):
            return field_text(name, factor, offset)
    return None


def globs_for(unused: Collection[str], used: Collection[str]) -> list[str]:
    """Few globs that match the unused tensors, and no used one."""
    taken = {name[: dot.start()] for name in used for dot in re.finditer(r"\.", name)}
    found: list[str] = []
    for name in unused:
        if not names.matches(name, found):
            parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
            glob = next((f"{parent}.*" for parent in parents if parent not in taken), name)
            wider = opened(glob)[0].replace("{}", "*")
            found.append(glob if any(names.matches(each, [wider]) for each in used) else wider)
    return found


def open_choices(decision: Decision) -> list[str]:
    """A line for each kind of layer that is not decided."""
    lines: dict[str, str] = {}
    for unit, options in decision.open.items():
        sources = ", ".join(repr(each.form.source) for each in options[:4])
        said = (
            f"is one of {sources}"
            if options
            else f"of shape {unit.shape} fits no tensor that is left"
        )
        lines.setdefault(re.sub(r"[0-9]+(?=\.)", "", unit.key), f"{unit.key!r} {said}")
    return list(lines.values())
